"""The mean of the errors of all the clauses on all the rows, with nothing of that size stored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import caches
from fastfuzzy._compile.instructions import ClauseMean
from fastfuzzy._ir.program import Program
from fastfuzzy._sparse import algebra, programs
from fastfuzzy._sparse.tuples import Ordering

_CLAUSE, _LABEL = 0, 1  # columns of the literals
# What a tile of csrc/cpu/clauses.h takes at most, for each column of the table and for each literal
# of the longest clause, however few the rows are.
_COLUMN_BYTES, _LITERAL_BYTES = 768, 256
_NEGLIGIBLE_BYTES = 2**23


class Kernel(NamedTuple):
    """It takes contiguous rows: the labels' truths, and perhaps their falsities after those."""

    work: ClauseMean
    p: float
    dim: int  # of the labels in the table
    sides: int
    terms: int  # of the mean
    clauses: Ordering
    kernels: Any  # the CPU's

    @property
    def dtype(self) -> torch.dtype:
        return self.work.mean.program.dtype

    def _launch(self, rows: Tensor, weight: float, gradient: Tensor | None) -> float:
        disjunction, reducer = self.work.disjunction, self.work.mean.program.reducer
        assert disjunction.connective.fold is not None
        (eps,) = disjunction.parameters or (0.0,)
        spec = disjunction.connective.fold.kernel, self.sides == 2, eps, reducer.eps, self.p, weight
        return self.kernels.clause_powers(rows, self.clauses, spec, gradient)

    def value(self, rows: Tensor) -> tuple[Tensor, float]:
        """With its slope by the sum of powers, times p."""
        program, mean = self.work.mean.program, self._launch(rows, 0.0, None) / self.terms
        mean = mean if mean >= 0 or self.p == 1 else torch.nan  # of unchecked values
        root, sign = mean ** (1 / self.p), -1 if program.reducer.complemented else 1
        value = rows.new_full((), 1 - root if sign < 0 else root, dtype=program.outputs[0].dtype)
        return value, sign * mean ** (1 / self.p - 1) / self.terms

    def gradient(self, rows: Tensor, weight: float) -> Tensor:
        rows = rows.contiguous()  # unless it was changed through `.data`, it is so already
        self._launch(rows, weight, gradient := torch.empty_like(rows))
        return gradient


def kernel_for(work: ClauseMean, operands: Sequence[Any], request: str) -> Kernel | None:
    """None where two stages must serve, or take less memory."""
    program, fold, table, p = (
        *(work.clauses[0].program, work.disjunction.connective.fold),
        *(operands[0], operands[-1]),
    )
    assert program.domain is not None
    backend = selection.resolve(request, table.device)
    if backend.name != "cpu" or fold is None or fold.kernel is None or not table.numel():
        return None
    if type(p) is not float or not programs.needs_no_scale(work.mean.program.reducer.eps, p):
        return None
    sides = 1 if program.inputs[0].complement is None else 2
    dim = _dim_of_the_labels(program)
    literals = algebra.relation_tuples(operands[program.domain.expression.source])
    labels = table.shape[dim]
    if not literals.count or labels < max(2, literals.limits[_LABEL]):
        return None
    clauses = literals.ordered_by((_CLAUSE,))
    terms = table.numel() // labels * (clauses.starts.shape[0] - 1)
    # Two stages store a value and a gradient for each clause on each row.
    stored = 2 * terms * program.dtype.itemsize
    if _tile_bytes(sides * labels, clauses) > max(stored, _NEGLIGIBLE_BYTES):
        return None
    return Kernel(work, p, dim, sides, terms, clauses, backend.kernels)


@caches.memo
def _dim_of_the_labels(program: Program) -> int:
    assert program.domain is not None
    (axis,) = [axis for axis, column in program.domain.columns.items() if column == _LABEL]
    return program.inputs[0].axes.index(axis)


def _tile_bytes(columns: int, clauses: Ordering) -> int:
    if "longest" not in clauses.extras:
        clauses.extras["longest"] = int(clauses.starts.diff().max())
    return columns * _COLUMN_BYTES + clauses.extras["longest"] * _LITERAL_BYTES
