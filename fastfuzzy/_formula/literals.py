"""From the two buffers of a `Clauses` to the tuples of its literals, in each of torch's modes."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import modes, torch_internals
from fastfuzzy._base.torch_internals import is_plain, making_constants, version_of
from fastfuzzy._sparse import algebra
from fastfuzzy._sparse.tuples import MAX_INDEX

_LABEL = 1  # a column of the tuples


class _Known(NamedTuple):
    stamp: tuple[Any, ...]
    buffers: tuple[Tensor, Tensor]  # copies
    tuples: Tensor
    labels: int  # how many the literals need


# By the storage of the literals.
_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def tuples_of(literals: Tensor, lengths: Tensor, labels: int) -> Tensor:
    """For the values that the buffers have now, or in a graph, whenever it runs."""
    are_plain = not torch.compiler.is_compiling() and is_plain(literals) and is_plain(lengths)
    if are_plain and modes.is_eager():
        return _kept(literals, lengths, labels)
    _check_kinds(literals, lengths)
    if modes.suits_the_operator([literals, lengths]) or modes.suits_torch_func([literals, lengths]):
        return torch.ops.fastfuzzy.literal_tuples(literals, lengths, labels)
    if are_plain:
        with torch_internals.unwatched():
            _kept(literals, lengths, labels)  # for its errors, which are clearer than a graph's
    tuples = _tuples(literals, lengths)
    faults = _faults(literals, lengths)
    faults["a literal that is out of the labels' range"] = (tuples[_LABEL] >= labels).any()
    for fault, is_found in faults.items():
        torch_internals.assert_in_graph(~is_found, f"the stored clauses have {fault}")
    return tuples


def check(literals: Tensor, lengths: Tensor) -> None:
    _check_kinds(literals, lengths)
    if literals.is_meta or torch_internals.is_fake(literals):
        return
    for fault, is_found in _faults(literals, lengths).items():
        if is_found:
            raise ValueError(f"the stored clauses have {fault}")


def _check_kinds(literals: Tensor, lengths: Tensor) -> None:
    for name, buffer in (("literals", literals), ("lengths", lengths)):
        is_numeric = buffer.dtype != torch.bool and not buffer.dtype.is_complex
        if buffer.dim() != 1 or buffer.layout != torch.strided or not is_numeric:
            raise ValueError(
                f"the clauses' {name} must be a dense vector of integers, but have the shape "
                f"{list(buffer.shape)}, {buffer.dtype} and {buffer.layout}"
            )


def _faults(literals: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    """Whether each is found."""
    numbers, counts, total = literals.long(), lengths.long(), literals.shape[0]
    is_in_range = (numbers != 0) & (numbers >= -MAX_INDEX) & (numbers <= MAX_INDEX)
    # Lengths that are too long could overflow into the right sum.
    add_up = (counts <= total).all() & (counts.sum() == total)
    return {
        "a literal that is no integer": (numbers != literals).any(),
        "the literal 0, or one out of range": ~is_in_range.all(),
        "a length that is no positive integer": ((counts != lengths) | (counts < 1)).any(),
        "lengths that do not add up to the number of literals": ~add_up,
    }


def _tuples(literals: Tensor, lengths: Tensor) -> Tensor:
    """In the order of Clauses::Column in csrc/cpu/kernels.h. It is safe on any values."""
    literals, numbers = literals.long(), torch.arange(literals.shape[0], device=literals.device)
    clauses = torch.searchsorted(lengths.long().cumsum(0), numbers, right=True)
    return torch.stack([clauses, literals.abs() - 1, (literals < 0).long(), numbers]).int()


def _stamp(buffer: Tensor) -> tuple[Any, ...]:
    """It changes when the values may have. Torch counts no changes of an inference tensor."""
    version = version_of(buffer)
    layout = buffer.data_ptr(), buffer.shape, buffer.stride(), buffer.dtype
    return weakref.ref(buffer.untyped_storage()), layout, object() if version is None else version


def _are_equal(copies: tuple[Tensor, Tensor], buffers: tuple[Tensor, Tensor]) -> bool:
    if [(t.shape, t.device) for t in copies] != [(t.shape, t.device) for t in buffers]:
        return False
    if copies[0].is_cpu:
        return all(map(torch.equal, copies, buffers))
    return torch.equal(torch.cat(copies), torch.cat(buffers))  # in one wait


def _kept(literals: Tensor, lengths: Tensor, labels: int) -> Tensor:
    """It does not wait for a GPU unless torch has seen the buffers change."""
    storage, stamp = literals.untyped_storage(), (_stamp(literals), _stamp(lengths))
    known = _known.get(storage)
    is_trusted = known is not None and known.stamp == stamp and not literals.is_cpu
    # DDP overwrites the buffers at each step, and sorting again would be slow.
    if known is None or not (is_trusted or _are_equal(known.buffers, (literals, lengths))):
        with making_constants():
            check(literals, lengths)
            tuples = _tuples(literals, lengths)
            needed = int(tuples[_LABEL].max()) + 1 if tuples.numel() else 0
            known = _known[storage] = _Known(
                stamp, (literals.clone(), lengths.clone()), tuples, needed
            )
    elif known.stamp != stamp:
        _known[storage] = known._replace(stamp=stamp)
    if labels < known.labels:
        raise ValueError(f"the literal {known.labels} is out of range: there are {labels} labels")
    return known.tuples


@torch.library.custom_op("fastfuzzy::literal_tuples", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _literal_tuples(literals: Tensor, lengths: Tensor, labels: int) -> Tensor:
    """A copy, since a compiled graph may reuse the memory of a result."""
    return algebra.relation_copy(_kept(literals, lengths, labels))


@_literal_tuples.register_fake
def _fake(literals: Tensor, *_: Any) -> Tensor:
    return literals.new_empty((4, literals.shape[0]), dtype=torch.int32)


@_literal_tuples.register_vmap
def _vmap(
    _: Any, in_dims: tuple[int | None, ...], literals: Tensor, lengths: Tensor, labels: int
) -> tuple[Tensor, None]:
    """An ensemble stacks the buffers of its models."""
    shared = _shared(literals, in_dims[0]), _shared(lengths, in_dims[1])
    return torch.ops.fastfuzzy.literal_tuples(*shared, labels), None


def _shared(buffer: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return buffer
    if torch.func.debug_unwrap(buffer != buffer.narrow(dim, 0, 1)).any():
        raise ValueError("under vmap, the clauses must be the same throughout the batch")
    return buffer.select(dim, 0)
