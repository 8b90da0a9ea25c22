"""Single operators, forward plus backward."""

import dataclasses
import math
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness, plain
from benchmarks.harness import COMPILED, LTNTORCH, PLAIN, Contender, Measure, Setting

BRAIN = torch.bfloat16
FLOOR, COPY = "floor", "copy"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    dim: int | None = None
    p: float | None = 2  # None: the Reichenbach implication
    masked: bool = False
    dtype: torch.dtype = torch.float32
    layout: str = ""


SQUARE, HUGE = (4096, 4096), (2**14, 2**14)
# These are timed under both page settings.
PAGED_CASES = [
    Case("2^24, whole tensor", SQUARE, {COMPILED: 1.1, FLOOR: 0.95}),
    Case("2^24, p = 2.5", SQUARE, {COMPILED: 3.5}, p=2.5),
    Case("2^24, float16", SQUARE, {COMPILED: 1.1}, dtype=torch.float16),
    Case("columns of 4,099 by 4,093, p = 6", (4099, 4093), {COMPILED: 1.1}, dim=0, p=6),
    Case("2^24, rows of 10", (2**24 // 10, 10), {COMPILED: 1.5}, dim=1),
    Case("Reichenbach, 2^24", SQUARE, {COMPILED: 1.05}, p=None),
]
CPU_CASES = [
    Case("2^24, whole tensor, p = 6", SQUARE, p=6),
    Case("2^24, rows of 4,096", SQUARE, dim=1),
    Case("2^24, rows of 100", (2**24 // 100, 100), dim=1),
    Case("2^24, columns of 4,096", SQUARE, dim=0),
    Case("2^24, middle axis of 256", (256, 256, 256), dim=1),
    Case("2^24, transposed rows", SQUARE, dim=1, layout="transposed"),
    Case("2^24, masked", SQUARE, masked=True),
    Case("2^24, float64", SQUARE, dtype=torch.float64),
    Case("2^24, bfloat16", SQUARE, dtype=BRAIN),
    Case("Reichenbach, 2^24, broadcast", SQUARE, p=None, layout="broadcast"),
    Case("10 times 2^24", (40960, 4096)),
    Case("2^20", (2**20,), {COMPILED: 2}),
    Case("64", (64,), {LTNTORCH: 2.2}),
]
ON_AN_H100 = {LTNTORCH: 5, PLAIN: 5, COMPILED: 1, COPY: 0.9}
GPU_CASES = [
    Case("2^28, whole tensor, float32", HUGE, ON_AN_H100),
    Case("4,096", (4096,), {LTNTORCH: 2.5, PLAIN: 2.5}),
    Case("2^28, whole tensor, p = 2.5, bfloat16", HUGE, ON_AN_H100, p=2.5, dtype=BRAIN),
    Case("2^28, rows of 10, float32", (2**28 // 10, 10), ON_AN_H100, dim=1),
    Case("2^28, rows of 100, float32", (2**28 // 100, 100), ON_AN_H100, dim=1),
    Case("2^28, columns, bfloat16", HUGE, ON_AN_H100, dim=0, dtype=BRAIN),
    Case("Reichenbach, 2^28", HUGE, p=None),
    Case("2^28, whole tensor, bfloat16", HUGE, ON_AN_H100, dtype=BRAIN),
    Case("2^28, whole tensor, p = 2.5, float32", HUGE, ON_AN_H100, p=2.5),
    Case("2^28, columns, float32", HUGE, ON_AN_H100, dim=0),
    Case("2^28, rows, p = 6, float32", HUGE, ON_AN_H100, dim=1, p=6),
    Case("2^28, masked rows, bfloat16", HUGE, ON_AN_H100, dim=1, masked=True, dtype=BRAIN),
]
CASES = [
    pytest.param(case, marks=marks, id=case.name)
    for cases, marks in (
        (PAGED_CASES, [pytest.mark.only_on("cpu"), pytest.mark.paged]),
        (CPU_CASES, [pytest.mark.only_on("cpu")]),
        (GPU_CASES, [pytest.mark.only_on("cuda")]),
    )
    for case in cases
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


def fused_and_compiled(
    case: Case, inputs: list[Tensor], device: torch.device
) -> dict[str, Contender]:
    # Each input is read twice and each gradient written. A connective's result moves twice too.
    traffic = sum(t.nbytes * (2 + t.is_floating_point()) for t in inputs)
    traffic += 2 * inputs[0].nbytes * (case.p is None)
    ours = harness.forward_backward(operator_of(case, ff.fuzzy_ops), *inputs)
    theirs = harness.forward_backward(harness.compiled(operator_of(case, plain)), *inputs)
    return {
        **harness.on_each_backend(Contender(ours, traffic=traffic), device),
        COMPILED: Contender(theirs, case.targets.get(COMPILED)),
    }


@pytest.mark.parametrize("case", CASES)
def test_operator(case: Case, setting: Setting, measure: Measure) -> None:
    inputs, ltn = inputs_of(case, setting), harness.ltn_on(setting.device)
    name, library = (LTNTORCH, ltn.fuzzy_ops) if ltn else (PLAIN, plain)
    eager = harness.forward_backward(operator_of(case, library), *inputs)
    contenders = {name: Contender(eager, case.targets.get(name))}
    contenders |= fused_and_compiled(case, inputs, setting.device)

    x = inputs[0].detach()
    if setting.device.type == "cuda" and math.prod(case.shape) > 2**20:
        copy = torch.empty_like(x)
        contenders[COPY] = Contender(lambda: copy.copy_(x), case.targets.get(COPY), 2 * x.nbytes)
    elif case.p is not None and math.prod(case.shape) >= 2**20:
        contenders[FLOOR] = Contender(lambda: (x.sum(), x * 2), case.targets.get(FLOOR))
    measure(case.name, contenders)
