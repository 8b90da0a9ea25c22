"""A clause in ops: what is reduced over its literals, and how its truth follows from that."""

from collections.abc import Sequence

from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.program import MAXIMUM, MINIMUM, Reducer, Value
from fastfuzzy._logic.connectives import CONNECTIVES, OR

# In the order of Clauses::Logic in csrc/cpu/kernels.h.
_, OR_MAX, OR_LUK = DISJUNCTIONS = (OR, "or max", "or luk")


def reductions(
    b: Builder,
    label: Value,
    negated: Value,
    disjunction: str,
    eps: float,
    negation: str,
    only_falsity: bool,
) -> list[tuple[Value, Reducer]]:
    """Where only the clause's falsity will be read, the product takes a quicker logarithm."""

    def logarithm(falsity: Value, truth: Value) -> Value:
        return b("log", falsity, eps) if only_falsity else b("log_of_pair", falsity, truth, eps)

    opposite = CONNECTIVES[negation].write(b, label, 0.0)
    truth = b("select", negated, opposite, label)
    if disjunction == OR_LUK:
        return [(truth, Reducer())]
    falsity = b.complement(truth)
    if disjunction == OR_MAX:
        return [(truth, Reducer(MAXIMUM)), (falsity, Reducer(MINIMUM))]
    if eps:
        return [(logarithm(falsity, truth), Reducer())]
    # The logarithms leave out the zeros. These are counted, and summed for their gradient.
    zero, one = b("constant", 0), b("constant", 1)
    of_the_rest = logarithm(b.divisor(falsity), b.unless_zero(falsity, truth))
    zeros = [b("select", falsity, zero, each) for each in (one, falsity)]
    return [(value, Reducer()) for value in (of_the_rest, *zeros)]


def truth(b: Builder, reduced: Sequence[Value], disjunction: str) -> Value:
    """A small one keeps its digits, and so does a small complement."""
    first, *others = reduced
    if disjunction == OR_LUK:
        return b("or_luk", first, b("constant", 0))
    if disjunction == OR_MAX:
        # The smaller of the two also tells which literals tie.
        (falsity,) = others
        is_mostly_false = b("gate", falsity, falsity, first, 0.0, 1)
        return b("select", is_mostly_false, first, b("not", falsity))
    falsity = b("exp", first)
    if others:
        count, total = others
        alone = b("select", b("not", count), b("constant", 0), total)
        falsity = b("and", falsity, b("select", count, alone, b("constant", 1)), 0.0)
    return b.complement(falsity)
