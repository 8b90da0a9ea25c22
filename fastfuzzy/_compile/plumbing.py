"""Work on masks, tuples and indices that is left to torch. Each function returns a list."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._base import caches, modes
from fastfuzzy._base.torch_internals import is_plain
from fastfuzzy._ir import domain
from fastfuzzy._ir.conditions import CRISP_OPS
from fastfuzzy._ir.domain import Expression
from fastfuzzy._ir.program import Axes
from fastfuzzy._sparse import algebra, operators


class _Graph(NamedTuple):
    term: Tensor
    tuples: Tensor


# The same tuples keep their sorted orders and their joins.
_graphs: caches.Table[_Graph] = caches.Table(2**26)


def _aligned(axes: tuple[Axes, ...], rank: int, tensors: tuple[Tensor, ...]) -> list[Tensor]:
    return [reference.aligned(tensor, own, rank) for tensor, own in zip(tensors, axes, strict=True)]


def boolean(kind: str, axes: tuple[Axes, ...], rank: int, *masks: Tensor) -> list[Tensor]:
    aligned = _aligned(axes, rank, masks)
    if kind == domain.NOT:
        return [~aligned[0]]
    return [
        functools.reduce(torch.logical_and if kind == domain.AND else torch.logical_or, aligned)
    ]


def arithmetic(symbol: str, axes: tuple[Axes, ...], rank: int, *terms: Tensor) -> list[Tensor]:
    """A divisor of 0 is reported apart, and only where the guards hold."""
    left, right = _aligned(axes, rank, terms)
    if modes.is_eager() and left.dim() > 1:
        size = torch.broadcast_shapes(left.shape, right.shape).numel()
        algebra.check_fits("a term of several variables", size * left.itemsize, left.device)
    return [CRISP_OPS[symbol].value(left, right)]


def clamped(axes: tuple[Axes, ...], rank: int, table: Tensor, *terms: Tensor) -> list[Tensor]:
    """Indices of one shape for the table's first dimensions, which are safe to read at."""
    pairs = zip(_aligned(axes, rank, terms), table.shape, strict=False)
    indices = torch.broadcast_tensors(*[term.clamp(0, size - 1) for term, size in pairs])
    if modes.is_eager():
        size = indices[0].numel() * (8 + table.shape[len(terms) :].numel() * table.itemsize)
        algebra.check_fits("an atom that is read at terms", size, indices[0].device)
    return list(indices)


def length(extent: Tensor) -> list[Tensor]:
    return [torch.full((), extent.shape[0], dtype=torch.int64, device=extent.device)]


def graph(owner: int, dims: tuple[int, ...], axis: Tensor, term: Tensor) -> list[Tensor]:
    """The tuples of the indices along these dimensions of a term, and of its value there."""
    key, is_kept = (
        (owner, dims, axis.shape, term.shape, term.device),
        modes.is_eager() and is_plain(term),
    )
    if is_kept and (latest := _graphs.get(key)) and torch.equal(latest.term, term):
        return [latest.tuples]
    indices = torch.meshgrid(
        [torch.arange(n, device=term.device) for n in term.shape], indexing="ij"
    )
    rows = [*[indices[dim] for dim in dims], term.clamp(0, max(axis.shape[0] - 1, 0))]
    tuples = torch.stack(rows).flatten(1).int()
    if is_kept and not torch.is_inference_mode_enabled():
        _graphs.keep(key, _Graph(term.clone(), tuples), tuples.numel())
    return [tuples]


def snapshot(mask: Tensor) -> list[Tensor]:
    """A mask that selects tuples. It is compared here, and so by none of the launches."""
    return [algebra.snapshot(mask) if modes.is_eager() and is_plain(mask) else mask]


def extent(expression: Expression, *tensors: Tensor) -> list[Tensor]:
    """An axis with a place for each tuple."""
    return [operators.extent_of(expression, tensors)]


def listed(expression: Expression, *tensors: Tensor) -> list[Tensor]:
    """The tuples as a relation of their own."""
    return [operators.tuples_of(expression, tensors)]


def columns(expression: Expression, *tensors: Tensor) -> list[Any]:
    """The tuples by variable."""
    found = algebra.tuples_of(expression, tensors).columns
    return [dict(zip(expression.variables, found, strict=True))]


READING_VALUES = (graph, snapshot, extent, listed, columns)  # their results' sizes depend on those
