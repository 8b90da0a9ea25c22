"""The names of variables, as users give them."""

import re
import warnings
from collections.abc import Sequence

from torch.compiler import is_dynamo_compiling

Names = str | Sequence[str]
# The variables that clauses, stacked rules and numbered tuples bring with them.
_RESERVED = re.compile(r"literal's (sign|number)|(rule|row)'s number|tuple \d+")
# A number, or anything with arithmetic, a comparison or brackets in it.
_TERM = re.compile(r"[\d.]+|.*[-+−*/%<>=()\[\]].*")  # noqa: RUF001 (a typeset minus)


def split_names(given: Names) -> tuple[str, ...]:
    if isinstance(given, str):
        names = tuple(given.replace(",", " ").split())
    elif isinstance(given, (list, tuple)) and all(isinstance(name, str) for name in given):
        names = tuple(given)
    else:
        raise TypeError(
            f'variables must be a string like "x y" or a list of strings, not {given!r}'
        )
    # A warning would break a compiled graph.
    if not is_dynamo_compiling() and not all(map(str.isidentifier, names)):
        for name in names:
            _check_unusual(name)
    return names


def _check_unusual(name: str) -> None:
    if _RESERVED.fullmatch(name):
        raise ValueError(f"the name {name!r} is one of fastfuzzy's own variables. Choose another")
    if _TERM.fullmatch(name):
        warnings.warn(
            f"{name!r} is only the name of a variable here, and no term: nothing is computed or "
            "looked up. To shift or pick individuals, index the tensor before `atom`",
            stacklevel=4,
        )
