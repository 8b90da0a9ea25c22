"""A call that is just like the latest one needs no more than a test of its tensors."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, is_anomaly_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fastfuzzy._backends.selection import requested
from fastfuzzy._base import caches
from fastfuzzy._base.torch_internals import has_tangents, layout_test
from fastfuzzy._runtime.executables import Executable

_calls: caches.Table[tuple[Callable[..., bool], Any]] = caches.Table(2**14)
_IS_NESTED = operator.attrgetter("is_nested")


def recall(arguments: Any, tensors: Sequence[Any]) -> Any:
    """What was remembered for these arguments and tensors like these, or None."""
    if is_dynamo_compiling() or has_tangents() or is_anomaly_enabled():
        return None
    try:
        found = _calls.get((arguments, len(tensors), requested(), is_grad_enabled()))
        if found is None or any(map(_IS_NESTED, tensors)):  # the test would end the process
            return None
    except (TypeError, AttributeError):  # what has no hash, or is no tensor, was not remembered
        return None
    fits, call = found
    return call if fits(*tensors) else None


def remember(
    arguments: Hashable, tensors: Sequence[Tensor], executable: Executable, call: Any = None
) -> None:
    """For an eager call on plain tensors, which follows from these constants and their layouts.

    `recall` gives the call, or else the executable. Sizes that change at each step are left out.
    """
    template = executable.template
    previous, template.latest = template.latest, executable.signature
    if previous is executable.signature and not executable.is_stepwise:
        key = arguments, len(tensors), requested(), is_grad_enabled()
        _calls.keep(key, (layout_test(tensors), call or executable), template.weight)
