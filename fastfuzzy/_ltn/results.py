"""What patched calls return: truth values that nobody has looked at yet.

Until `.value` is read a result needs no second range check, and a connective's can stay a formula.
From then on the user may change the tensor unseen, so it counts as any other LTNObject.
"""

from collections.abc import Sequence
from typing import Any

import ltn
import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from fastfuzzy import _checks, _stock
from fastfuzzy._base import modes
from fastfuzzy._base.torch_internals import is_plain, version_of
from fastfuzzy._formula import evaluate, explanation
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._ltn import terms
from fastfuzzy._ltn.terms import Term

_UNSUITED = "its parts, options or operands are not those of a formula"
_MOST_NOTES = 8


class Result(ltn.LTNObject, explanation.Explicable):  # type: ignore[misc]
    """Autocast needs no recording, as it changes no connective."""

    _term: Term | None = None  # while it waits
    _atom: Term | None = None  # afterwards
    _number: tuple[float, torch.dtype] | None = None  # in place of a tensor
    _uses, _was_read = 0, False
    _checked_at: int | None = None
    _is_rule = False  # it is a quantifier's, which no further formula takes in
    _is_guarded = False  # LTNtorch's is then in float64
    _INTERNALS = (
        *("_term", "_atom", "_mode", "_tensor", "_checked_at", "_uses", "_was_read"),
        *("_sketch", "_notes", "_is_rule", "_is_guarded", "_number"),
    )

    def __init__(
        self,
        truths: Tensor | Term,
        free_vars: list[str],
        sketch: terms.Sketch | None = None,
        notes: tuple[str, ...] = (),
    ) -> None:
        """A tensor must be known to lie in [0, 1]. The sketch and the notes are for `explain`."""
        self.free_vars, self._sketch, self._notes = free_vars, sketch, notes
        if isinstance(truths, Term):
            self._notes = truths.notes
            self._term, self._mode = truths, (is_inference_mode_enabled(), is_grad_enabled())
        else:
            self._tensor, self._checked_at = truths, version_of(truths)

    @property
    def value(self) -> Tensor:
        self._was_read, self._atom = True, None
        return self._computed(is_read=True)

    @value.setter
    def value(self, value: Tensor) -> None:
        self._keep_its_sketch()
        self._was_read, self._tensor, self._term, self._atom = True, value, None, None
        self._number = None

    def shape(self) -> torch.Size:
        term = self._term
        return self._computed().shape if term is None else torch.Size(term.formula.sizes.values())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        public = {name: item for name, item in vars(self).items() if name not in self._INTERNALS}
        return ltn.LTNObject, (self.value, self.free_vars), public

    def _keep_its_sketch(self) -> None:
        if self._sketch is None and (term := self._term) and term.connectives:
            self._sketch = terms.sketch_of(term.formula)

    def _explanation(self) -> str:
        self._keep_its_sketch()
        fused = [] if self._sketch is None else [explanation.of(self._sketch.with_stand_ins())]
        return "\n".join([*self._notes, *fused]) or "A predicate's values: nothing to evaluate"

    def _computed(self, is_read: bool = False) -> Tensor:
        term = self._term
        if term is None:
            return self._tensor if self._number is None else self._from_its_number(*self._number)
        if term.awaits:
            terms.run_calls([term.formula], is_read and not term.formula.node.is_quantified)
            terms.fill_in(term.formula)
        is_inference, with_grad = self._mode
        if modes.is_eager() and self._mode == (is_inference_mode_enabled(), is_grad_enabled()):
            tensor = self._value_of(term)
        else:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(with_grad):
                tensor = self._value_of(term)
        if not modes.seems_eager():
            return tensor  # it belongs to a transform or a trace, and must end with it
        return self._settle(tensor)

    def keep_as_a_number(self) -> None:
        """For a scalar with no gradient.

        Small tensors that outlive large ones keep the allocator from using that memory again.
        """
        if is_plain(tensor := self._tensor) and tensor.is_cpu:
            self._number, self._mode = (tensor.item(), tensor.dtype), (tensor.is_inference(), False)
            del self._tensor

    def _from_its_number(self, number: float, dtype: torch.dtype) -> Tensor:
        is_inference, _ = self._mode
        with torch.inference_mode(is_inference):
            tensor = torch.scalar_tensor(number, dtype=dtype, device="cpu")
        return self._settle(tensor) if modes.seems_eager() else tensor

    def _value_of(self, term: Term) -> Tensor:
        if not term.connectives:  # a call's tensor, which other results share
            return term.formula.bindings[0].value.clone()
        value_of = terms.value_of if modes.is_eager() else evaluate.value_of
        tensor = value_of(term.formula).contiguous()
        return tensor.double() if self._is_guarded else tensor

    def _settle(self, tensor: Tensor) -> Tensor:
        # If two threads got here, both take the first one's tensor.
        tensor = self.__dict__.setdefault("_tensor", tensor)
        self._keep_its_sketch()
        self._checked_at, self._term, self._number = version_of(tensor), None, None
        return tensor


