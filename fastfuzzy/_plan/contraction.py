"""Sums an expanded term over the grid by eliminating one variable at a time.

Each monomial becomes a few sums and matrix products. All monomials eliminate the variables in one
order, so that they share their equal operations; an einsum planner would take each by itself. They
run as torch operations in float64, which autocast and TF32 leave alone.
"""

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import moments, reference
from fastfuzzy._backends.moments import Moments
from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.ops import lo
from fastfuzzy._ir.program import POWER_MEAN, Program, Reducer, Shape, Step, Value
from fastfuzzy._ir.transforms import AxisSet, axis_set, factors
from fastfuzzy._plan import expansion
from fastfuzzy._plan.expansion import Factor, NoContractionError, Polynomial

MAX_P = 32
# Far enough above float64's smallest number that whatever underflows cannot matter.
_SMALLEST_SAFE_TERM = 1e-250


class Action(enum.Enum):
    FACTOR = enum.auto()  # detail: the Factor
    GUARD = enum.auto()
    POWER = enum.auto()  # detail: the exponent
    TIMES = enum.auto()
    SUM = enum.auto()  # detail: the axes summed over
    DOT = enum.auto()  # the sum of a product; detail: the axes summed over


class Operation(NamedTuple):
    action: Action
    sources: tuple[int, ...]
    detail: Any
    axes: AxisSet  # of the result


class Summand(NamedTuple):
    coefficient: float
    operation: int | None  # None for the constant term
    absent: AxisSet  # quantified, but in no factor: summing over them multiplies by their sizes


class Schedule(NamedTuple):
    steps: tuple[Step, ...]  # that compute the factors
    operations: tuple[Operation, ...]
    summands: tuple[Summand, ...]


class _Expanded(NamedTuple):
    polynomial: Polynomial
    steps: tuple[Step, ...]
    axes: dict[Value, AxisSet]  # of each factor
    guard: AxisSet | None


class _Scheduler:
    def __init__(self, expanded: _Expanded, order: tuple[int, ...]) -> None:
        self.expanded, self.guard, self.order = expanded, expanded.guard, order
        self.operations: list[Operation] = []
        self.number_of: dict[Operation, int] = {}

    def schedule(self) -> Schedule:
        summands = tuple([self._summand(*term) for term in self.expanded.polynomial.items()])
        return Schedule(self.expanded.steps, tuple(self.operations), summands)

    def _add(self, action: Action, sources: tuple[int, ...], detail: Any, axes: AxisSet) -> int:
        operation = Operation(action, sources, detail, axes)
        if operation not in self.number_of:
            self.number_of[operation] = len(self.operations)
            self.operations.append(operation)
        return self.number_of[operation]

    def _axes(self, numbers: Sequence[int]) -> AxisSet:
        return frozenset().union(*[self.operations[number].axes for number in numbers])

    def _times(self, a: int, b: int) -> int:
        return self._add(Action.TIMES, (min(a, b), max(a, b)), None, self._axes((a, b)))

    def _summand(self, monomial: expansion.Monomial, coefficient: float) -> Summand:
        live = [] if self.guard is None else [self._add(Action.GUARD, (), None, self.guard)]
        for factor, power in monomial:
            axes = self.expanded.axes[factor.value]
            base = self._add(Action.FACTOR, (), factor, axes)
            live.append(base if power == 1 else self._add(Action.POWER, (base,), power, axes))
        absent = frozenset(self.order) - self._axes(live)
        for axis in self.order:
            involved = [number for number in live if axis in self.operations[number].axes]
            if involved:
                live = [number for number in live if number not in involved]
                live.append(self._eliminate(involved, frozenset(self.order) - self._axes(live)))
        return Summand(coefficient, functools.reduce(self._times, live) if live else None, absent)

    def _eliminate(self, involved: list[int], removable: AxisSet) -> int:
        while len(involved) > 2:
            # The pair whose product adds the fewest axes to the larger of the two.
            a, b = min(itertools.combinations(involved, 2), key=self._growth)
            involved = [*(n for n in involved if n not in (a, b)), self._times(a, b)]
        axes = self._axes(involved)
        action = Action.SUM if len(involved) == 1 else Action.DOT
        return self._add(action, tuple(sorted(involved)), axes & removable, axes - removable)

    def _growth(self, pair: tuple[int, int]) -> tuple[int, int]:
        joint = len(self._axes(pair))
        return joint - max(len(self.operations[number].axes) for number in pair), joint


def schedules(program: Program, sizes: Shape, p: int) -> list[Schedule]:
    """One for each promising order of elimination. Raises a NoContractionError."""
    expanded = _expanded(program, p)
    spans = {*expanded.axes.values(), expanded.guard or frozenset()}
    bound = program.lacking(program.outputs[0].axes)
    orders = dict.fromkeys([_greedy_order(spans, bound, first, sizes) for first in bound])
    return [_schedule(program, p, order) for order in orders]


def _greedy_order(
    spans: set[AxisSet], bound: tuple[int, ...], first: int, sizes: Shape
) -> tuple[int, ...]:
    """After the first, always the variable whose elimination leaves the smallest tensor."""

    def left_by(axis: int) -> AxisSet:
        return frozenset().union(*[span for span in spans if axis in span]) - {axis}

    order = [first]
    while len(order) < len(bound):
        spans = {left_by(order[-1]), *[span for span in spans if order[-1] not in span]}
        remaining = [axis for axis in bound if axis not in order]
        order.append(min(remaining, key=lambda axis: math.prod([sizes[a] for a in left_by(axis)])))
    return tuple(order)


