"""The grammar of a rule, and the tree that each of its productions builds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastfuzzy._logic import aggregators, connectives
from fastfuzzy._text import printer, syntax
from fastfuzzy._text.messages import Mistake, quoted, suggestion
from fastfuzzy._text.spellings import KEYWORDS, MARKS

MAX_DEPTH = 200  # of a tree, whose readers recurse, and of parentheses

# Terms and propositions share one ladder, since no LALR parser can tell which of them a "(" opens.
# `Builder` tells them apart. Lark settles a conflict by shifting, so a quantifier's body reaches as
# far right as it can.
GRAMMAR = f"""
start: formula (_DOT | _SEMICOLON)?
?formula: implication | formula IFF implication -> connection
?implication: disjunction | disjunction IMPLIES implication -> connection
?disjunction: conjunction | conjunction (OR conjunction)+ -> connection
?conjunction: literal | literal (AND literal)+ -> connection
?literal: sum
    | sum (EQUAL | LESS | COMPARE) sum -> comparison
    | NOT literal -> negation
    | (FORALL | EXISTS) [options] variables [_WHERE formula] (_COLON | _DOT) formula -> quantifier
    | COUNT bracketed variables [_WHERE formula] (_COLON | _DOT) formula -> count
?sum: product | sum (PLUS | MINUS) product -> arithmetic
?product: factor | product TIMES factor -> arithmetic
?factor: NAME -> name
    | NUMBER -> number
    | NAME _OPEN formula (_COMMA formula)* _CLOSE -> application
    | MINUS factor -> negative
    | _OPEN formula _CLOSE

options: _OPEN_BRACKET option (_COMMA option)* _CLOSE_BRACKET
?bracketed: _OPEN_BRACKET sum _CLOSE_BRACKET
option: [NAME EQUAL] sum
variables: variable (_COMMA variable)*
variable: NAME [LESS sum]

