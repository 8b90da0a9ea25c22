"""A quantifier over clauses, as bodies for the usual skeletons.

Forward reduces a grid of groups, their rows and the clauses. Backward sums over the slots of each
of the table's columns, and computes the clause again for each literal, so it needs no atomics.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastfuzzy._backends.clauses import ClauseJob
from fastfuzzy._backends.grid import Strides, make_grid
from fastfuzzy._backends.triton import clause_maths, clause_slots, codegen, passes, tiling
from fastfuzzy._backends.triton.starter import register_limit
from fastfuzzy._base import caches
from fastfuzzy._ir.program import EXP_OF_MEAN, MAXIMUM, MINIMUM, PLANES, POWER_MEAN, SUM, Reducer

_AREA = 512  # of a tile
# Two stages take each literal a few times, but through memory and in several launches.
_MOST_STEPS_PER_LITERAL, _NEGLIGIBLE_STEPS = 64, 2**22
_NOWHERE = (0, 0, 0)


class _Kind(NamedTuple):
    """All that a launch depends on. It holds no tensor, so a cache can keep it."""

    logic: int
    literal_eps: float
    of_truths: bool
    reducer: Reducer
    keeps_clauses: bool
    dtype: torch.dtype
    groups: int
    group_rows: int
    width: int  # of the table
    to_falsities: int
    clauses: int
    literals: int
    slots: int
    mask_shape: tuple[int, ...] | None

    def along_rows(self, stride: int) -> Strides:
        return stride * self.group_rows, stride, 0

    @property
    def mask_strides(self) -> tuple[Strides, int]:
        """Along the rows, and from clause to clause."""
        clauses, rows = self.mask_shape or (1, 1)
        return self.along_rows(int(rows > 1)), rows * (clauses > 1)

    @property
    def results(self) -> int:
        return self.clauses if self.keeps_clauses else self.groups


def repays(job: ClauseJob, rows: int, width: int) -> bool:
    """Not with very long clauses, or with one label in far more clauses than the others."""
    steps = clause_slots.slots_of(job, width).steps
    is_even = steps <= _MOST_STEPS_PER_LITERAL * job.literals.count
    return is_even or rows * steps <= _NEGLIGIBLE_STEPS


def reduce(job: ClauseJob, table: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    lists = clause_slots.lists_of(job, table.shape[1])
    result, state = table.new_empty(job.results), table.new_empty(len(PLANES), job.results)
    counts = lists.true if mask is None else mask
    tensors = [counts, table, lists.literals, lists.starts, lists.ends, state, result]
    _forward(_kind(job, table, mask, lists))(tensors, float(job.p))
    return result, state


def gradient(
    job: ClauseJob, table: Tensor, mask: Tensor | None, state: Tensor, incoming: Tensor
) -> Tensor:
    lists, found = clause_slots.lists_of(job, table.shape[1]), torch.empty_like(table)
    counts = lists.true if mask is None else mask
    tensors = [counts, table, lists.literals, lists.starts, lists.in_slots, state, incoming, found]
    _backward(_kind(job, table, mask, lists))(tensors, float(job.p))
    return found


def _kind(job: ClauseJob, table: Tensor, mask: Tensor | None, lists: clause_slots.Lists) -> _Kind:
    rows, width = table.shape
    return _Kind(
        *(job.logic, job.literal_eps, job.of_truths, job.reducer, job.keeps_clauses, table.dtype),
        *(job.groups, rows // job.groups, width, width // 2 * job.has_falsities),
        *(job.clauses, job.literals.count, len(lists.in_slots)),
        None if mask is None else tuple(mask.shape),
    )


def _term_lines(kind: _Kind) -> list[str]:
    given = f"table, literals, first, end, own, shift, {kind.logic}, {kind.of_truths}, DTYPE"
    return [
        "shift = maths.shift_of(eps, DTYPE)",
        f"term, share = clause_maths.term_and_share({given})",
    ]


def _forward_body(kind: _Kind) -> Any:
    value = "term"
    if kind.reducer.kind == EXP_OF_MEAN:
        value = f"tl.log(maths.lo(term, {codegen.written_shift(kind.reducer.eps)}))"
    return codegen.defined(
        "counts, table, literals, first, end = tiles",
        "own = first",
        *_term_lines(kind),
        f"return {value}, counts",
    )


# The gradient by a term, which is `t` once shifted, given the state and the result's gradient.
_WEIGHTS = {
    POWER_MEAN: "maths.weight(incoming, s, n, p, term_shift, 1)"
    " * maths.power(t, m, tl.cast(p - 1, DTYPE))",
    EXP_OF_MEAN: "tl.where(t == 0, 0, "
    "maths.divide(incoming * term_shift[1] * tl.exp(maths.divide(s, n)), n * t))",
    MAXIMUM: "tl.where(term < m, 0, maths.divide(incoming * term_shift[1], n))",
    MINIMUM: "tl.where(term > m, 0, maths.divide(incoming * term_shift[1], n))",
}


def _backward_body(kind: _Kind) -> Any:
    sign = 1 if kind.of_truths == kind.reducer.complemented else -1
    # A literal that has lost a comparison gets nothing, even of a NaN.
    is_product = kind.logic == clause_maths.PRODUCT.value
    shared = "weight * share" if is_product else "tl.where(share == 0, 0, weight * share)"
    by_clause = "mask", "m", "s", "n", "incoming"
    return codegen.defined(
        "mask, table, literals, starts, in_slot, m, s, n, incoming = tiles",
        "own = in_slot - 1",
        "clause, first, end = clause_maths.clause_of(literals, starts, own)",
        *_term_lines(kind),
        *[f"{name} = clause_maths.at_clause({name}, clause)" for name in by_clause],
        "p = tl.cast(p, DTYPE)",
        f"term_shift = {codegen.written_shift(kind.reducer.eps)}",
        "t = maths.lo(term, term_shift)",
        f"weight = {_WEIGHTS[kind.reducer.kind]}",
        f"found = {sign} * {shared}",
        "found = clause_maths.by_its_column(found, table, literals, own, shift)",
        "return (tl.where(mask != 0, found, 0),)",
    )


class _Placed(NamedTuple):
    """How an operand lies on the grid, before its axes are merged."""

    tensor: int
    strides: Strides
    gathered_stride: int | None = None
    first: int = 0


def _work(
    kind: _Kind,
    body: Any,
    sizes: tuple[int, ...],
    along_rows: tuple[int, ...],
    inputs: Sequence[_Placed | None],
    outputs: Sequence[_Placed],
    reducer: str,
    **arguments: Any,
) -> passes.Work:
    present = [each for each in (*inputs, *outputs) if each]
    grid = make_grid(sizes, (*range(len(sizes)),), along_rows, [each.strides for each in present])
    accesses = {
        each: passes.Access(
            each.tensor, each.first, own[: grid.kept], own[grid.kept :], each.gathered_stride
        )
        for each, own in zip(present, grid.strides, strict=True)
    }
    in_double = kind.dtype == torch.float64
    return passes.reduction(
        body,
        grid,
        tiling.choose(grid, _AREA // 2 if in_double else _AREA, reduces=True),
        [each and accesses[each] for each in inputs],
        [accesses[each] for each in outputs],
        kind=reducer,
        steps=0,
        dtype=kind.dtype,
        eps=kind.literal_eps,
        DTYPE=tl.float64 if in_double else tl.float32,
        # Backward must find forward's extreme again.
        enable_fp_fusion=kind.reducer.kind not in (MAXIMUM, MINIMUM),
        **register_limit(tiling.MOST_REGISTERS),
        **arguments,
    )


@caches.memo
def _forward(kind: _Kind) -> passes.Work:
    """The clauses are the fastest axis, so that neighbouring threads read the same row."""
    mask, table, literals, starts, ends, state, result = range(7)
    (*mask_by_rows, _), mask_by_clause = kind.mask_strides
    by_clause = (0, 0, 1)
    by_result = by_clause if kind.keeps_clauses else (1, 0, 0)
    inputs = [
        _Placed(mask, (*mask_by_rows, mask_by_clause)) if kind.mask_shape else None,
        _Placed(table, kind.along_rows(kind.width), kind.to_falsities),
        _Placed(literals, _NOWHERE, kind.literals),
        _Placed(starts, by_clause),
        _Placed(ends, by_clause),
    ]
    outputs = [_Placed(state, by_result, first=plane * kind.results) for plane in PLANES]
    arguments = passes.arguments_of(kind.reducer)
    if kind.reducer.kind == POWER_MEAN:
        arguments.update(GENTLE=False, GUARDED=False)
    return _work(
        kind,
        _forward_body(kind),
        sizes=(kind.groups, kind.group_rows, kind.clauses),
        along_rows=(0, 1) if kind.keeps_clauses else (1, 2),
        inputs=inputs,
        outputs=[*outputs, _Placed(result, by_result)],
        reducer=kind.reducer.kind,
        **arguments,
    )


@caches.memo
def _backward(kind: _Kind) -> passes.Work:
    """Its grid is of the groups, their rows, the slots and the columns."""
    mask, table, literals, starts, in_slots, state, incoming, found = range(8)
    mask_by_rows, mask_by_clause = kind.mask_strides
    nowhere, by_rows = (*_NOWHERE, 0), kind.along_rows(kind.width)
    by_result = (nowhere, 1) if kind.keeps_clauses else ((1, 0, 0, 0), 0)
    inputs = [
        _Placed(mask, (*mask_by_rows, 0), mask_by_clause),
        _Placed(table, (*by_rows, 0), kind.to_falsities),
        _Placed(literals, nowhere, kind.literals),
        _Placed(starts, nowhere, 1),
        _Placed(in_slots, (0, 0, kind.width, 1)),
        *[_Placed(state, *by_result, first=plane * kind.results) for plane in PLANES],
        _Placed(incoming, *by_result),
    ]
    return _work(
        kind,
        _backward_body(kind),
        sizes=(kind.groups, kind.group_rows, kind.slots, kind.width),
        along_rows=(2,),
        inputs=inputs,
        outputs=[_Placed(found, (*by_rows, 1))],
        reducer=SUM,
    )
