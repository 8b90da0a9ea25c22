"""Walks a graph without recursion, since formulas can be thousands deep."""

from collections.abc import Callable, Sequence
from typing import TypeVar

_Vertex = TypeVar("_Vertex")


def post_order(root: _Vertex, children_of: Callable[[_Vertex], Sequence[_Vertex]]) -> list[_Vertex]:
    """Each vertex once, after its children."""
    ordered: dict[_Vertex, None] = {}
    pending = [root]
    while pending:
        height = len(pending)
        if pending[-1] not in ordered:
            pending += [child for child in children_of(pending[-1])[::-1] if child not in ordered]
        if len(pending) == height:
            ordered[pending.pop()] = None
    return list(ordered)
