"""Sends the torch functions and layers that a model calls to their rules, while it runs."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn.rows import layer_rules, repeated, row_rules
from fastfuzzy._ltn.rows.hollow import REMEDY, Hollow, call_on_all_rows, replaced
from fastfuzzy._ltn.rows.row_rules import Kind

_DATA: Any = Tensor.data
_EXPOSING_MEMORY = frozenset(
    {_DATA.__get__, _DATA.__set__, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
    | {Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage}
)
_OURS = frozenset({Hollow, Tensor})


class Following(TorchFunctionMode):
    """A mode, since `buffer.data = activation` never asks the activation's class."""

    has_exposed_memory = False  # so it may have been written to, unseen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EXPOSING_MEMORY:
            self.has_exposed_memory = True
            with torch_internals.without_torch_function():
                replaced(args, Hollow._fill)
        if Hollow not in types:
            return func(*args, **kwargs)
        if torch_internals.is_inside_compiled_code():
            raise RuntimeError(
                f"code that a model compiles as it runs needs all the rows. {REMEDY}"
            )
        with torch_internals.without_torch_function():
            if func in row_rules.RESPELLED and not kwargs:
                func, args = row_rules.RESPELLED[func](*args)
            rules = row_rules.RULES.get(func)
            if rules is not None and rules[0].kind is Kind.LAYOUT:
                return func(*args, **kwargs)
            if rules is not None and _OURS.issuperset(types):
                result = repeated.on_distinct_rows(func, rules, args, kwargs)
                if result is not None:
                    return result
            return call_on_all_rows(func, args, kwargs)

    def call_layer(self, kind: type[nn.Module], args: Any, kwargs: dict[str, Any]) -> Any:
        """The layer runs outside this mode, which it would take for a tensor subclass."""
        forward, rules = _forwards[kind], [layer_rules.RULES[kind]]

        def on_ordinary_rows(*args: Any, **kwargs: Any) -> Any:
            with torch_internals.with_torch_function():  # its weights may be of any class
                return forward(*args, **kwargs)

        self.__exit__(None, None, None)
        try:
            with torch_internals.without_torch_function():
                result = repeated.on_distinct_rows(on_ordinary_rows, rules, args, kwargs)
            if result is not None:
                return result
            if not layer_rules.can_take_hollow_tensors(args[0]):
                with torch_internals.without_torch_function():
                    args, kwargs = replaced((args, kwargs), Hollow._plain)
                return forward(*args, **kwargs)
        finally:
            self.__enter__()
        return forward(*args, **kwargs)

    def call_in_turn(self, module: nn.Sequential, input: Any) -> Any:
        """A Sequential's `forward`, with each stretch of its layers as one operation."""
        parts, rows = [*module], input
        while parts:
            length, result = self._first_stretch(parts, rows)
            rows, parts = (
                (parts[0](rows), parts[1:]) if result is None else (result, parts[length:])
            )
        return rows

    def _first_stretch(self, parts: list[nn.Module], rows: Any) -> tuple[int, Tensor | None]:
        if type(rows) is not Hollow:
            return 0, None
        self.__exit__(None, None, None)
        try:
            with torch_internals.without_torch_function():
                if not (length := layer_rules.stretch_of(parts, rows.dim(), rows._axis.dim)):
                    return 0, None
                run, arguments = layer_rules.in_turn, (rows, parts[:length])
                return length, repeated.on_distinct_rows(run, [layer_rules.STRETCH], arguments, {})
        finally:
            self.__enter__()


def _diverted(kind: type[nn.Module]) -> Callable[..., Any]:
    @functools.wraps(kind.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        mode = torch_internals.top_function_mode()
        if type(mode) is not Following:
            return _forwards[kind](*args, **kwargs)
        if kind is nn.Sequential:
            return mode.call_in_turn(*args, **kwargs)
        return mode.call_layer(kind, args, kwargs)

    return forward


_forwards: dict[type[nn.Module], Callable[..., Any]] = {}  # torch's own
_KINDS: list[type[nn.Module]] = [nn.Sequential, *layer_rules.RULES]
_DIVERTED = {kind: _diverted(kind) for kind in _KINDS}


class _Diversion:
    """What is changed for the whole process, while any thread follows a model.

    Hooks would not do for the layers: they miss keywords or change the choice of kernels.
    Compiled code runs eagerly, since the compiler cannot trace a hollow tensor.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._stance: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                if torch_internals.has_compiler():
                    self._stance = torch.compiler.set_stance("force_eager")
                for kind, diverted in _DIVERTED.items():
                    _forwards[kind], kind.forward = kind.forward, diverted
            self._users += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for kind, forward in _forwards.items():
                    kind.forward = forward
                if self._stance is not None:
                    self._stance.__exit__(*error)
                    self._stance = None


diversion = _Diversion()
