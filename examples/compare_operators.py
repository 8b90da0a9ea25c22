"""Trains digit_sums.py with each choice of operators over ten seeds, and draws the accuracies.

It takes about a quarter of an hour. Further arguments go to the demo.
"""

import argparse
import contextlib
import io
import statistics
from pathlib import Path

import digit_sums
import matplotlib.pyplot as plt

CHOICES = {
    "product, geometric ∀": ["--forall=geometric"],
    "product, p-mean ∀": [],
    "product, mean ∀": ["--forall=mean"],
    "Gödel, p-mean ∀ (single-passing)": ["--logic=godel"],
    "product, minimum ∀ (single-passing)": ["--forall=min"],
    "Łukasiewicz, p-mean ∀ (vanishing)": ["--logic=lukasiewicz"],
    "product, p-mean ∀, no shift": ["--unstable"],
    "Łukasiewicz, p-mean ∀, no shift (exploding)": ["--logic=lukasiewicz", "--unstable"],
}


def percent_right(arguments: list[str]) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        return 100 * digit_sums.main(arguments)


def draw(accuracies: dict[str, list[float]], path: Path) -> None:
    figure, panel = plt.subplots(figsize=(9, 3.6), layout="constrained")
    for place, found in enumerate(accuracies.values()):
        panel.scatter(found, [place] * len(found), alpha=0.5)
        panel.scatter(statistics.mean(found), place, marker="|", s=300, color="black")
    panel.set_yticks(range(len(accuracies)), accuracies)
    panel.set(xlabel="held-out accuracy (%): each seed, and the mean", xlim=(0, 100))
    panel.invert_yaxis()
    panel.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("docs/images/choices.png"))
    parser.add_argument("--seeds", type=int, default=10)
    options, passed_on = parser.parse_known_args()
    accuracies = {}
    for name, flags in CHOICES.items():
        runs = [["--pairs=4096", *passed_on, *flags, f"--seed={n}"] for n in range(options.seeds)]
        found = accuracies[name] = [percent_right(arguments) for arguments in runs]
        print(f"{name}: mean {statistics.mean(found):.1f}%, {min(found):.1f} to {max(found):.1f}")
    draw(accuracies, options.chart)
