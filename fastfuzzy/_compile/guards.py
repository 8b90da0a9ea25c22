"""Takes a guard apart: into what can be listed as tuples, and what the kernels compute."""

from typing import Final, Literal, NamedTuple

import torch

from fastfuzzy._base.graphs import post_order
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Expression
from fastfuzzy._logic import labels
from fastfuzzy._logic.connectives import CONJUNCTION, DISJUNCTION, NEGATION
from fastfuzzy._logic.form import Form

BOOLEANS = {NEGATION: domain.NOT, CONJUNCTION: domain.AND, DISJUNCTION: domain.OR}

# Which parts of a guard are listed as tuples. To list by a mask is to read it, and so to wait for a
# GPU. There the kernels gather a mask themselves wherever they can. On a small grid they go through
# every point, and join the masks as they go.
Listing = Literal["nothing", "small", "relations", "all"]
NOTHING: Final = "nothing"
SMALL: Final = "small"
RELATIONS: Final = "relations"
ALL: Final = "all"

# A deeper or larger part of a guard is worked out ahead, since expressions are walked recursively.
_DEEPEST, _MOST_LEAVES = 32, 1024


def listing_on(device: torch.device) -> Listing:
    return RELATIONS if device.type == "cuda" else ALL


class Guard(NamedTuple):
    """All of these must hold. The sources of the expressions are places in the form."""

    tuples: Expression | None
    mask: Expression | None = None
    computed: tuple[int, ...] = ()


class _Written(NamedTuple):
    expression: Expression | None  # None if it has a term in it
    depth: int
    leaves: int


class Guards:
    def __init__(self, form: Form, listing: Listing) -> None:
        self._form, self._listing = form, listing
        self._written: dict[int, _Written] = {}
        self.parts_ahead: dict[int, Expression] = {}  # each is a leaf of the expressions above it

    def conjuncts(self, top: int) -> tuple[Expression | None, tuple[int, ...]]:
        """Those of masks and relations as one expression, and the places of the others."""

        def parts(place: int) -> tuple[int, ...]:
            label, children, _, _ = self._form[place]
            is_mixed = labels.role_of(label) == CONJUNCTION and self.expression(place) is None
            return children if is_mixed else ()

        places = [place for place in post_order(top, parts) if not parts(place)]
        listed = [each for each in map(self.expression, places) if each is not None]
        computed = tuple([place for place in places if self.expression(place) is None])
        return domain.both(*listed) if listed else None, computed

    def expression(self, top: int) -> Expression | None:
        def unwritten_operands(place: int) -> tuple[int, ...]:
            label, children, _, _ = self._form[place]
            is_open = place not in self._written and isinstance(label, labels.Connected)
            return children if is_open else ()

        for place in post_order(top, unwritten_operands):
            if place not in self._written:
                self._written[place] = self._write(place)
        return self._written[top].expression

    def _write(self, place: int) -> _Written:
        label, children, _, variables = self._form[place]
        if self._listing == SMALL:
            return _Written(None, 0, 0)
        if isinstance(label, labels.Atom):
            return _Written(Expression(domain.MASK, variables, (), place), 0, 1)
        if isinstance(label, labels.RELATIONS):
            names = tuple(
                [self._form[extent].variables[0] for extent in labels.extents_of(label, children)]
            )
            return _Written(Expression(domain.RELATION, names, (), place), 0, 1)
        if not isinstance(label, labels.Connected):
            return _Written(None, 0, 0)
        below = [self._written[child] for child in children]
        operands = [each.expression for each in below if each.expression is not None]
        if len(operands) < len(below):
            return _Written(None, 0, 0)
        if (kind := BOOLEANS[str(label.connective.role)]) != domain.NOT:
            whole = domain.joined(kind, *operands)
        elif operands[0].kind == domain.NOT:
            whole = operands[0].parts[0]
        else:
            whole = Expression(domain.NOT, (), (operands[0],))
        depth = max([b.depth + (o.kind != kind) for b, o in zip(below, operands, strict=True)])
        leaves = sum([each.leaves for each in below])
        if depth < _DEEPEST and leaves < _MOST_LEAVES:
            return _Written(whole, depth, leaves)
        self.parts_ahead[place] = whole
        kind = domain.RELATION if whole.is_sparse and self._listing != NOTHING else domain.MASK
        return _Written(Expression(kind, whole.variables, (), place), 0, 1)
