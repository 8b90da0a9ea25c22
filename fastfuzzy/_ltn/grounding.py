"""Calls a model or a guard as LTNtorch does: on a batch with a row for each grounding."""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ltn
import torch
from torch import Tensor, nn

from fastfuzzy._ltn import inspection, repeated
from fastfuzzy._ltn.hollow import Tiling
from fastfuzzy._runtime import torch_internals
from fastfuzzy._runtime.torch_internals import is_plain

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
    # The operand with the most features is taken to be the one that a network reads.
    repeats: int = 0
    features: int = 0
    positions: int = 0  # of an image or a sequence
    kind: Any = None  # which operand has which variable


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
    grid, operands = tuple(sizes.values()), []
    for shape, *names in forms:
        order = [names.index(name) for name in sizes if name in names]
        order += range(len(names), len(shape))
        tiling = Tiling(grid, tuple([sizes[name] if name in names else 1 for name in sizes]))
        operands.append(_Operand(tuple(order) if len(names) > 1 else None, len(names), tiling))
    batching = Batching(tuple(sizes), grid, tuple(operands))
    if not forms or any(0 in shape for shape, *_ in forms):
        return batching
    individuals = [shape[len(names) :] for shape, *names in forms]
    widest, individual = max(
        zip(operands, individuals, strict=True), key=lambda pair: pair[1].numel()
    )
    return batching._replace(
        repeats=widest.tiling.repeats,
        features=individual.numel(),
        positions=individual[1:].numel(),
        kind=tuple([tuple([name in names for name in sizes]) for _, *names in forms]),
    )


def call(
    run: Callable[..., Any],
    options: dict[str, Any],
    model: Any,
    operands: Sequence[Any],
    batching: Batching,
) -> Any:
    """What `run` makes of the batches. `model` is the user's code behind it, to be spared rows."""
    pairs = [*zip(operands, batching.operands, strict=True)]
    modules = _modules_to_spare(model, batching, pairs) if batching.repeats else None
    if modules is None:
        return run(*itertools.starmap(_whole, pairs), **options)

    # Code that reads raw memory, or wants each row's own gradient, fails on a hollow tensor.
    restore = _restorer(modules, operands[0].value.device)
    with contextlib.suppress(Exception):
        batches = [*itertools.starmap(_hollow, pairs)]
        output = repeated.written_out(run(*batches, **options))
        if not any(map(repeated.was_spared, batches)):
            inspection.costs_of(model).futile.add(batching.kind)
        return output
    restore()
    output = run(*itertools.starmap(_whole, pairs), **options)
    _needing_all_rows.add(inspection.identity(model))
    return output


def _modules_to_spare(model: Any, batching: Batching, pairs: Any) -> list[nn.Module] | None:
    """The modules that the model is seen to use. None if it had better get ordinary tensors."""
    if not inspection.is_inspectable(model):
        return None
    costs = inspection.costs_of(model)
    if not costs.repays(batching.repeats, batching.features, batching.positions):
        return None
    if (
        batching.kind in costs.futile
        or inspection.identity(model) in _needing_all_rows
        or not (torch_internals.CAN_LACK_MEMORY and repeated.can_spare_rows())
        or torch_internals.is_inside_compiled_code()
        or any(itertools.starmap(_is_shared, pairs))  # a change to it could not be undone
    ):
        return None
    modules = inspection.modules_of(model)
    return None if inspection.is_compiled_or_hooked(model, modules) else modules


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
