"""Evaluates a formula's quantifiers from the inside out, each as its plan says."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _dispatch, _modes
from fastfuzzy._autograd import Reduction
from fastfuzzy._backends import reference, selection
from fastfuzzy._backends.interface import FormulaKernels, arithmetic_dtype
from fastfuzzy._formula import contraction, lowering, planner, streaming, unfused
from fastfuzzy._formula.lowering import Problem
from fastfuzzy._formula.tree import Exists, Node, Term, post_order


class Stage(NamedTuple):
    """One quantifier, ready to run."""

    node: Exists
    problem: Problem
    leaves: list[Node]
    plan: planner.Plan | None  # None where every torch operation must be seen: see _modes
    backend: str
    kernels: FormulaKernels | None


def stages(root: Term, strategy: str | None = None) -> list[Stage]:
    top = root.node
    if isinstance(top, Exists) and not top.children[0].node.quantified:
        return [_stage(top, root.negated, strategy)]
    nodes = post_order(top) if top.quantified else []
    # Only the root is negated here. An inner one hands over R itself, as 1 - R would round.
    return [_stage(n, n is top and root.negated, strategy) for n in nodes if isinstance(n, Exists)]


def _stage(node: Exists, negated: bool, strategy: str | None) -> Stage:
    problem, leaves = lowering.lower(node, negated)
    if not (_modes.is_eager() and node.plain):
        return Stage(node, problem, leaves, None, "reference", None)
    backend, kernels = selection.formula_kernels(node.device)
    size = len(problem.body.nodes)
    if kernels is None or size > kernels.max_formula_nodes or not problem.mean.suits_kernels:
        backend, kernels = "reference", None
    plan = planner.plan(problem, node.device, kernels is not None, strategy)
    return Stage(node, problem, leaves, plan, backend, kernels)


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
    reduction = Reduction(problem.mean, problem.dims, tuple(node.sizes.values()), dtype)
    guard = None if node.guard is None else lowering.leaf_tensors([node.guard], grid, {}, None)[0]

    def atoms_as(dtype: torch.dtype) -> list[Tensor]:
        return lowering.leaf_tensors(leaves, grid, inner, dtype)

    arithmetic = arithmetic_dtype(dtype)
    if plan is None:
        return unfused.by_reference(problem, reduction, guard, *atoms_as(arithmetic))
    if plan.schedule is not None:
        return reduction.shaped(
            contraction.run(plan.schedule, problem, guard, atoms_as(torch.float64))
        )
    if plan.strategy == planner.STREAMING:
        if kernels is None:
            return reduction.shaped(streaming.by_blocks(problem, guard, atoms_as(arithmetic)))
        call = kernels, problem, reduction
        return streaming.by_kernels(call, guard, *atoms_as(arithmetic))

    # Single connectives hand on truth alone, and only float64 leaves enough of a small falsity.
    working = dtype if len(problem.body.nodes) == 1 else reference.widest_dtype(node.device)
    atoms = unfused.shielded(problem, guard, atoms_as(working))
    values, negated = unfused.by_operators(problem.body, atoms)
    if values.shape != problem.shape:
        values = values.expand(problem.shape)
    mean = problem.mean._replace(flip_input=problem.mean.flip_input != negated)
    result = _dispatch.pmean(values, guard, Reduction(mean, *reduction[1:3], working))
    return result.to(dtype)
