"""Every stock operator by its definition, in plain PyTorch that shares no code with the package."""

import math

import torch

import fastfuzzy as ff
from tests.support.formulas import EPS

ops = ff.fuzzy_ops
NEGATIONS = [ops.NotStandard(), ops.NotGodel()]
CONJUNCTIONS = [ops.AndProd(), ops.AndProd(False), ops.AndMin(), ops.AndLuk()]
DISJUNCTIONS = [ops.OrProbSum(), ops.OrProbSum(False), ops.OrMax(), ops.OrLuk()]
IMPLICATIONS = [
    *[ops.ImpliesReichenbach(stable) for stable in (True, False)],
    *[ops.ImpliesGoguen(stable) for stable in (True, False)],
    *[ops.ImpliesKleeneDienes(), ops.ImpliesGodel(), ops.ImpliesLuk()],
]
LIMITS = [
    *[ops.AggregMin(), ops.AggregMax(), ops.AggregMean()],
    *[ops.AggregGeometricMean(), ops.AggregGeometricMean(False)],
    *[kind(p) for kind in (ops.AggregPMean, ops.AggregPMeanError) for p in (math.inf, -math.inf)],
]
AGGREGATORS = [*LIMITS, ops.AggregPMean(3), ops.AggregPMeanError(2), ops.AggregPMeanError(2.5)]


def eps_of(op):
    return EPS if getattr(op, "stable", False) else 0


def connected(op, u, v=None):
    eps, one = eps_of(op), torch.ones_like(u)

    def lo(truth):
        return (1 - eps) * truth + eps

    def hi(truth):
        return (1 - eps) * truth

    return {
        "NotStandard": lambda: 1 - u,
        "NotGodel": lambda: (u == 0).to(u.dtype),
        "AndProd": lambda: lo(u) * lo(v),
        "AndMin": lambda: u.minimum(v),
        "AndLuk": lambda: (u + v - 1).maximum(0 * one),
        "OrProbSum": lambda: hi(u) + hi(v) - hi(u) * hi(v),
        "OrMax": lambda: u.maximum(v),
        "OrLuk": lambda: (u + v).minimum(one),
        "ImpliesReichenbach": lambda: 1 - lo(u) + lo(u) * hi(v),
        "ImpliesGoguen": lambda: one.where(lo(u) <= v, v / one.where(lo(u) <= v, lo(u))),
        "ImpliesKleeneDienes": lambda: (1 - u).maximum(v),
        "ImpliesGodel": lambda: one.where(u <= v, v),
        "ImpliesLuk": lambda: (1 - u + v).minimum(one),
    }[type(op).__name__]()


def aggregated(op, u, dims, mask=None, empty=math.nan):
    """It keeps the reduced axes."""
    mask = torch.ones_like(u, dtype=torch.bool) if mask is None else mask.expand_as(u)
    eps, count, name = eps_of(op), mask.sum(dims, keepdim=True), type(op).__name__
    p = {"AggregMin": -math.inf, "AggregMax": math.inf, "AggregMean": 1}.get(name)
    p, of_errors = getattr(op, "p", p), name == "AggregPMeanError"
    u = u.where(mask, 0.5)

    def mean(terms):
        return (terms.where(mask, 0).sum(dims, keepdim=True) / count.clamp_min(1)).where(
            count > 0, 1
        )

    if p is None:
        terms = (1 - eps) * u + eps
        result = mean(terms.where(terms != 0, 1).log().where(terms != 0, -math.inf)).exp()
    elif math.isinf(p):
        sign = 1 if (p > 0) != of_errors else -1
        extreme = sign * (sign * u).where(mask, -math.inf).amax(dims, keepdim=True)
        result = (1 - eps) * extreme + (0 if of_errors else eps)
    elif of_errors:
        result = 1 - mean((1 - (1 - eps) * u) ** p) ** (1 / p)
    else:
        result = mean(((1 - eps) * u + eps) ** p) ** (1 / p)
    return result.where(count > 0, empty)
