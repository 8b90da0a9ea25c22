"""The formulas behind patched calls, with what the adapter must know to fuse or to store them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, torch_internals
from fastfuzzy._formula import evaluate
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._logic import labels
from fastfuzzy._logic.nodes import Node, interned
from fastfuzzy._ltn.calls import ledger
from fastfuzzy._ltn.calls.call import Call

# Computing so few connectives again at each use is as quick as reading their stored values.
_CHEAP_CONNECTIVES = 8
MAX_CONNECTIVES = 32
_MAX_STORED_GROUNDINGS = 2**26


class Term:
    __slots__ = ("awaits", "connectives", "formula", "held_values", "needs_grad", "notes")

    def __init__(self, formula: Bound, operands: Sequence["Term"]) -> None:
        self.formula, self.connectives = formula, 1 if operands else 0
        self.held_values, self.needs_grad = 0, False  # of its atoms
        self.awaits = False  # some of them are calls that were put off
        self.notes: tuple[str, ...] = ()  # for `explain`, on what was not fused on the way to them
        for operand in operands:
            self.connectives += operand.connectives
            self.held_values += operand.held_values
            self.needs_grad |= operand.needs_grad
            self.awaits |= operand.awaits
            if operand.notes:
                self.notes = tuple(dict.fromkeys(self.notes + operand.notes))

    def repays_fusing(self, earlier_uses: int) -> bool:
        """Otherwise its values are better stored, and its atoms let go."""
        if self.awaits and (self.connectives * (earlier_uses + 1) <= MAX_CONNECTIVES):
            return True
        groundings = math.prod(self.formula.sizes.values())
        if groundings <= self.held_values:
            return self.needs_grad and not earlier_uses and self.connectives <= MAX_CONNECTIVES
        is_costly = self.connectives > _CHEAP_CONNECTIVES
        is_repeated = is_costly and earlier_uses * self.connectives > MAX_CONNECTIVES
        return not is_repeated or groundings > _MAX_STORED_GROUNDINGS


@caches.memo
def outline_of_an_atom(
    names: tuple[str, ...], shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[Node, dict[str, int]]:
    """Its node and its sizes, for variables that differ."""
    node = interned(labels.Atom(names, dtype, True), (), (), 1, 1)
    return node, dict(zip(names, shape, strict=True))


def atom(tensor: Tensor, names: tuple[str, ...], notes: tuple[str, ...] = ()) -> Term:
    """Of a tensor that lies in [0, 1], and that nobody will change."""
    node, sizes = outline_of_an_atom(names, tensor.shape, tensor.dtype)
    term = Term(Bound(node, (Binding(tensor),), sizes, tensor.device), ())
    term.held_values, term.needs_grad, term.notes = tensor.numel(), tensor.requires_grad, notes
    return term


class Awaited(Binding):
    """Its value is a call, until a formula needs the tensor."""

    __slots__ = ("is_used",)

    def __init__(self, call: Call) -> None:
        self.value, self.name, self.source, self.layout = call, None, None, None
        self.is_used = False  # from then on it stays with its call, freed or not


def awaited(call: Call, node: Node, sizes: dict[str, int]) -> Term:
    term = Term(Bound(node, (Awaited(call),), sizes, call.device), ())
    term.held_values, term.needs_grad, term.awaits = call.pattern.rows, call.requires_grad, True
    return term


def run_calls(formulas: Iterable[Bound], is_one_of_many: bool = False) -> None:
    """All that these wait for, together."""
    calls = []
    for formula in formulas:
        for binding in formula.bindings:
            if type(binding) is Awaited and type(call := binding.value) is Call:
                if call.run is not None and not binding.is_used:
                    call = binding.value = ledger.renewed(call)
                binding.is_used = True
                calls.append(call)
    ledger.compute(calls, is_one_of_many)


def fill_in(formula: Bound) -> None:
    """Its calls, which have run, give way to their tensors."""
    for binding in formula.bindings:
        if type(binding.value) is Call:
            binding.value = binding.value.result()


class Sketch(NamedTuple):
    """A formula that has let its tensors go."""

    node: Node
    outlines: tuple[Any, ...]  # a p that is a number, or a tensor's shape, dtype and requires_grad
    device: torch.device

    def with_stand_ins(self) -> Bound:
        def stand_in(outline: Any) -> Any:
            if isinstance(outline, float):
                return outline
            shape, dtype, _ = outline
            return torch.ones((), dtype=dtype, device=self.device).expand(shape)

        bindings = tuple([Binding(stand_in(outline)) for outline in self.outlines])
        return Bound(self.node, bindings, {}, self.device)


def sketch_of(formula: Bound) -> Sketch:
    values = [binding.value for binding in formula.bindings]
    outlines = [v if type(v) is float else (v.shape, v.dtype, v.requires_grad) for v in values]
    return Sketch(formula.node, tuple(outlines), formula.device)


def value_of(formula: Bound) -> Tensor:
    """What it saves depends on which results were read before, so no checkpoint may count it."""
    if not torch_internals.has_saved_tensor_hooks():
        return evaluate.value_of(formula)
    with torch_internals.without_saved_tensor_hooks():
        return evaluate.value_of(formula)
