"""Calls a model or a guard as LTNtorch does: on a batch with a row for each grounding."""

import contextlib
import math
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ltn
import torch
from torch import Tensor, nn

from fastfuzzy._ltn import repeated, results
from fastfuzzy._ltn.hollow import Tiling
from fastfuzzy._runtime import torch_internals

# However few features an individual has, a network is taken to be this wide.
_ASSUMED_WIDTH = 64
# The modules, and the code of the functions, that turned out to need all their rows.
_needing_all_rows: weakref.WeakSet[Any] = weakref.WeakSet()


def grid_of(operands: Sequence[Any]) -> dict[str, int] | None:
    """The size of each variable. None for odd operands, which are left to LTNtorch."""
    sizes: dict[str, int] = {}
    for operand in operands:
        if not isinstance(operand, ltn.LTNObject):
            return None
        value, names = results.tensor_of(operand), operand.free_vars
        if not torch_internals.is_plain(value) or value.dim() < len(names):
            return None
        if len(names) > 1 and len(set(names)) < len(names):
            return None
        for name, size in zip(names, value.shape, strict=False):
            if sizes.setdefault(name, size) != size:
                return None
    return sizes


def call(
    run: Callable[[list[Tensor]], Any],
    model: Any,
    operands: Sequence[Any],
    sizes: dict[str, int],
    spares_rows: bool = True,
) -> Any:
    """What `run` makes of the operands' batches. `model` is the user's code behind it."""
    grid = tuple(sizes.values())
    batches = [_Batch(operand, sizes, grid) for operand in operands]
    is_worth_it = spares_rows and any(map(_Batch.is_worth_sparing, batches))
    can_be_undone = is_worth_it and not any(batch.is_shared for batch in batches)
    modules = _modules_that_can_spare_rows(model) if can_be_undone else None
    if modules is None:
        return run([batch.whole() for batch in batches])

    # Code that reads raw memory, or wants each row's own gradient, fails on a hollow tensor.
    restore = _restorer(modules, batches[0].distinct.device)
    with contextlib.suppress(Exception):
        return repeated.written_out(run([batch.hollow() for batch in batches]))
    restore()
    output = run([batch.whole() for batch in batches])
    _needing_all_rows.add(_identity(model))
    return output


class _Batch:
    """One operand's rows. The model gets a copy, which it may change or keep."""

    __slots__ = ("distinct", "is_shared", "tiling")

    def __init__(self, operand: Any, sizes: dict[str, int], grid: tuple[int, ...]) -> None:
        value, names = operand.value, operand.free_vars
        # LTNtorch hands on a function's result itself.
        is_symbol = isinstance(operand, (ltn.Variable, ltn.Constant))
        self.is_shared = not is_symbol and value.grad_fn is not None and len(names) == len(sizes)
        if not names:
            value = value.unsqueeze(0)
        elif len(names) > 1:
            order = [names.index(name) for name in sizes if name in names]
            value = value.permute(*order, *range(len(names), value.dim()))
            value = value.flatten(0, len(names) - 1)
        counts = tuple([size if name in names else 1 for name, size in sizes.items()])
        self.distinct, self.tiling = value, Tiling(grid, counts)

    def is_worth_sparing(self) -> bool:
        repeats = self.tiling.repeats
        if repeats <= 0 or not self.distinct.numel():
            return False
        width = max(math.prod(self.distinct.shape[1:]), _ASSUMED_WIDTH)
        return repeats * width >= repeated.MIN_SPARED_VALUES

    def whole(self) -> Tensor:
        if self.tiling.counts != self.tiling.grid:
            return self.tiling.tiled(self.distinct)
        return self.distinct if self.is_shared else self.distinct.clone()

    def hollow(self) -> Tensor:
        if not self.tiling.repeats or not self.distinct.numel():
            return self.whole()
        copy = self.distinct.clone(memory_format=torch.contiguous_format)
        return repeated.repeating(copy, self.tiling)


def _function_of(model: Any) -> Any:
    return model.func if type(model) is ltn.core.LambdaModel else model


def _identity(model: Any) -> Any:
    """A lambda is often made anew at each step, but its code stays."""
    function = _function_of(model)
    return getattr(function, "__code__", function)


def _modules_that_can_spare_rows(model: Any) -> list[nn.Module] | None:
    """The modules that the model is seen to use. None if it had better get ordinary tensors."""
    if not (torch_internals.CAN_LACK_MEMORY and repeated.can_spare_rows()):
        return None
    if torch_internals.is_inside_compiled_code():
        return None
    function = _function_of(model)
    if not isinstance(function, (nn.Module, types.FunctionType)):
        return None
    if _identity(model) in _needing_all_rows:
        return None
    used = [model, *_names_used_by(function)]
    modules = [part for each in used if isinstance(each, nn.Module) for part in each.modules()]
    return None if any(map(torch_internals.is_compiled_or_hooked, [*used, *modules])) else modules


def _names_used_by(function: Any) -> list[Any]:
    if not isinstance(function, types.FunctionType):
        return []
    found = [function, *[function.__globals__.get(name) for name in function.__code__.co_names]]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            found.append(cell.cell_contents)
    return found


def _restorer(modules: list[nn.Module], device: torch.device) -> Callable[[], None]:
    """Puts the random generators and the running statistics back to what they are now."""
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    on_the_host = torch.get_rng_state()
    on_the_device = accelerator and accelerator.get_rng_state(device)
    statistics = [
        (buffer, buffer.clone())
        for module in modules
        if module.training and vars(module).get("track_running_stats")
        for buffer in module.buffers()
    ]

    def restore() -> None:
        torch.set_rng_state(on_the_host)
        if accelerator is not None:
            accelerator.set_rng_state(on_the_device, device)
        for buffer, before in statistics:
            buffer.data.copy_(before)

    return restore
