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
_DEEPEST = 100  # connectives, since the search recurses


class _Best(NamedTuple):
    """A subformula at its best over some variables."""

    value: int
    ties: tuple[int, ...] = ()  # their product is the number of groundings that reach it
    width: int = 0  # the most variables in a grid that this took


def moved_inwards(writer: Writer, whole: Quantifier) -> int | None:
    """Each variable is reduced at the smallest subformula that has all its atoms."""
    if not _is_open_to_it(writer, whole):
        return None
    sign, guarded = SIGNS[whole.aggregator.reducer], writer.variables(whole.guards)
    movable = tuple([name for name in whole.bound if name not in guarded])
    term = writer.negation(whole.body, whole.aggregator.of_errors)
    best = _reduced(writer, _below(writer, term, movable, sign, False, 0), whole.bound, sign, whole)
    return _finished(writer, whole, best, best.value)


def _below(writer: Writer, place: int, names: Names, sign: int, turned: bool, depth: int) -> _Best:
    """With each of these variables that only one operand has reduced, in that operand."""
    label, children, _, _ = writer.form[place]
    if not isinstance(label, labels.Connected) or label.kind not in _TURNED or depth > _DEEPEST:
        return _Best(place)
    if 0 in label.parameters:  # with no shift, one operand can make the other's values all tie
        return _Best(place)
    operands = []
    for position, (child, turns) in enumerate(zip(children, _TURNED[label.kind], strict=True)):
        others = writer.variables([*children[:position], *children[position + 1 :]])
        own = tuple([n for n in names if n in writer.form[child].variables and n not in others])
        is_turned = turned != turns
        best = _below(writer, child, own, sign, is_turned, depth + 1) if own else _Best(child)
        if len(children) > 1:  # on the side that the term rises with, which has the digits
            side = _Best(writer.negation(best.value, is_turned), best.ties, best.width)
            reduced = _reduced(writer, side, own, sign)
            if reduced != side:
                best = _Best(writer.negation(reduced.value, is_turned), *reduced[1:])
        operands.append(best)
    return _joined(writer.add(label, [each.value for each in operands]), operands)


def regrouped(writer: Writer, whole: Quantifier) -> int | None:
    """An unshifted product's factors may come in any order."""
    reducer, of_errors, _ = whole.aggregator
    if not _is_open_to_it(writer, whole) or whole.guards:
        return None
    body, is_turned = _under_negations(writer, whole.body, of_errors)
    is_unshifted = writer.form[body].label == labels.Connected(connectives.AND, (0.0,))
    if not is_unshifted or is_turned != (reducer == MINIMUM):
        return None
    live = [_Best(factor) for factor in _chain(writer, body)]
    for names in _order(writer, [each.value for each in live], whole.bound):
        involved = [each for each in live if names[0] in writer.form[each.value].variables]
        product = _joined(writer.conjunction([each.value for each in involved]), involved)
        live = [
            *[each for each in live if each not in involved],
            _reduced(writer, product, names, 1),
        ]
    best = _joined(writer.conjunction([each.value for each in live]), live)
    # Where the maximum is 0 all the groundings tie, and its gradient is the mean's.
    mean = Aggregator(POWER_MEAN, False, 0.0)
    at_zero = writer.quantified(Quantifier(False, whole.bound, mean, body, None, (), (), ()))
    largest = writer.op("select", best.value, best.value, at_zero)
    return _finished(writer, whole, best, writer.negation(largest, is_turned))


def note_what_is_left(writer: Writer, whole: Quantifier) -> None:
    """Says why a smaller grid, which another order of the operands would allow, is not taken."""
    if whole.aggregator.reducer not in SIGNS or whole.guards:
        return
    body, _ = _under_negations(writer, whole.body, False)
    label = writer.form[body].label
    if labels.role_of(label) not in (connectives.CONJUNCTION, connectives.DISJUNCTION):
        return
    spans = [set(writer.form[each].variables) for each in _chain(writer, body)]
    width = 0
    for names in _order(writer, _chain(writer, body), whole.bound):
        joint = set().union(*[span for span in spans if names[0] in span])
        spans = [*[span for span in spans if names[0] not in span], joint - set(names)]
        width = max(width, len(joint))
    if width >= len(writer.form[body].variables):
        return
    if (
        isinstance(label, labels.Connected)
        and label.kind == connectives.AND
        and label.parameters[0]
    ):
        remedy = (
            "The shift keeps its atoms from being regrouped: put those that share a variable in "
            "brackets together, or use AndProd(stable=False)"
        )
    else:
        remedy = (
            "Under these connectives that would change how ties share the gradient. If that is no "
            "matter, nest the quantifiers"
        )
    writer.notes.append(
        f"The extreme over {', '.join(whole.bound)} could run on grids of {width} variables in "
        f"place of {len(writer.form[body].variables)}. {remedy}"
    )


def _is_open_to_it(writer: Writer, whole: Quantifier) -> bool:
    """What a guard hides, an inner extreme would compute all the same."""
    if whole.aggregator.reducer not in SIGNS or not whole.bound:
        return False
    return not (whole.guards and writer.may_hold_nan(whole.body))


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
    left = [*bound]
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
    return _Best(value, ties, max([each.width for each in operands]))


def _count(writer: Writer, best: _Best) -> int:
    count, *others = best.ties or (writer.number(1),)
    for other in others:
        count = writer.op("multiply", count, other)
    return count


def _reduced(
    writer: Writer, best: _Best, names: Names, sign: int, whole: Quantifier | None = None
) -> _Best:
    """Over those of the variables that it still has, under the whole quantifier's guard."""
    op, guards = writer.op, () if whole is None else whole.guards
    grid = writer.variables([best.value, *guards])
    bound = tuple([name for name in names if name in grid])
    if not bound and not guards:
        return best
    width = max(best.width, len(grid))

    def signed(value: int) -> int:
        return value if sign > 0 else op("multiply", value, writer.number(-1))

    if not best.ties:  # each grounding counts once, as in any maximum
        peak, ties = writer.maximum(signed(best.value), bound, guards)
        return _Best(signed(peak), (op("detach", ties),), width)
    peak = writer.peak(signed(best.value), bound, guards)
    tie = op("gate", _count(writer, best), signed(best.value), peak, 1.0, 1)
    total, ties = writer.sums((op("multiply", tie, best.value), tie), bound, guards)
    ties = op("detach", ties)
    # It is 0, and has the gradient of the mean over the ties.
    excess = op("add", total, op("multiply", op("detach", total), writer.number(-1)))
    mean_excess = op("divide", excess, op("select", ties, ties, writer.number(1)))
    return _Best(writer.stored(op("add", signed(peak), mean_excess)), (ties,), width)


def _finished(writer: Writer, whole: Quantifier, best: _Best, term: int) -> int | None:
    """None unless every grid is smaller than the whole one."""
    if best.width >= len(whole.bound) + len(whole.free):
        return None
    shifted = writer.op("lo", term, whole.aggregator.eps)
    root = writer.op("select", _count(writer, best), shifted, writer.number(whole.empty_term))
    return writer.in_place_of(whole, root)
