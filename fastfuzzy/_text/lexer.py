"""Splits a rule into tokens, which no longer show how they were spelled."""

import re
import unicodedata
from typing import NamedTuple

from fastfuzzy._text.messages import LINE_BREAKS, Mistake, is_invisible, quoted
from fastfuzzy._text.spellings import (
    ADVICE,
    COUNTS,
    KEYWORDS,
    LOOKALIKES,
    MARKS,
    OPERAND_ENDS,
    QUANTIFIERS,
)


class Token(NamedTuple):
    type: str  # its name in the grammar
    value: str  # its usual spelling
    at: int
    end: int


END, UNKNOWN = "$END", "UNKNOWN"
_INVISIBLE, _LETTER = "\N{ZERO WIDTH SPACE}", "é"  # each stands in for all of its kind
_INFIX_WORDS = {"and", "or", "where"}
_DIGITS = "[0-9]+(?:_[0-9]+)*"
# `x:-1 < x` and `x<-1` are fine, so these two are told from their halves by what is around them.
_WRONG_MARKS = {each for each in ADVICE if not each[-1].isalpha()} - {":-", "<-"}
_ANY_MARK = "|".join(map(re.escape, sorted({*MARKS, *_WRONG_MARKS}, key=len, reverse=True)))
_TOKEN = re.compile(
    rf"(?P<gap>[\s{_INVISIBLE}]+|#[^{LINE_BREAKS}]*)"
    rf"|(?P<NAME>[A-Za-z_{_LETTER}][0-9A-Za-z_{_LETTER}]*)"
    # The dot of `forall t < 3. A(t)` ends the quantifier, and that of `[p=3.]` does not.
    rf"|(?P<NUMBER>(?:{_DIGITS}(?:\.{_DIGITS}|\.(?=\s*\]))?|(?<![\w)])\.{_DIGITS})"
    r"(?:[eE][-+]?[0-9]+)?)"
    rf"|(?P<mark>\\[A-Za-z]+|<-(?![->0-9])|{_ANY_MARK}|.)"
)
_SPLIT_WORD = re.compile(rf"#[^{LINE_BREAKS}]*|(?<=\w)(?P<split>{_INVISIBLE}+)(?=\w)")


def tokens_of(text: str) -> list[Token]:
    """The last is END. What is no token is UNKNOWN, so that an earlier mistake is found first."""
    plain, tokens = text if text.isascii() else _plain(text), []
    for match in _TOKEN.finditer(plain):
        if (kind := match.lastgroup) == "gap":
            continue
        value, (at, end) = match.group(), match.span()
        if kind == "NAME":
            value = unicodedata.normalize("NFKC", text[at:end])
            kind = KEYWORDS.get(value, kind) if value.isidentifier() else UNKNOWN
        elif kind != "NUMBER":
            kind, value = MARKS.get(value, (UNKNOWN, value))
        tokens.append(Token(kind, value, at, end))
    last = tokens[-1].end if tokens else 0
    tokens.append(Token(END, "", last, last))
    for index, token in enumerate(tokens):
        count = COUNTS.get(token.value.lower().replace("_", "")) if token.type == "NAME" else None
        if count and tokens[index + 1].type == "_OPEN_BRACKET":
            tokens[index] = token._replace(type="COUNT", value=count)
        elif token.type == "NAME" and token.value.lower() in KEYWORDS:
            follows_an_operand = index > 0 and tokens[index - 1].type in OPERAND_ENDS
            if _is_keyword(token, follows_an_operand, tokens[index + 1]):
                tokens[index] = token._replace(type=KEYWORDS[token.value.lower()])
    return tokens


def _plain(text: str) -> str:
    """The text with a stand-in for each unusual character, so that offsets stay as they are."""
    plain = text.translate({ord(each): _stand_in(each) for each in set(text) if not each.isascii()})
    for match in _SPLIT_WORD.finditer(plain):
        if match["split"]:
            code = f"U+{ord(text[match.start()]):04X}"
            problem = (
                f"an invisible character, {code}, is in this word. Delete it, or type a space."
            )
            raise Mistake(match.start(), problem)
    return plain


def _stand_in(character: str) -> str:
    if is_invisible(character):
        return _INVISIBLE
    return LOOKALIKES.get(character, _LETTER if f"_{character}".isidentifier() else character)


def _is_keyword(word: Token, follows_an_operand: bool, following: Token) -> bool:
    """Of a keyword that has capitals. It is one only where a name could not stand."""
    keyword = word.value.lower()
    if keyword in _INFIX_WORDS:
        return follows_an_operand
    if following.type == "NAME":
        if following.value.lower() in _INFIX_WORDS:  # `NOT Or(x)`, or `Not OR (x)`
            either = f"either {quoted(word.value)} or {quoted(following.value)}"
            raise Mistake(word.at, f"{either} could be the keyword. Write it in lower case.")
        return True
    if KEYWORDS[keyword] in QUANTIFIERS:
        return following.type == "_OPEN_BRACKET"
    if following.type == "_OPEN" and following.at > word.end:
        raise Mistake(
            word.at,
            f"{quoted(word.value)} could be a negation or a name. "
            "Write 'not' for the one, or leave out the space before '(' for the other.",
        )
    return following.type in ("NUMBER", "NOT", *QUANTIFIERS)
