"""Reduces shapes and strides to the few axes that a kernel has to walk."""

import functools
import math

from torch import Tensor

from fastfuzzy._backends.interface import Grid

Strides = tuple[int, ...]
Layout = tuple[tuple[int, ...], Strides] | None  # a tensor's shape and strides
# Batch sizes vary, so the caches are bounded.
_cached = functools.lru_cache(maxsize=4096)


def layout_of(tensor: Tensor | None) -> Layout:
    return None if tensor is None else (tensor.shape, tensor.stride())


def strides_of(tensor: Tensor | None, rank: int) -> Strides:
    """The strides of a tensor that is broadcast to `rank` axes."""
    return broadcast(layout_of(tensor), rank)


@_cached
def broadcast(layout: Layout, rank: int) -> Strides:
    own = [stride if size > 1 else 0 for size, stride in zip(*layout or ((), ()), strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


def row_strides(strides: Strides, dims: tuple[int, ...], rank: int) -> Strides:
    """The strides of a reduction's result over the input's axes, with or without keepdim."""
    kept = iter(strides if len(strides) < rank else _without(strides, dims))
    return tuple([0 if dim in dims else next(kept) for dim in range(rank)])


def reduced_shape(shape: tuple[int, ...], dims: tuple[int, ...], keepdim: bool) -> tuple[int, ...]:
    if keepdim:
        return tuple([1 if dim in dims else size for dim, size in enumerate(shape)])
    return _without(shape, dims)


def _without(values: tuple[int, ...], dims: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([value for dim, value in enumerate(values) if dim not in dims])


def reuse(shape: tuple[int, ...], strides: Strides) -> int:
    """How many places of the shape read each of an operand's elements."""
    return math.prod([size for size, stride in zip(shape, strides, strict=True) if not stride])


@_cached
def memory_order(shape: tuple[int, ...], operands: tuple[Strides, ...]) -> tuple[int, ...]:
    """The axes, slowest first. Larger operands decide first; ties go to row-major order."""

    ranked = sorted(operands, key=lambda strides: reuse(shape, strides))

    def slower(a: int, b: int) -> bool | None:
        deciders = (s[a] > s[b] for s in ranked if s[a] and s[b] and s[a] != s[b])
        return next(deciders, None)

    order: list[int] = []
    for dim in range(len(shape)):
        place = len(order)
        for earlier in range(len(order) - 1, -1, -1):
            verdict = slower(dim, order[earlier])
            if verdict is False:
                break
            if verdict:
                place = earlier
        order.insert(place, dim)
    return tuple(order)


@_cached
def dense_strides(shape: tuple[int, ...], order: tuple[int, ...]) -> Strides:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


@_cached
def make_grid(
    shape: tuple[int, ...],
    order: tuple[int, ...],
    dims: tuple[int, ...] | None,
    operands: tuple[Strides, ...],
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


class _Axis:
    def __init__(self, size: int, strides: list[int], along: bool) -> None:
        self.size, self.strides, self.along = size, strides, along


@_cached
def pmean_grid(
    shape: tuple[int, ...],
    order: tuple[int, ...] | None,
    dims: tuple[int, ...],
    result: Strides,
    mask: Layout,
    *tensors: Layout,
) -> Grid:
    """For a p-mean kernel's operands. With no `order`, that of the first tensor holds."""
    rank = len(shape)
    rows = reduced_shape(shape, dims, True)
    mask_strides, *strides = [broadcast(layout, rank) for layout in (mask, *tensors)]
    state = row_strides(dense_strides(rows, tuple(range(rank))), dims, rank)
    operands = (mask_strides, state, row_strides(result, dims, rank), *strides)
    return make_grid(shape, order or memory_order(shape, (strides[0],)), dims, operands)
