"""Picks how to evaluate one quantifier, from a rough model of the time forward and backward."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import products, selection
from fastfuzzy._backends.interface import check_groundings
from fastfuzzy._base import caches, modes, units
from fastfuzzy._ir import transforms
from fastfuzzy._ir.conditions import inputs_of
from fastfuzzy._ir.program import (
    LOG_SUM,
    MAX_STREAMED_GROUNDINGS,
    POWER_MEAN,
    Program,
    Reducer,
    Shape,
)
from fastfuzzy._ir.transforms import AxisSet, Part
from fastfuzzy._plan import contraction, elimination, rates
from fastfuzzy._plan.contraction import Contraction
from fastfuzzy._plan.elimination import MAX_P, Action, Schedule
from fastfuzzy._plan.expansion import NoContractionError
from fastfuzzy._sparse import programs
from fastfuzzy._sparse.programs import Gathering
from fastfuzzy._sparse.tuples import MAX_INDEX

STREAMING, CONTRACTION = "streaming", "contraction"

# Autograd keeps a contraction's intermediates: at most this many values, or 8 per input value.
_CONTRACTION_VALUES = 2**26
# A subformula is computed ahead if the grid repays a launch, and would repeat it this often.
_HOISTING_GROUNDINGS, _HOISTING_REPEATS = 2**17, 4
_REDUCTION_STEPS = 6  # what the reduction costs at each grounding
BLOCKS_SLOWDOWN = 60
# Beside such a mean of powers, whatever underflows cannot matter.
_SMALLEST_MEAN = {torch.float32: 1e-20, torch.float64: 1e-250}
_WIDEST_P = 6  # up to which float64 holds the power of any float32
_FINISHING_PARTS = 3  # what a contraction's root costs
# What a tuple costs beside its points, and what listing a mask's does, in streamed steps. Listing
# takes about twice as long, but most masks are used again.
_TUPLE_STEPS, _SORTING_STEPS, _SCANNING_STEPS = 100, 300, 4
_GATHERED_SLOWDOWN = 2
_GATHERING_GAIN = 8  # storing what is gathered must spare so many times as many points
# Reading a mask waits for a GPU, so it is left to quantifiers that take this many seconds.
_WORTH_SAMPLING, _SAMPLE = 2e-3, 4096


class Plan(NamedTuple):
    strategy: str
    reason: str
    seconds: float
    contraction: Contraction | None = None
    parts: tuple[Part, ...] = ()  # if subformulas are computed ahead of the streaming
    gathering: Gathering | None = None  # if it is a dense twin that is contracted
    fallback: "Plan | None" = None  # if the contraction's result must be checked

    @property
    def unchecked(self) -> "Plan":
        """For where no value can be read."""
        return self if self.fallback is None else self.fallback.unchecked


def whole_exponent(p: float | Tensor) -> int | None:
    """All that a plan needs to know of p."""
    return int(p) if type(p) is float and p.is_integer() and 1 <= p <= MAX_P else None


def plan_for(
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor,
    request: str,
    forced: str | None = None,
) -> Plan:
    shapes = tuple([tensor.shape for tensor in tensors[: len(program.inputs)]])
    return plan(program, shapes, whole_exponent(p), request, tensors[0].device, forced)


@caches.memo
def plan(
    program: Program,
    shapes: tuple[Shape, ...],
    whole_p: int | None,
    request: str,
    device: torch.device,
    forced: str | None = None,
) -> Plan:
    """`request` names the back end. Tests force each strategy."""
    if program.domain is not None:
        return _sparse_plan(program, shapes, whole_p, request, device, forced)
    # To check a result is to read it, and so to wait for a GPU.
    checkable = (torch.float32, torch.float64) if device.type == "cpu" else ()
    return _dense_plan(program, shapes, whole_p, request, device, forced, checkable)


def _dense_plan(
    program: Program,
    shapes: tuple[Shape, ...],
    whole_p: int | None,
    request: str,
    device: torch.device,
    forced: str | None,
    checkable: tuple[torch.dtype, ...],
) -> Plan:
    """A contraction in one of those dtypes need not be sure to succeed."""
    sizes = program.sizes(shapes)
    groundings, rate = math.prod(sizes), rates.of(device, program.dtype)
    backend = selection.serving(request, device, program, selection.SERVED_P)
    by_streaming = seconds_streaming(program, groundings, backend.kernels is not None, device)
    try:
        if forced == STREAMING:
            raise NoContractionError("streaming was asked for")
        if not groundings:
            raise NoContractionError("the grid is empty")
        if forced is None and not any(program.lacking(spec.axes) for spec in program.inputs):
            raise NoContractionError("every atom is as large as the grid")
        if forced is None and by_streaming < 3 * rate.call:
            raise NoContractionError("the grid is too small to repay it")
        if program.reducer.kind == LOG_SUM or program.reducer == Reducer():
            raise NoContractionError("its terms are logarithms")
        if not program.reducer.is_a_power_sum:
            raise NoContractionError("the aggregator is no p-mean")
        if whole_p is None:
            raise NoContractionError(f"p is not a whole number from 1 to {MAX_P}")
        if device.type not in ("cpu", "cuda"):
            raise NoContractionError("it needs float64, which this device may lack")
        seconds, terms, contracted = _cheapest_contraction(
            program, shapes, whole_p, device, checkable
        )
        if forced is None and seconds >= by_streaming:
            raise NoContractionError(f"it would take about {units.duration(seconds)}")
    except NoContractionError as objection:
        if forced == CONTRACTION and groundings:
            raise ValueError(f"no contraction: {objection}") from None
        check_groundings(groundings, f", and there is no contraction: {objection}")
        long_axes = [axis for axis, size in enumerate(sizes) if size >= _HOISTING_REPEATS]
        parts = (
            hoisting(program, frozenset(long_axes)) if groundings >= _HOISTING_GROUNDINGS else ()
        )
        return Plan(STREAMING, f"no contraction: {objection}", by_streaming, parts=parts)
    counted = "1 term" if terms == 1 else f"{terms} terms"
    reason = f"{counted}; streaming would take about {units.duration(by_streaming)}"
    if contracted.threshold is None:
        return Plan(CONTRACTION, reason, seconds, contracted)
    wider = checkable[checkable.index(contracted.dtype) + 1 :]
    fallback = _dense_plan(program, shapes, whole_p, request, device, None, wider)
    return Plan(CONTRACTION, reason, seconds, contracted, fallback=fallback)


def _sparse_plan(
    program: Program,
    shapes: tuple[Shape, ...],
    whole_p: int | None,
    request: str,
    device: torch.device,
    forced: str | None,
) -> Plan:
    """Its time depends on the tuples, so `seconds_on_tuples` gives that."""
    assert program.domain is not None
    if objection := _objection_on_tuples(program, shapes, forced):
        return Plan(STREAMING, f"no contraction: {objection}", 0.0)
    sizes, gathering = program.sizes(shapes), programs.gathering(program)
    dense = plan(
        gathering.twin, _shapes_of(gathering.twin, sizes), whole_p, request, device, forced
    )

    def on_tuples(found: Plan) -> Plan:
        if found.contraction is None:
            return Plan(STREAMING, found.reason, 0.0)
        fallback = found.fallback and on_tuples(found.fallback)
        return found._replace(gathering=gathering, fallback=fallback)

    return on_tuples(dense)


def _shapes_of(program: Program, sizes: Shape) -> tuple[Shape, ...]:
    return tuple([tuple([sizes[a] for a in s.axes if a is not None]) for s in program.inputs])


def _objection_on_tuples(
    program: Program, shapes: tuple[Shape, ...], forced: str | None
) -> str | None:
    """To gathering the atoms at each tuple, and contracting those."""
    assert program.domain is not None
    sparse, crisp = set(program.domain.axes), {program.mask, *inputs_of(*program.conditions)}
    if forced == STREAMING:
        return "streaming was asked for"
    if program.reducer.kind != POWER_MEAN:
        return "the aggregator is no p-mean"
    if program.domain.numbering is None:
        return "it reduces over the relation's tuples"
    if any(not sparse.isdisjoint(program.inputs[n].axes) for n in crisp if n is not None):
        return "a mask or a comparison has the relation's variables"  # a gather gives only floats
    sizes, twin = program.sizes(shapes), programs.gathering(program).twin
    points = points_of({axis for spec in twin.inputs for axis in spec.axes}, sizes)
    stored = sum(map(math.prod, _shapes_of(twin, sizes)))
    if forced is None and stored * _GATHERING_GAIN > points:
        return "the atoms at each tuple are nearly as large as the grid"
    if forced is None and stored > _CONTRACTION_VALUES:
        return "the atoms at each tuple would take too much memory"
    return None


def seconds_streaming(
    program: Program, groundings: int, has_kernels: bool, device: torch.device
) -> float:
    rate = rates.of(device, program.dtype)
    work = groundings * (program.work + _REDUCTION_STEPS) * rate.streamed_step
    return rate.call + work * (1 if has_kernels else BLOCKS_SLOWDOWN)


def seconds_on_tuples(program: Program, sizes: Shape, tuples: int, device: torch.device) -> float:
    assert program.domain is not None
    rate = rates.of(device, program.dtype)
    dense = points_of([a for a in range(program.rank) if a not in program.domain.axes], sizes)
    check_groundings(tuples * dense)
    steps = _TUPLE_STEPS + dense * _GATHERED_SLOWDOWN * (program.work + _REDUCTION_STEPS)
    return 2 * rate.call + tuples * steps * rate.streamed_step


def may_list_its_mask(plan: Plan, program: Program) -> bool:
    return program.mask is not None and program.domain is None and plan.seconds >= _WORTH_SAMPLING


def on_its_mask(plan: Plan, program: Program, tensors: Sequence[Tensor]) -> Plan | None:
    """A better plan, if a sample shows a dense guard to be so rarely true that listing it pays."""
    if program.mask is None or not may_list_its_mask(plan, program):
        return None
    mask, sizes = tensors[program.mask], program.sizes([tensor.shape for tensor in tensors])
    if not mask.dim() or not modes.holds_values(mask) or max(mask.shape) > MAX_INDEX:
        return None
    step = next(
        n for n in itertools.count(mask.numel() // _SAMPLE + 1) if math.gcd(n, mask.numel()) == 1
    )
    sample = mask.take(torch.arange(0, mask.numel(), step, device=mask.device))
    tuples = int(sample.count_nonzero()) * step
    rate = rates.of(mask.device, program.dtype)
    listing = (mask.numel() * _SCANNING_STEPS + tuples * _SORTING_STEPS) * rate.streamed_step
    sparse = seconds_on_tuples(programs.on_its_mask(program), sizes, tuples, mask.device)
    reason = (
        f"the guard is true at about {tuples:,} of its {mask.numel():,} points, and only those run"
    )
    return Plan(STREAMING, reason, listing + sparse) if listing + sparse < plan.seconds else None


def hoisting(program: Program, long_axes: AxisSet) -> tuple[Part, ...]:
    """Empty if there is nothing to compute ahead."""
    parts = () if program.domain else transforms.hoisted(program, long_axes)
    return parts if len(parts) > 1 else ()


def _cheapest_contraction(
    program: Program,
    shapes: tuple[Shape, ...],
    p: int,
    device: torch.device,
    checkable: tuple[torch.dtype, ...],
) -> tuple[float, int, Contraction]:
    """With its seconds, and its number of terms."""
    sizes = program.sizes(shapes)
    rows = points_of(program.outputs[0].axes, sizes)
    atoms = [
        shape
        for spec, shape in zip(program.inputs, shapes, strict=True)
        if spec.dtype.is_floating_point
    ]
    most_values = max(_CONTRACTION_VALUES, 8 * (sum(map(math.prod, atoms)) + rows))
    options = []
    for schedule in elimination.schedules(program, sizes, p):
        is_narrow = device.type == "cpu" and _suits_float32(program, schedule, sizes, p)
        found = _trusted(program, schedule, p, is_narrow, checkable)
        rate = rates.of(device, found.dtype)
        converted = [
            program.inputs[n] for n in found.converted if program.inputs[n].dtype != found.dtype
        ]
        stored = sum(points_of(spec.axes, sizes) for spec in converted) + len(found.totals) * rows
        seconds = _FINISHING_PARTS * rate.part
        for part, _ in (*found.parts, *(found.counts.parts if found.counts else ())):
            points = points_of({axis for spec in part.inputs for axis in spec.axes}, sizes)
            if products.terms_of(part):
                seconds += points * rate.multiply_add
            else:
                seconds += part.work * (rate.part_step + points * rate.fused_step)
                stored += 0 if device.type == "cpu" else part.work * points
            read = sum(points_of(spec.axes, sizes) for spec in part.inputs)
            seconds += rate.part + read * rate.stored_value
            stored += sum(points_of(output.axes, sizes) for output in part.outputs)
        if stored <= most_values:
            options.append((seconds + stored * rate.stored_value, schedule.terms, found))
    if not options:
        raise NoContractionError("it would take too much memory")
    return min(options, key=lambda option: option[0])


def _trusted(
    program: Program,
    schedule: Schedule,
    p: int,
    is_narrow: bool,
    checkable: tuple[torch.dtype, ...],
) -> Contraction:
    """In the narrowest dtype whose result is sure to be right, or can be checked."""
    for dtype in (torch.float32, torch.float64)[not is_narrow :]:
        if dtype == torch.float32:
            is_in_range = schedule.least_mean > _SMALLEST_MEAN[dtype]
        else:
            is_wider = program.dtype == torch.float32 and p <= _WIDEST_P
            is_in_range = p == 1 or is_wider or schedule.least_mean >= _SMALLEST_MEAN[dtype]
        if is_in_range and not schedule.may_leak:
            return contraction.of(program, schedule, dtype)
        if dtype in checkable:
            least = 0.0 if is_in_range else _SMALLEST_MEAN[dtype]
            return contraction.of(program, schedule, dtype)._replace(threshold=least)
    if schedule.may_leak:
        raise NoContractionError("an unchecked atom might hold a NaN outside the guard")
    raise NoContractionError("with so small a shift, its powers could underflow")


def points_of(axes: Iterable[int | None], sizes: Shape) -> int:
    return math.prod([sizes[axis] for axis in axes if axis is not None])


def _suits_float32(program: Program, schedule: Schedule, sizes: Shape, p: int) -> bool:
    """Where matrix products gain by it, no power is subnormal, and errors do not pile up."""
    operations, verdicts = schedule.operations, []
    follows_a_product: list[bool] = []
    least: list[float] = []  # of each result, where only the shifted factors count
    for action, sources, detail, axes in operations:
        follows = any(follows_a_product[source] for source in sources)
        own = math.prod([least[source] for source in sources if action is not Action.COMBINE])
        if action is Action.PRODUCT:
            length = points_of(operations[sources[0]].axes - axes, sizes)
            verdicts.append(
                not follows and products.keeps_float32(p, length, points_of(axes, sizes))
            )
            own *= min(length, products.piece_for(p))
        elif action in (Action.FACTOR, Action.POWER):
            own = (detail.eps or 1) if action is Action.FACTOR else own**detail
        follows_a_product.append(follows or action is Action.PRODUCT)
        least.append(own)
    return (
        program.dtype == torch.float32
        and not schedule.gradient_cancels
        and set(verdicts) == {True}
        and min(least) > torch.finfo(torch.float32).tiny
        and math.prod(sizes) <= MAX_STREAMED_GROUNDINGS
    )
