"""The CPU kernels convert float16 and bfloat16 themselves. These tests try every bit pattern."""

import pytest
import torch

import fastfuzzy as ff
from tests.support.backends import CPU_NAMES, running_on
from tests.support.oracle import label

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=label),
    # Contiguous runs convert a vector at a time, and strided ones do not.
    pytest.mark.parametrize("step", [1, 2]),
]


@pytest.fixture(params=CPU_NAMES, autouse=True)
def _on_cpu_kernels(request):
    with running_on(request.param) as backend:
        yield
    assert backend.calls


def every_value(dtype, step):
    patterns = torch.arange(-(2**15), 2**15).short().view(dtype)
    return patterns.repeat_interleave(step)[::step]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_every_value_loads_exactly(dtype, step):
    x = every_value(dtype, step)
    with torch.autocast("cpu"):  # for a float32 result
        result = ff.pmean(x[:, None], 2, dim=1, stable=False)
    # Each row's one term is its own maximum, so no arithmetic rounds it much.
    ordinary = (x > 0) & (x < 1e30)
    torch.testing.assert_close(result[ordinary], x[ordinary].float(), rtol=1e-6, atol=0)
    assert_same(ff.and_prod(x, 1, stable=False), x)


# Products of two halves are exact in float32. These give ties, near ties, underflow and overflow.
@pytest.mark.parametrize("factor", [0.5, 0.75, 1 - 2**-8, 1 + 2**-7, 0.333, 1.5, 3 * 2**-14])
def test_every_product_rounds_to_nearest_even(dtype, step, factor):
    x, y = every_value(dtype, step), torch.tensor(factor, dtype=dtype)
    assert_same(ff.and_prod(x, y, stable=False), (x.float() * y.float()).to(dtype))
