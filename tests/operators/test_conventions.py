"""Masks, NaN, dims, ties and dtypes: where the operators do as LTNtorch and torch do."""

import math

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy import fuzzy_ops as ops
from tests.support.oracle import (
    CONNECTIVES,
    DTYPES,
    MEANS,
    assert_gradient,
    assert_value,
    check_connective,
    check_mean,
    exact_connective,
    exact_mean,
    label,
    random_mask,
    uniform,
    wide,
)

AGGREGATORS = [
    ops.AggregMin(),
    ops.AggregMax(),
    ops.AggregMean(),
    ops.AggregPMean(),
    ops.AggregPMeanError(),
]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("op", MEANS, ids=label)
def test_row_with_an_empty_mask_gives_nan_and_no_gradient(backend, op, dim):
    x, mask = uniform(backend, 33, 33), random_mask(backend, 33, 33)
    mask[3], mask[:, 3] = False, False
    for p in (1, 2.5, -1, math.inf):
        result = op(x, p, dim, mask=mask)
        assert result.isnan().nonzero().tolist() == [[3]]
        # A loss that has not replaced the NaN sends one back.
        (gradient,) = torch.autograd.grad(result.square().sum(), x)
        assert gradient.isfinite().all()
        assert not gradient[~mask].any()


@pytest.mark.may_fall_back
@pytest.mark.parametrize("op", AGGREGATORS, ids=repr)
def test_empty_tensor_gives_nan(backend, op):
    x = uniform(backend, 3, 0)
    assert op(x).isnan()
    assert op(x, dim=1).isnan().tolist() == [True] * 3
    assert op(x, dim=1, mask=x > 0).isnan().tolist() == [True] * 3
    assert op(x, dim=0, keepdim=True).shape == (1, 0)
    assert torch.autograd.grad(op(x), x)[0].shape == (3, 0)


@pytest.mark.may_fall_back
def test_connective_of_an_empty_tensor(backend):
    x, y = uniform(backend, 3, 1), uniform(backend, 0)
    result = ff.and_prod(x, y)
    result.sum().backward()
    assert result.shape == (3, 0)
    assert x.grad.tolist() == [[0]] * 3


@pytest.mark.parametrize("p", [1, 2, 2.5, 40])
def test_nan_reaches_its_own_row_from_any_place(backend, p):
    x = uniform(backend, 6, 1100).detach()
    x[1] = 1  # nothing but the NaN differs from a zero term
    for row, column in enumerate([0, 7, 1023, 1024, 1099]):
        x[row, column] = math.nan
    for rows in (x, x.T.contiguous().T):
        result = ff.pmean_error(rows, p, 1, stable=False)
        assert result.isnan().tolist() == [True] * 5 + [False]


@pytest.mark.may_fall_back
def test_nan_survives_an_extreme(backend):
    x = backend.tensor([0.2, math.nan, 0.7])
    for mask in (None, torch.ones_like(x, dtype=torch.bool)):
        for op in (ops.AggregMin(), ops.AggregMax(), *map(ops.AggregPMean, (math.inf, -2))):
            assert op(x, mask=mask).isnan()


@pytest.mark.parametrize("op", CONNECTIVES, ids=label)
def test_nan_reaches_the_result_of_a_connective(backend, op):
    x = backend.tensor([math.nan, math.nan, 0, 1])
    assert op(x, x.flip(0), stable=False).isnan().all()


@pytest.mark.parametrize("keepdim", [False, True])
def test_every_form_of_dim(backend, keepdim):
    x = uniform(backend, 2, 3, 4)
    for dim in (None, (), [], 0, -1, (0, 2), [2, -3], (1,), (2, 1, 0)):
        check_mean(backend, ff.pmean_error, x, 3, dim, keepdim)
    for dim in (None, (), 0, -1):
        check_mean(backend, ff.pmean, backend.tensor(0.3), 3, dim, keepdim)


@pytest.mark.parametrize("dim", [2, -3, (0, 0), (1, -1), [0, 5]], ids=str)
@pytest.mark.parametrize("op", AGGREGATORS, ids=repr)
def test_bad_dim_raises_as_torch_does(op, dim):
    x = torch.rand(2, 3)
    with pytest.raises((IndexError, RuntimeError)) as by_torch:
        x.sum(dim)
    with pytest.raises(by_torch.type, match="dim"):
        op(x, dim)


@pytest.mark.may_fall_back
@pytest.mark.parametrize(
    ("op", "sign"),
    [
        (ops.AggregMin(), 1),
        (ops.AggregMax(), -1),
        (ops.AggregPMeanError(math.inf, stable=False), 1),
        (ops.AggregPMean(math.inf, stable=False), -1),
    ],
    ids=repr,
)
def test_ties_share_the_gradient_evenly(backend, op, sign):
    x = backend.tensor(0.5 + sign * torch.tensor([[-0.25, 0, -0.25, -0.25], [0.5] * 4]))
    mask = backend.tensor([[1, 1, 1, 0], [0, 1, 1, 0]], torch.bool)
    op(x, dim=1, mask=mask).sum().backward()
    assert x.grad.tolist() == [[0.5, 0, 0.5, 0], [0, 0.5, 0.5, 0]]


