"""What users give as symbols."""

import operator
import unicodedata
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._formula import bound, evaluate, predicates, relations
from fastfuzzy._formula.api import Formula
from fastfuzzy._formula.bound import Bound
from fastfuzzy._ground.predicates import Predicate

_KINDS = "a tensor, an int, a relation, a predicate or a Formula"


def by_normal_name(given: Mapping[str, Any]) -> dict[str, Any]:
    """Python and the parser both read a micro sign as a Greek mu, and so on. A dict does not."""
    for name in given:
        if not isinstance(name, str):
            raise TypeError(f"a symbol's name must be a string, not {name!r}")
    return {
        name if name.isascii() else unicodedata.normalize("NFKC", name): symbol
        for name, symbol in given.items()
    }


def checked(name: str, given: Any) -> Tensor | int | Bound | Predicate:
    """Of one that is no p."""
    if isinstance(given, Tensor):
        if given.dtype == torch.bool and given.layout != torch.strided:
            axes = bound.axis_names(given.dim())
            return relations.of_sparse_tensor(given, axes, name)
        if given.is_floating_point() or given.is_complex() or given.layout != torch.strided:
            _checks.truth_tensor(given, f"the symbol {name!r}")
        return given
    if isinstance(given, Formula):
        evaluate.check_unchanged(given._bound)
        if not given._bound.node.has_predicate:
            return given._bound
        return predicates.behind(given._bound) or predicates.grounded(given._bound)
    if isinstance(given, (Bound, Predicate)):
        return given
    if isinstance(given, (int, torch.SymInt)) and not isinstance(given, bool):
        return given  # type: ignore[return-value]
    if _checks.is_whole_number(given) and not hasattr(given, "__len__"):
        return operator.index(given)
    hint = (
        ". `torch.as_tensor` makes a tensor"
        if hasattr(given, "__float__") or hasattr(given, "__len__")
        else ""
    )
    hint = ". `predicate` makes one from a model" if callable(given) else hint
    raise TypeError(f"the symbol {name!r} must be {_KINDS}, not {type(given).__name__}{hint}")


def checked_exponent(name: str, given: Any, device: torch.device) -> float | Tensor:
    try:
        return _checks.exponent_for(given, device)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the symbol {name!r} stands in `p=`, and {error}") from None


def common_device(devices: dict[str, torch.device]) -> torch.device:
    """Given each symbol's."""
    first = next(iter(devices), None)
    for name, device in devices.items():
        if device != devices[str(first)]:
            raise ValueError(
                f"the symbols must lie on one device, but {first!r} is on {devices[str(first)]} "
                f"and {name!r} on {device}"
            )
    return torch.device("cpu") if first is None else devices[first]
