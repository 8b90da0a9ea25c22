"""A formula with no tensors, sizes or p. It has a *slot* for each of those, its *bindings*.

Nodes are immutable and interned. So a rule that is built again is the same object, and all that has
been worked out for it is one look-up away.
"""

import torch
from torch.compiler import is_dynamo_compiling

from fastfuzzy._base import caches
from fastfuzzy._ir.program import MAX_AXES, MAXIMUM, MINIMUM
from fastfuzzy._logic import labels
from fastfuzzy._logic.aggregators import SUM_OF_TRUTHS
from fastfuzzy._logic.connectives import CONJUNCTION, DISJUNCTION, NEGATION
from fastfuzzy._logic.labels import Label

# Where a child's slots lie among its parent's: each one's number, or the first of a row of them.
Placing = int | tuple[int, ...]
BOOLEAN_ROLES = (NEGATION, CONJUNCTION, DISJUNCTION)


class Node:
    """Its own slots come after all its children's."""

    __slots__ = (
        *("children", "dtype", "has_open_clauses", "has_predicate", "has_relation"),
        *("has_open_counts", "has_parameters", "has_rules", "may_eliminate"),
        *("is_crisp", "is_quantified", "is_sharded", "is_wide"),
        *("label", "own_slots", "placings", "variables", "width"),
    )

    def __init__(
        self,
        label: Label,
        children: tuple["Node", ...],
        placings: tuple[Placing, ...],
        own_slots: int,
        width: int,
    ) -> None:
        self.label, self.children, self.placings = label, children, placings
        self.own_slots, self.width = own_slots, width
        self.variables: tuple[str, ...] = labels.variables_of(
            label, [child.variables for child in children]
        )
        self.dtype: torch.dtype = _dtype(label, children)  # bool while no floats lie below
        self.is_crisp: bool = _is_crisp(label, children)  # a guard can use it
        self.is_quantified: bool = isinstance(label, _REDUCING) or any(
            child.is_quantified for child in children
        )
        self.is_sharded: bool = (
            isinstance(label, labels.Quantified) and label.ranks is not None
        ) or any(child.is_sharded for child in children)
        self.has_predicate: bool = isinstance(label, labels.Predicated) or any(
            child.has_predicate for child in children
        )
        self.has_relation: bool = isinstance(label, labels.Relation) or any(
            child.has_relation for child in children
        )
        self.has_open_clauses: bool = not isinstance(label, labels.Under) and (
            not label.disjunction.is_settled
            if isinstance(label, labels.Clausal)
            else any(child.has_open_clauses for child in children)
        )
        counting = label.counting if isinstance(label, labels.Quantified) else None
        self.has_open_counts: bool = not isinstance(label, labels.Under) and (
            (counting is not None and not counting.is_settled)
            or any(child.has_open_counts for child in children)
        )
        self.has_parameters: bool = (isinstance(label, labels.Connected) and own_slots > 0) or any(
            child.has_parameters for child in children
        )
        self.has_rules: bool = isinstance(label, (labels.Several, labels.Total)) or any(
            child.has_rules for child in children
        )
        self.may_eliminate: bool = may_eliminate(label) or any(
            child.may_eliminate for child in children
        )
        # Whether some quantifier has more variables than one launch can.
        grid = len(self.variables) + len(
            label.bound if isinstance(label, labels.Quantified) else ()
        )
        self.is_wide: bool = grid > MAX_AXES or any(child.is_wide for child in children)


_REDUCING = (labels.Quantified, labels.Several, labels.Total, labels.Least)
_nodes: caches.Table[Node] = caches.Table(2**17)


def interned(
    label: Label,
    children: tuple[Node, ...],
    placings: tuple[Placing, ...],
    own_slots: int,
    width: int,
) -> Node:
    if is_dynamo_compiling():
        return Node(label, children, placings, own_slots, width)
    key = label, children, placings, own_slots, width
    if (node := _nodes.get(key)) is None:
        weights = label.weights if isinstance(label, labels.Total) else None
        node = _nodes.keep(key, Node(*key), 1 + len(children) + len(weights or ()) // 8)
    return node


def may_eliminate(label: Label) -> bool:
    """Whether its variables may be reduced one after another, in an order that needs the sizes."""
    if not isinstance(label, labels.Quantified) or label.aggregator is None:
        return False
    return len(label.bound) > 1 and label.aggregator.reducer in (SUM_OF_TRUTHS, MAXIMUM, MINIMUM)


def _dtype(label: Label, children: tuple[Node, ...]) -> torch.dtype:
    if isinstance(label, labels.Outside):
        return torch.bool
    return promoted(
        [label.dtype]
        if isinstance(label, (labels.Atom, labels.Logarithm))
        else [c.dtype for c in children]
    )


def promoted(dtypes: list[torch.dtype]) -> torch.dtype:
    """That of the floats among them, or else bool."""
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    if not floats:
        return torch.bool
    if all(dtype == floats[0] for dtype in floats):
        return floats[0]
    return torch.float64 if torch.float64 in floats else torch.float32


def _is_crisp(label: Label, children: tuple[Node, ...]) -> bool:
    if isinstance(label, labels.Atom):
        return label.dtype == torch.bool
    if isinstance(label, (*labels.RELATIONS, labels.Comparison, labels.Outside)):
        return True
    if isinstance(label, labels.Under) and children[0].children:
        meanings = [m for m in label.meanings if labels.role_of(m) in BOOLEAN_ROLES]
        return children[0].is_crisp and all(map(_is_boolean, meanings))
    if isinstance(label, (*labels.INDEXING, labels.Renamed, labels.Under)):
        return children[0].is_crisp
    return _is_boolean(label) and all(child.is_crisp for child in children)


def _is_boolean(label: Label) -> bool:
    is_stock = isinstance(label, labels.Connected) and not label.is_traced
    return is_stock and labels.role_of(label) in BOOLEAN_ROLES
