"""A formula with no tensors, sizes or p. It has a *slot* for each of those, its *bindings*.

Nodes are immutable and interned. So a rule that is built again is the same object, and all that has
been worked out for it is one look-up away.
"""

import torch
from torch.compiler import is_dynamo_compiling

from fastfuzzy._base import caches
from fastfuzzy._logic import labels
from fastfuzzy._logic.connectives import CONJUNCTION, DISJUNCTION, NEGATION
from fastfuzzy._logic.labels import Label

# Where a child's slots lie among its parent's: each one's number, or the first of a row of them.
Placing = int | tuple[int, ...]
BOOLEAN_ROLES = (NEGATION, CONJUNCTION, DISJUNCTION)


class Node:
    """Its own slots come after all its children's."""

    __slots__ = (
        *("children", "dtype", "has_open_clauses", "has_predicate", "has_relation"),
        *("is_crisp", "is_quantified", "is_sharded"),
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


def _dtype(label: Label, children: tuple[Node, ...]) -> torch.dtype:
    if isinstance(label, labels.Outside):
        return torch.bool
    return promoted(
        [label.dtype] if isinstance(label, labels.Atom) else [c.dtype for c in children]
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
        return children[0].is_crisp and all(isinstance(m, labels.Connected) for m in meanings)
    if isinstance(label, (*labels.INDEXING, labels.Renamed, labels.Under)):
        return children[0].is_crisp
    is_boolean = isinstance(label, labels.Connected) and label.connective.role in BOOLEAN_ROLES
    return is_boolean and all(child.is_crisp for child in children)
