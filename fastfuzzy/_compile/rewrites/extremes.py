"""A maximum or a minimum over several variables, taken one small grid at a time.

Groundings that tie share the gradient evenly. So each inner extreme carries the number of its ties,
and an outer one weighs its own ties by that. This needs connectives that rise strictly with their
operands, as the product's do.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile.rewrites.writer import Quantifier, Writer
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.program import MAXIMUM, MINIMUM, POWER_MEAN
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.aggregators import Aggregator

SIGNS = {MAXIMUM: 1, MINIMUM: -1}
# Of the connectives that are strictly monotone once shifted: which operands they turn round.
_TURNED = {
    connectives.NOT: (True,),
    connectives.AND: (False, False),
    connectives.OR: (False, False),
    connectives.REICHENBACH: (True, False),
}
_UNSHIFTED_AND = labels.Connected(connectives.AND, (0.0,))
_DEEPEST = 100  # connectives, since the search recurses


class _Best(NamedTuple):
    """A subformula at its best over some variables."""

    value: int
    ties: tuple[int, ...] = ()  # their product is the number of groundings that reach it
    grids: tuple[Names, ...] = ()  # that this took


def moved_inwards(writer: Writer, whole: Quantifier) -> int | None:
    """Each variable is reduced at the smallest subformula that has all its atoms."""
    if whole.aggregator.reducer not in SIGNS or not whole.bound:
        return None
    search = _Search(writer, whole, SIGNS[whole.aggregator.reducer])
    term = writer.negation(whole.body, whole.aggregator.of_errors)
    best = search.outermost(search.below(term, _movable(writer, whole), False, 0))
    return search.finished(best, best.value)


def regrouped(writer: Writer, whole: Quantifier) -> int | None:
    """An unshifted product's factors may come in any order."""
    body, is_turned = _under_negations(writer, whole.body, whole.aggregator.of_errors)
    if writer.form[body].label != _UNSHIFTED_AND or not _seeks_the_largest(whole, is_turned):
        return None
    search, live = _Search(writer, whole, 1), [_Best(factor) for factor in _chain(writer, body)]

    def product(factors: list[_Best]) -> _Best:
        return _joined(writer.conjunction([each.value for each in factors]), factors)

    for names in _order(writer, [each.value for each in live], _movable(writer, whole)):
        involved = [each for each in live if names[0] in writer.form[each.value].variables]
        live = [each for each in live if each not in involved]
        live.append(search.inner(product(involved), names))
    best = search.outermost(product(live))
    # Where the maximum is 0 all the groundings tie, and its gradient is the mean's.
    mean = whole._replace(aggregator=Aggregator(POWER_MEAN, False, 0.0), body=body, bindings=())
    largest = writer.op("select", best.value, best.value, writer.quantified(mean))
    return search.finished(best, writer.negation(largest, is_turned))


def note_what_is_left(writer: Writer, whole: Quantifier) -> None:
    """Says why a smaller grid, which a chain of atoms would allow, is not taken."""
    body, is_turned = _under_negations(writer, whole.body, whole.aggregator.of_errors)
    label, variables = writer.form[body].label, writer.form[body].variables
    is_a_chain = labels.role_of(label) in (connectives.CONJUNCTION, connectives.DISJUNCTION)
    if whole.aggregator.reducer not in SIGNS or not is_a_chain or not writer.kind(body):
        return
    operands = _chain(writer, body)
    width = _narrowest(writer, operands, whole.bound)
    if width >= len(variables):
        return
    is_shifted = isinstance(label, labels.Connected) and any(label.parameters)
    if _narrowest(writer, operands, _movable(writer, whole)) >= len(variables):
        remedy = "Its guard has the variables that would go first. Nest the quantifiers"
    elif (
        whole.guards and writer.may_hold_nan(whole.body) and (is_shifted or label == _UNSHIFTED_AND)
    ):
        remedy = "An unchecked atom might hold a NaN outside the guard. Nest the quantifiers"
    elif is_shifted:
        remedy = (
            "The shift keeps its atoms from being regrouped: "
            "put those that share a variable side by side"
        )
        if writer.kind(body) == connectives.AND and _seeks_the_largest(whole, is_turned):
            remedy += ", or use AndProd(stable=False)"
    else:
        remedy = (
            "Under these connectives that would change how ties share the gradient. If that is no "
            "matter, nest the quantifiers"
        )
    writer.notes.append(
        f"The extreme over {', '.join(whole.bound)} could run on grids of {width} variables in "
        f"place of {len(variables)}. {remedy}"
    )


