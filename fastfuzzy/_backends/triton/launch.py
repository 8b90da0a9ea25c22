"""The Triton back end: what it takes, and which kind of launch serves each job."""

import contextlib

import torch
import triton
from torch import Tensor

from fastfuzzy._backends import blocks, sparse
from fastfuzzy._backends.clauses import ClauseJob
from fastfuzzy._backends.interface import Job, Launch
from fastfuzzy._backends.triton import clause_launch, counts, dense_launch, sections
from fastfuzzy._backends.triton.sparse_launch import SweepLaunch
from fastfuzzy._ir.program import TALLY, Program

# In one kernel. Triton's time to compile grows faster than the square of the loads and stores,
# and backward keeps a register for each step. Longer bodies are cut into sections.
MAX_STEPS = 64
# Where sections would store too much, some spills and a slow compilation are the lesser evil.
_MAX_UNCUT_STEPS = 128
MAX_CRISP_STEPS = 128  # of conditions, whose truths take few registers


def _fuzzy_steps(program: Program) -> int:
    return program.origin.work - program.origin.crisp_work


def _dense(job: Job) -> Launch:
    if job.program.reducer.kind == TALLY:
        return counts.prepare(job)
    if (steps := _fuzzy_steps(job.program)) <= MAX_STEPS:
        return dense_launch.prepare(job)
    if sections.fit_in_memory(job):
        return sections.prepare(job)
    return dense_launch.prepare(job) if steps <= _MAX_UNCUT_STEPS else blocks.prepare(job)


def _on_the_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    is_current = not tensor.is_cuda or tensor.device.index == torch.cuda.current_device()
    return contextlib.nullcontext() if is_current else torch.cuda.device(tensor.device.index)


class TritonKernels:
    def __init__(self) -> None:
        mode = ", interpreter" if triton.knobs.runtime.interpret else ""
        self.description = f"Triton {triton.__version__}{mode}"

    def accepts(self, program: Program, p_on_device: bool) -> bool:
        can_run = program.domain is None or _fuzzy_steps(program) <= MAX_STEPS
        return can_run and program.origin.crisp_work <= MAX_CRISP_STEPS

    def prepare(self, job: Job) -> Launch:
        start = _dense(job) if job.program.domain is None else sparse.prepare(job, SweepLaunch)
        index = job.device.index

        def launch(tensors: list[Tensor], p: float | Tensor) -> None:
            if index == torch.cuda.current_device():
                return start(tensors, p)
            with torch.cuda.device(index):
                return start(tensors, p)

        return launch if job.device.type == "cuda" else start

    def takes_clauses(self, job: ClauseJob, rows: int, columns: int, itemsize: int) -> bool:
        return clause_launch.repays(job, rows, columns)

    def reduce_clauses(
        self, job: ClauseJob, table: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with _on_the_device_of(table):
            return clause_launch.reduce(job, table, mask)

    def clause_gradient(
        self, job: ClauseJob, table: Tensor, mask: Tensor | None, state: Tensor, incoming: Tensor
    ) -> Tensor:
        with _on_the_device_of(table):
            return clause_launch.gradient(job, table, mask, state, incoming)
