"""The mean of the errors of all the clauses on all the rows, with nothing of that size stored."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import torch_internals
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, is_eager, is_plain
from fastfuzzy._formula.instructions import ClauseMean
from fastfuzzy._logic.clauses import DISJUNCTIONS
from fastfuzzy._runtime import routing
from fastfuzzy._sparse import algebra, programs
from fastfuzzy._sparse.tuples import Ordering

_CLAUSE, _LABEL = 0, 1  # columns of the literals
# What a tile of csrc/cpu/clauses.h takes at most, for each column of the table and for each literal
# of the longest clause, however few the rows are.
_COLUMN_BYTES, _LITERAL_BYTES = 768, 256
_NEGLIGIBLE_BYTES = 2**23


def run(work: ClauseMean, operands: Sequence[Tensor], p: float | Tensor) -> Tensor:
    program, mean = work.clauses[0].program, work.mean.program
    assert program.domain is not None
    sides = 1 if program.inputs[0].complement is None else 2  # truths, and perhaps falsities
    table, others = operands[0], operands[sides:]
    kernels = _kernels_for(table)
    if kernels is None or type(p) is not float or not programs.needs_no_scale(mean.reducer.eps, p):
        return _in_two_stages(work, operands, p)
    (axis,) = [axis for axis, column in program.domain.columns.items() if column == _LABEL]
    dim = program.inputs[0].axes.index(axis)
    literals, labels = algebra.tuples_of(program.domain.expression, operands), table.shape[dim]
    if not literals.count or labels < max(2, literals.limits[_LABEL]):
        return _in_two_stages(work, operands, p)
    clauses = literals.ordered_by((_CLAUSE,))
    count = table.numel() // labels * (clauses.starts.shape[0] - 1)
    # Two stages store a value and a gradient for each clause on each row.
    stored = 2 * count * program.dtype.itemsize
    if _tile_bytes(sides * labels, clauses) > max(stored, _NEGLIGIBLE_BYTES):
        return _in_two_stages(work, operands, p)

    def in_two_stages(rows: Tensor) -> Tensor:
        tables = [side.movedim(-1, dim).to(table.dtype) for side in rows.chunk(sides, -1)]
        return _in_two_stages(work, [*tables, *others], p)

    powers = functools.partial(kernels.clause_powers, clauses=clauses)
    if sides == 2:
        rows = torch.cat([side.movedim(dim, -1) for side in operands[:sides]], -1)
    else:
        rows = table if dim == table.dim() - 1 else table.movedim(dim, -1)
    call = _Call(work, p, sides == 2, powers, count, in_two_stages)
    return _apply(call, rows.to(program.dtype).contiguous())


def _tile_bytes(columns: int, clauses: Ordering) -> int:
    if "longest" not in clauses.extras:
        clauses.extras["longest"] = int(clauses.starts.diff().max())
    return columns * _COLUMN_BYTES + clauses.extras["longest"] * _LITERAL_BYTES


def _kernels_for(table: Tensor) -> Any:
    """The CPU's, or None."""
    if not (is_eager() and is_plain(table) and table.numel()) or has_saved_tensor_hooks():
        return None
    backend = selection.resolve(selection.requested(), table.device)
    return backend.kernels if backend.name == "cpu" else None


def _in_two_stages(work: ClauseMean, operands: Sequence[Tensor], p: float | Tensor) -> Tensor:
    reduced = [routing.apply(stage.program, operands)[0] for stage in work.clauses]
    return routing.evaluate(work.mean.program, reduced, p)


class _Call(NamedTuple):
    work: ClauseMean
    p: float
    has_falsities: bool
    powers: Callable[..., float]
    terms: int  # of the mean
    in_two_stages: Callable[[Tensor], Tensor]

    def launch(self, table: Tensor, weight: float = 0.0, gradient: Tensor | None = None) -> float:
        _, _, mean, disjunction, eps = self.work
        logic = DISJUNCTIONS.index(disjunction)
        spec = logic, self.has_falsities, eps, mean.program.reducer.eps, self.p, weight
        return self.powers(table, spec=spec, gradient=gradient)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, table: Tensor) -> Tensor:
        program, count = call.work.mean.program, call.terms
        mean = call.launch(table) / count
        mean = mean if mean >= 0 or call.p == 1 else torch.nan  # of unchecked values
        root, sign = mean ** (1 / call.p), -1 if program.reducer.complemented else 1
        ctx.call, ctx.layout = call, (table.shape, table.stride(), table.dtype, table.device)
        ctx.slope = sign * mean ** (1 / call.p - 1) / count
        ctx.save_for_backward(table)
        return table.new_full((), 1 - root if sign < 0 else root, dtype=program.outputs[0].dtype)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[None, Tensor]:
        (table,), is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        is_unchanged = ctx.layout == (table.shape, table.stride(), table.dtype, table.device)
        if not is_unchanged:
            raise RuntimeError("the clauses' table was changed through `.data` before backward")
        if is_recorded or not (is_eager() and is_plain(incoming)):
            with torch.enable_grad():
                value = ctx.call.in_two_stages(table)
            return None, torch.autograd.grad(value, table, incoming, create_graph=is_recorded)[0]
        gradient = torch.empty_like(table, memory_format=torch.contiguous_format)
        ctx.call.launch(table, incoming.item() * ctx.slope, gradient)
        return None, gradient


_apply = torch_internals.direct_apply(_Fused)
