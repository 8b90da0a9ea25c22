"""The text of `explain`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import modes, units
from fastfuzzy._compile import plumbing, routines
from fastfuzzy._compile.instructions import ClauseQuantifier, OwnCall, Stage, Values
from fastfuzzy._formula import evaluate
from fastfuzzy._formula.bound import UNKNOWN_SIZE, Bound
from fastfuzzy._ir.program import EXP_OF_MEAN, POWER_MEAN, Shape
from fastfuzzy._plan import planner
from fastfuzzy._runtime import executor, prepared
from fastfuzzy._runtime.machines import OnTensors
from fastfuzzy._sparse import algebra

OWN = "it is not a stock operator"


class Explicable:
    """What `explain` takes besides formulas."""

    def _explanation(self) -> str:
        raise NotImplementedError


def listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{n}={'?' if size == UNKNOWN_SIZE else size}" for n, size in sizes.items())


def of(formula: Bound) -> str:
    subject, tensors, parameters, device = evaluate.task_of(formula)
    description = _Description(device, modes.can_plan(tensors))
    routine = routines.routine_for(subject, executor.listing_for(tensors, device), None)
    # Indices are read, to count tuples. Nothing else is.
    stand_ins = [_stand_in(t.shape) if t.is_floating_point() else t for t in tensors]
    routine.run(description, [*stand_ins, *parameters])
    return "\n".join(description.lines)


def _stand_in(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, device="meta")


def _on_meta(operands: Values) -> list[Any]:
    return [each.to("meta") if isinstance(each, Tensor) else each for each in operands]


class _Description(OnTensors):
    """A machine that computes nothing larger than the masks and indices that it is given."""

    def __init__(self, device: torch.device, is_planned: bool) -> None:
        super().__init__(device)
        self.lines: list[str] = []
        self._is_planned = is_planned

    def mask(self, tuples: Tensor, extents: Values) -> Tensor:
        return super().mask(tuples.to("meta"), extents)

    def convert(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return super().convert(tensor.to("meta") if dtype.is_floating_point else tensor, dtype)

    def take(self, table: Tensor, indices: Values) -> Tensor:
        rows = super().take(table.to("meta"), _on_meta(indices))
        memory = units.memory(rows.numel() * rows.itemsize)
        self.lines.append(f"An atom is read at terms; values gathered: {rows.numel():,} ({memory})")
        return rows

    def compute(self, function: Any, operands: Values) -> Values:
        if function.func in plumbing.READING_VALUES:
            return function(*operands)
        found = function(*_on_meta(operands))
        is_small = found[0].numel() <= max(each.numel() for each in operands)
        return function(*operands) if is_small and not any(o.is_meta for o in operands) else found

    def clause_quantifier(self, work: ClauseQuantifier, operands: Values) -> Values:
        results = work.in_two_stages(self, operands)
        return results

    def stage(self, stage: Stage, operands: Values) -> Values:
        (tensors, p), program = stage.apart(operands), stage.program
        shapes = tuple([tensor.shape for tensor in tensors])
        output, sizes = program.outputs[0], program.sizes(shapes)
        shape, tuples = program.shape_of(output, sizes, shapes), None
        if not stage.bound:
            what = "Outside any quantifier" if program.domain is None else "On a list of tuples"
            memory = units.memory(math.prod(shape) * output.dtype.itemsize)
            self.lines.append(
                f"{what}: one pass; values in the result: {math.prod(shape):,} ({memory})"
            )
            return [_stand_in(shape) for _ in program.outputs]
        if program.domain is None:
            self.lines += [_heading(stage, p), _grid(stage.variables, sizes)]
        else:
            tuples = algebra.tuples_of(program.domain.expression, tensors).count
            self.lines += [_heading(stage, p), _sparse_grid(stage, sizes, tuples)]
        if self._is_planned:
            self.lines += _plan(stage, tensors, p, self.device, tuples)
        else:
            self.lines.append(
                "  plan: the reference on the full grid, since the tensors are not plain"
            )
        return [_stand_in(shape)]

    def own_call(self, call: OwnCall, operands: Values) -> Values:
        own, *tensors = operands
        found: dict[int | None, int] = {}
        for axes, tensor in zip(call.axes, tensors, strict=True):
            found.update(zip(axes, tensor.shape, strict=True))
        sizes = {name: found[axis] for axis, name in enumerate(call.variables)}
        self.lines.append(unfused(own.operator, sizes, call.dtype))
        return [_stand_in([found[axis] for axis in range(len(found)) if axis not in call.reduced])]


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
    elif program.guard is not None:
        guarded = ", guarded by a condition that the kernel computes"
    if kind == POWER_MEAN:
        how = "a tensor p" if isinstance(p, Tensor) else f"p = {p:g}"
    else:
        how = "the geometric mean" if kind == EXP_OF_MEAN else f"the {kind}"
    return f"Quantifier over {bound} with {how}{guarded}"


def _plan(
    stage: Stage,
    operands: Values,
    p: float | Tensor,
    device: torch.device,
    tuples: int | None,
) -> list[str]:
    # A learnt p is a stand-in here, and counts as one that the kernels serve.
    kind = selection.SERVED_P if isinstance(p, Tensor) else prepared.exponent_kind(p)
    request = selection.requested()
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
