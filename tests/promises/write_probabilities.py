"""Wrote format_4/probabilities.pt, run with the package as of the commit that added it."""

from pathlib import Path

import torch

import fastfuzzy as ff

FILE = Path(__file__).with_name("format_4") / "probabilities.pt"
LOGITS = torch.tensor([[0.5, -1.0, 2.0], [0.0, 1.5, -0.5]])
ops = ff.fuzzy_ops


def objects(gamma=0.5):
    """A theory and formulas, with softmax and log atoms, sums, counts and traced connectives."""
    learnt = ops.AndHamacher(torch.nn.Parameter(torch.tensor(gamma)))
    sugeno = ff.connective(lambda u, bend: (1 - u) / (1 + bend * u), "not", bend=2)
    logic = ff.Logic(
        not_op=sugeno, and_op=learnt, or_op=ops.OrYager(3), implies_op=ops.ImpliesSigmoidal()
    )
    symbols = {
        "A": ff.atom(LOGITS.clone(), "x d", logits="d"),
        "B": ff.atom(-LOGITS.abs(), "x d", log=True),
    }
    rule = "forall[prod] x: exists[probsum] d: A(x, d) & ~B(x, d) -> A(x, d) | B(x, d)"
    theory = ff.Theory([rule], symbols=symbols, logic=logic)
    total = ff.exists("x d", symbols["A"] & symbols["B"], aggregator=ops.AggregSum())
    formulas = {
        "traced": ff.rule(rule, **symbols).under(logic),
        "sum": total.under("probability"),
        "count": ff.exactly(1, "d", symbols["A"]),
        "rank": ff.at_most(1, "d", symbols["B"]).under("godel"),
    }
    return {"theory": theory, "state": theory.state_dict(), "formulas": formulas}


if __name__ == "__main__":
    torch.save(objects(), FILE)
