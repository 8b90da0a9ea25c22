"""A formula's *form*: all of it but its tensors, sizes and p.

A rule that is built anew at each training step has the same form each time, and so is lowered once.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fastfuzzy._formula import tree
from fastfuzzy._formula.tree import Atom, Node, Own, OwnConnective, Quantified, Relation

# For each distinct subformula, children first: its label, the number of its tensor or parameter,
# and its children's places.
Form = tuple[tuple[Any, ...], ...]


class Entry(NamedTuple):
    """One subformula of a form. tree.py says what the details of each kind's label are."""

    kind: str
    details: tuple[Any, ...]
    number: int
    children: list[int]


def entries_of(form: Form) -> list[Entry]:
    return [Entry(kind, tuple(rest), number, children) for (kind, *rest), number, *children in form]


class Flattened(NamedTuple):
    form: Form
    tensors: list[Tensor]
    parameters: list[Any]  # each is a p, or an operator of the user's own
    has_relations: bool = False


def flatten(root: Node) -> Flattened:
    """Equal tensors get one number and equal subformulas one place, however often they occur."""
    tensors: dict[Tensor, int] = {}
    parameters: dict[float | Tensor | Own, int] = {}
    entries: dict[tuple[Any, ...], int] = {}
    places: dict[Node, int] = {}
    entry: tuple[Any, ...]
    has_relations = False
    for node in tree.post_order(root):
        if type(node) is Atom:
            if change := node.change():
                raise RuntimeError(
                    f"the tensor of the atom over ({', '.join(node.sizes)}) {change} before the "
                    "formula was evaluated. Read `.value` first, or use a clone"
                )
            entry = node.label, tensors.setdefault(node.tensor, len(tensors))
        else:
            number = None
            if type(node) is Quantified:
                number = parameters.setdefault(node.p, len(parameters))
            elif type(node) is OwnConnective:
                number = parameters.setdefault(node.own, len(parameters))
            elif type(node) is Relation:
                number, has_relations = tensors.setdefault(node.tensor, len(tensors)), True
            entry = node.label, number, *[places[child] for child in node.children]
        places[node] = entries.setdefault(entry, len(entries))
    return Flattened(tuple(entries), list(tensors), list(parameters), has_relations)
