"""What rewrites read a form with, and write the new one with."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile.guards import Guards, Listing
from fastfuzzy._compile.sizes import Shapes, VariableSizes
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.program import LOG_SUM, MAX_AXES, PEAK, SUM
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.aggregators import Aggregator
from fastfuzzy._logic.form import FormWriter

FAR = 2**60  # from any term. `torch.compile(dynamic=True)` would make a symbol of a float
UNSHIFTED_AND = labels.Connected(connectives.AND, (0.0,))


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
    counting: labels.Counting | None = None

    @property
    def is_wide(self) -> bool:
        """Whether it has more variables than one launch can."""
        return len(self.bound) + len(self.free) > MAX_AXES

    @property
    def empty_term(self) -> float:
        """The root, as a truth or as an error, where no grounding counts."""
        if self.aggregator.empty is not None:
            return self.aggregator.empty
        return float(self.is_universal != self.aggregator.of_errors)


class Writer(FormWriter):
    def __init__(self, listing: Listing, shapes: Shapes | None) -> None:
        super().__init__(())
        self.sizes = VariableSizes(self.form, shapes)
        self.has_eliminated = False
        self._unchecked: list[bool] = []  # by place: whether it has such an atom
        self.listing, self.guards = listing, Guards(self.form, listing)
        self.notes: list[str] = []

    def quantifier_at(self, place: int) -> Quantifier | None:
        label, children, bindings, free = self.form[place]
        if not isinstance(label, labels.Quantified) or labels.is_pass(label):
            return None
        if label.aggregator is None or label.ranks is not None:
            return None
        body, weights = children[0], None
        if self.form[body].label == labels.WEIGHTED:
            body, weights = self.form[body].children
        parts = body, weights, children[1:], bindings, free, label.counting
        return Quantifier(label.is_universal, label.bound, label.aggregator, *parts)

    def variables(self, places: Iterable[int | None]) -> Names:
        found = [self.form[place].variables for place in places if place is not None]
        return tuple(dict.fromkeys([name for names in found for name in names]))

    def has_any(self, place: int, names: Names) -> bool:
        return any(name in names for name in self.form[place].variables)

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

    def chain(self, top: int) -> list[int]:
        """The operands of a chain of one connective. A part that stands twice is one of them."""
        label = self.form[top].label
        links = post_order(top, lambda p: self._children(p) if self.form[p].label == label else ())
        uses = Counter([c for p in links if self.form[p].label == label for c in self._children(p)])
        found, pending = [], [*self._children(top)[::-1]]
        while pending:
            place = pending.pop()
            if self.form[place].label == label and uses[place] == 1:
                pending += self._children(place)[::-1]
            else:
                found.append(place)
        return found

    def has_relation(self, places: Sequence[int]) -> bool:
        below = [place for top in places for place in post_order(top, self.operands)]
        return any(isinstance(self.form[place].label, labels.RELATIONS) for place in below)

    def guard_of(self, conjuncts: Sequence[int]) -> tuple[int, ...]:
        return (self.conjunction(conjuncts),) if conjuncts else ()

    def may_hold_nan(self, top: int) -> bool:
        for label, children, _, _ in self.form[len(self._unchecked) : top + 1]:
            is_unchecked = isinstance(label, _TABLES) and not label.in_range
            self._unchecked.append(is_unchecked or any(self._unchecked[c] for c in children))
        return self._unchecked[top]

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

    def never(self) -> int:
        """The logarithm of 0, which no number in a program's text can be."""
        return self.op("log", self.number(0), 0.0)

    def connected(self, kind: str, operands: Sequence[int], *parameters: Any) -> int:
        return self.add(labels.Connected(kind, parameters), operands)

    def in_order(self, value: int, variables: Names) -> int:
        if self.form[value].variables == variables:
            return value
        return self.connected(connectives.IN_ORDER, [value], *variables)

    def total(self, terms: Sequence[int]) -> int:
        first, *others = terms or [self.number(0)]
        for other in others:
            first = self.op("add", first, other)
        return first

    def less(self, value: int, other: int) -> int:
        return self.op("add", value, self.times(other, -1))

    def at_least(self, value: int, least: float) -> int:
        """A NaN stays."""
        floor = self.number(least)
        return self.op("select", self.is_above(value, floor), value, floor)

    def is_above(self, left: int, right: int, or_equal: bool = False) -> int:
        """1 where left > right or one is NaN, and else 0."""
        return self.where_above(self.number(1), left, right, or_equal)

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
        first, *others = places or [self.number(1)]
        for other in others:
            first = self.add(UNSHIFTED_AND, [first, other])
        return first

    def quantified(self, quantifier: Quantifier) -> int:
        is_universal, bound, aggregator, body, weights, guards, bindings, _, counting = quantifier
        body = body if weights is None else self.add(labels.WEIGHTED, [body, weights])
        label = labels.Quantified(is_universal, bound, aggregator, None, counting)
        return self.add(label, [body, *guards], bindings)

    def peak(self, value: int, bound: Names, guards: Sequence[int], p: tuple[int, ...] = ()) -> int:
        """The largest value, which passes no gradient."""
        return self._pass(PEAK, value, bound, guards, p)

    def sum(self, value: int, bound: Names, guards: Sequence[int], p: tuple[int, ...] = ()) -> int:
        return self._pass(SUM, value, bound, guards, p)

    def sums(
        self, values: Sequence[int], bound: Names, guards: Sequence[int], p: tuple[int, ...] = ()
    ) -> list[int]:
        """All are found in one pass."""
        picks = [self.connected(connectives.ONE_OF, values, n) for n in range(len(values))]
        return [self._pass(SUM, pick, bound, guards, p) for pick in picks]

    def log_sum(
        self, value: int, bound: Names, guards: Sequence[int], p: tuple[int, ...] = ()
    ) -> int:
        return self._pass(LOG_SUM, value, bound, guards, p)

    def maximum(self, value: int, bound: Names, guards: Sequence[int]) -> list[int]:
        """With its gradient, and then the number of its ties."""
        picks = [self.connected(connectives.ONE_OF, [value, value], n) for n in (0, 1)]
        return [self._pass(PEAK, pick, bound, guards, ()) for pick in picks]

    def stored(self, value: int, p: tuple[int, ...] = ()) -> int:
        return self._pass(SUM, value, (), (), p)

    def in_place_of(self, quantifier: Quantifier, root: int) -> int:
        """The truth, given the root of its terms. That may read p, and gets its order of axes."""
        place = self.stored(self.in_order(root, quantifier.free), quantifier.bindings)
        return self.negation(place, quantifier.aggregator.of_errors)

    def _pass(
        self, reducer: str, value: int, bound: Names, guards: Sequence[int], p: tuple[int, ...]
    ) -> int:
        label = labels.Quantified(False, bound, Aggregator(reducer, False, 0.0))
        return self.add(label, [value, *guards], p)


_TABLES = (labels.Atom, labels.Picked)
