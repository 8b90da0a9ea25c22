"""A scalar tensor that is computed when it is first used, so that nested SatAggs can meet."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._runtime.machines import constant


class Promise:
    """A value, and how to compute it."""

    __slots__ = ("_compute", "_keys", "_value", "subject")

    def __init__(self, subject: Any, compute: Callable[[Any], Tensor]) -> None:
        self.subject, self._compute = subject, compute  # the subject is None afterwards
        self._keys = torch_internals.dispatch_keys()

    def value(self) -> Tensor:
        if (subject := self.subject) is not None:
            # It may be asked for deep inside torch, as by `torch.tensor`, with autograd turned off.
            with (
                torch_internals.outside_transforms(),
                torch.inference_mode(False),
                torch_internals.with_dispatch_keys(*self._keys),
                torch_internals.without_saved_tensor_hooks(),
                torch.enable_grad(),
            ):
                self._value, self.subject = self._compute(subject), None
        return self._value


class Later(Tensor):
    """Every operation on it is one on its value."""

    promise: Promise

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments, options = _resolved((arguments, options or {}))
        return function(*arguments, **options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments, options = _resolved((arguments, options or {}))
        return function(*arguments, **options)


def _with_values(given: Any) -> Any:
    if isinstance(given, Later):
        return given.promise.value()
    if isinstance(given, (list, tuple)) and not isinstance(given, torch.Size):
        return (list if isinstance(given, list) else tuple)(map(_with_values, given))
    if type(given) is dict:
        return {name: _with_values(each) for name, each in given.items()}
    return given


_resolved = torch_internals.never_compiled(_with_values)


class _Link(torch.autograd.Function):
    """What goes round `__torch_function__` builds on this node, and gets an error, not zeros."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, *_sources: Tensor) -> Tensor:
        # Whatever reads its raw memory, as `other.data = tensor` does, finds no likely number.
        return torch_internals.as_subclass(Later, constant(math.nan, torch.float32, device))

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise RuntimeError(
            "under rowwise=True a SatAgg of ground facts is computed at its first use, which "
            "TorchScript and autograd Functions hide, as in DDP or a backward hook. Give them its "
            "`.clone()`"
        )


_link = torch_internals.direct_apply(_Link)


def later(promise: Promise, device: torch.device, sources: Iterable[Tensor]) -> Tensor:
    """The value will depend on the sources."""
    tensor = _link(device, *sources)
    tensor.promise = promise
    return tensor
