"""Swaps methods on LTNtorch's own classes, which reaches objects and imports made earlier too."""

import contextlib
import importlib.metadata
import warnings
from typing import Any

from fastfuzzy._ltn.finder import import_ltn

_TESTED_VERSION = "1.0.2"
_originals: dict[type, Any] = {}


def patch_ltn() -> contextlib.AbstractContextManager[Any]:
    """Sends LTNtorch's connectives and quantifiers through fused operators and formulas.

    It takes effect at once. In a `with` statement it lasts until the end of the block.
    """
    undo = contextlib.ExitStack()
    if _originals:
        return undo
    ltn = import_ltn()
    _warn_if_untested()
    from fastfuzzy._ltn import connective, operators, quantifier

    calls = {ltn.Connective: connective.call, ltn.Quantifier: quantifier.call, **operators.CALLS}
    for owner, call in calls.items():
        _originals[owner] = owner.__call__
        owner.__call__ = call
    undo.callback(unpatch_ltn)
    return undo


def unpatch_ltn() -> None:
    """Restores LTNtorch. Results made while it was patched stay usable."""
    while _originals:
        owner, call = _originals.popitem()
        owner.__call__ = call  # type: ignore[method-assign]


def _warn_if_untested() -> None:
    try:
        version = importlib.metadata.version("LTNtorch")
    except importlib.metadata.PackageNotFoundError:
        version = "of unknown version"
    if version != _TESTED_VERSION:
        warnings.warn(
            f"patch_ltn is tested with LTNtorch {_TESTED_VERSION}, but this is LTNtorch {version}. "
            f"It will behave as {_TESTED_VERSION} does; compare your results with and without it.",
            RuntimeWarning,
            stacklevel=3,
        )
