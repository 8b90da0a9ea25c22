"""A clause in ops: what is reduced over its literals, and how its truth follows from that."""

from collections.abc import Callable
from typing import NamedTuple

from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.program import MAXIMUM, MINIMUM, Reducer, Value

_Reductions = list[tuple[Value, Reducer]]


class Fold(NamedTuple):
    """A disjunction of any number of literals.

    `reductions` is given a builder, a literal's truth, whether only the clause's falsity will be
    read, and the disjunction's parameters. `truth` is given a builder and what was reduced. A small
    truth keeps its digits, and so does a small complement.
    """

    reductions: Callable[..., _Reductions]
    truth: Callable[..., Value]
    kernel: int | None = None  # its Clauses::Logic, if the kernels for clauses have it


def _logarithms(b: Builder, truth: Value, only_falsity: bool, eps: float) -> _Reductions:
    def logarithm(falsity: Value, truth: Value) -> Value:
        return b("log", falsity, eps) if only_falsity else b("log_of_pair", falsity, truth, eps)

    falsity = b.complement(truth)
    if eps:
        return [(logarithm(falsity, truth), Reducer())]
    # The logarithms leave out the zeros. These are counted, and summed for their gradient.
    zero, one = b("constant", 0), b("constant", 1)
    is_positive = b("gate", one, falsity, zero, 0.0, 1)  # a sum may round to more than 1
    of_the_rest = logarithm(
        b("select", is_positive, falsity, one), b.unless_zero(is_positive, truth)
    )
    zeros = [b("select", is_positive, zero, each) for each in (one, falsity)]
    return [(value, Reducer()) for value in (of_the_rest, *zeros)]


def _from_logarithms(b: Builder, logarithms: Value, *zeros: Value) -> Value:
    falsity = b("exp", logarithms)
    if zeros:
        count, total = zeros
        alone = b("select", b("not", count), b("constant", 0), total)
        falsity = b("and", falsity, b("select", count, alone, b("constant", 1)), 0.0)
    return b.complement(falsity)


def _extremes(b: Builder, truth: Value, _: bool) -> _Reductions:
    return [(truth, Reducer(MAXIMUM)), (b.complement(truth), Reducer(MINIMUM))]


def _from_extremes(b: Builder, truth: Value, falsity: Value) -> Value:
    """The smaller of the two also tells which literals tie."""
    is_mostly_false = b("gate", falsity, falsity, truth, 0.0, 1)
    return b("select", is_mostly_false, truth, b("not", falsity))


PRODUCT = Fold(_logarithms, _from_logarithms, kernel=0)
GODEL = Fold(_extremes, _from_extremes, kernel=1)
LUKASIEWICZ = Fold(
    lambda b, truth, _: [(truth, Reducer())],
    lambda b, total: b("or_luk", total, b("constant", 0)),
    kernel=2,
)
