"""Rules as people type and paste them. Those that are refused are in test_mistakes.py."""

import pytest

from fastfuzzy._text.parser import parse
from fastfuzzy._text.printer import text_of

SPELLINGS = {
    "forall x: A(x)": [
        "∀x:A(x)",
        "∀x.A(x)",
        "forall x. A(x).",
        "Forall x: A(x);",
        "FORALL x : A (x)",
        "\ufeffforall\xa0x:\u200b\tA(x)\r\n",
        "# all\rforall x: # of them\rA(x)",
        "# all\u2028forall x:\u202fA(x)",
        "\uff46orall \uff58\uff1a\uff21\uff08x\uff09\u3002",
        "∀\U0001d465\u2236 A(\U0001d465)",
    ],
    "exists[max] x where A: B": ["∃[max]x WHERE A: B", "Exists [ max ] x Where A. B"],
    "forall t < 3: 0 < t": ["forall t<3. 0<t", "forall t < \uff13: 00 < t"],
    "forall x: -1 < x": ["forall x:-1<x", "forall x: \u22121 < x", "forall x: \u20131 < x"],
    "x < -1000": ["x<-1_000"],
    "~A": ["¬A", "!A", "not A", "not(A)", "Not A", "NOT\nA"],
    "~~exists x: 0 == x": ["NOT NOT EXISTS x: 0 = x", "!!∃x.0==x"],
    "A & B": ["A∧B", "A&&B", "A/\\B", "A and B", "A AND B", "(A)And(B)"],
    "A | B": ["A∨B", "A||B", "A\\/B", "A or B", "A OR (B)"],
    "A -> B": ["A→B", "A=>B", "A==>B", "A-->B", "A⇒B", "A⟹B", "A\u2013>B", "A\uff0d\uff1eB"],
    "A <-> B": ["A↔B", "A<=>B", "A⇔B", "A<-->B", "A<==>B", "A⟺B", "A↔\ufe0fB"],
    "a != b & a <= b & a >= b": ["a≠b ∧ a≤b ∧ a≥b"],
    "caf\xe9(fin)": ["cafe\u0301(\ufb01n)"],
    "हिंदी(x) & notable & forall_x & lambda": ["हिंदी(x)&notable&forall_x&lambda"],
    # With capitals, a keyword is a name wherever one can stand.
    "Exists(x) & Or(x) | Not(x)": ["Exists(x) AND Or(x) OR Not(x)"],
    "Exists & Not | And": ["Exists and Not or And"],
    "forall Or where Where: ~Forall(Or)": ["forall Or Where Where: Not Forall(Or)"],
}


@pytest.mark.parametrize(
    ("typed", "meant"), [(typed, meant) for meant, ways in SPELLINGS.items() for typed in ways]
)
def test_a_spelling(typed, meant):
    assert text_of(parse(typed, "the rule")) == meant


def test_offsets_are_those_of_the_text_as_it_was_given():
    text = "\ufeff# é\r\n\ufb01ne\u0301\uff08x\uff09\u200b==>\tB"
    tree = parse(text, "the rule")
    premise, conclusion = tree.operands
    found = [premise.at, premise.arguments[0].at, tree.at, conclusion.at]
    assert found == [text.index(each) for each in "\ufb01x=B"]
