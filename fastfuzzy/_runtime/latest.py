"""A call that is just like the latest one needs no more than a test of its tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, is_anomaly_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fastfuzzy._backends.selection import requested
from fastfuzzy._base import caches
from fastfuzzy._base.torch_internals import has_tangents, layout_test
from fastfuzzy._runtime.executables import Executable, weight_of

_calls: caches.Table[tuple[Callable[..., bool], Any]] = caches.Table(2**14)


def recall(arguments: Any, tensors: Sequence[Any]) -> Any:
    """What was remembered for these arguments and tensors like these, or None."""
    if is_dynamo_compiling() or has_tangents() or is_anomaly_enabled():
        return None
    try:
        found = _calls.get((arguments, requested(), is_grad_enabled()))
    except TypeError:  # they cannot be hashed, and so were never remembered
        return None
    return found[1] if found is not None and found[0](*tensors) else None


def remember(
    arguments: Hashable, tensors: Sequence[Tensor], executable: Executable, call: Any
) -> None:
    """For an eager call on plain tensors, which follows from these constants and their layouts."""
    if not executable.is_stepwise:
        key, test = (arguments, requested(), is_grad_enabled()), layout_test(tensors)
        _calls.keep(key, (test, call), weight_of(executable))
