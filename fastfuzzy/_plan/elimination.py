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
from fastfuzzy._ir.builder import pruned
from fastfuzzy._ir.conditions import inputs_of
from fastfuzzy._ir.program import Condition, Program, Shape, Step, Value
from fastfuzzy._ir.transforms import AxisSet, factors
from fastfuzzy._plan import expansion, guarding
from fastfuzzy._plan.expansion import Factor, NoContractionError, Polynomial

MAX_P = 32


class Action(enum.Enum):
    FACTOR = enum.auto()  # detail: the Factor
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
    gradient_cancels: bool  # an `or` is expanded, so that a factor stands beside its complement
    least_mean: float  # of the powers, for truth values in [0, 1]
    may_leak: bool  # a NaN that the guard hides would reach the totals
    counts: "Schedule | None"  # of the points where a condition that is the guard holds
    conditions: tuple[Condition, ...]  # which the steps test


class _Expanded(NamedTuple):
    polynomial: Polynomial
    steps: tuple[Step, ...]
    axes: dict[Value, AxisSet]  # of each factor
    guards: tuple[Factor, ...]  # each is 1 or 0, and all must hold
    has_or: bool
    may_leak: bool
    conditions: tuple[Condition, ...]


class _Scheduler:
    def __init__(self, expanded: _Expanded, order: tuple[int, ...]) -> None:
        self.expanded, self.order = expanded, order
        self.operations: list[Operation] = []
        self.number_of: dict[Operation, int] = {}

    def schedule(self, counts: Schedule | None = None) -> Schedule:
        expanded, polynomial, constant = self.expanded, self.expanded.polynomial, 0.0
        summands: dict[AxisSet, dict[int, float]] = {}
        for monomial, coefficient in polynomial.items():
            if monomial or expanded.guards:
                number, absent = self._summand(monomial)
                summands.setdefault(absent, {})[number] = coefficient
            else:
                constant = coefficient
        totals = {
            absent: self._add(Action.COMBINE, (*terms,), (*terms.values(),), self._axes([*terms]))
            for absent, terms in summands.items()
        }
        return Schedule(
            *(expanded.steps, tuple(self.operations), totals, constant, len(polynomial)),
            *(expanded.has_or, expansion.lower_bound(polynomial), expanded.may_leak, counts),
            expanded.conditions,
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

    def _factor(self, factor: Factor) -> int:
        return self._add(Action.FACTOR, (), factor, self.expanded.axes[factor.value])

    def _summand(self, monomial: expansion.Monomial) -> tuple[int, AxisSet]:
        """Its operation, and the quantified axes that it lacks."""
        live = []
        for factor, power in monomial:
            base, axes = self._factor(factor), self.expanded.axes[factor.value]
            live.append(base if power == 1 else self._add(Action.POWER, (base,), power, axes))
        for guard in map(self._factor, self.expanded.guards):
            # It joins every factor that has its axes, so that alike factors stay alike.
            covers = [self.operations[guard].axes <= self.operations[n].axes for n in live]
            live = [
                self._times(guard, n) if fits else n for n, fits in zip(live, covers, strict=True)
            ]
            live = live if any(covers) else [guard, *live]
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
    spans = set(expanded.axes.values())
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
    expanded, counts = _expanded(program, p), None
    if program.guard is not None:
        counts = _Scheduler(expanded._replace(polynomial={(): 1.0}), order).schedule()
    return _Scheduler(expanded, order).schedule(counts)


@caches.memo
def _expanded(program: Program, p: int) -> _Expanded:
    crisp = inputs_of(*program.conditions)
    if not {program.mask, *inputs_of(program.steps)}.isdisjoint(crisp):
        raise NoContractionError("a condition reads a mask that would be made a factor")
    guarded = guarding.as_factors(program)
    b, conditions = guarded.b, guarded.condition_axes
    if not all(conditions):
        raise NoContractionError("a condition has no variable")
    polynomial = expansion.expand(b, Factor(guarded.term, program.reducer.eps), p, conditions)

    used = sorted({*guarded.guards, *[f.value for monomial in polynomial for f, _ in monomial]})
    steps, values = pruned(b.steps, used)
    moved, axes = dict(zip(used, values, strict=True)), factors(b, conditions)
    renumbered = {
        tuple([(Factor(moved[value], eps), power) for (value, eps), power in monomial]): coefficient
        for monomial, coefficient in polynomial.items()
    }
    written = enumerate(b.steps[: guarded.term + 1])
    has_or = any(step.op == "or" for value, step in written if value not in axes)
    return _Expanded(
        *(renumbered, steps, {moved[value]: axes[value] for value in used}),
        tuple([Factor(moved[guard], 0.0) for guard in guarded.guards]),
        *(has_or, guarded.may_leak, guarded.conditions),
    )
