"""Expands a quantifier's term t^p into a polynomial, for whole p.

Its factors are the subformulas that are no larger than one of their atoms. Truth and falsity are
expanded separately, as T = lo(Ta) lo(Tb) and F = hi(Fa) + lo(Ta) hi(Fb). Every coefficient is then
positive, so nothing in the value cancels however nearly the formula holds.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.program import Value
from fastfuzzy._ir.transforms import AxisSet, factors

# Past these, streaming wins on any grid that fits in time, and planning itself gets slow.
MAX_TERMS = 128
MAX_EXPANDED_STEPS = 32
_TOO_MANY_TERMS = "the expansion has too many terms"


class Factor(NamedTuple):
    """lo(value)"""

    value: Value
    eps: float


Monomial = tuple[tuple[Factor, int], ...]  # sorted, with each factor's power
Polynomial = dict[Monomial, float]


class NoContractionError(Exception):
    """Its message is the reason, for `explain`."""


def _collect(terms: Iterator[tuple[Monomial, float]]) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in terms:
        if coefficient:
            total[monomial] = total.get(monomial, 0.0) + coefficient
        if len(total) > MAX_TERMS:
            raise NoContractionError(_TOO_MANY_TERMS)
    return total


def _weighted_sum(*parts: tuple[float, Polynomial]) -> Polynomial:
    return _collect((m, weight * c) for weight, part in parts for m, c in part.items())


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collect(
        (tuple(sorted((Counter(dict(m)) + Counter(dict(n))).items())), c * d)
        for m, c in a.items()
        for n, d in b.items()
    )


def expand(b: Builder, root: Factor, p: int, conditions: Sequence[AxisSet]) -> Polynomial:
    """lo(root)^p, given each condition's axes. The builder gains the falsities that it needs."""
    if len(b.steps) - len(factors(b, conditions)) > MAX_EXPANDED_STEPS:
        raise NoContractionError(_TOO_MANY_TERMS)
    b.complement(root.value)
    is_factor = factors(b, conditions)

    @functools.cache
    def lo(value: Value, eps: float) -> Polynomial:
        if value in is_factor:
            return {((Factor(value, eps), 1),): 1.0}
        op, arguments, parameters = b.steps[value]
        if op not in ("and", "or"):
            raise NoContractionError("only the product connectives are polynomials")
        (u, v), (own_eps,) = arguments, parameters
        if op == "and":
            exact = _times(lo(u, own_eps), lo(v, own_eps))
        else:
            second = _times(lo(b.complement(u), own_eps), lo(v, 0.0))
            exact = _weighted_sum((1 - own_eps, lo(u, 0.0)), (1 - own_eps, second))
        return _weighted_sum((1 - eps, exact), (eps, {(): 1.0}))

    power = term = lo(*root)
    for _ in range(p - 1):
        power = _times(power, term)
    return power


def lower_bound(polynomial: Polynomial) -> float:
    """For truth values in [0, 1], where each factor is at least its eps."""
    return sum(c * math.prod(f.eps**k for f, k in monomial) for monomial, c in polynomial.items())
