"""Learns to read handwritten digits from three labels of each, and a rule over the other images.

The images are the UCI optical digits (Alpaydin and Kaynak), which scikit-learn ships.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastfuzzy as ff

LABELS_PER_DIGIT, NEIGHBOURS = 3, 5
RULES = {
    "labels": "forall[geometric] x, digit where labelled(x, digit): Is(x, digit)",
    "neighbours": "forall x, y, digit where near(x, y) | near(y, x): Is(x, digit) -> Is(y, digit)",
    # Or the neighbours would soon agree that all images are one digit.
    "balance": "forall[geometric] digit: exists[p=1] x: Is(x, digit)",
}


def nearest_neighbours(images: Tensor) -> ff.Formula:
    distances = torch.cdist(images, images).fill_diagonal_(torch.inf)
    nearest = distances.topk(NEIGHBOURS, largest=False).indices
    owners = torch.arange(len(images), device=images.device).repeat_interleave(NEIGHBOURS)
    return ff.relation(torch.stack([owners, nearest.flatten()]), "x y", len(images))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()
    device = options.device

    pixels, targets = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32, device=device)
    digits = torch.tensor(targets, device=device)
    # Drawn on the CPU, so that a seed labels the same images on every device.
    generator = torch.Generator().manual_seed(options.seed)
    order = torch.randperm(len(images), generator=generator).to(device)
    known = torch.cat([order[digits[order] == digit][:LABELS_PER_DIGIT] for digit in range(10)])
    labelled = ff.relation(torch.stack([known, digits[known]]), "x digit", (len(images), 10))
    symbols = {"labelled": labelled, "near": nearest_neighbours(images)}
    is_unknown = ~torch.isin(torch.arange(len(images), device=device), known)

    for title, strength in (("Without the rule", 0), ("With the rule", 1)):
        torch.manual_seed(options.seed)
        network = nn.Sequential(nn.Linear(64, 128), nn.ELU(), nn.Linear(128, 10), nn.Softmax(-1))
        network.to(device)
        optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
        theory = ff.Theory(RULES, {"neighbours": 3 * strength}, p=1, symbols=symbols, check=False)
        for _ in range(options.steps):
            optimizer.zero_grad()
            theory(Is=network(images)).loss.backward()
            optimizer.step()
        is_right = network(images).argmax(-1) == digits
        print(f"{title}: {is_right[is_unknown].float().mean():.1%} of the unlabelled images")

    result = theory(Is=network(images))
    print(f"\n{result}\n")
    worst = ff.violations(result.rules["neighbours"], k=5)
    print(f"The worst violations:\n{worst}")
    print(
        "The true digits of x and y:",
        *zip(*[digits[worst.groundings[v]].tolist() for v in "xy"], strict=True),
    )


if __name__ == "__main__":
    main()
