"""A maximum or a minimum over several variables, taken one small grid at a time."""

import math
from collections.abc import Callable, Sequence

from fastfuzzy._compile.rewrites import ordering
from fastfuzzy._compile.rewrites.ties import Best, Search
from fastfuzzy._compile.rewrites.writer import UNSHIFTED_AND, Quantifier, Writer
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.program import MAX_AXES, MAXIMUM, MINIMUM, POWER_MEAN
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.aggregators import Aggregator

SIGNS = {MAXIMUM: 1, MINIMUM: -1}
# A guard that has moved inwards hides a NaN less well, which only a large grid makes up for.
_LARGE_GRID = 2**24


def moved_inwards(writer: Writer, whole: Quantifier) -> int | None:
    """Each variable is reduced at the smallest subformula that has all its atoms."""
    if whole.aggregator.reducer not in SIGNS or not whole.bound or _is_regrouped(writer, whole):
        return None
    term = writer.negation(whole.body, whole.aggregator.of_errors)

    def attempt(search: Search) -> Best:
        return search.in_a_good_order([search.below(term, search.movable, False, 0)], _the_one)

    search, best = _narrowest_search(writer, whole, SIGNS[whole.aggregator.reducer], attempt)
    return search.finished(best, best.value)


def regrouped(writer: Writer, whole: Quantifier) -> int | None:
    """An unshifted product's factors may come in any order, and so may their logarithms."""
    if whole.aggregator.reducer not in SIGNS or not _is_regrouped(writer, whole):
        return None
    body, is_turned = _under_negations(writer, whole.body, whole.aggregator.of_errors)
    is_a_product = writer.form[body].label == UNSHIFTED_AND
    factors = [Best(factor) for factor in writer.chain(body)]

    def attempt(search: Search) -> Best:
        return search.in_a_good_order(factors, writer.conjunction if is_a_product else writer.total)

    sign = 1 if is_a_product else SIGNS[whole.aggregator.reducer]
    search, best = _narrowest_search(writer, whole, sign, attempt)
    largest = best.value
    if is_a_product and not whole.is_wide:
        # Where the maximum is 0 all the groundings tie, and its gradient is the mean's.
        mean = whole._replace(aggregator=Aggregator(POWER_MEAN, False, 0.0), body=body, bindings=())
        largest = writer.op("select", largest, largest, writer.quantified(mean))
    return search.finished(best, writer.negation(largest, is_turned))


def _is_regrouped(writer: Writer, whole: Quantifier) -> bool:
    body, is_turned = _under_negations(writer, whole.body, whole.aggregator.of_errors)
    if writer.kind(body) == connectives.of_op("add"):
        return len(whole.bound) > 0 and not is_turned
    return writer.form[body].label == UNSHIFTED_AND and _seeks_the_largest(whole, is_turned)


def _the_one(values: Sequence[int]) -> int:
    (value,) = values
    return value


def _narrowest_search(
    writer: Writer, whole: Quantifier, sign: int, attempt: Callable[[Search], Best]
) -> tuple[Search, Best]:
    """The guard stays whole and outermost, unless its conjuncts allow smaller grids."""
    search = Search(writer, whole, sign)
    groundings = math.prod([*writer.sizes.of([whole.body, *whole.guards]).values()])
    is_fragile = writer.may_hold_nan(whole.body) and groundings < _LARGE_GRID
    if not whole.is_wide and (not whole.guards or is_fragile or writer.has_relation(whole.guards)):
        return search, attempt(search)
    moving = Search(writer, whole, sign, moves_guards=True)
    moved = attempt(moving)
    if not whole.is_wide and (best := attempt(search)).width <= moved.width:
        return search, best
    return moving, moved


def note_what_is_left(writer: Writer, whole: Quantifier) -> None:
    """It raises if one launch cannot take the quantifier."""
    note = _why_it_is_left(writer, whole)
    if whole.is_wide and note:
        raise ValueError(f"one launch takes at most {MAX_AXES} variables. {note}")
    if whole.is_wide:
        body, _ = _under_negations(writer, whole.body, False)
        factors = writer.chain(body) if _is_regrouped(writer, whole) else [body]
        raise ordering.refusal(writer, [*factors, *writer.conjuncts(whole.guards)], whole.bound)
    writer.notes += [note] if note else []


def _why_it_is_left(writer: Writer, whole: Quantifier) -> str | None:
    """Why a smaller grid, which a chain of atoms would allow, is not taken."""
    body, is_turned = _under_negations(writer, whole.body, whole.aggregator.of_errors)
    label, variables = writer.form[body].label, writer.form[body].variables
    is_a_chain = labels.role_of(label) in (connectives.CONJUNCTION, connectives.DISJUNCTION)
    if whole.aggregator.reducer not in SIGNS or not is_a_chain or not writer.kind(body):
        return None
    operands = writer.chain(body)
    width = _narrowest(writer, operands, whole.bound)
    if width >= len(variables) or width > MAX_AXES:
        return None
    is_shifted = isinstance(label, labels.Connected) and any(label.parameters)
    if _narrowest(writer, operands, Search(writer, whole, 1).movable) >= len(variables):
        remedy = "Its guard has the variables that would go first. Nest the quantifiers"
    elif (
        whole.guards and writer.may_hold_nan(whole.body) and (is_shifted or label == UNSHIFTED_AND)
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
    return (
        f"The extreme over {ordering.listed(whole.bound)} could run on grids of {width} variables "
        f"in place of {len(variables)}. {remedy}"
    )


def _seeks_the_largest(whole: Quantifier, is_turned: bool) -> bool:
    """Of what stands under the term's negations."""
    return len(whole.bound) > 0 and whole.aggregator.reducer == (MINIMUM if is_turned else MAXIMUM)


def _narrowest(writer: Writer, factors: Sequence[int], bound: Names) -> int:
    """The most variables in a grid, if these go in a good order and then all the others at once."""
    order = ordering.best(writer, factors, bound)
    rest = [name for name in writer.variables(factors) if name not in bound]
    return max([len(rest), *map(len, order.grids)])


def _under_negations(writer: Writer, place: int, is_turned: bool) -> tuple[int, bool]:
    while writer.kind(place) == connectives.NOT:
        (place,), is_turned = writer.form[place].children, not is_turned
    return place, is_turned
