"""An aggregator of rules whose weights or p may be anything, in torch's own operations."""

import math

import torch
from torch import Tensor

from fastfuzzy._ir import moments
from fastfuzzy._ir.ops import lo
from fastfuzzy._ir.program import EXP_OF_MEAN, MINIMUM, POWER_MEAN
from fastfuzzy._logic.aggregators import PRODUCT, SUM_OF_TRUTHS, Aggregator


def weighted(
    aggregator: Aggregator, dtype: torch.dtype, sides: Tensor, p: float | Tensor, weights: Tensor
) -> list[Tensor]:
    """The truth and the falsity. `sides` are the rules' errors if the aggregator takes those."""
    terms, counts = lo(sides.to(weights.dtype), aggregator.eps), weights > 0
    shares, is_extreme = weights / weights.sum(), aggregator.reducer != POWER_MEAN
    if aggregator.reducer == SUM_OF_TRUTHS:
        root = (weights * torch.where(counts, terms, 0.0)).sum()
    elif aggregator.reducer == PRODUCT:
        root = (torch.where(counts, terms, 1.0) ** weights).prod()
    elif aggregator.reducer == EXP_OF_MEAN:
        root = (shares * _logarithms(torch.where(counts, terms, 1.0))).sum().exp()
    elif is_extreme or (not isinstance(p, Tensor) and abs(p) > moments.LARGEST_P):
        sign = -1 if (aggregator.reducer == MINIMUM if is_extreme else p < 0) else 1
        root = sign * torch.where(counts, sign * terms, -math.inf).amax()
    elif type(p) is float and p >= 1 and aggregator.eps**p > torch.finfo(terms.dtype).tiny ** 0.5:
        # No power can underflow, so the logarithms and their many operations can be spared.
        counted = torch.where(counts | (terms <= 1), terms, 0.0)  # a weight of 0 hides a NaN
        root = (shares * counted**p).sum() ** (1 / p)
    else:
        root = _power_mean(_logarithms(terms), shares, counts, moments.bounded(p))
    # Where nothing can raise an error, as in a compiled graph, a negative weight gives NaN.
    root = torch.where((weights >= 0).all(), root, math.nan)
    both = [(1 - root).to(dtype), root.to(dtype)]
    return both if aggregator.of_errors else both[::-1]


def _logarithms(terms: Tensor) -> Tensor:
    """With no shift a term may be 0."""
    return terms.clamp_min(torch.finfo(terms.dtype).tiny).log()


def _power_mean(logs: Tensor, shares: Tensor, counts: Tensor, p: float | Tensor) -> Tensor:
    logs = p * logs
    top = torch.where(counts, logs.detach(), -math.inf).max()
    # A rule of weight 0 may lie far above the top, or be NaN, and must not spoil the value.
    below = torch.where(counts | (logs - top < 80), logs - top, 0.0)
    # The first form keeps its digits for p near 0, and the second where the worst rule is light.
    excess = (shares * below.expm1()).sum()
    log_mean = torch.where(
        excess > -0.5, excess.clamp_min(-0.5).log1p(), (shares * below.exp()).sum().log()
    )
    return ((top + log_mean) / p).exp()


def alarm(weights: Tensor) -> list[Tensor]:
    """It lies outside [0, 1] unless the weights are sound."""
    values = weights.detach()
    return [torch.where((values.amin() >= 0) & (0 * values.sum().log() == 0), 0.0, -1.0)]
