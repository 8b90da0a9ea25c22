"""Expands a quantifier's term t^p into a polynomial, for whole p.

Its factors are the subformulas that are no larger than one of their atoms. Truth and falsity are
expanded separately, as T = lo(Ta) lo(Tb) and F = hi(Fa) + lo(Ta) hi(Fb). Every coefficient is then
positive, so nothing cancels however nearly the formula holds.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fastfuzzy._backends.program import Body, Gate, Literal

Axes = frozenset[int]

# Past these, streaming wins on any grid that fits in time, and planning itself gets slow.
MAX_TERMS = 128
MAX_EXPANDED_GATES = 16


class Factor(NamedTuple):
    """lo(literal)"""

    literal: Literal
    eps: float


Monomial = tuple[tuple[Factor, int], ...]  # sorted, with each factor's power
Polynomial = dict[Monomial, float]


class TooManyTermsError(Exception):
    pass


def _collect(terms: Iterator[tuple[Monomial, float]]) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in terms:
        if coefficient:
            total[monomial] = total.get(monomial, 0.0) + coefficient
        if len(total) > MAX_TERMS:
            raise TooManyTermsError
    return total


def _weighted_sum(*parts: tuple[float, Polynomial]) -> Polynomial:
    return _collect((m, weight * c) for weight, part in parts for m, c in part.items())


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collect(
        (tuple(sorted((Counter(dict(m)) + Counter(dict(n))).items())), c * d)
        for m, c in a.items()
        for n, d in b.items()
    )


def node_axes(body: Body, atom_axes: tuple[Axes, ...]) -> tuple[list[Axes], list[bool]]:
    """Each node's axes, and whether it is a factor."""
    axes: list[Axes] = []
    is_factor: list[bool] = []
    for node in body.nodes:
        if isinstance(node, Gate):
            a, b = node.left >> 1, node.right >> 1
            axes.append(axes[a] | axes[b])
            is_factor.append(is_factor[a] and is_factor[b] and axes[-1] in (axes[a], axes[b]))
        else:
            axes.append(atom_axes[node])
            is_factor.append(True)
    return axes, is_factor


def expand(body: Body, is_factor: list[bool], root: Factor, p: int) -> Polynomial:
    """lo(root)^p"""
    if is_factor.count(False) > MAX_EXPANDED_GATES:
        raise TooManyTermsError
    known: dict[Factor, Polynomial] = {}

    def lo(literal: Literal, eps: float) -> Polynomial:
        key, gate = Factor(literal, eps), body.nodes[literal >> 1]
        if is_factor[literal >> 1]:
            return {((key, 1),): 1.0}
        if key not in known:
            assert isinstance(gate, Gate)
            left, slope = lo(gate.left, gate.eps), 1 - gate.eps
            if literal & 1:
                second = _times(left, lo(gate.right ^ 1, 0.0))
                value = _weighted_sum((slope, lo(gate.left ^ 1, 0.0)), (slope, second))
            else:
                value = _times(left, lo(gate.right, gate.eps))
            known[key] = _weighted_sum((1 - eps, value), (eps, {(): 1.0}))
        return known[key]

    power = term = lo(*root)
    for _ in range(p - 1):
        power = _times(power, term)
    return power


def lower_bound(polynomial: Polynomial) -> float:
    """For truth values in [0, 1], where each factor is at least its eps."""
    return sum(c * math.prod(f.eps**k for f, k in monomial) for monomial, c in polynomial.items())
