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
    if not isinstance(term.node, And):
        return Body((0,), 0), [term.node], term.negated
    nodes: list[Gate | int] = []
    leaves: list[Node] = []
    literal_of: dict[Node, int] = {}
    for node in post_order(term.node, And):
        literal_of[node] = 2 * len(nodes)
        if isinstance(node, And):
            (a, not_a), (b, not_b) = node.children
            nodes.append(Gate(literal_of[a] + int(not_a), literal_of[b] + int(not_b), node.eps))
        else:
            nodes.append(len(leaves))
            leaves.append(node)
    return Body(tuple(nodes), literal_of[term.node] + int(term.negated)), leaves, False


def lower(quantifier: Exists, negated: bool) -> tuple[Problem, list[Node]]:
    body, leaves, flip_input = circuit(quantifier.children[0])
    grid, guard = quantifier.grid, quantifier.guard
    shape = tuple(grid.values())

    def shape_of(node: Node) -> Shape:
        sizes = node.sizes
        return shape if len(sizes) == len(grid) else tuple([sizes.get(name, 1) for name in grid])

    problem = Problem(
        body,
        tuple([shape_of(leaf) for leaf in leaves]),
        None if guard is None else shape_of(guard),
        shape,
        tuple([dim for dim, name in enumerate(grid) if name in quantifier.bound]),
        PMean(quantifier.p, quantifier.eps, flip_input, negated, float(negated)),
        quantifier.checked,
    )
    return problem, leaves


def align(tensor: Tensor, names: list[str], grid: list[str]) -> Tensor:
    """A view with the grid's axes, of a tensor whose own axes have these names."""
    if names == grid:
        return tensor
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
