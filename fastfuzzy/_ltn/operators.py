"""Fused calls for LTNtorch's operator classes."""

from collections.abc import Callable
from typing import Any

import ltn
import torch
from torch import Tensor

from fastfuzzy import _checks, _functional, _stock, fuzzy_ops
from fastfuzzy._ltn import batching, results
from fastfuzzy._ltn_source import swaps


def _connective_call(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(self: Any, x: Tensor, y: Tensor, stable: bool | None = None) -> Tensor:
        stable = self.stable if stable is None else stable
        return function(x, y, stable=stable, eps=ltn.fuzzy_ops.eps)

    return call


def is_one_exponent(aggregator: Any, p: Any) -> bool:
    """LTNtorch also takes a tensor of them, which broadcasts."""
    p = aggregator.p if p is None else p
    return type(p) is int or not isinstance(p, Tensor) or p.numel() == 1


def _pmean_call(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    def call(
        self: Any,
        xs: Tensor,
        dim: _checks.Dim = None,
        keepdim: bool = False,
        mask: Tensor | None = None,
        p: float | Tensor | None = None,
        stable: bool | None = None,
    ) -> Tensor:
        if not is_one_exponent(self, p):
            original = swaps.original(f"fuzzy_ops.{name}.__call__")
            return original(self, xs, dim, keepdim, mask, p, stable)
        if mask is not None:
            fuzzy_ops.check_mask(mask, xs)
            mask = mask.clone()  # LTNtorch lets it change before backward
        p, stable = self.p if p is None else p, self.stable if stable is None else stable
        return function(xs, p, dim, keepdim, mask=mask, stable=stable, eps=ltn.fuzzy_ops.eps)

    return call


def _mean_call(
    self: Any,
    xs: Tensor,
    dim: _checks.Dim = None,
    keepdim: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    mask = mask.clone() if isinstance(mask, Tensor) else mask
    return fuzzy_ops.AggregMean()(xs, dim, keepdim, mask)


def _min_call(
    self: Any,
    xs: Tensor,
    dim: _checks.Dim = None,
    keepdim: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    if mask is None:
        return fuzzy_ops.AggregMin()(xs, dim, keepdim)
    fuzzy_ops.check_mask(mask, xs)
    return fuzzy_ops.AggregMin()(xs, dim, keepdim, mask.clone()).double()  # as LTNtorch's is


def sat_call(self: Any, *closed_formulas: Any) -> Tensor:
    batching.compute_together(closed_formulas)
    if closed_formulas and all(map(results.is_checked, closed_formulas)):
        values = [results.tensor_of(formula) for formula in closed_formulas]
        if not any(map(Tensor.dim, values)):
            return self.agg_op(torch.stack(values), dim=0)
    return fuzzy_ops.SatAgg.__call__(self, *closed_formulas)


# By the name of the class.
CALLS: dict[str, Callable[..., Tensor]] = {
    "AndProd": _connective_call(_functional.and_prod),
    "OrProbSum": _connective_call(_functional.or_prob_sum),
    "ImpliesReichenbach": _connective_call(_functional.implies_reichenbach),
    "ImpliesGoguen": _connective_call(_functional.implies_goguen),
    "AggregPMean": _pmean_call(_functional.pmean, "AggregPMean"),
    "AggregPMeanError": _pmean_call(_functional.pmean_error, "AggregPMeanError"),
    "AggregMean": _mean_call,
    "AggregMin": _min_call,
    "SatAgg": sat_call,
}
_FUSED = tuple(
    kind
    for name in (*CALLS, "Equiv")
    if isinstance(kind := getattr(ltn.fuzzy_ops, name, None), type)
)


def is_fused(operator: Any) -> bool:
    """Whether its call may reach one of those above."""
    return isinstance(operator, _FUSED)


def stock_name(operator: Any) -> str | None:
    stock = _stock.identify(operator)
    return stock and stock.name