class _Search:
    """For the largest of the sign times a quantifier's terms."""

    def __init__(self, writer: Writer, whole: Quantifier, sign: int) -> None:
        self.writer, self.whole, self.sign = writer, whole, sign
        # An inner extreme must not compute on a NaN that these hide.
        self.hiding = writer.conjuncts(whole.guards) if writer.may_hold_nan(whole.body) else []

    def below(self, place: int, names: Names, turned: bool, depth: int) -> _Best:
        """With each of these variables that only one operand has reduced, in that operand."""
        writer, (label, children, _, _) = self.writer, self.writer.form[place]
        if not isinstance(label, labels.Connected) or label.kind not in _TURNED or depth > _DEEPEST:
            return _Best(place)
        if 0 in label.parameters:  # with no shift, one operand can make the other's values all tie
            return _Best(place)
        operands = []
        for position, (child, turns) in enumerate(zip(children, _TURNED[label.kind], strict=True)):
            others = writer.variables([*children[:position], *children[position + 1 :]])
            own = tuple([n for n in names if n in writer.form[child].variables and n not in others])
            is_turned = turned != turns
            best = self.below(child, own, is_turned, depth + 1) if own else _Best(child)
            if len(children) > 1:  # on the side that the term rises with, which has the digits
                side = _Best(writer.negation(best.value, is_turned), best.ties, best.grids)
                if (reduced := self.inner(side, own)) != side:
                    best = _Best(writer.negation(reduced.value, is_turned), *reduced[1:])
            operands.append(best)
        return _joined(writer.add(label, [each.value for each in operands]), operands)

    def inner(self, best: _Best, names: Names) -> _Best:
        grid = set(self.writer.form[best.value].variables)
        if grid.isdisjoint(names):
            return best
        hiding = [each for each in self.hiding if not grid.isdisjoint(self._variables(each))]
        return self._reduced(best, names, self.writer.guard_of(hiding))

    def outermost(self, best: _Best) -> _Best:
        is_done = set(self._variables(best.value)).isdisjoint(self.whole.bound)
        if is_done and not self.whole.guards:
            return best
        return self._reduced(best, self.whole.bound, self.whole.guards)

    def finished(self, best: _Best, term: int) -> int | None:
        """None unless every grid is smaller than the whole one."""
        writer, whole = self.writer, self.whole
        if any(len(grid) >= len(whole.bound) + len(whole.free) for grid in best.grids):
            return None
        shifted = writer.op("lo", term, whole.aggregator.eps)
        root = writer.op("select", self._count(best), shifted, writer.number(whole.empty_term))
        return writer.in_place_of(whole, root)

    def _variables(self, place: int) -> Names:
        return self.writer.form[place].variables

    def _count(self, best: _Best) -> int:
        count, *others = best.ties or (self.writer.number(1),)
        for other in others:
            count = self.writer.op("multiply", count, other)
        return count

    def _reduced(self, best: _Best, names: Names, guards: tuple[int, ...]) -> _Best:
        writer, op = self.writer, self.writer.op
        grid = writer.variables([best.value, *guards])
        bound, grids = tuple([name for name in names if name in grid]), (*best.grids, grid)
        ranked = writer.times(best.value, self.sign)
        if not best.ties:  # each grounding counts once, as in any maximum
            peak, ties = writer.maximum(ranked, bound, guards)
            return _Best(writer.times(peak, self.sign), (op("detach", ties),), grids)
        peak = writer.peak(ranked, bound, guards)
        tie = writer.where_above(self._count(best), ranked, peak, or_equal=True)
        total, ties = writer.sums((op("multiply", tie, best.value), tie), bound, guards)
        ties = op("detach", ties)
        # It is 0, and has the gradient of the mean over the ties.
        excess = op("add", total, writer.times(op("detach", total), -1))
        value = op("add", writer.times(peak, self.sign), op("divide", excess, writer.divisor(ties)))
        return _Best(writer.stored(value), (ties,), grids)


def _movable(writer: Writer, whole: Quantifier) -> Names:
    guarded = writer.variables(whole.guards)
    return tuple([name for name in whole.bound if name not in guarded])


def _seeks_the_largest(whole: Quantifier, is_turned: bool) -> bool:
    """Of what stands under the term's negations."""
    return len(whole.bound) > 0 and whole.aggregator.reducer == (MINIMUM if is_turned else MAXIMUM)


def _narrowest(writer: Writer, factors: Sequence[int], bound: Names) -> int:
    """The most variables in a grid, if these go in a good order and then all the others at once."""
    spans, width = [set(writer.form[each].variables) for each in factors], 0
    for names in _order(writer, factors, bound):
        joint = set().union(*[span for span in spans if names[0] in span])
        spans = [*[span for span in spans if names[0] not in span], joint - set(names)]
        width = max(width, len(joint))
    return max(width, len(set().union(*spans)))


def _under_negations(writer: Writer, place: int, is_turned: bool) -> tuple[int, bool]:
    while writer.kind(place) == connectives.NOT:
        (place,), is_turned = writer.form[place].children, not is_turned
    return place, is_turned


def _chain(writer: Writer, top: int) -> list[int]:
    """The operands of a chain of one connective. A part that stands twice is one of them."""
    label = writer.form[top].label
    links = post_order(
        top, lambda p: writer.form[p].children if writer.form[p].label == label else ()
    )
    uses = [c for p in links if writer.form[p].label == label for c in writer.form[p].children]
    found, pending = [], [*writer.form[top].children[::-1]]
    while pending:
        place = pending.pop()
        if writer.form[place].label == label and uses.count(place) == 1:
            pending += writer.form[place].children[::-1]
        else:
            found.append(place)
    return found


def _order(writer: Writer, factors: Sequence[int], bound: Names) -> list[Names]:
    """Always the variable whose factors span the fewest, with any others that only they have."""
    spans = [set(writer.form[each].variables) for each in factors]
    order: list[Names] = []
    left = [name for name in bound if any(name in span for span in spans)]
    while left:
        joints = [set().union(*[span for span in spans if name in span]) for name in left]
        widths = [len(joint) for joint in joints]
        first, joint = left[widths.index(min(widths))], joints[widths.index(min(widths))]
        spans = [span for span in spans if first not in span]
        names = [n for n in left if n in joint and n != first and all(n not in s for s in spans)]
        order.append((first, *names))
        spans.append(joint - {first, *names})
        left = [name for name in left if name not in order[-1]]
    return order


def _joined(value: int, operands: Sequence[_Best]) -> _Best:
    ties = tuple([factor for each in operands for factor in each.ties])
    return _Best(value, ties, tuple([grid for each in operands for grid in each.grids]))
