"""Maps each operator onto a skeleton and a body, and launches it on the tensor's device."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfuzzy._backends.interface import Connective, Grid, Operands, PMean, arithmetic_dtype
from fastfuzzy._backends.program import Body
from fastfuzzy._backends.triton import codegen, kernels, maths, tiling

Strides = tuple[int, ...]
# A tensor, its strides over the rows and its strides along them, as kernels.py describes.
Operand = tuple[Tensor, Strides, Strides] | tuple[()]

# Elements in a tile. Formulas keep more values alive for each, and float64 takes two registers.
_OPERATOR_AREA = 4096
_FORMULA_AREA = 1024
# Backward keeps every node and a float64 sum for every atom, so larger bodies get smaller tiles.
_SMALL_FORMULA_NODES = 12
_WARPS = 8


class _Job(NamedTuple):
    """What stays the same from the first stage of a reduction to the second."""

    like: Tensor  # gives the device
    dtype: torch.dtype  # of the arithmetic
    area: int
    variant: int
    scalars: tuple[float, float, float, float]  # p, eps, input sign, output sign

    def tiling(self, grid: Grid, reduces: bool) -> tiling.Tiling:
        # With several axes to a side, each element needs an offset of its own in registers.
        cost = (4 if self.dtype == torch.float64 else 1) * (2 if len(grid.sizes) > 2 else 1)
        return tiling.choose(grid, max(self.area // cost, 32 * _WARPS), reduces)


def _pmean_job(mean: PMean, like: Any, area: int) -> _Job:
    # Past 1e30 every ratio under 1 has vanished, and float32 is about to overflow.
    p = min(float(mean.p), 1e30)
    variant = int(p) if p.is_integer() and p <= maths.MAX_FIXED_POWER else 0
    signs = -1.0 if mean.flip_input else 1.0, -1.0 if mean.flip_output else 1.0
    return _Job(like, arithmetic_dtype(like.dtype), area, variant, (p, mean.eps, *signs))


def _connective_job(connective: Connective, like: Any) -> _Job:
    dtype, scalars = arithmetic_dtype(like.dtype), (1.0, connective.eps, 1.0, 1.0)
    return _Job(like, dtype, _OPERATOR_AREA // 2, int(connective.kind), scalars)


def _operands(grid: Grid, tensors: Operands) -> list[Operand]:
    def side(strides: Strides) -> Strides:
        return strides if any(strides) else ()

    return [
        () if tensor is None else (tensor, side(strides[: grid.kept]), side(strides[grid.kept :]))
        for tensor, strides in zip(tensors, grid.strides, strict=True)
    ]


def _pmean_operands(grid: Grid, tensors: Operands) -> list[Operand]:
    """With the state as three operands: m, s and n."""
    mask, state, *rest = _operands(grid, tensors)
    assert state
    return [mask, *[(plane, *state[1:]) for plane in state[0].unbind()], *rest]


def _launch(
    kernel: Any,
    job: _Job,
    body: Any,
    grid: Grid,
    tiles: tiling.Tiling,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    *extra: float,
) -> None:
    wide = max(grid.rows, grid.row_length) >= 2**31 - 2 * _OPERATOR_AREA
    device = job.like.device
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if elsewhere else contextlib.nullcontext():
        kernel[(tiles.row_tiles * tiles.splits,)](
            tuple(inputs), tuple(outputs),
            # The slowest axis's size is never read, so Triton should not specialise on it.
            (0, *grid.sizes[1 : grid.kept]), (0, *grid.sizes[grid.kept + 1 :]),
            grid.rows, grid.row_length, tiles.row_tiles, tiles.splits, tiles.tiles_per_split,
            *job.scalars, *extra,
            BODY=body, VARIANT=job.variant,
            DTYPE=tl.float64 if job.dtype == torch.float64 else tl.float32,
            INDEX=tl.int64 if wide else tl.int32,
            ROWS=tiles.rows, COLS=tiles.cols, ACROSS=tiles.across,
            num_warps=_WARPS, enable_fp_fusion=True,
        )  # fmt: skip


def _map(
    job: _Job, body: Any, grid: Grid, inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> None:
    _launch(kernels.map_kernel, job, body, grid, job.tiling(grid, False), inputs, outputs)


def _partials(job: _Job, grid: Grid, splits: int, count: int) -> tuple[Grid, list[Operand]]:
    """Room for `count` values for each split of each row, and the grid that merges them."""
    sizes = (*grid.sizes[: grid.kept], splits)
    planes = job.like.new_empty((count, *sizes), dtype=job.dtype)
    merge = Grid(sizes, grid.kept, (planes.stride()[1:],) * count, tuple(range(grid.kept, -1, -1)))
    return merge, _operands(merge, planes.unbind())


def _unsplit(job: _Job, grid: Grid) -> tiling.Tiling:
    tiles = job.tiling(grid, True)
    return tiles._replace(splits=1, tiles_per_split=tiles.splits * tiles.tiles_per_split)


def _sum(
    job: _Job, body: Any, grid: Grid, inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> None:
    tiles = job.tiling(grid, True)
    if tiles.splits > 1:
        wanted = [output for output in outputs if output]
        merge, partials = _partials(job, grid, tiles.splits, len(wanted))
        unused = iter(partials)
        targets = [next(unused) if output else () for output in outputs]
        _launch(kernels.sum_kernel, job, body, grid, tiles, inputs, targets)
        body, grid, tiles = maths.unchanged, merge, _unsplit(job, merge)
        inputs, outputs = partials, wanted
    _launch(kernels.sum_kernel, job, body, grid, tiles, inputs, outputs)


def _pmean(job: _Job, body: Any, grid: Grid, mean: PMean, tensors: Operands) -> None:
    if mean.p < 1:  # the root magnifies the rounding of the sum
        job = job._replace(dtype=torch.float64)
    operands = _pmean_operands(grid, tensors)
    inputs, outputs = [operands[0], *operands[5:]], operands[1:5]
    tiles = job.tiling(grid, True)
    if tiles.splits > 1:
        merge, partials = _partials(job, grid, tiles.splits, 3)
        _launch(kernels.pmean_kernel, job, body, grid, tiles, inputs, partials, mean.empty)
        body, grid, tiles, inputs = None, merge, _unsplit(job, merge), partials
    _launch(kernels.pmean_kernel, job, body, grid, tiles, inputs, outputs, mean.empty)


class TritonKernels:
    # Larger bodies spill registers and take long to compile.
    max_formula_nodes: float = 48

    def __init__(self) -> None:
        mode = ", interpreter" if triton.knobs.runtime.interpret else ""
        self.description = f"Triton {triton.__version__}{mode}"

    def pmean_forward(self, grid: Grid, mean: PMean, operands: Operands) -> None:
        job = _pmean_job(mean, operands[3], _OPERATOR_AREA)
        _pmean(job, maths.pmean_input, grid, mean, operands)

    def pmean_backward(self, grid: Grid, mean: PMean, operands: Operands) -> None:
        *inputs, output = _pmean_operands(grid, operands)
        job = _pmean_job(mean, operands[3], _OPERATOR_AREA)
        _map(job, maths.pmean_gradient, grid, inputs, [output])

    def connective_forward(self, grid: Grid, connective: Connective, operands: Operands) -> None:
        job, laid_out = _connective_job(connective, operands[0]), _operands(grid, operands)
        _map(job, maths.connective_value, grid, laid_out[:2], laid_out[2:])

    def connective_backward(self, grid: Grid, connective: Connective, operands: Operands) -> None:
        job, laid_out = _connective_job(connective, operands[0]), _operands(grid, operands)
        _map(job, maths.connective_gradients, grid, laid_out[:3], laid_out[3:])

    def connective_backward_sum(
        self, grid: Grid, connective: Connective, operands: Operands
    ) -> None:
        job, laid_out = _connective_job(connective, operands[0]), _operands(grid, operands)
        _sum(job, maths.connective_gradients, grid, laid_out[:3], laid_out[3:])

    def formula_forward(self, grid: Grid, mean: PMean, body: Body, operands: Operands) -> None:
        job = _pmean_job(mean, operands[3], _FORMULA_AREA)
        _pmean(job, codegen.forward_body(body), grid, mean, operands)

    def formula_backward(self, grid: Grid, mean: PMean, body: Body, operands: Operands) -> None:
        """Without atomics a sum must run along rows: one launch for each set of variables."""
        area = _FORMULA_AREA // (4 if len(body.nodes) > _SMALL_FORMULA_NODES else 1)
        job = _pmean_job(mean, operands[3], area)
        gradients = range((len(operands) + 3) // 2, len(operands))
        groups: dict[tuple[bool, ...], list[int]] = {}
        for operand in gradients:
            if operands[operand] is not None:
                groups.setdefault(tuple(map(bool, grid.strides[operand])), []).append(operand)
        for group in groups.values():
            regrouped = tiling.regroup(grid, group[0])
            laid_out = _pmean_operands(regrouped, operands)
            inputs = laid_out[: -len(gradients)]
            generated = codegen.backward_body(body, tuple([i in group for i in gradients]))
            _sum(job, generated, regrouped, inputs, [laid_out[i - len(operands)] for i in group])
