"""What holds of random rules."""

import re
from random import Random

import pytest

from fastfuzzy._text.parser import parse
from fastfuzzy._text.printer import text_of
from tests.support.rules import pieces_of, random_proposition, respelled, shape_of

JUNK = [*"()[]{},:;.~&|<>=-+*/%\\'#\n\t\0\u200b²é0 ", "forall ", " where ", "NOT ", "1.5", "<-", ""]
LOCATED = re.compile(r"in the rule, line \d+: [^\n]+\n  [^\n]*\n  +\^")
JARGON = re.compile(r"\$END|UNKNOWN|NUMBER|_[A-Z]{3}|Token|[Ll]ark")


@pytest.fixture
def random():
    return Random(0)


def shape_in(text):
    return shape_of(parse(text, "the rule"))


def test_a_printed_tree_parses_to_itself(random):
    for _ in range(400):
        tree = random_proposition(random, 4)
        assert shape_in(text_of(tree)) == shape_of(tree), text_of(tree)


def test_a_respelled_rule_is_the_same_rule(random):
    for _ in range(400):
        tree = random_proposition(random, 3)
        text = respelled(random, text_of(tree))
        assert shape_in(text) == shape_of(tree), text


def without_each_pair_of_parentheses(text):
    opened = []
    for at, character in enumerate(text):
        if character == "(":
            opened.append(at)
        elif character == ")":
            start = opened.pop()
            yield f"{text[:start]} {text[start + 1 : at]} {text[at + 1 :]}"


def test_no_printed_parenthesis_can_be_spared(random):
    for _ in range(150):
        tree = random_proposition(random, 3)
        for text in without_each_pair_of_parentheses(text_of(tree)):
            try:
                shape = shape_in(text)
            except ValueError:
                continue
            assert shape != shape_of(tree), text


def test_a_damaged_rule_gives_a_tree_or_a_located_error(random):
    messages, count = [], 1500
    for _ in range(count):
        pieces = pieces_of(text_of(random_proposition(random, 2)))
        for _ in range(random.randint(1, 2)):
            at = random.randrange(len(pieces))
            pieces[at : at + random.randrange(3)] = [random.choice([*JUNK, *pieces])]
        try:
            tree = parse("".join(pieces), "the rule")
        except ValueError as error:
            messages.append(str(error))
        else:
            assert shape_in(text_of(tree)) == shape_of(tree)
    assert [each for each in messages if not LOCATED.fullmatch(each) or JARGON.search(each)] == []
    assert count / 2 < len(messages) < count
