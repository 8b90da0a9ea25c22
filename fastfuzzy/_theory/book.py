"""What equal theories share: their rules, and the symbols that they need."""

import enum
import hashlib
import weakref
from collections.abc import Collection, Hashable

from fastfuzzy._theory import uses


class Checking(enum.IntEnum):
    """How a call finds out that a table or a term is out of range."""

    EXACT = enum.auto()
    HOPEFUL = enum.auto()  # it also stops for a stray term that a guard hides, and is run again
    NONE = enum.auto()  # the same call has passed already


def digest_of(data: object) -> str:
    return hashlib.sha256(repr(data).encode()).hexdigest()[:32]


class Book:
    def __init__(
        self,
        keys: tuple[Hashable, ...],
        texts: tuple[str, ...],
        weights: tuple[float, ...] | None,
        check: bool,
        free: tuple[str, ...] | None = None,
    ) -> None:
        """The weights are given if all are numbers, and the free variables for a lone rule."""
        self.keys, self.weights, self.check = keys, weights, check
        self.digest = digest_of((keys, texts, weights, check, free))  # by which a compiler knows it
        self.checking = Checking.HOPEFUL  # until a guard is seen to hide a stray term
        self.rules = [
            uses.parsed(text, f"the rule {key!r}" if free is None else "the rule")
            for key, text in zip(keys, texts, strict=True)
        ]
        found = [(rule, use) for rule in self.rules for use in uses.uses_in(rule.tree)]
        self.free = free or ()
        found = [(rule, use) for rule, use in found if use.name not in self.free]
        self._first_uses = {use.name: (rule, use) for rule, use in found[::-1]}
        self.names = frozenset(self._first_uses)
        self.symbols = tuple({use.name: None for _, use in found if not use.is_exponent})
        self.exponents = tuple({use.name: None for _, use in found if use.is_exponent})
        self.in_ranges = frozenset([use.name for _, use in found if use.is_in_a_range])
        self.only_weights = uses.only_weights([use for _, use in found])

    def refuse_unused(self, given: Collection[str]) -> None:
        for name in given:
            if name not in self.names:
                raise uses.unused(name, self.names)

    def refuse_missing(self, given: Collection[str]) -> None:
        for name in (*self.symbols, *self.exponents):
            if name not in given:
                spare = [each for each in given if each not in self.names]
                # A misspelling in one rule is near a name that the others use.
                raise uses.missing(*self._first_uses[name], spare or given)


by_digest: weakref.WeakValueDictionary[str, Book] = weakref.WeakValueDictionary()


def book_of(
    keys: tuple[Hashable, ...],
    texts: tuple[str, ...],
    weights: tuple[float, ...] | None,
    check: bool,
    free: tuple[str, ...] | None = None,
) -> Book:
    """Equal theories get the same one, and so share all that has been compiled."""
    found = by_digest.get(digest_of((keys, texts, weights, check, free)))
    if found is None or found.keys != keys:
        found = Book(keys, texts, weights, check, free)
        by_digest[found.digest] = found
    return found
