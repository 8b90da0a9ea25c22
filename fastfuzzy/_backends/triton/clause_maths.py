"""Clauses as device functions, for the bodies that clause_launch.py writes.

Each place of a tile goes through one clause's literals on one row. csrc/cpu/clause_tile.h has the
same maths. These are gathered inputs, as access.py describes them: `table`, whose stride leads from
a label's truth to its falsity or else is 0, and `literals`, whose stride leads to the next column.
"""

import triton
import triton.language as tl

from fastfuzzy._backends import clauses
from fastfuzzy._backends.triton import maths

PRODUCT, GODEL, LUKASIEWICZ = map(tl.constexpr, range(3))  # a Fold's `kernel`
CLAUSE, LABEL, NEGATED = map(tl.constexpr, (clauses.CLAUSE, clauses.LABEL, clauses.NEGATED))


@triton.jit
def _field(literals, literal, is_literal, COLUMN: tl.constexpr):
    start, _, count = literals
    return tl.load(start + COLUMN * count + literal, is_literal, other=0)


@triton.jit
def _side(table, literals, literal, is_literal, IS_TRUTH: tl.constexpr):
    """A literal's truth or falsity, and whether that is 1 minus what the table holds."""
    rows, is_row, to_falsities = table
    label = _field(literals, literal, is_literal, LABEL)
    is_labels_falsity = (_field(literals, literal, is_literal, NEGATED) != 0) == IS_TRUTH
    column = label + tl.where(is_labels_falsity, to_falsities, 0)
    held = tl.load(rows + column, is_row & is_literal, other=0)
    is_opposite = tl.where(is_labels_falsity, to_falsities, 1) == 0
    return tl.where(is_opposite, 1 - held, held), is_opposite


@triton.jit
def _zeros(table, first, DTYPE: tl.constexpr):
    return tl.zeros(table[0].shape, DTYPE) + tl.zeros(first.shape, DTYPE)


@triton.jit
def _product(table, literals, first, end, own, shift, OF_TRUTHS: tl.constexpr, DTYPE: tl.constexpr):
    _, slope = shift
    truth = _zeros(table, first, DTYPE)
    falsity, others = truth + 1, truth + 1
    literal, left = first, tl.max(end - first)
    while left > 0:
        is_literal = literal < end
        factor = maths.lo(_side(table, literals, literal, is_literal, False)[0], shift)
        others = tl.where(is_literal & (literal != own), others * factor, others)
        if OF_TRUTHS:  # as a sum of positive terms, so that a small truth keeps its digits
            gain = slope * _side(table, literals, literal, is_literal, True)[0]
            truth = tl.where(is_literal, truth + (1 - truth) * gain, truth)
        else:
            falsity = tl.where(is_literal, falsity * factor, falsity)
        literal += 1
        left -= 1
    return truth if OF_TRUTHS else falsity, others


@triton.jit
def _least_so_far(least, ties, rank, is_literal):
    rank = tl.where(is_literal, rank, float("inf"))
    ties = tl.where(rank < least, 1, tl.where(rank > least, ties, ties + 1))
    return maths.minimum(least, rank), ties


@triton.jit
def _godel(table, literals, first, end, own, OF_TRUTHS: tl.constexpr, DTYPE: tl.constexpr):
    """The truest literal is sought by both sides: small truths' falsities may round alike."""
    falsity_ties = _zeros(table, first, DTYPE)
    truth_ties = falsity_ties
    falsity, minus_truth = falsity_ties + float("inf"), falsity_ties + float("inf")
    literal, left = first, tl.max(end - first)
    while left > 0:
        is_literal = literal < end
        rank = _side(table, literals, literal, is_literal, False)[0]
        falsity, falsity_ties = _least_so_far(falsity, falsity_ties, rank, is_literal)
        rank = 0 - _side(table, literals, literal, is_literal, True)[0]
        minus_truth, truth_ties = _least_so_far(minus_truth, truth_ties, rank, is_literal)
        literal += 1
        left -= 1
    term = tl.where(first < end, 0 - minus_truth if OF_TRUTHS else falsity, 0)
    by_truths = term < 0.5 if OF_TRUTHS else term > 0.5
    is_beaten = tl.where(
        by_truths,
        0 - _side(table, literals, own, first < end, True)[0] > minus_truth,
        _side(table, literals, own, first < end, False)[0] > falsity,
    )
    ties = tl.maximum(tl.where(by_truths, truth_ties, falsity_ties), 1)
    return term, tl.where(is_beaten, 0, maths.divide(tl.full((), 1, DTYPE), ties))


@triton.jit
def _lukasiewicz(table, literals, first, end, OF_TRUTHS: tl.constexpr, DTYPE: tl.constexpr):
    total = _zeros(table, first, DTYPE)
    literal, left = first, tl.max(end - first)
    while left > 0:
        is_literal = literal < end
        total += tl.where(is_literal, _side(table, literals, literal, is_literal, True)[0], 0)
        literal += 1
        left -= 1
    truth = tl.where(total > 1, 1, total)
    share = tl.where(total > 1, 0.0, tl.where(total == 1, 0.5, 1.0))
    return truth if OF_TRUTHS else 1 - truth, share.to(DTYPE)


@triton.jit
def term_and_share(
    table, literals, first, end, own, shift,
    LOGIC: tl.constexpr, OF_TRUTHS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """The clause's term, and the slope of its falsity by the shifted one of the literal `own`.

    Forward drops the share. One function serves both ways, so an extreme is found again exactly.
    """
    if LOGIC == PRODUCT:
        return _product(table, literals, first, end, own, shift, OF_TRUTHS, DTYPE)
    elif LOGIC == GODEL:
        return _godel(table, literals, first, end, own, OF_TRUTHS, DTYPE)
    else:
        return _lukasiewicz(table, literals, first, end, OF_TRUTHS, DTYPE)


@triton.jit
def clause_of(literals, starts, own):
    """The literal's clause, with its first literal and their end. A literal of -1 has none."""
    clause = _field(literals, own, own >= 0, CLAUSE)
    first = tl.load(starts[0] + clause, own >= 0, other=0)
    return clause, first, tl.load(starts[0] + clause + 1, own >= 0, other=0)


@triton.jit
def at_clause(gathered, clause):
    pointers, inside, stride = gathered
    pointers, inside = tl.broadcast(pointers + clause * stride, inside)
    return tl.load(pointers, inside, other=1)


@triton.jit
def by_its_column(by_shifted_falsity, table, literals, own, shift):
    """The gradient by what the table holds for this literal's falsity."""
    _, slope = shift
    _, is_opposite = _side(table, literals, own, own >= 0, False)
    return tl.where(own >= 0, by_shifted_falsity * tl.where(is_opposite, -slope, slope), 0)
