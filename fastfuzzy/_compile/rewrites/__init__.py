"""Respells quantifiers before they are lowered, so that a rule's spelling does not set its cost.

Each row of the table keeps the value and the gradient. It returns the place of a quantifier's new
spelling, or None to leave it to the next row. What it writes goes through the later rows.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastfuzzy._compile.guards import Listing
from fastfuzzy._compile.rewrites import extremes, nesting, weights
from fastfuzzy._compile.rewrites.writer import Quantifier, Writer
from fastfuzzy._logic import labels
from fastfuzzy._logic.form import Form

REWRITES: tuple[Callable[[Writer, Quantifier], int | None], ...] = (
    nesting.dense_variables_inside,
    weights.as_sums,
    extremes.moved_inwards,
    extremes.regrouped,
    extremes.note_what_is_left,
)


class Rewritten(NamedTuple):
    form: Form
    notes: tuple[str, ...]  # for `explain`


def rewritten(form: Form, listing: Listing) -> Rewritten:
    if not any(_may_be_rewritten(form, place) for place in range(len(form))):
        return Rewritten(form, ())
    writer, moved = Writer(listing), []  # type: ignore[var-annotated]
    for place, (label, children, bindings, _) in enumerate(form):
        new = writer.add(label, [moved[child] for child in children], bindings)
        moved.append(_through_the_table(writer, new) if _may_be_rewritten(form, place) else new)
    return Rewritten(writer.below(moved[-1]), tuple(dict.fromkeys(writer.notes)))


def _may_be_rewritten(form: Form, place: int) -> bool:
    """A plain mean, which most quantifiers are, has nothing to gain."""
    label, children, _, _ = form[place]
    if not isinstance(label, labels.Quantified) or label.aggregator is None or label.ranks:
        return False
    is_weighted = form[children[0]].label == labels.WEIGHTED
    is_special = is_weighted or len(children) > 1 or label.aggregator.reducer in extremes.SIGNS
    return is_special and not labels.is_picking(label)


def _through_the_table(writer: Writer, place: int) -> int:
    for rewrite in REWRITES:
        if (quantifier := writer.quantifier_at(place)) is None:
            break
        found = rewrite(writer, quantifier)
        place = place if found is None else found
    return place
