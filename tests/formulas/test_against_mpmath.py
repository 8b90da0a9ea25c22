"""Random formulas of every kind of atom, connective, aggregator and guard."""

import mpmath
import pytest
import torch

from fastfuzzy._plan import planner
from tests.support import exact
from tests.support.formulas import on_each_streaming_backend

pytestmark = [on_each_streaming_backend, pytest.mark.may_fall_back]  # a negative p has no kernel


def logarithm(truth):
    return mpmath.log(truth) if truth > mpmath.mpf(10) ** -450 else -mpmath.inf


def assert_agrees(case, found, function, tolerance):
    expected = torch.tensor([*map(float, case.values(function))], dtype=torch.float64)
    torch.testing.assert_close(
        found.flatten().double().cpu(), expected, rtol=tolerance, atol=tolerance
    )
    if not found.requires_grad:  # a guard has left no groundings
        return
    gradients = torch.autograd.grad(
        found, case.tables, torch.ones_like(found), materialize_grads=True
    )
    directions = [torch.randn(each.shape, dtype=torch.float64) for each in case.tables]
    shares = torch.cat(
        [(g.cpu() * d).flatten() for g, d in zip(gradients, directions, strict=True)]
    )
    allowed = 10 * tolerance * max(1.0, shares.abs().sum().item())
    assert shares.sum().item() == pytest.approx(case.slope(function, directions), abs=allowed)


def seeds(count):
    """Triton's interpreter is slow, and a card compiles for each."""
    return [
        pytest.param(n, marks=[pytest.mark.slow_when_interpreted] * (n > 5)) for n in range(count)
    ]


@pytest.fixture(autouse=True)
def _half_as_on_a_large_grid(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(planner, "_HOISTING_GROUNDINGS", 1)
        monkeypatch.setattr(planner, "_HOISTING_REPEATS", 2)


@pytest.fixture(autouse=True)
def _precise():
    with mpmath.workdps(exact.DIGITS):
        yield


@pytest.mark.parametrize("seed", seeds(60))
def test_log_value_in_float32_on_logits_of_scale_30(backend, seed):
    case = exact.Random(seed, backend, torch.float32, 30)
    assert_agrees(case, case.whole.log_value, logarithm, 2e-5)


@pytest.mark.parametrize("seed", seeds(60))
def test_value_and_log_value_in_float64(backend, seed):
    case = exact.Random(1000 + seed, backend, torch.float64, 1.5)
    assert_agrees(case, case.whole.value, lambda truth: truth, 1e-11)
    assert_agrees(case, (~case.whole).log_value, lambda truth: logarithm(1 - truth), 1e-9)


@pytest.mark.parametrize("seed", seeds(60))
def test_parametric_connectives(backend, seed):
    case = exact.Random(2000 + seed, backend, torch.float64, 1.5, is_parametric=True)
    assert_agrees(case, case.whole.value, lambda truth: truth, 1e-10)
    assert_agrees(case, case.whole.log_value, logarithm, 1e-9)
