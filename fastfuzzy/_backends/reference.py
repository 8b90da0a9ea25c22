"""The operators in plain PyTorch, differentiated by autograd: the fallback, and the kernels' check.

A `where` stands before each operation that is singular on the branch not taken, because autograd
would multiply that infinite derivative by zero and get NaN.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends.interface import Connective, Kind, PMean, arithmetic_dtype
from fastfuzzy._backends.program import Code, Step


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def lo(u: Tensor, eps: float) -> Tensor:
    return (1 - eps) * u + eps


def hi(u: Tensor, eps: float) -> Tensor:
    return (1 - eps) * u


def _and(u: Tensor, v: Tensor, eps: float) -> Tensor:
    return lo(u, eps) * lo(v, eps)


def _disjunction(u: Tensor, not_u: Tensor, v: Tensor, eps: float) -> Tensor:
    # Autograd would get each derivative as 1 - hi(other), which cancels near 1.
    exact = (hi(u, eps) + (1 - hi(u, eps)) * hi(v, eps)).detach()
    through_falsity = 1 - _and(not_u, 1 - v, eps)
    return exact + (through_falsity - through_falsity.detach())


def _or(u: Tensor, v: Tensor, eps: float) -> Tensor:
    return _disjunction(u, 1 - u, v, eps)


def _reichenbach(u: Tensor, v: Tensor, eps: float) -> Tensor:
    return _disjunction(1 - u, u, v, eps)


def _goguen(u: Tensor, v: Tensor, eps: float) -> Tensor:
    holds = lo(u, eps) <= v
    return torch.where(holds, 1.0, v / torch.where(holds, 1.0, lo(u, eps)))


def _equiv(u: Tensor, v: Tensor, eps: float) -> Tensor:
    return _and(_reichenbach(u, v, eps), _reichenbach(v, u, eps), eps)


_FORMULAS = {
    Kind.AND: _and,
    Kind.OR: _or,
    Kind.REICHENBACH: _reichenbach,
    Kind.GOGUEN: _goguen,
    Kind.EQUIV: _equiv,
}


def connective(x: Tensor, y: Tensor, spec: Connective) -> Tensor:
    dtype = arithmetic_dtype(x.dtype)
    return _FORMULAS[spec.kind](x.to(dtype), y.to(dtype), spec.eps).to(x.dtype)


def run_steps(steps: Sequence[Step], atoms: Sequence[Tensor]) -> list[Tensor]:
    """The value of each forward step of a formula's program."""
    values: list[Tensor] = []
    for code, a, b, eps in steps:
        if code == Code.LOAD:
            values.append(atoms[a])
        elif code == Code.NOT:
            values.append(1 - values[a])
        else:
            values.append((_and if code == Code.AND else _or)(values[a], values[b], eps))
    return values


class Moments(NamedTuple):
    """Rows of terms t: m = max |t| (min for p < 0), s = sum of (t / m)^p, and n terms.

    R does not depend on the choice of m, so m is a constant to autograd at every order. For
    infinite p, only the terms equal to m count, and s = sum of (t - m) carries their gradient.
    """

    m: Tensor
    s: Tensor
    n: Tensor


def pmean(x: Tensor, mask: Tensor | None, dims: tuple[int, ...], mean: PMean) -> Tensor:
    """Keeps the reduced axes, with size 1."""
    return finish(moments(x, mask, dims, mean), mean)


def moments(x: Tensor, mask: Tensor | None, dims: tuple[int, ...], mean: PMean) -> Moments:
    p = mean.p
    # The 1/p-th root magnifies rounding when p is under 1, and rounding makes false ties.
    ordinary = not isinstance(p, Tensor) and 1 <= p < 1e30
    # Autograd multiplies by m before it divides by m, which underflows if terms can be tiny.
    plain_mean = not isinstance(p, Tensor) and p == 1
    ordinary = ordinary and (mean.flip_input or mean.eps > 1e-12 or plain_mean)
    u = x.to(arithmetic_dtype(x.dtype) if ordinary else widest_dtype(x.device))
    u = _keep(mask, u, 0.5)
    t = lo(1 - u if mean.flip_input else u, mean.eps)
    if _is_infinite(p):
        m, ties = _extreme_and_ties(t.detach(), mask, dims, p)
        return Moments(m, _keep(ties, t - m, 0.0).sum(dims, True), ties.sum(dims, True))
    m = _extreme(t.detach().abs(), mask, dims, p)
    if plain_mean:
        m = torch.ones_like(m)
    powers = _keep(mask, _keep(mask, t / _divisor(m), 1.0) ** _exponent(p, t), 0.0)
    return Moments(m, powers.sum(dims, True), count(mask, x.shape, dims, x.device).expand_as(m))


