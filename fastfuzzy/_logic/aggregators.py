"""Every aggregator as a reducer. Each is a p-mean of the truths, or of their errors.

The mean has p = 1, the maximum and minimum an infinite p, and the geometric mean is the limit at 0.
"""

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.program import (
    EXP_OF_MEAN,
    MAXIMUM,
    MINIMUM,
    POWER_MEAN,
    Input,
    Output,
    Program,
    Reducer,
    Step,
    Value,
    arithmetic_dtype,
)

GEOMETRIC_P = 0.0  # users cannot pass it


class Limit(NamedTuple):
    """The p of an aggregator that has none to choose."""

    p: float
    empty: float | None = None  # its result for a row whose mask is empty, unless that is NaN


LIMITS = {
    "AggregMean": Limit(1.0),
    "AggregMax": Limit(math.inf, 0.0),
    "AggregMin": Limit(-math.inf, 1.0),
    "AggregGeometricMean": Limit(GEOMETRIC_P),
}


def reducer_for(p: float | Tensor) -> str:
    # The compiler takes symbols to be finite, and would not guard a comparison with infinity.
    if isinstance(p, float) and abs(p) > sys.float_info.max:
        return MAXIMUM if p > 0 else MINIMUM
    return EXP_OF_MEAN if isinstance(p, float) and p == GEOMETRIC_P else POWER_MEAN


class Reduction(NamedTuple):
    value: Value  # at each point
    reducer: Reducer  # whose result is the aggregator's truth


def reduction(
    b: Builder, truth: Value, kind: str, of_errors: bool, eps: float, empty: float | None
) -> Reduction:
    if kind == EXP_OF_MEAN:
        return Reduction(b.logarithm(truth, eps), Reducer(kind, eps, False, empty))
    value = b.complement(truth) if of_errors else truth
    if kind == POWER_MEAN or b.steps[value] != Step("not", (truth,)):
        return Reduction(value, Reducer(kind, eps, of_errors, empty))
    # These errors know no more than the truths, and those of tiny truths would all round to 1.
    kind = MINIMUM if kind == MAXIMUM else MAXIMUM
    return Reduction(truth, Reducer(kind, eps, False, empty, shifts_down=True))


def negated(reducer: Reducer) -> Reducer:
    """One whose result is 1 - this one's."""
    kind, eps, complemented, empty, shifts_down = reducer
    return Reducer(kind, eps, not complemented, None if empty is None else 1 - empty, shifts_down)


def aggregator_program(
    kind: str,
    of_errors: bool,
    rank: int,
    dims: tuple[int, ...],
    keepdim: bool,
    masked: bool,
    eps: float,
    empty: float | None,
    dtype: torch.dtype,
    result_dtype: torch.dtype,
) -> Program:
    """One aggregator of a tensor. The mask comes second, with the same rank."""
    b, axes = Builder(), tuple(range(rank))
    truth = b.load(b.add_input(Input(axes, dtype)))
    mask = b.add_input(Input(axes, torch.bool)) if masked else None
    value, reducer = reduction(b, truth, kind, of_errors, eps, empty)
    steps, (value,) = pruned(b.steps, [value])
    kept = [None if axis in dims else axis for axis in axes if keepdim or axis not in dims]
    output = Output(value, tuple(kept), result_dtype)
    return Program(rank, arithmetic_dtype(dtype), tuple(b.inputs), steps, (output,), reducer, mask)
