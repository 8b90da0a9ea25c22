"""An extreme as nested ones, with the same gradient.

Groundings that tie share the gradient evenly. So each inner extreme carries the number of its ties,
and an outer one weighs its own ties by that. This needs connectives that rise strictly with their
operands, as the product's do.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastfuzzy._compile.rewrites import ordering
from fastfuzzy._compile.rewrites.writer import FAR, Quantifier, Writer
from fastfuzzy._ir.domain import Names
from fastfuzzy._logic import connectives, labels

# Of the connectives that are strictly monotone once shifted: which operands they turn round.
_TURNED = {
    connectives.NOT: (True,),
    connectives.AND: (False, False),
    connectives.OR: (False, False),
    connectives.REICHENBACH: (True, False),
}
_DEEPEST = 100  # connectives, since the search recurses
_MOST_TIES = 2**40  # that are told apart in a wide rule, whose groundings no float could count


class Best(NamedTuple):
    """A subformula at its best over some variables."""

    value: int
    ties: tuple[int, ...] = ()  # their product is the number of groundings that reach it
    grids: tuple[Names, ...] = ()  # that this took
    is_only_ties: bool = False  # it comes from guards alone, and its value means nothing

    @property
    def width(self) -> int:
        return max([0, *map(len, self.grids)])


def _joined(value: int, operands: Sequence[Best]) -> Best:
    ties = tuple([factor for each in operands for factor in each.ties])
    return Best(value, ties, tuple([grid for each in operands for grid in each.grids]))


class Search:
    """For the largest of the sign times a quantifier's terms."""

    def __init__(
        self, writer: Writer, whole: Quantifier, sign: int, moves_guards: bool = False
    ) -> None:
        """A guard that moves goes to the first extreme that reduces one of its variables."""
        self.writer, self.whole, self.sign, self.moves_guards = writer, whole, sign, moves_guards
        self.pending = writer.conjuncts(whole.guards) if moves_guards else []
        fixed = () if moves_guards else writer.variables(whole.guards)
        self.movable = tuple([name for name in whole.bound if name not in fixed])
        # An inner extreme must not compute on a NaN that these hide.
        self.hiding = writer.conjuncts(whole.guards) if writer.may_hold_nan(whole.body) else []

    def below(self, place: int, names: Names, turned: bool, depth: int) -> Best:
        """With each of these variables that only one operand has reduced, in that operand."""
        writer, (label, children, _, _) = self.writer, self.writer.form[place]
        if not isinstance(label, labels.Connected) or label.kind not in _TURNED or depth > _DEEPEST:
            return Best(place)
        if 0 in label.parameters:  # with no shift, one operand can make the other's values all tie
            return Best(place)
        operands: list[Best] = []
        for position, (child, turns) in enumerate(zip(children, _TURNED[label.kind], strict=True)):
            others = writer.variables([*[o.value for o in operands], *children[position + 1 :]])
            own, is_turned = tuple([name for name in names if name not in others]), turned != turns
            has_any = writer.has_any(child, own)
            best = self.below(child, own, is_turned, depth + 1) if has_any else Best(child)
            if len(children) > 1:  # on the side that the term rises with, which has the digits
                side = Best(writer.negation(best.value, is_turned), best.ties, best.grids)
                if (reduced := self._narrowed(side, own)) != side:
                    best = Best(writer.negation(reduced.value, is_turned), *reduced[1:])
            operands.append(best)
        return _joined(writer.add(label, [each.value for each in operands]), operands)

    def _narrowed(self, best: Best, names: Names) -> Best:
        """A guard brings its other variables along, so only what leaves fewer is reduced."""
        present = set(self._variables(best.value))
        for name in [name for name in names if name in present]:
            guards = [each for each in self.pending if name in self._variables(each)]
            grid = present.union(self.writer.variables(guards))
            beyond = [each for each in self.pending if not grid.issuperset(self._variables(each))]
            tied = self.writer.variables(beyond)
            turn = tuple([n for n in names if n in grid and n not in tied])
            if len(grid) - len(turn) < len(present):
                return self._narrowed(self._inner(best, turn), names)
        return best

    def in_a_good_order(self, factors: list[Best], combine: Callable[[list[int]], int]) -> Best:
        """The best of these together, over all the variables that are left."""

        def together(parts: list[Best]) -> Best:
            if not (values := [each.value for each in parts if not each.is_only_ties]):
                return _joined(self.writer.number(0), parts)._replace(is_only_ties=True)
            return _joined(combine(values), parts)

        parts = [*[each.value for each in factors], *self.pending]
        order = ordering.best(self.writer, parts, self.movable)
        if self.moves_guards and not ordering.is_affordable(self.writer, order, parts):
            return Best(factors[0].value, (), (self.whole.bound + self.whole.free,))
        is_alone = len(factors) == 1 and not self.moves_guards
        for turn in () if is_alone else order.turns[: -1 if self.moves_guards else None]:
            involved = [each for each in factors if self.writer.has_any(each.value, turn)]
            factors = [each for each in factors if not self.writer.has_any(each.value, turn)]
            joint = together(involved)
            factors.append(Best(*self._inner(joint, turn)[:-1], joint.is_only_ties))
        best = together(factors)
        guards = self.writer.guard_of(self.pending) if self.moves_guards else self.whole.guards
        if guards or any(
            self.writer.has_any(p, self.whole.bound) for p in (best.value, *best.ties)
        ):
            return self._reduced(best, self.whole.bound, guards)
        return best

    def _inner(self, best: Best, names: Names) -> Best:
        writer = self.writer
        moved = [each for each in self.pending if writer.has_any(each, names)]
        self.pending = [each for each in self.pending if each not in moved]
        grid = writer.variables([best.value, *best.ties, *moved])
        if self.moves_guards:
            hiding = [g for g in self.hiding if set(self._variables(g)) <= set(grid)]
        else:
            hiding = [each for each in self.hiding if writer.has_any(each, grid)]
        return self._reduced(best, names, writer.guard_of([*dict.fromkeys(moved + hiding)]))

    def finished(self, best: Best, term: int) -> int | None:
        """None unless every grid is smaller than the whole one."""
        writer, whole = self.writer, self.whole
        if best.width >= len(whole.bound) + len(whole.free):
            return None
        shifted = writer.op("lo", term, whole.aggregator.eps)
        root = writer.op("select", self._count(best), shifted, writer.number(whole.empty_term))
        return writer.in_place_of(whole, root)

    def _variables(self, place: int) -> Names:
        return self.writer.form[place].variables

    def _count(self, best: Best) -> int:
        writer, is_wide = self.writer, self.whole.is_wide
        count, most = writer.number(1), writer.number(_MOST_TIES)
        for position, ties in enumerate(best.ties):
            count = writer.op("multiply", count, ties) if position else ties
            if is_wide:
                count = writer.op("select", writer.is_above(count, most), most, count)
        return count

    def _reduced(self, best: Best, names: Names, guards: tuple[int, ...]) -> Best:
        writer, op = self.writer, self.writer.op
        grid = writer.variables([best.value, *best.ties, *guards])
        bound, grids = tuple([name for name in names if name in grid]), (*best.grids, grid)
        ranked = writer.times(best.value, self.sign)
        if not best.ties:  # each grounding counts once, as in any maximum
            peak, ties = writer.maximum(ranked, bound, guards)
            return Best(writer.times(peak, self.sign), (op("detach", ties),), grids)
        if self.moves_guards:  # an inner extreme may have had no groundings
            ranked = op("select", self._count(best), ranked, writer.number(-FAR))
        peak = writer.peak(ranked, bound, guards)
        tie = writer.where_above(self._count(best), ranked, peak, or_equal=True)
        total, ties = writer.sums((op("multiply", tie, best.value), tie), bound, guards)
        ties = op("detach", ties)
        # It is 0, and has the gradient of the mean over the ties.
        excess = writer.less(total, op("detach", total))
        value = op("add", writer.times(peak, self.sign), op("divide", excess, writer.divisor(ties)))
        return Best(writer.stored(value), (ties,), grids)
