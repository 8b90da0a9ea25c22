"""Learns to read digits from nothing but the sums of numbers that are written with them.

The loss is the exact probability of each sum. One rule states the addition, column by column, and
fastfuzzy sums over the digits and the carries a column at a time.

The data is an .npz file in Keras's layout for MNIST (LeCun, Cortes and Burges): `x_train`,
`y_train`, `x_test` and `y_test`. Without one it uses scikit-learn's digits (Alpaydin and Kaynak).
"""

import argparse
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastfuzzy as ff

MOST_DIGITS, SIDE = 100, 28


class Settings(NamedTuple):
    """Chosen with `--validate`."""

    epochs: int = 15
    images_per_step: int = 128
    rate: float = 1e-2
    decay: float = 0.2


class Sums(NamedTuple):
    images: Tensor  # [sums, 2, digits, side, side], with the units first
    totals: Tensor  # [sums, digits + 1], likewise


def addition(digits: int) -> str:
    """Column k has the digits a_k and b_k, takes the carry c_k, and hands on the next."""
    columns = range(digits)
    carries = ["0", *[f"c{k}" for k in columns[1:]], f"total(i, {digits})"]
    variables = [f"a{k}, b{k}" for k in columns] + [f"{carry} < 2" for carry in carries[1:-1]]
    adds_up = [
        f"a{k} + b{k} + {carries[k]} == total(i, {k}) + 10 * {carries[k + 1]}" for k in columns
    ]
    is_read = [f"Digit(i, 0, {k}, a{k}) & Digit(i, 1, {k}, b{k})" for k in columns]
    return (
        f"forall[prod] i: exists[sum] {', '.join(variables)} "
        f"where {' & '.join(adds_up)}: {' & '.join(is_read)}"
    )


def totals_of(numbers: Tensor) -> Tensor:
    """The digits of each sum, from those of its two numbers."""
    columns, carry = [], 0
    for both in numbers.sum(1).unbind(1):
        columns.append((both + carry) % 10)
        carry = (both + carry) // 10
    return torch.stack([*columns, carry], 1)


def as_sums(images: Tensor, labels: Tensor, digits: int) -> Sums:
    """Each image is in one sum only. Its own label goes no further."""
    count = len(images) // (2 * digits)
    taken = torch.randperm(len(images))[: count * 2 * digits].view(count, 2, digits)
    return Sums(images[taken], totals_of(labels[taken]))


def read(file: Path | None, validates: bool) -> list[tuple[Tensor, Tensor]]:
    """The images and labels to train on, and those to test on."""
    if file is None:
        pixels, targets = load_digits(return_X_y=True)
        small = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        images = nn.functional.interpolate(small, SIDE, mode="bilinear")[:, 0]
        parts = [*zip(images.split(1500), torch.tensor(targets).split(1500), strict=True)]
    else:
        with np.load(file) as data:
            parts = [
                (torch.tensor(data[f"x_{part}"]) / 255, torch.tensor(data[f"y_{part}"]).long())
                for part in ("train", "test")
            ]
    if validates:
        kept = len(parts[0][0]) * 5 // 6
        parts = [*zip(*[each.split(kept) for each in parts[0]], strict=True)]
    return parts


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    ).to(memory_format=torch.channels_last)


def logits_of(network: nn.Module, images: Tensor) -> Tensor:
    return network(2 * images.reshape(-1, 1, SIDE, SIDE) - 1).view(*images.shape[:-2], 10)


def train(data: Sums, settings: Settings) -> nn.Module:
    count, _, digits = data.images.shape[:3]
    theory = ff.Theory(
        [addition(digits)], logic="probability", aggregator=ff.fuzzy_ops.AggregProd()
    )
    network, batch = (
        lenet().to(data.images.device),
        max(1, settings.images_per_step // (2 * digits)),
    )
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=settings.decay, fused=True)
    steps = settings.epochs * math.ceil(count / batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, settings.rate, total_steps=steps)
    for _ in range(settings.epochs):
        for rows in torch.randperm(count).split(batch):
            digit = ff.atom(logits_of(network, data.images[rows]), "i number k d", logits="d")
            loss = -theory(Digit=digit, total=data.totals[rows]).log_value / len(rows)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return network


@torch.no_grad()
def accuracy(network: nn.Module, data: Sums) -> float:
    """The share of the sums that are right in every digit."""
    guesses = totals_of(logits_of(network, data.images).argmax(-1))
    return (guesses == data.totals).all(1).float().mean().item()


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="?", help="an .npz file of MNIST")
    parser.add_argument("--digits", type=int, default=2, help="in each of the two numbers")
    parser.add_argument("--validate", action="store_true", help="leave the test set alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=torch.device, default="cpu")
    for name, default in Settings._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    options = parser.parse_args(arguments)
    if options.data is not None and not options.data.is_file():
        parser.error(f"there is no file {options.data}")
    if not 1 <= options.digits <= MOST_DIGITS:
        parser.error(f"--digits must be from 1 to {MOST_DIGITS}")
    torch.manual_seed(options.seed)
    began = time.perf_counter()
    training, testing = [
        as_sums(images.to(options.device), labels.to(options.device), options.digits)
        for images, labels in read(options.data, options.validate)
    ]
    network = train(training, Settings(*[getattr(options, name) for name in Settings._fields]))
    reached, seconds = accuracy(network, testing), time.perf_counter() - began
    print(f"Sums right: {reached:.2%} of {len(testing.totals):,}, after {seconds:.0f} s")
    return reached


if __name__ == "__main__":
    main()
