"""Tells the stock operators, ours and LTNtorch's, from the user's own, and what each one means."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastfuzzy import _checks, _operator_bases, fuzzy_ops
from fastfuzzy._logic.aggregators import LIMITS
from fastfuzzy._logic.connectives import CONNECTIVES
from fastfuzzy._runtime import modes

KINDS = {
    connective.operator: kind for kind, connective in CONNECTIVES.items() if connective.operator
}
POWER_MEANS = ("AggregPMean", "AggregPMeanError")
_SHIFTED = (
    *("AndProd", "OrProbSum", "ImpliesReichenbach", "ImpliesGoguen"),
    *("AggregGeometricMean", *POWER_MEANS),
)


class Stock(NamedTuple):
    name: str  # of the class that the operator behaves as
    library: Any  # that class's module

    def shift(self, operator: Any, stable: bool | None = None) -> float:
        """The operator's epsilon for a call made now."""
        if self.name not in _SHIFTED:
            return 0.0
        return _checks.fixed_shift(operator.stable if stable is None else stable, self.library.eps)

    @property
    def takes_errors(self) -> bool:
        return self.name == "AggregPMeanError"

    def exponent(self, aggregator: Any, p: Any = None) -> Any:
        """Still unchecked."""
        return LIMITS.get(self.name) or (aggregator.p if p is None else p)


# Each stock class, with a `__call__` that does what its name says.
_recognised: list[tuple[type, Callable[..., Any], Stock]] = []


def recognise(library: Any, calls: dict[type, Callable[..., Any]]) -> None:
    """The library's classes, with these calls where there is one, and else with their own."""
    for name in (*KINDS, "Equiv", *POWER_MEANS, *LIMITS):
        if kind := getattr(library, name, None):
            _recognised.append((kind, calls.get(kind, kind.__call__), Stock(name, library)))


recognise(fuzzy_ops, {})
if _operator_bases.ltn is not None:
    recognise(_operator_bases.ltn.fuzzy_ops, {})


@modes.remembered
def _identify(kind: type, call: Any) -> Stock | None:
    for base, base_call, found in _recognised:
        if issubclass(kind, base) and call is base_call:
            return found
    return None


def identify(operator: Any) -> Stock | None:
    """A subclass counts as stock unless it has a `__call__` of its own."""
    kind: Any = type(operator)
    return _identify(kind, kind.__call__)