# No sizes in these keys, so a new batch size costs no new expansion.
@functools.lru_cache(maxsize=1024)
def _schedule(program: Program, p: int, order: tuple[int, ...]) -> Schedule:
    return _Scheduler(_expanded(program, p), order).schedule()


@functools.lru_cache(maxsize=1024)
def _expanded(program: Program, p: int) -> _Expanded:
    atoms = [spec for number, spec in enumerate(program.inputs) if number != program.mask]
    if program.mask is not None and not all(spec.in_range for spec in atoms):
        raise NoContractionError("an unchecked atom might hold a NaN outside the guard")
    b = Builder(program.inputs, program.steps)
    polynomial = expansion.expand(b, Factor(program.outputs[0].value, program.reducer.eps), p)
    if expansion.lower_bound(polynomial) < _SMALLEST_SAFE_TERM:
        raise NoContractionError("with so small a shift, its powers could underflow")

    used = sorted({factor.value for monomial in polynomial for factor, _ in monomial})
    steps, values = pruned(b.steps, used)
    moved, axes = dict(zip(used, values, strict=True)), factors(b)
    renumbered = {
        tuple([(Factor(moved[value], eps), power) for (value, eps), power in monomial]): coefficient
        for monomial, coefficient in polynomial.items()
    }
    guard = None if program.mask is None else axis_set(program.inputs[program.mask].axes)
    return _Expanded(renumbered, steps, {moved[value]: axes[value] for value in used}, guard)


def run(
    schedule: Schedule, program: Program, p: float, *tensors: Tensor, with_state: bool = False
) -> list[Tensor]:
    """The state is for the kernels' use, and is not differentiable."""
    total, axes = _moments(schedule, program, p, tensors), program.outputs[0].axes
    result = moments.finish(total, program.reducer, p)
    # The coefficients add up to 1 only within rounding. Autograd must not see this clamp.
    result = result.detach().clamp(0, 1) + (result - result.detach())
    outputs = [reference.unaligned(result, axes).to(program.outputs[0].dtype)]
    if with_state:  # with m = R, since the plain sum of powers may be too small for float32
        root, n = moments.finish(total, Reducer(POWER_MEAN), p), total.n.expand_as(total.s)
        planes = [reference.unaligned(plane.detach(), axes) for plane in (root, n, n)]
        outputs.append(torch.stack(planes).to(program.dtype))
    return outputs


def _moments(schedule: Schedule, program: Program, p: float, tensors: Sequence[Tensor]) -> Moments:
    sizes = program.sizes([tensor.shape for tensor in tensors])
    widened = functools.cache(Tensor.double)  # one tensor often stands in several atoms

    def load(number: int, _: int = 0) -> Tensor:
        tensor = widened(tensors[number])
        return reference.aligned(tensor, program.inputs[number].axes, program.rank)

    subformulas = reference.step_values(schedule.steps, load, p)
    guard = None if program.mask is None else load(program.mask)
    values: list[Tensor] = []
    for action, sources, detail, _ in schedule.operations:
        inputs = [values[source] for source in sources]
        if action is Action.FACTOR:
            value = subformulas[detail.value]
            values.append(lo(value, detail.eps) if detail.eps else value)
        elif action is Action.GUARD:
            assert guard is not None
            values.append(guard)
        elif action is Action.POWER:
            values.append(_power(inputs[0], detail))
        elif action is Action.TIMES:
            values.append(inputs[0] * inputs[1])
        elif action is Action.SUM:
            values.append(inputs[0].sum(tuple(detail), keepdim=True))
        else:
            values.append(_dot(inputs[0], inputs[1], detail))

    def weight(summand: Summand) -> float:
        return summand.coefficient * math.prod([sizes[axis] for axis in summand.absent])

    (output,) = program.outputs
    bound = program.lacking(output.axes)
    rows = [1 if axis in bound else size for axis, size in enumerate(sizes)]
    constant = sum(weight(summand) for summand in schedule.summands if summand.operation is None)
    total = torch.full(rows, constant, dtype=torch.float64, device=tensors[0].device)
    one = total.new_ones(())
    for summand in schedule.summands:
        if summand.operation is not None:
            total = total.add(values[summand.operation], alpha=weight(summand))
    return Moments(one, total, moments.count(guard, sizes, bound, one))


def _power(base: Tensor, exponent: int) -> Tensor:
    # Past the cube torch calls pow() for each element, which is many times slower.
    if exponent <= 3:
        return base**exponent
    square = _power(base, exponent // 2) ** 2
    return square * base if exponent % 2 else square


def _dot(a: Tensor, b: Tensor, summed: AxisSet) -> Tensor:
    if a.shape == b.shape:
        return (a * b).sum(tuple(summed), keepdim=True)
    axes = list(range(a.dim()))
    result = torch.einsum(a, axes, b, axes, [axis for axis in axes if axis not in summed])
    return result[tuple([None if axis in summed else slice(None) for axis in axes])]
