"""The usual layouts are read where they lie: nothing of the input's size is saved or copied."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fastfuzzy as ff
from tests.support.backends import CPU_NAMES
from tests.support.memory import needs_resident_memory, peak_mebibytes
from tests.support.oracle import label, random_like, random_mask, uniform

# Saved state and partial sums are a few values a row.
SLACK = 0.25

LAYOUTS = {
    "whole": (lambda x: x, None),
    "inner": (lambda x: x, 2),
    "outer": (lambda x: x.flatten(0, 1), 0),
    "middle": (lambda x: x, 1),
    "transposed": (lambda x: x.permute(2, 0, 1), 2),
    "sliced": (lambda x: x[:, 1:], (0, 2)),
    "expanded": (lambda x: x[:1].expand_as(x), 2),
}


@pytest.fixture
def fused(backend):
    if backend.name == "reference":
        pytest.skip("the reference is not fused")
    return backend


def size_of(*tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def allocating(device, function):
    """What the function returns, and all the bytes it took from torch's allocator."""
    if device.type == "cuda":
        key = "requested_bytes.all.allocated"
        before = torch.cuda.memory_stats(device)[key]
        return function(), torch.cuda.memory_stats(device)[key] - before
    # A dispatch mode would send the call to the reference. The profiler does not.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        returned = function()
    return returned, sum(max(0, event.self_cpu_memory_usage) for event in trace.events())


def assert_lean(backend, function, inputs, grid_bytes):
    result, forward = allocating(backend.device, function)
    assert size_of(result) <= forward < size_of(result) + SLACK * grid_bytes
    incoming = random_like(result.new_empty(())).expand_as(result)
    _, backward = allocating(backend.device, lambda: torch.autograd.grad(result, inputs, incoming))
    assert size_of(*inputs) <= backward < size_of(*inputs) + SLACK * grid_bytes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mean_allocates_only_its_result_and_gradient(fused, layout):
    view, dim = LAYOUTS[layout]
    x = view(uniform(fused, 2, 64, 64, dtype=torch.float16))
    mask = random_mask(fused, x.shape[-1])
    assert_lean(fused, lambda: ff.pmean_error(x, 2, dim, mask=mask), [x], size_of(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
@pytest.mark.parametrize("layout", ["alike", "transposed", "broadcast"])
def test_connective_allocates_only_its_result_and_gradients(fused, layout, dtype):
    x, y = uniform(fused, 2, 64, 64, dtype=dtype)
    grid_bytes = size_of(x)
    x, y = {"alike": (x, y), "transposed": (x, y.T), "broadcast": (x[:, :1], y[0])}[layout]
    assert_lean(fused, lambda: ff.equiv_prod(x, y), [x, y], grid_bytes)


def test_only_the_inputs_and_three_values_a_row_are_saved(fused):
    x, mask = uniform(fused, 100, 10), random_mask(fused, 10)
    results = ff.pmean(x, dim=1, mask=mask), ff.and_prod(x, x[0])
    saved = [tensor for result in results for tensor in result.grad_fn.saved_tensors]
    inputs = x.data_ptr(), mask.data_ptr()
    others = [tensor for tensor in saved if tensor.data_ptr() not in inputs]
    # A tape keeps them in an arena of bytes, which it rounds up to a cache line.
    beyond = sum(tensor.untyped_storage().nbytes() for tensor in others) - 3 * size_of(x[:, 0])
    assert 0 <= beyond < 64


def test_one_kernel_call_each_way(fused):
    x, y = uniform(fused, 5, 10), uniform(fused, 5, 10)
    ff.pmean_error(ff.equiv_prod(x, y), dim=1).sum().backward()
    assert fused.calls == {"map": 1, "reduction": 1, "gradient": 2}


def test_results_and_gradients_keep_a_permuted_layout(fused):
    x = uniform(fused, 3, 4, 5).permute(2, 0, 1)
    assert ff.and_prod(x, x).stride() == x.stride()
    assert torch.autograd.grad(ff.pmean(x), x)[0].stride() == x.stride()


@needs_resident_memory
@pytest.mark.parametrize("backend", CPU_NAMES, indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_the_kernels_own_allocations_are_small_too(backend, layout):
    view, dim = LAYOUTS[layout]
    x = view(torch.rand(64, 256, 512)).requires_grad_()

    def mean():
        torch.autograd.grad(ff.pmean_error(x, 2.5, dim).sum(), x)

    def connective():
        row = x.detach()[0].requires_grad_()
        torch.autograd.grad(ff.equiv_prod(x.detach(), row), row, x.detach())

    for step in (mean, connective):
        assert 0.9 < peak_mebibytes(step) / (size_of(x) / 2**20) < 1 + SLACK
