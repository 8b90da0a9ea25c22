"""Lays calls of one model out in as few batches as pays, and runs the model on each."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn import grounding
from fastfuzzy._ltn.calls.call import Call, Operand, value_of
from fastfuzzy._ltn.grounding import Form
from fastfuzzy._ltn.rows import sparing
from fastfuzzy._ltn.rows.hollow import Tiling
from fastfuzzy._runtime.machines import constant

# In values of the arguments. A larger call gains less from a shared run than its copy costs.
_LARGEST_MERGED = 2**16
_LARGEST_BATCH = 2**22
# Calls leave a merged batch only if sparing saves so many times what would make it pay.
_COST_OF_A_RUN = 2


class Batch(NamedTuple):
    calls: list[Call]  # the ground ones first
    is_spared: bool = False

    def output(self, model: Any, options: dict[str, Any], ground_rows: Sequence[Tensor]) -> Any:
        if self.is_spared:
            return sparing.call(model, _on_one_grid(self.calls), options)
        rows = _joined(self.calls, ground_rows) if len(self.calls) > 1 else all_rows(self.calls[0])
        return model(*rows, **options)


def all_rows(call: Call) -> list[Tensor]:
    return [*map(grounding.copied_rows, call.values(), call.pattern.forms)]


def batches(calls: Sequence[Call]) -> list[Batch]:
    """For calls of one moment and one manner."""
    alike: dict[Any, list[Call]] = {}
    for call in calls:
        kinds = map(_kind_of, call.arguments, call.pattern.forms)
        alike.setdefault((call.requires_grad, *kinds), []).append(call)
    found = []
    for (_, *row), members in alike.items():
        widths = [math.prod(features) for features, _ in row]
        found += _of_one_kind(members, widths, calls[0].moment.reach.weight_count)
    return found


def _kind_of(argument: Operand, form: Form) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and the dtype of one individual."""
    tensor = argument.result() if type(argument) is Call else argument
    return tensor.shape[form.variables :] if form.variables else tensor.shape, tensor.dtype


def worked_on(widths: list[int]) -> int:
    """The network is taken to work on the widest argument, as on the image in Digit(x, d)."""
    return widths.index(max(widths))


def _of_one_kind(calls: list[Call], widths: list[int], work_per_row: int) -> list[Batch]:
    widest, width = worked_on(widths), sum(widths)
    families: dict[Any, list[Call]] = {}
    for call in calls:
        families.setdefault((call.arguments[widest], call.pattern), []).append(call)
    found, small = [], []
    for (_, pattern), family in families.items():
        rows, is_large = pattern.rows, pattern.rows * width > _LARGEST_MERGED
        repeats = len(family) * rows - math.prod(pattern.forms[widest].tiling.counts)
        worth = repeats if is_large or len(families) == 1 else repeats // _COST_OF_A_RUN
        if worth > 0 and sparing.pays(worth, max(work_per_row, width)):
            found.append(Batch(family, is_spared=True))
        elif is_large or not rows:
            found += [Batch([call]) for call in family]
        else:
            small += family
    small.sort(key=_has_variables)
    start = load = 0
    for number, call in enumerate(small, 1):
        load += call.pattern.rows * width
        if load >= _LARGEST_BATCH or number == len(small):
            found.append(Batch(small[start:number]))
            start, load = number, 0
    return found


def _has_variables(call: Call) -> bool:
    return bool(call.shape)


def _on_one_grid(family: list[Call]) -> list[tuple[Tensor, Tiling]]:
    """Calls of one pattern differ along one more variable, which comes first."""
    found, columns = [], zip(*[call.values() for call in family], strict=True)
    for form, column in zip(family[0].pattern.forms, columns, strict=True):
        values = column[:1] if len({*map(id, column)}) == 1 else column
        distinct, (grid, counts) = [*map(form.distinct, values)], form.tiling
        if len(family) > 1:
            grid, counts = (len(family), *grid), (len(values), *counts)
        found.append((torch.cat(distinct) if values[1:] else distinct[0], Tiling(grid, counts)))
    return found


def _joined(calls: list[Call], ground_rows: Sequence[Tensor]) -> list[Tensor]:
    """All the rows of all the calls, as a new tensor for each argument."""
    pieces = [ground_rows] if ground_rows else []
    pieces += [[*map(Form.rows, c.pattern.forms, c.values())] for c in calls if c.shape]
    return [*map(torch.cat, zip(*pieces, strict=True))]


def ground_rows_of(batches: Sequence[Batch]) -> list[list[Tensor]]:
    """For each argument of each merged batch, the rows of its ground calls.

    Each tensor enters the graph once, so that backward adds up its gradients in one step.
    """
    found: list[list[Any]] = [[] for _ in batches]
    by_kind: dict[Any, list[tuple[list[Any], int, Sequence[Operand]]]] = {}
    for batch, rows in zip(batches, found, strict=True):
        ground = [call.arguments for call in batch.calls if not call.shape]
        if ground and len(batch.calls) > 1 and not batch.is_spared:
            rows += [None] * len(ground[0])
            for position, column in enumerate(zip(*ground, strict=True)):
                first, learnt = value_of(column[0]), [e for e in {*column} if e.requires_grad]
                # Batches share no table through which one's backward would reach another's graph.
                has_history = any(value_of(each).grad_fn for each in learnt)
                kind = first.shape, first.dtype, bool(learnt), has_history and id(batch)
                by_kind.setdefault(kind, []).append((rows, position, column))
    for columns in by_kind.values():
        numbers: dict[Operand, int] = {}
        index = [numbers.setdefault(each, len(numbers)) for *_, c in columns for each in c]
        table = torch.stack([*map(value_of, numbers)])
        if len(numbers) < len(index):
            table = _gather(table, constant(tuple(index), torch.int64, table.device))
        parts = table.split_with_sizes([len(c) for *_, c in columns]) if columns[1:] else [table]
        for (rows, position, _), part in zip(columns, parts, strict=True):
            rows[position] = part
    return found


class _Gather(torch.autograd.Function):
    """`index_select`, whose graph a backward does not free, since several runs share it."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, table.shape
        return table.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return incoming.new_zeros(ctx.shape).index_add(0, ctx.index, incoming), None


_gather = torch_internals.direct_apply(_Gather)
