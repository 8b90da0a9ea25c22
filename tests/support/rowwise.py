"""For the tests of calls that are put off. Import it after LTNtorch has been found."""

import ltn
import pytest
import torch
from torch import nn

import fastfuzzy as ff

ops = ltn.fuzzy_ops
Not, And = ltn.Connective(ops.NotStandard()), ltn.Connective(ops.AndProd())
Or, Implies = ltn.Connective(ops.OrProbSum()), ltn.Connective(ops.ImpliesReichenbach())
Forall, Exists = ltn.Quantifier(ops.AggregPMeanError(), "f"), ltn.Quantifier(ops.AggregPMean(), "e")
Sat = ops.SatAgg()


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))


@pytest.fixture
def rowwise():
    with ff.patch_ltn(rowwise=True):
        yield


class Counted(nn.Module):
    """A small network that notes how many rows each of its runs had."""

    def __init__(self, inputs=3, outputs=1, *middle):
        super().__init__()
        layers = nn.Linear(inputs, 4), *middle, nn.Tanh(), nn.Linear(4, outputs), nn.Sigmoid()
        self.layers, self.runs, self.scale = nn.Sequential(*layers), [], 1.0

    def forward(self, *arguments, power=1):
        self.runs.append(len(arguments[0]))
        return self.layers(self.scale * torch.cat(arguments, dim=1)) ** power


def variable(name="x", count=5):
    return ltn.Variable(name, torch.randn(count, 3))


def constants(count, trainable=False):
    return [ltn.Constant(torch.randn(3), trainable=trainable) for _ in range(count)]


def gradients(value, *holders):
    """For modules and tensors."""
    leaves = [p for h in holders for p in (h.parameters() if isinstance(h, nn.Module) else [h])]
    value.backward()
    return [None if leaf.grad is None else leaf.grad.clone() for leaf in leaves]
