"""Trains digit_sums.py with each choice of operators over ten seeds, and draws the accuracies.

It takes about a quarter of an hour. Further arguments go to the demo.
"""

import argparse
import contextlib
import io
import statistics
from pathlib import Path
from typing import NamedTuple

import digit_sums
import matplotlib.pyplot as plt
import torch

CHOICES = {
    "product, geometric ∀": ["--forall=geometric"],
    "product, p-mean ∀": [],
    "product, mean ∀": ["--forall=mean"],
    "Gödel, p-mean ∀ (single-passing)": ["--logic=godel"],
    "product, minimum ∀ (single-passing)": ["--forall=min"],
    "Łukasiewicz, p-mean ∀ (vanishing)": ["--logic=lukasiewicz"],
    "product, p-mean ∀, no shift": ["--unstable"],
    "the same at 5 times the rate (exploding)": ["--unstable", "--rate=0.05"],
    "that rate, with the shift": ["--rate=0.05"],
}


class Run(NamedTuple):
    percent_right: float
    ended_in_nan: bool


def train(arguments: list[str]) -> Run:
    with contextlib.redirect_stdout(io.StringIO()) as log:
        accuracy = digit_sums.main(arguments)
    return Run(100 * accuracy, "satisfaction nan" in log.getvalue())


def summary(runs: list[Run]) -> str:
    percents, failures = zip(*runs, strict=True)
    spread = f"{min(percents):.1f} to {max(percents):.1f}"
    return f"mean {statistics.mean(percents):.1f}%, {spread}, {sum(failures)} ended in NaN"


def draw(outcomes: dict[str, list[Run]], path: Path) -> None:
    figure, panel = plt.subplots(figsize=(9, 3.8), layout="constrained")
    for place, runs in enumerate(outcomes.values()):
        for percent, failed in runs:
            panel.plot(percent, place, "xr" if failed else "oC0", alpha=0.6)
        panel.plot(statistics.mean(run.percent_right for run in runs), place, "|k", markersize=18)
    panel.set_yticks(range(len(outcomes)), outcomes)
    panel.set(
        xlabel="held-out accuracy (%): each seed, and the mean; a cross ended in NaN", xlim=(0, 100)
    )
    panel.invert_yaxis()
    panel.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("docs/images/choices.png"))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options, passed_on = parser.parse_known_args()
    outcomes = {}
    for name, flags in CHOICES.items():
        arguments = ["--pairs=4096", f"--device={options.device}", *passed_on, *flags]
        outcomes[name] = [train([*arguments, f"--seed={seed}"]) for seed in range(options.seeds)]
        print(f"{name}: {summary(outcomes[name])}")
    draw(outcomes, options.chart)
