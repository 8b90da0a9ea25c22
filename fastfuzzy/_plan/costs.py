"""About how long each kind of work takes and what it holds, forward and backward, for `explain`."""

import math
from typing import NamedTuple

import torch

from fastfuzzy._ir.gradient import inert_inputs
from fastfuzzy._ir.program import PLANES, Program, Shape
from fastfuzzy._plan import planner, rates
from fastfuzzy._plan.planner import Plan, points_of

_LITERAL_STEPS, _CLAUSE_STEPS = 1, 2  # in the kernel for clauses, on each row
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


def of_stage(plan: Plan, program: Program, shapes: tuple[Shape, ...], device: torch.device) -> Cost:
    """Every atom is taken to need a gradient. The plan has the time on any tuples."""
    sizes, inert = program.sizes(shapes), inert_inputs(program)
    inputs = [spec for number, spec in enumerate(program.inputs) if number not in inert]
    learnt = [spec for spec in inputs if spec.dtype.is_floating_point]
    twins = 2 * plan.gathering.twin.inputs if plan.gathering else ()
    atoms = sum(points_of(s.axes, sizes) for s in (*learnt, *twins) if s.dtype.is_floating_point)
    planes = 1 + len(PLANES) * program.reducer.has_state
    results = planes * sum(points_of(output.axes, sizes) for output in program.outputs)
    parts = plan.parts[:-1] if plan.contraction is None else plan.contraction.parts
    stored = sum(points_of(output.axes, sizes) for part, _ in parts for output in part.outputs)
    # What is stored has a gradient too, and the CPU sums a reused atom's gradient in float64.
    is_summed = device.type == "cpu" and program.domain is None and plan.contraction is None
    sums = sum(points_of(s.axes, sizes) for s in learnt if is_summed and program.lacking(s.axes))
    held = (plan.contraction or program).dtype.itemsize * (atoms + 2 * stored + results) + 8 * sums
    written = 0 if plan.contraction else atoms + results
    seconds = plan.seconds + written * rates.of(device, program.dtype).stored_value
    return Cost(seconds * (1 if learnt else _FORWARD_SHARE), held)


def pass_of(program: Program, shapes: tuple[Shape, ...], device: torch.device) -> Plan:
    """For a stage that is not planned."""
    points = math.prod(program.sizes(shapes))
    return Plan(planner.STREAMING, "", planner.seconds_streaming(program, points, True, device))
