"""Makes a relation's node from what the user gives."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import modes
from fastfuzzy._base.torch_internals import is_plain
from fastfuzzy._formula import bound, quantifiers
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._ir.domain import Names
from fastfuzzy._logic import aggregators, connectives, labels
from fastfuzzy._sparse import algebra, operators
from fastfuzzy._sparse.tuples import MAX_INDEX


def of_indices(indices: Any, names: Names, sizes: Any, name: str | None = None) -> Bound:
    if modes.seems_eager() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # or it could not be trained with later
            return of_indices(indices, names, sizes, name)
    indices = indices if isinstance(indices, Tensor) else torch.as_tensor(indices)
    is_whole = not (
        indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool
    )
    if indices.layout != torch.strided or (indices.numel() and not is_whole):
        raise TypeError(
            f"a relation's indices must be a dense tensor of integers, not {indices.dtype}, "
            f"{indices.layout}. `atom` takes a mask, dense or sparse"
        )
    indices = indices[None] if indices.dim() == len(names) == 1 else indices
    if not names or indices.dim() != 2 or indices.shape[0] != len(names):
        raise ValueError(
            f"a relation over ({', '.join(names)}) needs one or more variables and indices of "
            f"shape [{len(names)}, tuples], but they have {list(indices.shape)}"
        )
    sizes = checked_sizes(sizes, names)
    tuples = operators.checked_copy(indices, names, sizes)
    if modes.is_eager() and is_plain(tuples):
        algebra.relation_tuples(tuples)  # so that the first step is like the others
    extents = [extent(*pair, tuples.device) for pair in zip(names, sizes, strict=True)]
    return bound.over(labels.Relation(), extents, (Binding(tuples, name),))


def picked(values: Bound, hidden: Names, guards: Sequence[Bound]) -> Bound:
    """The values at the one grounding of the hidden variables that the guards allow, or else 0.

    It is a quantifier, and so inside a sparse guard it runs only on that guard's tuples.
    """
    both = labels.Connected(connectives.AND, (0.0,))
    guard = functools.reduce(lambda left, right: bound.over(both, [left, right]), guards)
    greatest = aggregators.FAMILIES["AggregMax"].member(aggregators.NO_P, 0.0)
    choice = quantifiers.Choice(greatest, Binding(aggregators.NO_P))
    return quantifiers.quantified(False, hidden, choice, values, guard)


def extent(name: str, size: int, device: torch.device) -> Bound:
    return bound.atom(Binding(operators.extent(size, device)), (name,), True)


def checked_sizes(sizes: Any, names: Names) -> list[Any]:
    sizes = sizes.tolist() if isinstance(sizes, Tensor) else sizes
    given = list(sizes) if isinstance(sizes, (list, tuple)) else [sizes] * len(names)
    if not all(_checks.is_whole_number(size) for size in given):
        raise TypeError(
            f"a relation's sizes must be an int, or a list or tuple of them, not {sizes!r}"
        )
    found = [
        size if isinstance(size, (int, torch.SymInt)) else operator.index(size) for size in given
    ]
    if len(found) != len(names) or not all(0 <= size <= MAX_INDEX for size in found):
        raise ValueError(
            f"a relation over ({', '.join(names)}) needs {len(names)} sizes from 0 to 2^31 - 1, "
            f"not {sizes!r}"
        )
    return found


def of_sparse_tensor(mask: Tensor, names: Names, name: str | None) -> Bound:
    """It may list a place twice, or with the value False."""
    entries = mask.to_sparse_coo().coalesce()
    listed, *within = entries.values().nonzero().T
    indices = torch.stack([*entries.indices()[:, listed], *within])
    return of_indices(indices, names, mask.shape, name)
