"""Works out the tuples of an expression. Each result is kept for as long as its tensors live."""

from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastfuzzy._base import caches, modes, torch_internals, units
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Expression, Names
from fastfuzzy._sparse.tuples import MAX_INDEX, Derived, Tuples, distinct, keys_of

_JOINING_BYTES = 40  # for each tuple, beside its columns

# By a tensor's storage, which stays the same through autograd, views and compiled graphs.
_relations = WeakIdKeyDictionary()
_snapshots = WeakIdKeyDictionary()  # of the user's masks
_own_masks = WeakIdKeyDictionary()  # what follows from each snapshot


class NamedTuples(NamedTuple):
    names: Names
    columns: Tensor

    def pick(self, names: Sequence[str]) -> list[Tensor]:
        return [self.columns[self.names.index(name)] for name in names]

    def where(self, holds: Tensor) -> "NamedTuples":
        return NamedTuples(self.names, self.columns[:, holds])


def relation_tuples(tensor: Tensor) -> Tuples:
    """Of a relation's own tensor, which never changes."""
    storage = tensor.untyped_storage()
    if (found := _relations.get(storage)) is None:
        with torch_internals.making_constants():
            found = _relations[storage] = Tuples(distinct(tensor))
    return found


def relation_copy(tensor: Tensor) -> Tensor:
    """Of a relation's own tensor. It shares all that is worked out, so nothing is sorted again."""
    copy = tensor.clone()
    _relations[copy.untyped_storage()] = relation_tuples(tensor)
    return copy


class _Mask:
    def __init__(self) -> None:
        self.derived = Derived()


def snapshot(mask: Tensor) -> Tensor:
    """A copy that never changes, and is the same one for as long as the mask's values are.

    The user may change a mask unseen, so they are compared, which waits for a GPU.
    """
    if (storage := mask.untyped_storage()) in _own_masks:
        return mask
    if modes.is_captured(mask):
        raise RuntimeError(
            "a CUDA graph cannot hold this guard, since its tuples depend on a mask's values. "
            "Select the tuples ahead, and make a relation of them"
        )
    copy = _snapshots.get(storage)
    with torch_internals.making_constants():
        if copy is None or copy.shape != mask.shape or not _are_equal(copy, mask):
            copy = _snapshots[storage] = mask.clone(memory_format=torch.contiguous_format)
            _own_masks[copy.untyped_storage()] = _Mask()
    return copy


def _source(tensor: Tensor) -> _Mask | Tuples:
    if tensor.dtype == torch.bool:
        return _own_masks[tensor.untyped_storage()]
    return relation_tuples(tensor)


def _are_equal(copy: Tensor, mask: Tensor) -> bool:
    if mask.is_contiguous() and not (mask.numel() % 8 or mask.storage_offset() % 8):
        copy, mask = (each.view(-1).view(torch.int64) for each in (copy, mask))  # quicker
    return torch.equal(copy, mask)


@caches.memo
def _by_slots(expression: Expression) -> tuple[Expression, tuple[int, ...]]:
    """With its sources numbered from 0, so that all programs share what is worked out."""
    return expression.with_sources(expression.sources.index), expression.sources


def tuples_of(expression: Expression, tensors: Sequence[Tensor]) -> Tuples:
    """Its columns are the expression's variables."""
    expression, sources = _by_slots(expression)
    own = [torch.func.debug_unwrap(tensors[source]) for source in sources]
    own = [snapshot(tensor) if tensor.dtype == torch.bool else tensor for tensor in own]
    first, *others = map(_source, own)
    if (
        isinstance(first, Tuples)
        and not expression.parts
        and expression.variables == expression.names
    ):
        return first
    derived = first.derived
    for other in others:
        derived = derived.along_with(other)
    if expression not in derived.results:
        with torch_internals.making_constants():
            table = _computed(expression, own)
            derived.results[expression] = Tuples(torch.stack(table.pick(expression.variables)))
    return derived.results[expression]


def _table(expression: Expression, tensors: Sequence[Tensor]) -> NamedTuples:
    return NamedTuples(expression.variables, tuples_of(expression, tensors).columns)


