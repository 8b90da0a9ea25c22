"""Every aggregator as a reducer, of the truths or of their errors."""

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
    SUM,
    Input,
    Output,
    Program,
    Reducer,
    Step,
    Value,
    arithmetic_dtype,
)

# What aggregators have in the place of a reducer, until they are rewritten or lowered.
SUM_OF_TRUTHS, PRODUCT, COUNTING = "sum of truths", "product", "counting"


class Aggregator(NamedTuple):
    """One with its parameters chosen, apart from p."""

    reducer: str
    of_errors: bool
    eps: float
    empty: float | None = None  # for no groundings, if its quantifier is not to decide


class Family(NamedTuple):
    """All that is known of a class of aggregators. No list elsewhere names it."""

    operator: str  # its class in `fuzzy_ops`
    keyword: str | None  # in a quantifier's brackets
    reducer: str
    parameters: tuple[str, ...] = ()  # of its class: "p", and "stable" for the shift
    of_errors: bool = False
    empty: float | None = None  # its result for a row whose mask is empty, unless that is NaN

    def member(self, p: float | Tensor, eps: float) -> Aggregator:
        # The compiler takes symbols to be finite, and would not guard a comparison with infinity.
        if isinstance(p, float) and abs(p) > sys.float_info.max:
            return Aggregator(MAXIMUM if p > 0 else MINIMUM, self.of_errors, eps)
        is_neutral = self.reducer in (SUM_OF_TRUTHS, PRODUCT)  # whichever quantifier it serves
        return Aggregator(self.reducer, self.of_errors, eps, self.empty if is_neutral else None)


PMEAN = Family("AggregPMean", None, POWER_MEAN, ("p", "stable"))
PMEAN_ERROR = Family("AggregPMeanError", None, POWER_MEAN, ("p", "stable"), of_errors=True)
FAMILIES = {
    family.operator: family
    for family in (
        PMEAN,
        PMEAN_ERROR,
        Family("AggregMean", "mean", POWER_MEAN),
        Family("AggregMax", "max", MAXIMUM, empty=0.0),
        Family("AggregMin", "min", MINIMUM, empty=1.0),
        Family("AggregGeometricMean", "geometric", EXP_OF_MEAN, ("stable",)),
        Family("AggregSum", "sum", SUM_OF_TRUTHS, empty=0.0),
        Family("AggregProd", "prod", PRODUCT, empty=1.0),
        Family("AggregProbSum", "probsum", PRODUCT, of_errors=True, empty=0.0),
    )
}
NO_P = 1.0  # for a family that has none to choose


class Reduction(NamedTuple):
    value: Value  # at each point
    reducer: Reducer  # whose result is the aggregator's truth


def reduction(b: Builder, truth: Value, aggregator: Aggregator, empty: float | None) -> Reduction:
    kind, of_errors, eps, own_empty = aggregator
    empty = empty if own_empty is None else own_empty
    if kind == SUM_OF_TRUTHS:
        return Reduction(truth, Reducer(SUM, empty=0.0))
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
    kind, eps, complemented, empty, shifts_down, _ = reducer
    return Reducer(kind, eps, not complemented, None if empty is None else 1 - empty, shifts_down)


def aggregator_program(
    aggregator: Aggregator,
    rank: int,
    dims: tuple[int, ...],
    keepdim: bool,
    masked: bool,
    empty: float | None,
    dtype: torch.dtype,
    result_dtype: torch.dtype,
) -> Program:
    """One aggregator of a tensor. The mask comes second, with the same rank."""
    b, axes = Builder(), tuple(range(rank))
    truth = b.load(b.add_input(Input(axes, dtype)))
    mask = b.add_input(Input(axes, torch.bool)) if masked else None
    value, reducer = reduction(b, truth, aggregator, empty)
    steps, (value,) = pruned(b.steps, [value])
    kept = [None if axis in dims else axis for axis in axes if keepdim or axis not in dims]
    output = Output(value, tuple(kept), result_dtype)
    return Program(rank, arithmetic_dtype(dtype), tuple(b.inputs), steps, (output,), reducer, mask)
