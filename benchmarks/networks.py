"""The networks that the programs train. They lie on LTNtorch's device."""

import itertools

import ltn
import torch
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ELU()]
    return nn.Sequential(*layers[:-1]).to(ltn.device)


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ELU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ELU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 100), nn.BatchNorm1d(100), nn.Tanh()),
        *(nn.Linear(100, 84), nn.BatchNorm1d(84), nn.Tanh(), nn.Linear(84, 10)),
    ).to(ltn.device)


class TextReader(nn.Module):
    """From rows of word numbers to a logit for each label."""

    def __init__(self, words: int, labels: int) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(words, 32), nn.LSTM(32, 64, batch_first=True)
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(64, labels)
        self.to(ltn.device)

    def forward(self, texts: Tensor) -> Tensor:
        _, (hidden, _) = self.lstm(self.embedding(texts))
        return self.head(self.dropout(hidden[-1]))


class Probability(nn.Module):
    """The truth of a relation among its arguments."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.network = mlp(*widths, 1)

    def forward(self, *arguments: Tensor) -> Tensor:
        features = arguments[0] if len(arguments) == 1 else torch.cat(arguments, dim=1)
        return torch.sigmoid(self.network(features))


class HasLabel(nn.Module):
    """The probability of a label, which is given one-hot or by its number."""

    def __init__(self, network: nn.Module, squash: nn.Module) -> None:
        super().__init__()
        self.network, self.squash = network, squash

    def forward(self, x: Tensor, label: Tensor) -> Tensor:
        probabilities = self.squash(self.network(x))
        if label.is_floating_point():
            return torch.sum(probabilities * label, dim=1)
        return torch.gather(probabilities, 1, label)
