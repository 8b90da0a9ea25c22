"""Calls a model on batches whose repeated rows are computed once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn import repeated
from fastfuzzy._ltn.hollow import Tiling

# Following the rows through a model costs about as much as this many multiplications.
_LEAST_WORK = 2**16


def pays(repeated_rows: int, work_per_row: int) -> bool:
    return repeated_rows * work_per_row >= _LEAST_WORK and _is_possible()


def call(
    model: Callable[..., Any], batches: Sequence[tuple[Tensor, Tiling]], options: dict[str, Any]
) -> Any:
    """The model's output for all the rows. Each batch is given as its distinct rows."""
    hollows = [
        repeated.repeating(distinct.clone(memory_format=torch.contiguous_format), tiling)
        for distinct, tiling in batches
    ]
    with repeated.following():
        return repeated.written_out(model(*hollows, **options))


def _is_possible() -> bool:
    is_compiled = torch_internals.is_inside_compiled_code()
    return torch_internals.CAN_LACK_MEMORY and repeated.can_spare_rows() and not is_compiled
