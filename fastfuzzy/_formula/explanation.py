"""The text of `explain`."""

import math

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._formula import evaluate, lowering
from fastfuzzy._formula.lowering import Stage
from fastfuzzy._formula.tree import Node
from fastfuzzy._plan import planner
from fastfuzzy._runtime import prepared, routing


def listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def of(root: Node) -> str:
    flat, lines = lowering.flatten(root), []
    is_planned = routing.can_plan(flat.tensors)

    def describe(stage: Stage, operands: list[Tensor]) -> Tensor:
        shapes, (output,) = tuple([operand.shape for operand in operands]), stage.program.outputs
        sizes = stage.program.sizes(shapes)
        if stage.exponent is None:
            lines.append(
                f"Outside any quantifier: one pass; values in the result: {math.prod(sizes):,}"
            )
        else:
            p = flat.exponents[stage.exponent]
            lines.extend(_quantifier(stage, sizes, p))
            if is_planned:
                lines.extend(_plan(stage, shapes, p, root.device))
            else:
                lines.append(
                    "  plan: the reference on the full grid, since the tensors are not plain"
                )
        return torch.empty(stage.program.shape_of(output, sizes, shapes), device="meta")

    stand_ins = [torch.empty(tensor.shape, device="meta") for tensor in flat.tensors]
    evaluate.carry_out(evaluate.instructions_for(root, flat), stand_ins, describe)
    return "\n".join(lines)


def _quantifier(stage: Stage, sizes: tuple[int, ...], p: float | Tensor) -> list[str]:
    program, names = stage.program, stage.variables
    bound = ", ".join(names[axis] for axis in program.lacking(program.outputs[0].axes))
    guarded = ""
    if program.mask is not None:
        axes = program.inputs[program.mask].axes
        guarded = f", guarded over ({', '.join(names[axis] for axis in axes if axis is not None)})"
    exponent = "a tensor p" if isinstance(p, Tensor) else f"p = {p:g}"
    return [
        f"Quantifier over {bound} with {exponent}{guarded}",
        f"  grid: {listed(dict(zip(names, sizes, strict=True)))}; groundings: {math.prod(sizes):,}",
    ]


def _plan(
    stage: Stage, shapes: tuple[torch.Size, ...], p: float | Tensor, device: torch.device
) -> list[str]:
    request, kind = selection.requested(), prepared.exponent_kind(prepared.on_the_host(p))
    plan = planner.plan(stage.program, shapes, planner.whole_exponent(p), request, device)
    how = plan.strategy
    if plan.strategy == planner.STREAMING:
        streamed = plan.parts[-1].program if plan.parts else stage.program
        how += f" ({selection.serving(request, device, streamed, kind).name})"
    cost = f"about {planner.milliseconds(plan.seconds)} forward and backward"
    lines = [f"  plan: {how}, {cost}", f"  why:  {plan.reason}"]
    if plan.parts:
        lines.append(f"  subformulas that are computed ahead: {len(plan.parts) - 1}")
    return lines
