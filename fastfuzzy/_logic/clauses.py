"""A clause in ops: what is reduced over its literals, and how its truth follows from that."""

from collections.abc import Sequence

from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.program import MINIMUM, Reducer, Value
from fastfuzzy._logic.connectives import CONNECTIVES, OR

# In the order of Clauses::Logic in csrc/cpu/kernels.h.
_, OR_MAX, OR_LUK = DISJUNCTIONS = (OR, "or max", "or luk")


def reductions(
    b: Builder, label: Value, negated: Value, disjunction: str, eps: float, negation: str
) -> list[tuple[Value, Reducer]]:
    opposite = CONNECTIVES[negation].write(b, label, 0.0)
    if disjunction == OR_LUK:
        return [(b("select", negated, opposite, label), Reducer())]
    falsity = b("select", negated, b.complement(opposite), b.complement(label))
    if disjunction == OR_MAX:
        return [(falsity, Reducer(MINIMUM))]
    if eps:
        return [(b("log", falsity, eps), Reducer())]
    # The logarithms leave out the zeros. These are counted, and summed for their gradient.
    zero, one = b("constant", 0), b("constant", 1)
    zeros = [b("select", falsity, zero, each) for each in (one, falsity)]
    return [(value, Reducer()) for value in (b("log", b.divisor(falsity), 0.0), *zeros)]


def truth(b: Builder, reduced: Sequence[Value], disjunction: str) -> Value:
    first, *zeros = reduced
    if disjunction == OR_LUK:
        return b("or_luk", first, b("constant", 0))
    falsity = first if disjunction == OR_MAX else b("exp", first)
    if zeros:
        count, total = zeros
        alone = b("select", b("not", count), b("constant", 0), total)
        falsity = b("multiply", falsity, b("select", count, alone, b("constant", 1)))
    return b.complement(falsity)
