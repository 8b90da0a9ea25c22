"""What can be seen of a model without running it: its modules, its code, and what a row costs."""

import contextlib
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import ltn
from torch import nn

from fastfuzzy._base import torch_internals

# So many multiplications in a matrix product take as long as one activation does.
WEIGHTS_PER_ACTIVATION = 512
# Code with these writes where autograd cannot see, or wants each row's own gradient.
_NAMES_THAT_NEED_ALL_ROWS = frozenset(
    ("data", "data_ptr", "numpy", "grad", "grad_fn", "backward", "retain_grad", "register_hook")
)
_TRUSTED_PACKAGES = frozenset(("torch", "ltn", "fastfuzzy", "numpy", *sys.stdlib_module_names))
_LONGEST_SEARCHED_COLLECTION = 64


class Weights(NamedTuple):
    """In activations."""

    layers: int
    per_row: int  # of the dense layers
    per_position: int  # of the convolutions


_weights: weakref.WeakKeyDictionary[Any, Weights] = weakref.WeakKeyDictionary()
_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def weights_of(model: Any) -> Weights | None:
    """None for a model that cannot be looked into, or whose sizes are not yet known."""
    if not isinstance(model, (nn.Module, types.FunctionType)) or type(model).__hash__ is None:
        return None
    if (known := _weights.get(model)) is not None:
        return known
    layers = per_row = per_position = 0
    for module in modules_of(model):
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            return None
        for weight in module.parameters(recurse=False):
            layers += weight.dim() > 1
            if isinstance(module, nn.Embedding):
                per_row += module.embedding_dim
            elif weight.dim() == 2:
                per_row += len(weight) + weight.numel() // WEIGHTS_PER_ACTIVATION
            elif weight.dim() > 2:
                per_position += len(weight)
    return _weights.setdefault(model, Weights(layers, per_row, per_position))


def _function_of(model: Any) -> Any:
    return model.func if type(model) is ltn.core.LambdaModel else model


def identity(model: Any) -> Any:
    """A lambda is often made anew at each step, but its code stays."""
    function = _function_of(model)
    return getattr(function, "__code__", function)


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*inner)


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """Its globals and closure, with what it may take out of them."""
    names = _names_in(function.__code__)
    found = [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            found.append(cell.cell_contents)
    for thing in found:
        yield thing
        if type(thing) in (dict, list, tuple):
            if len(thing) <= _LONGEST_SEARCHED_COLLECTION:
                yield from thing.values() if type(thing) is dict else thing
        elif not _is_trusted(thing):
            attributes = getattr(thing, "__dict__", {})
            yield from [attributes[name] for name in sorted(names & attributes.keys())]


def _is_trusted(thing: Any) -> bool:
    if isinstance(thing, types.ModuleType):
        home = thing.__name__
    else:
        home = (thing if isinstance(thing, (type, types.FunctionType)) else type(thing)).__module__
    return str(home).partition(".")[0] in _TRUSTED_PACKAGES


def modules_of(model: Any) -> list[nn.Module]:
    """Its own, and those that a function names."""
    function = _function_of(model)
    named = _named_by(function) if isinstance(function, types.FunctionType) else ()
    roots = [each for each in (model, *named) if isinstance(each, nn.Module)]
    return [*dict.fromkeys([module for root in roots for module in root.modules()])]


def needs_all_rows(model: Any) -> bool:
    """Whether any of the user's code within reach is compiled, or has a telling name in it."""
    if model not in _verdicts:
        _verdicts[model] = _search(model)
    return _verdicts[model]


def _search(model: Any) -> bool:
    pending, seen = [_function_of(model), *modules_of(model)], {}
    while pending:
        thing = pending.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if torch_internals.is_compiled_or_hooked(thing):
            return True
        if _is_trusted(thing):
            continue
        if isinstance(thing, types.FunctionType):
            if _names_in(thing.__code__) & _NAMES_THAT_NEED_ALL_ROWS:
                return True
            pending += _named_by(thing)
        elif isinstance(thing, nn.Module):
            pending += [type(thing), *filter(callable, vars(thing).values())]
        elif isinstance(thing, type):
            pending += [*thing.__bases__, *_methods_behind_forward(thing)]
    return False


def _methods_behind_forward(kind: type) -> list[Any]:
    """Others often fill weights through `.data`, or train the model."""
    methods = {name: getattr(each, "__func__", each) for name, each in vars(kind).items()}
    pending, found = ["forward", "__call__"], []
    while pending:
        if isinstance(method := methods.pop(pending.pop(), None), types.FunctionType):
            found.append(method)
            pending += _names_in(method.__code__)
    return found
