"""Maps a program onto skeletons and bodies, and launches them on the tensors' device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfuzzy._backends import sparse
from fastfuzzy._backends.grid import Grid, Strides
from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.triton import codegen, kernels, maths, tiling
from fastfuzzy._backends.triton.access import BIAS, disguised
from fastfuzzy._backends.triton.sparse_launch import SweepLaunch
from fastfuzzy._backends.triton.starter import Starter, register_limit
from fastfuzzy._ir.program import EXP_OF_MEAN, MINIMUM, PLANES, POWER_MEAN, SUM, Program

# Larger bodies spill registers and take long to compile.
MAX_STEPS = 48
MAX_CRISP_STEPS = 128  # of conditions, whose truths take few registers
_LARGEST_AREA = 2048
_SHORT_BODY, _LONG_BODY = 16, 40  # in steps


def _without_trailing_zeros(strides: Strides) -> Strides:
    return strides[: max([axis + 1 for axis, stride in enumerate(strides) if stride], default=0)]


class _Access(NamedTuple):
    """An operand on a kernel's grid."""

    tensor: int  # its place in the launch's list
    first: int
    row_strides: Strides
    col_strides: Strides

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
        return self.tensor, (disguised(self.first + BIAS.value), *sides)


def _pass(
    skeleton: Any,
    grid: Grid,
    tiles: tiling.Tiles,
    inputs: Sequence[_Access | None],
    outputs: Sequence[_Access],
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
    is_wide = max(grid.rows, grid.row_length, *extents) >= 2**31 - 2 * _LARGEST_AREA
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


class _Work(NamedTuple):
    """A pass over the grid. If that splits the rows, a second one merges the partial results."""

    passes: list[Starter]
    partials: tuple[int, torch.dtype] | None = None  # their number and dtype

    def __call__(self, tensors: Sequence[Tensor], p: float | Tensor) -> None:
        if self.partials is not None:
            count, dtype = self.partials
            tensors = [*tensors, tensors[0].new_empty(count, dtype=dtype)]
        for each in self.passes:
            each(tensors, p)


_REDUCERS = {SUM: kernels.sum_kernel, POWER_MEAN: kernels.pmean_kernel}
_PARTIALS = -1  # their place among a launch's tensors


def _area(steps: int, grid: Grid, dtype: torch.dtype, sums: bool) -> int:
    """Longer bodies, wider numbers, more axes and sums all keep more registers for each element."""
    cost = 1 if steps <= _SHORT_BODY else 4 if steps <= _LONG_BODY else 16
    cost *= (4 if dtype == torch.float64 else 1) * (2 if sums or len(grid.sizes) > 2 else 1)
    return max(_LARGEST_AREA // cost, tiling.THREADS)


def _is_a_mean_of_halves(program: Program) -> bool:
    """A p-mean of one tensor of a half type, or its first gradient by that tensor."""
    origin = program if program.derivation is None else program.derivation.program
    is_usual = program.derivation is None or not program.derivation.p_wanted
    ops = [step.op for step in origin.steps if step.op != "not"]
    is_mean = origin.reducer.kind == POWER_MEAN and ops == ["load"] and not origin.conditions
    return is_usual and is_mean and origin.inputs[0].dtype in (torch.float16, torch.bfloat16)


def _access(operand: Operand, strides: Strides, kept: int) -> _Access:
    return _Access(operand.tensor, operand.first, strides[:kept], strides[kept:])


def _work(
    job: Job, numbers: tuple[int, ...], along_rows: tuple[int, ...] | None, **arguments: Any
) -> _Work:
    """For these of the job's outputs, which all lack the same axes."""
    body, state = codegen.body_for(job.program, numbers), job.state
    planes = [] if state is None else [state._replace(plane=plane) for plane in PLANES]
    targets = [*planes, *[job.outputs[number] for number in numbers]]
    operands = [job.mask, *job.loads(body.steps), *targets]
    grid = job.grid(operands, along_rows)
    accesses = [
        operand and _access(operand, strides, grid.kept)
        for operand, strides in zip(operands, grid.strides, strict=True)
    ]
    inputs, outputs = accesses[: -len(targets)], [a for a in accesses[-len(targets) :] if a]

    in_double = job.program.dtype == torch.float64
    arguments.update(eps=body.eps, DTYPE=tl.float64 if in_double else tl.float32)
    # Each step must round alike in every kernel, or backward could miss forward's ties.
    arguments["enable_fp_fusion"] = not job.program.compares
    dtype = torch.float64 if arguments.get("GENTLE") else job.program.dtype
    if dtype == torch.float64 or job.program.compares:
        arguments.update(register_limit(tiling.MOST_REGISTERS))
    reduces = bool(planes or job.summed_over(targets[0]))
    of_halves = _is_a_mean_of_halves(job.program) and dtype == torch.float32
    tiles = tiling.choose(grid, _area(len(body.steps), grid, dtype, reduces), reduces, of_halves)
    over_the_grid = dict(arguments, BODY=body.function)
    if tiles.is_lean:
        over_the_grid.update(register_limit(tiling.LEAN_REGISTERS))
    if not reduces:
        return _Work([_pass(kernels.map_kernel, grid, tiles, inputs, outputs, **over_the_grid)])

    # A reduction's columns are its splits, each laid out as the output is.
    rows, splits = grid.rows, tiles.splits
    skeleton = _REDUCERS.get(job.program.reducer.kind, kernels.fold_kernel)
    outputs = [output._replace(col_strides=(rows,)) for output in outputs]
    if splits == 1:
        return _Work([_pass(skeleton, grid, tiles, inputs, outputs, **over_the_grid)])
    partials = [
        output._replace(tensor=_PARTIALS, first=number * splits * rows)
        for number, output in enumerate(outputs[: len(planes)] if planes else outputs)
    ]
    unwritten = outputs[len(partials) :]
    first = _pass(skeleton, grid, tiles, inputs, partials + unwritten, **over_the_grid)
    flat = Grid((rows, splits), 1, ((1, rows),), (0, 1) if rows > 1 else (1, 0))
    second = _pass(
        skeleton,
        flat,
        tiling.choose(flat, _area(len(body.steps), flat, dtype, True), True, may_split=False),
        [partial._replace(row_strides=(1,)) for partial in partials],
        [output._replace(row_strides=(1,)) for output in outputs],
        BODY=None if planes else maths.unchanged,
        **arguments,
    )
    return _Work([first, second], (len(partials) * splits * rows, dtype))


class TritonKernels:
    def __init__(self) -> None:
        mode = ", interpreter" if triton.knobs.runtime.interpret else ""
        self.description = f"Triton {triton.__version__}{mode}"

    def accepts(self, program: Program, p_on_device: bool) -> bool:
        if program.derivation is not None:
            return self.accepts(program.derivation.program, p_on_device)
        crisp_work = program.crisp_work
        return program.work - crisp_work <= MAX_STEPS and crisp_work <= MAX_CRISP_STEPS

    def prepare(self, job: Job) -> Launch:
        start = _dense(job) if job.program.domain is None else sparse.prepare(job, SweepLaunch)
        index = job.device.index

        def launch(tensors: list[Tensor], p: float | Tensor) -> None:
            if index == torch.cuda.current_device():
                return start(tensors, p)
            with torch.cuda.device(index):
                return start(tensors, p)

        return launch if job.device.type == "cuda" else start


def _dense(job: Job) -> Launch:
    works_for = _sums(job) if job.state is None else _reduction(job)

    def launch(tensors: Sequence[Tensor], p: float | Tensor) -> None:
        for work in works_for(p):
            work(tensors, p)

    return launch


def _sums(job: Job) -> Callable[[float | Tensor], list[_Work]]:
    """Without atomics a sum must run along rows: one pass for each set of axes summed over."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, output in enumerate(job.outputs):
        groups.setdefault(job.summed_over(output), []).append(number)
    works = [
        _work(job, tuple(numbers), summed or job.along_rows) for summed, numbers in groups.items()
    ]
    return lambda p: works


def _reduction(job: Job) -> Callable[[float | Tensor], list[_Work]]:
    reducer = job.program.reducer

    @functools.cache
    def work(**particulars: Any) -> _Work:
        return _work(
            job,
            (0,),
            job.along_rows,
            term_eps=reducer.eps,
            complemented=int(reducer.complemented),
            empty=reducer.empty_result,
            **particulars,
        )

    if reducer.kind != POWER_MEAN:
        sign = -1.0 if reducer.kind == MINIMUM else 1.0
        works = [work(sign=sign, offset=reducer.offset, EXTREME=reducer.kind != EXP_OF_MEAN)]
        return lambda p: works
    guarded = job.program.guard is not None
    return lambda p: [
        work(GENTLE=gentle, GUARDED=guarded)
        for gentle in ((False, True) if isinstance(p, Tensor) else (p < 1,))
    ]
