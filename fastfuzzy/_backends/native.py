"""Calls into the compiled modules, which take raw addresses and know nothing of torch."""

import functools
import importlib
import math
from types import ModuleType
from typing import Any

import torch

from fastfuzzy._backends.interface import Connective, Grid, Operands, PMean
from fastfuzzy._backends.program import Body, backward_steps, forward_steps

_DTYPE_CODES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.bool: 4,
}


def _addresses(operands: Operands) -> list[tuple[int, int]]:
    return [(0, 0) if t is None else (t.data_ptr(), _DTYPE_CODES[t.dtype]) for t in operands]


class _NativeKernels:
    def __init__(self, module: ModuleType, functions: ModuleType) -> None:
        self._functions = functions
        self._native_grid = functools.lru_cache(maxsize=4096)(lambda grid: module.Grid(*grid))

    def _launch(self, function: Any, grid: Grid, spec: tuple[Any, ...], operands: Operands) -> None:
        raise NotImplementedError

    def pmean_forward(self, grid: Grid, mean: PMean, operands: Operands) -> None:
        self._launch(self._functions.pmean_forward, grid, mean, operands)

    def pmean_backward(self, grid: Grid, mean: PMean, operands: Operands) -> None:
        self._launch(self._functions.pmean_backward, grid, mean, operands)

    def connective_forward(self, grid: Grid, connective: Connective, operands: Operands) -> None:
        self._launch(self._functions.connective_forward, grid, connective, operands)

    def connective_backward(self, grid: Grid, connective: Connective, operands: Operands) -> None:
        self._launch(self._functions.connective_backward, grid, connective, operands)

    def connective_backward_sum(
        self, grid: Grid, connective: Connective, operands: Operands
    ) -> None:
        self._launch(self._functions.connective_backward_sum, grid, connective, operands)


class CpuKernels(_NativeKernels):
    max_formula_nodes = math.inf

    def __init__(self, module: ModuleType, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or ("avx2" if hasattr(module, "avx2") else "portable")
        super().__init__(module, getattr(module, instruction_set))
        self.description = f"{instruction_set}, {'OpenMP' if module.threaded else 'one thread'}"

    def _launch(self, function: Any, grid: Grid, spec: tuple[Any, ...], operands: Operands) -> None:
        function(self._native_grid(grid), spec, _addresses(operands), torch.get_num_threads())

    def formula_forward(self, grid: Grid, mean: PMean, body: Body, operands: Operands) -> None:
        self._launch(self._functions.formula_forward, grid, (mean, forward_steps(body)), operands)

    def formula_backward(self, grid: Grid, mean: PMean, body: Body, operands: Operands) -> None:
        gradients = operands[(len(operands) + 3) // 2 :]
        steps = backward_steps(body, tuple([gradient is not None for gradient in gradients]))
        self._launch(self._functions.formula_backward, grid, (mean, steps), operands)


class CudaKernels(_NativeKernels):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(module, module)
        self.description = f"CUDA runtime {module.runtime_version}"

    def _launch(self, function: Any, grid: Grid, spec: tuple[Any, ...], operands: Operands) -> None:
        assert operands[1] is not None
        device = operands[1].device
        # Torch's allocator reuses the scratch in stream order, so it may go after the launch.
        scratch = []

        def allocate(size: int) -> int:
            scratch.append(torch.empty(size, dtype=torch.uint8, device=device))
            return scratch[-1].data_ptr()

        function(
            self._native_grid(grid), spec, _addresses(operands), *self._queue(device), allocate
        )

    def _queue(self, device: torch.device) -> tuple[int, int]:
        return device.index, torch._C._cuda_getCurrentRawStream(device.index)


def import_module(name: str, remedy: str) -> ModuleType:
    """Raises a RuntimeError that says why the module is missing and what to do."""
    try:
        return importlib.import_module(f"fastfuzzy.{name}")
    except ModuleNotFoundError:
        problem = "was not built"
    except ImportError as error:
        problem = f"does not load ({error})"
    raise RuntimeError(
        f"its compiled module {problem}. Install {remedy}, then reinstall fastfuzzy; "
        "`pip install -v` shows the build's output"
    )
