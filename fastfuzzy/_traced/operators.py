"""The operators that `connective` makes. Pickles name these classes and their attributes."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from fastfuzzy import _checks, _functional
from fastfuzzy._base import modes
from fastfuzzy._functional import Truth
from fastfuzzy._logic import connectives
from fastfuzzy._logic.connectives import NEGATION, ROLES, Trace
from fastfuzzy._logic.labels import Connected
from fastfuzzy._operator_bases import BinaryConnectiveOperator, UnaryConnectiveOperator
from fastfuzzy._traced import tracing

_ROLES = dict(zip(("not", "and", "or", "implies"), ROLES, strict=True))


class Traced:
    """Each parameter is an attribute, which is read at each call."""

    _role: str
    _parameters: tuple[str, ...]
    _trace: tuple[Any, ...]  # the fields of a Trace
    _title: str
    _range = -math.inf, math.inf  # of each parameter

    def _meaning(self, stable: bool | None = None, is_settled: bool = False) -> Connected:
        return Connected(connectives.traced(self._role), self._trace, is_settled)

    def _values(self) -> list[Any]:
        """Numbers and tensors. A tensor's value is checked where that takes no wait."""
        return [self._checked(name, getattr(self, name)) for name in self._parameters]

    def _checked(self, name: str, value: Any) -> Any:
        number = value
        if isinstance(value, Tensor):
            if value.numel() != 1 or value.is_complex():
                found = f"{value.dtype} of shape {tuple(value.shape)}"
                raise ValueError(f"{name} must be one real number, not {found}")
            if not (modes.seems_eager() and value.is_cpu and modes.holds_values(value)):
                return value
            number = value.item()
        elif isinstance(value, bool) or not isinstance(value, (int, float, Real)):
            raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}")
        least, most = self._range
        if modes.seems_eager() and not (math.isfinite(number) and least <= number <= most):
            allowed = f"from {least:g} to {most:g}" if math.isfinite(least) else "finite"
            raise ValueError(f"{name} of {self._title} must be {allowed}, not {number}")
        return value

    def __repr__(self) -> str:
        listed = ", ".join([f"{name}={getattr(self, name)!s}" for name in self._parameters])
        return f"{self._title}({listed})"


class Unary(Traced, UnaryConnectiveOperator):
    def __call__(self, x: Truth) -> Tensor:
        operands = _checks.checked_operands(x, x)[:1]
        return _functional.traced_connective(self._meaning(), operands, self._values())


class Binary(Traced, BinaryConnectiveOperator):
    def __call__(self, x: Truth, y: Truth, stable: bool | None = None) -> Tensor:
        operands = _checks.checked_operands(x, y)
        return _functional.traced_connective(self._meaning(stable), operands, self._values())


def is_traced(operator: Any) -> bool:
    """A subclass counts unless it has a `__call__` of its own."""
    kind: Any = type(operator)
    return isinstance(operator, Traced) and kind.__call__ in (Unary.__call__, Binary.__call__)


def connective(function: Callable[..., Tensor], role: str, **parameters: float | Tensor) -> Any:
    """An operator for `Logic` that is fused as the stock ones are.

    `role` is "not", "and", "or" or "implies". `function` gets one or two operands and then the
    parameters by name, and is elementwise torch arithmetic on those. It runs once, now. Each
    parameter becomes an attribute: a number that may be changed, or a tensor that may be learnt.
    """
    if not callable(function):
        raise TypeError(f"a connective is made from a function, not {type(function).__name__}")
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"role must be one of {', '.join(map(repr, _ROLES))}, not {role!r}")
    if private := [name for name in parameters if name.startswith("_")]:
        raise ValueError(
            f"a parameter's name cannot start with an underscore, as {private[0]!r} does"
        )
    operator = Unary() if _ROLES[role] == NEGATION else Binary()
    operator._title = getattr(function, "__name__", type(function).__name__).strip("<>")
    operator._role, operator._parameters = _ROLES[role], (*parameters,)
    vars(operator).update(parameters)
    operator._values()
    found: Trace = tracing.trace(function, 1 if role == "not" else 2, operator._parameters)
    operator._trace = (*found,)
    return operator
