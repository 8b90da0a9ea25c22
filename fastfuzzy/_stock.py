"""Tells the stock operators, ours and LTNtorch's, from the user's own, and what each one means."""

import sys
from typing import Any, NamedTuple

from fastfuzzy import _checks, fuzzy_ops
from fastfuzzy._base import caches, torch_internals
from fastfuzzy._logic.aggregators import FAMILIES, NO_P, Family
from fastfuzzy._logic.connectives import CONNECTIVES
from fastfuzzy._logic.labels import Connected
from fastfuzzy._ltn_source import edits

KINDS = {
    connective.operator: kind for kind, connective in CONNECTIVES.items() if connective.operator
}


class Stock(NamedTuple):
    name: str  # of the class that the operator behaves as
    library: Any  # that class's module

    def meaning(
        self, connective: Any, stable: bool | None = None, is_settled: bool = False
    ) -> Connected:
        """A connective with its parameters, for a call made now."""
        kind = KINDS[self.name]
        parameters = [
            self._shift(connective, stable) if name == "eps" else float(getattr(connective, name))
            for name in CONNECTIVES[kind].parameters
        ]
        return Connected(kind, tuple(parameters), is_settled)

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    def shift(self, aggregator: Any, stable: bool | None = None) -> float:
        """Its epsilon for a call made now."""
        return self._shift(aggregator, stable) if "stable" in self.family.parameters else 0.0

    def exponent(self, aggregator: Any, p: Any = None) -> Any:
        """Still unchecked."""
        if "p" not in self.family.parameters:
            return NO_P
        return aggregator.p if p is None else p

    def _shift(self, operator: Any, stable: bool | None) -> float:
        return _checks.fixed_shift(operator.stable if stable is None else stable, self.library.eps)


_NAMES = (*KINDS, "Equiv", *FAMILIES)
_OUR_CALLS = {name: getattr(fuzzy_ops, name).__call__ for name in _NAMES}


@torch_internals.constant_when_compiled
def _is_unedited(name: str) -> bool:
    return not edits.affecting(f"fuzzy_ops.{name}.__call__")


@caches.traceable_memo
def _identify(kind: type, call: Any, ltn_ops: Any, *_helpers: Any) -> Stock | None:
    """The helpers only key the cache, so that replacing one brings a new verdict."""
    for name, our_call in _OUR_CALLS.items():
        if issubclass(kind, getattr(fuzzy_ops, name)) and call is our_call:
            return Stock(name, fuzzy_ops)
    for name in _NAMES:
        base = getattr(ltn_ops, name, None)
        is_inherited = isinstance(base, type) and issubclass(kind, base) and call is base.__call__
        if is_inherited and _is_unedited(name):
            return Stock(name, ltn_ops)
    return None


def identify(operator: Any) -> Stock | None:
    """The stock class that an operator behaves as, if any.

    A subclass counts unless it has a `__call__` of its own. An edited class of LTNtorch's does not.
    """
    kind: Any = type(operator)
    ltn_ops = sys.modules.get("ltn.fuzzy_ops")
    return _identify(
        kind,
        kind.__call__,
        ltn_ops,
        getattr(ltn_ops, "pi_0", None),
        getattr(ltn_ops, "pi_1", None),
        getattr(ltn_ops, "check_mask", None),
    )
