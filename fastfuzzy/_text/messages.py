"""Errors that point into a rule's text."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

from fastfuzzy._text.spellings import KEYWORDS

LINE_BREAKS = "\n\r\v\f\x85\u2028\u2029"
_LINE_BREAK = re.compile(f"\r\n|[{LINE_BREAKS}]")
_MOST_SHOWN = 100  # characters of a line
_MOST_QUOTED = 40
_CUT = "..."


class Mistake(Exception):
    """A fault in a rule's text, before it is known which rule that is."""

    def __init__(self, at: int, problem: str) -> None:
        super().__init__(at, problem)
        self.at, self.problem = at, problem


def located(title: str, text: str, at: int, problem: str) -> str:
    """The problem, over its line and a caret. `title` is the like of "the rule 'spreads'"."""
    lines = _LINE_BREAK.split(text[:at])
    before, after = _window(lines[-1], _LINE_BREAK.split(text[at:], maxsplit=1)[0])
    shown, indent = _printable(before + after).rstrip(), sum(map(_width, _printable(before)))
    return f"in {title}, line {len(lines)}: {problem}\n  {shown}\n  {' ' * indent}^"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest name, or nothing."""
    folded = {_folded(each): each for each in known}
    if nearest := difflib.get_close_matches(_folded(name), folded, n=1):
        return f" Did you mean {folded[nearest[0]]!r}?"
    if name.lower() in KEYWORDS and name not in KEYWORDS:  # `Not(A)` applies a symbol
        return f" If you mean the keyword, write {name.lower()!r}."
    return ""


def quoted(text: str) -> str:
    """A piece of a rule as a message cites it. `repr` would double its backslashes."""
    shown = _printable(text if len(text) <= _MOST_QUOTED else text[:_MOST_QUOTED] + _CUT)
    return f'"{shown}"' if "'" in shown else f"'{shown}'"


def is_invisible(character: str) -> bool:
    # The two selectors come with an arrow that was pasted as an emoji.
    return unicodedata.category(character) == "Cf" or character in "\ufe0e\ufe0f"


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _window(before: str, after: str) -> tuple[str, str]:
    """The two sides of the caret, cut so that the line fits."""
    kept = max(_MOST_SHOWN // 2, _MOST_SHOWN - len(after))
    left = before[-kept:]
    right = after[: _MOST_SHOWN - len(left)]
    return (left if left == before else _CUT + left), (right if right == after else right + _CUT)


def _printable(text: str) -> str:
    """Without the characters whose width is up to the terminal."""
    return "".join(
        " " if each.isspace() else each if each.isprintable() else "\N{REPLACEMENT CHARACTER}"
        for each in text.replace("\t", "    ")
        if not is_invisible(each)
    )


def _width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
