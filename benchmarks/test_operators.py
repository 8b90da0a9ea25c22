"""Single operators, forward plus backward."""

import dataclasses
import math
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness
from benchmarks.harness import COMPILED, COPY, FLOOR, GPU_BACKENDS, LTNTORCH, OURS, Setting

BRAIN = torch.bfloat16


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    targets: tuple[float | None, float | None] = (None, None)  # LTNtorch, torch.compile
    dim: int | None = None
    p: float | None = 2  # None: the Reichenbach implication
    masked: bool = False
    dtype: torch.dtype = torch.float32
    layout: str = ""


SQUARE, HUGE = (4096, 4096), (2**14, 2**14)
CPU_CASES = [
    Case("2^24, whole tensor", SQUARE, (10, 1.3)),
    Case("2^24, whole tensor, p = 6", SQUARE, (10, 1.3), p=6),
    Case("2^24, rows of 4,096", SQUARE, (10, 1.3), dim=1),
    Case("2^24, columns of 4,096", SQUARE, (10, 1.3), dim=0),
    Case("2^24, rows of 10", (2**24 // 10, 10), (8, 1.3), dim=1),
    Case("2^24, p = 2.5", SQUARE, (7, 3), p=2.5),
    Case("2^24, masked", SQUARE, (12, 1.3), masked=True),
    Case("2^20", (2**20,), (5, 1.5)),
    Case("64", (64,), (2, None)),
    Case("Reichenbach, 2^24", SQUARE, (4, 1.3), p=None),
    Case("Reichenbach, 2^24, broadcast", SQUARE, p=None, layout="broadcast"),
    Case("2^24, middle axis of 256", (256, 256, 256), dim=1),
    Case("2^24, rows of 100", (2**24 // 100, 100), dim=1),
    Case("2^24, transposed rows", SQUARE, dim=1, layout="transposed"),
    Case("2^24, float64", SQUARE, dtype=torch.float64),
    Case("2^24, float16", SQUARE, dtype=torch.float16),
    Case("2^24, bfloat16", SQUARE, dtype=BRAIN),
    Case("10 times 2^24", (40960, 4096)),
]
GPU_CASES = [
    *(
        Case(f"2^28, {name}, {str(dtype)[6:]}", HUGE, (5, 1), dtype=dtype, **options)
        for dtype in (torch.float32, BRAIN)
        for name, options in {
            "whole tensor": {},
            "rows, p = 6": {"dim": 1, "p": 6},
            "columns": {"dim": 0},
            "whole tensor, p = 2.5": {"p": 2.5},
            "masked rows": {"dim": 1, "masked": True},
        }.items()
    ),
    Case("4,096", (4096,), (2.5, None)),
    Case("Reichenbach, 2^28", HUGE, p=None),
]
ROWS = [
    pytest.param(case, contender, marks=pytest.mark.only_on(device), id=f"{case.name}-{contender}")
    for device, cases, contenders in (
        ("cpu", CPU_CASES, [OURS, LTNTORCH, COMPILED, FLOOR]),
        ("cuda", GPU_CASES, [*GPU_BACKENDS, LTNTORCH, COMPILED, COPY]),
    )
    for case in cases
    for contender in contenders
]


def inputs_of(case: Case, setting: Setting) -> list[Tensor]:
    shape = [setting.size(size, min(size, 32)) for size in case.shape]
    options = {"dtype": case.dtype, "device": setting.device}
    if case.layout == "broadcast":
        return [torch.rand(shape[0], 1, **options), torch.rand(1, shape[1], **options)]
    x = torch.rand(shape, **options)
    if case.p is None:
        return [x, torch.rand(shape, **options)]
    return [x.T if case.layout == "transposed" else x] + [torch.rand_like(x) < 0.5] * case.masked


def operator_of(case: Case, library: object) -> Callable[..., Tensor]:
    if case.p is None:
        return library.ImpliesReichenbach()
    aggregator = library.AggregPMeanError(case.p)
    return lambda x, mask=None: aggregator(x, case.dim, mask=mask)


def read_then_read_and_write(x: Tensor) -> None:
    x.sum()
    x.mul(2)


@pytest.mark.parametrize(("case", "contender"), ROWS)
def test_operator(case: Case, contender: str, setting: Setting, measure: Callable) -> None:
    inputs = inputs_of(case, setting)
    x = inputs[0]
    if contender == FLOOR:
        if case.p is None:
            pytest.skip("the floor is that of a reduction")
        measure(case.name, contender, lambda: read_then_read_and_write(x))
    elif contender == COPY:
        target, large = torch.empty_like(x), math.prod(case.shape) > 2**20 and case.p is not None
        measure(case.name, COPY, lambda: target.copy_(x), "0.9" * large, 2 * x.nbytes)
    elif contender in (LTNTORCH, COMPILED):
        function = operator_of(case, harness.require_ltn(setting.device).fuzzy_ops)
        function = harness.compiled(function) if contender == COMPILED else function
        target = case.targets[contender == COMPILED]
        measure(
            case.name, contender, harness.forward_backward(function, *inputs), str(target or "")
        )
    else:
        # Each input is read twice and each gradient written; a connective's result, and its
        # gradient, move too.
        traffic = sum(t.nbytes * (2 + t.is_floating_point()) for t in inputs)
        traffic += 2 * x.nbytes * (case.p is None)
        step = harness.forward_backward(operator_of(case, ff.fuzzy_ops), *inputs)
        with harness.backend_of(contender, setting.device):
            measure(case.name, contender, step, traffic=traffic)
