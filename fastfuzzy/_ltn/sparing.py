"""Whether a model is given hollow tensors, and what happens if it cannot take them."""

import contextlib
import math
import random
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn import inspection, repeated

# What it costs to follow the rows through a call, and through each function in it. The unit is the
# time of one activation with its gradient, on a CPU.
CALL_COST, FUNCTION_COST = 60_000, 15_000
_FUNCTIONS_PER_LAYER = 2


class Load(NamedTuple):
    """Of the operand with the most features, which is taken to be the one that a network reads."""

    repeats: int
    features: int
    positions: int  # of an image or a sequence
    kind: Hashable  # which operand has which variable


# For each model and kind of call: above how many repeats it has been found to pay.
_break_even: weakref.WeakKeyDictionary[Any, dict[Hashable, float]] = weakref.WeakKeyDictionary()


def _cost(functions: int) -> int:
    return CALL_COST + functions * FUNCTION_COST


def call(
    model: Any,
    load: Load,
    device: torch.device,
    on_hollow_rows: Callable[[], Any],
    on_all_rows: Callable[[], Any],
) -> Any:
    weights = inspection.weights_of(model)
    if weights is None:
        return on_all_rows()
    per_row = load.features + weights.per_row + load.positions * weights.per_position
    if load.repeats * per_row <= _cost(weights.layers * _FUNCTIONS_PER_LAYER) or not _is_possible():
        return on_all_rows()
    break_even, key = _break_even.setdefault(inspection.identity(model), {}), (weights, load.kind)
    if load.repeats <= break_even.get(key, 0) or inspection.needs_all_rows(model):
        return on_all_rows()
    modules = inspection.modules_of(model)
    if any(map(torch_internals.is_compiled_or_hooked, modules)):  # hooks come and go
        return on_all_rows()

    # Code that was out of sight may need all the rows too, and then fails on a hollow tensor.
    restore = _restorer(modules, device)
    with contextlib.suppress(Exception), repeated.following() as tally:
        output = repeated.written_out(on_hollow_rows())
        cost = _cost(tally.functions)
        if tally.spared <= cost:
            break_even[key] = load.repeats * cost / tally.spared if tally.spared else math.inf
        return output
    restore()
    output = on_all_rows()
    break_even[key] = math.inf
    return output


def _is_possible() -> bool:
    is_compiled = torch_internals.is_inside_compiled_code()
    return torch_internals.CAN_LACK_MEMORY and repeated.can_spare_rows() and not is_compiled


def _restorer(modules: list[nn.Module], device: torch.device) -> Callable[[], None]:
    """Puts the global random generators and the training modules' buffers back as they are now."""
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    on_the_device = accelerator and accelerator.get_rng_state(device)
    of_torch, of_numpy, of_python = (
        torch.get_rng_state(),
        numpy.random.get_state(),
        random.getstate(),
    )
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in modules
        if module.training and torch_internals.may_have_buffers(module)
        for name, buffer in module.named_buffers(recurse=False)
    ]

    def restore() -> None:
        torch.set_rng_state(of_torch)
        numpy.random.set_state(of_numpy)
        random.setstate(of_python)
        if accelerator is not None:
            accelerator.set_rng_state(on_the_device, device)
        for module, name, buffer, before in buffers:
            buffer.data.copy_(before)
            setattr(module, name, buffer)

    return restore
