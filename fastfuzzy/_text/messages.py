"""Errors that point into a rule's text."""

import difflib
from collections.abc import Iterable


def located(title: str, text: str, at: int, problem: str) -> str:
    """`title` is the like of "the rule 'spreads'"."""
    line, start = text.count("\n", 0, at) + 1, text.rfind("\n", 0, at) + 1
    shown = text[start:].partition("\n")[0]
    return f"in {title}, line {line}: {problem}\n  {shown}\n  {' ' * (at - start)}^"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest name, or nothing."""
    folded = {each.casefold(): each for each in known}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
