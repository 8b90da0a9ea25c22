"""Sends a checked call to a kernel where one can serve it, and to the reference otherwise."""

import math
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks, _layout, _modes
from fastfuzzy._autograd import FusedConnective, FusedPMean, Reduction, direct_apply
from fastfuzzy._backends import reference, selection
from fastfuzzy._backends.interface import MAX_AXES, Connective, Kernels, PMean

_fused_pmean = direct_apply(FusedPMean)
_fused_connective = direct_apply(FusedConnective)

# Unmasked calls that passed every check and went to a kernel. On a small tensor, checking again
# would take longer than the kernel does.
_served: dict[tuple[Any, ...], tuple[Kernels, Reduction]] = {}
_MAX_SERVED = 4096
_NUMBERS, _SIMPLE_DIMS = (int, float), (type(None), int)


def choose(x: Tensor, other: Tensor | None = None) -> tuple[str, Kernels | None]:
    """The name and kernels of the back end for a call on these tensors."""
    if _modes.is_eager():
        chosen = selection.resolve(x.device)
        if _fits_kernels(x) and (other is None or _fits_kernels(other)):
            return chosen
    return "reference", None


def _fits_kernels(tensor: Tensor) -> bool:
    return _modes.is_plain(tensor) and tensor.numel() > 0 and tensor.dim() <= MAX_AXES


def reduction_of(x: Tensor, mean: PMean, dims: tuple[int, ...], keepdim: bool) -> Reduction:
    shape = _layout.reduced_shape(x.shape, dims, keepdim)
    return Reduction(mean, dims, shape, _modes.aggregate_dtype(x.dtype, x.device))


def checked_pmean(
    error: bool, x: Any, p: Any, dim: _checks.Dim, keepdim: bool, mask: Any, eps: float
) -> tuple[Tensor, Tensor | None, Reduction]:
    x = _checks.truth_tensor(x, "x")
    mask = _checks.aligned_mask(mask, x)
    mean = PMean(_checks.exponent(p), eps, error, error, math.nan)
    _checks.range_if_debugging(x, mask)
    return x, mask, reduction_of(x, mean, _checks.reduced_dims(dim, x.dim()), keepdim)


def pmean(x: Tensor, mask: Tensor | None, reduction: Reduction) -> Tensor:
    kernels = choose(x, mask)[1]
    if kernels is None or not reduction.mean.suits_kernels:
        return reduction.by_reference(x, mask)
    return _fused_pmean(x, mask, (kernels, reduction))


def public_pmean(
    error: bool, x: Any, p: Any, dim: Any, keepdim: bool, mask: Any, stable: bool, eps: Any
) -> Tensor:
    plain = _modes.is_eager() and mask is None and x is not None and _modes.is_plain(x)
    if not (plain and type(p) in _NUMBERS and type(dim) in _SIMPLE_DIMS and type(eps) is float):
        return pmean(*checked_pmean(error, x, p, dim, keepdim, mask, _checks.shift(stable, eps)))

    kernels = selection.resolve(x.device)[1]
    modes = torch.is_anomaly_enabled(), torch._C._is_any_autocast_enabled()
    key = kernels, x.shape, x.dtype, error, p, dim, not keepdim, not stable, eps, modes
    if call := _served.get(key):
        return _fused_pmean(x, None, call)
    values, _, reduction = checked_pmean(
        error, x, p, dim, keepdim, None, _checks.shift(stable, eps)
    )
    if (
        kernels is not None
        and values is x
        and _fits_kernels(x)
        and reduction.mean.suits_kernels
        and not any(modes)
    ):
        if len(_served) >= _MAX_SERVED:
            _served.clear()
        _served[key] = kernels, reduction
    return pmean(values, None, reduction)


def connective(x: Tensor, y: Tensor, spec: Connective) -> Tensor:
    kernels = choose(x, y)[1]
    if kernels is not None:
        return _fused_connective(x, y, kernels, spec, _checks.broadcast_shape(x, y))
    # Comparing symbolic sizes would tie a graph to the outcome. Torch makes its own check there.
    if not torch.compiler.is_compiling():
        _checks.broadcast_shape(x, y)
    return reference.connective(x, y, spec)
