"""What a model can reach: its weights, and the settings that a later run must find as they are.

This decides nothing about rows, which is the user's word. A model that reaches something whose
changes cannot be seen is *opaque*, and its calls run at once.
"""

import contextlib
import dis
import enum
import functools
import itertools
import numbers
import operator
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from fastfuzzy._base import caches, torch_internals

MOST_SETTINGS = 2**10  # besides those of torch's own layers
_LIBRARIES = frozenset(["torch", "numpy", "ltn", "fastfuzzy", *sys.stdlib_module_names])
_UNCHANGING = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum, frozenset),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType),
)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_ABSENT = object()
_GONE = (LookupError, AttributeError, ValueError)  # the last is an empty cell's


class Unwatched:
    """Our own attribute on one of the user's objects."""

    __slots__ = ()


class _Attributes:
    """Those that a class or a Python module has itself, as a mapping."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner).get(name, _ABSENT)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)


class _Cell(_Attributes):
    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)


# A mapping, (a key,) and its earlier value; or a container, None and its earlier contents.
Change = tuple[Any, Any, Any]


class Reach:
    """A *setting* is an attribute, an item or a variable, with the object that it holds now."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.is_opaque = False
        self.has_all_modules = True  # as Python objects
        self.has_batch_norm = False
        self.uses_batch_statistics = False
        self.always_uses_batch_statistics = False  # in `eval()` too
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        _Walk(self).go(model)
        self._filled = [*filter(len, self._containers)]
        self._lengths = [*map(len, self._filled)]
        self._empty = [*itertools.filterfalse(len, self._containers)]
        self.weight_count = sum(map(Tensor.numel, self.tensors))

    def holds(self) -> bool:
        try:
            now = map(operator.getitem, self._holders, self._keys)
            is_same = all(map(operator.is_, now, self._values))
        except _GONE:
            return False
        return is_same and not any(self._empty) and [*map(len, self._filled)] == self._lengths

    def changes(self) -> list[Change]:
        wholes = zip(self._containers, self._contents, strict=True)
        resized = [(each, None, then) for each, then in wholes if len(each) != len(then)]
        covered = {id(container) for container, _, _ in resized}
        settings = zip(self._holders, self._keys, self._values, strict=True)
        return resized + [
            (holder, (key,), value)
            for holder, key, value in settings
            if id(holder) not in covered and _read(holder, key) is not value
        ]


@contextlib.contextmanager
def undone(changes: list[Change]) -> Iterator[None]:
    present = [_swap(*change) for change in changes]
    try:
        yield
    finally:
        for (holder, keys, earlier), later in reversed([*zip(changes, present, strict=True)]):
            after = _contents_of(holder) if keys is None else _read(holder, *keys)
            # A count or a log of calls keeps what was added meanwhile.
            if type(earlier) is type(later) is type(after) is int:
                later += after - earlier
            elif keys is None and isinstance(holder, list):
                later += after[len(earlier) :]
            _swap(holder, keys, later)


def _read(holder: Any, key: Any) -> Any:
    try:
        return holder[key]
    except _GONE:
        return _ABSENT


def _swap(holder: Any, keys: tuple[Any] | None, value: Any) -> Any:
    if keys is None:
        present = _contents_of(holder)
        holder.clear()
        (holder.extend if isinstance(holder, list) else holder.update)(value)
        return present
    present = _read(holder, *keys)
    if value is not _ABSENT:
        holder[keys[0]] = value
    elif present is not _ABSENT:
        del holder[keys[0]]
    return present