def unfused(
    value: Tensor,
    free_vars: list[str],
    operator: Any,
    grid: tuple[Tensor, list[str]],
    operands: Sequence[Any],
) -> Any:
    """What an operator gave on the full grid: a tensor with these variables."""
    if not modes.is_eager() or not isinstance(value, Tensor):
        return ltn.LTNObject(value, free_vars)
    truths, names = grid
    reason = explanation.OWN if _stock.identify(operator) is None else _UNSUITED
    note = explanation.unfused(
        operator, dict(zip(names, truths.shape, strict=False)), truths.dtype, reason
    )
    notes = [*[earlier for operand in operands for earlier in _notes_of(operand)], note]
    result = Result(value, free_vars, None, tuple(dict.fromkeys(notes))[-_MOST_NOTES:])
    result._was_read = True  # nothing is known of its range
    return result


def _notes_of(operand: Any) -> tuple[str, ...]:
    return operand._notes if type(operand) is Result else ()


def tensor_of(operand: Any) -> Tensor:
    """The operand's values, for code that neither changes them nor hands them out."""
    return operand._computed() if type(operand) is Result else operand.value


def awaits(operand: Any) -> bool:
    """Whether it depends on a call that was put off."""
    return type(operand) is Result and operand._term is not None and operand._term.awaits


def waiting_term(operand: Any) -> Term | None:
    """That of a closed result which has not been computed, and was made in the present mode."""
    term = operand._term if type(operand) is Result else None
    return term if term and not operand.free_vars and _is_current(term, operand) else None


def is_checked(operand: Any) -> bool:
    if type(operand) is not Result or operand._was_read:
        return False
    # A predicate's model may have kept its output, and changed it since.
    is_unmade = operand._term is not None or operand._number is not None
    return is_unmade or operand._checked_at == version_of(operand._tensor)


def check_range(operand: Any) -> None:
    if not is_checked(operand) and modes.seems_eager():
        values = _checks.truth_tensor(tensor_of(operand), "a formula's value")
        _checks.in_unit_range_now(values, "truth values")


def term_of(operand: Any, is_read_at_once: bool = False) -> Term | None:
    """None unless there is one axis for each variable.

    An atom is a copy, since the operand may change before the formula is read or differentiated.
    """
    if type(operand) is not Result:
        return _atom(operand.value, operand, is_read_at_once)
    term = operand._term
    if term is not None and not operand._is_rule:
        earlier_uses, operand._uses = operand._uses, operand._uses + 1
        is_fused = (is_read_at_once and not earlier_uses) or term.repays_fusing(earlier_uses)
        if is_fused and _is_current(term, operand):
            return term
    tensor, atom = operand._computed(), operand._atom
    if atom and is_checked(operand) and _is_current(atom, operand):
        if torch.equal(atom.formula.bindings[0].value, tensor):
            return atom
        operand._was_read = True  # by somebody who wrote through `.data`
        check_range(operand)
    atom = _atom(tensor, operand, is_read_at_once)
    # Later uses share the copy, where comparing with it waits for no device.
    if _needs_copy(is_read_at_once) and is_checked(operand) and is_plain(tensor) and tensor.is_cpu:
        operand._atom, operand._mode = atom, (is_inference_mode_enabled(), is_grad_enabled())
    return atom


def _is_current(term: Term, result: Result) -> bool:
    same_mode = result._mode == (is_inference_mode_enabled(), is_grad_enabled())
    return same_mode and result.free_vars == [*term.formula.sizes]


def _atom(tensor: Tensor, operand: Any, is_read_at_once: bool) -> Term | None:
    names = operand.free_vars
    if not tensor.dim() == len(names) == len(set(names)) <= MAX_AXES:
        return None
    tensor = tensor.clone() if _needs_copy(is_read_at_once) else tensor
    return terms.atom(tensor, tuple(names), _notes_of(operand))


def _needs_copy(is_read_at_once: bool) -> bool:
    return not is_read_at_once or is_grad_enabled()


def stand_in(operand: Any, is_saved: bool) -> Any:
    """An object for LTNtorch's helpers, which reshape those that they are given.

    Our operators save their inputs for backward, where LTNtorch's save shifted copies.
    """
    value = operand.value.clone() if is_saved and is_grad_enabled() else operand.value
    return ltn.LTNObject(value, list(operand.free_vars))
