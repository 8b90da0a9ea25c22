"""The formulas behind patched calls, each split into its tensors and its *pattern*: all the rest.

A training step makes the same patterns as the one before. They are looked up, with all that follows
from them, because on a small batch building and lowering a tree takes longer than the kernels do.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends.selection import requested
from fastfuzzy._base import caches, torch_internals
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks
from fastfuzzy._formula import evaluate, tree
from fastfuzzy._runtime import routing

# Computing so few connectives again at each use is as quick as reading their stored values.
_CHEAP_CONNECTIVES = 8
MAX_CONNECTIVES = 32
_MAX_STORED_GROUNDINGS = 2**26
# Batch sizes vary, and p may follow a schedule.
_remembered = caches.memo


@dataclasses.dataclass(eq=False, slots=True)
class Pattern:
    make: Callable[..., tree.Node]  # from an atom's tensor, or from the operands' nodes
    sketch: tree.Node  # a node with the right sizes, dtype and device
    connectives: int
    held_values: int  # in its atoms
    needs_grad: bool
    is_plain: bool
    notes: tuple[str, ...]  # for `explain`, on whatever was not fused on the way to its atoms
    # By the back end that is asked for: the launch and its tensors' places, if one launch will do.
    launches: dict[str, tuple[routing.Call, Sequence[int]] | None] = dataclasses.field(
        default_factory=dict
    )
    waits_for_others: bool = False  # it is a rule that SatAgg has been given many of

    def repays_fusing(self, earlier_uses: int) -> bool:
        """Otherwise its values are better stored, and its atoms let go."""
        groundings = math.prod(self.sketch.sizes.values())
        if groundings <= self.held_values:
            return self.needs_grad and not earlier_uses and self.connectives <= MAX_CONNECTIVES
        is_costly = self.connectives > _CHEAP_CONNECTIVES
        is_repeated = is_costly and earlier_uses * self.connectives > MAX_CONNECTIVES
        return not is_repeated or groundings > _MAX_STORED_GROUNDINGS


class Term:
    """`tensors` are its atoms' in order. A long formula has None."""

    __slots__ = ("children", "pattern", "tensor", "tensors")

    def __init__(
        self, pattern: Pattern, children: Sequence["Term"], tensor: Tensor | None = None
    ) -> None:
        self.pattern, self.children, self.tensor = pattern, children, tensor
        self.tensors: tuple[Tensor, ...] | None = () if tensor is None else (tensor,)
        for child in children:
            if child.tensors is None or pattern.connectives > MAX_CONNECTIVES:
                self.tensors = None
                break
            self.tensors += child.tensors


def atom(tensor: Tensor, names: tuple[str, ...], notes: tuple[str, ...] = ()) -> Term:
    """Of a tensor that lies in [0, 1], and that nobody will change."""
    is_plain = torch_internals.is_plain(tensor)
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return Term(_atom_pattern(names, layout, tensor.requires_grad, is_plain, notes), (), tensor)


@_remembered
def _atom_pattern(
    names: tuple[str, ...],
    layout: tuple[Any, ...],
    needs_grad: bool,
    is_plain: bool,
    notes: tuple[str, ...],
) -> Pattern:
    shape, _, dtype, device = layout
    make = functools.partial(tree.Atom, names=names, in_range=True)
    sketch = make(torch.empty((), dtype=dtype, device=device).expand(shape))
    return Pattern(make, sketch, 0, shape.numel(), needs_grad, is_plain, notes)


def over(operands: Sequence[Term], build: Callable[..., tree.Node], *details: Any) -> Term:
    """The term for `build(*details, *nodes)`. A ValueError says that the operands clash."""
    return Term(_pattern(build, details, *[term.pattern for term in operands]), operands)


@_remembered
def _pattern(
    build: Callable[..., tree.Node], details: tuple[Any, ...], *operands: Pattern
) -> Pattern:
    make = functools.partial(build, *details)
    return Pattern(
        make,
        make(*[operand.sketch for operand in operands]),
        1 + sum(operand.connectives for operand in operands),
        sum(operand.held_values for operand in operands),
        any(operand.needs_grad for operand in operands),
        all(operand.is_plain for operand in operands),
        tuple(dict.fromkeys([note for operand in operands for note in operand.notes])),
    )


def node_of(root: Term) -> tree.Node:
    nodes: dict[Term, tree.Node] = {}
    for term in tree.post_order(root):
        make, operands = term.pattern.make, [nodes[child] for child in term.children]
        nodes[term] = make(*operands) if operands else make(term.tensor)
    return nodes[root]


def over_distinct_tensors(term: Term) -> tree.Node:
    """Lowering would merge equal ones, which the next term of this pattern may not have."""
    if term.tensor is not None:
        return term.pattern.make(term.tensor.detach())
    return term.pattern.make(*map(over_distinct_tensors, term.children))


def value_of(term: Term) -> Tensor:
    """In eager mode."""
    tensors, launches, request = term.tensors, term.pattern.launches, requested()
    if tensors is not None and term.pattern.is_plain and not has_saved_tensor_hooks():
        if request not in launches:
            launches[request] = evaluate.as_one_call(over_distinct_tensors(term), request)
        if launch := launches[request]:
            call, places = launch
            return routing.apply_directly(call, call.p, *[tensors[place] for place in places])[0]
    return value_of_node(node_of(term))


def value_of_node(node: tree.Node) -> Tensor:
    """What it saves depends on which results were read before, so no checkpoint may count it."""
    if not has_saved_tensor_hooks():
        return evaluate.value_of(node)
    with torch_internals.without_saved_tensor_hooks():
        return evaluate.value_of(node)
