"""Tensors whose rows repeat, and are not written out until something reads them.

A hollow tensor has the shape, the strides and the place in autograd's graph that the whole one
would have, but no memory. Whatever touches it fills it, and it then behaves as any other tensor.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn.rows import row_axis
from fastfuzzy._ltn.rows.row_axis import RowAxis

REMEDY = "Call `patch_ltn` without `rowwise=True` for this model"
_WATCHING_GRADIENTS = (
    Tensor.register_hook,
    Tensor.retain_grad,
    Tensor.grad_fn.__get__,  # type: ignore[attr-defined, union-attr, unused-ignore]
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
        return distinct.view(*self.counts, *distinct.shape[1:])

    def tiled(self, distinct: Tensor, axis: RowAxis = row_axis.FIRST) -> Tensor:
        """All the rows, in one contiguous copy."""
        shape = distinct.shape
        if axis != row_axis.FIRST:
            on_the_grid = axis.split(distinct, self.counts).expand(
                axis.split_shape(shape, self.grid)
            )
            return on_the_grid.contiguous().view(axis.shape_for(shape, self.rows))
        _, *features = shape
        if shape[0] == 1:
            return distinct.expand(self.rows, *features).contiguous()
        on_the_grid = self.spread(distinct).expand(*self.grid, *features)
        return on_the_grid.contiguous().view(self.rows, *features)


@dataclasses.dataclass(slots=True)
class Scope:
    """The hollow tensors of one call of a model."""

    has_gradients: bool
    has_whole_rows: bool = False  # some ordinary tensor may depend on the arguments
    made: list["weakref.ref[Hollow]"] = dataclasses.field(default_factory=list)
    filled: list[tuple["Hollow", int | None]] = dataclasses.field(default_factory=list)

    def carry_back_unseen_writes(self) -> None:
        """A write through `.data` or NumPy must reach the distinct rows that backward has saved."""
        for hollow, version in self.filled:
            if torch_internals.version_of(hollow) == version:
                hollow._memory.carry_back()

    def close(self) -> None:
        """Fills what the model has kept, as nothing guards its missing memory from now on."""
        self.has_gradients = False
        for reference in self.made:
            if (hollow := reference()) is not None:
                hollow._fill()
        self.made.clear()
        self.filled.clear()


@dataclasses.dataclass(slots=True)
class Memory:
    """What a hollow tensor shares with its views."""

    distinct: Tensor
    tiling: Tiling
    row_size: int
    scope: Scope
    filled: Tensor | None = None  # [blocks, *grid, row size]
    has_views: bool = False

    def _distinct_on_the_grid(self) -> Tensor:
        flat = self.distinct.data.as_strided((self.distinct.numel(),), (1,))
        return flat.view(-1, *self.tiling.counts, self.row_size)

    def fill(self) -> Tensor:
        if self.filled is None:
            distinct = self._distinct_on_the_grid()
            self.filled = distinct.expand(-1, *self.tiling.grid, -1).contiguous()
            self.scope.has_whole_rows = True
        return self.filled

    def carry_back(self) -> None:
        filled = self.fill()
        first = filled[(slice(None), *map(slice, self.tiling.counts))]
        if not torch.allclose(filled, first, rtol=0, atol=0, equal_nan=True):
            raise RuntimeError(
                "the model wrote different values into equal rows of a tensor, through `.data`, "
                f"NumPy or its address. Backward would not see them. {REMEDY}"
            )
        self._distinct_on_the_grid().copy_(first)


class Hollow(Tensor):
    """Its methods run where `__torch_function__` is switched off."""

    _memory: Memory
    _distinct: Tensor
    _axis: RowAxis
    _history: Any  # the `grad_fn` for which the distinct rows stand in
    _has_memory = False
    _is_bypassed = False  # something was computed from the distinct rows

    def _adopt(self, memory: Memory, distinct: Tensor, axis: RowAxis) -> None:
        self._memory, self._distinct, self._axis = memory, distinct, axis
        self._history = self.grad_fn
        if memory.filled is None:
            memory.scope.made.append(weakref.ref(self))

    def _is_intact(self) -> bool:
        """An autograd Function that returns this tensor gives it another history, unseen."""
        return self._memory.filled is None and self.grad_fn is self._history

    def _viewed(self, view_of: Callable[[Tensor], Any]) -> Any:
        """A hollow view or a tuple of them, or None if one would mix the rows or pick some."""
        memory = self._memory
        with torch_internals.without_torch_dispatch():
            found = view_of(self)
        if found is self:
            return self
        views = found if type(found) is tuple else (found,)
        axes = [row_axis.of_view(view, memory.row_size, memory.tiling.rows) for view in views]
        if None in axes:
            return None
        hollows = tuple(map(self._as_hollow, views, axes))  # type: ignore[arg-type]
        self._is_bypassed = True
        return hollows if found is views else hollows[0]

    def _as_hollow(self, view: Tensor, axis: RowAxis) -> "Hollow":
        memory = self._memory
        rows, count, size = memory.tiling.rows, math.prod(memory.tiling.counts), memory.row_size
        shape = axis.shape_for(view.shape, count)
        if view.is_contiguous() and self.is_contiguous() and view.numel() == self.numel():
            distinct = self._distinct.view(shape)
        else:
            blocks, within = divmod(int(view.storage_offset()), rows * size)
            offset = int(memory.distinct.storage_offset()) + blocks * count * size + within
            strides = row_axis.strides_for(view, axis, size, rows, count)
            distinct = self._distinct.as_strided(shape, strides, offset)
        return self._sharing_memory(view, distinct, axis)

    def _sharing_memory(self, view: Tensor, distinct: Tensor, axis: RowAxis) -> "Hollow":
        with torch_internals.without_torch_dispatch():
            hollow = view.as_subclass(Hollow)
        self._memory.has_views = True
        hollow._adopt(self._memory, distinct, axis)
        return hollow

    def _detached(self) -> "Hollow":
        """Of this class even once it is filled, which `nn.Parameter` insists on."""
        if self._memory.filled is not None:
            self._fill()
        with torch_internals.without_torch_dispatch():
            view = self.detach()
        detached = self._sharing_memory(view, self._distinct.detach(), self._axis)
        detached._has_memory = self._has_memory
        return detached

    def _follow_change(self) -> None:
        """After the distinct rows were changed in place."""
        if self._distinct.requires_grad and torch.is_grad_enabled():
            _stand_for(self, self._distinct, self._memory.tiling, self._axis)
        self._history = self.grad_fn

    def _fill(self) -> None:
        if self._has_memory:
            return
        memory = self._memory
        if memory.filled is None and memory.scope.has_gradients:
            memory.scope.filled.append((self, torch_internals.version_of(self)))
        with torch.inference_mode(self.is_inference()):
            self.data = memory.fill().as_strided(self.shape, self.stride(), self.storage_offset())
        self._has_memory = True

    def _plain(self) -> Tensor:
        """An ordinary view of all of it."""
        self._fill()
        with torch_internals.without_torch_dispatch():
            return self.view_as(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Torch's own would copy the bookkeeping too."""
        with torch_internals.without_torch_function():
            if not self.is_leaf:
                return self._plain().__deepcopy__(memo)  # torch's error
            copied = self._plain().detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copied, copied.requires_grad) if is_parameter else copied

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.without_torch_function():
            return call_on_all_rows(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For callers that go round `__torch_function__`: TorchScript, C++ and autograd itself."""
        with torch_internals.without_torch_function(), torch_internals.without_torch_dispatch():
            replaced((args, kwargs), cls._fill)
            return func(*args, **(kwargs or {}))


def repeating(distinct: Tensor, tiling: Tiling, axis: RowAxis, scope: Scope) -> Tensor:
    """All the rows, hollow unless none repeats. The distinct ones must be nobody else's."""
    if tiling.grid == tiling.counts:
        scope.has_whole_rows = True
        return distinct
    if not distinct.numel():
        return tiling.tiled(distinct, axis)
    if (size := row_axis.row_size(distinct, axis)) is None:
        return repeating(distinct.contiguous(), tiling, axis, scope)
    rows = math.prod(tiling.grid)
    strides = row_axis.strides_for(distinct, axis, size, math.prod(tiling.counts), rows)
    shape = axis.shape_for(distinct.shape, rows)
    hollow = torch_internals.without_memory(Hollow, shape, strides, distinct)
    if distinct.requires_grad:
        _stand_for(hollow, distinct, tiling, axis)
    hollow._adopt(Memory(distinct, tiling, size, scope), distinct, axis)
    return hollow


def written_out(output: Any) -> Any:
    """A model's output as an ordinary tensor."""
    if type(output) is not Hollow:
        return output
    if not output._is_intact():
        return output._plain()
    output._is_bypassed = True
    return output._memory.tiling.tiled(output._distinct, output._axis)


def call_on_all_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def filled(hollow: Hollow) -> Hollow:
        if hollow._is_bypassed and hollow.requires_grad and func in _WATCHING_GRADIENTS:
            raise RuntimeError(
                "this tensor's repeated rows were computed once, so they have no gradients of "
                f"their own. {REMEDY}, or call the tensor's `retain_grad()` before it is used"
            )
        hollow._fill()
        return hollow

    name = getattr(func, "__name__", "")
    if name == "detach" and args:
        return args[0]._detached()
    is_in_place = name.endswith("_") and not name.endswith("__")
    needs_the_tensor_itself = (
        is_in_place or name in ("__get__", "__set__") or func in _WATCHING_GRADIENTS
    )
    args, kwargs = replaced((args, kwargs), filled if needs_the_tensor_itself else Hollow._plain)
    return func(*args, **kwargs)


def replaced(nest: Any, replace: Callable[[Any], Any], kind: type = Hollow) -> Any:
    """The same lists, tuples and dicts, with something else for each tensor of this kind."""
    if type(nest) in (tuple, list):
        return type(nest)([replaced(item, replace, kind) for item in nest])
    if type(nest) is dict:
        return {key: replaced(item, replace, kind) for key, item in nest.items()}
    return replace(nest) if isinstance(nest, kind) else nest


class _StandFor(torch.autograd.Function):
    """Sends a hollow tensor's gradient to its distinct rows, whatever history it had before."""

    @staticmethod
    def forward(ctx: Any, hollow: Hollow, distinct: Tensor, tiling: Tiling, axis: RowAxis) -> Any:
        ctx.rows = tiling, axis
        ctx.mark_dirty(hollow)
        return hollow

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ((grid, counts), axis), shape = ctx.rows, gradient.shape
        on_the_grid = gradient.reshape(axis.split_shape(shape, grid))
        summed = on_the_grid.sum_to_size(axis.split_shape(shape, counts))
        return None, summed.reshape(axis.shape_for(shape, math.prod(counts))), None, None


_stand_for = torch_internals.direct_apply(_StandFor)
