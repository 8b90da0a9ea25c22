"""The CPU back end: csrc/cpu interprets any program a run at a time, and needs no compiler."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.native import DTYPE_CODES
from fastfuzzy._ir.program import POWER_MEAN, SUM, Program


def _binding(operand: Operand | None) -> tuple[int, int, int] | None:
    if operand is None:
        return None
    return operand.tensor, (operand.plane or 0) * operand.plane_stride, DTYPE_CODES[operand.dtype]


class CpuKernels:
    def __init__(self, module: ModuleType, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or ("avx2" if hasattr(module, "avx2") else "portable")
        self.description = f"{instruction_set}, {'OpenMP' if module.threaded else 'one thread'}"
        self._module, self._instruction_set = module, getattr(module, instruction_set)
        self._native = functools.lru_cache(maxsize=1024)(self._translate)

    def accepts(self, program: Program, p_on_device: bool) -> bool:
        return program.reducer.kind in (SUM, POWER_MEAN) and not p_on_device

    def _translate(self, program: Program) -> Any:
        reducer = program.reducer
        mean = (reducer.eps, reducer.complemented, reducer.empty_result)
        results = [output.value for output in program.outputs]
        in_double = program.dtype == torch.float64
        return self._module.Program(
            program.steps, results, mean if reducer.has_state else None, in_double
        )

    def prepare(self, job: Job) -> Launch:
        state = [] if job.state is None else [job.state]
        operands = [job.mask, *state, *job.outputs, *job.loads(job.program.steps)]
        grid = self._module.Grid(*job.grid(operands, job.along_rows))
        bindings = [_binding(operand) for operand in operands]
        program = self._native(job.program)
        return self._instruction_set.prepare(program, grid, bindings, torch.get_num_threads).launch

    def in_unit_range(self, values: Tensor) -> bool:
        """For a contiguous tensor of floats."""
        return self._instruction_set.in_unit_range(
            values.data_ptr(), DTYPE_CODES[values.dtype], values.numel(), torch.get_num_threads()
        )
