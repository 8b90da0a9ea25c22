"""What can be seen of a model without running it: its modules, and what a row costs it."""

import contextlib
import types
import weakref
from typing import Any, NamedTuple

import ltn
from torch import nn

from fastfuzzy._runtime import torch_internals

# What it costs to follow the rows through a call, and through each layer. The unit is the time
# of one activation with its gradient, on a CPU.
CALL_COST, LAYER_COST = 60_000, 30_000
_WEIGHTS_PER_ACTIVATION = 512


class Costs(NamedTuple):
    layers: int
    per_row: int  # of the dense layers
    per_position: int  # of the convolutions
    futile: set[Any]  # the kinds of call in which no row was spared after all

    def repays(self, repeats: int, features: int, positions: int) -> bool:
        spared = repeats * (features + self.per_row + positions * self.per_position)
        return spared > CALL_COST + self.layers * LAYER_COST


_costs: weakref.WeakKeyDictionary[Any, Costs] = weakref.WeakKeyDictionary()


def costs_of(model: Any) -> Costs:
    if (costs := _costs.get(model)) is None:
        weights = [
            weight
            for module in modules_of(model)
            for weight in module.parameters(recurse=False)
            if not nn.parameter.is_lazy(weight) and weight.dim() > 1
        ]
        dense = [weight for weight in weights if weight.dim() == 2]
        per_row = sum(len(weight) + weight.numel() // _WEIGHTS_PER_ACTIVATION for weight in dense)
        per_position = sum(len(weight) for weight in weights if weight.dim() > 2)
        costs = _costs[model] = Costs(len(weights), per_row, per_position, set())
    return costs


def _function_of(model: Any) -> Any:
    return model.func if type(model) is ltn.core.LambdaModel else model


def is_inspectable(model: Any) -> bool:
    return isinstance(model, (nn.Module, types.FunctionType)) and type(model).__hash__ is not None


def identity(model: Any) -> Any:
    """A lambda is often made anew at each step, but its code stays."""
    function = _function_of(model)
    return getattr(function, "__code__", function)


def _used_by(model: Any) -> list[Any]:
    function = _function_of(model)
    if not isinstance(function, types.FunctionType):
        return [model]
    used = [model, function, *map(function.__globals__.get, function.__code__.co_names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            used.append(cell.cell_contents)
    return used


def modules_of(model: Any) -> list[nn.Module]:
    """Its own, and those that a function names."""
    roots = [each for each in _used_by(model) if isinstance(each, nn.Module)]
    return [*dict.fromkeys([module for root in roots for module in root.modules()])]


def is_compiled_or_hooked(model: Any, modules: list[nn.Module]) -> bool:
    return any(map(torch_internals.is_compiled_or_hooked, [*_used_by(model), *modules]))
