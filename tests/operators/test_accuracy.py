"""Accuracy against float64, the range of the results, and repeatability to the bit."""

import math

import pytest
import torch

import fastfuzzy as ff
from tests.support.oracle import (
    CONNECTIVES,
    DTYPES,
    MEANS,
    assert_gradient,
    assert_value,
    check_connective,
    check_mean,
    label,
    random_mask,
    uniform,
)


def typical_rows(length):
    """Untrained, saturated at either end, crisp, constant, and with one outlier."""
    r = torch.rand(length, dtype=torch.float64)
    outlier = (torch.arange(length) == length // 3).double()
    rows = [r, r**8, 1 - r**8, r * 1e-3, 1 - r * 1e-3, r.round(), r * 0, r * 0 + 1]
    return torch.stack([*rows, outlier, 1 - outlier])


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("p", [0.1, 0.5, 1, 1.5, 2, 3, 6, 8, 9, 15.5, 20, 20.5, 100, 999.5, 1000])
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_means_against_float64(backend, dtype, p):
    x = backend.tensor(typical_rows(100), dtype)
    check_mean(backend, ff.pmean_error, x, p, 1)
    if dtype == torch.float32 or not backend.interpreted:
        check_mean(backend, ff.pmean, x.T.repeat(1, 4), p, 0)


@pytest.mark.parametrize("p", [0.1, 2.5, 20, 1000])
def test_each_rows_gradient_is_accurate_on_its_own(backend, p):
    for row in typical_rows(300):
        check_mean(backend, ff.pmean_error, backend.tensor(row), p)


@pytest.mark.parametrize("p", [0.1, 0.5, 1, 2])
def test_equal_terms_which_all_round_the_same_way(backend, p):
    """The root multiplies the error of the sum by 1 / p."""
    for length in (17, 1024):
        rows = 16 if backend.interpreted and length > 100 else 200
        x = (1 - torch.logspace(-6, -1, rows))[:, None].repeat(1, length)
        x[:, 0] = 1
        check_mean(backend, ff.pmean, backend.tensor(x), p, 1)
        check_mean(backend, ff.pmean, backend.tensor(x.T.contiguous()), p, 0)


@pytest.mark.parametrize("p", [4, 5, 7, 10, 17])
def test_other_whole_p_without_the_shift(backend, p):
    check_mean(backend, ff.pmean, uniform(backend, 3, 70), p, 1, eps=0)


@pytest.mark.parametrize("eps", [1e-4, 0])
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("op", CONNECTIVES, ids=label)
def test_connectives_against_float64(backend, op, dtype, eps):
    corners = torch.tensor([0, 2**-10, 0.25, 0.5, 1 - 2**-8, 1])
    pairs = torch.cat([torch.cartesian_prod(corners, corners), 0.01 + 0.99 * torch.rand(100, 2)])
    x, y = backend.tensor(pairs.T.contiguous(), dtype)
    check_connective(backend, op, x, y, eps)


@pytest.mark.parametrize("op", CONNECTIVES, ids=label)
def test_saturated_connectives_keep_their_small_gradients(backend, op):
    low, high = uniform(backend, 40, high=1e-5), uniform(backend, 40, low=1 - 1e-5)
    for x, y in [(low, low.flip(0)), (low, high), (high, low), (high, high.flip(0))]:
        check_connective(backend, op, x, y)


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("eps", [1e-4, 0, 0.1])
def test_rounding_never_leaves_the_unit_interval(backend, eps):
    """LTNtorch checks the range of every operand, so one ulp too many would stop a training run."""
    steps = torch.arange(12) * 2.0**-24
    x = backend.tensor(torch.cat([steps, 1 - steps, torch.rand(12)]), requires_grad=False)
    results = [op(x[:, None], x, eps=eps) for op in CONNECTIVES]
    rows = x[:, None].repeat(1, 37)
    results += [op(rows, p, 1, eps=eps) for op in MEANS for p in (0.1, 1, 3, 7.5)]
    for result in results:
        assert ((result >= 0) & (result <= 1)).all()


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("p", [1, 2, 2.5, 12, 100.5])
@pytest.mark.parametrize("size", [1e-20, 1e-36, 1e-41])
def test_tiny_and_subnormal_rows_keep_their_gradient(backend, size, p):
    x = uniform(backend, 40, 40, low=size / 2, high=size)
    for dim in (0, 1):
        check_mean(backend, ff.pmean, x, p, dim, eps=0, incoming=lambda r: torch.full_like(r, 1e-6))
    result = ff.pmean(x, p, stable=False).item()
    assert size / 2 < result <= size


@pytest.mark.parametrize("dim", [0, 1])
def test_rows_of_zero_terms(backend, dim):
    x = backend.tensor(torch.zeros(40, 40))
    for p in (0.5, 2, 2.5):
        assert not ff.pmean(x, p, dim, stable=False).any()
    ff.pmean(x, 1, dim, stable=False).sum().backward()
    assert_gradient(backend, x.grad, 1 / 40)


@pytest.mark.parametrize("p", [1, 2, 2.5])
def test_zero_terms_before_the_first_positive_one(backend, p):
    x = uniform(backend, 2, 5000).detach()
    x[0, :4500], x[1, 500:] = 0, 0
    check_mean(backend, ff.pmean, x, p, 1, eps=0)


@pytest.mark.parametrize("p", [1e6, 2**31, 1e30, 1e200])
def test_huge_p_tends_to_the_extreme(backend, p):
    x = backend.tensor([0.25, 0.75, 0.5, 0.75])
    result = ff.pmean(x, p, stable=False)
    result.backward()
    assert_value(backend, result, 0.75 * 0.5 ** (1 / p))
    assert_gradient(backend, x.grad, [0, 0.5, 0, 0.5])


@pytest.mark.parametrize("p", [2, 7.5, 300])
@pytest.mark.parametrize("columns", [1, 40])
def test_sorted_input_which_rescales_at_every_step(backend, columns, p):
    length = (20_000 if backend.interpreted else 400_000) // columns
    x = torch.linspace(0, 1, length)[:, None].repeat(1, columns)
    check_mean(backend, ff.pmean, backend.tensor(x), p, 0)


@pytest.mark.parametrize(
    ("shape", "small_shape", "dim"),
    [
        ((70_001,), (20_001,), 0),
        ((2, 66_000), (2, 16_500), 1),
        ((1500, 33), (300, 33), 0),
        ((66_001, 2), (4500, 2), 0),
        ((1700, 3, 40), (411, 2, 40), (0, 2)),
    ],
    ids=str,
)
def test_split_reductions(backend, shape, small_shape, dim):
    shape = small_shape if backend.interpreted else shape  # GPU kernels split sooner
    x, mask = uniform(backend, *shape), random_mask(backend, *shape)
    mask.view(-1)[: mask.numel() * 2 // 3] = False  # some splits count nothing
    for p in [6] if backend.interpreted else [6, 0.5]:
        check_mean(backend, ff.pmean_error, x, p, dim, mask=mask)
    row = x.detach().mean(dim, keepdim=True)
    check_connective(backend, ff.implies_reichenbach, row, x, wanted=(True, False))


def test_nan_survives_the_merge_of_splits(backend):
    x = backend.tensor(torch.ones(2, 66_000), requires_grad=False)
    x[0, 0], x[0, -1], x[1, 0], x[1, -1] = math.nan, 0.5, 0.5, math.nan
    assert ff.pmean_error(x, dim=1, stable=False).isnan().all()


@pytest.mark.parametrize("dim", [None, 0])
def test_long_sums_do_not_drift(backend, dim):
    pattern = backend.tensor([0.1, 0.7], requires_grad=False)
    x = pattern.repeat_interleave(32).repeat(2**8 if backend.interpreted else 2**17).view(-1, 32)
    assert_value(backend, ff.pmean(x, 2, dim, stable=False), 0.5)


@pytest.fixture
def set_threads():
    threads = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(threads)


def test_same_call_gives_the_same_bits(backend, set_threads):
    x = uniform(backend, *((20, 100) if backend.interpreted else (600, 1100)))
    y = uniform(backend, x.shape[1])

    def run(threads):
        # Torch's own sums, and so the reference, depend on the number of threads.
        set_threads(threads if backend.name == "cpu" else 1)
        results = [ff.pmean_error(x, 2.5, dim) for dim in (None, 0, 1)] + [ff.equiv_prod(x, y)]
        return [
            *results,
            *torch.autograd.grad(sum(r.flatten()[::2].sum() for r in results), (x, y)),
        ]

    first = run(1)
    for threads in (2, 3):
        assert all(map(torch.equal, first, run(threads)))
