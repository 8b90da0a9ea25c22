"""Inputs on which LTNtorch 1.0.2 is wrong. The figures are from mpmath at 80 digits."""

import math

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy import fuzzy_ops as ops
from tests.support.oracle import (
    DTYPES,
    MEANS,
    assert_digits,
    assert_gradient,
    assert_value,
    check_mean,
    label,
    random_mask,
    uniform,
)

E, M = ops.AggregPMeanError(), ops.AggregPMean()


@pytest.mark.parametrize(
    ("truth", "p", "dtype"),
    [
        (1, 11, torch.float32),
        (1, 12, torch.float32),
        (0.99, 21, torch.float32),
        (1, 2, torch.float16),
        (1, 2, torch.bfloat16),
        (1, 1000, torch.float64),
    ],
    ids=label,
)
def test_satisfied_formula_keeps_its_gradient(backend, truth, p, dtype):
    x = backend.tensor([truth] * 8, dtype)
    result = E(x, p=p)
    result.backward()
    assert_value(backend, result, 0.9999 * truth)
    assert_gradient(backend, x.grad, 0.1249875)


def test_large_p_does_not_underflow(backend):
    x = backend.tensor([0.75, 0.875])
    result = E(x, p=100)
    result.backward()
    assert_value(backend, result, 0.75165239)
    assert_gradient(backend, x.grad, [0.9929932, 0])


def test_float16_counts_past_its_largest_number(backend):
    x = backend.tensor(torch.full((2, 70_000), 0.5), torch.float16)
    assert_value(backend, E(x, dim=1, mask=torch.ones_like(x, dtype=torch.bool)), 0.49995)


@pytest.mark.parametrize("p", [1, 2, 2.5, 0.5])
@pytest.mark.parametrize("dim", [0, 1])
def test_masked_out_nan_and_infinity_are_ignored(backend, p, dim):
    mask = random_mask(backend, 35, 37)
    junk = backend.tensor([math.nan, math.inf, -math.inf] * 13)[:37]
    x = torch.where(mask, uniform(backend, 35, 37), junk)
    check_mean(backend, ff.pmean_error, x, p, dim, mask=mask)


@pytest.mark.parametrize("op", MEANS, ids=label)
@pytest.mark.tensor_p
def test_empty_row_adds_nothing_to_the_gradient_of_p(backend, op):
    x, p = uniform(backend, 2, 5), backend.tensor(3.0)
    mask = backend.tensor([[True], [False]], torch.bool)
    (both,) = torch.autograd.grad(op(x, p, 1, mask=mask).sum(), p)
    (first,) = torch.autograd.grad(op(x[0], p), p)
    assert first != 0
    assert_gradient(backend, both, first)


@pytest.mark.may_fall_back
def test_negative_p_does_not_overflow(backend):
    x = backend.tensor([0, 0.5])
    assert_digits(M(x, p=-10), 1.07177e-4, 1e-9)
    check_mean(backend, ff.pmean, x, -10)


@pytest.mark.may_fall_back
@pytest.mark.parametrize("make", [float, torch.tensor])
def test_infinite_p_gives_the_extreme(backend, make):
    x = backend.tensor([0.25, 0.5, 0.75])
    assert_value(backend, E(x, p=make(math.inf)), 0.9999 * 0.25)
    assert_value(backend, M(x, p=make(math.inf)), 0.9999 * 0.75 + 1e-4)
    assert_value(backend, M(x, p=make(-math.inf)), 0.9999 * 0.25 + 1e-4)


@pytest.mark.may_fall_back
@pytest.mark.parametrize("p", [0, 0.0, math.nan, torch.tensor(0.0), torch.tensor(math.nan)])
def test_zero_or_nan_p_is_refused(backend, p):
    with pytest.raises(ValueError, match=r"^p must be a number other than 0, but it is (0|nan)"):
        E(backend.tensor([0.5]), p=p)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_goguen_with_a_false_antecedent(backend, dtype):
    x, y = backend.tensor([0, 0], dtype), backend.tensor([0.5, 0], dtype)
    result = ops.ImpliesGoguen(stable=False)(x, y)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist(), y.grad.tolist()) == ([1, 1], [0, 0], [0, 0])


def test_satagg_names_the_shapes_of_open_formulas():
    with pytest.raises(ValueError, match=r"shapes \[\(\), \(2, 3\)\]"):
        ops.SatAgg()(torch.tensor(0.5), torch.rand(2, 3))
