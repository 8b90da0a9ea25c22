"""The minimum, the maximum, the mean and the geometric mean on their own."""

import math

import pytest
import torch

import fastfuzzy as ff
from tests.support import logics
from tests.support.formulas import on_each_streaming_backend
from tests.support.oracle import DTYPES, assert_gradient, assert_value, label, random_like, wide

ops = ff.fuzzy_ops
FOLDS = [ops.AggregMin(), ops.AggregPMean(math.inf), ops.AggregGeometricMean()]
EMPTY = {ops.AggregMin: 1.0, ops.AggregMax: 0.0}


def check(backend, op, shape, dim, masked, dtype=torch.float32):
    x = backend.tensor((torch.rand(shape) * 64).round() / 64, dtype)
    mask = torch.rand(shape) < 0.5 if masked else None
    result = op(x, dim, True, None if mask is None else mask.to(x.device))
    exact, weights = wide(x).requires_grad_(), random_like(result)
    expected = logics.aggregated(op, exact, dim, mask, EMPTY.get(type(op), math.nan))
    assert result.dtype == dtype
    assert_value(backend, result, expected)
    (gradient,) = torch.autograd.grad(expected, exact, wide(weights))
    assert_gradient(backend, torch.autograd.grad(result, x, weights)[0], gradient)


@on_each_streaming_backend
@pytest.mark.parametrize("op", logics.LIMITS, ids=repr)
@pytest.mark.parametrize("masked", [False, True])
def test_values_ties_and_empty_rows(backend, op, masked):
    check(backend, op, (21, 3), (1,), masked)


@on_each_streaming_backend
@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("op", FOLDS, ids=repr)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((300_001,), (0,)),
        ((7, 9001), (1,)),
        ((4099, 37), (0,)),
        ((70, 1100), (0,)),
        ((1031, 10), (1,)),
        ((300, 100), (1,)),
        ((5, 67, 33), (0, 2)),
    ],
    ids=str,
)
def test_layouts_and_splits(backend, op, shape, dim, masked):
    shape = [min(size, 5003 // len(shape) ** 4) for size in shape] if backend.interpreted else shape
    check(backend, op, shape, dim, masked)


@on_each_streaming_backend
@pytest.mark.parametrize("op", FOLDS, ids=repr)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=label)
def test_dtypes(backend, op, dtype):
    check(backend, op, (3, 64), (1,), False, dtype)


@on_each_streaming_backend
@pytest.mark.parametrize("op", FOLDS, ids=repr)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_nan_counts_unless_it_is_masked_out(backend, op, dim):
    x = backend.tensor(torch.rand(70, 70).fill_diagonal_(math.nan))
    assert op(x, dim).isnan().all()
    result = op(x, dim, mask=~x.isnan())
    (gradient,) = torch.autograd.grad(result.sum(), x)
    assert result.isfinite().all()
    assert gradient.isfinite().all()
    assert not gradient.diagonal().any()


@on_each_streaming_backend
def test_extremes_are_exact_and_tiny_values_do_not_tie(backend):
    x = backend.tensor([3e-30, 2e-30, 1e-30, 0.5])
    assert ops.AggregMin()(x) == x[2]
    assert torch.autograd.grad(ff.pmean_error(x, math.inf), x)[0].nonzero().tolist() == [[2]]
    assert torch.autograd.grad(ff.pmean(x[:3], math.inf), x)[0].nonzero().tolist() == [[0]]
    assert ops.AggregMax()(backend.tensor([-math.inf] * 2)) == -math.inf


@on_each_streaming_backend
def test_a_zero_makes_the_unshifted_geometric_mean_zero(backend):
    x = backend.tensor([0.0, 0.5])
    result = ops.AggregGeometricMean()(x, stable=False)
    assert (result.item(), torch.autograd.grad(result, x)[0].tolist()) == (0, [0, 0])


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("op", FOLDS, ids=repr)
@pytest.mark.parametrize("shape", [(2**25,), (2**20, 32)], ids=str)
def test_long_rows_of_equal_values_keep_their_digits(backend, op, shape):
    result = op(torch.tensor(0.37).expand(shape), 0)
    assert_value(backend, result, logics.aggregated(op, wide([0.37]), 0).squeeze())


@pytest.mark.parametrize("op", logics.LIMITS, ids=repr)
def test_an_empty_tensor_gives_nan(op):
    x = torch.empty(0, 2)
    assert op(x, 0).isnan().tolist() == op(x, 0, mask=x > 0).isnan().tolist() == [True, True]
