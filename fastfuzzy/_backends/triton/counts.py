"""Launches a tally, or its gradient. A block holds the tallies of a tile of rows."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.triton import count_kernel
from fastfuzzy._backends.triton.access import disguised
from fastfuzzy._backends.triton.starter import Argument, Starter
from fastfuzzy._ir.program import Tally
from fastfuzzy._ir.tallies import MOST_IN_FLOAT32

_AREA = 512  # of a block's tallies
_MOST_HISTORY = 2**26  # values that backward holds at once, unless one block needs more
_HISTORY = -1  # its place among a launch's tensors


def prepare(job: Job) -> Launch:
    program, tally = job.program, Tally(*job.program.reducer.tally)
    loads = iter(job.loads(program.steps))
    given = (False, False) if program.derivation is None else program.derivation.given
    present = True, len(program.origin.steps) > 1, *given
    inputs: list[Operand | None] = [job.mask, *[next(loads) if each else None for each in present]]
    operands = [*inputs, *job.outputs, None][: len(inputs) + 2]
    grid = job.grid(operands, job.along_rows)
    arguments: list[Argument] = [
        operand and (operand.tensor, (tuple(map(disguised, strides)),))
        for operand, strides in zip(operands, grid.strides, strict=True)
    ]
    is_wide = program.dtype == torch.float64 or grid.row_length > MOST_IN_FLOAT32
    places = triton.next_power_of_2(tally.number + 2)
    rows = max(1, _AREA // places)
    blocks, per_block = triton.cdiv(grid.rows, rows), grid.row_length * rows * places
    if program.derivation is not None:
        blocks = max(1, min(blocks, _MOST_HISTORY // per_block))
        arguments.append((_HISTORY, ()))
    holds = tally.holds_below + 2 * tally.holds_at + 4 * tally.holds_above
    start = Starter(
        count_kernel.forward if program.derivation is None else count_kernel.backward,
        blocks,
        arguments[: len(inputs)],
        arguments[len(inputs) :],
        (tuple(map(disguised, grid.sizes)), grid.rows, grid.row_length, tally.number, holds),
        KEPT=grid.kept,
        LOGS=tally.in_logs,
        DTYPE=tl.float64 if is_wide else tl.float32,
        ROWS=rows,
        PLACES=places,
        enable_fp_fusion=True,
    )

    def with_a_history(tensors: Sequence[Tensor], p: float | Tensor) -> None:
        dtype = torch.float64 if is_wide else torch.float32
        start([*tensors, tensors[0].new_empty(blocks * per_block, dtype=dtype)], p)

    return start if program.derivation is None else with_a_history
