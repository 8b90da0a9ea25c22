"""The text of `explain`."""

import math
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._formula import evaluate, lowering
from fastfuzzy._formula.lowering import OwnCall, Stage
from fastfuzzy._formula.tree import Node
from fastfuzzy._ir.program import EXP_OF_MEAN, POWER_MEAN, Shape
from fastfuzzy._plan import planner, units
from fastfuzzy._runtime import prepared, routing

OWN = "it is not a stock operator"


class Explicable:
    """What `explain` takes besides formulas."""

    def _explanation(self) -> str:
        raise NotImplementedError


def listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def of(root: Node) -> str:
    flat, lines = lowering.flatten(root), []
    is_planned = routing.can_plan(flat.tensors)

    def describe(work: Stage | OwnCall, operands: list[Tensor]) -> Tensor:
        shapes = tuple([operand.shape for operand in operands])
        if isinstance(work, OwnCall):
            return describe_own(work, shapes)
        (output,), sizes = work.program.outputs, work.program.sizes(shapes)
        if work.exponent is None:
            memory = units.memory(math.prod(sizes) * output.dtype.itemsize)
            lines.append(
                f"Outside any quantifier: one pass; values in the result: {math.prod(sizes):,} "
                f"({memory})"
            )
        else:
            p = flat.parameters[work.exponent]
            lines.extend([_heading(work, p), _grid(work.variables, sizes)])
            if is_planned:
                lines.extend(_plan(work, shapes, p, root.device))
            else:
                lines.append(
                    "  plan: the reference on the full grid, since the tensors are not plain"
                )
        return torch.empty(work.program.shape_of(output, sizes, shapes), device="meta")

    def describe_own(call: OwnCall, shapes: tuple[Shape, ...]) -> Tensor:
        found = {
            a: n for pair in zip(call.axes, shapes, strict=True) for a, n in zip(*pair, strict=True)
        }
        sizes = tuple([found[axis] for axis in range(len(found))])
        operator = flat.parameters[call.operator].operator
        lines.append(unfused(operator, dict(zip(call.variables, sizes, strict=True)), call.dtype))
        return torch.empty([n for a, n in enumerate(sizes) if a not in call.reduced], device="meta")

    stand_ins = [torch.empty(tensor.shape, device="meta") for tensor in flat.tensors]
    evaluate.carry_out(evaluate.instructions_for(root, flat), stand_ins, describe)
    return "\n".join(lines)


def unfused(operator: Any, sizes: dict[str, int], dtype: torch.dtype, reason: str = OWN) -> str:
    memory = units.memory(math.prod(sizes.values()) * dtype.itemsize)
    return (
        f"{type(operator).__name__} is not fused, since {reason}\n"
        f"{_grid(tuple(sizes), tuple(sizes.values()))}\n"
        f"  plan: unfused, on the full grid; {memory} for each tensor"
    )


def _grid(names: tuple[str, ...], sizes: Shape) -> str:
    return (
        f"  grid: {listed(dict(zip(names, sizes, strict=True)))}; groundings: {math.prod(sizes):,}"
    )


def _heading(stage: Stage, p: float | Tensor) -> str:
    program, names, kind = stage.program, stage.variables, stage.program.reducer.kind
    bound = ", ".join(names[axis] for axis in program.lacking(program.outputs[0].axes))
    guarded = ""
    if program.mask is not None:
        axes = program.inputs[program.mask].axes
        guarded = f", guarded over ({', '.join(names[axis] for axis in axes if axis is not None)})"
    if kind == POWER_MEAN:
        how = "a tensor p" if isinstance(p, Tensor) else f"p = {p:g}"
    else:
        how = "the geometric mean" if kind == EXP_OF_MEAN else f"the {kind}"
    return f"Quantifier over {bound} with {how}{guarded}"


def _plan(
    stage: Stage, shapes: tuple[torch.Size, ...], p: float | Tensor, device: torch.device
) -> list[str]:
    request, kind = selection.requested(), prepared.exponent_kind(prepared.on_the_host(p))
    plan = planner.plan(stage.program, shapes, planner.whole_exponent(p), request, device)
    how = plan.strategy
    if plan.strategy == planner.STREAMING:
        streamed = plan.parts[-1].program if plan.parts else stage.program
        how += f" ({selection.serving(request, device, streamed, kind).name})"
    memory = units.memory(planner.memory(plan, stage.program, shapes, device))
    cost = f"about {units.duration(plan.seconds)} and {memory} of memory, forward and backward"
    lines = [f"  plan: {how}, {cost}", f"  why:  {plan.reason}"]
    if plan.parts:
        lines.append(f"  subformulas that are computed ahead: {len(plan.parts) - 1}")
    return lines
