"""Swaps methods on LTNtorch's own classes, which reaches objects and imports made earlier too."""

import contextlib
import warnings
from types import ModuleType
from typing import Any

from fastfuzzy._ltn_source import edits, swaps
from fastfuzzy._ltn_source.finder import import_ltn


def patch_ltn(
    *, predicates: bool = True, rowwise: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """Fuses LTNtorch's connectives and quantifiers.

    `rowwise=True` is your word that each model's result for a row depends on that row and its
    weights alone, and that calling it has no other effect. Repeated rows are then spared, and calls
    reused, put off and merged. With `predicates=False`, predicates and functions stay LTNtorch's.

    It takes effect at once. In a `with` statement it lasts until the end of the block. Code that
    differs from LTNtorch 1.0.2 is left alone, with a warning.
    """
    for name, flag in {"predicates": predicates, "rowwise": rowwise}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    ltn = import_ltn()
    wanted = [path for path in edits.METHODS if predicates or not path.endswith(".forward")]
    missing = edits.missing_essentials()
    if left := {path: causes for path in wanted if (causes := missing or edits.affecting(path))}:
        warnings.warn(_warning(ltn, left), RuntimeWarning, stacklevel=2)
    undo = contextlib.ExitStack()
    undo.callback(_install, swaps.installed())
    _install({} if missing else _replacements(predicates, rowwise))
    return undo


def unpatch_ltn() -> None:
    """Restores LTNtorch. Results made while it was patched stay usable."""
    swaps.restore()


def _replacements(predicates: bool, is_rowwise: bool) -> dict[str, Any]:
    from fastfuzzy._ltn import connective, operators, predicate, quantifier, rowwise, satisfaction
    from fastfuzzy._ltn.calls import ledger

    methods: dict[str, Any] = {
        "core.Connective.__call__": connective.call,
        "core.Quantifier.__call__": quantifier.call,
        **{f"fuzzy_ops.{name}.__call__": call for name, call in operators.CALLS.items()},
    }
    if predicates:
        symbols = rowwise if is_rowwise else predicate
        methods["core.Predicate.forward"] = symbols.predicate
        methods["core.Function.forward"] = symbols.function
    if predicates and is_rowwise:
        methods["core.Quantifier.__call__"] = quantifier.call_rowwise
        methods["fuzzy_ops.SatAgg.__call__"] = satisfaction.call
        ledger.precede_optimizers()
    return methods


def _install(methods: dict[str, Any]) -> None:
    """Puts in these methods, wherever the code is stock, instead of any that were in before."""
    swaps.restore()
    for path, method in methods.items():
        if not edits.affecting(path):
            swaps.replace(path, method)


def _warning(ltn: ModuleType, left: dict[str, list[str]]) -> str:
    classes = [path.split(".")[1] for path in left]
    causes = dict.fromkeys([f"ltn.{cause}" for causes in left.values() for cause in causes])
    return (
        f"patch_ltn left these alone, so they run unfused: {', '.join(classes)}. In the package at "
        f"{ltn.__file__}, these are missing or differ from LTNtorch {edits.VERSION}: "
        f"{', '.join(causes)}."
    )
