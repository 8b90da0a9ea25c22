"""Picks how to evaluate one quantifier, from a rough model of the time forward and backward."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import products, selection
from fastfuzzy._backends.interface import MAX_STREAMED_GROUNDINGS, check_groundings
from fastfuzzy._base import caches, modes, units
from fastfuzzy._ir import transforms
from fastfuzzy._ir.program import PLANES, POWER_MEAN, Program, Shape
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
_BLOCKS_SLOWDOWN = 60
_SMALLEST_FLOAT32_TERM = 1e-20  # beside which whatever underflows cannot matter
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
    sizes = program.sizes(shapes)
    groundings, rate = math.prod(sizes), rates.of(device, program.dtype)
    backend = selection.serving(request, device, program, selection.SERVED_P)
    work = groundings * (program.work + _REDUCTION_STEPS) * rate.streamed_step
    by_streaming = rate.call + work * (1 if backend.kernels else _BLOCKS_SLOWDOWN)
    try:
        if forced == STREAMING:
            raise NoContractionError("streaming was asked for")
        if not groundings:
            raise NoContractionError("the grid is empty")
        if forced is None and not any(program.lacking(spec.axes) for spec in program.inputs):
            raise NoContractionError("every atom is as large as the grid")
        if forced is None and by_streaming < 3 * rate.call:
            raise NoContractionError("the grid is too small to repay it")
        if program.reducer.kind != POWER_MEAN:
            raise NoContractionError("the aggregator is no p-mean")
        if whole_p is None:
            raise NoContractionError(f"p is not a whole number from 1 to {MAX_P}")
        if device.type not in ("cpu", "cuda"):
            raise NoContractionError("it needs float64, which this device may lack")
        seconds, terms, contracted = _cheapest_contraction(program, shapes, whole_p, device)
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
    reason = f"{terms} terms; streaming would take about {units.duration(by_streaming)}"
    return Plan(CONTRACTION, reason, seconds, contracted)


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
    streaming = Plan(STREAMING, "the guard is sparse", 0.0)
    is_plain = program.mask is None and not program.conditions  # a gather gives only floats
    if program.domain.numbering is None or not is_plain or forced == STREAMING:
        return streaming
    sizes, gathering = program.sizes(shapes), programs.gathering(program)
    gathered = tuple(
        [tuple([sizes[a] for a in s.axes if a is not None]) for s in gathering.twin.inputs]
    )
    points = _points({axis for spec in gathering.twin.inputs for axis in spec.axes}, sizes)
    stored = sum(map(math.prod, gathered))
    if forced is None and (stored * _GATHERING_GAIN > points or stored > _CONTRACTION_VALUES):
        return streaming
    dense = plan(gathering.twin, gathered, whole_p, request, device, forced)
    return streaming if dense.contraction is None else dense._replace(gathering=gathering)


def seconds_on_tuples(program: Program, sizes: Shape, tuples: int, device: torch.device) -> float:
    assert program.domain is not None
    rate = rates.of(device, program.dtype)
    dense = _points([a for a in range(program.rank) if a not in program.domain.axes], sizes)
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


def memory(plan: Plan, program: Program, shapes: tuple[Shape, ...], device: torch.device) -> int:
    """About how many bytes forward and backward take, if every atom needs a gradient."""
    sizes = program.sizes(shapes)
    inputs = program.inputs if plan.gathering is None else 2 * plan.gathering.twin.inputs
    atoms = sum(_points(spec.axes, sizes) for spec in inputs if spec.dtype.is_floating_point)
    rows = _points(program.outputs[0].axes, sizes)
    parts = plan.parts[:-1] if plan.contraction is None else plan.contraction.parts
    stored = sum(_points(output.axes, sizes) for part, _ in parts for output in part.outputs)
    itemsize = (plan.contraction or program).dtype.itemsize
    # What is stored has a gradient too, and the CPU sums a reused atom's gradient in float64.
    reused = [
        spec
        for spec in program.inputs
        if spec.dtype.is_floating_point and program.lacking(spec.axes)
    ]
    sums = (
        sum(_points(spec.axes, sizes) for spec in reused)
        if device.type == "cpu" and not program.domain
        else 0
    )
    return itemsize * (atoms + 2 * stored + (1 + len(PLANES)) * rows) + 8 * sums


def hoisting(program: Program, long_axes: AxisSet) -> tuple[Part, ...]:
    """Empty if there is nothing to compute ahead."""
    parts = () if program.domain else transforms.hoisted(program, long_axes)
    return parts if len(parts) > 1 else ()


def _cheapest_contraction(
    program: Program, shapes: tuple[Shape, ...], p: int, device: torch.device
) -> tuple[float, int, Contraction]:
    """With its seconds, and its number of terms."""
    sizes = program.sizes(shapes)
    rows = _points(program.outputs[0].axes, sizes)
    atoms = [
        shape
        for spec, shape in zip(program.inputs, shapes, strict=True)
        if spec.dtype.is_floating_point
    ]
    most_values = max(_CONTRACTION_VALUES, 8 * (sum(map(math.prod, atoms)) + rows))
    options = []
    for schedule in elimination.schedules(program, sizes, p):
        is_narrow = device.type == "cpu" and _suits_float32(program, schedule, sizes, p)
        found = contraction.of(program, schedule, torch.float32 if is_narrow else torch.float64)
        rate = rates.of(device, found.dtype)
        converted = [
            program.inputs[n] for n in found.converted if program.inputs[n].dtype != found.dtype
        ]
        stored = sum(_points(spec.axes, sizes) for spec in converted) + len(found.totals) * rows
        seconds = _FINISHING_PARTS * rate.part
        for part, _ in found.parts:
            points = _points({axis for spec in part.inputs for axis in spec.axes}, sizes)
            if products.terms_of(part):
                seconds += points * rate.multiply_add
            else:
                seconds += part.work * (rate.part_step + points * rate.fused_step)
                stored += 0 if device.type == "cpu" else part.work * points
            read = sum(_points(spec.axes, sizes) for spec in part.inputs)
            seconds += rate.part + read * rate.stored_value
            stored += sum(_points(output.axes, sizes) for output in part.outputs)
        if stored <= most_values:
            options.append((seconds + stored * rate.stored_value, schedule.terms, found))
    if not options:
        raise NoContractionError("it would take too much memory")
    return min(options, key=lambda option: option[0])


def _points(axes: Iterable[int | None], sizes: Shape) -> int:
    return math.prod([sizes[axis] for axis in axes if axis is not None])


def _suits_float32(program: Program, schedule: Schedule, sizes: Shape, p: int) -> bool:
    """Where matrix products gain by it, nothing leaves its range, and errors do not pile up."""
    operations, lengths = schedule.operations, []
    follows_a_product: list[bool] = []
    for action, sources, _, axes in operations:
        follows = any(follows_a_product[source] for source in sources)
        if action is Action.PRODUCT:
            lengths.append(
                math.inf if follows else _points(operations[sources[0]].axes - axes, sizes)
            )
        follows_a_product.append(follows or action is Action.PRODUCT)
    return (
        program.dtype == torch.float32
        and not schedule.gradient_cancels
        and max(lengths, default=math.inf) <= products.longest_float32_sum(p)
        and schedule.smallest_monomial > torch.finfo(torch.float32).tiny
        and program.reducer.eps**p > _SMALLEST_FLOAT32_TERM
        and math.prod(sizes) <= MAX_STREAMED_GROUNDINGS
    )
