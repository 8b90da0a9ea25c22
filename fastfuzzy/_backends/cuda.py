"""The CUDA C++ back end. Its kernels are compiled ahead of time, so it takes only the programs of
the single operators and of their first gradients."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.native import DTYPE_CODES
from fastfuzzy._base import caches, torch_internals
from fastfuzzy._ir.gradient import usually_given
from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.program import POWER_MEAN, Program
from fastfuzzy._logic import connectives

# In the order of ConnectiveKind in csrc/launch.h.
_CONNECTIVES = (
    connectives.AND,
    connectives.OR,
    connectives.REICHENBACH,
    connectives.GOGUEN,
    connectives.EQUIV,
)


class _Mean(NamedTuple):
    eps: float
    flip_input: bool
    flip_output: bool
    empty: float


class _Connective(NamedTuple):
    kind: int
    eps: float


class _Call(NamedTuple):
    """One of the module's functions. csrc/launch.h gives the order of its operands."""

    function: str
    operands: list[Operand | None]
    along_rows: tuple[int, ...] | None


@caches.memo
def _operator(program: Program) -> _Mean | _Connective | None:
    """The single operator that a program computes, or whose first gradient it does."""
    if program.domain is not None or program.conditions:
        return None
    if program.derivation is not None:
        origin, _, p_wanted, given = program.derivation
        is_usual = origin.derivation is None and not p_wanted and given == usually_given(origin)
        return _operator(origin) if is_usual else None
    (output, *others), reducer = program.outputs, program.reducer
    ops, dtype = [step.op for step in program.steps], program.inputs[0].dtype
    if reducer.kind == POWER_MEAN and ops in (["load"], ["load", "not"]):
        is_alone = len(program.inputs) == (1 if program.mask is None else 2)
        fills_the_grid = not program.lacking(program.inputs[0].axes)
        if is_alone and fills_the_grid and output.dtype in (dtype, program.dtype):
            return _Mean(reducer.eps, "not" in ops, reducer.complemented, reducer.empty_result)
    dtypes = [*[spec.dtype for spec in program.inputs], output.dtype]
    if reducer.has_state or others or program.lacking(output.axes) or dtypes != [dtype] * 3:
        return None
    shifts = [
        step.parameters[0] for step in program.steps if OPS[step.op].parameters[:1] == ("eps",)
    ]
    for eps in shifts[:1]:
        for number, kind in enumerate(_CONNECTIVES):
            if connectives.connective_program(kind, (eps,), dtype, (0, 0)).steps == program.steps:
                return _Connective(number, eps)
    return None


def _mean_calls(job: Job) -> list[_Call]:
    x, (output,) = job.inputs[0], job.outputs
    if job.program.derivation is None:
        return [_Call("pmean_forward", [job.mask, job.state, output, x], job.along_rows)]
    *_, state, incoming = job.inputs
    return [_Call("pmean_backward", [job.mask, state, incoming, x, output], job.along_rows)]


def _connective_calls(job: Job) -> list[_Call]:
    if job.program.derivation is None:
        return [_Call("connective_forward", [*job.inputs, *job.outputs], None)]
    # Without atomics a sum must run along rows: one launch for each operand that was broadcast.
    groups: dict[tuple[int, ...], dict[int | None, Operand]] = {}
    for spec, output in zip(job.program.outputs, job.outputs, strict=True):
        groups.setdefault(job.summed_over(output), {})[spec.gradient_of] = output
    calls = []
    for summed, outputs in groups.items():
        for wanted in [{side: outputs[side]} for side in outputs] if summed else [outputs]:
            function = "connective_backward_sum" if summed else "connective_backward"
            calls.append(
                _Call(function, [*job.inputs, wanted.get(0), wanted.get(1)], summed or None)
            )
    return calls


class CudaKernels:
    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self.description = f"CUDA runtime {module.runtime_version}"

    def accepts(self, program: Program, p_on_device: bool) -> bool:
        return not p_on_device and _operator(program) is not None

    def prepare(self, job: Job) -> Launch:
        operator = _operator(job.program)
        is_mean = isinstance(operator, _Mean)
        calls = _mean_calls(job) if is_mean else _connective_calls(job)
        grids = [self._module.Grid(*job.grid(call.operands, call.along_rows)) for call in calls]

        def launch(tensors: Sequence[Tensor], p: float | Tensor) -> None:
            # Torch's allocator reuses the scratch in stream order, so it may go after the launch.
            scratch = []

            def allocate(size: int) -> int:
                scratch.append(torch.empty(size, dtype=torch.uint8, device=job.device))
                return scratch[-1].data_ptr()

            spec: Any = (p, *operator) if isinstance(operator, _Mean) else operator
            for (function, operands, _), grid in zip(calls, grids, strict=True):
                addresses = [
                    (0, 0) if o is None else (tensors[o.tensor].data_ptr(), DTYPE_CODES[o.dtype])
                    for o in operands
                ]
                queue = self._queue(job.device)
                getattr(self._module, function)(grid, spec, addresses, *queue, allocate)

        return launch

    def _queue(self, device: torch.device) -> tuple[int, int]:
        return device.index, torch_internals.current_stream(device.index)
