"""What p may be, as a number."""

import numbers
from typing import Any

# The built-in types come first, because the abstract one is slow to test.
NUMBERS: tuple[type[Any], ...] = (int, float, numbers.Real)


def exponent(p: Any) -> float:
    if not isinstance(p, NUMBERS) or isinstance(p, bool):
        raise TypeError(f"p must be a number or a tensor, not {type(p).__name__}")
    if not (p > 0 or p < 0):
        raise ValueError(f"p must be a number other than 0, but it is {p}")
    return float(p)
