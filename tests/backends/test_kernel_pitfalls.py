"""Kinds of fault that users of other fused kernels have reported."""

import math
import os

import pytest
import torch

import fastfuzzy as ff
from tests.support.oracle import (
    CONNECTIVES,
    MEANS,
    assert_digits,
    assert_gradient,
    assert_value,
    check_connective,
    check_mean,
    label,
    random_like,
    random_mask,
    uniform,
)

B, B_VALUE, B_GRADIENT = [0.25, 0.75], 0.44094946, [0.6707354, 0.2236381]


def test_incoming_gradient_with_stride_zero(backend):
    x = backend.tensor([B] * 64)
    result = ff.pmean_error(x, dim=1)
    result.sum().backward()
    assert_value(backend, result, B_VALUE)
    assert_gradient(backend, x.grad, B_GRADIENT)


@pytest.mark.parametrize(
    "incoming",
    [
        lambda result: random_like(result.T).T,
        lambda result: random_like(result[:1]).expand_as(result),
        lambda result: random_like(result.repeat(2, 3))[1::2, 2::3],
    ],
    ids=["transposed", "expanded", "sliced"],
)
def test_incoming_gradient_with_other_strides(backend, incoming):
    x = uniform(backend, 5, 40, 3)
    for dim in range(3):
        check_mean(backend, ff.pmean_error, x, dim=dim, incoming=incoming)
    check_connective(backend, ff.and_prod, x[..., 0], x[0, :, 1], incoming=incoming)


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize(("shape", "dim"), [((65537, 2, 3), 2), ((65537,), 0)])
def test_more_rows_than_a_grid_axis_and_rows_longer_than_a_block(backend, shape, dim):
    x = backend.tensor(torch.full(shape, 0.5))
    result = ff.pmean_error(x, dim=dim)
    assert_value(backend, result, 0.49995)
    if not backend.interpreted:
        result.sum().backward()
        assert_gradient(backend, x.grad, 0.9999 * result.numel() / x.numel())


@pytest.mark.slow
@pytest.mark.may_fall_back
@pytest.mark.parametrize("backend", ["cpu", "triton", "cuda"], indirect=True)
def test_offsets_past_32_bits(backend):
    if backend.interpreted:
        pytest.skip("2^31 elements need a real GPU")
    if backend.device.type == "cuda":
        memory = torch.cuda.mem_get_info(backend.device)[0]
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if memory < 14 * 2**30:
        pytest.skip("needs 14 GiB of memory")
    n = 2**31 + 1
    x = torch.ones(n, dtype=torch.bfloat16, device=backend.device)
    x[-1] = 0
    with torch.autocast(backend.device.type):  # for a float32 result
        result = ff.pmean_error(x.requires_grad_())
    assert_digits(result, 0.9998977, 2e-7)
    (gradient,) = torch.autograd.grad(result, x)
    root = math.sqrt((1 + (n - 1) * 1e-8) / n)
    for place, term in [(0, 1e-4), (2**30, 1e-4), (-2, 1e-4), (-1, 1)]:
        assert_gradient(backend, gradient[place], 0.9999 * term / root / n)
    assert backend.calls.total() == 2
    if backend.device.type == "cuda":  # on the CPU all operators share one walk
        del gradient
        assert ff.and_prod(x.detach(), 0.5, stable=False)[-2:].tolist() == [0.5, 0]


def test_strides_past_32_bits(backend):
    # Only the pages that are touched take memory on the CPU.
    storage = torch.empty(2**31 + 2, dtype=torch.float16, device=backend.device)
    x = storage.as_strided((3, 2), (2**30, 1)).copy_(uniform(backend, 3, 2).detach())
    for dim in (None, 0, 1):
        check_mean(backend, ff.pmean_error, x, dim=dim)
    check_connective(backend, ff.and_prod, x, x[:, :1])


def test_backward_twice_leaves_saved_tensors_alone(backend):
    logits = backend.tensor([0, 0])
    result = ff.pmean_error(logits.sigmoid())
    for _ in range(2):
        assert_gradient(
            backend, torch.autograd.grad(result, logits, retain_graph=True)[0], 0.1249875
        )


def test_hessian(backend):
    hessian = torch.autograd.functional.hessian(ff.pmean_error, backend.tensor(B))
    assert_digits(hessian, [[-0.0895, 0.2683], [0.2683, -0.8047]], 5e-5)


def test_maximum_does_not_drop_nan(backend):
    assert ff.pmean_error(backend.tensor([1, math.nan]), stable=False).isnan()


@pytest.mark.parametrize("op", MEANS + CONNECTIVES, ids=label)
def test_inputs_and_incoming_gradient_are_unchanged(backend, op):
    x, y, mask = uniform(backend, 8, 64), uniform(backend, 8, 64), random_mask(backend, 8, 64)
    before = [tensor.clone() for tensor in (x, y, mask)]
    result = op(x, dim=0, mask=mask) if op in MEANS else op(x, y)
    incoming = random_like(result)
    before += [incoming.clone(), result.clone()]
    result.backward(incoming)
    assert all(map(torch.equal, before, (x, y, mask, incoming, result)))


def test_input_changed_before_backward_is_noticed(backend):
    if backend.name == "reference":
        pytest.skip("the reference saves intermediate values, not its input")
    x = uniform(backend, 4) * 1
    results = ff.pmean(x), ff.and_prod(x, x)
    x.mul_(0.5)
    for result in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_result_may_be_changed_in_place(backend):
    x = backend.tensor([B] * 2)
    ff.pmean_error(x, dim=1).mul_(2).sum().backward()
    assert_gradient(backend, x.grad / 2, B_GRADIENT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=label)
def test_unaligned_views_do_not_read_their_neighbours(backend, dtype):
    for start, length in [(1, 64), (3, 67), (8, 1025)]:
        frame = torch.full((3, length + 16), math.nan, dtype=dtype, device=backend.device)
        x = frame[:, start : start + length].copy_(uniform(backend, 3, length).detach())
        check_mean(backend, ff.pmean, x, dim=1)
        check_connective(backend, ff.or_prob_sum, x, x[:, :1])


@pytest.mark.parametrize("rank", [16, 17])
@pytest.mark.may_fall_back
@pytest.mark.slow_when_interpreted
def test_many_axes_that_cannot_merge(backend, rank):
    x = uniform(backend, *[2] * rank)
    mask = random_mask(backend, *[2] * rank).permute(*reversed(range(rank)))
    check_mean(backend, ff.pmean, x, mask=mask)
    assert bool(backend.calls) == (rank == 16 and backend.name != "reference")
