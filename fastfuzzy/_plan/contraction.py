"""Runs a schedule of eliminations as a few programs: matrix products, and fused passes between."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._base import caches
from fastfuzzy._base.graphs import post_order
from fastfuzzy._ir import moments
from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.conditions import inputs_of
from fastfuzzy._ir.moments import Moments
from fastfuzzy._ir.program import POWER_MEAN, Axes, Input, Output, Program, Reducer, Value
from fastfuzzy._ir.transforms import AxisSet, Part, without_unread_inputs
from fastfuzzy._plan.elimination import Action, Operation, Schedule

ApplyPart = Callable[[Program, list[Tensor]], Sequence[Tensor]]
_ELEMENTWISE = (Action.FACTOR, Action.POWER, Action.TIMES)


class Total(NamedTuple):
    """Summands that lack the same quantified axes. Summing over those multiplies by their sizes."""

    source: int  # among the inputs, and then the parts' outputs
    axes: Axes
    absent: AxisSet


class Contraction(NamedTuple):
    parts: tuple[Part, ...]
    totals: tuple[Total, ...]
    constant: float  # the term that has no factor
    dtype: torch.dtype
    converted: tuple[int, ...]  # the inputs that the parts read in that dtype
    counts: "Contraction | None"  # of the points where a condition that is the guard holds
    # If its result must be checked: the least mean of the powers that it can be trusted for.
    threshold: float | None = None


class UntrustedError(Exception):
    """The powers were too small for the contraction's dtype, or a NaN has reached them."""


def _turns(schedule: Schedule) -> list[dict[int, AxisSet]]:
    """The operations whose results are stored, with the grid of each, in the order of their turns.

    Each comes as late as it can, so that more of them share a pass.
    """
    operations = schedule.operations
    # Turns count from the end. For each operation, the earliest turn of any reader, and of any
    # matrix product: that reads only what is stored, while a pass can compute what is elementwise.
    first_read, first_multiplied = [0] * len(operations), [0] * len(operations)
    turns: dict[int, dict[int, AxisSet]] = {}
    for number, (action, sources, _, axes) in reversed(list(enumerate(operations))):
        computed_at = first_read[number]
        if action not in _ELEMENTWISE or first_multiplied[number]:
            stored_at = 1 + (first_multiplied if action in _ELEMENTWISE else first_read)[number]
            grid = axes.union(*[operations[source].axes for source in sources])
            turns.setdefault(stored_at, {})[number] = grid
            computed_at = max(computed_at, stored_at)
        for source in sources:
            first_read[source] = max(first_read[source], computed_at)
            if action is Action.PRODUCT:
                first_multiplied[source] = max(first_multiplied[source], computed_at)
    return [turns[turn] for turn in sorted(turns, reverse=True)]


class _Writer:
    def __init__(self, program: Program, schedule: Schedule, dtype: torch.dtype) -> None:
        self.program, self.operations, self.dtype = program, schedule.operations, dtype
        self.conditions = schedule.conditions
        crisp, specs = inputs_of(*program.conditions), [*enumerate(program.inputs)]
        self.converted = tuple([n for n, spec in specs if n not in crisp and not spec.is_index])
        inputs = [spec._replace(dtype=dtype) if n in self.converted else spec for n, spec in specs]
        self.b = Builder(inputs, schedule.steps)
        self.sources: dict[int, int] = {}  # of the operations that are stored so far
        self.parts: list[Part] = []

    def write_turn(self, grids: dict[int, AxisSet]) -> None:
        passes: dict[AxisSet | int, dict[int, Value]] = {}
        for number, grid in grids.items():
            value, is_product = (
                self._value(number),
                self.operations[number].action is Action.PRODUCT,
            )
            op, _, parameters = self.b.steps[value]
            if op == "load" and grid == self.operations[number].axes:
                self.sources[number] = int(parameters[0])
            else:
                passes.setdefault(number if is_product else grid, {})[number] = value
        for values in passes.values():
            sums = [(value, self.operations[number].axes) for number, value in values.items()]
            self.sources.update(zip(values, self._write_part(sums, self.dtype), strict=True))

    def _write_part(self, sums: list[tuple[Value, AxisSet]], dtype: torch.dtype) -> list[int]:
        """Sums each value down to its axes, and returns the sources of the results."""
        outputs = tuple([Output(value, tuple(sorted(axes)), dtype) for value, axes in sums])
        inputs, steps = tuple(self.b.inputs), tuple(self.b.steps)
        whole = Program(
            self.program.rank, dtype, inputs, steps, outputs, Reducer(), conditions=self.conditions
        )
        self.parts.append(without_unread_inputs(whole))
        return [self.b.add_input(Input(output.axes, dtype)) for output in outputs]

    def _value(self, number: int) -> Value:
        """At one point of its grid, before any sum."""
        if number in self.sources:
            return self.b.load(self.sources[number])
        operation = self.operations[number]
        return self._computed(operation, [self._value(source) for source in operation.sources])

    def _computed(self, operation: Operation, arguments: list[Value]) -> Value:
        b, action, detail = self.b, operation.action, operation.detail
        if action is Action.FACTOR:
            return b("lo", detail.value, detail.eps) if detail.eps else detail.value
        if action is Action.POWER:
            return self._power(arguments[0], detail)
        if action is Action.COMBINE:
            terms = [b.scaled(*pair) for pair in zip(arguments, detail, strict=True)]
            return functools.reduce(functools.partial(b, "add"), terms)
        return functools.reduce(functools.partial(b, "multiply"), arguments)

    def _power(self, base: Value, exponent: int) -> Value:
        if exponent == 1:
            return base
        half = exponent // 2
        return self.b("multiply", self._power(base, half), self._power(base, exponent - half))


