"""Logarithms as sums of terms, which stay apart so that a sum can take its factors one by one."""

import math
from typing import NamedTuple

from fastfuzzy._compile.rewrites.writer import Writer

Terms = tuple[int, ...]


class Sides(NamedTuple):
    truth: Terms
    falsity: Terms

    def swapped(self, is_swapped: bool = True) -> "Sides":
        return Sides(self.falsity, self.truth) if is_swapped else self


def joined(writer: Writer, left: Terms, right: Terms) -> Terms:
    """Shared parts are added up, or a formula that uses a part twice would double."""
    if set(left).isdisjoint(right):
        return left + right
    return (writer.op("add", writer.total(left), writer.total(right)),)


def of_plain(writer: Writer, truth: int, eps: float = 0.0) -> Terms:
    """log(lo(truth)), in plain arithmetic. After a shift, nothing that underflows can matter."""
    return (writer.op("log_of_pair", truth, writer.negation(truth), eps),)


def both_of_plain(writer: Writer, truth: int) -> Sides:
    return Sides(of_plain(writer, truth), of_plain(writer, writer.negation(truth)))


def lowered(writer: Writer, terms: Terms, eps: float) -> Terms:
    """log(hi(truth))"""
    return (writer.total([*terms, writer.number(math.log1p(-eps))]),) if eps else terms


def shifted(writer: Writer, truth: int, sides: Sides, eps: float) -> Sides:
    """Those of lo(truth)."""
    if not eps:
        return sides
    return Sides(of_plain(writer, truth, eps), lowered(writer, sides.falsity, eps))
