"""Reduces shapes and strides to the few axes that a kernel has to walk."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastfuzzy._backends.interface import Grid

Strides = tuple[int, ...]
# Batch sizes vary, so the caches are bounded.
_cached = functools.lru_cache(maxsize=4096)


def strides_of(tensor: Tensor | None, rank: int) -> Strides:
    """The strides of a tensor that is broadcast to `rank` axes."""
    return (0,) * rank if tensor is None else _broadcast(tensor.shape, tensor.stride(), rank)


@_cached
def _broadcast(shape: tuple[int, ...], strides: Strides, rank: int) -> Strides:
    own = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


@_cached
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


@_cached
def memory_order(shape: tuple[int, ...], operands: tuple[Strides, ...]) -> tuple[int, ...]:
    """The axes, slowest first. Larger operands decide first; ties go to row-major order."""

    def elements(strides: Strides) -> int:
        return torch.Size([size for size, s in zip(shape, strides, strict=True) if s]).numel()

    ranked = sorted(operands, key=elements, reverse=True)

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


def pmean_grid(
    shape: tuple[int, ...],
    order: tuple[int, ...],
    dims: tuple[int, ...],
    operands: Sequence[Tensor | None],
) -> Grid:
    """For the operands of a p-mean kernel: mask, state, result, and then full-rank tensors."""
    mask, state, result, *tensors = operands
    assert state is not None
    assert result is not None
    rank = len(shape)
    strides = [
        strides_of(mask, rank),
        row_strides(state.stride()[1:], dims, rank),
        row_strides(result.stride(), dims, rank),
        *[strides_of(tensor, rank) for tensor in tensors],
    ]
    return make_grid(shape, order, dims, tuple(strides))
