"""A set of tuples, with the orders in which kernels go through it."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals

MAX_INDEX = 2**31 - 1  # columns are int32


class Ordering(NamedTuple):
    """The tuples in *segments*, within each of which some columns stay the same."""

    columns: Tensor
    starts: Tensor  # of each segment, and then the end
    extras: dict[Any, Any]  # for a back end to keep what it derives


class Tuples:
    """Distinct ones, as an int32 tensor of [columns, tuples] that nobody changes."""

    def __init__(self, columns: Tensor) -> None:
        self.columns, self.count = columns.contiguous(), columns.shape[1]
        self.limits: list[int] = (
            (columns.amax(1) + 1).tolist() if self.count else [0] * len(columns)
        )
        if self.count and columns.amin() < 0:
            raise RuntimeError("a relation's own copy of its tuples has been overwritten")
        self._orderings: dict[tuple[int, ...], Ordering] = {}
        # By program and shapes: how many points each row has, and which rows have none.
        self.counts: dict[tuple[Any, ...], tuple[Tensor, Tensor | None]] = {}
        # What has been worked out from these tuples, alone or with others.
        self.derived = Derived()

    def ordered_by(self, key: tuple[int, ...]) -> Ordering:
        if key not in self._orderings:
            with torch_internals.making_constants():
                self._orderings[key] = self._sorted(key)
        return self._orderings[key]

    def _sorted(self, key: tuple[int, ...]) -> Ordering:
        columns = self.columns
        if not key:
            return Ordering(columns, torch.tensor([0, self.count], device=columns.device), {})
        keys = keys_of([columns[column] for column in key])
        if (keys[1:] < keys[:-1]).any():
            keys, order = keys.sort(stable=True)
            columns = columns.index_select(1, order)
        _, lengths = keys.unique_consecutive(return_counts=True)
        return Ordering(columns, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), {})


class Derived:
    """A result is kept for as long as all the sets that it comes from are."""

    def __init__(self) -> None:
        self.results: dict[Any, Tuples] = {}
        self._further: weakref.WeakKeyDictionary[object, Derived] = weakref.WeakKeyDictionary()

    def along_with(self, other: object) -> "Derived":
        return self._further.get(other) or self._further.setdefault(other, Derived())


def keys_of(columns: Sequence[Tensor]) -> Tensor:
    """One number for each tuple, in their lexicographic order."""
    keys, *others = columns
    for column in others if len(keys) else ():
        limit = int(column.amax()) + 1
        if (int(keys.amax()) + 1) * limit >= 2**63:
            _, keys = keys.unique(return_inverse=True)
        keys = keys.long() * limit + column
    return keys


def distinct(columns: Tensor) -> Tensor:
    """A sorted copy, with each tuple once."""
    keys, order = keys_of(columns.unbind()).sort()
    is_new = torch.ones_like(keys, dtype=torch.bool)
    is_new[1:] = keys[1:] != keys[:-1]
    return columns.index_select(1, order[is_new]).to(torch.int32)
