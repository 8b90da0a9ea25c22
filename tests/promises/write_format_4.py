"""Wrote format_4/objects.pt, run with the package as of the commit that added it."""

from pathlib import Path

import torch

import fastfuzzy as ff

FILE = Path(__file__).with_name("format_4") / "objects.pt"
RULES = {
    "spreads": "forall x, y where knows(x, y) & x != y: Smokes(x) -> Smokes(y)",
    "later": "forall[p=sharp] t < N - 1: Ill(t) -> Ill(t + 1) | Smokes(mother(t) % 2)",
    "some": "exists x: Smokes(x) & Ill(x)",
}
TABLES = {"Smokes": torch.tensor([0.25, 0.5, 1.0])}


def theory(first=0):
    symbols = {
        "knows": ff.relation(torch.tensor([[first, 1, 2], [1, 2, 2]]), "a b", 3),
        "Ill": ff.atom(torch.nn.Parameter(torch.tensor([first - 1.0, 0.5, 2.0])), "x", logits=True),
        "mother": torch.tensor([2, 0, 1]),
        "sharp": torch.nn.Parameter(torch.tensor(3.0 + first)),
        "N": 3,
    }
    weights = {"spreads": 2, "some": torch.nn.Parameter(torch.tensor(0.5 + first))}
    options = {"logic": "godel", "exists": ff.fuzzy_ops.AggregMax()}
    return ff.Theory(RULES, weights, 4, symbols=symbols, **options)


def objects():
    return {"theory": theory(), "state": theory().state_dict(), "rules": theory()(**TABLES).rules}


if __name__ == "__main__":
    FILE.parent.mkdir(exist_ok=True)
    torch.save(objects(), FILE)