def merge(parts: Moments, p: float | Tensor) -> Moments:
    """Merges the moments of disjoint parts of each row, which are stacked on the first axis."""
    occupied = parts.n > 0
    if _is_infinite(p):
        m, ties = _extreme_and_ties(parts.m, occupied, (0,), p)
        return Moments(m[0], _keep(ties, parts.s, 0.0).sum(0), (parts.n * ties).sum(0))
    m = _extreme(parts.m, occupied, (0,), p)[0]
    scaled = occupied & (parts.m != 0)
    # An all-zero part was divided by 1. Only for p = 1 does its factor reach a gradient.
    ratio = _keep(scaled, parts.m / _divisor(m), 1.0)
    factor = torch.where(scaled, ratio ** _exponent(p, ratio), 1 / _divisor(m))
    return Moments(m, (parts.s * factor).sum(0), parts.n.sum(0))


def finish(total: Moments, mean: PMean) -> Tensor:
    occupied = total.n > 0
    average = _keep(occupied, total.s, 1.0) / total.n.clamp_min(1)
    if _is_infinite(mean.p):
        root = total.m + average
    else:
        root = _divisor(total.m) * average ** (1 / _exponent(mean.p, average))
    return _keep(occupied, 1 - root if mean.flip_output else root, mean.empty)


def count(
    mask: Tensor | None, shape: Sequence[int], dims: tuple[int, ...], device: torch.device
) -> Tensor:
    """How many elements of each row count, without expanding a mask that broadcasts."""
    repeats = 1
    for dim in dims:
        if mask is None or mask.shape[dim] == 1:
            repeats *= shape[dim]
    if mask is None:
        return torch.full((), repeats, dtype=torch.int64, device=device)
    return mask.sum(dims, True) * repeats


def _keep(mask: Tensor | None, values: Tensor, otherwise: float) -> Tensor:
    return values if mask is None else torch.where(mask, values, otherwise)


def _divisor(m: Tensor) -> Tensor:
    return torch.where(m == 0, 1.0, m)


def _exponent(p: float | Tensor, base: Tensor) -> float | Tensor:
    if isinstance(p, Tensor):
        return p.to(base.dtype)
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

        # `pow` would tie the graph to one number. A product keeps a changing p as an input.
        if not has_static_value(p):
            return base.new_ones(()) * p
    return p


def _is_infinite(p: float | Tensor) -> bool:
    # The compiler takes symbols to be finite, and would not guard a comparison with infinity.
    return not isinstance(p, Tensor) and abs(p) > sys.float_info.max


def _sign(p: float | Tensor) -> float | Tensor:
    return p.detach().sign() if isinstance(p, Tensor) else 1.0 if p > 0 else -1.0


def _extreme(t: Tensor, mask: Tensor | None, dims: tuple[int, ...], p: float | Tensor) -> Tensor:
    """Each row's maximum, or its minimum for negative p, and 0 for an empty row."""
    if t.numel() == 0:
        return t.sum(dims, True)
    top = _keep(mask, _sign(p) * t, -math.inf).amax(dims, True)
    return torch.where(top == -math.inf, 0.0, _sign(p) * top)


def _extreme_and_ties(
    t: Tensor, mask: Tensor | None, dims: tuple[int, ...], p: float | Tensor
) -> tuple[Tensor, Tensor]:
    m = _extreme(t, mask, dims, p)
    ties = (t == m) | t.isnan()
    return m, ties if mask is None else ties & mask
