"""Calls a model or a guard as LTNtorch does: on a batch with a row for each grounding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ltn
import torch
from torch import Tensor

from fastfuzzy._base import caches
from fastfuzzy._base.torch_internals import is_plain
from fastfuzzy._ltn.rows.hollow import Tiling

_SYMBOLS = (ltn.Variable, ltn.Constant)


class Form(NamedTuple):
    """How an operand's values lie among the rows."""

    order: tuple[int, ...] | None  # of its variables, if it has several
    variables: int
    tiling: Tiling

    def distinct(self, value: Tensor) -> Tensor:
        """A row for each of its own groundings."""
        if self.order is not None:
            features = range(self.variables, value.dim())
            return value.permute(*self.order, *features).flatten(0, self.variables - 1)
        return value if self.variables else value.unsqueeze(0)

    def rows(self, value: Tensor) -> Tensor:
        """A row for each grounding of the call. It may be a view."""
        tiling = self.tiling
        if not self.variables:
            return value.expand(tiling.rows, *value.shape)
        distinct = self.distinct(value)
        return distinct if tiling.counts == tiling.grid else tiling.tiled(distinct)


class Batching(NamedTuple):
    """All that follows from the operands' variables and shapes."""

    names: tuple[str, ...]
    grid: tuple[int, ...]
    operands: tuple[Form, ...]
    has_repeats: bool


def batching_of(operands: Sequence[Any]) -> Batching | None:
    """None for odd operands, which are left to LTNtorch."""
    forms = []
    for operand in operands:
        if not isinstance(operand, ltn.LTNObject) or not is_plain(value := operand.value):
            return None
        forms.append((value.shape, *operand.free_vars))
    return batching_for(*forms)


@caches.memo
def batching_for(*forms: tuple[Any, ...]) -> Batching | None:
    """Each operand is given as its shape and then its variables."""
    sizes: dict[str, int] = {}
    for shape, *names in forms:
        if not len(set(names)) == len(names) <= len(shape):
            return None
        for name, size in zip(names, shape, strict=False):
            if sizes.setdefault(name, size) != size:
                return None
    grid, operands = tuple(sizes.values()), []
    for _, *names in forms:
        order = [names.index(name) for name in sizes if name in names]
        tiling = Tiling(grid, tuple([sizes[name] if name in names else 1 for name in sizes]))
        operands.append(Form(tuple(order) if len(names) > 1 else None, len(names), tiling))
    has_repeats = any(operand.tiling.repeats > 0 for operand in operands)
    return Batching(tuple(sizes), grid, tuple(operands), has_repeats)


def all_rows(operands: Sequence[Any], batching: Batching) -> list[Tensor]:
    """The batches that LTNtorch would make."""
    return [*map(_whole, operands, batching.operands)]


def _whole(operand: Any, form: Form) -> Tensor:
    """LTNtorch hands on a function's result itself. All else it copies, for the model to keep."""
    value = operand.value
    if isinstance(operand, _SYMBOLS) or value.grad_fn is None:
        return copied_rows(value, form)
    is_shared = form.variables == len(form.tiling.grid)
    return form.distinct(value) if is_shared else copied_rows(value, form)


def copied_rows(value: Tensor, form: Form) -> Tensor:
    """With LTNtorch's strides, on which `view` and the order of random draws depend."""
    grid, counts = form.tiling
    if not grid and value.is_contiguous():
        return torch.stack((value,))
    if form.variables == len(grid):
        return value.clone() if form.variables == 1 else form.distinct(value.clone())
    if counts == grid:
        return form.distinct(value).clone(memory_format=torch.contiguous_format)
    return form.rows(value).contiguous()


def checked_output(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(f"the model must return a tensor, not {type(output).__name__}")
    return output
