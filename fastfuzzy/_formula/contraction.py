"""Sums an expanded term over the grid by eliminating one variable at a time.

Each monomial becomes a few sums and matrix products, and equal steps are shared between monomials.
They run as torch operations in float64, which autocast and TF32 leave alone.
"""

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._backends.program import Body
from fastfuzzy._formula import expansion, unfused
from fastfuzzy._formula.expansion import Axes, Factor, Polynomial
from fastfuzzy._formula.lowering import Problem, Shape

MAX_P = 32
_MAX_ORDERS = 24
# Far enough above float64's smallest number that whatever underflows cannot matter.
_SMALLEST_SAFE_TERM = 1e-250


class Op(enum.Enum):
    FACTOR = enum.auto()  # detail: the Factor
    GUARD = enum.auto()
    POWER = enum.auto()  # detail: the exponent
    TIMES = enum.auto()
    SUM = enum.auto()  # detail: the axes summed over
    DOT = enum.auto()  # the sum of a product; detail: the axes summed over


class Step(NamedTuple):
    op: Op
    sources: tuple[int, ...]
    detail: Any
    axes: Axes  # of the result


class Summand(NamedTuple):
    coefficient: float
    step: int | None  # None for the constant term
    absent: Axes  # quantified, but in no factor: summing over them multiplies by their sizes


class Schedule(NamedTuple):
    steps: tuple[Step, ...]
    summands: tuple[Summand, ...]


class _Scheduler:
    def __init__(self, node_axes: list[Axes], guard: Axes | None, order: tuple[int, ...]) -> None:
        self.node_axes, self.guard, self.order = node_axes, guard, order
        self.steps: list[Step] = []
        self.number_of: dict[Step, int] = {}

    def schedule(self, polynomial: Polynomial) -> Schedule:
        summands = tuple([self._summand(*term) for term in polynomial.items()])
        return Schedule(tuple(self.steps), summands)

    def _add(self, op: Op, sources: tuple[int, ...], detail: Any, axes: Axes) -> int:
        step = Step(op, sources, detail, axes)
        if step not in self.number_of:
            self.number_of[step] = len(self.steps)
            self.steps.append(step)
        return self.number_of[step]

    def _axes(self, numbers: Sequence[int]) -> Axes:
        return frozenset().union(*[self.steps[number].axes for number in numbers])

    def _times(self, a: int, b: int) -> int:
        return self._add(Op.TIMES, (min(a, b), max(a, b)), None, self._axes((a, b)))

    def _summand(self, monomial: expansion.Monomial, coefficient: float) -> Summand:
        live = [] if self.guard is None else [self._add(Op.GUARD, (), None, self.guard)]
        for factor, power in monomial:
            axes = self.node_axes[factor.literal >> 1]
            base = self._add(Op.FACTOR, (), factor, axes)
            live.append(base if power == 1 else self._add(Op.POWER, (base,), power, axes))
        absent = frozenset(self.order) - self._axes(live)
        for axis in self.order:
            involved = [number for number in live if axis in self.steps[number].axes]
            if involved:
                live = [number for number in live if number not in involved]
                live.append(self._eliminate(involved, frozenset(self.order) - self._axes(live)))
        return Summand(coefficient, functools.reduce(self._times, live) if live else None, absent)

    def _eliminate(self, involved: list[int], removable: Axes) -> int:
        while len(involved) > 2:
            # The pair whose product adds the fewest axes to the larger of the two.
            a, b = min(itertools.combinations(involved, 2), key=self._growth)
            involved = [*(n for n in involved if n not in (a, b)), self._times(a, b)]
        axes = self._axes(involved)
        op = Op.SUM if len(involved) == 1 else Op.DOT
        return self._add(op, tuple(sorted(involved)), axes & removable, axes - removable)

    def _growth(self, pair: tuple[int, int]) -> tuple[int, int]:
        joint = len(self._axes(pair))
        return joint - max(len(self.steps[number].axes) for number in pair), joint


def _axes_of(shape: Shape) -> Axes:
    return frozenset([dim for dim, size in enumerate(shape) if size != 1])


