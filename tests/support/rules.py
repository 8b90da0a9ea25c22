"""Random syntax trees of rules, and other ways to type a rule."""

import math
import re

from fastfuzzy._logic import aggregators
from fastfuzzy._logic.connectives import (
    CONJUNCTION,
    DISJUNCTION,
    EQUIVALENCE,
    IMPLICATION,
    NEGATION,
)
from fastfuzzy._text import syntax

AGGREGATORS = [family.keyword for family in aggregators.FAMILIES.values() if family.keyword]
# Most of them look like a keyword, an aggregator or a part of a number.
NAMES = ["x", "y", "A", "größe", "吸烟", "_1", "p", "e2", "min", "notable", "in", "Or", "Exists"]
_INTEGERS = [0, 0, 1, 7, -1, -30, 2**63 - 1, -(2**63)]
_EXPONENTS = [2.0, -3.0, 0.5, 1e-7, 1e22, math.inf, -math.inf, syntax.Name("q", 0)]


def random_term(random, depth):
    kind = random.randrange(5 if depth > 0 else 2)
    if kind == 0:
        return syntax.Integer(random.choice(_INTEGERS), 0)
    if kind == 1:
        return syntax.Name(random.choice(NAMES), 0)
    if kind == 2:
        return _random_application(random, depth)
    operator = random.choice(["+", "-", "-", "*", "//", "%"])
    return syntax.Arithmetic(operator, *[random_term(random, depth - 1) for _ in range(2)], 0)


def random_proposition(random, depth):
    """Its offsets are 0. It is well formed, but its names agree on neither kind nor arity."""
    kind = random.randrange(9 if depth > 0 else 3)
    if kind == 0:
        return syntax.Name(random.choice(NAMES), 0)
    if kind == 1:
        return _random_application(random, 2)
    if kind == 2:
        operator = random.choice(["==", "!=", "<", "<=", ">", ">="])
        return syntax.Comparison(operator, random_term(random, 2), random_term(random, 2), 0)
    if kind < 5:
        return _random_quantifier(random, depth)
    role = random.choice([NEGATION, CONJUNCTION, DISJUNCTION, IMPLICATION, EQUIVALENCE])
    count = {NEGATION: 1, IMPLICATION: 2, EQUIVALENCE: 2}.get(role) or random.randint(2, 3)
    operands = tuple(random_proposition(random, depth - 1) for _ in range(count))
    return syntax.Connection(role, operands, 0)


def _random_application(random, depth):
    arguments = tuple(random_term(random, depth - 1) for _ in range(random.randint(1, 2)))
    return syntax.Application(random.choice(NAMES), arguments, 0)


def _random_quantifier(random, depth):
    variables = tuple(
        syntax.Variable(name, random_term(random, 1) if random.random() < 0.3 else None, 0)
        for name in random.sample(NAMES, random.randint(1, 2))
    )
    p, keyword = random.choice(
        [(None, None), (random.choice(_EXPONENTS), None), (None, random.choice(AGGREGATORS))]
    )
    guard = random_proposition(random, depth - 2) if random.random() < 0.3 else None
    body = random_proposition(random, depth - 1)
    weights = random_proposition(random, depth - 2) if random.random() < 0.2 else None
    return syntax.Quantifier(random.random() < 0.5, variables, p, keyword, guard, body, 0, weights)


def shape_of(tree):
    """The tree without its offsets, and with its classes, which tuples ignore as they compare."""
    if hasattr(tree, "_fields"):
        return type(tree).__name__, *[shape_of(v) for k, v in tree._asdict().items() if k != "at"]
    return tuple(map(shape_of, tree)) if isinstance(tree, tuple) else tree


_SPELLINGS = {
    "forall": ["∀", " FORALL ", " Forall "],
    "exists": ["∃", " EXISTS "],
    "where": [" WHERE "],
    "~": ["¬", "!", " not ", "\uff5e"],
    "&": ["∧", "&&", "/\\", " and ", " AND ", "\uff06"],
    "|": ["∨", "||", "\\/", " or ", " OR "],
    "->": ["→", "=>", "==>", "-->", "⇒", "\u2212>"],
    "<->": ["↔", "<=>", "⇔", "↔\ufe0f"],
    "==": ["="],
    "!=": ["≠"],
    "<=": ["≤"],
    ">=": ["≥"],
    "-": ["\u2212"],
    "(": ["\uff08"],
    ")": ["\uff09"],
    ",": ["\uff0c"],
    ":": ["\uff1a", ". "],
}
_GAPS = [" ", " ", "\t", "\n", "\r\n", "\r", "\xa0", "\u3000", " \u200b", " # it's (not) ∀\r"]
_PIECE = re.compile(r"[0-9][0-9.]*(?:e[-+][0-9]+)?|\w+|<->|->|[=!<>]=|//|.")


def pieces_of(text):
    """The tokens and the spaces of a printed rule."""
    return _PIECE.findall(text)


def respelled(random, text):
    """A printed rule as someone else might type it."""
    printed, pieces = pieces_of(text), []
    for at, piece in enumerate(printed):
        ways = _GAPS if piece == " " else [piece, *_SPELLINGS.get(piece, [])]
        if {"Or", "Exists"} & {*printed[max(at - 2, 0) : at + 3]}:  # `EXISTS Or` is ambiguous
            ways = [way for way in ways if way == piece or way == way.lower()]
        pieces.append(random.choice(ways))
    start, end = random.choice(["", "\ufeff", "\n  "]), random.choice(["", ";", ".", " # end"])
    return start + "".join(pieces) + end
