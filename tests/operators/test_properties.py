"""Generated shapes, strides, masks, dims and p, against the definitions in float64."""

import math

import pytest
import torch

import fastfuzzy as ff
from tests.support.oracle import CONNECTIVES, DTYPES, MEANS, check_connective, check_mean

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

# Around a vector, and around the lengths at which the CPU kernels change their runs.
LENGTHS = [1, 2, 3, 5, 8, 9, 16, 17, 31, 32, 33, 255, 256, 257, 1023, 1024, 1025, 2051]
EXPONENTS = st.integers(1, 12) | st.floats(0.1, 20) | st.sampled_from([0.1, 33, 100.5, 1000])
SHIFTS = st.sampled_from([1e-4, 0, 0.05])


def for_many_examples(backend, check):
    @hypothesis.settings(
        max_examples=15 if backend.interpreted else 100,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        torch.manual_seed(data.draw(st.integers(0, 1000)))
        check(data.draw)

    run()


def draw_shape(draw, backend):
    shape = []
    for _ in range(draw(st.sampled_from([2, 3, 4, 1, 5, 0]))):
        room = (5000 if backend.interpreted else 80_000) // math.prod(shape)
        shape.append(draw(st.sampled_from([length for length in LENGTHS if length <= room])))
    return draw(st.permutations(shape))


def draw_broadcastable(draw, shape):
    start = draw(st.sampled_from([0, 0, *range(len(shape) + 1)]))
    return [draw(st.sampled_from([size, size, 1])) for size in shape[start:]]


def draw_tensor(draw, backend, shape, dtype, low=0.01, high=0.99):
    """Any order of axes, each dense, padded, stepped or expanded, at any alignment."""
    strides, extent = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        step, padding = draw(st.sampled_from([(1, 0), (1, 0), (1, 0), (1, 1), (2, 0), (0, 0)]))
        strides[axis] = extent * step
        extent *= max(1, shape[axis] * step + padding)
    offset = draw(st.sampled_from([0, 1, 3]))
    values = torch.rand(extent + offset, dtype=torch.float64)
    values = values < 0.6 if dtype == torch.bool else low + (high - low) * values
    return values.to(backend.device, dtype).as_strided(shape, strides, offset)


def incoming_for(draw, backend):
    return lambda result: draw_tensor(draw, backend, result.shape, result.dtype, 0.5, 1.5)


def test_means(backend):
    def check(draw):
        shape = draw_shape(draw, backend)
        x = draw_tensor(draw, backend, shape, draw(st.sampled_from(DTYPES)))
        dims = [axis for axis in range(x.dim()) if draw(st.booleans())]
        dims = [axis - x.dim() * draw(st.booleans()) for axis in draw(st.permutations(dims))]
        mask = None
        if draw(st.booleans()):
            mask = draw_tensor(draw, backend, draw_broadcastable(draw, shape), torch.bool)
        op, p, keepdim = draw(st.sampled_from(MEANS)), draw(EXPONENTS), draw(st.booleans())
        incoming = incoming_for(draw, backend)
        check_mean(backend, op, x, p, dims, keepdim, mask, draw(SHIFTS), incoming)

    for_many_examples(backend, check)


def test_connectives(backend):
    def check(draw):
        shape, dtype = draw_shape(draw, backend), draw(st.sampled_from(DTYPES))
        op = draw(st.sampled_from(CONNECTIVES))
        ranges = [(0.01, 0.99)] * 2
        if op in (ff.equiv_prod, ff.implies_goguen):
            # Where the operands meet, one's gradient cancels and the other's jumps.
            ranges = draw(st.permutations([(0.01, 0.4), (0.6, 0.99)]))
        x, y = (
            draw_tensor(draw, backend, draw_broadcastable(draw, shape), dtype, *r) for r in ranges
        )
        wanted = draw(st.sampled_from([(True, True), (True, False), (False, True)]))
        check_connective(backend, op, x, y, draw(SHIFTS), incoming_for(draw, backend), wanted)

    for_many_examples(backend, check)