def schedules(problem: Problem) -> tuple[Schedule, ...] | str:
    """One for each order of elimination, or the reason why contraction cannot serve."""
    p = problem.mean.p
    if isinstance(p, Tensor) or not (1 <= p <= MAX_P and p == int(p)):
        return f"p is not a whole number from 1 to {MAX_P}"
    if problem.guard_shape is not None and not problem.checked:
        return "an unchecked atom might hold a NaN outside the guard"
    return _schedules(
        problem.body,
        tuple([_axes_of(shape) for shape in problem.atom_shapes]),
        None if problem.guard_shape is None else _axes_of(problem.guard_shape),
        problem.dims,
        Factor(problem.body.root ^ problem.mean.flip_input, problem.mean.eps),
        int(p),
    )


# No sizes in the key, so a new batch size costs no new expansion.
@functools.lru_cache(maxsize=1024)
def _schedules(
    body: Body,
    atom_axes: tuple[Axes, ...],
    guard: Axes | None,
    dims: tuple[int, ...],
    root: Factor,
    p: int,
) -> tuple[Schedule, ...] | str:
    axes, is_factor = expansion.node_axes(body, atom_axes)
    try:
        polynomial = expansion.expand(body, is_factor, root, p)
    except expansion.TooManyTermsError:
        return "the expansion has too many terms"
    if expansion.lower_bound(polynomial) < _SMALLEST_SAFE_TERM:
        return "with so small a shift, its powers could underflow"
    orders = itertools.islice(itertools.permutations(dims), _MAX_ORDERS)
    return tuple([_Scheduler(axes, guard, order).schedule(polynomial) for order in orders])


def run(
    schedule: Schedule, problem: Problem, guard: Tensor | None, atoms: Sequence[Tensor]
) -> Tensor:
    """Takes float64 atoms, and keeps the reduced axes."""
    literals = [step.detail.literal for step in schedule.steps if step.op is Op.FACTOR]
    factors = iter(unfused.literals_by_reference(problem.body, atoms, literals))
    values: list[Tensor] = []
    for op, sources, detail, _ in schedule.steps:
        inputs = [values[source] for source in sources]
        if op is Op.FACTOR:
            values.append(reference.lo(next(factors), detail.eps) if detail.eps else next(factors))
        elif op is Op.GUARD:
            assert guard is not None
            values.append(guard.to(torch.float64))
        elif op is Op.POWER:
            values.append(_power(inputs[0], detail))
        elif op is Op.TIMES:
            values.append(inputs[0] * inputs[1])
        elif op is Op.SUM:
            values.append(inputs[0].sum(tuple(detail), keepdim=True))
        else:
            values.append(_dot(inputs[0], inputs[1], detail))

    def weight(summand: Summand) -> float:
        return summand.coefficient * math.prod([problem.shape[dim] for dim in summand.absent])

    shape = [1 if dim in problem.dims else size for dim, size in enumerate(problem.shape)]
    constant = sum(weight(summand) for summand in schedule.summands if summand.step is None)
    total = atoms[0].new_full(shape, constant)
    for summand in schedule.summands:
        if summand.step is not None:
            total = total.add(values[summand.step], alpha=weight(summand))
    count = reference.count(guard, problem.shape, problem.dims, total.device)
    result = reference.finish(reference.Moments(total.new_ones(()), total, count), problem.mean)
    # The coefficients add up to 1 only within rounding. Autograd must not see this clamp.
    result.detach().clamp_(0, 1)
    return result


def _power(base: Tensor, exponent: int) -> Tensor:
    # Past the cube torch calls pow() for each element, which is many times slower.
    if exponent <= 3:
        return base**exponent
    square = _power(base, exponent // 2) ** 2
    return square * base if exponent % 2 else square


def _dot(a: Tensor, b: Tensor, summed: Axes) -> Tensor:
    if a.shape == b.shape:
        return (a * b).sum(tuple(summed), keepdim=True)
    axes = list(range(a.dim()))
    result = torch.einsum(a, axes, b, axes, [axis for axis in axes if axis not in summed])
    return result[tuple([None if axis in summed else slice(None) for axis in axes])]
