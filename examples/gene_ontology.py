"""Predicts the functions of genes, so that no prediction breaks the Gene Ontology's hierarchy.

This is C-HMCNN (Giunchiglia and Lukasiewicz, 2020). A class's score is the maximum over its
descendants, and in training a true class takes the maximum over its true descendants only.

The data is an .npz file. Its `edges` has a row of children and one of parents. `x_train` and
`x_test` have NaN for missing values, `y_train` and `y_test` need only the most specific labels, and
`scored` is a mask of the classes that count. The paper's is the yeast cell cycle set (Clare; Vens
et al.).
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor, nn

import fastfuzzy as ff

GREATEST = ff.fuzzy_ops.AggregMax()
Layer = Callable[[Tensor], Tensor]


class Settings(NamedTuple):
    """The width and the dropout are the paper's. The rest were chosen with `--validate`."""

    epochs: int = 40
    batch: int = 64
    rate: float = 2e-3
    weight_decay: float = 1.0
    noise: float = 0.35  # on the standardised features
    width: int = 1000
    dropout: float = 0.7


class Split(NamedTuple):
    features: Tensor
    labels: Tensor  # with all their ancestors


class Data(NamedTuple):
    train: Split
    test: Split
    edges: Tensor
    descends: ff.Formula  # d is c, or lies below it
    scored: Tensor


def coherent(scores: Tensor, descends: ff.Formula) -> Tensor:
    return ff.exists("d", ff.atom(scores, "x d"), where=descends, aggregator=GREATEST).value


def read(path: Path, validates: bool, device: torch.device) -> Data:
    """To validate, a third of the training set takes the test set's place."""
    with np.load(path) as file:
        names = "edges", "scored", "x_train", "y_train", "x_test", "y_test"
        edges, scored, *parts = [torch.from_numpy(file[name]).to(device) for name in names]
    train, test = Split(*parts[:2]), Split(*parts[2:])
    if validates:
        is_held = torch.arange(len(train.labels), device=device) % 3 == 0
        train, test = (Split(*[each[rows] for each in train]) for rows in (~is_held, is_held))
    descends = ff.closure(ff.relation(edges, "d c", len(scored)), reflexive=True)
    mean = train.features.nanmean(0)
    spread = (train.features - mean).square().nanmean(0).sqrt()

    def prepared(split: Split) -> Split:
        # The asinh tames outliers.
        features = ((split.features - mean) / spread).nan_to_num(0, 0, 0).float().asinh()
        # A profile's shape says more of a gene than its amplitude does, so the two go in apart.
        amplitude = features.square().mean(1, keepdim=True).sqrt().clamp_min(0.1)
        features = torch.cat([features / amplitude, 3 * amplitude.log()], 1)
        return Split(features, coherent(split.labels.float(), descends))

    return Data(prepared(train), prepared(test), edges.long(), descends, scored.bool())


def loss_of(scores: Tensor, labels: Tensor, layer: Layer, scored: Tensor) -> Tensor:
    """A false class has no true descendant, so each class needs just one of the two maxima."""
    outputs = layer(scores * labels) + (1 - labels) * layer(scores)
    return nn.functional.binary_cross_entropy(outputs, labels, scored.float())


def network_for(data: Data, settings: Settings) -> nn.Module:
    (features, labels), width = data.train, settings.width
    last = nn.Linear(width, labels.shape[1])
    last.bias.data = labels.mean(0).logit(1e-4).cpu()  # so it starts from each class's frequency
    return nn.Sequential(
        *(nn.Linear(features.shape[1], width), nn.ReLU(), nn.Dropout(settings.dropout)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(settings.dropout)),
        *(last, nn.Sigmoid()),
    ).to(features.device)


def train(data: Data, settings: Settings) -> nn.Module:
    network, (features, labels) = network_for(data, settings), data.train
    weights, biases = ([p for p in network.parameters() if p.dim() == dim] for dim in (2, 1))
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    steps = settings.epochs * -(-len(features) // settings.batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, settings.rate, total_steps=steps)
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(features), device=features.device).split(settings.batch):
            scores = network(features[rows] + settings.noise * torch.randn_like(features[rows]))
            loss = loss_of(scores, labels[rows], lambda s: coherent(s, data.descends), data.scored)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return network.eval()


@torch.no_grad()
def evaluate(network: nn.Module, data: Data) -> tuple[float, int]:
    """The micro-averaged area under the precision-recall curve, and how many edges are broken."""
    scores, (children, parents) = coherent(network(data.test.features), data.descends), data.edges
    wanted, found = (each[:, data.scored].flatten().cpu() for each in (data.test.labels, scores))
    broken = int((scores[:, children] > scores[:, parents]).sum())
    return average_precision_score(wanted, found), broken


def time_the_loss(data: Data, batch: int = 4) -> dict[str, float]:
    """Seconds for forward and backward, at the paper's batch size."""
    is_below = data.descends.table("c d")
    layers: dict[str, Layer] = {
        "fastfuzzy": lambda scores: coherent(scores, data.descends),
        "the dense form": lambda scores: (scores[:, None] * is_below).max(-1).values,
    }
    labels, seconds = data.train.labels[:batch], {}
    scores = torch.rand_like(labels).requires_grad_()
    for name, layer in layers.items():
        times = []
        for _ in range(5):
            began = time.perf_counter()
            (gradient,) = torch.autograd.grad(loss_of(scores, labels, layer, data.scored), scores)
            gradient.sum().item()  # which waits for a GPU
            times.append(time.perf_counter() - began)
        seconds[name] = min(times)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="an .npz file, as this file's docstring describes")
    parser.add_argument("--validate", action="store_true", help="leave the test set alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=torch.device, default="cpu")
    for name, default in Settings._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"there is no file {options.data}")
    torch.manual_seed(options.seed)
    began = time.perf_counter()
    data = read(options.data, options.validate, options.device)
    network = train(data, Settings(*[getattr(options, name) for name in Settings._fields]))
    area, broken = evaluate(network, data)
    print(f"Area under the precision-recall curve: {area:.4f}")
    print(f"Predictions that break the hierarchy: {broken}")
    print(f"Seconds in all: {time.perf_counter() - began:.0f}")
    for name, seconds in time_the_loss(data).items():
        print(f"The loss and its gradient for 4 genes, by {name}: {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
