"""About how long each kind of work takes and what it holds, forward and backward, for `explain`."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from fastfuzzy._ir.gradient import inert_inputs
from fastfuzzy._ir.program import PLANES, Input, Output, Program, Shape
from fastfuzzy._plan import planner, rates
from fastfuzzy._plan.planner import Plan, points_of

_LITERAL_STEPS, _CLAUSE_STEPS = 2, 4  # in the kernel for clauses, on each row
_FORWARD_SHARE = 0.3  # of a pass's time


class Cost(NamedTuple):
    seconds: float = 0.0
    bytes: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.bytes + other.bytes)


def of_values(count: int, itemsize: int, device: torch.device) -> Cost:
    """Of copying or masking so many."""
    return Cost(
        count * itemsize / 4 * rates.of(device, torch.float32).stored_value, count * itemsize
    )


def of_clauses(
    rows: int, columns: int, clauses: int, literals: int, program: Program, device: torch.device
) -> Cost:
    rate = rates.of(device, program.dtype)
    steps = rows * (literals * _LITERAL_STEPS + clauses * _CLAUSE_STEPS)
    return Cost(2 * rate.call + steps * rate.streamed_step, rows * columns * program.dtype.itemsize)


def of_stage(
    plan: Plan,
    program: Program,
    shapes: tuple[Shape, ...],
    device: torch.device,
    counted: Collection[int],
) -> Cost:
    """The plan has the time on any tuples. Every atom needs a gradient, but some are `counted`."""
    sizes, inert = program.sizes(shapes), inert_inputs(program)
    specs = {n: spec for n, spec in enumerate(program.inputs) if spec.dtype.is_floating_point}
    learnt = {number: spec for number, spec in specs.items() if number not in inert}

    def values(tensors: Iterable[Input | Output]) -> int:
        return sum(points_of(each.axes, sizes) for each in tensors)

    gradients = values([spec for number, spec in learnt.items() if number not in counted])
    results = (1 + len(PLANES) * program.reducer.has_state) * values(program.outputs)
    if plan.contraction is not None:
        gathered = 2 * plan.gathering.twin.inputs if plan.gathering else ()
        stored = [output for part, _ in plan.contraction.parts for output in part.outputs]
        held = gradients + results + values([*stored, *gathered])
        return Cost(plan.seconds, plan.contraction.dtype.itemsize * held)
    # What is computed ahead has a gradient too, and the CPU sums a reused atom's in float64.
    ahead = 2 * values([output for part, _ in plan.parts[:-1] for output in part.outputs])
    reused = [spec for spec in learnt.values() if program.lacking(spec.axes)]
    sums = values(reused) if device.type == "cpu" and program.domain is None else 0
    seconds = plan.seconds + (gradients + results) * rates.of(device, program.dtype).stored_value
    held = program.dtype.itemsize * (gradients + results + ahead) + 8 * sums
    return Cost(seconds * (1 if learnt else _FORWARD_SHARE), held)


def pass_of(program: Program, shapes: tuple[Shape, ...], device: torch.device) -> Plan:
    """For a stage that is not planned."""
    points = math.prod(program.sizes(shapes))
    return Plan(planner.STREAMING, "", planner.seconds_streaming(program, points, True, device))
