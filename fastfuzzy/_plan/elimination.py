"""Sums an expanded term over the grid by eliminating one variable at a time.

Each monomial becomes a few sums and matrix products. All monomials eliminate the variables in one
order, so that they share their equal operations; an einsum planner would take each by itself.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastfuzzy._base import caches
from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.conditions import inputs_of
from fastfuzzy._ir.program import Program, Shape, Step, Value
from fastfuzzy._ir.transforms import AxisSet, axis_set, condition_axes, factors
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
    SUM = enum.auto()  # of one source, or of the product of two if one has all the other's axes
    PRODUCT = enum.auto()  # of matrices
    COMBINE = enum.auto()  # a weighted sum; detail: the coefficients


class Operation(NamedTuple):
    action: Action
    sources: tuple[int, ...]
    detail: Any
    axes: AxisSet  # of the result


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    steps: tuple[Step, ...]  # that compute the factors
    operations: tuple[Operation, ...]
    totals: dict[AxisSet, int]  # by the quantified axes that are in none of their factors
    constant: float
    terms: int
    smallest_monomial: float  # for truth values in [0, 1], among the factors that are shifted
    gradient_cancels: bool  # an `or` is expanded, so that a factor stands beside its complement


class _Expanded(NamedTuple):
    polynomial: Polynomial
    steps: tuple[Step, ...]
    axes: dict[Value, AxisSet]  # of each factor
    guard: AxisSet | None
    has_or: bool


class _Scheduler:
    def __init__(self, expanded: _Expanded, order: tuple[int, ...]) -> None:
        self.expanded, self.guard, self.order = expanded, expanded.guard, order
        self.operations: list[Operation] = []
        self.number_of: dict[Operation, int] = {}

    def schedule(self) -> Schedule:
        polynomial, constant = self.expanded.polynomial, 0.0
        summands: dict[AxisSet, dict[int, float]] = {}
        for monomial, coefficient in polynomial.items():
            if monomial or self.guard is not None:
                number, absent = self._summand(monomial)
                summands.setdefault(absent, {})[number] = coefficient
            else:
                constant = coefficient
        totals = {
            absent: self._add(Action.COMBINE, (*terms,), (*terms.values(),), self._axes([*terms]))
            for absent, terms in summands.items()
        }
        smallest = min(math.prod([(f.eps or 1) ** k for f, k in each]) for each in polynomial)
        steps, operations = self.expanded.steps, tuple(self.operations)
        return Schedule(
            steps, operations, totals, constant, len(polynomial), smallest, self.expanded.has_or
        )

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

    def _summand(self, monomial: expansion.Monomial) -> tuple[int, AxisSet]:
        """Its operation, and the quantified axes that it lacks."""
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
        return functools.reduce(self._times, live), absent

    def _eliminate(self, involved: list[int], removable: AxisSet) -> int:
        while len(involved) > 2:
            # The pair whose product adds the fewest axes to the larger of the two.
            a, b = min(itertools.combinations(involved, 2), key=self._growth)
            involved = [*(n for n in involved if n not in (a, b)), self._times(a, b)]
        axes = self._axes(involved)
        spans = [self.operations[number].axes for number in involved]
        if axes in spans:
            return self._add(Action.SUM, tuple(sorted(involved)), None, axes - removable)
        for one, other in itertools.permutations(involved):
            # An axis of one side alone is no part of a matrix product.
            if own := (axes - self.operations[other].axes) & removable:
                return self._eliminate([self._eliminate([one], own), other], removable)
        return self._add(Action.PRODUCT, tuple(sorted(involved)), None, axes - removable)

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
@caches.memo
def _schedule(program: Program, p: int, order: tuple[int, ...]) -> Schedule:
    return _Scheduler(_expanded(program, p), order).schedule()


@caches.memo
def _expanded(program: Program, p: int) -> _Expanded:
    crisp, conditions = inputs_of(*program.conditions), condition_axes(program)
    if not {program.mask, *inputs_of(program.steps)}.isdisjoint(crisp):
        raise NoContractionError("a condition reads a mask that would be made a factor")
    if not all(conditions):
        raise NoContractionError("a condition has no variable")
    atoms = [spec for n, spec in enumerate(program.inputs) if n != program.mask and n not in crisp]
    if program.is_guarded and not all(spec.in_range for spec in atoms):
        raise NoContractionError("an unchecked atom might hold a NaN outside the guard")
    b = Builder(program.inputs, program.steps)
    polynomial = expansion.expand(
        b, Factor(program.outputs[0].value, program.reducer.eps), p, conditions
    )
    if p > 1 and expansion.lower_bound(polynomial) < _SMALLEST_SAFE_TERM:
        raise NoContractionError("with so small a shift, its powers could underflow")

    used = sorted({factor.value for monomial in polynomial for factor, _ in monomial})
    steps, values = pruned(b.steps, used)
    moved, axes = dict(zip(used, values, strict=True)), factors(b, conditions)
    renumbered = {
        tuple([(Factor(moved[value], eps), power) for (value, eps), power in monomial]): coefficient
        for monomial, coefficient in polynomial.items()
    }
    guard = None if program.mask is None else axis_set(program.inputs[program.mask].axes)
    guard = guard if program.guard is None else conditions[program.guard]
    has_or = any(step.op == "or" for value, step in enumerate(program.steps) if value not in axes)
    return _Expanded(renumbered, steps, {moved[v]: axes[v] for v in used}, guard, has_or)
