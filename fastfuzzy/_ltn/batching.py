"""Rules of one form share their launches when they meet in SatAgg.

Each keeps an autograd node of its own. Through a shared one, a rule's `backward()` would go on into
the other rules' graphs and free them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import caches, torch_internals
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, is_eager, is_plain
from fastfuzzy._compile.stacking import MOST_STACKED
from fastfuzzy._formula import bound, evaluate
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._logic.labels import RULE
from fastfuzzy._ltn.results import Result
from fastfuzzy._ltn.terms import Sketch

_FEWEST_RULES = 16
# Whether SatAgg was last given many such rules.
_crowds: caches.Table[bool] = caches.Table(2**12)
waits_for_others = _crowds.get


def compute_together(rules: Sequence[Any]) -> None:
    """Those that wait get their values. Where there are enough, the next step's will wait."""
    if len(rules) < _FEWEST_RULES or not is_eager() or has_saved_tensor_hooks():
        return
    groups: dict[Sketch, list[Result]] = {}
    for rule in dict.fromkeys([rule for rule in rules if type(rule) is Result]):
        if rule._is_rule and rule._sketch is not None:
            groups.setdefault(rule._sketch, []).append(rule)
    for sketch, members in groups.items():
        _crowds.keep(sketch, len(members) >= _FEWEST_RULES and _suits_stacking(sketch))
        waiting = {member: member._term.formula for member in members if member._term}
        atoms = [[binding.value for binding in rule.bindings[:-1]] for rule in waiting.values()]
        are_plain = all(is_plain(tensor) for tensors in atoms for tensor in tensors)
        if len(waiting) >= _FEWEST_RULES and torch.is_grad_enabled() and are_plain:
            batch = _Batch(next(iter(waiting.values())), atoms)
            for number, (member, tensors) in enumerate(zip(waiting, atoms, strict=True)):
                value = _apply((batch, number), *tensors)
                member._settle(value.detach() if batch.is_inert else value)


def _suits_stacking(rule: Sketch) -> bool:
    if rule.node.has_parameters:
        return False
    *atoms, p = rule.outlines
    is_small = sum(shape.numel() for shape, _, _ in atoms) <= MOST_STACKED
    return (
        is_small and type(p) is float and not rule.node.variables and rule.node.dtype.itemsize > 2
    )


class _Batch:
    """A graph apart, which gives each rule's value, and its gradient for a weight of 1."""

    def __init__(self, rule: Bound, atoms: list[list[Tensor]]) -> None:
        """One of the rules, whose last binding is p, and the tensors of each."""
        self._node, self._p, self._device = rule.node, rule.bindings[-1], rule.device
        with torch.no_grad():
            self._stacks = [
                torch.stack(each).requires_grad_(each[0].requires_grad)
                for each in zip(*atoms, strict=True)
            ]
        self._value = self.value_of(self._stacks)
        self.values, self.is_inert = self._value.detach().unbind(), not self._value.requires_grad

    def value_of(self, stacks: list[Tensor]) -> Tensor:
        rules = Bound(self._node, (*map(Binding, stacks), self._p), {}, self._device)
        return evaluate.value_of(bound.taken_apart(rules, leading=(RULE,)).bound)

    @functools.cached_property
    def slopes(self) -> list[Sequence[Tensor]]:
        """By atom and rule. It is empty for an atom that no gradient reaches."""
        found = _gradients(self._value, self._stacks, torch.ones_like(self._value), False)
        return [() if each is None else each.unbind() for each in found]


def _gradients(
    value: Tensor, stacks: list[Tensor], incoming: Tensor, is_recorded: bool
) -> list[Tensor | None]:
    learnt = [stack for stack in stacks if stack.requires_grad]
    gradients = torch.autograd.grad(
        value, learnt, incoming, create_graph=is_recorded, allow_unused=True
    )
    return [*map(dict(zip(learnt, gradients, strict=True)).get, stacks)]


class _Member(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, place: tuple[_Batch, int], *tensors: Tensor) -> Tensor:
        batch, number = ctx.place = place
        ctx.save_for_backward(*tensors)
        return batch.values[number].clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        (batch, number), tensors = ctx.place, ctx.saved_tensors
        if not torch.is_grad_enabled() and is_eager() and is_plain(incoming):
            return None, *[incoming * slopes[number] if slopes else None for slopes in batch.slopes]
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            stacks = [tensor[None] for tensor in tensors]
            value = batch.value_of(stacks)[0]
        found = _gradients(value, stacks, incoming, is_recorded)
        return None, *[None if each is None else each[0] for each in found]


_apply = torch_internals.direct_apply(_Member)
