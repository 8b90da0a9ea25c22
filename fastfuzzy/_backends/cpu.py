"""The CPU back end: csrc/cpu interprets any program a run at a time, and needs no compiler."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import native
from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.native import DTYPE_CODES
from fastfuzzy._ir.program import Program

MODULES = {"portable": "_cpu", "avx2": "_cpu_avx2", "avx512": "_cpu_avx512"}
_REMEDY = "GCC or Clang"


def instruction_sets() -> list[str]:
    """Those that the processor has and that were built, widest first."""
    supported = native.import_module(MODULES["portable"], _REMEDY).instruction_sets()
    return [name for name in supported if importlib.util.find_spec(f"fastfuzzy.{MODULES[name]}")]


def _binding(operand: Operand | None) -> tuple[int, int, int] | None:
    if operand is None:
        return None
    return operand.tensor, operand.first, DTYPE_CODES[operand.dtype]


class CpuKernels:
    def __init__(self, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or instruction_sets()[0]
        self._module = native.import_module(MODULES[instruction_set], _REMEDY)
        threads = "OpenMP" if self._module.threaded else "one thread"
        self.description = f"{instruction_set}, {threads}"
        self._native = functools.lru_cache(maxsize=1024)(self._translate)

    def accepts(self, program: Program, p_on_device: bool) -> bool:
        return not p_on_device

    def _translate(self, program: Program) -> Any:
        reducer = program.reducer
        result = (reducer.eps, reducer.offset, reducer.complemented, reducer.empty_result)
        results = [output.value for output in program.outputs]
        in_double = program.dtype == torch.float64
        return self._module.Program(program.steps, results, reducer.kind, *result, in_double)

    def prepare(self, job: Job) -> Launch:
        state = [] if job.state is None else [job.state]
        operands = [job.mask, *state, *job.outputs, *job.loads(job.program.steps)]
        grid = self._module.Grid(*job.grid(operands, job.along_rows))
        bindings = [_binding(operand) for operand in operands]
        program = self._native(job.program)
        return self._module.Launcher(program, grid, bindings, torch.get_num_threads).launch

    def in_unit_range(self, values: Tensor) -> bool:
        """For a contiguous tensor of floats."""
        return self._module.in_unit_range(
            values.data_ptr(), DTYPE_CODES[values.dtype], values.numel(), torch.get_num_threads()
        )
