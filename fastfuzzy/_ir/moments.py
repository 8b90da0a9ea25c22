"""The reducers that have a state, in plain PyTorch that autograd can differentiate.

A `where` stands before each operation that is singular on the branch not taken, because autograd
would multiply that infinite derivative by zero and get NaN.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._ir.logarithms import ratio as ratio_of_logs
from fastfuzzy._ir.ops import divisor
from fastfuzzy._ir.program import EXP_OF_MEAN, LOG_SUM, MAXIMUM, MINIMUM, POWER_MEAN, Reducer

Exponent = float | Tensor
# Below this, raising a float32 mean to 1/p magnifies its rounding too much.
MIN_KERNEL_P = 0.1
# Past these a power mean is the geometric mean, or an extreme, to every digit.
_SMALLEST_P, LARGEST_P = 1e-20, 1e30


class Moments(NamedTuple):
    """Rows of terms t: s = sum of (t / m)^p over n terms, and R = m (s / n)^(1/p).

    R does not depend on the choice of m, so m is a constant to autograd at every order. It is
    usually max |t|, or the minimum for negative p. For an extreme, only the terms equal to m count,
    and s = sum of (t - m) carries their gradient. For the exp of a mean, s is the plain sum. For
    the log of a sum, m = max t and s = sum of exp(t - m), and n is not kept.
    """

    m: Tensor
    s: Tensor
    n: Tensor


def bounded(p: Exponent) -> Exponent:
    """p within the range that float32 can work with. A tensor 0, which nobody has read, is NaN."""
    if isinstance(p, Tensor):
        return torch.where(p == 0, math.nan, p.sign() * p.abs().clamp(_SMALLEST_P, LARGEST_P))
    if _SMALLEST_P <= abs(p) <= LARGEST_P:
        return p
    return _sign(p) * (_SMALLEST_P if abs(p) < 1 else LARGEST_P)


def of_terms(
    t: Tensor,
    mask: Tensor | None,
    dims: tuple[int, ...],
    reducer: Reducer,
    p: Exponent,
    stored: torch.dtype,
) -> Moments:
    """Keeps the reduced axes, with size 1. The state may later be rounded to `stored`."""
    if reducer.kind == EXP_OF_MEAN:
        s = _keep(mask, t, 0.0).sum(dims, True)
        return Moments(torch.zeros_like(s), s, count(mask, t.shape, dims, s))
    if reducer.kind == LOG_SUM:
        t = _keep(mask, t, -math.inf)
        m = t.detach().amax(dims, True) if t.numel() else t.detach().sum(dims, True)
        return Moments(m, ratio_of_logs(t, m).sum(dims, True), torch.zeros_like(m))
    if reducer.kind != POWER_MEAN:
        m, ties = _extreme_and_ties(t.detach(), mask, dims, reducer)
        s = _keep(ties & m.isfinite(), t - m, 0.0).sum(dims, True)
        return Moments(m, s, ties.sum(dims, True).to(t.dtype))
    p = _like(p, t)
    m = _extreme(t.detach().abs(), mask, dims, _sign(p))
    if isinstance(p, Tensor):  # such a row's R is 0 for any p, but the root's slope is infinite
        p = torch.where(m == 0, p.detach(), p)
    elif p == 1:
        m = torch.ones_like(m)
    ratio = _keep(mask, t / divisor(m), 1.0)
    total = Moments(m, _keep(mask, ratio**p, 0.0).sum(dims, True), count(mask, t.shape, dims, m))
    if not _may_be_small(p):
        return total
    return recentred(total, (p * ratio.log()).expm1().sum(dims, True).detach(), p, stored)


def merge(parts: Moments, reducer: Reducer, p: Exponent, stored: torch.dtype) -> Moments:
    """Merges the moments of disjoint parts of each row, which are stacked on the first axis."""
    if reducer.kind == EXP_OF_MEAN:
        return Moments(*[plane.sum(0) for plane in parts])
    if reducer.kind == LOG_SUM:
        peaks = torch.where((parts.s == 0) & parts.m.isfinite(), -math.inf, parts.m)
        m = peaks.amax(0)
        return Moments(m, (parts.s * ratio_of_logs(peaks, m)).sum(0), parts.n[0])
    occupied = parts.n > 0
    if reducer.kind != POWER_MEAN:
        m, ties = _extreme_and_ties(parts.m, occupied, (0,), reducer)
        return Moments(m[0], _keep(ties, parts.s, 0.0).sum(0), (parts.n * ties).sum(0))
    p = _like(p, parts.s)
    m = _extreme(parts.m, occupied, (0,), _sign(p))[0]
    scaled = occupied & (parts.m != 0)
    # An all-zero part was divided by 1. Only for p = 1 does its factor reach a gradient.
    ratio = _keep(scaled, parts.m / divisor(m), 1.0)
    factor = torch.where(scaled, ratio**p, 1 / divisor(m))
    total = Moments(m, (parts.s * factor).sum(0), parts.n.sum(0))
    if not _may_be_small(p):
        return total
    excess = (parts.s - parts.n) * factor + parts.n * (p * ratio.log()).expm1()
    excess = torch.where(scaled, excess, parts.s - parts.n)
    return recentred(total, excess.sum(0).detach(), p, stored)


def finish(total: Moments, reducer: Reducer, p: Exponent) -> Tensor:
    if reducer.kind == LOG_SUM:
        is_empty = (total.s == 0) & total.m.isfinite()
        return torch.where(is_empty, -math.inf, total.m + divisor(total.s).log())
    occupied = total.n > 0
    average = _keep(occupied, total.s, 1.0) / total.n.clamp_min(1)
    if reducer.kind == POWER_MEAN:
        root = divisor(total.m) * average ** (1 / _like(p, average))
    else:
        root = average.exp() if reducer.kind == EXP_OF_MEAN else total.m + average
    result = 1 - root if reducer.complemented else root
    if reducer.kind in (MAXIMUM, MINIMUM):
        result = (1 - reducer.eps) * result + reducer.offset
    return _keep(occupied, result, reducer.empty_result)


def count(mask: Tensor | None, shape: Sequence[int], dims: tuple[int, ...], like: Tensor) -> Tensor:
    """How many points of each row count, as floats: a contraction's grid can overflow int64."""
    n = torch.ones_like(like)
    if mask is not None:
        n = n * mask.sum(dims, True)
    for dim in dims:
        if mask is None:
            n = n * shape[dim]
        elif mask.shape[dim] == 1:  # a tracer's 1 may stand for any size
            n = n * (shape[dim] // mask.shape[dim])
    return n


def recentred(total: Moments, excess: Tensor, p: Exponent, stored: torch.dtype) -> Moments:
    """For p near 0, the same rows with m = R and s = n.

    There every power is nearly 1, so s has lost the digits that the root would need. `excess` is
    s - n, summed without that loss.
    """
    m, s, n = total
    average = s.detach() / n
    log_average = torch.where(average > 0.5, (excess / n).log1p(), average.log())
    root = (divisor(m) * (log_average / p).exp()).detach().to(stored).to(s.dtype)
    moves = (root > 0) & (p < MIN_KERNEL_P) & (p > -MIN_KERNEL_P)
    rescaled = _keep(moves, s, 1.0) * _keep(moves, divisor(m) / root, 1.0) ** p
    as_many = n * (rescaled / rescaled.detach())
    return Moments(torch.where(moves, root, m), torch.where(moves, as_many, s), n)


def _may_be_small(p: Exponent) -> bool:
    return isinstance(p, Tensor) or abs(p) < MIN_KERNEL_P


def _keep(mask: Tensor | None, values: Tensor, otherwise: float) -> Tensor:
    return values if mask is None else torch.where(mask, values, otherwise)


def _like(p: Exponent, base: Tensor) -> Exponent:
    return p.to(base.dtype) if isinstance(p, Tensor) else p


def _sign(p: Exponent) -> Exponent:
    return p.detach().sign() if isinstance(p, Tensor) else 1 if p > 0 else -1


def _extreme(t: Tensor, mask: Tensor | None, dims: tuple[int, ...], sign: Exponent) -> Tensor:
    """Each row's maximum, or its minimum for a sign of -1, and 0 for an empty row."""
    if t.numel() == 0:
        return t.sum(dims, True)
    top = _keep(mask, sign * t, -math.inf).amax(dims, True)
    return torch.where(top == -math.inf, 0.0, sign * top)


def _extreme_and_ties(
    t: Tensor, mask: Tensor | None, dims: tuple[int, ...], reducer: Reducer
) -> tuple[Tensor, Tensor]:
    sign = 1 if reducer.kind == MAXIMUM else -1
    m = sign * _keep(mask, sign * t, -math.inf).amax(dims, True) if t.numel() else t.sum(dims, True)
    ties = (t == m) | t.isnan()
    return m, ties if mask is None else ties & mask