def test_extremes_of_an_empty_mask_are_neutral():
    x = torch.rand(3)
    assert (ops.AggregMin()(x, mask=x < 0), ops.AggregMax()(x, mask=x < 0)) == (1, 0)


@pytest.mark.parametrize("shape", [(), (5,), (4, 1), (3, 1, 5), (3, 1, 1)], ids=str)
def test_functions_broadcast_the_mask(backend, shape):
    x = uniform(backend, 3, 4, 5)
    for dim in (None, 1, (0, 2)):
        check_mean(backend, ff.pmean, x, 2, dim, mask=random_mask(backend, *shape))


@pytest.mark.may_fall_back
@pytest.mark.parametrize("op", MEANS, ids=label)
@pytest.mark.parametrize("p", [-30, -1, -0.5, 0.001, 0.09])
def test_p_below_the_kernels_range(backend, op, p):
    check_mean(backend, op, uniform(backend, 4, 50), p, 1, mask=random_mask(backend, 4, 50))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int64], ids=label)
def test_tensor_p_of_any_dtype_costs_no_accuracy(backend, dtype):
    x = uniform(backend, 50, dtype=torch.float64)
    expected, _ = exact_mean(ff.pmean, x, 3, None, None, 1e-4, 1)
    for p in (torch.tensor(3, dtype=dtype), backend.tensor([3], dtype)):
        assert_value(backend, ff.pmean(x, p), expected[0])


def test_values_out_of_range_follow_the_formula(backend):
    x = backend.tensor([-3, 0.5, 2, 4], torch.float64)
    for p in (1, 2, 3, 12, 13):
        expected = wide(x).pow(p).mean().pow(1 / p)
        assert_value(backend, ff.pmean(x, p, stable=False), expected)
    assert ff.pmean(x, 2.5).isnan()
    for op in CONNECTIVES:
        check_connective(backend, op, x, x.flip(0))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.float16, torch.float32),
        (torch.float16, torch.bfloat16),
        (torch.float64, torch.float32),
        (torch.bool, torch.float16),
        (torch.float64, torch.int64),
    ],
    ids=label,
)
def test_mixed_dtypes_promote_as_in_torch(backend, left, right):
    for x_shape, y_shape in [((3,), (3,)), ((), (3,)), ((3,), ()), ((), ())]:
        x = backend.tensor(torch.full(x_shape, 0.25), left)
        y = backend.tensor(torch.full(y_shape, 0.75), right)
        result = ff.and_prod(x, y)
        assert result.dtype == (x * y).dtype
        assert_value(backend, result, exact_connective(ff.and_prod, wide(x), wide(y), 1e-4))


def test_numbers_and_crisp_tensors_are_truth_values(backend):
    x = uniform(backend, 3, dtype=torch.float64)
    assert_value(backend, ff.and_prod(x, 0.1, stable=False), x * 0.1)
    assert_value(backend, ff.implies_reichenbach(1, x, stable=False), x)
    crisp = backend.tensor([1, 0, 0, 0], torch.bool)
    assert_value(backend, ff.pmean(crisp, stable=False), 0.5)
    assert_value(backend, ff.pmean(crisp.long(), stable=False), 0.5)


def test_two_numbers_give_a_scalar_tensor():
    assert torch.equal(ff.and_prod(0.5, 0.25, stable=False), torch.tensor(0.125))


def test_one_tensor_as_both_operands(backend):
    x = uniform(backend, 5)
    ff.and_prod(x, x, stable=False).sum().backward()
    assert_gradient(backend, x.grad, 2 * x)


def test_other_eps(backend):
    x, y = uniform(backend, 2, 20)
    for op in MEANS:
        check_mean(backend, op, x, eps=0.125)
    for op in CONNECTIVES:
        check_connective(backend, op, x, y, eps=0.125)


def test_a_repeated_call_still_sees_modes_and_strides(backend):
    x = backend.tensor(torch.rand(6, 6) + 0.5, torch.bfloat16)
    for _ in range(2):
        by_row = ff.pmean(x, 2, 1)
    torch.testing.assert_close(ff.pmean(x.T, 2, 0), by_row)
    torch.testing.assert_close(ff.pmean(x.T, 2, 1), ff.pmean(x, 2, 0))
    with torch.autocast(backend.device.type):
        assert ff.pmean(x, 2, 1).dtype == torch.float32
    with torch.autograd.set_detect_anomaly(True), pytest.raises(ValueError, match=r"\[0, 1\]"):
        ff.pmean(x, 2, 1)
