"""Calls each model once, on the rows of all its tables."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy import _checks
from fastfuzzy._ground.grids import Axes
from fastfuzzy._ground.predicates import Domain, Model, Predicate, is_same_model, module_of
from fastfuzzy._sparse import algebra

_SURELY_FITS = 2**22  # rows. To ask how much memory there is takes as long as a small model


Rows = Axes | Tensor  # a grid, or tuples of indices as [domains, rows]


class _Batch(NamedTuple):
    model: Model
    arguments: list[Tensor]
    shape: list[int]  # of the grid, or of the list
    title: str  # for messages


def results_of(
    tables: Sequence[Predicate], rows: Sequence[Rows], titles: Sequence[str], device: torch.device
) -> list[Tensor]:
    """Each has the axes of its grid or its list, and then the model's further ones."""
    batches = [_batch(*each, device) for each in zip(tables, rows, titles, strict=True)]
    results: list[Any] = [None] * len(batches)
    for first, batch in enumerate(batches):
        if results[first] is not None:
            continue
        if partners := _partners(batches, first):
            shared = _shared_call([batch, *[batches[number] for number in partners]], device)
            for number, result in zip([first, *partners], shared, strict=True):
                results[number] = result
        else:
            results[first] = _shaped(_call(batch, device), batch.shape)
    return results


def _shared_call(batches: list[_Batch], device: torch.device) -> list[Tensor]:
    counts = [math.prod(each.shape) for each in batches]
    by_domain = zip(*[each.arguments for each in batches], strict=True)
    arguments = [torch.cat(parts) for parts in by_domain]
    truths = _call(_Batch(batches[0].model, arguments, [sum(counts)], batches[0].title), device)
    return [_shaped(part, b.shape) for part, b in zip(truths.split(counts), batches, strict=True)]


def _shaped(truths: Tensor, shape: list[int]) -> Tensor:
    return truths.view(*shape, *truths.shape[1:]) if len(shape) > 1 else truths


def _partners(batches: Sequence[_Batch], first: int) -> list[int]:
    """The later batches that can share this one's call."""
    batch, found = batches[first], []
    for number in range(first + 1, len(batches)):
        other = batches[number]
        if is_same_model(batch.model, other.model) and _kinds(other) == _kinds(batch):
            found.append(number)
    return [] if found and _takes_batch_statistics(module_of(batch.model)) else found


def _kinds(batch: _Batch) -> list[Any]:
    return [(each.shape[1:], each.dtype) for each in batch.arguments]


def _takes_batch_statistics(module: torch.nn.Module | None) -> bool:
    """Then one table's truths would depend on another's individuals."""
    for layer in () if module is None else module.modules():
        if hasattr(layer, "track_running_stats") and (layer.training or layer.running_mean is None):
            return True
    return False


def _batch(table: Predicate, rows: Rows, title: str, device: torch.device) -> _Batch:
    model, domains = table.model, table.domains
    for domain in domains:
        if isinstance(domain, Tensor) and domain.device != device:
            raise ValueError(
                f"the domains must lie on one device, but {title} has one on {domain.device} and "
                f"another lies on {device}"
            )
    if isinstance(rows, Tensor):
        listed = [_at(each, rows[axis]) for axis, each in enumerate(domains)]
        return _Batch(model, listed, [rows.shape[1]], title)
    individuals = [
        each if isinstance(each, Tensor) else torch.arange(each, device=device) for each in domains
    ]
    shape: list[int] = []
    for axis, each in zip(rows, individuals, strict=True):
        if axis == len(shape):
            shape.append(each.shape[0])
        elif each.shape[0] != shape[axis]:
            raise ValueError(
                f"{title} has one variable in two places, whose domains have {shape[axis]} "
                f"and {each.shape[0]} individuals"
            )
    if len(shape) == 1:
        return _Batch(model, individuals, shape, title)
    if not is_dynamo_compiling() and (count := math.prod(shape)) > _SURELY_FITS:
        size = count * sum([each[0].numel() * each.itemsize for each in individuals])
        what = f"{title} is needed on all its {count:,} tuples, and its model's batch"
        algebra.check_fits(what, size, device)
    spread = [_spread(*pair, shape) for pair in zip(individuals, rows, strict=True)]
    return _Batch(model, spread, shape, title)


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


def _call(batch: _Batch, device: torch.device) -> Tensor:
    model, arguments, _, title = batch
    rows, result = arguments[0].shape[0], model(*arguments)
    if not isinstance(result, Tensor):
        raise TypeError(f"the model of {title} must return a tensor, not {type(result).__name__}")
    if result.dtype != torch.float32 or result.layout != torch.strided or result.is_nested:
        if not result.is_floating_point() and result.dtype != torch.bool:
            raise TypeError(f"the model of {title} must return floats, not {result.dtype}")
        result = _checks.truth_tensor(result, f"what the model of {title} returns")
    if not (shape := result.shape) and rows == 1:  # as `squeeze()` leaves it
        result = result[None]
    elif not shape or shape[0] != rows:
        raise ValueError(
            f"the model of {title} was given {rows} rows and must return as many, but its "
            f"result has the shape {tuple(shape)}"
        )
    if result.device != device:
        raise ValueError(
            f"the model of {title} must return a tensor on {device}, not on {result.device}. "
            "Its domains choose the device, and `torch.arange` can stand in for an int"
        )
    return result.squeeze(-1) if len(shape) > 1 and shape[-1] == 1 else result
