"""One small case for each path through the kernels' launch arithmetic, against float64.

The sanitizers run this file too: test_sanitizers.py on the CPU, compute-sanitizer on a GPU.
"""

import mmap

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._formula import evaluate
from tests.support.backends import CPU_NAMES, SMALL_GRID
from tests.support.oracle import CONNECTIVES, DTYPES


def whole(*shape):
    return lambda make: make(*shape)


# Each layout takes a function that makes a dense tensor, and serves for values and masks alike.
REDUCTIONS = {
    "one element": (whole(1), None),
    "ragged pack": (whole(1027), None),
    "split": (whole(70_003), None),
    "misaligned": (lambda make: make(2049)[1:], None),
    "every other": (lambda make: make(4100)[::2], None),
    "rows": (whole(3, 2048), 1),
    "split rows": (whole(2, 33_001), 1),
    "short rows": (whole(301, 10), 1),
    "rows of one": (whole(70, 1), 1),
    "columns": (whole(9, 272), 0),
    "split columns": (whole(300, 131), 0),
    "split narrow columns": (whole(8300, 3), 0),
    "transposed": (lambda make: make(37, 24).T, 1),
    "middle axis": (whole(3, 40, 7), 1),
    "outer and inner axes": (whole(5, 6, 19), (0, 2)),
    "sliced axes": (lambda make: make(3, 4, 5, 6, 11)[:, 1:, :, 2:, 1:], (1, 3)),
    "rows of 100": (whole(260, 100), 1),
    "sliced short rows": (lambda make: make(270, 24)[:, 2:22], 1),
    "packed middle axis": (whole(3, 9, 24), 1),
    "expanded": (lambda make: make(9, 1).expand(9, 33), 1),
}
PAIRS = {
    "dense": (whole(2053), whole(2053)),
    "one misaligned": (lambda make: make(529)[1:], whole(528)),
    "one transposed": (whole(21, 34), lambda make: make(34, 21).T),
    "outer product": (lambda make: make(33, 2)[:, :1], lambda make: make(40)[::2]),
    "split sum down columns": (whole(270, 63), whole(63)),
    "split sum to a scalar": (whole(), whole(17_001)),
    "short rows and a column": (whole(290, 5), whole(290, 1)),
    "interleaved broadcast": (whole(3, 1, 5, 1), whole(4, 1, 9)),
}


def uniform(backend, layout, dtype):
    return layout(lambda *shape: torch.rand(shape).to(backend.device, dtype))


def flags(backend, layout):
    return layout(lambda *shape: (torch.rand(shape) < 0.8).to(backend.device))


def check(function, *inputs):
    def outcome(tensors, incoming=None):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        value = function(*leaves)
        incoming = torch.rand_like(value) + 0.5 if incoming is None else incoming.double()
        return incoming, value, torch.autograd.grad(value, leaves, incoming)

    incoming, value, gradients = outcome(inputs)
    with ff.use_backend("reference"):
        _, right_value, right_gradients = outcome([x.double() for x in inputs], incoming)

    limits = torch.finfo(value.dtype)
    # Half types are allowed one unit in the last place.
    rounding = limits.eps if limits.bits == 16 else 0
    subnormal = limits.eps * limits.tiny
    value_error, gradient_error = (1e-13, 1e-12) if limits.bits == 64 else (1e-6, 1e-5)
    torch.testing.assert_close(
        value.double(), right_value, rtol=rounding, atol=value_error, equal_nan=True
    )
    for found, right in zip(gradients, right_gradients, strict=True):
        allowed = gradient_error * right.abs().max().item() + subnormal
        torch.testing.assert_close(found.double(), right, rtol=rounding, atol=allowed)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.slow_when_interpreted
def test_reduction_layouts(backend, name, dtype):
    layout, dim = REDUCTIONS[name]
    x = uniform(backend, layout, dtype)
    # Alternating gives each layout and each dtype both forms, at half the cost.
    if (list(REDUCTIONS).index(name) + DTYPES.index(dtype)) % 2:
        mask = flags(backend, layout)
        check(lambda x: ff.pmean(x, 2.5, dim, mask=mask), x)
    else:
        check(lambda x: ff.pmean_error(x, 2, dim), x)


@pytest.mark.parametrize("p", [0.5, 1, 3, 4, 5, 6, 7, 8, 9, 10, 17.5])
def test_each_way_of_taking_a_power(backend, p):
    check(lambda x: ff.pmean_error(x, p, 1), uniform(backend, whole(5, 70), torch.float32))


