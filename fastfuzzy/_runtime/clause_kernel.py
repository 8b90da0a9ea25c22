"""A quantifier over clauses as one launch each way, which stores no clause's value."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import reference, selection
from fastfuzzy._backends.clauses import LABEL, ClauseJob, ClauseKernels
from fastfuzzy._base import caches
from fastfuzzy._compile.instructions import ClauseQuantifier, Stage
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.moments import LARGEST_P
from fastfuzzy._ir.program import Axes
from fastfuzzy._sparse import algebra


class NoClauseKernelError(Exception):
    """Its message is the reason, for `explain`."""


class Arrangement(NamedTuple):
    """How the table, the mask and the result are turned for the kernels."""

    table_dims: tuple[int, ...]  # those that the result keeps, then the other rows', then labels
    kept: int  # how many of those it keeps
    keeps_clauses: bool
    mask_axes: Axes | None  # on a grid of the clauses and then the rows' dimensions


class Kernel(NamedTuple):
    job: ClauseJob
    arrangement: Arrangement
    rows: tuple[int, ...]  # the sizes of their dimensions
    kernels: ClauseKernels

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.job.clauses,) if self.job.keeps_clauses else self.rows[: self.arrangement.kept]

    def table(self, dtype: torch.dtype, *sides: Tensor) -> list[Tensor]:
        turned = [side.permute(self.arrangement.table_dims) for side in sides]
        joined = torch.cat(turned, -1) if len(turned) > 1 else turned[0]
        return [joined.to(dtype, memory_format=torch.contiguous_format).contiguous()]

    def mask(self, operands: Sequence[Any]) -> Tensor | None:
        if (axes := self.arrangement.mask_axes) is None:
            return None
        *_, given, _p = operands
        mask = reference.aligned(given, axes, 1 + len(self.rows))
        if math.prod(mask.shape[1:]) > 1:
            mask = mask.expand(-1, *self.rows)
        return mask.reshape(len(mask), -1).contiguous()

    def value(self, table: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """With the state."""
        result, state = self.kernels.reduce_clauses(self.job, table.view(-1, table.shape[-1]), mask)
        return result.resize_(self.result_shape), state  # autograd would guard a view

    def gradient(
        self, incoming: Tensor, table: Tensor, state: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        # Unless they were changed through `.data`, the table and the mask are contiguous already.
        rows = table.contiguous().view(-1, table.shape[-1])
        mask = None if mask is None else mask.contiguous()
        found = self.kernels.clause_gradient(self.job, rows, mask, state, incoming.contiguous())
        return found.resize_(table.shape)


def kernel_for(
    work: ClauseQuantifier, operands: Sequence[Any], request: str, device: torch.device
) -> Kernel:
    """Raises a NoClauseKernelError where two stages must serve, or take less memory."""
    program, fold = work.clauses[0].program, work.disjunction.connective.fold
    table, *_, p = operands
    assert program.domain is not None
    kernels: Any = selection.serving(request, device, program, selection.SERVED_P).kernels
    if not hasattr(kernels, "reduce_clauses") or fold is None or fold.kernel is None:
        raise NoClauseKernelError("this back end has no kernel for them")
    if type(p) is not float or not 1 <= p <= LARGEST_P:
        if work.quantifier.program.reads_p:
            raise NoClauseKernelError("p is not a number from 1 up")
        p = 1.0
    if (arrangement := _arrangement(work)) is None:
        raise NoClauseKernelError("both the clauses and some of the rows stay free")
    *rows, labels = [table.shape[dim] for dim in arrangement.table_dims]
    literals = algebra.relation_tuples(operands[program.domain.expression.source])
    if not literals.count or not math.prod(rows) or labels < max(2, literals.limits[LABEL]):
        raise NoClauseKernelError("there are too few clauses, rows or labels")
    has_falsities = program.inputs[0].complement is not None
    (eps,) = work.disjunction.parameters or (0.0,)
    job = ClauseJob(
        *(literals, fold.kernel, eps, has_falsities, work.of_truths),
        *(work.quantifier.program.reducer, p, math.prod(rows[: arrangement.kept])),
        arrangement.keeps_clauses,
    )
    columns = labels * (1 + has_falsities)
    if not kernels.takes_clauses(job, math.prod(rows), columns, program.dtype.itemsize):
        raise NoClauseKernelError("the rows and clauses are few for the labels")
    return Kernel(job, arrangement, tuple(rows), kernels)


def _names(stage: Stage, axes: Axes) -> Names:
    return tuple([stage.variables[axis] for axis in axes if axis is not None])


@caches.memo
def _arrangement(work: ClauseQuantifier) -> Arrangement | None:
    quantifier = work.quantifier.program
    table = _names(work.clauses[0], work.clauses[0].program.inputs[0].axes)
    free = _names(work.quantifier, quantifier.outputs[0].axes)
    if work.clause in free and len(free) > 1:
        return None
    kept = [name for name in free if name != work.clause]
    rows = [*kept, *[name for name in table if name not in (*kept, work.label)]]
    mask_axes = None
    if quantifier.mask is not None:
        guarded = _names(work.quantifier, quantifier.inputs[quantifier.mask].axes)
        mask_axes = tuple([[work.clause, *rows].index(name) for name in guarded])
    dims = tuple([table.index(name) for name in (*rows, work.label)])
    return Arrangement(dims, len(kept), work.clause in free, mask_axes)
