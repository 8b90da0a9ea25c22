"""What a compiled graph must do at run time, since it depends on the values of indices."""

import ast
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import modes, torch_internals
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Expression
from fastfuzzy._sparse import algebra

# A compiler must know that a size which it cannot see does not broadcast.
_SHORTEST_EXTENT = 2


def extent(size: int, device: torch.device) -> Tensor:
    """It says how long an axis is, and takes no memory."""
    return torch.ones((), dtype=torch.bool, device=device).expand(size)


def extent_of(expression: Expression, tensors: Sequence[Tensor]) -> Tensor:
    """With a place for each tuple, and perhaps a few to spare."""
    device = tensors[0].device
    if not torch.compiler.is_compiling():
        return extent(algebra.tuples_of(expression, tensors).count, device)
    source = expression
    while len(source.parts) == 1:
        (source,) = source.parts
    if not source.parts:
        return extent(tensors[source.source].shape[1], device)
    return torch.ops.fastfuzzy.extent(f"{expression.as_data()}", list(tensors))


@torch.library.custom_op("fastfuzzy::extent", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _extent(expression: str, tensors: list[Tensor]) -> Tensor:
    count = algebra.tuples_of(domain.from_data(*ast.literal_eval(expression)), tensors).count
    return tensors[0].new_ones(max(count, _SHORTEST_EXTENT), dtype=torch.bool)


@_extent.register_fake
def _fake_extent(_: str, tensors: list[Tensor]) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size(min=_SHORTEST_EXTENT)
    return tensors[0].new_empty(count, dtype=torch.bool)


def tuples_of(expression: Expression, tensors: Sequence[Tensor]) -> Tensor:
    """As a relation's own tensor."""
    if not torch.compiler.is_compiling():
        return algebra.tuples_of(expression, tensors).columns
    return torch.ops.fastfuzzy.tuples(f"{expression.as_data()}", list(tensors))


@torch.library.custom_op("fastfuzzy::tuples", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _tuples(expression: str, tensors: list[Tensor]) -> Tensor:
    found = algebra.tuples_of(domain.from_data(*ast.literal_eval(expression)), tensors)
    return algebra.relation_copy(found.columns)


@_tuples.register_fake
def _fake_tuples(expression: str, tensors: list[Tensor]) -> Tensor:
    arity = len(domain.from_data(*ast.literal_eval(expression)).variables)
    count = torch.library.get_ctx().new_dynamic_size()
    return tensors[0].new_empty((arity, count), dtype=torch.int32)


def numbered(tuples: Tensor) -> Tensor:
    """A relation's own tensor with one more row, which counts its tuples. None may repeat."""
    if modes.suits_the_operator([tuples]):
        return torch.ops.fastfuzzy.numbered(tuples)
    if modes.can_read_indices([tuples]):
        _check_distinct(torch.func.debug_unwrap(tuples))
    return _with_numbers(tuples)


def _with_numbers(tuples: Tensor) -> Tensor:
    numbers = torch.arange(tuples.shape[1], dtype=tuples.dtype, device=tuples.device)
    return torch.cat([tuples, numbers[None]])


def _check_distinct(tuples: Tensor) -> None:
    if algebra.relation_tuples(tuples).count < tuples.shape[1]:
        with torch_internals.making_constants():
            found, counts = tuples.unique(dim=1, return_counts=True)
            repeated = tuple(found[:, counts.argmax()].tolist())
        raise ValueError(
            f"a relation with values must list each tuple once, but {repeated} is repeated"
        )


@torch.library.custom_op("fastfuzzy::numbered", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _numbered(tuples: Tensor) -> Tensor:
    _check_distinct(tuples)
    return _with_numbers(tuples)


@_numbered.register_fake
def _fake_numbered(tuples: Tensor) -> Tensor:
    return tuples.new_empty((tuples.shape[0] + 1, tuples.shape[1]))


def checked_copy(indices: Tensor, names: Sequence[str], sizes: Sequence[int]) -> Tensor:
    """As a plain int32 tensor, whatever subclass the indices are."""
    if type(indices) not in torch_internals.PLAIN_TYPES and not torch_internals.is_fake(indices):
        given, indices = (
            indices,
            torch.empty(indices.shape, dtype=torch.long, device=indices.device),
        )
        indices.copy_(given)
    if modes.suits_the_operator([indices]):
        return torch.ops.fastfuzzy.checked_copy(indices, f"{tuple(names)}", list(sizes))
    if not torch.compiler.is_compiling():
        _check_range(indices, names, sizes)
    if not modes.seems_eager() and not torch_internals.is_transforming():
        # A trace will meet other indices, and torch's own indexing lets negative ones wrap.
        for row, name, size in zip(indices.long(), names, sizes, strict=True):
            message = f"an index is out of range for {name!r}"
            torch_internals.assert_in_graph(((row >= 0) & (row < size)).all(), message)
    return indices.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


def _check_range(indices: Tensor, names: Sequence[str], sizes: Sequence[int]) -> None:
    """Wherever there are values to read. Under `vmap` a row holds those of the whole batch."""
    if not indices.numel() or not torch_internals.is_plain(torch.func.debug_unwrap(indices)):
        return
    with torch_internals.unwatched():
        rows = [torch.func.debug_unwrap(row) for row in indices.long()]
        with torch_internals.making_constants():
            extremes = torch.stack([torch.stack(row.aminmax()) for row in rows]).tolist()
    for name, size, (low, high) in zip(names, sizes, extremes, strict=True):
        if low < 0 or high >= size:
            raise ValueError(
                f"the index {low if low < 0 else high} is out of range for {name!r}, whose size is "
                f"{size}"
            )


@torch.library.custom_op("fastfuzzy::checked_copy", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _checked_copy(indices: Tensor, names: str, sizes: list[int]) -> Tensor:
    _check_range(indices, ast.literal_eval(names), sizes)
    return indices.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


@_checked_copy.register_fake
def _fake_copy(indices: Tensor, *_: Any) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.int32)
