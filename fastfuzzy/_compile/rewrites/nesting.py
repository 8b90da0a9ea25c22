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
from fastfuzzy._logic import connectives
from fastfuzzy._logic.aggregators import Aggregator

_POLYNOMIAL = (
    *(connectives.NOT, connectives.AND, connectives.OR),
    *(connectives.REICHENBACH, connectives.EQUIV, connectives.SIGMOID, connectives.EXP),
)


def dense_variables_inside(writer: Writer, whole: Quantifier) -> int | None:
    if whole.aggregator.reducer != POWER_MEAN:
        return None
    conjuncts, on_tuples = writer.conjuncts(whole.guards), _variables_on_tuples(writer, whole)
    seeds = {*on_tuples, *writer.variables([whole.weights])}
    if not seeds or not _could_be_contracted(writer, whole.body, on_tuples):
        return None
    outer = _with_all_that_guards_tie_to(writer, seeds, conjuncts)
    inner = tuple([name for name in whole.bound if name not in outer])
    inner_guards = [place for place in conjuncts if outer.isdisjoint(writer.form[place].variables)]
    outer_guards = [place for place in conjuncts if place not in inner_guards]
    if not inner or not set(writer.variables(inner_guards)) <= set(inner):
        return None
    if writer.may_hold_nan(whole.body):  # only the tuples hide it from an inner quantifier
        inner_guards += [each for each in outer_guards if not _selects(writer, each, on_tuples)]
    bound = tuple([name for name in whole.bound if name in outer])
    _, of_errors, eps, _ = whole.aggregator
    if bound and not eps:  # a row of zeros would have no gradient
        writer.notes.append(
            f"The quantifier over {', '.join(whole.bound)} cannot be contracted, since its "
            f"aggregator has no shift. Give {', '.join(inner)} a quantifier of their own, inside"
        )
        return None
    body = (
        whole.body if whole.weights is None else weights.hidden(writer, whole.body, whole.weights)
    )
    inside = writer.quantified(
        whole._replace(bound=inner, body=body, weights=None, guards=writer.guard_of(inner_guards))
    )
    # With nothing left to reduce, a maximum hands each row's one term on as it is.
    aggregator = Aggregator(POWER_MEAN if bound else MAXIMUM, of_errors, 0.0)
    place = writer.quantified(
        whole._replace(
            bound=bound, aggregator=aggregator, body=inside, guards=writer.guard_of(outer_guards)
        )
    )
    return place if writer.form[place].variables == whole.free else None


def _with_all_that_guards_tie_to(writer: Writer, names: set[str], conjuncts: list[int]) -> set[str]:
    """A guard over an outer and an inner variable would leave the rows unequal."""
    spans = [set(writer.form[place].variables) for place in conjuncts]
    while (grown := names.union(*[span for span in spans if not span.isdisjoint(names)])) != names:
        names = grown
    return names


def _variables_on_tuples(writer: Writer, whole: Quantifier) -> Names:
    if not whole.guards or writer.listing not in (guards.ALL, guards.RELATIONS):
        return ()
    listed, _ = writer.guards.conjuncts(whole.guards[0])
    tuples = None if listed is None else domain.split(listed)[0]
    return () if tuples is None else tuples.variables


def _selects(writer: Writer, conjunct: int, on_tuples: Names) -> bool:
    """Whether it picks among the tuples. A comparison is computed at each of them instead."""
    is_listed = len(on_tuples) > 0 and writer.guards.expression(conjunct) is not None
    return is_listed and set(writer.form[conjunct].variables) <= set(on_tuples)


def _could_be_contracted(writer: Writer, body: int, on_tuples: Names) -> bool:
    """Whether it is a polynomial of atoms that are all smaller than the grid."""

    def width(place: int) -> int:
        return len({"" if name in on_tuples else name for name in writer.form[place].variables})

    def wide_operands(place: int) -> tuple[int, ...]:
        return writer.operands(place) if width(place) == width(body) else ()

    wide = [place for place in post_order(body, wide_operands) if width(place) == width(body)]
    return all(writer.kind(place) in _POLYNOMIAL for place in wide)
