"""Rules of one pattern share their launches when they meet in SatAgg.

Each keeps an autograd node of its own. Through a shared one, a rule's `backward()` would go on into
the other rules' graphs and free them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, is_eager, is_plain
from fastfuzzy._formula import rule_sets
from fastfuzzy._ltn import terms
from fastfuzzy._ltn.results import Result
from fastfuzzy._ltn.terms import Pattern, Term

_FEWEST_RULES = 16


def compute_together(rules: Sequence[Any]) -> None:
    """Those that wait get their values. Where there are enough, the next step's will wait."""
    if len(rules) < _FEWEST_RULES or not is_eager() or has_saved_tensor_hooks():
        return
    groups: dict[Pattern, list[Result]] = {}
    for rule in dict.fromkeys([rule for rule in rules if type(rule) is Result]):
        if rule._rule is not None:
            groups.setdefault(rule._rule, []).append(rule)
    for pattern, members in groups.items():
        pattern.waits_for_others = len(members) >= _FEWEST_RULES and _suits_stacking(pattern)
        waiting = {member: term for member in members if (term := member._term)}
        if len(waiting) >= _FEWEST_RULES and torch.is_grad_enabled():
            batch = _Batch([*waiting.values()])
            for number, (member, term) in enumerate(waiting.items()):
                value = _apply((batch, number), *term.tensors or ())
                member._settle(value.detach() if batch.is_inert else value)


def _suits_stacking(pattern: Pattern) -> bool:
    rule = pattern.sketch
    is_small = (
        pattern.held_values <= rule_sets.MOST_STACKED
        and pattern.connectives <= terms.MAX_CONNECTIVES
    )
    return is_small and pattern.is_plain and not rule.sizes and rule.dtype.itemsize > 2


class _Batch:
    """A graph apart, which gives each rule's value, and its gradient for a weight of 1."""

    def __init__(self, rules: list[Term]) -> None:
        self.rule = terms.over_distinct_tensors(rules[0])
        columns = list(zip(*[rule.tensors or () for rule in rules], strict=True))
        with torch.no_grad():
            self._stacks = [
                torch.stack(each).requires_grad_(each[0].requires_grad) for each in columns
            ]
        self._value = rule_sets.value_of_stacks(self.rule, self._stacks)
        self.values, self.is_inert = self._value.detach().unbind(), not self._value.requires_grad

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
            value = rule_sets.value_of_stacks(batch.rule, stacks)[0]
        found = _gradients(value, stacks, incoming, is_recorded)
        return None, *[None if each is None else each[0] for each in found]


_apply = torch_internals.direct_apply(_Member)
