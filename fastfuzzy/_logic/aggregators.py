"""Both p-means as reducers. "For all" is one minus "exists" of the falsities."""

import sys

import torch
from torch import Tensor

from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.program import (
    MAXIMUM,
    MINIMUM,
    POWER_MEAN,
    Input,
    Output,
    Program,
    Reducer,
    arithmetic_dtype,
    widest_dtype,
)


def reducer_for(p: float | Tensor) -> str:
    # The compiler takes symbols to be finite, and would not guard a comparison with infinity.
    if not isinstance(p, float) or abs(p) <= sys.float_info.max:
        return POWER_MEAN
    return MAXIMUM if p > 0 else MINIMUM


def working_dtype(kind: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Rounding the terms would make false ties for an extreme."""
    arithmetic = arithmetic_dtype(dtype)
    is_extreme = kind in (MAXIMUM, MINIMUM)
    return widest_dtype(device) if is_extreme and arithmetic == torch.float32 else arithmetic


def aggregator_program(
    kind: str,
    universal: bool,
    rank: int,
    dims: tuple[int, ...],
    keepdim: bool,
    masked: bool,
    eps: float,
    dtype: torch.dtype,
    result_dtype: torch.dtype,
    device: torch.device,
) -> Program:
    """One aggregator of a tensor. The mask comes second, with the same rank."""
    b, axes = Builder(), tuple(range(rank))
    truth = b.load(b.add_input(Input(axes, dtype)))
    mask = b.add_input(Input(axes, torch.bool)) if masked else None
    value = b.complement(truth) if universal else truth
    steps, (value,) = pruned(b.steps, [value])
    kept = [None if axis in dims else axis for axis in axes if keepdim or axis not in dims]
    return Program(
        rank,
        working_dtype(kind, dtype, device),
        tuple(b.inputs),
        steps,
        (Output(value, tuple(kept), result_dtype),),
        Reducer(kind, eps, complemented=universal, nan_if_empty=True),
        mask,
    )
