"""Large LTNtorch programs, for the training-step benchmarks and the convergence tests.

Each returns its trainable module and a function that computes the satisfaction.
"""

import ltn
import torch
from torch import Tensor, nn

from benchmarks import tasks
from benchmarks.networks import mlp
from benchmarks.tasks import Program

ops = ltn.fuzzy_ops
Not, And = ltn.Connective(ops.NotStandard()), ltn.Connective(ops.AndProd())
Or, Implies = ltn.Connective(ops.OrProbSum()), ltn.Connective(ops.ImpliesReichenbach())
Equiv = ltn.Connective(ops.Equiv(ops.AndProd(), ops.ImpliesReichenbach()))
Forall = ltn.Quantifier(ops.AggregPMeanError(p=2), "f")
Exists = ltn.Quantifier(ops.AggregPMean(p=2), "e")
Sat = ops.SatAgg()


def sigmoid_predicate(network: nn.Module) -> ltn.Predicate:
    return ltn.Predicate(func=lambda *features: network(torch.cat(features, -1)).sigmoid())


def class_predicate(network: nn.Module) -> ltn.Predicate:
    return ltn.Predicate(func=lambda x, label: network(x).softmax(-1).gather(1, label))


def clustering(points: int = 2000) -> Program:
    network, data = tasks.clustering(points)
    x, y, c = ltn.Variable("x", data), ltn.Variable("y", data), ltn.Variable("c", torch.arange(4))
    member = class_predicate(network)

    def distance(a: ltn.LTNObject, b: ltn.LTNObject) -> Tensor:
        return (a.value - b.value).norm(dim=1)

    def satisfaction() -> Tensor:
        together = Equiv(member(x, c), member(y, c))
        apart = Not(And(member(x, c), member(y, c)))
        return Sat(
            Forall(x, Exists(c, member(x, c), p=4), p=4),
            Forall(c, Exists(x, member(x, c), p=4), p=4),
            Forall([c, x, y], together, [x, y], lambda a, b: distance(a, b) < 0.2, p=4),
            Forall([c, x, y], apart, [x, y], lambda a, b: distance(a, b) > 1.0, p=4),
        )

    return network, satisfaction


def friends(people: int = 300) -> Program:
    embedding = nn.Embedding(people, 5).to(ltn.device)
    networks = nn.ModuleList([embedding, mlp(10, 16, 1), mlp(5, 16, 1), mlp(5, 16, 1)])
    friend, smokes, ill = map(sigmoid_predicate, networks[1:])
    known = torch.randint(people, (2, 2 * people), device=ltn.device)

    def satisfaction() -> Tensor:
        x, y, z = (ltn.Variable(name, embedding.weight) for name in "xyz")
        a, b = ltn.diag(
            ltn.Variable("a", embedding(known[0])), ltn.Variable("b", embedding(known[1]))
        )
        return Sat(
            Forall([a, b], friend(a, b)),
            Forall(x, Not(friend(x, x))),
            Forall(x, Exists(y, friend(x, y))),
            Forall([x, y], Implies(friend(x, y), friend(y, x))),
            Forall([x, y], Implies(And(friend(x, y), smokes(x)), smokes(y))),
            Forall(x, Implies(smokes(x), ill(x))),
            Forall([x, y, z], Implies(And(friend(x, y), friend(y, z)), friend(x, z))),
        )

    return networks, satisfaction


def rules(batch: int = 4096, count: int = 200) -> Program:
    """Implications and exclusions among 20 predicates, each evaluated once a step."""
    x = ltn.Variable("x", torch.randn(batch, 16))
    networks = nn.ModuleList([mlp(16, 16, 1) for _ in range(20)])
    predicates = [sigmoid_predicate(network) for network in networks]
    pairs = [torch.randperm(20)[:2].tolist() for _ in range(count)]

    def satisfaction() -> Tensor:
        atoms = [predicate(x) for predicate in predicates]
        bodies = (
            Implies(atoms[i], atoms[j]) if i < j else Not(And(atoms[i], atoms[j])) for i, j in pairs
        )
        return Sat(*[Forall(x, body) for body in bodies])

    return networks, satisfaction


def multilabel(batch: int = 65536) -> Program:
    """Four labels in two exclusive pairs, where the network runs once for each atom."""
    data = torch.randn(batch, 8)
    network = mlp(8, 64, 64, 4)
    has = ltn.Predicate(func=lambda x, label: (network(x).sigmoid() * label).sum(1))
    labels = [ltn.Constant(row) for row in torch.eye(4)]
    x = ltn.Variable("x", data)
    positives = [ltn.Variable("x", data[sign * data[:, i] > 0]) for i in (0, 1) for sign in (1, -1)]

    def satisfaction() -> Tensor:
        facts = [Forall(v, has(v, label)) for v, label in zip(positives, labels, strict=True)]
        exclusions = [Forall(x, Not(And(has(x, labels[i]), has(x, labels[i + 1])))) for i in (0, 2)]
        return Sat(*facts, *exclusions)

    return network, satisfaction
