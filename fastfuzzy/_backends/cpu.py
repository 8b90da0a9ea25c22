"""The CPU back end: csrc/cpu interprets any program a run at a time, and needs no compiler."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import native, sparse
from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.native import DTYPE_CODES
from fastfuzzy._base import caches
from fastfuzzy._base.modes import Signature
from fastfuzzy._ir.conditions import inlined
from fastfuzzy._ir.program import PEAK, SUM, Axes, Program
from fastfuzzy._sparse.tuples import Ordering

MODULES = {"portable": "_cpu", "avx2": "_cpu_avx2", "avx512": "_cpu_avx512"}
# By torch's name for the processor's widest set. CMakeLists.txt gives each one's flags.
_RUNS = {"AVX512": ["avx512", "avx2", "portable"], "AVX2": ["avx2", "portable"]}
_REMEDY = "GCC or Clang"
_DTYPES = (*DTYPE_CODES, torch.uint8)


def instruction_sets() -> list[str]:
    """Those that the processor has and that were built, widest first."""
    supported = _RUNS.get(torch.backends.cpu.get_cpu_capability(), ["portable"])
    return [name for name in supported if importlib.util.find_spec(f"fastfuzzy.{MODULES[name]}")]


def _binding(operand: Operand | None) -> tuple[int, int, int] | None:
    if operand is None:
        return None
    return operand.tensor, operand.first, DTYPE_CODES[operand.dtype]


def _segments(ordering: Ordering) -> tuple[int, int, int, int]:
    columns, starts, _ = ordering
    return columns.data_ptr(), columns.shape[1], starts.data_ptr(), len(starts) - 1


def _keeps_ties(program: Program) -> bool:
    """It costs time, and only a dense mean that compares nothing is sure not to need it."""
    if program.derivation is not None:
        return _keeps_ties(program.derivation.program)
    return program.compares or not program.reducer.has_state or program.domain is not None


@caches.memo
def _translated(module: Any, program: Program) -> Any:
    reducer = program.reducer
    result = (reducer.eps, reducer.offset, reducer.complemented, reducer.empty_result)
    steps, results = inlined(program)
    # Parameters travel as doubles, which hold half of an integer.
    halved = [
        step._replace(parameters=divmod(step.parameters[0], 2**32))
        if step.op == "integer"
        else step
        for step in steps
    ]
    in_double = program.dtype == torch.float64
    kind = SUM if reducer.kind == PEAK else reducer.kind
    return module.Program(halved, results, kind, *result, in_double, _keeps_ties(program))


def _operands(job: Job) -> list[Operand | None]:
    """In the order of a dense kernel's."""
    state = [] if job.state is None else [job.state]
    return [job.mask, *state, *job.outputs, *job.loads(inlined(job.program).steps)]


class Tape:
    """One of csrc/cpu/tape.h, with what it must keep alive."""

    def __init__(
        self, native: Any, translate: Callable[[Program], Any], constants: Sequence[Tensor] = ()
    ) -> None:
        self.native, self._translate, self._constants = native, translate, [*constants]

    def constant(self, tensor: Tensor) -> int:
        self._constants.append(tensor)
        return self.native.constant(tensor.data_ptr(), DTYPE_CODES[tensor.dtype], tensor.shape)

    def launch(
        self,
        job: Job,
        sizes: Sequence[Any],
        values: Sequence[tuple[int, Axes, bool]],
        p: int | None,
    ) -> None:
        """For each of the job's tensors there is a value, its axes, and whether it is a state."""

        def access(operand: Operand) -> tuple[int, Axes, int | None]:
            slot, axes, is_state = values[operand.tensor]
            return slot, axes, operand.plane or 0 if is_state else None

        accesses = [operand and access(operand) for operand in _operands(job)]
        program = self._translate(job.program)
        self.native.launch(program, sizes, job.order, job.along_rows, accesses, p)

    def sequel(self) -> "Tape":
        return Tape(self.native.sequel(), self._translate, self._constants)

    def bind(self, signature: Signature, p: Sequence[float], keeps_arena: bool) -> Any:
        """The function that replays it, for as long as this lives. None if the sizes do not fit."""
        replay = self.native.bind(signature, p, keeps_arena, _DTYPES, torch.get_num_threads)
        return replay and replay.run


class CpuKernels:
    def __init__(self, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or next(iter(instruction_sets()), "portable")
        self._module = native.import_module(MODULES[instruction_set], _REMEDY)
        threads = "OpenMP" if self._module.threaded else "one thread"
        self.description = f"{instruction_set}, {threads}"
        self._native = functools.partial(_translated, self._module)

    def accepts(self, program: Program, p_on_device: bool) -> bool:
        return not p_on_device

    def prepare(self, job: Job) -> Launch:
        if job.program.domain is not None:
            return sparse.prepare(job, self._prepare_sweep)
        operands = _operands(job)
        grid = self._module.Grid(*job.grid(operands, job.along_rows))
        bindings = [_binding(operand) for operand in operands]
        program = self._native(job.program)
        return self._module.Launcher(program, grid, bindings, torch.get_num_threads).launch

    def new_tape(self) -> Tape:
        return Tape(self._module.Tape(), self._native)

    def _prepare_sweep(self, sweep: sparse.Sweep) -> sparse.Start:
        launcher = self._module.SparseLauncher(
            self._native(sweep.program),
            self._module.Grid(*sweep.dense),
            [[], *sweep.gathers],
            [0, *sweep.extents],
            sweep.program.reducer.kind == PEAK,
            [_binding(operand) for operand in (None, *sweep.operands)],
            torch.get_num_threads,
        )

        def start(tensors: Sequence[Tensor], ordering: Ordering, p: float | Tensor) -> None:
            launcher.launch(tensors, _segments(ordering), p)

        return start

    def clause_powers(
        self, table: Tensor, clauses: Ordering, spec: tuple[Any, ...], gradient: Tensor | None
    ) -> float:
        """csrc/cpu/clauses.h says what this sums. The table is contiguous, labels last."""
        addresses = table.data_ptr(), 0 if gradient is None else gradient.data_ptr()
        layout = DTYPE_CODES[table.dtype], table.numel() // table.shape[-1], table.shape[-1]
        threads = torch.get_num_threads()
        return self._module.clause_powers(*addresses, *layout, _segments(clauses), *spec, threads)

    def in_unit_range(self, values: Tensor) -> bool:
        """For a contiguous tensor of floats."""
        return self._module.in_unit_range(
            values.data_ptr(), DTYPE_CODES[values.dtype], values.numel(), torch.get_num_threads()
        )
