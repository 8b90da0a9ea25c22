"""A p-mean over a relation's tuples, or with weights, and over other variables too.

Those others get a quantifier of their own, inside. That one is dense and unweighted, and so it can
be contracted. Each of its rows has as many groundings, so the mean of its means is the whole mean.
"""

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile import guards
from fastfuzzy._compile.rewrites import weights
from fastfuzzy._compile.rewrites.writer import Quantifier, Writer
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.program import MAXIMUM, POWER_MEAN
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.aggregators import Aggregator

_POLYNOMIAL = (
    *(connectives.NOT, connectives.AND, connectives.OR),
    *(connectives.REICHENBACH, connectives.EQUIV, connectives.SIGMOID),
)


def dense_variables_inside(writer: Writer, whole: Quantifier) -> int | None:
    if whole.aggregator.reducer != POWER_MEAN:
        return None
    conjuncts = _conjuncts(writer, whole)
    on_tuples = _variables_on_tuples(writer, whole)
    outer = {*on_tuples, *writer.variables([whole.weights])}
    if not outer or not _could_be_contracted(writer, whole.body, on_tuples):
        return None
    # A guard over both kinds of variable would leave the rows unequal.
    for _ in conjuncts:
        for names in [writer.form[place].variables for place in conjuncts]:
            outer.update(() if outer.isdisjoint(names) else names)
    inner = tuple([name for name in whole.bound if name not in outer])
    own_guards = [place for place in conjuncts if outer.isdisjoint(writer.form[place].variables)]
    other_guards = [place for place in conjuncts if place not in own_guards]
    if not inner or not set(writer.variables(own_guards)) <= set(inner):
        return None
    # What a dense guard hides, the inner quantifier would compute all the same.
    if not set(writer.variables(other_guards)) <= set(on_tuples) and writer.may_hold_nan(
        whole.body
    ):
        return None
    bound = tuple([name for name in whole.bound if name in outer])
    _, of_errors, eps = whole.aggregator
    if bound and not eps:  # a row of zeros would have no gradient
        writer.notes.append(
            f"The quantifier over {', '.join(whole.bound)} cannot be contracted, since its "
            f"aggregator has no shift. Give {', '.join(inner)} a quantifier of their own, inside"
        )
        return None
    body = (
        whole.body if whole.weights is None else weights.hidden(writer, whole.body, whole.weights)
    )
    inside = Quantifier(
        *(whole.is_universal, inner, whole.aggregator, body, None),
        *(_as_guard(writer, own_guards), whole.bindings, ()),
    )
    # With nothing left to reduce, a maximum hands each row's one term on as it is.
    outside = Aggregator(POWER_MEAN if bound else MAXIMUM, of_errors, 0.0)
    place = writer.quantified(
        Quantifier(
            *(whole.is_universal, bound, outside, writer.quantified(inside), whole.weights),
            *(_as_guard(writer, other_guards), whole.bindings, ()),
        )
    )
    return place if writer.form[place].variables == whole.free else None


def _conjuncts(writer: Writer, whole: Quantifier) -> list[int]:
    def parts(place: int) -> tuple[int, ...]:
        label, children, _, _ = writer.form[place]
        return children if labels.role_of(label) == connectives.CONJUNCTION else ()

    return [place for top in whole.guards for place in post_order(top, parts) if not parts(place)]


def _as_guard(writer: Writer, conjuncts: list[int]) -> tuple[int, ...]:
    return (writer.conjunction(conjuncts),) if conjuncts else ()


def _variables_on_tuples(writer: Writer, whole: Quantifier) -> Names:
    if not whole.guards or writer.listing not in (guards.ALL, guards.RELATIONS):
        return ()
    listed, computed = writer.guards.conjuncts(whole.guards[0])
    tuples = None if listed is None else domain.split(listed)[0]
    if tuples is None:
        return ()
    # A comparison does not select tuples, and so hides nothing from an inner quantifier.
    is_compared = not set(writer.variables(computed)).isdisjoint(tuples.variables)
    return () if is_compared and writer.may_hold_nan(whole.body) else tuples.variables


def _could_be_contracted(writer: Writer, body: int, on_tuples: Names) -> bool:
    """Whether it is a polynomial of atoms that are all smaller than the grid."""

    def width(place: int) -> int:
        return len({"" if name in on_tuples else name for name in writer.form[place].variables})

    def wide_operands(place: int) -> tuple[int, ...]:
        return writer.operands(place) if width(place) == width(body) else ()

    wide = [place for place in post_order(body, wide_operands) if width(place) == width(body)]
    return all(writer.kind(place) in _POLYNOMIAL for place in wide)
