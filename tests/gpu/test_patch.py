"""LTNtorch programs on a GPU, with the patch and without."""

import pkgutil
import sys

import pytest
import torch

import fastfuzzy as ff
from tests.support.both_ways import assert_same, by_layer
from tests.support.gpu import captured, needs_a_gpu, waits_of

ltn = pytest.importorskip("ltn")
pytestmark = [needs_a_gpu, pytest.mark.parametrize("backend", ["triton"], indirect=True)]
# A program, its size, and the waits that the patch spares a warm step.
PROGRAMS = {
    "ordinary.binary": (16, 4),
    "ordinary.labels": (16, 13),
    "ordinary.addition": (4, 4),
    "programs.clustering": (40, 12),
    "programs.friends": (6, 22),
}


def step_of(name):
    model, satisfaction = pkgutil.resolve_name(f"benchmarks.{name}")(PROGRAMS[name][0])

    def step():
        value = satisfaction()
        return value.detach(), by_layer(model, torch.autograd.grad(value, [*model.parameters()]))

    return step


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_waits(backend, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_same(lambda: step_of(name)(), atol=2e-5, rtol=1e-3)
    step = step_of(name)
    plain = waits_of(step)
    with ff.patch_ltn():
        step()
        patched = waits_of(step)
    # Torch's own layers may wait on a real card, with the patch or without.
    assert len(patched) <= len(plain) - PROGRAMS[name][1], patched


def test_rowwise_smokers_wait_once(backend):
    def step():
        optimizer.zero_grad()
        (value := satisfaction()).backward()
        optimizer.step()
        return value.detach()

    def program():
        nonlocal optimizer, satisfaction
        model, satisfaction = pkgutil.resolve_name("benchmarks.ordinary.smokers")()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return [step() for _ in range(5)]

    optimizer = satisfaction = None
    assert_same(program, rowwise=True, atol=2e-5, rtol=1e-3)
    if card := sys.modules.get("tests.support.pretend_gpu.card"):
        card.launches.clear()
    backend.calls.clear()
    with ff.patch_ltn(rowwise=True):
        assert len(waits := waits_of(step)) == 1, waits
    assert backend.calls.total()
    assert card is None or card.launches.total() < 200, card.launches


def test_rowwise_faults_that_only_the_device_sees(backend):
    points = torch.rand(4, 1, device=backend.device)
    scale = torch.ones(1, device=backend.device)
    holds, x = ltn.Predicate(func=lambda v: v * scale), ltn.Variable("x", points)
    with ff.patch_ltn(rowwise=True):
        for changed in points, scale:
            waiting = holds(x)
            changed.data.mul_(0.5)
            with pytest.raises(RuntimeError, match="a weight or an argument was changed"):
                waiting.value.sum()
            torch.testing.assert_close(holds(x).value, (points * scale).flatten())
        holds(x)  # it is dropped, and must not hold the next call to its moment
        scale.data.mul_(0.5)
        good, bad = holds(x), holds(ltn.Variable("y", points - 2))
        with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
            bad.value.sum()
        mean = ltn.Quantifier(ltn.fuzzy_ops.AggregMean(), "f")
        torch.testing.assert_close(mean(x, good).value, (points * scale).mean())


@pytest.mark.parametrize("rowwise", [False, True])
def test_a_patched_step_is_captured(backend, rowwise):
    ops, points = ltn.fuzzy_ops, torch.randn(30, 2, device=backend.device)
    network = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Sigmoid()).to(backend.device)
    holds, implies = ltn.Predicate(network), ltn.Connective(ops.ImpliesReichenbach())
    forall, satisfaction = ltn.Quantifier(ops.AggregPMeanError(), "f"), ops.SatAgg()

    def step():
        x, y = ltn.Variable("x", points), ltn.Variable("y", -points)
        value = satisfaction(forall([x, y], implies(holds(x), holds(y))), forall(x, holds(x)))
        return value.detach(), *torch.autograd.grad(value, [*network.parameters()])

    assert waits_of(step), "LTNtorch itself could be captured"
    with ff.patch_ltn(rowwise=rowwise):
        graph, results = captured(step)
    points.normal_()
    graph.replay()
    torch.testing.assert_close(results, step())
