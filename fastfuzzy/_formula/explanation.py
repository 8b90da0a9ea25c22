"""The text of `explain`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import units
from fastfuzzy._formula import evaluate, form
from fastfuzzy._formula.instructions import (
    ClauseMean,
    Diagonal,
    Extent,
    Instruction,
    OwnCall,
    Snapshot,
    Stage,
    carry_out,
)
from fastfuzzy._formula.tree import Node
from fastfuzzy._ir.program import EXP_OF_MEAN, POWER_MEAN, Shape
from fastfuzzy._plan import planner
from fastfuzzy._runtime import prepared, routing
from fastfuzzy._sparse import algebra

OWN = "it is not a stock operator"


class Explicable:
    """What `explain` takes besides formulas."""

    def _explanation(self) -> str:
        raise NotImplementedError


def listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def of(root: Node) -> str:
    flat = form.flatten(root)
    description = _Description(flat, root.device)
    # Indices are read, to count tuples. Nothing else is.
    stand_ins = [_stand_in(t.shape) if t.is_floating_point() else t for t in flat.tensors]
    carry_out(evaluate.instructions_for(root, flat), stand_ins, description.add)
    return "\n".join(description.lines)


def _stand_in(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, device="meta")


class _Description:
    def __init__(self, flat: form.Flattened, device: torch.device) -> None:
        self.lines: list[str] = []
        self.parameters, self.device = flat.parameters, device
        self.is_planned = routing.can_plan(flat.tensors)

    def add(self, work: Instruction, operands: list[Tensor]) -> Any:
        if isinstance(work, Stage):
            return self._stage(work, operands)
        if isinstance(work, ClauseMean):
            result = self._stage(work.mean, [self._stage(each, operands) for each in work.clauses])
            self.lines.append(
                "  On the CPU these are one pass that stores nothing, for a p up to 7, "
                "unless the rows and clauses are few for the labels"
            )
            return result
        if isinstance(work, OwnCall):
            return self._own_call(work, operands)
        is_index = isinstance(work, (Diagonal, Snapshot, Extent))
        return work.run(*[each if is_index else each.to("meta") for each in operands])

    def _stage(self, stage: Stage, operands: list[Tensor]) -> Tensor:
        program, shapes = stage.program, tuple([operand.shape for operand in operands])
        (output,), sizes = program.outputs, program.sizes(shapes)
        shape = program.shape_of(output, sizes, shapes)
        if stage.exponent is None:
            what = "Outside any quantifier" if program.domain is None else "On a list of tuples"
            memory = units.memory(math.prod(shape) * output.dtype.itemsize)
            self.lines.append(
                f"{what}: one pass; values in the result: {math.prod(shape):,} ({memory})"
            )
            return _stand_in(shape)
        p, tuples = self.parameters[stage.exponent], None
        if program.domain is None:
            self.lines += [_heading(stage, p), _grid(stage.variables, sizes)]
        else:
            tuples = algebra.tuples_of(program.domain.expression, operands).count
            self.lines += [_heading(stage, p), _sparse_grid(stage, sizes, tuples)]
        if self.is_planned:
            self.lines += _plan(stage, operands, p, self.device, tuples)
        else:
            self.lines.append(
                "  plan: the reference on the full grid, since the tensors are not plain"
            )
        return _stand_in(shape)

    def _own_call(self, call: OwnCall, operands: list[Tensor]) -> Tensor:
        found: dict[int | None, int] = {}
        for axes, operand in zip(call.axes, operands, strict=True):
            found.update(zip(axes, operand.shape, strict=True))
        sizes = {name: found[axis] for axis, name in enumerate(call.variables)}
        self.lines.append(unfused(self.parameters[call.operator].operator, sizes, call.dtype))
        return _stand_in([found[axis] for axis in range(len(found)) if axis not in call.reduced])


def _sparse_grid(stage: Stage, sizes: Shape, tuples: int) -> str:
    assert stage.program.domain is not None
    sparse = stage.program.domain.expression.variables
    dense = {
        name: size for name, size in zip(stage.variables, sizes, strict=True) if name not in sparse
    }
    names = ", ".join([name for name in sparse if name in stage.variables and " " not in name])
    groundings = tuples * math.prod(dense.values())
    others = f" by {listed(dense)}" if dense else ""
    return f"  grid: {tuples:,} tuples of ({names}){others}; groundings: {groundings:,}"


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
    bound = ", ".join(stage.bound)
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
    stage: Stage,
    operands: list[Tensor],
    p: float | Tensor,
    device: torch.device,
    tuples: int | None,
) -> list[str]:
    request, kind = selection.requested(), prepared.exponent_kind(prepared.on_the_host(p))
    program, shapes = stage.program, tuple([operand.shape for operand in operands])
    plan = planner.plan(program, shapes, planner.whole_exponent(p), request, device)
    if tuples is not None and plan.contraction is None:
        plan = plan._replace(
            seconds=planner.seconds_on_tuples(program, program.sizes(shapes), tuples, device)
        )
    elif (listing := planner.on_its_mask(plan, program, operands)) is not None:
        plan = listing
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
