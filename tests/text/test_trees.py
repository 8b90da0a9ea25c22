"""What a rule parses to, and how that prints."""

import math

import pytest

from fastfuzzy._base import caches
from fastfuzzy._logic.connectives import CONJUNCTION, IMPLICATION, NEGATION
from fastfuzzy._text.parser import parse
from fastfuzzy._text.printer import text_of
from fastfuzzy._text.syntax import (
    Application,
    Arithmetic,
    Comparison,
    Connection,
    Integer,
    Name,
    Quantifier,
    Variable,
)
from tests.support.rules import AGGREGATORS, shape_of


def tree_of(text):
    return parse(text, "the rule")


def test_a_rule_with_every_part():
    text = "forall[p=6] x, t < n - 1 where x != t: A(x, -2) & ~B -> C"
    at = text.index
    variables = (
        Variable("x", None, at("x,")),
        Variable("t", Arithmetic("-", Name("n", at("n")), Integer(1, at("1")), at("-")), at("t")),
    )
    guard = Comparison("!=", Name("x", at("x !")), Name("t", at("t:")), at("!="))
    atom = Application("A", (Name("x", at("x, -")), Integer(-2, at("-2"))), at("A"))
    negation = Connection(NEGATION, (Name("B", at("B")),), at("~"))
    premise = Connection(CONJUNCTION, (atom, negation), at("&"))
    body = Connection(IMPLICATION, (premise, Name("C", at("C"))), at("->"))
    assert repr(tree_of(text)) == repr(Quantifier(True, variables, 6.0, None, guard, body, 0))
    assert text_of(tree_of(text)) == text


@pytest.mark.parametrize(
    ("text", "grouped"),
    [
        ("~x < y", "~(x < y)"),
        ("~A & B", "(~A) & B"),
        ("A | B & C", "A | (B & C)"),
        ("A | B -> C | D", "(A | B) -> (C | D)"),
        ("A -> B -> C", "A -> (B -> C)"),
        ("A -> B <-> C -> D", "(A -> B) <-> (C -> D)"),
        ("A <-> B <-> C", "(A <-> B) <-> C"),
        ("forall x: A <-> B", "forall x: (A <-> B)"),
        ("A & exists x: B | C", "A & (exists x: (B | C))"),
        ("A & B & exists x: C & D", "A & B & (exists x: (C & D))"),
        ("~forall x: A & B", "~(forall x: (A & B))"),
        ("A <-> forall x: B <-> C", "A <-> (forall x: (B <-> C))"),
        ("forall x where A -> B: C", "forall x where (A -> B): (C)"),
        ("x + 1 < y", "((x + 1)) < (y)"),
        ("P(a - b + c)", "P((a - b) + c)"),
        ("P(a + b * c // d % e)", "P(a + (((b * c) // d) % e))"),
        ("P(-a // 2)", "P((0 - a) // 2)"),
        ("P(-7 // 2, 1)", "P((-(7)) // 2, --1)"),
        ("P(a * -b)", "P(a * (-b))"),
    ],
)
def test_precedence(text, grouped):
    assert shape_of(tree_of(text)) == shape_of(tree_of(grouped))
    assert text_of(tree_of(grouped)) == text


@pytest.mark.parametrize("mark", "&|")
def test_a_chain_is_one_connection_unless_it_has_parentheses(mark):
    for text, count in [("A & B & C", 3), ("(A & B) & C", 2), ("A & (B & C)", 2)]:
        tree = tree_of(text.replace("&", mark))
        assert len(tree.operands) == count
        assert text_of(tree) == text.replace("&", mark)


@pytest.mark.parametrize(
    ("written", "p"),
    [
        ("2", 2.0),
        ("-2.5", -2.5),
        (".5", 0.5),
        ("3.", 3.0),
        ("1e2", 100.0),
        ("1E-2", 0.01),
        ("inf", math.inf),
        ("-inf", -math.inf),
        ("∞", math.inf),
        ("p", Name("p", 9)),
        ("min", Name("min", 9)),
    ],
)
def test_p(written, p):
    assert repr(tree_of(f"exists[p={written}] x: A").p) == repr(p)


@pytest.mark.parametrize("word", AGGREGATORS)
def test_an_aggregator_is_a_keyword_only_in_brackets(word):
    tree = tree_of(f"exists[{word}] {word}: {word}({word})")
    assert (tree.is_universal, tree.keyword, tree.p) == (False, word, None)
    assert tree.variables[0].name == tree.body.name == word


def test_a_term_prints_by_itself():
    assert text_of(tree_of("P((f(x,1)+2)*y)").arguments[0]) == "(f(x, 1) + 2) * y"


def test_a_parse_is_kept_whatever_the_title_until_the_caches_are_cleared():
    first = parse("Kept(x)", "the rule 'a'")
    assert parse("Kept(x)", "the rule 'b'") is first
    caches.clear_tables()
    assert parse("Kept(x)", "the rule 'a'") is not first
