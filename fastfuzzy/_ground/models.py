"""Calls each model once, on the rows of all its tables."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy import _checks
from fastfuzzy._ground.grids import Axes
from fastfuzzy._ground.predicates import Domain, Predicate, is_same_model, module_of
from fastfuzzy._sparse import algebra

_SURELY_FITS = 2**22  # rows. To ask how much memory there is takes as long as a small model


class Table(NamedTuple):
    title: str  # for messages
    predicate: Predicate
    rows: Axes | Tensor  # a grid, or tuples of indices as [domains, rows]


class _Batch(NamedTuple):
    arguments: list[Tensor]
    shape: list[int]  # of the grid, or of the list


def results_of(tables: Sequence[Table], device: torch.device) -> list[Tensor]:
    """Each has the axes of its grid or its list, and then the model's further ones."""
    batches = [_batch(table, device) for table in tables]
    results: dict[int, Tensor] = {}
    for first, table in enumerate(tables):
        if first in results:
            continue
        group = [first, *_partners(tables, batches, first)]
        arguments, counts = batches[first].arguments, [math.prod(batches[n].shape) for n in group]
        if len(group) > 1:
            arguments = [
                torch.cat([batches[n].arguments[axis] for n in group])
                for axis in range(len(arguments))
            ]
        truths = _checked(table.predicate.model(*arguments), table, sum(counts), device)
        for number, part in zip(
            group, truths.split(counts) if group[1:] else [truths], strict=True
        ):
            shape = batches[number].shape
            results[number] = part.view(*shape, *part.shape[1:]) if shape[1:] else part
    return [results[number] for number in range(len(tables))]


def _partners(tables: Sequence[Table], batches: Sequence[_Batch], first: int) -> list[int]:
    """The later tables that can share this one's call."""
    model = tables[first].predicate.model
    found = [
        number
        for number in range(first + 1, len(tables))
        if is_same_model(model, tables[number].predicate.model)
        and _kinds(batches[number]) == _kinds(batches[first])
    ]
    return [] if found and _takes_batch_statistics(module_of(model)) else found


def _kinds(batch: _Batch) -> list[Any]:
    return [(each.shape[1:], each.dtype) for each in batch.arguments]


def _takes_batch_statistics(module: torch.nn.Module | None) -> bool:
    """Then one table's truths would depend on another's individuals."""
    for layer in () if module is None else module.modules():
        if hasattr(layer, "track_running_stats") and (layer.training or layer.running_mean is None):
            return True
    return False


def _batch(table: Table, device: torch.device) -> _Batch:
    domains, rows = table.predicate.domains, table.rows
    if isinstance(rows, Tensor):
        return _Batch([_at(each, rows[axis]) for axis, each in enumerate(domains)], [rows.shape[1]])
    individuals = [
        each if isinstance(each, Tensor) else torch.arange(each, device=device) for each in domains
    ]
    shape: list[int] = []
    for axis, each in zip(rows, individuals, strict=True):
        if axis == len(shape):
            shape.append(each.shape[0])
        elif each.shape[0] != shape[axis]:
            raise ValueError(
                f"{table.title} has one variable in two places, whose domains have {shape[axis]} "
                f"and {each.shape[0]} individuals"
            )
    if len(shape) == 1:
        return _Batch(individuals, shape)
    if not is_dynamo_compiling() and (count := math.prod(shape)) > _SURELY_FITS:
        size = count * sum([each[0].numel() * each.itemsize for each in individuals])
        what = f"{table.title} is needed on all its {count:,} tuples, and its model's batch"
        algebra.check_fits(what, size, device)
    return _Batch([_spread(*pair, shape) for pair in zip(individuals, rows, strict=True)], shape)


def _at(domain: Domain, indices: Tensor) -> Tensor:
    if not isinstance(domain, Tensor):
        return indices.clone()  # which are kept, and a model may write to its batch
    # Each is the one whose gradient has the same bits each time.
    return domain.index_select(0, indices) if domain.is_cpu else domain[indices]


def _spread(individuals: Tensor, axis: int, shape: list[int]) -> Tensor:
    row = individuals.shape[1:]
    if later := len(shape) - 1 - axis:
        individuals = individuals.view(shape[axis], *[1] * later, *row)
    return individuals.expand(*shape, *row).flatten(0, len(shape) - 1).contiguous()


def _checked(result: Any, table: Table, rows: int, device: torch.device) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(
            f"the model of {table.title} must return a tensor, not {type(result).__name__}"
        )
    if not result.is_floating_point() and result.dtype != torch.bool:
        raise TypeError(f"the model of {table.title} must return floats, not {result.dtype}")
    if result.dtype != torch.float32 or result.layout != torch.strided or result.is_nested:
        result = _checks.truth_tensor(result, f"what the model of {table.title} returns")
    if not result.dim() and rows == 1:  # as `squeeze()` leaves it
        result = result[None]
    if not result.dim() or result.shape[0] != rows:
        raise ValueError(
            f"the model of {table.title} was given {rows} rows and must return as many, but its "
            f"result has the shape {tuple(result.shape)}"
        )
    if result.device != device:
        raise ValueError(
            f"the model of {table.title} must return a tensor on {device}, not on {result.device}. "
            "Its domains choose the device, and `torch.arange` can stand in for an int"
        )
    return result.squeeze(-1) if result.dim() > 1 and result.shape[-1] == 1 else result
