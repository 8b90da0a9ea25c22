"""Launches a sweep over a sparse domain. sparse_kernel.py says what items and pieces are."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastfuzzy._backends.grid import Strides
from fastfuzzy._backends.sparse import Sweep
from fastfuzzy._backends.triton import codegen, tiling
from fastfuzzy._backends.triton.access import BIAS, disguised
from fastfuzzy._backends.triton.sparse_kernel import sweep_kernel
from fastfuzzy._backends.triton.starter import Argument, Starter, register_limit
from fastfuzzy._base import torch_internals
from fastfuzzy._ir.program import PEAK
from fastfuzzy._sparse.tuples import Ordering

_AREA, _NARROW = 256, 8  # of a tile, and of its short side
# A piece is this many tiles long, so that a hub does not hold up its block. Long ones are cut less.
_TILES_PER_PIECE, _MOST_CUTS = 16, 2**14
_PARTIALS = -1  # their place among a launch's tensors


class _Reading(NamedTuple):
    inputs: Sequence[Argument]
    body: Any
    tuples: Tensor
    per_tuple: int  # items
    cols: int  # of a tile


class _Pieces(NamedTuple):
    keys: Tensor  # the columns of each one's segment, and then its own number
    bounds: Tensor
    segments: "_Pieces | None"  # as pieces of these pieces, if any was cut


class _Passes(NamedTuple):
    starters: list[Starter]
    partials: int  # how many results the first leaves for the second to merge


def _cut(ordering: Ordering, per_tuple: int, length: int) -> _Pieces:
    columns, starts, _ = ordering
    keys, bounds = columns[:, starts[:-1]], starts * per_tuple
    counts = -(-bounds.diff() // length)
    segment = torch.repeat_interleave(counts)
    if len(segment) == len(counts):
        return _Pieces(keys.contiguous(), bounds, None)
    numbers = torch.arange(len(segment), device=columns.device)
    firsts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    piece_bounds = torch.cat([bounds[segment] + (numbers - firsts[segment]) * length, bounds[-1:]])
    piece_keys = torch.cat([keys[:, segment], numbers[None].to(keys.dtype)])
    return _Pieces(piece_keys, piece_bounds, _Pieces(keys.contiguous(), firsts, None))


def _argument(
    place: int, first: int, gathers: Sequence[tuple[int, int]], kept: Strides, reduced: Strides
) -> Argument:
    dense = [strides if any(strides) else () for strides in (kept, reduced)]
    numbers = [[column for column, _ in gathers], [stride for _, stride in gathers], *dense]
    return place, (disguised(first + BIAS.value), *[tuple(map(disguised, n)) for n in numbers])


class SweepLaunch:
    def __init__(self, sweep: Sweep) -> None:
        program, grid = sweep.program, sweep.dense
        assert program.domain is not None
        self._grid, self._dtype, self._extent = grid, program.dtype, max(sweep.extents) * 3
        operands = [
            _argument(
                operand.tensor, operand.first, gathers, strides[: grid.kept], strides[grid.kept :]
            )
            for operand, gathers, strides in zip(
                sweep.operands, sweep.gathers, grid.strides[1:], strict=True
            )
        ]
        count = len(program.outputs)
        self._outputs, self._inputs = operands[:count], operands[count:]
        by_piece = [(len(program.domain.expression.variables), count * grid.rows)]
        dense = tuple([math.prod(grid.sizes[axis + 1 : grid.kept]) for axis in range(grid.kept)])
        self._partials = [
            _argument(_PARTIALS, number * grid.rows, by_piece, dense, ()) for number in range(count)
        ]
        body = codegen.body_for(program, tuple(range(count)))
        self._body = body.function
        self._constants = {
            "eps": body.eps,
            "DTYPE": tl.float64 if program.dtype == torch.float64 else tl.float32,
            "PEAK": program.reducer.kind == PEAK,
            # A peak is compared with what another kernel computes.
            "enable_fp_fusion": False,
            **register_limit(tiling.MOST_REGISTERS),
        }
        # By each ordering's own `starts`, so that they go when its relation does.
        self._passes = WeakIdKeyDictionary()

    def __call__(self, tensors: Sequence[Tensor], ordering: Ordering, p: float | Tensor) -> None:
        if (passes := self._passes.get(ordering.starts)) is None:
            passes = self._passes[ordering.starts] = self._passes_over(ordering)
        if passes.partials:
            tensors = [*tensors, ordering.starts.new_empty(passes.partials, dtype=self._dtype)]
        for start in passes.starters:
            start(tensors, p)

    def _passes_over(self, ordering: Ordering) -> _Passes:
        per_tuple, items = self._grid.row_length, ordering.columns.shape[1] * self._grid.row_length
        cols = self._tile_length(items, len(ordering.starts) - 1)
        key = per_tuple, max(_TILES_PER_PIECE * cols, items // _MOST_CUTS)
        if key not in ordering.extras:
            with torch_internals.making_constants():
                ordering.extras[key] = _cut(ordering, *key)
        pieces: _Pieces = ordering.extras[key]
        reading = _Reading(self._inputs, self._body, ordering.columns, per_tuple, cols)
        if pieces.segments is None:
            return _Passes([self._starter(reading, pieces, self._outputs)], 0)
        count = pieces.keys.shape[1]
        cols = self._tile_length(count, pieces.segments.keys.shape[1])
        merging = _Reading(self._partials, None, pieces.keys, 1, cols)
        starters = [
            self._starter(reading, pieces, self._partials),
            self._starter(merging, pieces.segments, self._outputs),
        ]
        return _Passes(starters, count * len(self._outputs) * self._grid.rows)

    def _tile_length(self, items: int, segments: int) -> int:
        """Neighbouring threads take the kept axes if there are any, or else short segments."""
        is_long = self._grid.rows == 1 and items >= segments * _AREA // _NARROW
        return _AREA // 2 if is_long else _NARROW

    def _starter(self, reading: _Reading, pieces: _Pieces, outputs: Sequence[Argument]) -> Starter:
        inputs, body, tuples, per_tuple, cols = reading
        grid, count = self._grid, pieces.keys.shape[1]
        largest = max(self._extent, count * len(outputs) * grid.rows, tuples.shape[1] * per_tuple)
        geometry = (
            tuple(map(disguised, grid.sizes[: grid.kept])),
            tuple(map(disguised, grid.sizes[grid.kept :])) if per_tuple > 1 else (),
            *(grid.rows, per_tuple, tuples, tuples.shape[1], pieces.keys, pieces.bounds, count),
        )
        return Starter(
            sweep_kernel,
            triton.cdiv(count * grid.rows, _AREA // cols),
            inputs,
            outputs,
            geometry,
            BODY=body,
            INDEX=tl.int32 if largest < 2**30 else tl.int64,
            ROWS=_AREA // cols,
            COLS=cols,
            ACROSS=grid.rows > 1,
            **self._constants,
        )
