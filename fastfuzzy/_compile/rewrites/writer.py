"""What rewrites read a form with, and write the new one with."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile.guards import Guards, Listing
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.program import PEAK, SUM
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.aggregators import Aggregator
from fastfuzzy._logic.form import FormWriter, Subformula


class Quantifier(NamedTuple):
    """A fused one, in its parts. Subformulas are places in the new form."""

    is_universal: bool
    bound: Names
    aggregator: Aggregator
    body: int
    weights: int | None
    guards: tuple[int, ...]  # one or none
    bindings: tuple[int, ...]  # p, if it has one
    free: Names

    @property
    def empty_term(self) -> float:
        """The root, as a truth or as an error, where no grounding counts."""
        return float(self.is_universal != self.aggregator.of_errors)


class Writer(FormWriter):
    def __init__(self, listing: Listing) -> None:
        super().__init__(())
        self.listing, self.guards = listing, Guards(self.form, listing)
        self.notes: list[str] = []

    def quantifier_at(self, place: int) -> Quantifier | None:
        label, children, bindings, free = self.form[place]
        if not isinstance(label, labels.Quantified) or labels.is_pass(label):
            return None
        assert label.aggregator is not None
        body, weights = children[0], None
        if self.form[body].label == labels.WEIGHTED:
            body, weights = self.form[body].children
        parts = body, weights, children[1:], bindings, free
        return Quantifier(label.is_universal, label.bound, label.aggregator, *parts)

    def variables(self, places: Iterable[int | None]) -> Names:
        found = [self.form[place].variables for place in places if place is not None]
        return tuple(dict.fromkeys([name for names in found for name in names]))

    def kind(self, place: int) -> str | None:
        """Of a connective."""
        label = self.form[place].label
        return label.kind if isinstance(label, labels.Connected) else None

    def operands(self, place: int) -> tuple[int, ...]:
        """None below anything but a connective."""
        return self.form[place].children if self.kind(place) else ()

    def conjuncts(self, guards: Sequence[int]) -> list[int]:
        def parts(place: int) -> tuple[int, ...]:
            label, children, _, _ = self.form[place]
            return children if labels.role_of(label) == connectives.CONJUNCTION else ()

        return [place for top in guards for place in post_order(top, parts) if not parts(place)]

    def guard_of(self, conjuncts: Sequence[int]) -> tuple[int, ...]:
        return (self.conjunction(conjuncts),) if conjuncts else ()

    def may_hold_nan(self, top: int) -> bool:
        below = [self.form[place].label for place in post_order(top, self._children)]
        return any(isinstance(each, _TABLES) and not each.in_range for each in below)

    def _children(self, place: int) -> tuple[int, ...]:
        return self.form[place].children

    def op(self, name: str, *operands: Any) -> int:
        """As a `Builder` would write it: the op's arguments, and then its parameters."""
        arity = len(OPS[name].partials)
        return self.add(
            labels.Connected(connectives.of_op(name), operands[arity:]), operands[:arity]
        )

    def number(self, number: float) -> int:
        return self.op("constant", number)

    def times(self, value: int, factor: float) -> int:
        return value if factor == 1 else self.op("multiply", value, self.number(factor))

    def divisor(self, value: int) -> int:
        """1 in place of 0."""
        return self.op("select", value, value, self.number(1))

    def where_above(self, value: int, left: int, right: int, or_equal: bool = False) -> int:
        """The value where left > right or one is NaN, and else 0."""
        return self.op("gate", value, left, right, float(or_equal), 1)

    def scaled_power(self, weight: int, term: int, scale: int) -> int:
        """weight (term / scale)^p"""
        return self.op("power", weight, term, scale, self.op("p"), 0.0, 0)

    def negation(self, place: int, is_negated: bool = True) -> int:
        return self.add(labels.NEGATION, [place]) if is_negated else place

    def conjunction(self, places: Sequence[int]) -> int:
        """With no shift. It suits guards too."""
        first, *others = places
        for other in others:
            first = self.add(labels.Connected(connectives.AND, (0.0,)), [first, other])
        return first

    def quantified(self, quantifier: Quantifier) -> int:
        is_universal, bound, aggregator, body, weights, guards, bindings, _ = quantifier
        body = body if weights is None else self.add(labels.WEIGHTED, [body, weights])
        return self.add(
            labels.Quantified(is_universal, bound, aggregator), [body, *guards], bindings
        )

    def peak(self, value: int, bound: Names, guards: Sequence[int], p: tuple[int, ...] = ()) -> int:
        """The largest value, which passes no gradient."""
        return self._pass(PEAK, value, bound, guards, p)

    def sums(
        self, values: tuple[int, int], bound: Names, guards: Sequence[int], p: tuple[int, ...] = ()
    ) -> list[int]:
        """Both are found in one pass."""
        picks = [self.add(labels.Connected(connectives.PAIR, (n,)), values) for n in (0, 1)]
        return [self._pass(SUM, pick, bound, guards, p) for pick in picks]

    def maximum(self, value: int, bound: Names, guards: Sequence[int]) -> list[int]:
        """With its gradient, and then the number of its ties."""
        picks = [self.add(labels.Connected(connectives.PAIR, (n,)), [value, value]) for n in (0, 1)]
        return [self._pass(PEAK, pick, bound, guards, ()) for pick in picks]

    def stored(self, value: int) -> int:
        return self._pass(SUM, value, (), (), ())

    def in_place_of(self, quantifier: Quantifier, root: int) -> int:
        """The truth, given the root of its terms. That may read p, and gets its order of axes."""
        place = self._pass(SUM, root, (), (), quantifier.bindings)
        label, children, bindings, _ = self.form[place]
        self.form[place] = Subformula(label, children, bindings, quantifier.free)
        return self.negation(place, quantifier.aggregator.of_errors)

    def _pass(
        self, reducer: str, value: int, bound: Names, guards: Sequence[int], p: tuple[int, ...]
    ) -> int:
        label = labels.Quantified(False, bound, Aggregator(reducer, False, 0.0))
        return self.add(label, [value, *guards], p)


_TABLES = (labels.Atom, labels.Picked)
