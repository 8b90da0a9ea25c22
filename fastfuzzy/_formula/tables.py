"""The table that a knowledge base and a theory's result print."""

from collections.abc import Iterable
from typing import Any

_MOST_LINES = 40


def of_rules(
    keys: Iterable[Any],
    truths: list[float],
    weights: list[float],
    texts: Iterable[Any],
    value: float,
) -> str:
    """A text is only made where it is shown."""
    rows = [
        (str(key), f"{truth:.4f}", f"{weight:.3g}", text)
        for key, truth, weight, text in zip(keys, truths, weights, texts, strict=True)
    ]
    ending = [("all", f"{value:.4f}", "", "")]
    if len(rows) > _MOST_LINES:
        ending.insert(0, ("…", "", "", f"and {len(rows) - _MOST_LINES:,} truer rules"))
        rows = sorted(rows, key=lambda row: row[1])[:_MOST_LINES]
    table = [("rule", "truth", "weight", "formula"), *rows, *ending]
    width = max(len(key) for key, *_ in table)
    lines = [
        f"{key:<{width}}  {truth:>6}  {weight:>6}  {text}" for key, truth, weight, text in table
    ]
    return "\n".join(line.rstrip() for line in lines)
