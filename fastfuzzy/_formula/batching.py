"""Evaluates many small rules of one form as one formula, with a variable that numbers them.

On a small grid a rule's cost is nearly all Python and launch overhead, which they then share.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fastfuzzy._backends.interface import MAX_AXES
from fastfuzzy._backends.program import Body, Gate
from fastfuzzy._formula import evaluate, lowering, tree
from fastfuzzy._formula.tree import Term

# Past this, copying the atoms into one tensor costs more than the overhead does.
_MAX_GROUNDINGS = 2**14
_RULE = "\0rule"


def suits(shape: torch.Size) -> bool:
    """Whether a rule over a grid of this shape gains from being batched."""
    return shape.numel() <= _MAX_GROUNDINGS and len(shape) < MAX_AXES


def values_of(rules: Sequence[Term]) -> list[Tensor]:
    """Each rule is a quantifier with no guard, a number for p, and only atoms below it."""
    groups: dict[Hashable, tuple[Body, bool, dict[int, list[tree.Node]]]] = {}
    for number, (node, negated) in enumerate(rules):
        assert isinstance(node, tree.Exists)
        body, leaves, flipped = lowering.circuit(node.children[0])
        atoms = [(*leaf.sizes.items(), leaf.dtype) for leaf in leaves]
        form = body, flipped, negated, node.p, node.eps, node.device, *node.bound, *atoms
        groups.setdefault(form, (body, flipped, {}))[2][number] = leaves

    values: dict[int, Tensor] = {}
    for body, flipped, members in groups.values():
        first = rules[next(iter(members))]
        if len(members) == 1:
            found: Sequence[Tensor] = [evaluate.value_of(first)]
        else:
            found = evaluate.value_of(_stacked(first, body, flipped, [*members.values()])).unbind()
        values.update(zip(members, found, strict=True))
    return [values[number] for number in range(len(rules))]


def _stacked(model: Term, body: Body, flipped: bool, members: list[list[tree.Node]]) -> Term:
    nodes: list[tree.Node] = []

    def term(literal: int) -> Term:
        return Term(nodes[literal >> 1], bool(literal & 1))

    for node in body.nodes:
        if isinstance(node, Gate):
            nodes.append(tree.And(term(node.left), term(node.right), node.eps))
        else:
            atoms = [leaves[node] for leaves in members]
            names = [*atoms[0].sizes]
            stack = torch.stack(lowering.leaf_tensors(atoms, names, {}, None))
            nodes.append(tree.Atom(stack, [_RULE, *names], all(a.checked for a in atoms), None))
    rule = model.node
    assert isinstance(rule, tree.Exists)
    stacked = tree.Exists(rule.bound, term(body.root ^ flipped), None, rule.p, rule.eps)
    return Term(stacked, model.negated)
