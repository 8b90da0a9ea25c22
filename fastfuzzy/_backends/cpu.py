"""The CPU back end: csrc/cpu interprets any program a run at a time, and needs no compiler."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import native, panels, sparse
from fastfuzzy._backends.clauses import CLAUSE, ClauseJob
from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.native import DTYPE_CODES
from fastfuzzy._base import caches
from fastfuzzy._base.modes import Signature
from fastfuzzy._ir.conditions import inlined
from fastfuzzy._ir.program import PEAK, PLANES, SUM, TALLY, Axes, Program, Reducer
from fastfuzzy._sparse.tuples import Ordering

MODULES = {"portable": "_cpu", "avx2": "_cpu_avx2", "avx512": "_cpu_avx512"}
# By torch's name for the processor's widest set. CMakeLists.txt gives each one's flags.
_RUNS = {"AVX512": ["avx512", "avx2", "portable"], "AVX2": ["avx2", "portable"]}
_REMEDY = "GCC or Clang"
_DTYPES = (*DTYPE_CODES, torch.uint8)
# What a tile of csrc/cpu/clause_tile.h takes at most, for each column of the table and for each
# literal of the longest clause, however few the rows are.
_COLUMN_BYTES, _LITERAL_BYTES = 768, 256
_NEGLIGIBLE_BYTES = 2**23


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


def _reducer(reducer: Reducer) -> tuple[Any, ...]:
    kind = SUM if reducer.kind in (PEAK, TALLY) else reducer.kind
    return kind, reducer.eps, reducer.offset, reducer.complemented, reducer.empty_result


def _keeps_ties(program: Program) -> bool:
    """It costs time, and only a dense mean that compares nothing is sure not to need it."""
    if program.derivation is not None:
        return _keeps_ties(program.derivation.program)
    return program.compares or not program.reducer.has_state or program.domain is not None


@caches.memo
def _translated(module: Any, program: Program) -> Any:
    steps, results = inlined(program)
    # Parameters travel as doubles, which hold half of an integer.
    halved = [
        step._replace(parameters=divmod(step.parameters[0], 2**32))
        if step.op == "integer"
        else step
        for step in steps
    ]
    in_double = program.dtype == torch.float64
    return module.Program(
        halved,
        results,
        _reducer(program.reducer),
        in_double,
        _keeps_ties(program),
        _counts(program),
    )


def _counts(program: Program) -> tuple[Any, ...] | None:
    """The fields of Counts in csrc/cpu/kernels.h."""
    if program.reducer.kind != TALLY:
        return None
    given = (False, False) if program.derivation is None else program.derivation.given
    return *program.reducer.tally, len(program.origin.steps) > 1, *given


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

    def prepare_panels(self, work: panels.Panels) -> panels.Start:
        launcher = self._module.PanelLauncher(
            *(self._native(work.program), self._module.Grid(*work.dense)),
            *([panels.Table(-1, 0, 1), *work.tables], work.width),
            *(panels.FOLDS[work.reducer.kind], _reducer(work.reducer)),
            [_binding(operand) for operand in (None, *work.operands)],
            *(_binding(work.state), work.state.plane_stride if work.state else 0),
            torch.get_num_threads,
        )
        return lambda tensors, tuples, *rest: launcher.launch(tensors, _segments(tuples), *rest)

    def takes_clauses(self, job: ClauseJob, rows: int, columns: int, itemsize: int) -> bool:
        clauses = job.literals.ordered_by((CLAUSE,))
        if "longest" not in clauses.extras:
            clauses.extras["longest"] = int(clauses.starts.diff().max())
        tile = columns * _COLUMN_BYTES + clauses.extras["longest"] * _LITERAL_BYTES
        # Two stages store a value and a gradient for each clause on each row.
        return tile <= max(2 * rows * job.clauses * itemsize, _NEGLIGIBLE_BYTES)

    def reduce_clauses(
        self, job: ClauseJob, table: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        result, state = table.new_empty(job.results), table.new_empty(len(PLANES), job.results)
        self._run_clauses(job, mask, table, state, result, None)
        return result, state

    def clause_gradient(
        self, job: ClauseJob, table: Tensor, mask: Tensor | None, state: Tensor, incoming: Tensor
    ) -> Tensor:
        self._run_clauses(job, mask, table, state, incoming, gradient := torch.empty_like(table))
        return gradient

    def _run_clauses(
        self, job: ClauseJob, mask: Tensor | None, table: Tensor, *others: Tensor | None
    ) -> None:
        self._module.run_clauses(
            _segments(job.literals.ordered_by((CLAUSE,))),
            *(job.logic, job.literal_eps, job.has_falsities, job.of_truths),
            _reducer(job.reducer),
            *(job.p, job.groups, job.keeps_clauses),
            *(*table.shape, DTYPE_CODES[table.dtype], (1, 1) if mask is None else mask.shape),
            *(mask, table, *others, torch.get_num_threads()),
        )

    def in_unit_range(self, values: Tensor) -> bool:
        """For a contiguous tensor of floats."""
        return self._module.in_unit_range(
            values.data_ptr(), DTYPE_CODES[values.dtype], values.numel(), torch.get_num_threads()
        )
