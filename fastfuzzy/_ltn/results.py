"""What patched calls return: truth values that nobody has looked at yet.

Until `.value` is read a result needs no second range check, and a connective's can stay a formula.
From then on the user may change the tensor unseen, so it counts as any other LTNObject.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ltn
import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._formula import evaluate, tree
from fastfuzzy._runtime import modes, torch_internals

# Computing a longer formula at each use would take longer than reading its stored values does.
_MAX_CONNECTIVES = 32
_MAX_STORED_GROUNDINGS = 2**26


class Term(NamedTuple):
    """A formula over copies of its atoms, so that the originals may change before it is read."""

    node: tree.Node
    connectives: int
    largest_atom: int
    needs_grad: bool

    @classmethod
    def over(cls, node: tree.Node, operands: Sequence["Term"]) -> "Term":
        _, connectives, largest_atoms, needs_grad = zip(*operands, strict=True)
        return cls(node, 1 + sum(connectives), max(largest_atoms), any(needs_grad))

    def repays_fusing(self, was_used: bool) -> bool:
        """Otherwise its values are better stored, and its atoms let go."""
        is_long = self.connectives > _MAX_CONNECTIVES
        groundings = math.prod(self.node.sizes.values())
        if groundings <= self.largest_atom:
            return self.needs_grad and not (was_used or is_long)
        return not (was_used and is_long) or groundings > _MAX_STORED_GROUNDINGS


def _grad_mode() -> tuple[bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


def value_of(node: tree.Node) -> Tensor:
    """What it saves depends on which results were read before, so no checkpoint may count it."""
    if not modes.is_eager() or not torch_internals.has_saved_tensor_hooks():
        return evaluate.value_of(node)
    with torch_internals.without_saved_tensor_hooks():
        return evaluate.value_of(node)


class Result(ltn.LTNObject):  # type: ignore[misc]
    """Autocast needs no recording, as it changes no connective."""

    _term: Term | None = None
    _was_used = _was_read = False
    _version: int | None = None
    _INTERNALS = ("_term", "_mode", "_tensor", "_version", "_was_used", "_was_read")

    def __init__(self, truths: Tensor | Term, free_vars: list[str]) -> None:
        """A tensor must be known to lie in [0, 1]."""
        self.free_vars = free_vars
        if isinstance(truths, Term):
            self._term, self._mode = truths, _grad_mode()
        else:
            self._tensor, self._version = truths, torch_internals.version_of(truths)

    @property
    def value(self) -> Tensor:
        self._was_read = True
        return self._computed()

    @value.setter
    def value(self, value: Tensor) -> None:
        self._was_read, self._tensor, self._term = True, value, None

    def shape(self) -> torch.Size:
        term = self._term
        return self._tensor.shape if term is None else torch.Size(term.node.sizes.values())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        public = {name: item for name, item in vars(self).items() if name not in self._INTERNALS}
        return ltn.LTNObject, (self.value, self.free_vars), public

    def _computed(self) -> Tensor:
        term = self._term
        if term is None:
            return self._tensor
        if modes.is_eager() and self._mode == _grad_mode():
            tensor = value_of(term.node).contiguous()
        else:
            is_inference, with_grad = self._mode
            with torch.inference_mode(is_inference), torch.set_grad_enabled(with_grad):
                tensor = value_of(term.node).contiguous()
            if not modes.seems_eager():
                return tensor  # it belongs to a transform or a trace, and must end with it
        # If two threads got here, both take the first one's tensor.
        tensor = self.__dict__.setdefault("_tensor", tensor)
        self._version, self._term = torch_internals.version_of(tensor), None
        return tensor


def tensor_of(operand: Any) -> Tensor:
    """The operand's values, for code that neither changes them nor hands them out."""
    return operand._computed() if type(operand) is Result else operand.value


def is_checked(operand: Any) -> bool:
    if type(operand) is not Result or operand._was_read:
        return False
    # A predicate's model may have kept its output, and changed it since.
    return bool(operand._term) or operand._version == torch_internals.version_of(operand._tensor)


def check_range(operand: Any) -> None:
    if modes.seems_eager() and not is_checked(operand):
        values = _checks.truth_tensor(tensor_of(operand), "a formula's value")
        _checks.in_unit_range_now(values, "truth values")


def term_of(operand: Any, is_read_at_once: bool = False) -> Term | None:
    """None unless there is one axis for each variable."""
    term = operand._term if type(operand) is Result else None
    if term is not None:
        was_used, operand._was_used = operand._was_used, True
        is_unchanged = operand._mode == _grad_mode() and operand.free_vars == [*term.node.sizes]
        if is_unchanged and ((is_read_at_once and not was_used) or term.repays_fusing(was_used)):
            return term
    value, names = tensor_of(operand), tuple(operand.free_vars)
    if not value.dim() == len(names) == len(set(names)):
        return None
    needs_grad = value.requires_grad and torch.is_grad_enabled()
    if needs_grad or not is_read_at_once:
        value = value.clone()
    return Term(tree.Atom(value, names, True), 0, value.numel(), needs_grad)


def stand_in(operand: Any) -> Any:
    """A copy for LTNtorch's helpers, which reshape the objects that they are given."""
    return ltn.LTNObject(operand.value, list(operand.free_vars))
