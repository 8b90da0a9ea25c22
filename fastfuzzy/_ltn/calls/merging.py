"""Lays calls of one model out in as few batches as pays, and runs the model on each."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._ltn import grounding, sparing
from fastfuzzy._ltn.calls.call import Call
from fastfuzzy._ltn.grounding import Form
from fastfuzzy._ltn.hollow import Tiling
from fastfuzzy._runtime.machines import constant

# In values of the arguments. A larger call gains less from a shared run than its copy costs.
_LARGEST_MERGED = 2**16
_LARGEST_BATCH = 2**22
# Calls leave a merged batch only if sparing saves so many times what would make it pay.
_COST_OF_A_RUN = 32


class Item(NamedTuple):
    call: Call
    values: list[Tensor]
    rows: int

    @property
    def forms(self) -> tuple[Form, ...]:
        return self.call.request.forms


class Batch(NamedTuple):
    items: list[Item]  # the ground ones first
    is_spared: bool

    def output(self, model: Any, options: dict[str, Any]) -> Any:
        first, *others = self.items
        if self.is_spared:
            return sparing.call(model, _on_one_grid(self.items), options)
        if not others:
            return model(*map(grounding.copied_rows, first.values, first.forms), **options)
        return model(*joined(self.items), **options)


def batches(calls: Sequence[Call], work_per_row: int) -> Iterator[Batch]:
    alike: dict[Any, list[Item]] = {}
    for call in calls:
        values, forms = call.values(), call.request.forms
        kinds = [(v.shape[f.variables :], v.dtype) for v, f in zip(values, forms, strict=True)]
        item = Item(call, values, math.prod(call.shape))
        alike.setdefault((call.requires_grad, *kinds), []).append(item)
    for (_, *kinds), items in alike.items():
        widths = [math.prod(features) for features, _ in kinds]
        yield from _of_one_kind(items, widths, work_per_row)


def _of_one_kind(items: list[Item], widths: list[int], work_per_row: int) -> Iterator[Batch]:
    # The network is taken to work on the widest argument, as on the image in Digit(x, d).
    widest, width = widths.index(max(widths)), sum(widths)
    families: dict[Any, list[Item]] = {}
    for item in items:
        request = item.call.request
        families.setdefault((request.arguments[widest], request.forms), []).append(item)
    small: list[Item] = []
    for family in families.values():
        first = family[0]
        repeats = len(family) * first.rows - math.prod(first.forms[widest].tiling.counts)
        is_alone = len(families) == 1 or first.rows * width > _LARGEST_MERGED
        worth = repeats if is_alone else repeats // _COST_OF_A_RUN
        if worth and sparing.pays(worth, max(work_per_row, width)):
            yield Batch(family, True)
        elif first.rows * width > _LARGEST_MERGED or not first.rows:
            yield from [Batch([item], False) for item in family]
        else:
            small += family
    small.sort(key=lambda item: bool(item.call.shape))
    start = load = 0
    for number, item in enumerate(small, 1):
        load += item.rows * width
        if load >= _LARGEST_BATCH or number == len(small):
            yield Batch(small[start:number], False)
            start, load = number, 0


def _on_one_grid(family: list[Item]) -> list[tuple[Tensor, Tiling]]:
    """Calls of one form differ along one more variable, which comes first."""
    found = []
    for position, form in enumerate(family[0].forms):
        values, (grid, counts) = [item.values[position] for item in family], form.tiling
        if len({item.call.request.arguments[position] for item in family}) == 1:
            values = values[:1]
        distinct = [*map(form.distinct, values)]
        if len(family) > 1:
            grid, counts = (len(family), *grid), (len(values), *counts)
        found.append((torch.cat(distinct) if values[1:] else distinct[0], Tiling(grid, counts)))
    return found


def joined(items: list[Item]) -> list[Tensor]:
    """All the rows of all the calls, as a new tensor for each argument."""
    ground = [item.values for item in items if not item.call.shape]
    columns: list[Sequence[Tensor]] = [*zip(*ground, strict=True)]
    found = []
    for position in range(len(items[0].values)):
        pieces = [_gathered(columns[position])] if ground else []
        for item in items[len(ground) :]:
            pieces.append(item.forms[position].rows(item.values[position]))
        found.append(pieces[0] if len(ground) == len(items) else torch.cat(pieces))
    return found


def _gathered(rows: Sequence[Tensor]) -> Tensor:
    """Each tensor enters the graph once, so that backward adds up its gradients in one step."""
    table = {id(row): row for row in rows}
    stacked = torch.stack([*table.values()])
    if len(table) == len(rows):
        return stacked
    numbers = dict(zip(table, range(len(table)), strict=True))
    index = tuple([numbers[id(row)] for row in rows])
    return stacked.index_select(0, constant(index, torch.int64, stacked.device))
