"""Evaluates a formula's quantifiers from the inside out, each as its plan says."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _dispatch, _modes
from fastfuzzy._autograd import Reduction
from fastfuzzy._backends import reference, selection
from fastfuzzy._backends.interface import FormulaKernels, arithmetic_dtype
from fastfuzzy._formula import contraction, lowering, planner, streaming, unfused
from fastfuzzy._formula.lowering import Problem
from fastfuzzy._formula.tree import Atom, Exists, Node, Term, post_order


class Stage(NamedTuple):
    """One quantifier, ready to run."""

    node: Exists
    problem: Problem
    leaves: list[Node]
    plan: planner.Plan | None  # None where every torch operation must be seen: see _modes
    backend: str
    kernels: FormulaKernels | None


def stages(root: Term, strategy: str | None = None) -> Iterator[Stage]:
    nodes = post_order(root.node, lambda node: True)
    quantifiers = [node for node in nodes if isinstance(node, Exists)]
    atoms = [node for node in nodes if isinstance(node, Atom)]
    checked = all(atom.checked for atom in atoms)
    atoms += [node.guard for node in quantifiers if node.guard is not None]
    plain = _modes.is_eager() and all(_modes.is_plain(atom.tensor) for atom in atoms)
    for node in quantifiers:
        # Only the root is negated here. An inner one hands over R itself, as 1 - R would round.
        problem, leaves = lowering.lower(node, node is root.node and root.negated, checked)
        if not plain:
            yield Stage(node, problem, leaves, None, "reference", None)
            continue
        backend, kernels = selection.formula_kernels(node.device)
        size = len(problem.body.nodes)
        if kernels is None or size > kernels.max_formula_nodes or not problem.mean.suits_kernels:
            backend, kernels = "reference", None
        plan = planner.plan(problem, node.device, kernels is not None, strategy)
        yield Stage(node, problem, leaves, plan, backend, kernels)


def value_of(root: Term, strategy: str | None = None) -> Tensor:
    dtype = torch.get_default_dtype() if root.node.dtype == torch.bool else root.node.dtype
    arithmetic = arithmetic_dtype(dtype)
    inner: dict[Node, Tensor] = {}
    for stage in stages(root, strategy):
        dtype = _modes.aggregate_dtype(dtype, stage.node.device)
        if stage.node is root.node:
            return _run(stage, inner, dtype)
        inner[stage.node] = _run(stage, inner, arithmetic)

    body, leaves, flipped = lowering.circuit(root)
    grid = list(root.node.sizes)
    bare = len(body.nodes) == 1
    atoms = lowering.leaf_tensors(leaves, grid, inner, dtype if bare else arithmetic)
    value, negated = unfused.by_operators(body, atoms)
    return (1 - value if negated != flipped else value).to(dtype)


def _run(stage: Stage, inner: dict[Node, Tensor], dtype: torch.dtype) -> Tensor:
    node, problem, leaves, plan, _, kernels = stage
    grid = list(node.grid)
    reduction = Reduction(problem.mean, problem.dims, problem.result_shape, dtype)
    guard = None if node.guard is None else lowering.leaf_tensors([node.guard], grid, {}, None)[0]

    def atoms_as(dtype: torch.dtype) -> list[Tensor]:
        return lowering.leaf_tensors(leaves, grid, inner, dtype)

    arithmetic = arithmetic_dtype(dtype)
    if plan is None:
        values = unfused.by_reference(problem, guard, atoms_as(arithmetic))
        return reduction.by_reference(values.expand(problem.shape), guard)
    if plan.schedule is not None:
        return reduction.shaped(
            contraction.run(plan.schedule, problem, guard, atoms_as(torch.float64))
        )
    if plan.strategy == planner.STREAMING:
        if kernels is None:
            return reduction.shaped(streaming.by_blocks(problem, guard, atoms_as(arithmetic)))
        call = kernels, problem, reduction
        return streaming.FusedQuantifier.apply(call, guard, *atoms_as(arithmetic))

    # Single connectives hand on truth alone, and only float64 leaves enough of a small falsity.
    working = dtype if len(problem.body.nodes) == 1 else reference.widest_dtype(node.device)
    atoms = unfused.shielded(problem, guard, atoms_as(working))
    values, negated = unfused.by_operators(problem.body, atoms)
    if values.shape != problem.shape:
        values = values.expand(problem.shape)
    mean = problem.mean._replace(flip_input=problem.mean.flip_input != negated)
    result = _dispatch.pmean(values, guard, Reduction(mean, *reduction[1:3], working))
    return result.to(dtype)
