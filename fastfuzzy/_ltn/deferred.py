"""LTNObjects whose value is a formula until somebody reads it."""

import weakref
from collections.abc import Sequence
from typing import Any

import ltn
import torch
from torch import Tensor

from fastfuzzy import _checks, _modes
from fastfuzzy._formula import batching, evaluate, tree

_PRIVATE = ("_term", "_mode", "_value", "_checked")


def _grad_mode() -> tuple[bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


class Deferred(ltn.LTNObject):  # type: ignore[misc]
    """Autocast needs no recording: nothing is deferred whose result it would change."""

    def __init__(self, term: tree.Term) -> None:
        self._term: tree.Term | None = term
        self._mode = _grad_mode()
        self.free_vars = list(term.node.sizes)

    @property
    def value(self) -> Tensor:
        if self._term is not None:
            with torch.inference_mode(self._mode[0]), torch.set_grad_enabled(self._mode[1]):
                value = evaluate.value_of(self._term).contiguous()
                # A double negation gives back an atom's tensor, which other formulas still use.
                self.value = value if self._term.node.children else value.clone()
            mark_checked(self)
        return self._value

    @value.setter
    def value(self, value: Tensor) -> None:
        # From here on the user holds the tensor, and may change it or hook its gradient.
        self._term, self._value = None, value

    def shape(self) -> torch.Size:
        if self._term is None:
            return self._value.shape
        return torch.Size(self._term.node.sizes.values())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        public = {name: item for name, item in vars(self).items() if name not in _PRIVATE}
        return ltn.LTNObject, (self.value, self.free_vars), public


def _pending(operand: Any) -> tree.Term | None:
    """The operand's formula, if computing it as part of another one would change nothing."""
    if type(operand) is not Deferred or operand._term is None or operand._mode != _grad_mode():
        return None
    return operand._term if operand.free_vars == list(operand._term.node.sizes) else None


class _Stamp(weakref.ref[Tensor]):
    """A tensor that was in range at this version. Its copy dies with it; it pickles as ()."""

    __slots__ = ("copy", "version")
    copy: tree.Term | None
    version: int

    def release(self) -> None:
        self.copy = None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def mark_checked(result: Any) -> Any:
    value = result.value
    # Fused optimisers and `.data` change a trainable tensor without changing its version.
    if _modes.is_eager() and not (value.is_inference() or (value.is_leaf and value.requires_grad)):
        result._checked = stamp = _Stamp(value, _Stamp.release)
        stamp.copy, stamp.version = None, value._version
    return result


def check_range(operand: Any) -> None:
    """Reads each tensor once, however many connectives use it."""
    if (type(operand) is Deferred and operand._term is not None) or not _modes.is_eager():
        return
    value = operand.value
    stamp: Any = getattr(operand, "_checked", ())
    same_tensor = isinstance(stamp, _Stamp) and stamp() is value
    if not (same_tensor and stamp.version == value._version):
        _checks.in_unit_range(_checks.truth_tensor(value, "a formula's value"), "truth values")
        mark_checked(operand)


def term_of(operand: Any, snapshot: bool) -> tree.Term | None:
    """None unless there is one axis for each variable.

    With `snapshot` the tensor is copied, so that it may change before the formula is read: an
    optimiser step does that to a trainable constant.
    """
    if (term := _pending(operand)) is not None and not term.node.quantified:
        return term
    value, names = operand.value, operand.free_vars
    if not value.dim() == len(names) == len(set(names)):
        return None
    if not snapshot:
        return tree.Term(tree.Atom(value, names, True, None))
    # A tensor that autograd computed changes only in ways that its version shows, so the many
    # rules that use one predicate can share a copy. `check_range` has just renewed the stamp.
    stamp: Any = getattr(operand, "_checked", ())
    base = value if value._base is None else value._base
    if not (stamp and base.grad_fn is not None and torch.is_grad_enabled()):
        return tree.Term(tree.Atom(value.clone(), names, True, None))
    if stamp.copy is None or list(stamp.copy.node.sizes) != names:
        stamp.copy = tree.Term(tree.Atom(value.clone(), names, True, None))
    return stamp.copy


def batched(formulas: Sequence[Any]) -> list[Any]:
    """The same formulas, with each rule that is still waiting replaced by its value."""
    terms = dict(enumerate(map(_pending, formulas))) if _modes.is_eager() else {}
    rules = {i: term for i, term in terms.items() if term and isinstance(term.node, tree.Exists)}
    values = dict(zip(rules, batching.values_of([*rules.values()]), strict=True))
    return [values.get(i, formula) for i, formula in enumerate(formulas)]


def stand_in(operand: Any) -> Any:
    """A copy for LTNtorch's helpers, which reshape the objects that they are given."""
    return ltn.LTNObject(operand.value, list(operand.free_vars))
