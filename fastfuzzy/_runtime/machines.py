"""A machine's primitives on real tensors. Autograd can follow them, if it is on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import caches, modes
from fastfuzzy._base.torch_internals import is_plain, making_constants
from fastfuzzy._compile.instructions import Lengths, OutOfRangeError, Values
from fastfuzzy._logic import windows
from fastfuzzy._logic.windows import Window
from fastfuzzy._sparse import algebra

# Copying tensors of up to so many values together is quicker for a GPU than a launch for each.
_MOST_POOLED = 2**16
_constants: caches.Table[Tensor] = caches.Table(2**20)


def constant(numbers: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not modes.is_eager():
        return torch.tensor(numbers, dtype=dtype, device=device)
    # Copying numbers to a GPU waits for it, and a CUDA graph cannot hold the copy.
    if (kept := _constants.get(key := (numbers, dtype, device))) is None:
        with making_constants():
            kept = torch.tensor(numbers, dtype=dtype, device=device)
        _constants.keep(key, kept, 64 + kept.numel())
    modes.keep_if_captured(kept)
    return kept


def row_numbers(shape: Sequence[int], indices: Sequence[Tensor]) -> Tensor:
    """One index for the first dimensions of a table, taken together."""
    rows, *others = indices
    for size, index in zip(shape[1:], others, strict=False):
        rows = torch.add(index, rows, alpha=size)
    return rows.reshape(-1)


class OnTensors:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def view(self, tensor: Tensor, window: Window, lengths: Lengths) -> Tensor:
        sizes = {target: like.shape[dim] for target, (like, dim) in lengths.items()}
        return windows.through(window, tensor, sizes)

    def constant(self, numbers: Any, dtype: torch.dtype) -> Tensor:
        return constant(numbers, dtype, self.device)

    def count(self, extent: Tensor) -> Tensor:
        return torch.arange(extent.shape[0], device=extent.device)

    def mask(self, tuples: Tensor, extents: Values) -> Tensor:
        sizes = [extent.shape[0] for extent in extents]
        if modes.is_eager() and not tuples.is_meta:
            shape = " by ".join([f"{size:,}" for size in sizes])
            what = f"a relation is used where it is not sparse, and its dense mask of {shape}"
            algebra.check_fits(what, math.prod(sizes), tuples.device)
        mask = tuples.new_zeros(sizes, dtype=torch.bool)
        return mask.index_put(tuples.unbind(), mask.new_ones(()))

    def convert(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == tensor.dtype:
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor.to(dtype)

    def take(self, table: Tensor, indices: Values) -> Tensor:
        shape = (*indices[0].shape, *table.shape[len(indices) :])
        if 0 in table.shape[: len(indices)]:  # every index is out of range, and reported as such
            return table.sum(tuple(range(len(indices)))).to(table.dtype).expand(shape)
        # Each is the one whose gradient has the same bits each time.
        if not table.is_cpu:
            return table[tuple([index.reshape(-1) for index in indices])].reshape(shape)
        rows = table.flatten(0, len(indices) - 1)
        return rows.index_select(0, row_numbers(table.shape, indices)).reshape(shape)

    def join(self, pieces: Values, rank: int) -> Tensor:
        if all(piece.dim() < rank for piece in pieces):
            return torch.stack([*pieces])
        return torch.cat([piece if piece.dim() == rank else piece[None] for piece in pieces])

    def split(self, tensor: Tensor, lengths: Sequence[int]) -> Values:
        return tensor.split([*lengths])

    def compute(self, function: Callable[..., Values], operands: Values) -> Values:
        return function(*operands)

    compute_learnt = compute

    def verify(self, tensors: Values) -> None:
        """It waits for a GPU once."""
        if not modes.seems_eager():
            return
        is_within = selection.range_check()
        doubtful = [
            each.detach()
            for each in tensors
            if modes.holds_values(each)
            and each.numel()
            and not (each.is_cpu and is_plain(each) and each.is_contiguous() and is_within(each))
        ]
        small = [each.reshape(-1) for each in doubtful if each.numel() <= _MOST_POOLED]
        pooled = [torch.cat(small)] if len(small) > 1 else small
        pooled += [each for each in doubtful if each.numel() > _MOST_POOLED]
        extremes = [extreme for each in pooled for extreme in each.aminmax()]
        if extremes and not all(0 <= extreme <= 1 for extreme in torch.stack(extremes).tolist()):
            raise OutOfRangeError
