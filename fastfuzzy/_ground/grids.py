"""Whole tables and their diagonals, whose tuples follow from the sizes alone."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

# For each domain, the axis of the grid that runs over it. A diagonal has one axis for several.
Axes = tuple[int, ...]


class Use(NamedTuple):
    arguments: tuple[Hashable, ...]  # one for each domain, and equal only if their values are
    is_dense: bool  # all are variables that run over their whole domains


def whole(arity: int) -> Axes:
    return tuple(range(arity))


def grid_for(uses: Sequence[Use]) -> Axes | None:
    """The grid that is just what these uses of one table need, if there is one."""
    for arguments in [use.arguments for use in uses if use.is_dense]:
        firsts = [arguments.index(each) for each in arguments]
        if all(use.arguments == tuple([use.arguments[n] for n in firsts]) for use in uses):
            return tuple([sorted(set(firsts)).index(first) for first in firsts])
    return None
