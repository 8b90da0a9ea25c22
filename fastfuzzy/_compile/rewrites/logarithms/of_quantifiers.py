"""The logarithms of a quantifier, from those of its body.

An aggregator is simple on one side only. The other side is 1 minus that, until it grows too small
for the first to tell. From there on it is the sum or the mean of the terms' own other sides.
"""

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile.rewrites import weights
from fastfuzzy._compile.rewrites.logarithms import terms
from fastfuzzy._compile.rewrites.logarithms.terms import Sides, Terms
from fastfuzzy._compile.rewrites.writer import FAR, Quantifier, Writer
from fastfuzzy._ir.program import EXP_OF_MEAN, LOG_SUM, MAXIMUM, MINIMUM, POWER_MEAN
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.aggregators import COUNTING, PRODUCT, SUM_OF_TRUTHS, Aggregator

_TINY = -35  # a logarithm, below which a number's square is nothing beside it even in float64
_LARGEST_EXPONENT = 60
# After so many nested sums a partial result is brought back to about 0, where floats are finest.
_MOST_NESTED = 6


class Aggregation:
    def __init__(self, writer: Writer, place: int, whole: Quantifier, body: Sides) -> None:
        """With weights, the body of `whole` hides what they leave out."""
        self.writer, self.op, self.place, self.whole, self.body = (
            writer,
            writer.op,
            place,
            whole,
            body,
        )
        self.weight = None if whole.weights is None else weights.sound(writer, whole.weights)
        self.over = whole.bound, whole.guards, whole.bindings

    def sides(self) -> Sides:
        reducer, of_errors, eps, _ = self.whole.aggregator
        if reducer == SUM_OF_TRUTHS:
            return self._sum()
        if reducer == COUNTING:
            return self._count()
        writer = self.writer
        term, sides = writer.negation(self.whole.body, of_errors), self.body.swapped(of_errors)
        if reducer in (MAXIMUM, MINIMUM):
            if self.whole.is_wide and _is_shifted(writer, self.whole.body):
                return terms.both_of_plain(writer, self.place)  # only plain truths come apart
            return self._shifted_extreme(sides).swapped(of_errors)
        own, other = map(writer.total, terms.shifted(writer, term, sides, eps))
        mean = {POWER_MEAN: self._power_mean, EXP_OF_MEAN: self._geometric, PRODUCT: self._product}
        return mean[reducer](own, other).swapped(of_errors)

    def _plain_root(self) -> int:
        """After a shift it cannot underflow, and so keeps the quickest plan."""
        root = self.writer.negation(self.place, self.whole.aggregator.of_errors)
        return self.writer.total(terms.of_plain(self.writer, root))

    def _size(self, value: int) -> int:
        """The number of groundings or their weight, given any value that has their variables."""
        return self._weighted_sum(self.writer.connected(connectives.ONE, [value]))

    def _weighted_sum(self, value: int) -> int:
        if self.weight is not None:
            value = self._where_weighted(
                self.op("scale", value, self.weight), self.writer.number(0)
            )
        return self.writer.sum(value, *self.over)

    def _weighted_log_sum(self, value: int) -> int:
        if self.weight is not None:
            value = self.op("add", value, self.op("log", self.weight, 0.0))
            value = self._where_weighted(value, self.writer.never())
        return self.writer.log_sum(value, *self.over)

    def _where_weighted(self, value: int, otherwise: int) -> int:
        return value if self.weight is None else self.op("select", self.weight, value, otherwise)

    def _sum(self) -> Sides:
        """Factors with none of its variables stay outside, where they cost and round less."""
        writer, (bound, guards, _) = self.writer, self.over
        inside, outside = [], []
        for term in self.body.truth:
            if not writer.has_any(term, bound):
                outside.append(term)
            elif _nesting(writer, term) < _MOST_NESTED:
                inside.append(term)
            else:
                own = tuple([name for name in bound if name in writer.form[term].variables])
                outside.append(peak := writer.peak(writer.at_least(term, -FAR), own, ()))
                inside.append(writer.less(term, peak))
        if guards:  # which may hide a NaN
            unchecked = [
                each
                for each in outside
                if not _is_a_peak(writer, each) and writer.may_hold_nan(each)
            ]
            inside, outside = (
                inside + unchecked,
                [each for each in outside if each not in unchecked],
            )
        truth = (*outside, writer.log_sum(writer.total(inside), bound, guards))
        return Sides(truth, (self.op("log_not", writer.total(truth)),))

    def _count(self) -> Sides:
        writer, counting = self.writer, self.whole.counting
        assert counting is not None
        both = writer.connected(connectives.ONE_OF, [*map(writer.total, self.body)], 0)
        found = [
            writer.quantified(
                self.whole._replace(body=both, counting=counting._replace(logarithm=n))
            )
            for n in (0, 1)
        ]
        return Sides((found[0],), (found[1],))

    def _shifted_extreme(self, sides: Sides) -> Sides:
        writer, root, eps = self.writer, self._extreme(sides), self.whole.aggregator.eps
        if not eps:
            return root
        falsity = writer.total(terms.lowered(writer, root.falsity, eps))
        if not self.whole.empty_term:  # no groundings give 0, with no shift
            is_zero = writer.is_above(writer.number(-FAR), self._plain_root())
            falsity = self.op("select", is_zero, writer.number(0), falsity)
        return Sides((self._plain_root(),), (falsity,))

    def _extreme(self, sides: Sides) -> Sides:
        """Of the unshifted terms. Only the side that is a product can be taken apart."""
        reducer, is_true_if_empty = self.whole.aggregator.reducer, self.whole.empty_term == 1
        opposite = MINIMUM if reducer == MAXIMUM else MAXIMUM
        truth = self._extreme_of(sides.truth, reducer, is_true_if_empty)
        falsity = self._extreme_of(sides.falsity, opposite, not is_true_if_empty)
        if self.whole.is_wide:
            if len(sides.truth) > len(sides.falsity):
                falsity = self.op("log_not", truth)
            elif len(sides.truth) < len(sides.falsity):
                truth = self.op("log_not", falsity)
        return Sides((truth,), (falsity,))

    def _extreme_of(self, factors: Terms, reducer: str, is_true_if_empty: bool) -> int:
        """A sparse pass finds no infinite peak, so a far number stands in for it."""
        writer = self.writer
        body = writer.total([writer.at_least(each, -FAR) for each in factors])
        aggregator = Aggregator(reducer, False, 0.0, 0 if is_true_if_empty else -FAR)
        found = writer.quantified(self.whole._replace(aggregator=aggregator, body=body))
        return self.op(
            "select", writer.is_above(found, writer.number(-FAR // 2)), found, writer.never()
        )

    def _product(self, own: int, other: int) -> Sides:
        total = self._weighted_sum(own)
        falsity = self._other_side(
            self._weighted_log_sum(other), self._weighted_sum(self._refined(own, other))
        )
        return Sides((total,), (falsity,))

    def _geometric(self, own: int, other: int) -> Sides:
        op, writer, size = self.op, self.writer, self._size(own)
        share = op("divide", writer.number(1), writer.divisor(size))
        root = op("scale", self._weighted_sum(own), share)
        refined = op("scale", self._weighted_sum(self._refined(own, other)), share)
        falsity = self._other_side(self._log_mean(other, size), refined)
        return Sides((self._or_empty(root, size, 1),), (self._or_empty(falsity, size, 0),))

    def _power_mean(self, own: int, other: int) -> Sides:
        op, writer, p, size = self.op, self.writer, self.op("p"), self._size(own)
        inverse, half = op("divide", writer.number(1), p), writer.number(0.5)
        if self.whole.aggregator.eps:
            root = self._plain_root()
        else:
            root = op("scale", self._log_mean(op("scale", own, p), size), inverse)
            root = writer.stored(self._or_empty(root, size, 1), self.whole.bindings)
        # Near 1, the mean of the powers keeps its digits only as the mean of 1 minus each.
        exponent = op("scale", self._refined(own, other), writer.times(p, -1))
        exponent = writer.times(writer.at_least(exponent, -_LARGEST_EXPONENT), -1)
        gap = op("divide", self._weighted_sum(op("not_exp", exponent)), writer.divisor(size))
        is_near = writer.where_above(writer.is_above(half, gap), gap, writer.times(half, -1))
        (of_powers,) = terms.of_plain(writer, writer.negation(op("select", is_near, gap, half)))
        refined = op("select", is_near, op("scale", of_powers, inverse), root)
        falsity = self._or_empty(self._other_side(self._log_mean(other, size), refined), size, 0)
        return Sides((root,), (writer.stored(falsity, self.whole.bindings),))

    def _log_mean(self, value: int, size: int) -> int:
        writer = self.writer
        return writer.less(self._weighted_log_sum(value), self.op("log", writer.divisor(size), 0.0))

    def _refined(self, own: int, other: int) -> int:
        """A logarithm with all its digits near 0, where the other side knows more.

        Where that side is exactly 0, only this one has a gradient.
        """
        writer = self.writer
        is_near = writer.where_above(writer.is_above(own, other), other, writer.number(-FAR))
        return self.op("select", is_near, self.op("log_not", other), own)

    def _other_side(self, if_tiny: int, refined: int) -> int:
        is_tiny = self.writer.is_above(self.writer.number(_TINY), if_tiny)
        return self.op("select", is_tiny, if_tiny, self.op("log_not", refined))

    def _or_empty(self, value: int, size: int, side: int) -> int:
        """The side is 1 for the root's truth, and 0 for its falsity."""
        is_certain = self.whole.empty_term == side
        if_empty = self.writer.number(0) if is_certain else self.writer.never()
        return self.op("select", size, value, if_empty)


def _is_shifted(writer: Writer, place: int) -> bool:
    while writer.kind(place) == connectives.NOT:
        (place,) = writer.form[place].children
    label = writer.form[place].label
    return isinstance(label, labels.Connected) and not label.is_traced and any(label.parameters)


def _reducer_of(writer: Writer, place: int) -> str | None:
    label = writer.form[place].label
    return (
        label.aggregator.reducer
        if isinstance(label, labels.Quantified) and label.aggregator
        else None
    )


def _is_a_peak(writer: Writer, term: int) -> bool:
    return labels.is_pass(writer.form[term].label) and _reducer_of(writer, term) != LOG_SUM


def _nesting(writer: Writer, term: int) -> int:
    """How many sums have gone into a term since it was last brought back, up to the limit."""
    level = [term]
    for depth in range(_MOST_NESTED):
        sums = [each for each in level if _reducer_of(writer, each) == LOG_SUM]
        if not sums:
            return depth
        level = [
            place
            for each in sums
            for place in post_order(writer.form[each].children[0], lambda p: _addends(writer, p))
        ]
    return _MOST_NESTED


def _addends(writer: Writer, place: int) -> tuple[int, ...]:
    """None for a difference, which is what has been brought back."""
    operands = writer.operands(place) if writer.kind(place) == connectives.of_op("add") else ()
    is_difference = any(writer.kind(each) == connectives.of_op("multiply") for each in operands)
    return () if is_difference else operands
