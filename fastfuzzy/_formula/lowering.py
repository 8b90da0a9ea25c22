"""Flattens the connectives under one quantifier into a circuit over tensors on shared axes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends.interface import PMean
from fastfuzzy._backends.program import Body, Gate
from fastfuzzy._formula.tree import And, Atom, Exists, Node, Term, post_order

Shape = tuple[int, ...]


class Problem(NamedTuple):
    """One quantifier without its tensors: all that a plan depends on."""

    body: Body
    atom_shapes: tuple[Shape, ...]  # over the grid's axes, with 1 for a variable that is lacking
    guard_shape: Shape | None
    shape: Shape
    dims: tuple[int, ...]
    mean: PMean
    checked: bool  # every atom is known to lie in [0, 1]

    @property
    def groundings(self) -> int:
        return math.prod(self.shape)

    @property
    def result_shape(self) -> Shape:
        return tuple([size for dim, size in enumerate(self.shape) if dim not in self.dims])


def circuit(term: Term) -> tuple[Body, list[Node], bool]:
    """The body, its leaves (atoms and inner quantifiers), and whether it is a negated bare leaf."""
    nodes: list[Gate | int] = []
    leaves: list[Node] = []
    number_of: dict[Node, int] = {}
    for node in post_order(term.node, lambda node: isinstance(node, And)):
        number_of[node] = len(nodes)
        if isinstance(node, And):
            left, right = [2 * number_of[c.node] + int(c.negated) for c in node.children]
            nodes.append(Gate(left, right, node.eps))
        else:
            nodes.append(len(leaves))
            leaves.append(node)
    if len(nodes) == 1:
        return Body((0,), 0), leaves, term.negated
    return Body(tuple(nodes), 2 * len(nodes) - 2 + int(term.negated)), leaves, False


def lower(quantifier: Exists, negated: bool, checked: bool) -> tuple[Problem, list[Node]]:
    body, leaves, flip_input = circuit(quantifier.children[0])
    grid, guard = quantifier.grid, quantifier.guard
    problem = Problem(
        body,
        tuple([_shape_on(leaf, grid) for leaf in leaves]),
        None if guard is None else _shape_on(guard, grid),
        tuple(grid.values()),
        tuple([dim for dim, name in enumerate(grid) if name in quantifier.bound]),
        PMean(quantifier.p, quantifier.eps, flip_input, negated, float(negated)),
        checked,
    )
    return problem, leaves


def _shape_on(node: Node, grid: dict[str, int]) -> Shape:
    return tuple([node.sizes.get(name, 1) for name in grid])


def align(tensor: Tensor, names: list[str], grid: list[str]) -> Tensor:
    """A view with the grid's axes, of a tensor whose own axes have these names."""
    order = [names.index(name) for name in grid if name in names]
    if order != sorted(order):
        tensor = tensor.permute(order)
    if len(names) == len(grid):
        return tensor
    return tensor[tuple([slice(None) if name in names else None for name in grid])]


def leaf_tensors(
    leaves: list[Node], grid: list[str], inner: dict[Node, Tensor], dtype: torch.dtype | None
) -> list[Tensor]:
    tensors = []
    for leaf in leaves:
        tensor = leaf.current() if isinstance(leaf, Atom) else inner[leaf]
        if dtype is not None and tensor.dtype != dtype:
            tensor = tensor.to(dtype)
        tensors.append(align(tensor, list(leaf.sizes), grid))
    return tensors
