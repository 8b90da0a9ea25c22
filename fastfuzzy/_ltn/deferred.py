"""LTNObjects whose value is a formula until somebody reads it."""

import weakref
from collections.abc import Sequence
from typing import Any

import ltn
import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._formula import evaluate, tree
from fastfuzzy._runtime import modes, torch_internals

_PRIVATE = ("_node", "_mode", "_value", "_checked")


def _grad_mode() -> tuple[bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


class Deferred(ltn.LTNObject):  # type: ignore[misc]
    """Autocast needs no recording: nothing is deferred whose result it would change."""

    def __init__(self, node: tree.Node) -> None:
        self._node: tree.Node | None = node
        self._mode = _grad_mode()
        self.free_vars = list(node.sizes)

    @property
    def value(self) -> Tensor:
        if self._node is not None:
            with torch.inference_mode(self._mode[0]), torch.set_grad_enabled(self._mode[1]):
                self.value = evaluate.value_of(self._node).contiguous()
            mark_checked(self)
        return self._value

    @value.setter
    def value(self, value: Tensor) -> None:
        # From here on the user holds the tensor, and may change it or hook its gradient.
        self._node, self._value = None, value

    def shape(self) -> torch.Size:
        if self._node is None:
            return self._value.shape
        return torch.Size(self._node.sizes.values())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        public = {name: item for name, item in vars(self).items() if name not in _PRIVATE}
        return ltn.LTNObject, (self.value, self.free_vars), public


def _pending(operand: Any) -> tree.Node | None:
    """The operand's formula, if computing it as part of another one would change nothing."""
    if type(operand) is not Deferred or operand._node is None or operand._mode != _grad_mode():
        return None
    return operand._node if operand.free_vars == list(operand._node.sizes) else None


class _RangeCheck:
    """Remembers that a tensor lay in [0, 1], and the copy of it that formulas share."""

    def __init__(self, tensor: Tensor, version: int) -> None:
        self.version = version
        self.copies: dict[tuple[str, ...], tree.Atom] = {}  # by their variables
        copies = self.copies
        self.tensor = weakref.ref(tensor, lambda _: copies.clear())

    def holds_for(self, tensor: Tensor) -> bool:
        return self.tensor() is tensor and self.version == torch_internals.version_of(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a pickled LTNObject must open without this package


def _range_check_of(operand: Any) -> _RangeCheck | None:
    check = getattr(operand, "_checked", None)
    return check if isinstance(check, _RangeCheck) and check.holds_for(operand.value) else None


def mark_checked(result: Any) -> Any:
    value = result.value
    # Fused optimisers and `.data` change a trainable tensor without changing its version.
    is_tracked = modes.is_eager() and not (value.is_leaf and value.requires_grad)
    if is_tracked and (version := torch_internals.version_of(value)) is not None:
        result._checked = _RangeCheck(value, version)
    return result


def check_range(operand: Any) -> None:
    """Reads each tensor once, however many connectives use it."""
    if (type(operand) is Deferred and operand._node is not None) or not modes.seems_eager():
        return
    if _range_check_of(operand) is None:
        values = _checks.truth_tensor(operand.value, "a formula's value")
        _checks.in_unit_range_now(values, "truth values")
        mark_checked(operand)


def node_of(operand: Any, snapshot: bool) -> tree.Node | None:
    """None unless there is one axis for each variable.

    With `snapshot` the tensor is copied, so that it may change before the formula is read: an
    optimiser step does that to a trainable constant.
    """
    if (node := _pending(operand)) is not None and not node.quantified:
        return node
    value, names = operand.value, tuple(operand.free_vars)
    if not value.dim() == len(names) == len(set(names)):
        return None
    if not snapshot:
        return tree.Atom(value, names, True)
    # A tensor that autograd computed changes only in ways that its version shows, so the many
    # rules that use one predicate can share a copy.
    check, base = _range_check_of(operand), torch_internals.base_of(value)
    if check is None or base is None or base.grad_fn is None or not torch.is_grad_enabled():
        return tree.Atom(value.clone(), names, True)
    if names not in check.copies:
        check.copies[names] = tree.Atom(value.clone(), names, True)
    return check.copies[names]


def batched(formulas: Sequence[Any]) -> list[Any]:
    """The same formulas, with each rule that is still waiting replaced by its value."""
    nodes = dict(enumerate(map(_pending, formulas))) if modes.is_eager() else {}
    rules = {number: node for number, node in nodes.items() if isinstance(node, tree.Quantified)}
    values = dict(zip(rules, evaluate.values_of([*rules.values()]), strict=True))
    return [values.get(i, formula) for i, formula in enumerate(formulas)]


def stand_in(operand: Any) -> Any:
    """A copy for LTNtorch's helpers, which reshape the objects that they are given."""
    return ltn.LTNObject(operand.value, list(operand.free_vars))