%declare COUNT
%declare NUMBER {" ".join(sorted({*KEYWORDS.values(), *[kind for kind, _ in MARKS.values()]}))}
"""

_ROLES = {
    "AND": connectives.CONJUNCTION,
    "OR": connectives.DISJUNCTION,
    "IMPLIES": connectives.IMPLICATION,
    "IFF": connectives.EQUIVALENCE,
}
_INTEGERS = range(-(2**63), 2**63)
# For arithmetic in the place of a proposition.
_MEANT = {
    "*": " For a conjunction write '&'.",
    "+": " For a disjunction write '|'.",
    "-": " For a negation write '~'.",
    "//": " A comment starts with '#'.",
    "%": " A comment starts with '#'.",
}


class _Number(NamedTuple):
    """One that may yet be an integer term, or a p."""

    digits: str
    sign: int
    at: int


class _Part(NamedTuple):
    tree: syntax.Term | syntax.Proposition | _Number
    depth: int = 0


class _Option(NamedTuple):
    key: syntax.Name | None
    value: _Part


def too_deep(at: int) -> Mistake:
    return Mistake(at, f"this is nested more than {MAX_DEPTH} deep, the limit. Split the rule.")


class Builder:
    """Lark calls each method with the tokens and parts of the production that has its name."""

    def start(self, children: list[_Part]) -> syntax.Proposition:
        return _proposition(children[0])

    def connection(self, children: list[Any]) -> _Part:
        operator, parts = children[1], children[::2]
        operands = tuple([_proposition(part) for part in parts])
        return _over(parts, syntax.Connection(_ROLES[operator.type], operands, operator.start_pos))

    def negation(self, children: list[Any]) -> _Part:
        operator, part = children
        operands = (_proposition(part),)
        return _over([part], syntax.Connection(connectives.NEGATION, operands, operator.start_pos))

    def comparison(self, children: list[Any]) -> _Part:
        left, operator, right = children
        advice = " For an equivalence write '<->'." if operator.type == "EQUAL" else ""
        sides = _term(left, advice), _term(right, advice)
        return _over([left, right], syntax.Comparison(operator.value, *sides, operator.start_pos))

    def arithmetic(self, children: list[Any]) -> _Part:
        left, operator, right = children
        sides = _term(left, _MEANT[operator.value]), _term(right, _MEANT[operator.value])
        return _over([left, right], syntax.Arithmetic(operator.value, *sides, operator.start_pos))

    def negative(self, children: list[Any]) -> _Part:
        operator, part = children
        if isinstance(part.tree, _Number):
            return _Part(_Number(part.tree.digits, -part.tree.sign, operator.start_pos))
        return self.arithmetic([_Part(syntax.Integer(0, operator.start_pos)), operator, part])

    def name(self, children: list[Any]) -> _Part:
        return _Part(_name(children[0]))

    def number(self, children: list[Any]) -> _Part:
        return _Part(_Number(children[0].value.replace("_", ""), 1, children[0].start_pos))

    def application(self, children: list[Any]) -> _Part:
        name, *parts = children
        advice = suggestion(name.value, ()) if name.value.lower() in KEYWORDS else ""
        arguments = tuple([_term(part, advice) for part in parts])
        return _over(parts, syntax.Application(name.value, arguments, name.start_pos))

    def quantifier(self, children: list[Any]) -> _Part:
        word, options, (variables, limits), guard, body = children
        p, keyword, weights = options or (None, None, None)
        condition = None if guard is None else _proposition(guard)
        tree = syntax.Quantifier(
            word.type == "FORALL",
            variables,
            p,
            keyword,
            condition,
            _proposition(body),
            word.start_pos,
            None if weights is None else _weights(weights),
        )
        return _over([each for each in (*limits, weights, guard, body) if each is not None], tree)

    def count(self, children: list[Any]) -> _Part:
        word, number, *others = children
        tree, depth = self.quantifier([word, None, *others])
        assert isinstance(tree, syntax.Quantifier)
        if isinstance(number.tree, _Number) and not number.tree.digits.isdigit():
            raise Mistake(number.tree.at, f"{word.value} counts to a whole number.")
        counting = tree._replace(keyword=word.value, number=_term(number))
        return _Part(counting, max(depth, number.depth + 1))

    def option(self, children: list[Any]) -> _Option:
        key, value = children[0], children[-1]
        return _Option(None if key is None else _name(key), value)

    def options(
        self, children: list[_Option]
    ) -> tuple[float | syntax.Name | None, str | None, _Part | None]:
        """Its p, its keyword and its weights."""
        weights = [each for each in children if each.key and each.key.name == "weights"]
        others = [each for each in children if each not in weights]
        found = [_aggregator(option) for option in others] or [(None, None)]
        for alike, what in ((others, "one aggregator"), (weights, "one 'weights='")):
            if len(alike) > 1:
                key, value = alike[1]
                raise Mistake((key or value.tree).at, f"a quantifier takes {what}, not two.")
        return *found[0], weights[0].value if weights else None

    def variable(self, children: list[Any]) -> tuple[syntax.Name, _Part | None]:
        return _name(children[0]), children[-1]

    def variables(
        self, children: list[tuple[syntax.Name, _Part | None]]
    ) -> tuple[tuple[syntax.Variable, ...], list[_Part]]:
        found = {}
        for (name, at), limit in children:
            if name in found:
                raise Mistake(at, f"the variable {quoted(name)} is listed twice.")
            found[name] = syntax.Variable(name, None if limit is None else _term(limit), at)
        return tuple(found.values()), [limit for _, limit in children if limit is not None]


def _name(token: Any) -> syntax.Name:
    return syntax.Name(token.value, token.start_pos)


def _over(parts: Sequence[_Part], tree: syntax.Term | syntax.Proposition) -> _Part:
    depth = 1 + max([part.depth for part in parts])
    if depth > MAX_DEPTH:
        raise too_deep(tree.at)
    return _Part(tree, depth)


def _proposition(part: _Part) -> syntax.Proposition:
    tree = part.tree
    if isinstance(tree, (_Number, syntax.Integer)):
        advice = "A constant truth is a symbol, and a rule's weight goes in `weights`."
        raise Mistake(tree.at, f"expected a proposition, but found a number. {advice}")
    if isinstance(tree, syntax.Arithmetic):
        found = f"the term {quoted(printer.text_of(tree))}"
        advice = f"Compare it with another.{_MEANT[tree.operator]}"
        raise Mistake(tree.at, f"expected a proposition, but found {found}. {advice}")
    return tree


def _weights(part: _Part) -> syntax.Proposition:
    if isinstance(part.tree, (_Number, syntax.Integer, syntax.Arithmetic)):
        problem = "weights are a table or a formula, as in 'weights=W(x)', and cannot be computed."
        raise Mistake(part.tree.at, problem)
    return part.tree


def _term(part: _Part, advice: str = "") -> syntax.Term:
    tree = part.tree
    if isinstance(tree, _Number):
        return _integer(tree)
    if isinstance(tree, (syntax.Comparison, syntax.Connection, syntax.Quantifier)):
        found = f"the proposition {quoted(printer.text_of(tree))}"
        raise Mistake(tree.at, f"expected a term, but found {found}.{advice}")
    return tree


def _integer(number: _Number) -> syntax.Integer:
    digits, sign, at = number
    if not digits.isdigit():
        advice = "Terms index axes. To use a threshold, give a bool tensor as a symbol."
        raise Mistake(at, f"expected an integer, but found {quoted(digits)}. {advice}")
    digits = digits.lstrip("0") or "0"
    # The length comes first because `int` refuses thousands of digits.
    if len(digits) > len(str(_INTEGERS.stop)) or sign * int(digits) not in _INTEGERS:
        raise Mistake(at, "this integer does not fit in 64 bits, from -2^63 to 2^63 - 1.")
    return syntax.Integer(sign * int(digits), at)


def _aggregator(option: _Option) -> tuple[float | syntax.Name | None, str | None]:
    """Its p, or else its keyword."""
    key, (tree, _) = option
    if key is not None and key.name == "p":
        return _exponent(tree), None
    keywords = sorted(each.keyword for each in aggregators.FAMILIES.values() if each.keyword)
    expected = f"expected 'p=', 'weights=' or one of {', '.join(map(repr, keywords))}"
    if key is not None:
        advice = suggestion(key.name, ["p", "weights"])
        raise Mistake(key.at, f"{expected}, but found {quoted(key.name + '=')}.{advice}")
    if not isinstance(tree, syntax.Name):
        raise Mistake(tree.at, f"{expected}, as in 'forall[p=2] x'.")
    if tree.name not in keywords:
        advice = suggestion(tree.name, keywords)
        raise Mistake(tree.at, f"{expected}, but found {quoted(tree.name)}.{advice}")
    return None, tree.name


def _exponent(tree: syntax.Term | syntax.Proposition | _Number) -> float | syntax.Name:
    match tree:
        case _Number(digits, sign):
            p = sign * float(digits)
        case syntax.Name(name) if _names_a_float(name):
            p = float(name)
        case syntax.Arithmetic("-", syntax.Integer(0), syntax.Name(name)) if _names_a_float(name):
            p = -float(name)
        case syntax.Name():
            return tree
        case _:
            raise Mistake(tree.at, "p is one number or one symbol, and cannot be computed.")
    if p == 0 or math.isnan(p):
        raise Mistake(tree.at, "p cannot be 0 or NaN.")
    return p


def _names_a_float(name: str) -> bool:
    return name.lower() in ("inf", "infinity", "nan")
