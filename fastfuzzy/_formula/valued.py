"""Relations with values. One picks its truths by a second relation, which numbers its tuples."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, modes
from fastfuzzy._base.graphs import post_order
from fastfuzzy._base.torch_internals import is_plain, making_constants
from fastfuzzy._formula import bound, relations
from fastfuzzy._formula.bound import Binding, Bound, Part
from fastfuzzy._ir.domain import Names
from fastfuzzy._logic import labels
from fastfuzzy._logic.nodes import Node
from fastfuzzy._sparse import operators


class _Latest(NamedTuple):
    indices: Tensor  # a copy
    guards: list[Bound]


# Computed values need a new relation at each step. On the same indices it is not sorted again.
_latest: caches.OwnedTable[_Latest] = caches.OwnedTable(2**22)


def relation(indices: Any, names: Names, sizes: Any, values: Binding) -> Bound:
    guards = _kept_guards(indices, names, sizes)
    count, tensor = guards[1].sizes[labels.ROW], values.value
    if tensor.shape != (count,) or tensor.device != guards[0].device:
        raise ValueError(
            f"a relation's values must have the shape ({count},), one for each tuple, and lie on "
            f"{guards[0].device}, but they have {tuple(tensor.shape)} on {tensor.device}"
        )
    truths = bound.atom(values, (labels.ROW,), modes.seems_eager())
    return relations.picked(truths, (labels.ROW,), guards)


def _kept_guards(indices: Any, names: Names, sizes: Any) -> list[Bound]:
    if not (modes.is_eager() and is_plain(indices) and indices.layout == torch.strided):
        return _guards(indices, names, sizes)
    sizes = relations.checked_sizes(sizes, names)
    storage = indices.untyped_storage()
    key = id(storage), indices.dtype, indices.device, names, *sizes
    latest = _latest.get(key)
    if latest is None or not torch.equal(latest.indices, indices):
        with making_constants():
            latest = _Latest(indices.clone(), _guards(indices, names, sizes))
        _latest.keep_for([storage], key, latest, 2**10 + indices.numel())
    return latest.guards


def _guards(indices: Any, names: Names, sizes: Any) -> list[Bound]:
    """The tuples, and the same with their numbers."""
    tuples = relations.of_indices(indices, names, sizes)
    *own_extents, columns = tuples.bindings
    numbered = operators.numbered(columns.value)
    extents = [bound.atom(e, (name,), True) for e, name in zip(own_extents, names, strict=True)]
    extents.append(relations.extent(labels.ROW, numbered.shape[1], tuples.device))
    return [tuples, bound.over(labels.Relation(), extents, (Binding(numbered),))]


def is_valued(node: Node) -> bool:
    """Whether it is a relation with values, under any names."""
    while isinstance(node.label, labels.Renamed):
        (node,) = node.children
    guards = node.children[1].children if labels.is_picking(node.label) else ()
    return [isinstance(each.label, labels.Relation) for each in guards] == [True, True]


def as_guard(formula: Bound) -> Bound:
    """Each relation with values becomes its tuples."""
    if formula.node.is_crisp or not formula.node.has_relation:
        return formula

    def operands(part: Part) -> list[Part]:
        return part.children if isinstance(part.label, labels.Connected) else []

    found: dict[Part, Bound] = {}
    for part in post_order(root := bound.taken_apart(formula), operands):
        if operands(part):
            found[part] = bound.over(
                part.label, [found[child] for child in part.children], part.own
            )
        elif is_valued(part.bound.node):
            found[part] = part.children[1].children[0].bound
        else:
            found[part] = part.bound
    return found[root]
