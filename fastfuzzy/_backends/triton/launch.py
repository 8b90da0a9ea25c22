"""Maps a program onto skeletons and bodies, and launches them on the tensors' device."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfuzzy._backends.grid import Grid, Strides
from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.triton import codegen, kernels, maths, tiling
from fastfuzzy._ir.program import PLANES, POWER_MEAN, SUM, Program

# A tensor, its strides over the rows and its strides along them, as kernels.py describes.
Bound = tuple[Tensor, Strides, Strides] | tuple[()]

# Larger bodies spill registers and take long to compile.
MAX_STEPS = 48
_LARGEST_AREA = 4096
_BARE_BODY, _LONG_BODY = 2, 40  # in steps
_WARPS = 8


class _Pass(NamedTuple):
    """One skeleton over the grid, and over its splits if it has any."""

    job: Job
    body: codegen.Body
    grid: Grid
    operands: list[Operand | None]  # the mask, the loads, the outputs
    output_count: int
    area: int  # elements in a tile

    def bound(self, tensors: Sequence[Tensor]) -> tuple[list[Bound], list[Bound]]:
        """The inputs and the outputs."""

        def tensor_of(operand: Operand) -> Tensor:
            tensor = tensors[operand.tensor]
            return tensor if operand.plane is None else tensor[operand.plane]

        found = _bind(self.grid, [operand and tensor_of(operand) for operand in self.operands])
        return found[: -self.output_count], found[-self.output_count :]


def _pass(job: Job, numbers: tuple[int, ...], along_rows: tuple[int, ...] | None) -> _Pass:
    body = codegen.body_for(job.program, numbers)
    state = [] if job.state is None else [job.state._replace(plane=plane) for plane in PLANES]
    outputs = [*state, *[job.outputs[number] for number in numbers]]
    operands = [job.mask, *job.loads(body.steps), *outputs]
    is_reduced = job.state is not None or bool(job.summed_over(outputs[0]))
    area = _area(len(body.steps), is_reduced)
    return _Pass(job, body, job.grid(operands, along_rows), operands, len(outputs), area)


def _area(steps: int, is_reduced: bool) -> int:
    """Longer bodies keep more values alive for each element, and reductions float64 totals too."""
    if steps > _LONG_BODY:
        return _LARGEST_AREA // 16
    if is_reduced:
        return _LARGEST_AREA if steps <= _BARE_BODY else _LARGEST_AREA // 4
    return _LARGEST_AREA // 2


def _bind(grid: Grid, tensors: Sequence[Tensor | None]) -> list[Bound]:
    def side(strides: Strides) -> Strides:
        return strides if any(strides) else ()

    return [
        () if tensor is None else (tensor, side(strides[: grid.kept]), side(strides[grid.kept :]))
        for tensor, strides in zip(tensors, grid.strides, strict=True)
    ]


@functools.lru_cache(maxsize=4096)
def _tiles(grid: Grid, area: int, dtype: torch.dtype, reduces: bool) -> tiling.Tiles:
    # With several axes to a side, each element needs an offset of its own in registers.
    cost = (4 if dtype == torch.float64 else 1) * (2 if len(grid.sizes) > 2 else 1)
    return tiling.choose(grid, max(area // cost, 32 * _WARPS), reduces)


def _launch(
    kernel: Any,
    work: _Pass,
    body: Any,
    grid: Grid,
    tiles: tiling.Tiles,
    inputs: Sequence[Bound],
    outputs: Sequence[Bound],
    p: float | Tensor,
    *extra: float,
) -> None:
    wide = max(grid.rows, grid.row_length) >= 2**31 - 2 * _LARGEST_AREA
    pointer, number = (p, 1.0) if isinstance(p, Tensor) else (None, p)
    device = work.job.device
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if elsewhere else contextlib.nullcontext():
        kernel[(tiles.row_tiles * tiles.splits,)](
            tuple(inputs), tuple(outputs),
            # The slowest axis's size is never read, so Triton should not specialise on it.
            (0, *grid.sizes[1 : grid.kept]), (0, *grid.sizes[grid.kept + 1 :]),
            grid.rows, grid.row_length, tiles.row_tiles, tiles.splits, tiles.tiles_per_split,
            pointer, number, work.body.eps, *extra,
            BODY=body,
            DTYPE=tl.float64 if work.job.program.dtype == torch.float64 else tl.float32,
            INDEX=tl.int64 if wide else tl.int32,
            ROWS=tiles.rows, COLS=tiles.cols, ACROSS=tiles.across,
            num_warps=_WARPS, enable_fp_fusion=True,
        )  # fmt: skip


def _map(work: _Pass, tensors: Sequence[Tensor], p: float | Tensor) -> None:
    tiles = _tiles(work.grid, work.area, work.job.program.dtype, False)
    _launch(kernels.map_kernel, work, work.body.function, work.grid, tiles, *work.bound(tensors), p)


def _reduce(
    kernel: Any,
    work: _Pass,
    tensors: Sequence[Tensor],
    p: float | Tensor,
    dtype: torch.dtype,
    partial_count: int,
    merging_body: Any,
    *extra: float,
) -> None:
    """If the rows are split, a second launch merges `partial_count` values for each split."""
    body, grid, (inputs, outputs) = work.body.function, work.grid, work.bound(tensors)
    tiles = _tiles(grid, work.area, dtype, True)
    if tiles.splits > 1:
        sizes = (*grid.sizes[: grid.kept], tiles.splits)
        planes = tensors[0].new_empty((partial_count, *sizes), dtype=dtype)
        strides, order = (planes.stride()[1:],) * partial_count, tuple(range(grid.kept, -1, -1))
        merge = Grid(sizes, grid.kept, strides, order)
        partials = _bind(merge, planes.unbind())
        _launch(kernel, work, body, grid, tiles, inputs, partials, p, *extra)
        tiles = _tiles(merge, work.area, dtype, True)
        tiles = tiles._replace(splits=1, tiles_per_split=tiles.splits * tiles.tiles_per_split)
        body, grid, inputs = merging_body, merge, partials
    _launch(kernel, work, body, grid, tiles, inputs, outputs, p, *extra)


def _sum(work: _Pass, tensors: Sequence[Tensor], p: float | Tensor) -> None:
    dtype = work.job.program.dtype
    _reduce(kernels.sum_kernel, work, tensors, p, dtype, work.output_count, maths.unchanged)


def _pmean(work: _Pass, tensors: Sequence[Tensor], p: float | Tensor) -> None:
    program, reducer = work.job.program, work.job.program.reducer
    for gentle in (False, True) if isinstance(p, Tensor) else (p < 1,):
        dtype = torch.float64 if gentle else program.dtype
        extra = reducer.eps, int(reducer.complemented), reducer.empty_result, gentle
        _reduce(kernels.pmean_kernel, work, tensors, p, dtype, len(PLANES), None, *extra)


class TritonKernels:
    def __init__(self) -> None:
        mode = ", interpreter" if triton.knobs.runtime.interpret else ""
        self.description = f"Triton {triton.__version__}{mode}"

    def accepts(self, program: Program, p_on_device: bool) -> bool:
        if program.derivation is not None:
            return self.accepts(program.derivation.program, p_on_device)
        return program.reducer.kind in (SUM, POWER_MEAN) and program.work <= MAX_STEPS

    def prepare(self, job: Job) -> Launch:
        if job.state is not None:
            return functools.partial(_pmean, _pass(job, (0,), job.along_rows))
        # Without atomics a sum must run along rows: one pass for each set of axes summed over.
        groups: dict[tuple[int, ...], list[int]] = {}
        for number, output in enumerate(job.outputs):
            groups.setdefault(job.summed_over(output), []).append(number)
        passes = [
            (_sum if summed else _map, _pass(job, tuple(numbers), summed or job.along_rows))
            for summed, numbers in groups.items()
        ]

        def launch(tensors: Sequence[Tensor], p: float | Tensor) -> None:
            for skeleton, work in passes:
                skeleton(work, tensors, p)

        return launch
