"""The benchmarks' programs have the shapes claimed for them, and all their versions agree."""

import collections
from typing import NamedTuple

import pytest
import torch

from benchmarks.harness import LTNTORCH, OURS
from benchmarks.results import AS_A_THEORY, BY_HAND, ROWWISE
from benchmarks.versions import versions_of

ltn = pytest.importorskip("ltn")
repetitive = pytest.importorskip("benchmarks.repetitive")


class Call(NamedTuple):
    model: torch.nn.Module
    individuals: tuple
    names: tuple
    shape: tuple


@pytest.fixture
def calls(monkeypatch):
    """Every call of a predicate in plain LTNtorch."""
    made, forward = [], ltn.Predicate.forward

    def recorded(self, *inputs):
        individuals = tuple([each.value.detach().numpy().tobytes() for each in inputs])
        result = forward(self, *inputs)
        made.append(Call(self.model, individuals, tuple(result.free_vars), tuple(result.shape())))
        return result

    monkeypatch.setattr(ltn.Predicate, "forward", recorded)
    torch.manual_seed(0)
    return made


def distinct(calls):
    return {(call.model, call.individuals) for call in calls}


def test_the_timetable_repeats_weightless_lambdas(calls, monkeypatch):
    monkeypatch.setattr(repetitive, "Sat", lambda *rules: rules)
    assert len(repetitive.timetable()[1]()) == 290
    assert (len(calls), len(distinct(calls))) == (650, 72)
    assert not [weight for call in calls for weight in call.model.parameters()]


def test_the_taxonomy_calls_three_networks_on_single_rows(calls):
    repetitive.taxonomy()[1]()
    assert [call.shape for call in calls] == [()] * 1500
    assert len({call.model for call in calls}) == 3


def test_the_lstm_gets_each_text_for_each_label(calls):
    reader, satisfaction = repetitive.topics()
    rows = []
    reader.lstm.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    satisfaction()
    assert (calls[0].shape, rows) == ((32, 10), [320])


def test_the_subsets_have_new_sizes_and_several_names(calls):
    _, satisfaction = repetitive.faults()
    sizes = set()
    for _ in range(10):
        calls.clear()
        satisfaction()
        sizes.add(tuple([call.shape for call in calls]))
    assert len(sizes) >= 9  # chance may bring one back
    assert (len(calls), len(distinct(calls))) == (18, 9)
    names = collections.defaultdict(set)
    for call in calls:
        names[call.model, call.individuals].add(call.names)
    assert sum(len(each) > 1 for each in names.values()) == 3


WITH_A_THEORY = {
    "ordinary.binary": 64,
    "ordinary.regression": 64,
    "ordinary.classes": 64,
    "ordinary.labels": 64,
    "ordinary.smokers": 7,
    "programs.clustering": 40,
    "ordinary.addition": 8,
}
WITH_A_FURTHER_SHIFT = "ordinary.regression", "ordinary.smokers", "ordinary.addition"
SIZES = {
    **WITH_A_THEORY,
    "repetitive.timetable": 4,
    "repetitive.taxonomy": 25,
    "repetitive.topics": 4,
    "repetitive.faults": 32,
}


def two_steps(program, version):
    """The satisfaction and the gradient of each."""
    version = versions_of(program)[version]
    model, satisfaction = version.program(SIZES[program])
    weights = list(model.parameters())
    with torch.no_grad():
        for weight in weights:
            weight.mul_(2)  # or every truth would be near a half, and wrong rules would agree
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.eval()  # the versions draw masks of different sizes
    steps = []
    with version.context():
        for _ in range(2):
            value = satisfaction()
            gradients = torch.autograd.grad(value, weights)
            steps.append((value.item(), torch.cat([each.flatten() for each in gradients])))
    return steps


@pytest.mark.parametrize(
    ("program", "version"),
    [
        *[(program, version) for program in SIZES for version in (OURS, ROWWISE, BY_HAND)],
        *[(program, AS_A_THEORY) for program in WITH_A_THEORY],
    ],
)
def test_each_version_computes_what_ltntorch_does(program, version):
    tolerance = 1e-4 if version == AS_A_THEORY and program in WITH_A_FURTHER_SHIFT else 2e-6
    pairs = zip(two_steps(program, version), two_steps(program, LTNTORCH), strict=True)
    for (value, gradient), (right_value, right_gradient) in pairs:
        assert value == pytest.approx(right_value, abs=tolerance)
        assert (gradient - right_gradient).norm() < 20 * tolerance * right_gradient.norm()
