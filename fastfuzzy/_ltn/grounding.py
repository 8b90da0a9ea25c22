"""Calls a model or a guard as LTNtorch does: on a batch with a row for each grounding."""

import contextlib
import functools
import itertools
import math
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ltn
import torch
from torch import Tensor, nn

from fastfuzzy._ltn import repeated
from fastfuzzy._ltn.hollow import Tiling
from fastfuzzy._runtime import torch_internals
from fastfuzzy._runtime.torch_internals import is_plain

# However few features an individual has, a network is taken to be this wide.
_ASSUMED_WIDTH = 64
_SYMBOLS = (ltn.Variable, ltn.Constant)
# The modules, and the code of the functions, that turned out to need all their rows.
_needing_all_rows: weakref.WeakSet[Any] = weakref.WeakSet()


class _Operand(NamedTuple):
    order: tuple[int, ...] | None  # of its dimensions, if it has several variables
    variables: int
    tiling: Tiling

    def distinct(self, value: Tensor) -> Tensor:
        """A row for each of its own groundings."""
        if self.order is not None:
            return value.permute(self.order).flatten(0, self.variables - 1)
        return value if self.variables else value.unsqueeze(0)


class Batching(NamedTuple):
    """All that follows from the operands' variables and shapes."""

    names: tuple[str, ...]
    grid: tuple[int, ...]
    operands: tuple[_Operand, ...]
    is_worth_sparing: bool


def batching_of(operands: Sequence[Any]) -> Batching | None:
    """None for odd operands, which are left to LTNtorch."""
    forms = []
    for operand in operands:
        if not isinstance(operand, ltn.LTNObject) or not is_plain(value := operand.value):
            return None
        forms.append((value.shape, *operand.free_vars))
    return _batching(*forms)


@functools.lru_cache(maxsize=4096)
def _batching(*forms: tuple[Any, ...]) -> Batching | None:
    sizes: dict[str, int] = {}
    for shape, *names in forms:
        if not len(set(names)) == len(names) <= len(shape):
            return None
        for name, size in zip(names, shape, strict=False):
            if sizes.setdefault(name, size) != size:
                return None
    grid, operands, spared = tuple(sizes.values()), [], 0
    for shape, *names in forms:
        order = [names.index(name) for name in sizes if name in names]
        order += range(len(names), len(shape))
        tiling = Tiling(grid, tuple([sizes[name] if name in names else 1 for name in sizes]))
        operands.append(_Operand(tuple(order) if len(names) > 1 else None, len(names), tiling))
        width = max(math.prod(shape[len(names) :]), _ASSUMED_WIDTH)
        spared = max(spared, tiling.repeats * width)
    is_empty = any(0 in shape for shape, *_ in forms)
    is_worth_sparing = spared > repeated.MIN_SPARED_VALUES and not is_empty
    return Batching(tuple(sizes), grid, tuple(operands), is_worth_sparing)


def call(
    run: Callable[..., Any],
    options: dict[str, Any],
    model: Any,
    operands: Sequence[Any],
    batching: Batching,
) -> Any:
    """What `run` makes of the batches. `model` is the user's code behind it, to be spared rows."""
    pairs = [*zip(operands, batching.operands, strict=True)]
    modules = _modules_that_can_spare_rows(model) if batching.is_worth_sparing else None
    if modules is None or any(itertools.starmap(_is_shared, pairs)):
        return run(*itertools.starmap(_whole, pairs), **options)

    # Code that reads raw memory, or wants each row's own gradient, fails on a hollow tensor.
    restore = _restorer(modules, operands[0].value.device)
    with contextlib.suppress(Exception):
        return repeated.written_out(run(*itertools.starmap(_hollow, pairs), **options))
    restore()
    output = run(*itertools.starmap(_whole, pairs), **options)
    _needing_all_rows.add(_identity(model))
    return output


def _is_shared(operand: Any, form: _Operand) -> bool:
    """LTNtorch hands on a function's result itself. All else it copies, for the model to keep."""
    if isinstance(operand, _SYMBOLS) or operand.value.grad_fn is None:
        return False
    return form.variables == len(form.tiling.grid)


def _whole(operand: Any, form: _Operand) -> Tensor:
    value, (grid, counts) = operand.value, form.tiling
    if counts == grid:
        if _is_shared(operand, form):
            return form.distinct(value)
        return form.distinct(value).clone() if form.variables else torch.unsqueeze_copy(value, 0)
    if not form.variables:
        return value.expand(math.prod(grid), *value.shape).contiguous()
    return form.tiling.tiled(form.distinct(value))


def _hollow(operand: Any, form: _Operand) -> Tensor:
    if not form.tiling.repeats:
        return _whole(operand, form)
    copy = form.distinct(operand.value).clone(memory_format=torch.contiguous_format)
    return repeated.repeating(copy, form.tiling)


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
