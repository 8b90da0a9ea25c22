"""A scalar tensor that is computed when it is first used, so that nested SatAggs can meet."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fastfuzzy._base import torch_internals


class Promise:
    """Apart from its tensor, so that the tensor's autograd node can hold it without a cycle."""

    __slots__ = ("_compute", "_value", "subject")

    def __init__(self, subject: Any, compute: Callable[[Any], Tensor]) -> None:
        self.subject, self._compute = subject, compute  # the subject is None afterwards

    def value(self) -> Tensor:
        if (subject := self.subject) is not None:
            self._value, self.subject = self._compute(subject), None
        return self._value


class Later(Tensor):
    """Every operation on it is one on its value."""

    promise: Promise

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments, options = _resolved(arguments), _resolved(options or {})
        return function(*arguments, **options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        below = pytree.tree_map_only(Later, lambda each: _resolved(each).detach(), arguments)
        return function(*below, **(options or {}))


@torch_internals.never_compiled
def _resolved(given: Any) -> Any:
    return pytree.tree_map_only(Later, lambda each: each.promise.value(), given)


class _Link(torch.autograd.Function):
    """For what goes round `__torch_function__`, as a Function of the user's own does."""

    @staticmethod
    def forward(ctx: Any, promise: Promise, like: Tensor, _anchor: Tensor) -> Tensor:
        ctx.promise = promise
        tensor = torch_internals.without_memory(Later, (), (), like)
        tensor.promise = promise
        return tensor

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[None, None, None]:
        if (value := ctx.promise.value()).requires_grad:
            value.backward(incoming, retain_graph=True, create_graph=torch.is_grad_enabled())
        return None, None, None


_link = torch_internals.direct_apply(_Link)
with torch_internals.making_constants():
    _ANCHOR = torch.zeros((), requires_grad=True)


def later(promise: Promise, like: Tensor) -> Tensor:
    """With the dtype and the device of another tensor."""
    return _link(promise, like, _ANCHOR)
