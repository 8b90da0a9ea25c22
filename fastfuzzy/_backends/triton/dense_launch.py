"""Maps a program on a dense grid onto skeletons and bodies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastfuzzy._backends.grid import Strides
from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.triton import codegen, passes, tiling
from fastfuzzy._backends.triton.passes import Access, Work
from fastfuzzy._backends.triton.starter import register_limit
from fastfuzzy._ir.program import PLANES, POWER_MEAN, Program


def _is_a_mean_of_halves(program: Program) -> bool:
    """A p-mean of one tensor of a half type, or its first gradient by that tensor."""
    origin = program if program.derivation is None else program.derivation.program
    is_usual = program.derivation is None or not program.derivation.p_wanted
    ops = [step.op for step in origin.steps if step.op != "not"]
    is_mean = origin.reducer.kind == POWER_MEAN and ops == ["load"] and not origin.conditions
    return is_usual and is_mean and origin.inputs[0].dtype in (torch.float16, torch.bfloat16)


def _access(operand: Operand, strides: Strides, kept: int) -> Access:
    return Access(operand.tensor, operand.first, strides[:kept], strides[kept:])


def _work(
    job: Job, numbers: tuple[int, ...], along_rows: tuple[int, ...] | None, **arguments: Any
) -> Work:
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
    fuses = arguments.setdefault("enable_fp_fusion", not job.program.compares)
    dtype = torch.float64 if arguments.get("GENTLE") else job.program.dtype
    if dtype == torch.float64 or not fuses:
        arguments.update(register_limit(tiling.MOST_REGISTERS))
    reduces = bool(planes or job.summed_over(targets[0]))
    of_halves = _is_a_mean_of_halves(job.program) and dtype == torch.float32
    tiles = tiling.choose(
        grid, passes.area(len(body.steps), grid, dtype, reduces), reduces, of_halves
    )
    if not reduces:
        return passes.mapping(body.function, grid, tiles, inputs, outputs, **arguments)
    arguments.update(kind=job.program.reducer.kind, steps=len(body.steps), dtype=dtype)
    return passes.reduction(body.function, grid, tiles, inputs, outputs, **arguments)


def prepare(job: Job, **options: Any) -> Launch:
    works_for = _sums(job, **options) if job.state is None else _reduction(job, **options)

    def launch(tensors: Sequence[Tensor], p: float | Tensor) -> None:
        for work in works_for(p):
            work(tensors, p)

    return launch


def _sums(job: Job, **options: Any) -> Callable[[float | Tensor], list[Work]]:
    """Without atomics a sum must run along rows: one pass for each set of axes summed over."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, output in enumerate(job.outputs):
        groups.setdefault(job.summed_over(output), []).append(number)
    works = [
        _work(job, tuple(numbers), summed or job.along_rows, **options)
        for summed, numbers in groups.items()
    ]
    return lambda p: works


def _reduction(job: Job, **options: Any) -> Callable[[float | Tensor], list[Work]]:
    arguments = dict(passes.arguments_of(job.program.reducer), **options)

    @functools.cache
    def work(**particulars: Any) -> Work:
        return _work(job, (0,), job.along_rows, **arguments, **particulars)

    if job.program.reducer.kind != POWER_MEAN:
        works = [work()]
        return lambda p: works
    guarded = job.program.guard is not None
    return lambda p: [
        work(GENTLE=gentle, GUARDED=guarded)
        for gentle in ((False, True) if isinstance(p, Tensor) else (p < 1,))
    ]
