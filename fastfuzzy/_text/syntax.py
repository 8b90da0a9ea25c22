"""The syntax tree of a rule. Each `at` is an offset into the rule's text."""

from typing import NamedTuple


class Integer(NamedTuple):
    number: int
    at: int


class Name(NamedTuple):
    """A variable, a constant, or a predicate with no arguments."""

    name: str
    at: int


class Application(NamedTuple):
    """Of a predicate or a function, to one or more terms."""

    name: str
    arguments: tuple["Term", ...]
    at: int


class Arithmetic(NamedTuple):
    operator: str  # + - * // %
    left: "Term"
    right: "Term"
    at: int


class Comparison(NamedTuple):
    operator: str  # == != < <= > >=
    left: "Term"
    right: "Term"
    at: int


class Connection(NamedTuple):
    """A chain of conjunctions or of disjunctions is one, whose operands join from the left."""

    role: str  # one of those in _logic/connectives.py
    operands: tuple["Proposition", ...]
    at: int


class Variable(NamedTuple):
    name: str
    limit: "Term | None"
    at: int


class Quantifier(NamedTuple):
    is_universal: bool
    variables: tuple[Variable, ...]
    p: float | Name | None
    keyword: str | None  # of a family in _logic/aggregators.py, or the word that counts
    guard: "Proposition | None"
    body: "Proposition"
    at: int
    weights: "Proposition | None" = None
    number: "Term | None" = None  # that it counts to


Term = Integer | Name | Application | Arithmetic
Proposition = Name | Application | Comparison | Connection | Quantifier


def children_of(tree: Term | Proposition) -> tuple[Term | Proposition, ...]:
    """A quantifier's are its weights, its guard and its body."""
    if isinstance(tree, Application):
        return tree.arguments
    if isinstance(tree, (Arithmetic, Comparison)):
        return tree.left, tree.right
    if isinstance(tree, Quantifier):
        return tuple([each for each in (tree.weights, tree.guard, tree.body) if each is not None])
    return tree.operands if isinstance(tree, Connection) else ()
