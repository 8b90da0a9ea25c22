"""Tensors whose rows repeat, and are not written out until something reads them.

A hollow tensor has the shape, the strides and the place in autograd's graph that the whole one
would have, but no memory. Whatever touches it fills it, and it then behaves as any other tensor.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals

_WATCHING_GRADIENTS = (
    Tensor.register_hook,
    Tensor.retain_grad,
    torch.autograd.grad,
    torch.autograd.backward,
)


class Tiling(NamedTuple):
    """The rows are a grid's points in order. Along a variable that they ignore, the count is 1."""

    grid: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.grid)

    @property
    def repeats(self) -> int:
        return self.rows - math.prod(self.counts)

    def spread(self, distinct: Tensor) -> Tensor:
        """A view with an axis for each variable, which broadcasts to the grid."""
        return distinct.unflatten(0, self.counts)

    def tiled(self, distinct: Tensor) -> Tensor:
        """All the rows, in one contiguous copy."""
        _, *features = distinct.shape
        if distinct.shape[0] == 1:
            return distinct.expand(self.rows, *features).contiguous()
        on_the_grid = self.spread(distinct).expand(*self.grid, *features)
        return on_the_grid.contiguous().view(self.rows, *features)


@dataclasses.dataclass(slots=True)
class Memory:
    """What a hollow tensor shares with its views."""

    distinct: Tensor
    tiling: Tiling
    filled: Tensor | None = None
    has_views: bool = False
    is_bypassed: bool = False  # something was computed from the distinct rows

    def fill(self) -> Tensor:
        if self.filled is None:
            distinct, tiling = self.distinct.detach(), self.tiling
            filled = distinct.new_empty_strided(*_layout_of_all_rows(distinct, tiling))
            filled.unflatten(0, tiling.grid).copy_(tiling.spread(distinct))
            self.filled = filled
        return self.filled


def _layout_of_all_rows(distinct: Tensor, tiling: Tiling) -> tuple[tuple[int, ...], ...]:
    (_, *features), (_, *strides) = distinct.shape, distinct.stride()
    return (tiling.rows, *features), (math.prod(features), *strides)


class Hollow(Tensor):
    """Its methods run where `__torch_function__` is switched off."""

    _memory: Memory
    _distinct: Tensor
    _history: Any  # the `grad_fn` for which the distinct rows stand in
    _has_memory = False

    @classmethod
    def repeating(cls, distinct: Tensor, tiling: Tiling) -> Any:
        """The distinct rows must each be dense, and be nobody else's."""
        with torch_internals.without_torch_function():
            shape, strides = _layout_of_all_rows(distinct, tiling)
            hollow = torch_internals.without_memory(cls, shape, strides, distinct)
            if distinct.requires_grad:
                _stand_for(hollow, distinct, tiling)
            hollow._adopt(Memory(distinct, tiling), distinct)
        return hollow

    def _adopt(self, memory: Memory, distinct: Tensor) -> None:
        self._memory, self._distinct, self._history = memory, distinct, self.grad_fn

    def _is_intact(self) -> bool:
        """An autograd Function that returns this tensor gives it another history, unseen."""
        return self._memory.filled is None and self.grad_fn is self._history

    def _viewed(self, view_of: Callable[[Tensor], Tensor]) -> Any:
        """A hollow view, or None unless each of its rows lies in the same row of this tensor."""
        with torch_internals.without_torch_dispatch():
            view = view_of(self)
            if view is self:
                return self
            memory = self._memory
            (rows, *_), (row_stride, *_) = _layout_of_all_rows(memory.distinct, memory.tiling)
            if not view.dim() or (view.size(0), view.stride(0)) != (rows, row_stride):
                return None
            hollow = view.as_subclass(type(self))
        shape = len(self._distinct), *view.shape[1:]
        if view.is_contiguous() and self.is_contiguous() and view.numel() == self.numel():
            distinct = self._distinct.view(shape)
        else:
            offset = int(memory.distinct.storage_offset() + view.storage_offset())
            distinct = self._distinct.as_strided(shape, view.stride(), offset)
        memory.has_views = memory.is_bypassed = True
        hollow._adopt(memory, distinct)
        return hollow

    def _follow_change(self) -> None:
        """After the distinct rows were changed in place."""
        if self._distinct.requires_grad and torch.is_grad_enabled():
            _stand_for(self, self._distinct, self._memory.tiling)
        self._adopt(self._memory, self._distinct)

    def _fill(self) -> None:
        if not self._has_memory:
            with torch.inference_mode(self.is_inference()):
                filled = self._memory.fill()
                self.data = filled.as_strided(self.shape, self.stride(), self.storage_offset())
            self._has_memory = True

    def _plain(self) -> Tensor:
        """An ordinary view of all of it."""
        self._fill()
        with torch_internals.without_torch_dispatch():
            return self.view_as(self)

    @classmethod
    def _call_on_all_rows(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def filled(hollow: Hollow) -> Hollow:
            if func in _WATCHING_GRADIENTS and hollow._memory.is_bypassed:
                raise RuntimeError(
                    "this tensor's repeated rows were computed once, so they have no gradients of "
                    "their own. Call its `retain_grad()` before it is used, or pass "
                    "`predicates=False` to `patch_ltn`"
                )
            hollow._fill()
            return hollow

        name = getattr(func, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        needs_the_tensor_itself = (
            is_in_place or name in ("__get__", "__set__") or func in _WATCHING_GRADIENTS
        )
        args, kwargs = replaced((args, kwargs), filled if needs_the_tensor_itself else cls._plain)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For callers that go round `__torch_function__`: TorchScript, C++ and autograd itself."""
        with torch_internals.without_torch_function(), torch_internals.without_torch_dispatch():
            replaced((args, kwargs), cls._fill)
            return func(*args, **(kwargs or {}))


def replaced(nest: Any, replace: Callable[[Any], Any]) -> Any:
    """The same lists, tuples and dicts, with something else for each hollow tensor."""
    if isinstance(nest, Hollow):
        return replace(nest)
    if type(nest) in (tuple, list):
        return type(nest)([replaced(item, replace) for item in nest])
    if type(nest) is dict:
        return {key: replaced(item, replace) for key, item in nest.items()}
    return nest


class _StandFor(torch.autograd.Function):
    """Sends a hollow tensor's gradient to its distinct rows, whatever history it had before."""

    @staticmethod
    def forward(ctx: Any, hollow: Hollow, distinct: Tensor, tiling: Tiling) -> Hollow:
        ctx.tiling = tiling
        ctx.mark_dirty(hollow)
        return hollow

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (grid, counts), (_, *features) = ctx.tiling, gradient.shape
        summed = gradient.reshape(*grid, *features).sum_to_size(*counts, *features)
        return None, summed.reshape(-1, *features), None


_stand_for = torch_internals.direct_apply(_StandFor)