@caches.memo
def of(program: Program, schedule: Schedule, dtype: torch.dtype) -> Contraction:
    writer = _Writer(program, schedule, dtype)
    for grids in _turns(schedule):
        writer.write_turn(grids)
    sources = {absent: writer.sources[number] for absent, number in schedule.totals.items()}
    totals = [
        Total(source, writer.b.inputs[source].axes, absent) for absent, source in sources.items()
    ]
    counts = None
    if schedule.counts is not None:  # in float64, where they are exact
        counts = of(program, schedule.counts, torch.float64)._replace(converted=())
    parts = tuple(writer.parts)
    return Contraction(parts, tuple(totals), schedule.constant, dtype, writer.converted, counts)


def moments_of(
    contraction: Contraction, apply: ApplyPart, program: Program, tensors: Sequence[Tensor]
) -> Moments:
    """In float64, on the grid's axes. It may raise an UntrustedError."""
    total = _total(contraction, apply, program, tensors)
    one, mask = total.new_ones(()), None
    if contraction.counts is not None:
        count = _total(contraction.counts, apply, program, tensors)
    else:
        if program.mask is not None:
            axes = program.inputs[program.mask].axes
            mask = reference.aligned(tensors[program.mask], axes, program.rank)
        sizes = program.sizes([tensor.shape for tensor in tensors])
        count = moments.count(mask, sizes, program.lacking(program.outputs[0].axes), one)
    least = contraction.threshold
    if least is not None and not (total.detach() >= least * count).all():
        raise UntrustedError
    return Moments(one, total, count)


def run(
    contraction: Contraction,
    apply: ApplyPart,
    program: Program,
    p: float,
    *tensors: Tensor,
    with_state: bool = False,
) -> list[Tensor]:
    """The state is for the kernels' use, and is not differentiable."""
    total, axes = moments_of(contraction, apply, program, tensors), program.outputs[0].axes
    if not program.reducer.has_state:
        return [reference.unaligned(total.s, axes).to(program.outputs[0].dtype)]
    result = moments.finish(total, program.reducer, p)
    # The coefficients add up to 1 only within rounding. Autograd must not see this clamp.
    found = result.detach()
    rounded = found.clamp(0, 1)
    result = torch.where((found - rounded).abs() < 1e-5, rounded, found) + (result - found)
    outputs = [reference.unaligned(result, axes).to(program.outputs[0].dtype)]
    if with_state:  # with m = R, since the plain sum of powers may be too small for float32
        root, n = moments.finish(total, Reducer(POWER_MEAN), p), total.n.expand_as(total.s)
        planes = [reference.unaligned(plane.detach(), axes) for plane in (root, n, n)]
        outputs.append(torch.stack(planes).to(program.dtype))
    return outputs


def _total(
    contraction: Contraction, apply: ApplyPart, program: Program, tensors: Sequence[Tensor]
) -> Tensor:
    # One tensor often stands in several atoms. It is converted once, and raised to a power once.
    read = dict.fromkeys([tensors[number] for number in contraction.converted])
    converted = {tensor: tensor.to(contraction.dtype) for tensor in read}
    values = [converted[t] if n in contraction.converted else t for n, t in enumerate(tensors)]
    done: dict[tuple[Any, ...], Sequence[Tensor]] = {}
    for part, numbers in contraction.parts:
        operands = [values[number] for number in numbers]
        shape, order = _apart_from_its_axes(part)
        if (key := (shape, *[id(operands[number]) for number in order])) not in done:
            done[key] = apply(part, operands)
        values += done[key]

    sizes = program.sizes([tensor.shape for tensor in tensors])
    bound = program.lacking(program.outputs[0].axes)

    def points(axes: Sequence[int] | AxisSet) -> float:
        return float(math.prod([sizes[axis] for axis in axes]))

    rows = [1 if axis in bound else size for axis, size in enumerate(sizes)]
    total = tensors[0].new_full(rows, contraction.constant * points(bound), dtype=torch.float64)
    for source, axes, absent in contraction.totals:
        summands = reference.aligned(values[source], axes, program.rank)
        total = total.add(summands.double(), alpha=points(absent))
    return total


@caches.memo
def _apart_from_its_axes(part: Program) -> tuple[Any, list[int]]:
    """What is the same for parts that compute alike, and the inputs in the order that it has."""
    if part.conditions:
        return part, [*range(len(part.inputs))]
    axes: dict[int | None, int] = {}
    places: dict[Value, int] = {}
    shape: list[tuple[Any, ...]] = []
    order: list[int] = []

    def renamed(own: Axes) -> tuple[int, ...]:
        return tuple([axes.setdefault(axis, len(axes)) for axis in own])

    for output in part.outputs:
        for value in post_order(output.value, lambda each: part.steps[each].arguments):
            op, arguments, parameters = part.steps[value]
            if value in places:
                continue
            if op == "load":
                order.append(int(parameters[0]))
                parameters = renamed(part.inputs[order[-1]].axes)
            places[value] = len(places)
            shape.append((op, tuple([places[each] for each in arguments]), parameters))
        shape.append((places[output.value], renamed(output.axes)))
    return tuple(shape), order
