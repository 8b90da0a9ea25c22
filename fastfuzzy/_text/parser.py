"""Reads a rule's text into its syntax tree."""

from typing import Any

from fastfuzzy._base import caches
from fastfuzzy._text import grammar, lexer, messages, unexpected
from fastfuzzy._text.grammar import MAX_DEPTH
from fastfuzzy._text.messages import Mistake
from fastfuzzy._text.syntax import Proposition

MAX_LENGTH = 100_000  # characters

# Weighed by their characters. A memo would hold too few for a theory of thousands of rules.
_trees: caches.Table[Proposition] = caches.Table(10 * MAX_LENGTH)


def parse(text: str, title: str) -> Proposition:
    """The rule's tree, or a ValueError. `title` is the like of "the rule 'spreads'"."""
    if (known := _trees.get(text)) is not None:
        return known
    try:
        return _trees.keep(text, _tree_of(text), len(text))
    except Mistake as mistake:
        raise ValueError(messages.located(title, text, mistake.at, mistake.problem)) from None


def _tree_of(text: str) -> Proposition:
    from lark import Token, UnexpectedToken

    if len(text) > MAX_LENGTH:
        problem = f"it has {len(text):,} characters, and the limit is {MAX_LENGTH:,}."
        raise Mistake(MAX_LENGTH, f"{problem} Split the rule.")
    tokens, parser, depth = lexer.tokens_of(text), _lark().parse_interactive(""), 0
    for index, token in enumerate(tokens):
        depth += (token.type == "_OPEN") - (token.type == "_CLOSE")
        if depth > MAX_DEPTH:
            raise grammar.too_deep(token.at)
        try:
            tree = parser.feed_token(Token(token.type, token.value, start_pos=token.at))
        except UnexpectedToken:
            raise unexpected.mistake(text, tokens, index) from None
    return tree


@caches.memo
def _lark() -> Any:
    """Lark is imported on first use, which keeps `import fastfuzzy` quick."""
    from lark import Lark

    builder: Any = grammar.Builder()
    return Lark(grammar.GRAMMAR, parser="lalr", lexer="basic", transformer=builder)
