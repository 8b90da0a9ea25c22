"""Each limit, from both sides."""

import pytest

from fastfuzzy._text.grammar import MAX_DEPTH
from fastfuzzy._text.parser import MAX_LENGTH, parse
from fastfuzzy._text.printer import text_of

NESTED = {
    "negations": lambda n: "~" * n + "A",
    "implications": lambda n: "A -> " * n + "A",
    "equivalences": lambda n: "A <-> " * n + "A",
    "conjunctions": lambda n: "A & (" * (n - 1) + "A & A" + ")" * (n - 1),
    "quantifiers": lambda n: "forall x: " * n + "A",
    "guards": lambda n: "forall x where " * n + "A" + ": A" * n,
    "ranges": lambda n: "forall x < " + "n * " * (n - 1) + "n: A",
    "sums": lambda n: "x + " * (n - 1) + "x < y",
    "minuses": lambda n: "A(" + "-" * (n - 1) + "x)",
    "functions": lambda n: "f(" * n + "x" + ")" * n,
    "parentheses": lambda n: "(" * n + "A" + ")" * n,
}


@pytest.mark.parametrize("kind", NESTED)
def test_depth(kind):
    deepest = NESTED[kind](MAX_DEPTH)
    assert text_of(parse(deepest, "r")) == ("A" if kind == "parentheses" else deepest)
    for depth in (MAX_DEPTH + 1, 3000):
        with pytest.raises(ValueError, match="nested more than 200 deep"):
            parse(NESTED[kind](depth), "r")


def test_a_flat_chain_is_not_deep():
    text = " | ".join(["A(x) & B"] * 2000)
    tree = parse(text, "r")
    assert len(tree.operands) == 2000
    assert text_of(tree) == text


def test_length():
    assert parse("A".ljust(MAX_LENGTH), "r").name == "A"
    with pytest.raises(ValueError, match="100,001 characters, and the limit is 100,000") as caught:
        parse("A" * (MAX_LENGTH + 1), "r")
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize("number", [2**63 - 1, -(2**63)])
def test_the_widest_integers(number):
    assert parse(f"A({number})", "r").arguments[0].number == number


@pytest.mark.parametrize("written", [2**63, -(2**63) - 1, f"--{2**63}", "9" * 5000], ids=range(4))
def test_wider_integers(written):
    with pytest.raises(ValueError, match="does not fit in 64 bits"):
        parse(f"A({written})", "r")
