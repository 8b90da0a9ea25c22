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
    has_kernel = is_eager() and is_plain(table) and table.is_cpu and not has_saved_tensor_hooks()
    if not (has_kernel and type(p) is float and programs.needs_no_scale(mean.reducer.eps, p)):
        return _in_two_stages(work, others, p, table)
    (axis,) = [axis for axis, column in program.domain.columns.items() if column == _LABEL]
    dim, backend = (
        program.inputs[0].axes.index(axis),
        selection.resolve(selection.requested(), table.device),
    )
    literals = algebra.tuples_of(program.domain.expression, operands)
    labels = table.shape[dim]
    if (
        backend.name != "cpu"
        or not (table.numel() and literals.count)
        or labels < max(2, literals.limits[_LABEL])
    ):
        return _in_two_stages(work, others, p, table)

    clauses = literals.ordered_by((_CLAUSE,))
    powers = functools.partial(backend.kernels.clause_powers, clauses=clauses)  # type: ignore[union-attr]
    call = _Call(
        work,
        p,
        powers,
        len(clauses.starts) - 1,
        lambda rows: _in_two_stages(work, others, p, rows.movedim(-1, dim).to(table.dtype)),
    )
    rows = table if dim == table.dim() - 1 else table.movedim(dim, -1)
    return _apply(call, rows.to(program.dtype).contiguous())


def _in_two_stages(
    work: ClauseMean, others: Sequence[Tensor], p: float | Tensor, table: Tensor
) -> Tensor:
    return routing.evaluate(
        work.mean.program, routing.apply(work.clauses.program, [table, *others])[:1], p
    )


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