def _contents_of(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _home_of(namespace: Any) -> str:
    return namespace.__module__ if isinstance(namespace, type) else namespace.__name__


def _is_a_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


@caches.memo
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset(code.co_names).union(*inner)


@caches.memo
def _imports_in(code: types.CodeType) -> frozenset[str]:
    inner = [_imports_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]
    return frozenset(own).union(*inner)


class _Walk:
    def __init__(self, reach: Reach) -> None:
        self._reach, self._budget = reach, MOST_SETTINGS
        self._seen: dict[int, Any] = {}
        self._ahead: list[Any] = []
        # Of classes and Python modules, only what some code names can matter.
        self._names = {"forward", "__call__"}
        self._namespaces: list[tuple[Any, set[str]]] = []  # with the names that were looked up

    def go(self, model: nn.Module) -> None:
        reach = self._reach
        self._ahead += [model, *torch_internals.HOOKS_OF_ALL_MODULES]
        while self._ahead and self._budget >= 0:
            thing = self._ahead.pop()
            if id(thing) not in self._seen and not isinstance(thing, _UNCHANGING):
                self._seen[id(thing)] = thing
                self._visit(thing)
            if not self._ahead:
                self._look_up_names()
        if self._names & {"batch_norm", "instance_norm"}:
            reach.has_batch_norm = reach.always_uses_batch_statistics = True
        reach.uses_batch_statistics |= reach.always_uses_batch_statistics
        if self._budget < 0:  # so it stays opaque, and no call pays for a look at it all
            reach.is_opaque, reach.has_all_modules = True, False
            reach._holders, reach._keys, reach._values, reach._containers = [], [], [], []
            reach._contents = []

    def _visit(self, thing: Any) -> None:
        if isinstance(thing, Tensor):
            is_plain = torch_internals.is_plain(thing) and not thing.is_quantized
            self._reach.tensors += [thing] * is_plain
            self._reach.is_opaque |= not is_plain or thing.is_conj()
        elif isinstance(thing, nn.Module):
            self._module(thing)
        elif isinstance(thing, (dict, list)):
            self._container(thing)
        elif isinstance(thing, tuple):
            self._budget -= len(thing)
            self._ahead += thing
        elif isinstance(thing, types.FunctionType):
            self._function(thing)
        elif isinstance(thing, (type, types.ModuleType)):
            self._namespace(thing)
        elif (parts := _parts_of(thing)) is not None:
            self._ahead += parts
        elif hasattr(thing, "__dict__") and not _hides_state(type(thing)):
            self._container(vars(thing))
            self._ahead.append(type(thing))
        else:
            self._reach.is_opaque = True

    def _setting(self, holder: Any, key: Any, value: Any) -> None:
        if not isinstance(value, Unwatched):
            self._reach._holders.append(holder)
            self._reach._keys.append(key)
            self._reach._values.append(value)
            self._ahead += [] if value is _ABSENT else [value]

    def _container(self, container: Any, is_counted: bool = True) -> None:
        self._budget -= len(container) * is_counted
        if self._budget < 0:
            return
        self._reach._containers.append(container)
        self._reach._contents.append(_contents_of(container))
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            self._setting(container, key, value)

    def _module(self, module: nn.Module) -> None:
        attributes, reach = vars(module), self._reach
        for name, value in attributes.items():
            if name in torch_internals.READ_BY_A_MODULES_CALL and isinstance(value, dict):
                self._container(value, is_counted=False)
            elif name not in torch_internals.UNREAD_BY_A_MODULES_CALL:
                self._setting(attributes, name, value)
        reach.modules.append(module)
        reach.has_all_modules &= "training" in attributes and not isinstance(module, ScriptModule)
        reach.is_opaque |= attributes.get("max_norm") is not None  # it writes to its weights
        self._ahead.append(type(module))
        if not _is_a_library(type(module).__module__):  # an attribute may come to hide the class's
            reach._containers.append(attributes)
            reach._contents.append(dict(attributes))
        if (is_tracking := attributes.get("track_running_stats")) is not None:
            reach.has_batch_norm = True
            if isinstance(module, _INSTANCE_NORMS):
                reach.uses_batch_statistics |= module.training and is_tracking
            else:
                reach.uses_batch_statistics |= module.training
                reach.always_uses_batch_statistics |= getattr(module, "running_mean", None) is None

    def _function(self, function: types.FunctionType) -> None:
        for cell in map(_Cell, function.__closure__ or ()):
            if (value := _read(cell, "cell_contents")) is not _ABSENT:
                self._setting(cell, "cell_contents", value)
        self._ahead += [function.__defaults__, function.__kwdefaults__]
        if not _is_a_library((variables := function.__globals__).get("__name__")):
            self._container(vars(function))
            self._ahead += map(sys.modules.get, _imports_in(function.__code__))
            self._names |= (names := _names_in(function.__code__))
            for name in names & variables.keys():
                self._setting(variables, name, variables[name])

    def _namespace(self, namespace: Any) -> None:
        if not _is_a_library(_home_of(namespace)):
            self._namespaces.append((namespace, set()))
            self._ahead += namespace.__bases__ if isinstance(namespace, type) else ()

    def _look_up_names(self) -> None:
        for namespace, looked_up in self._namespaces:
            holder = _Attributes(namespace)
            # A class may come to hide an attribute of its base.
            for owner in namespace.__mro__ if isinstance(namespace, type) else [namespace]:
                if not _is_a_library(_home_of(owner)):
                    for name in (self._names - looked_up) & vars(owner).keys():
                        self._setting(holder, name, holder[name])
            looked_up |= self._names


def _parts_of(thing: Any) -> list[Any] | None:
    """What a wrapper holds, or None for anything else."""
    if isinstance(thing, types.MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, types.BuiltinFunctionType):
        return [thing.__self__]
    if isinstance(thing, (staticmethod, classmethod)):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    return [thing()] if isinstance(thing, weakref.ref) else None


@caches.memo
def _hides_state(kind: type) -> bool:
    """Whether an instance may hold more than its `__dict__`, in slots or in C."""
    return kind is not types.SimpleNamespace and kind.__basicsize__ > _Plain.__basicsize__


class _Plain:
    pass
