"""A plain LTNtorch program, with one line added: it clusters wines by logical constraints alone.

The data are the UCI wine measurements (Forina et al.), which scikit-learn ships. Their cultivars
are used only to score the result.
"""

import argparse
import time

import ltn
import torch
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score

import fastfuzzy

fastfuzzy.patch_ltn()  # the one line

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--device", type=torch.device, default=ltn.device)
ltn.device = parser.parse_args().device  # LTNtorch moves each variable there

torch.manual_seed(0)
measurements, cultivars = load_wine(return_X_y=True)
wines = torch.tensor((measurements - measurements.mean(0)) / measurements.std(0)).float()


class Membership(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scores = torch.nn.Linear(wines.shape[1], 3)

    def forward(self, wine: torch.Tensor, cluster: torch.Tensor) -> torch.Tensor:
        return (self.scores(wine).softmax(-1) * cluster).sum(-1)


def distance(a: ltn.LTNObject, b: ltn.LTNObject) -> torch.Tensor:
    return (a.value - b.value).norm(dim=-1)


ops = ltn.fuzzy_ops
Not, And = ltn.Connective(ops.NotStandard()), ltn.Connective(ops.AndProd())
Equiv = ltn.Connective(ops.Equiv(ops.AndProd(), ops.ImpliesReichenbach()))
Forall = ltn.Quantifier(ops.AggregPMeanError(p=4), "f")
Exists = ltn.Quantifier(ops.AggregPMean(p=4), "e")
In = ltn.Predicate(Membership()).to(ltn.device)
x, y, c = ltn.Variable("x", wines), ltn.Variable("y", wines), ltn.Variable("c", torch.eye(3))

optimizer = torch.optim.Adam(In.parameters(), lr=0.02)
began = time.perf_counter()
for step in range(1, 301):
    satisfaction = ops.SatAgg()(
        Forall(x, Exists(c, In(x, c))),
        Forall(c, Exists(x, In(x, c))),
        Forall([c, x, y], Equiv(In(x, c), In(y, c)), [x, y], lambda a, b: distance(a, b) < 2.5),
        Forall([c, x, y], Not(And(In(x, c), In(y, c))), [x, y], lambda a, b: distance(a, b) > 5.5),
    )
    optimizer.zero_grad()
    (1 - satisfaction).backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}  satisfaction {satisfaction.item():.4f}")

agreement = adjusted_rand_score(cultivars, In(x, c).value.argmax(1).cpu())
print(f"Adjusted Rand index against the cultivars: {agreement:.2f}")
print(f"Training took {time.perf_counter() - began:.1f} s")
