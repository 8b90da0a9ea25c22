"""Picks how to evaluate one quantifier, from a rough model of the time forward and backward."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._ir import transforms
from fastfuzzy._ir.program import POWER_MEAN, Program, Shape
from fastfuzzy._ir.transforms import AxisSet, Part
from fastfuzzy._plan import contraction
from fastfuzzy._plan.contraction import Action, Schedule
from fastfuzzy._plan.expansion import NoContractionError

STREAMING, CONTRACTION = "streaming", "contraction"

# More than a day's work on any machine.
MAX_STREAMED_GROUNDINGS = 2**48
# Autograd keeps a contraction's intermediates: at most this many values, or 8 per input value.
_CONTRACTION_VALUES = 2**26
# A subformula is computed ahead if the grid repays a launch, and would repeat it this often.
_HOISTING_GROUNDINGS, _HOISTING_REPEATS = 2**17, 4


class _Rates(NamedTuple):
    """Seconds for each."""

    streamed_step: float  # at one grounding
    dense_value: float  # of a float64 intermediate
    multiply_add: float  # in a float64 matrix product


_CPU = _Rates(1.5e-10, 1.5e-9, 1.9e-10)  # fitted to two AVX2 cores
_GPU = _Rates(2e-12, 2e-11, 2e-12)  # not measured: the CPU's, scaled by typical throughput
_TORCH_OPERATION = 3e-5
_STREAMING_CALL = 1e-4
_REDUCTION_STEPS = 6  # what the reduction costs at each grounding
_BLOCKS_SLOWDOWN = 60


class Plan(NamedTuple):
    strategy: str
    reason: str
    seconds: float
    schedule: Schedule | None = None  # of a contraction
    parts: tuple[Part, ...] = ()  # if subformulas are computed ahead of the streaming


def whole_exponent(p: float | Tensor) -> int | None:
    """All that a plan needs to know of p."""
    return int(p) if type(p) is float and p.is_integer() and 1 <= p <= contraction.MAX_P else None


@functools.lru_cache(maxsize=4096)
def plan(
    program: Program,
    shapes: tuple[Shape, ...],
    whole_p: int | None,
    request: str,
    device: torch.device,
    forced: str | None = None,
) -> Plan:
    """`request` names the back end. Tests force each strategy."""
    sizes = program.sizes(shapes)
    groundings, rates = math.prod(sizes), _CPU if device.type == "cpu" else _GPU
    backend = selection.serving(request, device, program, selection.SERVED_P)
    work = groundings * (program.work + _REDUCTION_STEPS) * rates.streamed_step
    by_streaming = _STREAMING_CALL + work * (1 if backend.kernels else _BLOCKS_SLOWDOWN)
    try:
        if forced == STREAMING:
            raise NoContractionError("streaming was asked for")
        if not groundings:
            raise NoContractionError("the grid is empty")
        if forced is None and not any(program.lacking(spec.axes) for spec in program.inputs):
            raise NoContractionError("every atom is as large as the grid")
        if forced is None and by_streaming < 10 * _TORCH_OPERATION:
            raise NoContractionError("the grid is too small to repay it")
        if whole_p is None or program.reducer.kind != POWER_MEAN:
            raise NoContractionError(f"p is not a whole number from 1 to {contraction.MAX_P}")
        if device.type not in ("cpu", "cuda"):
            raise NoContractionError("it needs float64, which this device may lack")
        seconds, schedule = _cheapest_contraction(program, shapes, whole_p, rates)
        if forced is None and seconds >= by_streaming:
            raise NoContractionError(f"it would take about {milliseconds(seconds)}")
    except NoContractionError as objection:
        if forced == CONTRACTION and groundings:
            raise ValueError(f"no contraction: {objection}") from None
        if groundings > MAX_STREAMED_GROUNDINGS:
            raise ValueError(
                f"{groundings:.3g} groundings are more than the 2^48 that can be streamed, and "
                f"there is no contraction: {objection}"
            ) from None
        long_axes = [axis for axis, size in enumerate(sizes) if size >= _HOISTING_REPEATS]
        parts = (
            hoisting(program, frozenset(long_axes)) if groundings >= _HOISTING_GROUNDINGS else ()
        )
        return Plan(STREAMING, f"no contraction: {objection}", by_streaming, parts=parts)
    reason = (
        f"{len(schedule.summands)} terms; streaming would take about {milliseconds(by_streaming)}"
    )
    return Plan(CONTRACTION, reason, seconds, schedule)


def hoisting(program: Program, long_axes: AxisSet) -> tuple[Part, ...]:
    """Empty if there is nothing to compute ahead."""
    parts = transforms.hoisted(program, long_axes)
    return parts if len(parts) > 1 else ()


def _cheapest_contraction(
    program: Program, shapes: tuple[Shape, ...], p: int, rates: _Rates
) -> tuple[float, Schedule]:
    sizes = program.sizes(shapes)

    def size(axes: AxisSet) -> int:
        return math.prod([sizes[axis] for axis in axes])

    rows = size(transforms.axis_set(program.outputs[0].axes))
    atoms = [shape for number, shape in enumerate(shapes) if number != program.mask]
    given = sum(map(math.prod, atoms)) + rows
    options = []
    for schedule in contraction.schedules(program, sizes, p):
        operations = schedule.operations
        stored = sum(size(operation.axes) for operation in operations)
        read = sum(size(operations[i].axes) for operation in operations for i in operation.sources)
        products = sum(size(o.axes | o.detail) for o in operations if o.action is Action.DOT)
        calls = len(operations) + len(schedule.summands) + program.work + 4
        dense = stored + read + len(schedule.summands) * rows + given * 3
        seconds = calls * _TORCH_OPERATION + dense * rates.dense_value
        if stored <= max(_CONTRACTION_VALUES, 8 * given):
            options.append((seconds + products * rates.multiply_add, schedule))
    if not options:
        raise NoContractionError("it would take too much memory")
    return min(options, key=lambda option: option[0])


def milliseconds(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.2g}'):g} ms"