def _computed(expression: Expression, tensors: Sequence[Tensor]) -> NamedTuples:
    kind, names, parts, source = expression
    if kind == domain.MASK:
        return NamedTuples(names, tensors[source].nonzero().T.to(torch.int32))
    if not parts:  # a variable that stands twice
        table = NamedTuples(names, relation_tuples(tensors[source]).columns)
        return NamedTuples(
            names, table.columns[:, (torch.stack(table.pick(names)) == table.columns).all(0)]
        )
    if kind == domain.AND:
        return _conjunction(parts, tensors)
    tables, variables = [_table(part, tensors) for part in parts], expression.variables
    if kind == domain.NUMBERED:
        (columns,) = [table.columns for table in tables]
        numbers = torch.arange(columns.shape[1], dtype=columns.dtype, device=columns.device)
        return NamedTuples(variables, torch.cat([columns, numbers[None]]))
    return NamedTuples(
        variables, distinct(torch.cat([torch.stack(t.pick(variables)) for t in tables], 1))
    )


def _conjunction(parts: Sequence[Expression], tensors: Sequence[Tensor]) -> NamedTuples:
    """Filters as soon as it can, and else joins the part that shares the most variables."""
    first = next(part for part in parts if part.is_sparse)
    table, waiting = _table(first, tensors), [part for part in parts if part is not first]
    while waiting:
        known = set(table.names)
        if filters := [part for part in waiting if known.issuperset(part.variables)]:
            waiting.remove(filters[0])
            table = table.where(_holds(filters[0], table, tensors))
        else:
            sparse = [part for part in waiting if part.is_sparse]
            waiting.remove(closest := max(sparse, key=lambda p: len(known & set(p.variables))))
            table = join(table, _table(closest, tensors))
    return table


def _holds(expression: Expression, table: NamedTuples, tensors: Sequence[Tensor]) -> Tensor:
    """At each of the table's tuples."""
    kind, names, parts, source = expression
    if kind == domain.MASK:
        return tensors[source][tuple(table.pick(names))].expand(table.columns.shape[1])
    if kind == domain.NOT:
        return ~_holds(parts[0], table, tensors)
    if kind in (domain.AND, domain.OR):
        each = torch.stack([_holds(part, table, tensors) for part in parts])
        return each.all(0) if kind == domain.AND else each.any(0)
    return are_among(table, _table(expression, tensors))


def are_among(table: NamedTuples, others: NamedTuples) -> Tensor:
    return torch.isin(*_shared_keys(table, others))


def _shared_keys(left: NamedTuples, right: NamedTuples) -> tuple[Tensor, Tensor]:
    counts = [left.columns.shape[1], right.columns.shape[1]]
    shared = [name for name in left.names if name in right.names]
    columns = [torch.cat(pair) for pair in zip(left.pick(shared), right.pick(shared), strict=True)]
    left_keys, right_keys = keys_of(columns or [left.columns.new_zeros(sum(counts))]).split(counts)
    return left_keys, right_keys


def join(left: NamedTuples, right: NamedTuples) -> NamedTuples:
    if not left.names and left.columns.shape[1]:
        return right
    if set(right.names) <= set(left.names):
        return left.where(are_among(left, right))
    left_keys, right_keys = _shared_keys(left, right)
    right_keys, right_order = right_keys.sort(stable=True)
    firsts = torch.searchsorted(right_keys, left_keys)
    partners = torch.searchsorted(right_keys, left_keys, right=True) - firsts
    added = [name for name in right.names if name not in left.names]
    names, count = (*left.names, *added), int(partners.sum())
    what = f"the join over ({', '.join(names)}), with its {count:,} tuples,"
    check_fits(
        what, count * (_JOINING_BYTES + 2 * left.columns.itemsize * len(names)), firsts.device
    )
    if count > MAX_INDEX:
        raise ValueError(f"{what} is more than the 2^31 that can be indexed")
    from_left = torch.repeat_interleave(partners, output_size=count)
    lags = (partners.cumsum(0) - partners - firsts)[from_left]
    from_right = right_order[torch.arange(count, device=lags.device) - lags]
    columns = [left.columns[:, from_left], torch.stack(right.pick(added))[:, from_right]]
    return NamedTuples(names, torch.cat(columns))


def check_fits(what: str, needed: int, device: torch.device) -> None:
    """Linux would grant the memory, and end the process when it is touched."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total
    if needed > memory:
        raise ValueError(
            f"{what} would take {units.memory(needed)}, and {device} has {units.memory(memory)}"
        )
