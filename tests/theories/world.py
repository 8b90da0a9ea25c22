"""Symbols for the tests' rules. Each test takes those that its text names."""

import re

import torch

PEOPLE, DIGITS, PAIRS = 5, 3, 4
RELATIONS = ("known", "edge")

SMOKERS = {
    "spreads": "forall x, y: Friends(x, y) & Smokes(x) -> Smokes(y)",
    "friendly": "forall x: exists[p=6] y where x != y: Friends(x, y)",
    "facts": "forall x, y where known(x, y): Friends(x, y)",
    "first": "Smokes(0)",
}


def symbols_for(*texts, people=PEOPLE):
    everything = {
        "Friends": torch.rand(people, people),
        "Likes": torch.rand(people, people).T,
        "Smokes": torch.rand(people),
        "Ill": torch.rand(people),
        "Digit": torch.rand(people, DIGITS).softmax(1),
        "Rain": torch.rand(()),
        "known": torch.rand(people, people) < 0.5,
        "edge": torch.rand(people, people) < 0.3,
        "adult": torch.arange(people) % 3 > 0,
        "mother": torch.randint(people, (people,)),
        "left": torch.randint(people, (PAIRS,)),
        "right": torch.randint(people, (PAIRS,), dtype=torch.int32),
        "total": torch.randint(2 * DIGITS - 1, (PAIRS,)),
        "child": torch.randint(people, (people, people)),
        "N": people,
        "anna": torch.tensor(2),
        "sharp": 4,
    }
    used = set(re.findall(r"\w+", " ".join(texts)))
    return {name: symbol for name, symbol in everything.items() if name in used}
