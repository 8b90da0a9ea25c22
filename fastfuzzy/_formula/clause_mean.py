"""The mean of the errors of all the clauses on all the rows, with nothing of that size stored."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._formula.instructions import ClauseMean
from fastfuzzy._logic.clauses import DISJUNCTIONS
from fastfuzzy._runtime import routing, torch_internals
from fastfuzzy._runtime.torch_internals import has_saved_tensor_hooks, is_eager, is_plain
from fastfuzzy._sparse import algebra, programs

_CLAUSE, _LABEL = 0, 1  # columns of the literals


def run(work: ClauseMean, operands: Sequence[Tensor], p: float | Tensor) -> Tensor:
    table, *others = operands
    program, mean = work.clauses.program, work.mean.program
    assert program.domain is not None
    kernels = _kernels_for(table)
    if kernels is None or type(p) is not float or not programs.needs_no_scale(mean.reducer.eps, p):
        return _in_two_stages(work, table, others, p)
    (axis,) = [axis for axis, column in program.domain.columns.items() if column == _LABEL]
    dim = program.inputs[0].axes.index(axis)
    literals = algebra.tuples_of(program.domain.expression, operands)
    if not literals.count or table.shape[dim] < max(2, literals.limits[_LABEL]):
        return _in_two_stages(work, table, others, p)

    def in_two_stages(rows: Tensor) -> Tensor:
        return _in_two_stages(work, rows.movedim(-1, dim).to(table.dtype), others, p)

    clauses = literals.ordered_by((_CLAUSE,))
    powers = functools.partial(kernels.clause_powers, clauses=clauses)
    call = _Call(work, p, powers, clauses.starts.shape[0] - 1, in_two_stages)
    rows = table if dim == table.dim() - 1 else table.movedim(dim, -1)
    return _apply(call, rows.to(program.dtype).contiguous())


def _kernels_for(table: Tensor) -> Any:
    """The CPU's, or None."""
    if not (is_eager() and is_plain(table) and table.numel()) or has_saved_tensor_hooks():
        return None
    backend = selection.resolve(selection.requested(), table.device)
    return backend.kernels if backend.name == "cpu" else None


def _in_two_stages(
    work: ClauseMean, table: Tensor, others: Sequence[Tensor], p: float | Tensor
) -> Tensor:
    values = routing.apply(work.clauses.program, [table, *others])[0]
    return routing.evaluate(work.mean.program, [values], p)


class _Call(NamedTuple):
    work: ClauseMean
    p: float
    powers: Callable[..., float]
    clauses: int
    in_two_stages: Callable[[Tensor], Tensor]

    def launch(self, table: Tensor, weight: float = 0.0, gradient: Tensor | None = None) -> float:
        _, _, mean, disjunction, eps = self.work
        spec = DISJUNCTIONS.index(disjunction), eps, mean.program.reducer.eps, self.p, weight
        return self.powers(table, spec=spec, gradient=gradient)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, table: Tensor) -> Tensor:
        program, count = call.work.mean.program, table.numel() // table.shape[-1] * call.clauses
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
