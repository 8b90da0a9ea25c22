"""Evaluates many closed formulas together.

Small rules of one form share their launches: their atoms are stacked along one more variable. The
others are lowered as one form, and so share their subformulas.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._formula import evaluate, tree
from fastfuzzy._formula.form import Flattened, Form, entries_of, flatten
from fastfuzzy._formula.tree import ATOM, CLAUSES, EXISTS, FORALL, OWN, RELATION
from fastfuzzy._ir.program import MAX_AXES, arithmetic_dtype

_RULE = "rule's number"  # a space keeps it apart from the user's variables
# Copying more values than this takes longer than the launches that it spares.
MOST_STACKED = 2**15


class _Picked(NamedTuple):
    """A tensor for each rule, out of a table that holds each distinct one once."""

    table: int
    rows: Tensor | None  # None for all, in order


class _Batch(NamedTuple):
    form: Form
    tensors: tuple[int | _Picked, ...]  # a number where all its rules have the same one
    places: tuple[int, ...]  # of its rules


class _Arrangement(NamedTuple):
    tables: tuple[tuple[int, ...], ...]
    batches: tuple[_Batch, ...]
    rest: Form


def values_of(root: tree.Root) -> list[Tensor]:
    flat = flatten(root)
    if not (modes.is_eager() and all(map(torch_internals.is_plain, flat.tensors))):
        return list(evaluate.value_with(root, flat))
    shapes = tuple([tensor.shape for tensor in flat.tensors])
    tables, batches, rest = _arrange(flat.form, shapes, root.device)
    stacked = [_stack([flat.tensors[number] for number in table]) for table in tables]

    def tensor_for(source: int | _Picked) -> Tensor:
        if not isinstance(source, _Picked):
            return flat.tensors[source]
        table, rows = stacked[source.table], source.rows
        if rows is None:
            return table
        modes.keep_if_captured(rows)
        # Each is the one whose gradient has the same bits each time.
        return table.index_select(0, rows) if table.is_cpu else table[rows]

    values: dict[int, Tensor] = {}
    for form, sources, places in batches:
        batch = Flattened(form, [*map(tensor_for, sources)], flat.parameters)
        values.update(zip(places, evaluate.value_with(root, batch).unbind(), strict=True))
    _, _, *others = rest[-1]
    if others:
        values.update(zip(others, evaluate.value_with(root, flat._replace(form=rest)), strict=True))
    _, _, *rules = flat.form[-1]
    return [values[place] for place in rules]


def value_of_stacks(rule: tree.Node, stacks: list[Tensor]) -> Tensor:
    """For rules of this one's form, given a stack of their tensors in place of each of its own."""
    flat = flatten(rule)
    form = _with_the_rule_variable(flat.form, [True] * len(stacks))
    return evaluate.value_with(rule, flat._replace(form=form, tensors=stacks))


def _stacked_dtype(dtype: torch.dtype) -> torch.dtype:
    """A row's gradients are added up, and half types would round each."""
    return arithmetic_dtype(dtype) if dtype.is_floating_point else dtype


def _stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).to(_stacked_dtype(tensors[0].dtype))


@caches.memo
def _arrange(form: Form, shapes: tuple[torch.Size, ...], device: torch.device) -> _Arrangement:
    entries = entries_of(form)
    readers = Counter([child for entry in entries for child in entry.children])
    rules = list(dict.fromkeys(entries[-1].children))
    dtypes = {entry.number: entry.details[1] for entry in entries if entry.kind == ATOM}
    groups: dict[tuple[Any, ...], dict[int, list[int]]] = {}
    for rule in rules:
        places = tree.post_order(rule, lambda place: entries[place].children)
        below = [entries[place] for place in places]
        numbers = list(dict.fromkeys([entry.number for entry in below if entry.kind == ATOM]))
        names = {name for entry in below if entry.kind == ATOM for name in entry.details[0]}
        is_shared = any(readers[p] > 1 and entries[p].kind in (FORALL, EXISTS) for p in places[:-1])
        is_dense = all(
            e.kind not in (RELATION, CLAUSES, OWN) and OWN not in e.details for e in below
        )
        size = sum(math.prod(shapes[number]) for number in numbers)
        if is_dense and not is_shared and size <= MOST_STACKED and len(names) < MAX_AXES:
            key = _own_form(form, places, numbers), *[shapes[number] for number in numbers]
            groups.setdefault(key, {})[rule] = numbers

    tables: dict[tuple[Any, ...], dict[int, int]] = {}
    plans = []
    for (own_form, *_), members in groups.items():
        if len(members) > 1:
            columns = list(zip(*members.values(), strict=True))
            plans.append((own_form, columns, tuple(members)))
            for column in columns:
                for number in column if len(set(column)) > 1 else ():
                    table = tables.setdefault((shapes[number], dtypes[number]), {})
                    table.setdefault(number, len(table))

    def source_of(column: tuple[int, ...]) -> int | _Picked:
        if len(set(column)) == 1:
            return column[0]
        key = shapes[column[0]], dtypes[column[0]]
        rows = [tables[key][number] for number in column]
        with torch_internals.making_constants():
            index = (
                None if rows == [*range(len(tables[key]))] else torch.tensor(rows, device=device)
            )
        return _Picked([*tables].index(key), index)

    batches = []
    for own_form, columns, together in plans:
        sources = tuple(map(source_of, columns))
        is_stacked = [isinstance(source, _Picked) for source in sources]
        batches.append(_Batch(_with_the_rule_variable(own_form, is_stacked), sources, together))
    batched = {rule for batch in batches for rule in batch.places}
    root = (tree.SEVERAL,), None, *[rule for rule in rules if rule not in batched]
    return _Arrangement(tuple(map(tuple, tables.values())), tuple(batches), (*form[:-1], root))


def _own_form(form: Form, places: list[int], tensors: list[int]) -> Form:
    moved = {old: new for new, old in enumerate(places)}
    return tuple(
        (label, tensors.index(number) if label[0] == ATOM else number, *map(moved.get, children))
        for label, number, *children in [form[place] for place in places]
    )


def _with_the_rule_variable(form: Form, is_stacked: Sequence[bool]) -> Form:
    def widened(label: tuple[Any, ...], number: int, *children: int) -> tuple[Any, ...]:
        if label[0] == ATOM and is_stacked[number]:
            _, names, dtype, in_range = label
            label = ATOM, (_RULE, *names), _stacked_dtype(dtype), in_range
        return label, number, *children

    return tuple([widened(*entry) for entry in form])
