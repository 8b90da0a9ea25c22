"""Picks how to evaluate one quantifier, from a rough model of the time forward and backward."""

import functools
import math
from typing import NamedTuple

import torch

from fastfuzzy._formula import contraction
from fastfuzzy._formula.contraction import Op, Schedule
from fastfuzzy._formula.lowering import Problem

OPERATORS, STREAMING, CONTRACTION = "single operators", "streaming", "contraction"

# More than a day's work on any machine.
MAX_STREAMED_GROUNDINGS = 2**48
_TINY_GROUNDINGS, _TINY_NODES = 64, 5
# Autograd keeps a contraction's intermediates: at most this many values, or 8 per input value.
_CONTRACTION_VALUES = 2**26


class _Rates(NamedTuple):
    """Seconds for each."""

    streamed_node: float  # at one grounding
    dense_value: float  # of a float64 intermediate
    multiply_add: float  # in a float64 matrix product


_CPU = _Rates(1.5e-10, 1.5e-9, 1.9e-10)  # fitted to two AVX2 cores
_GPU = _Rates(2e-12, 2e-11, 2e-12)  # not measured: the CPU's, scaled by typical throughput
_TORCH_STEP = 3e-5
_STREAMING_CALL = 1e-4
_BLOCKS_SLOWDOWN = 60


class Plan(NamedTuple):
    strategy: str
    reason: str
    seconds: float
    schedule: Schedule | None = None


def plan(problem: Problem, device: torch.device, fused: bool, forced: str | None = None) -> Plan:
    """`fused` says whether a kernel can stream this problem. Tests force each strategy."""
    cached = not isinstance(problem.mean.p, torch.Tensor)
    return (_plan if cached else _plan.__wrapped__)(problem, device, fused, forced)


@functools.lru_cache(maxsize=4096)
def _plan(problem: Problem, device: torch.device, fused: bool, forced: str | None) -> Plan:
    nodes, groundings = len(problem.body.nodes), problem.groundings
    rates = _CPU if device.type == "cpu" else _GPU
    # The reduction costs about as much as six nodes.
    work = groundings * (nodes + 6) * rates.streamed_node
    by_operators = _STREAMING_CALL * (nodes + 1) / 2 + work
    if forced == OPERATORS or groundings == 0:
        return Plan(OPERATORS, "it was asked for" if forced else "the grid is empty", by_operators)
    if forced is None and problem.atom_shapes == (problem.shape,) and nodes == 1:
        return Plan(OPERATORS, "there is no connective to fuse", by_operators)
    if forced is None and groundings <= _TINY_GROUNDINGS and nodes <= _TINY_NODES:
        return Plan(OPERATORS, "the grid is tiny", by_operators)

    by_streaming = _STREAMING_CALL + work * (1 if fused else _BLOCKS_SLOWDOWN)
    if forced == STREAMING:
        objection = "streaming was asked for"
    elif device.type not in ("cpu", "cuda"):
        objection = "it needs float64, which this device may lack"
    elif forced is None and by_streaming < 10 * _TORCH_STEP:
        objection = "the grid is too small to repay it"
    elif isinstance(found := _cheapest_contraction(problem, rates), str):
        objection = found
    elif forced == CONTRACTION or found[0] < by_streaming:
        terms, rival = len(found[1].summands), milliseconds(by_streaming)
        return Plan(CONTRACTION, f"{terms} terms; streaming would take about {rival}", *found)
    else:
        objection = f"it would take about {milliseconds(found[0])}"

    if forced == CONTRACTION:
        raise ValueError(f"no contraction: {objection}")
    if groundings > MAX_STREAMED_GROUNDINGS:
        raise ValueError(
            f"{groundings:.3g} groundings are more than the 2^48 that can be streamed, and there "
            f"is no contraction: {objection}"
        )
    return Plan(STREAMING, f"no contraction: {objection}", by_streaming)


def _cheapest_contraction(problem: Problem, rates: _Rates) -> tuple[float, Schedule] | str:
    schedules = contraction.schedules(problem)
    if isinstance(schedules, str):
        return schedules
    given = sum(map(math.prod, (*problem.atom_shapes, problem.result_shape)))
    allowed = max(_CONTRACTION_VALUES, 8 * given)

    def size(axes: frozenset[int]) -> int:
        return math.prod([problem.shape[axis] for axis in axes])

    options = []
    for schedule in schedules:
        stored = sum(size(step.axes) for step in schedule.steps)
        read = sum(size(schedule.steps[i].axes) for step in schedule.steps for i in step.sources)
        summed = len(schedule.summands) * math.prod(problem.result_shape)
        products = sum(size(s.axes | s.detail) for s in schedule.steps if s.op is Op.DOT)
        calls = len(schedule.steps) + len(schedule.summands) + len(problem.body.nodes) + 4
        dense = stored + read + summed + given * 3
        seconds = calls * _TORCH_STEP + dense * rates.dense_value + products * rates.multiply_add
        if stored <= allowed:
            options.append((seconds, schedule))
    return min(options, key=lambda option: option[0], default="it would take too much memory")


def milliseconds(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.2g}'):g} ms"
