"""A copy of a formula with other names for its free variables."""

from collections.abc import Sequence
from typing import Any

from fastfuzzy._formula import tree
from fastfuzzy._formula.tree import Atom, Clausal, Connected, Node, Quantified, Relation

# A subformula, and the new name of each of its free variables.
_Task = tuple[Node, tuple[str, ...]]


def renamed(root: Node, names: Sequence[str]) -> Node:
    copies: dict[_Task, Node] = {}
    for task in tree.post_order((root, tuple(names)), _subtasks):
        copies[task] = _copy(task, [copies[subtask] for subtask in _subtasks(task)])
    return copies[root, tuple(names)]


def _changes(task: _Task) -> dict[str, str]:
    """A bound variable gets a prime where it would capture a new name."""
    node, names = task
    changes = dict(zip(node.sizes, names, strict=True))
    bound = node.label[1] if isinstance(node, (Quantified, Clausal)) else ()
    for name in bound:
        fresh = name
        while fresh in changes.values() or (fresh != name and fresh in bound):
            fresh += "'"
        changes[name] = fresh
    return changes


def _subtasks(task: _Task) -> list[_Task]:
    node, names = task
    if tuple(node.sizes) == names:
        return []
    changes = _changes(task)
    return [(child, tuple([changes[name] for name in child.sizes])) for child in node.children]


def _copy(task: _Task, children: list[Any]) -> Node:
    node, names = task
    if tuple(node.sizes) == names:
        return node
    changes = _changes(task)
    if isinstance(node, Atom):
        _, own_names, _, in_range = node.label
        atom = Atom(
            node.tensor, tuple([changes[name] for name in own_names]), in_range, node.version
        )
        atom.name = node.name
        return atom
    if isinstance(node, Relation):
        return Relation(node.tensor, children, node.name)
    if isinstance(node, Quantified):
        return node.over(*children, bound=tuple([changes[name] for name in node.label[1]]))
    twin: Connected | Clausal
    if isinstance(node, Clausal):
        _, _, disjunction, eps, negation = node.label
        twin = Clausal(disjunction, eps, negation, *children)
    elif isinstance(node, tree.OwnConnective):
        twin = tree.OwnConnective(node.label[1], node.own, *children)
    else:
        kind, eps = node.label
        twin = Connected(kind, eps, *children)
    twin.is_settled = node.is_settled  # type: ignore[attr-defined]
    return twin
