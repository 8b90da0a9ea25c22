"""Counting under Gödel's and Łukasiewicz's logics, which both look only at the largest truths.

Each pass finds the next truth in rank and its ties, so the k-th takes k passes.
"""

from typing import NamedTuple

from fastfuzzy._compile.rewrites.writer import FAR, Quantifier, Writer
from fastfuzzy._logic import connectives, labels


class _Split(NamedTuple):
    """The truths, about the one of some rank. Those that tie with it share its gradient."""

    truth: int  # 0 if there are too few
    up_to_it: int  # the sum of the largest, with this one
    from_it: int  # the sum of the others, with this one


def counted(writer: Writer, whole: Quantifier) -> int | None:
    if whole.counting is None or whole.counting.conjunction == connectives.AND:
        return None
    comparison, number, conjunction, *_ = whole.counting
    op, is_godel, sides = writer.op, conjunction == connectives.AND_MIN, []
    levels = _levels(writer, whole, number + (comparison != labels.AT_LEAST))
    if comparison != labels.AT_MOST and number:
        split = _split(writer, whole, number, levels[number - 1])
        excess = op("add", split.up_to_it, writer.number(1 - number))
        sides.append(split.truth if is_godel else op("and_luk", excess, writer.number(1)))
    if comparison != labels.AT_LEAST:
        split = _split(writer, whole, number + 1, levels[number])
        too_many = split.truth if is_godel else op("or_luk", split.from_it, writer.number(0))
        sides.append(writer.negation(too_many))
    if not sides:
        return writer.connected(
            connectives.ONE, [writer.peak(whole.body, whole.bound, whole.guards)]
        )
    found = writer.connected(conjunction, sides) if len(sides) > 1 else sides[0]
    return writer.in_order(found, whole.free)


def _levels(writer: Writer, whole: Quantifier, ranks: int) -> list[int]:
    """For each rank the truth that has it, or where the truths run out, one far below them."""
    op, far, levels = writer.op, writer.number(-FAR), []  # type: ignore[var-annotated]
    truth, reached = op("detach", whole.body), writer.number(0)
    for rank in range(1, ranks + 1):
        rest = op("select", writer.is_above(levels[-1], truth), truth, far) if levels else truth
        peak, ties = [
            op("detach", each) for each in writer.maximum(rest, whole.bound, whole.guards)
        ]
        if levels:
            stays = writer.is_above(reached, writer.number(rank), or_equal=True)
            peak = writer.stored(op("select", stays, levels[-1], peak))
            ties = writer.stored(op("select", stays, reached, op("add", reached, ties)))
        levels.append(peak)
        reached = ties
    return levels


def _split(writer: Writer, whole: Quantifier, rank: int, level: int) -> _Split:
    op, truth, one = writer.op, whole.body, writer.number(1)

    def in_three(value: int) -> list[int]:
        """Where the truth is above the level, at it and below it."""
        ties = writer.where_above(writer.where_above(value, truth, level, True), level, truth, True)
        return [
            writer.where_above(value, truth, level),
            ties,
            writer.where_above(value, level, truth),
        ]

    sums = writer.sums([*in_three(truth), *in_three(one)[:2]], whole.bound, whole.guards)
    above, tied, below, count_above, count_tied = sums
    mean = op("divide", tied, writer.divisor(count_tied))
    taken = writer.less(writer.number(rank), count_above)  # of the ties
    others = op("add", writer.less(count_tied, taken), one)
    return _Split(
        mean,
        op("add", above, op("multiply", taken, mean)),
        op("add", below, op("multiply", others, mean)),
    )
