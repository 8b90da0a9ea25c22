"""Draws the pictures of docs/choosing-operators.md."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure

import fastfuzzy as ff

ops = ff.fuzzy_ops


def conjunctions(device: torch.device) -> Figure:
    families = {"Gödel (min)": ops.AndMin(), "Łukasiewicz": ops.AndLuk(), "Product": ops.AndProd()}
    figure, panels = plt.subplots(1, 3, figsize=(9, 3), sharey=True, layout="constrained")
    ticks = torch.linspace(0, 1, 200, device=device)
    for panel, (name, conjunction) in zip(panels, families.items(), strict=True):
        x, y = (axis.clone() for axis in torch.meshgrid(ticks, ticks, indexing="xy"))
        conjunction(x.requires_grad_(), y).sum().backward()
        slopes = x.grad.cpu().numpy()
        image = panel.imshow(slopes, origin="lower", extent=(0, 1, 0, 1), vmin=0, vmax=1)
        panel.set(title=name, xlabel="x")
    panels[0].set_ylabel("y")
    figure.colorbar(image, label="gradient of (x and y) by x", shrink=0.85)
    return figure


def exponents(device: torch.device) -> Figure:
    figure, (shares, sharing) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    truths = torch.linspace(0.005, 0.995, 100, device=device)
    for p in (1, 2, 4, 10, 20):
        gradient = torch.func.grad(ff.pmean_error)(truths, p)
        shares.plot(truths.cpu(), (100 * gradient / gradient.sum()).cpu(), label=f"p = {p}")
    shares.set(xlabel="an individual's truth value", ylabel="its share of the gradient (%)")
    shares.legend()

    powers = torch.logspace(0, 2.5, 40).tolist()
    counts = [ff.diagnose(ops.AggregPMeanError(p), truths).effective_individuals for p in powers]
    sharing.semilogx(powers, counts)
    sharing.set(xlabel="p", ylabel="effective individuals", ylim=(0, 105))
    figure.suptitle("pMeanError over 100 evenly spread truth values")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("docs/images"))
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for draw in (conjunctions, exponents):
        draw(options.device).savefig(options.folder / f"{draw.__name__}.png", dpi=100)