@pytest.mark.parametrize("name", ["ragged pack", "short rows", "split columns"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow_when_interpreted
def test_small_powers_which_are_summed_in_float64(backend, name, dtype):
    layout, dim = REDUCTIONS[name]
    mask = flags(backend, layout)
    check(lambda x: ff.pmean(x, 0.1, dim, mask=mask), uniform(backend, layout, dtype))


@pytest.mark.parametrize("mask_shape", [(37,), (12, 1)])
@pytest.mark.parametrize("dim", [0, 1])
def test_broadcast_masks(backend, mask_shape, dim):
    mask = flags(backend, whole(*mask_shape))
    check(lambda x: ff.pmean(x, 2, dim, mask=mask), uniform(backend, whole(12, 37), torch.float32))


def test_float32_rows_of_half_input(backend):
    x = uniform(backend, whole(5, 70), torch.bfloat16).requires_grad_()
    with torch.autocast(backend.device.type):
        value = ff.pmean(x, 2, 1)
    (gradient,) = torch.autograd.grad(value.sum(), x)
    right_value = ((1 - 1e-4) * x.double() + 1e-4).square().mean(1).sqrt()
    torch.testing.assert_close(value, right_value.float(), rtol=0, atol=1e-6)
    torch.testing.assert_close(gradient, *torch.autograd.grad(right_value.sum(), x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PAIRS)
def test_connective_layouts(backend, name, dtype):
    check(ff.implies_reichenbach, *[uniform(backend, layout, dtype) for layout in PAIRS[name]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", CONNECTIVES)
def test_each_connective(backend, function, dtype):
    check(function, uniform(backend, whole(6, 40), dtype), uniform(backend, whole(40), dtype))


def untouched(backend, count, dtype):
    """Memory of which only the pages in use cost anything."""
    if backend.device.type == "cuda":
        return torch.empty(count, dtype=dtype, device=backend.device)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize), dtype=dtype)


@pytest.mark.parametrize("step", [2**30 + 8, 2**31 + 8], ids=["product", "stride"])
def test_offsets_past_32_bits(backend, step):
    rows = 2**31 // step + 2

    def spread(dense):
        memory = untouched(backend, (rows - 1) * step + 24, dense.dtype)
        return memory.as_strided((rows, 24), (step, 1)).copy_(dense)

    x = spread(uniform(backend, whole(rows, 24), torch.float16))
    mask = spread(flags(backend, whole(rows, 24)))
    for dim in (None, 0, 1):
        check(lambda x, dim=dim: ff.pmean_error(x, 2, dim, mask=mask), x)
    check(ff.and_prod, x, uniform(backend, whole(24), torch.float16))


FORMULAS = {
    "transitivity": ("x y", "y z", "x z", {"x": 7, "y": 18, "z": 5}, "x y z"),
    "free variable": ("x", "y", "y x", {"x": 35, "y": 6}, "y"),
    "split": ("x", "y", "x", {"x": 3, "y": 9001}, "x y"),
    "packs": ("x y", "y z", "x z", {"x": 12, "y": 8, "z": 24}, "x y z"),
    "short rows": ("x y", "x", "y", {"x": 300, "y": 6}, "y"),
    "scalar atom": ("", "x y", "y", {"x": 1, "y": 13}, "x y"),
}


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("backend", [*CPU_NAMES, "triton"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_streamed_formulas(backend, name, dtype):
    *variables, sizes, bound = FORMULAS[name]
    layouts = [whole(*[sizes[v] for v in names.split()]) for names in variables]
    guard = ff.atom(flags(backend, layouts[1]), variables[1]) if dtype == torch.float32 else None

    def formula(*tensors):
        a, b, c = map(ff.atom, tensors, variables)
        rule = ff.forall(bound, (a & b).implies(c), 2.5, where=guard)
        return evaluate.value_of(rule._bound, "streaming")

    check(formula, *[uniform(backend, layout, dtype) for layout in layouts])


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
class TestFittedTiles:
    @pytest.fixture(autouse=True)
    def _no_grid_is_small(self, backend, monkeypatch):
        monkeypatch.setattr(SMALL_GRID, 0)

    @pytest.mark.parametrize("name", REDUCTIONS)
    def test_reductions(self, backend, name):
        test_reduction_layouts(backend, name, torch.float32)

    @pytest.mark.parametrize("masked", [False, True])
    @pytest.mark.parametrize(("shape", "dim"), [((5, 2056), 1), ((300, 136), 0), ((70, 12), 0)])
    def test_lean_means_of_half_types(self, backend, shape, dim, masked):
        mask = flags(backend, whole(*shape)) if masked else None
        x = uniform(backend, whole(*shape), torch.float16)
        check(lambda x: ff.pmean(x, 2.5, dim, mask=mask), x)
        check(lambda x: ff.pmean(x / 64, 20, dim, mask=mask), x)  # which takes the second sweep

    @pytest.mark.parametrize("name", PAIRS)
    def test_connectives(self, backend, name):
        test_connective_layouts(backend, name, torch.float32)

    @pytest.mark.parametrize("name", FORMULAS)
    def test_formulas(self, backend, name):
        test_streamed_formulas(backend, name, torch.float32)


@pytest.mark.parametrize("backend", CPU_NAMES, indirect=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tiles_of_every_depth(backend, dtype):
    for length in [*range(2, 35), 47, 64, 128, 129]:
        x = uniform(backend, whole(531, length), dtype)
        check(lambda x: ff.pmean_error(x, 2, 1), x)


@pytest.mark.parametrize("backend", CPU_NAMES, indirect=True)
def test_tiles_within_a_longer_reduction(backend):
    """Neither a block of runs nor a split may end within a tile."""
    x = uniform(backend, whole(150, 70, 7), torch.float32)
    check(lambda x: ff.pmean(x, 3, (0, 2)), x)
    check(ff.and_prod, x, uniform(backend, whole(70, 1), torch.float32))


@pytest.mark.parametrize("p", [2, 8, 2.5, 11.5])
@pytest.mark.parametrize("dim", [0, 1])
def test_rows_whose_unscaled_powers_would_lose_digits(backend, p, dim):
    x = uniform(backend, whole(40, 40), torch.float32)
    scales = torch.logspace(0, -30, 40, device=backend.device).unsqueeze(dim)
    check(lambda x: ff.pmean(x * scales, p, dim, stable=False) / scales.squeeze(), x)
