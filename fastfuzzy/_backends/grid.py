"""Reduces sizes and strides to the few axes that a kernel has to walk. csrc/launch.h mirrors it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Strides = tuple[int, ...]


class Grid(NamedTuple):
    """An index space: `kept` axes that number the rows, then the axes that run along a row.

    There is at least one of each kind, and within a kind the slowest axis comes first.
    """

    sizes: tuple[int, ...]
    kept: int
    strides: tuple[Strides, ...]  # [operand][axis], in elements
    fastest_first: tuple[int, ...]  # the axes in memory order

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[: self.kept])

    @property
    def row_length(self) -> int:
        return math.prod(self.sizes[self.kept :])


class _Axis:
    def __init__(self, size: int, strides: list[int], along: bool) -> None:
        self.size, self.strides, self.along = size, strides, along


def make_grid(
    shape: tuple[int, ...],
    order: tuple[int, ...],
    dims: tuple[int, ...] | None,
    operands: Sequence[Strides],
) -> Grid:
    """Drops axes of size 1 and merges neighbours that every operand steps through evenly.

    `dims` run along the rows. With None there is no reduction, and the fastest axis does.
    """
    axes: list[_Axis] = []
    for dim in order:
        if shape[dim] == 1:
            continue
        axis = _Axis(shape[dim], [strides[dim] for strides in operands], dim in (dims or ()))
        outer = next((other for other in reversed(axes) if other.along == axis.along), None)
        if outer is not None and outer.strides == [axis.size * s for s in axis.strides]:
            axis.size *= outer.size
            axes.remove(outer)
        axes.append(axis)
    if dims is None and axes:
        axes[-1].along = True
    for along in (True, False):
        if all(axis.along != along for axis in axes):
            axes.insert(0, _Axis(1, [0] * len(operands), along))

    arranged = sorted(axes, key=lambda axis: axis.along)
    return Grid(
        sizes=tuple([axis.size for axis in arranged]),
        kept=sum(not axis.along for axis in axes),
        strides=tuple(zip(*(axis.strides for axis in arranged), strict=True)),
        fastest_first=tuple([arranged.index(axis) for axis in reversed(axes)]),
    )
