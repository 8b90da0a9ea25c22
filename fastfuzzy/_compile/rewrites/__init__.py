"""Respells quantifiers before they are lowered, so that a rule's spelling does not set its cost.

Each row of a table keeps the value and the gradient. It returns the place of a quantifier's new
spelling, or None to leave it to the next row. What it writes goes through the later rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastfuzzy._compile.guards import Listing
from fastfuzzy._compile.rewrites import extremes, logarithms, nesting, ranks, softmax, sums, weights
from fastfuzzy._compile.rewrites.writer import Quantifier, Writer
from fastfuzzy._compile.sizes import Shapes
from fastfuzzy._ir.program import EXP_OF_MEAN, POWER_MEAN
from fastfuzzy._logic import labels
from fastfuzzy._logic.form import Form

Rewrite = Callable[[Writer, Quantifier], int | None]
# What these write is still a formula of truths, so its logarithm can be taken.
IN_TRUTHS: tuple[Rewrite, ...] = (sums.with_weights_as_a_factor, sums.eliminated)
IN_OPS: tuple[Rewrite, ...] = (
    sums.of_logarithms,
    ranks.counted,
    nesting.dense_variables_inside,
    weights.as_sums,
    extremes.moved_inwards,
    extremes.regrouped,
    extremes.note_what_is_left,
)


class Rewritten(NamedTuple):
    form: Form
    notes: tuple[str, ...]  # for `explain`
    has_eliminated: bool  # and so there may be many small launches that are alike


def rewritten(form: Form, listing: Listing, shapes: Shapes | None) -> Rewritten:
    if not any(_may_be_rewritten(form, place) for place in range(len(form))):
        return Rewritten(form, (), False)
    first, second = Writer(listing, shapes), Writer(listing, shapes)
    form = _through(second, _through(first, form, IN_TRUTHS), IN_OPS)
    notes = tuple(dict.fromkeys(second.notes))
    return Rewritten(form, notes, first.has_eliminated or second.has_eliminated)


def _may_be_rewritten(form: Form, place: int) -> bool:
    """A plain mean, which most quantifiers are, has nothing to gain."""
    label, children, _, _ = form[place]
    if isinstance(label, (labels.Softmax, labels.Logarithm)):
        return True
    if not isinstance(label, labels.Quantified) or label.aggregator is None:
        return False
    is_weighted = form[children[0]].label == labels.WEIGHTED
    is_a_mean = label.aggregator.reducer in (POWER_MEAN, EXP_OF_MEAN)
    return (is_weighted or len(children) > 1 or not is_a_mean) and not labels.is_picking(label)


def _through(writer: Writer, form: Form, table: Sequence[Rewrite]) -> Form:
    moved: list[int] = []
    for place, (label, children, bindings, _) in enumerate(form):
        operands = [moved[child] for child in children]
        if isinstance(label, labels.Softmax):
            moved.append(softmax.expanded(writer, operands[0], label.dim))
        elif isinstance(label, labels.Logarithm):
            moved.append(logarithms.of(writer, operands[0]))
        else:
            new = writer.add(label, operands, bindings)
            moved.append(_respelled(writer, new, table) if _may_be_rewritten(form, place) else new)
    return writer.below(moved[-1])


def _respelled(writer: Writer, place: int, table: Sequence[Rewrite]) -> int:
    for rewrite in table:
        if (quantifier := writer.quantifier_at(place)) is None:
            break
        found = rewrite(writer, quantifier)
        place = place if found is None else found
    return place
