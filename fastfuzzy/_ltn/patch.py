"""Swaps methods on LTNtorch's own classes, which reaches objects and imports made earlier too."""

import contextlib
import functools
import importlib.metadata
import warnings
from typing import Any

from fastfuzzy._ltn.finder import import_ltn

_TESTED_VERSION = "1.0.2"
# A class and the name of one of its methods, with a function for that method.
_Methods = dict[tuple[type, str], Any]
_originals: _Methods = {}


def patch_ltn(*, predicates: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Fuses LTNtorch's connectives and quantifiers, and spares its predicates repeated work.

    With `predicates=False`, predicates and functions stay LTNtorch's, and guards get ordinary
    tensors. It takes effect at once. In a `with` statement it lasts until the end of the block.
    """
    if not isinstance(predicates, bool):
        raise TypeError(f"predicates must be True or False, not {predicates!r}")
    if not _originals:
        import_ltn()
        _warn_if_untested()
    undo = contextlib.ExitStack()
    undo.callback(_install, {(owner, name): getattr(owner, name) for owner, name in _originals})
    _install(_replacements(predicates))
    return undo


def unpatch_ltn() -> None:
    """Restores LTNtorch. Results made while it was patched stay usable."""
    _install({})


@functools.cache
def _replacements(predicates: bool) -> _Methods:
    import ltn

    from fastfuzzy._ltn import connective, operators, predicate, quantifier

    calls = {ltn.Connective: connective.call, ltn.Quantifier: quantifier.call, **operators.CALLS}
    methods: _Methods = {(owner, "__call__"): call for owner, call in calls.items()}
    if predicates:
        methods[ltn.Predicate, "forward"] = predicate.predicate
        methods[ltn.Function, "forward"] = predicate.function
    return methods


def _install(methods: _Methods) -> None:
    """These, in the place of any that were installed before."""
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
    for (owner, name), method in methods.items():
        _originals[owner, name] = getattr(owner, name)
        setattr(owner, name, method)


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
