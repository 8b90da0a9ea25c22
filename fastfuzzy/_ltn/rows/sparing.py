"""Calls a model on batches whose repeated rows are computed once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn.rows import following, hollow, repeated, row_axis
from fastfuzzy._ltn.rows.hollow import Scope, Tiling

# Following the rows through a model costs about as much as this many multiplications.
_LEAST_WORK = 2**22
# A layer of n weights has about sqrt(n) activations, which take most of a small layer's time.
_WORK_PER_ACTIVATION = 256


def pays(repeated_rows: int, work_per_row: int) -> bool:
    """`work_per_row` is the number of the model's weights."""
    work = work_per_row + _WORK_PER_ACTIVATION * math.isqrt(work_per_row)
    return repeated_rows * work >= _LEAST_WORK and _is_possible()


def call(
    model: Callable[..., Any], batches: Sequence[tuple[Tensor, Tiling]], options: dict[str, Any]
) -> Any:
    """The model's output for all the rows. Each batch is given as its distinct rows."""
    scope = Scope(has_gradients=torch.is_grad_enabled())
    try:
        return _follow(model, batches, options, scope)
    except RuntimeError as error:
        if not torch_internals.is_address_error(error):
            raise
        raise RuntimeError(
            f"the model reads the memory of a tensor whose rows were spared. {hollow.REMEDY}"
        ) from error
    finally:
        with torch_internals.without_torch_function():
            scope.close()


def _follow(
    model: Callable[..., Any],
    batches: Sequence[tuple[Tensor, Tiling]],
    options: dict[str, Any],
    scope: Scope,
) -> Any:
    """Once this has returned, only the hollow tensors that the model has kept are left."""
    with torch_internals.without_torch_function():
        arguments = [
            hollow.repeating(
                distinct.clone(memory_format=torch.contiguous_format), tiling, row_axis.FIRST, scope
            )
            for distinct, tiling in batches
        ]
    with following.diversion, following.Following() as mode:
        output = model(*arguments, **options)
    with torch_internals.without_torch_function():
        if mode.has_exposed_memory:
            scope.carry_back_unseen_writes()
        return hollow.written_out(output)


def _is_possible() -> bool:
    is_compiled = torch_internals.is_inside_compiled_code()
    return torch_internals.CAN_LACK_MEMORY and repeated.can_spare_rows() and not is_compiled
