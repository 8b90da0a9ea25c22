"""Runs a body over a grid: in one launch of a skeleton, or in two if the rows are split."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastfuzzy._backends.grid import Grid, Strides
from fastfuzzy._backends.triton import kernels, maths, tiling
from fastfuzzy._backends.triton.access import BIAS, disguised
from fastfuzzy._backends.triton.starter import Starter, register_limit
from fastfuzzy._ir.program import EXP_OF_MEAN, LOG_SUM, MINIMUM, PLANES, POWER_MEAN, SUM, Reducer

LARGEST_AREA = 2048
_SHORT_BODY, _LONG_BODY = 16, 40  # in steps
_REDUCERS = {SUM: kernels.sum_kernel, POWER_MEAN: kernels.pmean_kernel}
_PARTIALS = -1  # their place among a launch's tensors


def _without_trailing_zeros(strides: Strides) -> Strides:
    return strides[: max([axis + 1 for axis, stride in enumerate(strides) if stride], default=0)]


class Access(NamedTuple):
    """An operand on a kernel's grid."""

    tensor: int  # its place in the launch's list
    first: int
    row_strides: Strides
    col_strides: Strides
    gathered_stride: int | None = None  # if the body is to gather from it, along one more axis

    def extent(self, sizes: Sequence[int]) -> int:
        """The offset of its last element."""
        pairs = zip(sizes, (*self.row_strides, *self.col_strides), strict=True)
        return self.first + sum((size - 1) * stride for size, stride in pairs)

    def argument(self, is_output: bool) -> tuple[int, tuple[Any, ...]]:
        """Its tensor's place, and the rest of an operand as access.py describes it."""
        sides = [
            tuple(map(disguised, strides if is_output else _without_trailing_zeros(strides)))
            for strides in (self.row_strides, self.col_strides)
        ]
        gathered = () if self.gathered_stride is None else (disguised(self.gathered_stride),)
        return self.tensor, (disguised(self.first + BIAS.value), *sides, *gathered)


def _pass(
    skeleton: Any,
    grid: Grid,
    tiles: tiling.Tiles,
    inputs: Sequence[Access | None],
    outputs: Sequence[Access],
    **arguments: Any,
) -> Starter:
    """One launch of a skeleton, with every argument ready but the tensors and p."""
    geometry = (
        tuple(map(disguised, grid.sizes[1 : grid.kept])),
        tuple(map(disguised, grid.sizes[grid.kept + 1 :])),
        *(grid.rows, grid.row_length),
        *(tiles.row_tiles, tiles.col_tiles, tiles.splits, tiles.tiles_per_split),
    )
    reduced_sizes = (*grid.sizes[: grid.kept], tiles.splits)
    output_sizes = grid.sizes if skeleton is kernels.map_kernel else reduced_sizes
    extents = [access.extent(grid.sizes) for access in inputs if access]
    extents += [access.extent(output_sizes) for access in outputs]
    is_wide = max(grid.rows, grid.row_length, *extents) >= 2**31 - 2 * LARGEST_AREA
    rows, cols, across, pack, _ = tiles.shape
    fastest = [a and (a.row_strides if across else a.col_strides)[-1] for a in inputs]
    if skeleton is kernels.pmean_kernel:
        arguments.update(FOLD=tiles.shape.fold, ONE_CHAIN=tiles.is_lean)
    return Starter(
        skeleton,
        tiles.row_tiles * tiles.splits,
        [access and access.argument(False) for access in inputs],
        [access.argument(True) for access in outputs],
        geometry,
        INDEX=tl.int64 if is_wide else tl.int32,
        ROWS=rows,
        COLS=cols,
        ACROSS=across,
        PACK=pack,
        PACKED=sum(1 << number for number, stride in enumerate(fastest) if stride),
        **arguments,
    )


class Work(NamedTuple):
    """A pass over the grid. If that splits the rows, a second one merges the partial results."""

    passes: list[Starter]
    partials: tuple[int, torch.dtype] | None = None  # their number and dtype

    def __call__(self, tensors: Sequence[Tensor], p: float | Tensor) -> None:
        if self.partials is not None:
            count, dtype = self.partials
            tensors = [*tensors, tensors[0].new_empty(count, dtype=dtype)]
        for each in self.passes:
            each(tensors, p)


def area(steps: int, grid: Grid, dtype: torch.dtype, sums: bool) -> int:
    """Longer bodies, wider numbers, more axes and sums all keep more registers for each element."""
    cost = 1 if steps <= _SHORT_BODY else 4 if steps <= _LONG_BODY else 16
    cost *= (4 if dtype == torch.float64 else 1) * (2 if sums or len(grid.sizes) > 2 else 1)
    return max(LARGEST_AREA // cost, tiling.THREADS)


def arguments_of(reducer: Reducer) -> dict[str, Any]:
    """What the skeleton of a reducer with a state is told of it."""
    named: dict[str, Any] = {
        "term_eps": reducer.eps,
        "complemented": int(reducer.complemented),
        "empty": reducer.empty_result,
    }
    if reducer.kind != POWER_MEAN:
        sign = -1.0 if reducer.kind == MINIMUM else 1.0
        named.update(sign=sign, offset=reducer.offset, EXTREME=reducer.kind != EXP_OF_MEAN)
        named.update(LOGS=reducer.kind == LOG_SUM)
    return named


def _over_the_grid(body: Any, tiles: tiling.Tiles, arguments: dict[str, Any]) -> dict[str, Any]:
    limit = register_limit(tiling.LEAN_REGISTERS) if tiles.is_lean else {}
    return {**arguments, "BODY": body, **limit}


def mapping(
    body: Any,
    grid: Grid,
    tiles: tiling.Tiles,
    inputs: Sequence[Access | None],
    outputs: Sequence[Access],
    **arguments: Any,
) -> Work:
    named = _over_the_grid(body, tiles, arguments)
    return Work([_pass(kernels.map_kernel, grid, tiles, inputs, outputs, **named)])


def reduction(
    body: Any,
    grid: Grid,
    tiles: tiling.Tiles,
    inputs: Sequence[Access | None],
    outputs: Sequence[Access],
    *,
    kind: str,
    steps: int,
    dtype: torch.dtype,
    **arguments: Any,
) -> Work:
    """The outputs are dense, and any state's planes come first. `dtype` is that of the partials."""
    rows, splits, has_state = grid.rows, tiles.splits, kind != SUM
    skeleton = _REDUCERS.get(kind, kernels.fold_kernel)
    over_the_grid = _over_the_grid(body, tiles, arguments)
    # A reduction's columns are its splits, each laid out as the output is.
    outputs = [output._replace(col_strides=(rows,)) for output in outputs]
    if splits == 1:
        return Work([_pass(skeleton, grid, tiles, inputs, outputs, **over_the_grid)])
    partials = [
        output._replace(tensor=_PARTIALS, first=number * splits * rows)
        for number, output in enumerate(outputs[: len(PLANES)] if has_state else outputs)
    ]
    unwritten = outputs[len(partials) :]
    first = _pass(skeleton, grid, tiles, inputs, partials + unwritten, **over_the_grid)
    flat = Grid((rows, splits), 1, ((1, rows),), (0, 1) if rows > 1 else (1, 0))
    second = _pass(
        skeleton,
        flat,
        tiling.choose(flat, area(steps, flat, dtype, True), True, may_split=False),
        [partial._replace(row_strides=(1,)) for partial in partials],
        [output._replace(row_strides=(1,)) for output in outputs],
        BODY=None if has_state else maths.unchanged,
        **arguments,
    )
    return Work([first, second], (len(partials) * splits * rows, dtype))
