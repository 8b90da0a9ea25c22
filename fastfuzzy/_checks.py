"""Turns what users pass into what the back ends expect, or into an error that names the cause."""

import math
import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy._backends import selection
from fastfuzzy._base import modes
from fastfuzzy._base.exponents import NUMBERS, exponent
from fastfuzzy._base.torch_internals import as_constant, is_plain, is_static
from fastfuzzy._ir.program import widest_dtype

Dim = int | Sequence[int] | None
_LARGEST_FLOAT = sys.float_info.max
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def truth_tensor(value: Any, name: str) -> Tensor:
    """Integer and bool tensors become floats."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor of truth values, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if value.dtype in _FLOATS:
        return value
    if value.is_floating_point() or value.is_complex():
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {value.dtype}")
    return value.to(torch.get_default_dtype())


def checked_operands(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Two tensors of one dtype on one device, by torch's rules for mixing them with numbers."""
    x, y = _operand(x, "x", y), _operand(y, "y", x)
    if x.device != y.device:
        if x.dim() == 0 and x.device.type == "cpu":
            x = x.to(y.device)
        elif y.dim() == 0 and y.device.type == "cpu":
            y = y.to(x.device)
        else:
            raise ValueError(f"x is on {x.device} but y is on {y.device}")
    if x.dtype != y.dtype:
        if (x.dim() == 0) == (y.dim() == 0):
            dtype = torch.promote_types(x.dtype, y.dtype)
        else:
            dtype = x.dtype if x.dim() else y.dtype
        x, y = x.to(dtype), y.to(dtype)
    range_if_debugging(x)
    range_if_debugging(y)
    return x, y


def _operand(value: Any, name: str, other: Any) -> Tensor:
    partner = other if isinstance(other, Tensor) and other.dtype in _FLOATS else None
    if not isinstance(value, Tensor) and isinstance(value, numbers.Real):
        return (torch.ones(()) if partner is None else partner.new_ones(())) * float(value)
    tensor = truth_tensor(value, name)
    return tensor if tensor is value or partner is None else tensor.to(partner.dtype)


def shift(stable: bool, eps: Any) -> Any:
    """The epsilon that the kernels apply: 0 switches the shift off.

    One that changes under a compiler becomes a tensor, which only the reference can take.
    """
    if not isinstance(eps, NUMBERS):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not 0 <= eps < 1:
        raise ValueError(f"eps must lie in [0, 1), but it is {eps}")
    if not stable:
        return 0.0
    if is_dynamo_compiling() and not is_static(eps):
        return default_eps() if eps == default_eps() else _as_graph_input(eps)
    return float(eps)


def fixed_shift(stable: bool, eps: Any) -> float:
    """For a formula, whose program holds it. A compiler compiles again when it changes."""
    return shift(stable, as_constant(eps) if is_dynamo_compiling() else eps)


def default_eps() -> float:
    """A literal, since `torch.compile(dynamic=True)` makes a symbol of every global float."""
    return 1e-4


def exponent_for(p: Any, device: torch.device) -> float | Tensor:
    """p for a call on a device: a number wherever one will do, or else a scalar tensor.

    The tensor is a copy, since a schedule or an optimiser may move p before it is used.
    """
    if type(p) in NUMBERS or not isinstance(p, Tensor):  # the second test is slow to fail
        number = exponent(p)
        changes = is_dynamo_compiling() and not is_static(number) and abs(number) <= _LARGEST_FLOAT
        return _as_graph_input(number) if changes else number
    if p.numel() != 1 or p.is_complex():
        raise ValueError(f"p must be one real number, not {p.dtype} of shape {tuple(p.shape)}")
    if modes.seems_eager() and modes.holds_values(p) and (p.is_cpu or torch.is_anomaly_enabled()):
        number = exponent(p.item())
        if math.isinf(number) or not p.requires_grad:
            return number
    home = p.device if p.is_cpu and device.type in ("cpu", "cuda") else device
    return p.reshape(()).to(home, widest_dtype(home), copy=True)


def scalar_for(value: Any, device: torch.device) -> Tensor:
    """A connective's parameter, as a tensor of its own. No value of it makes anything compile."""
    dtype = widest_dtype(device)
    if isinstance(value, Tensor):
        return value.reshape(()).to(device, dtype, copy=True)
    if is_dynamo_compiling():
        return torch.ones((), dtype=dtype, device=device) * value
    return torch.full((), float(value), dtype=dtype, device=device)


def _as_graph_input(number: float) -> Tensor:
    """As a number it would be a constant of the graph, and each new value would compile again."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def is_whole_number(value: Any) -> TypeGuard[SupportsIndex]:
    """The types come first, since a compiler cannot ask its symbols for an attribute."""
    is_whole = isinstance(value, (int, torch.SymInt)) or hasattr(value, "__index__")
    return is_whole and not isinstance(value, bool)


def reduced_dims(dim: Dim, rank: int) -> tuple[int, ...]:
    """Sorted and non-negative. The errors are of the types that torch raises."""
    if dim is None:
        return tuple(range(rank))
    bound = max(rank, 1)
    dims: list[int] = []
    for entry in dim if isinstance(dim, (tuple, list)) else [dim]:
        if not is_whole_number(entry):
            raise TypeError(f"dim must be None, an int, or a tuple or list of ints, not {dim!r}")
        index = operator.index(entry)
        if not -bound <= index < bound:
            raise IndexError(f"dim {index} is out of range: expected {-bound} to {bound - 1}")
        if index % bound in dims:
            raise RuntimeError(f"dim {index % bound} appears multiple times in the list of dims")
        dims.append(index % bound)
    return tuple(sorted(dims)) if dims and rank else tuple(range(rank))


def bool_mask(mask: Any) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.layout != torch.strided:
        found = f"{mask.dtype}, {mask.layout}" if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"mask must be a dense bool tensor, not {found}")


def aligned_mask(mask: Any, x: Tensor) -> Tensor:
    """The mask with x's rank, still unexpanded."""
    bool_mask(mask)
    if mask.device != x.device:
        raise ValueError(f"mask is on {mask.device} but the truth values are on {x.device}")
    # Ranks first: comparing unrelated symbolic sizes would tie a compiled graph to the outcome.
    missing = x.ndim - mask.ndim
    if not missing and mask.shape == x.shape:
        return mask
    if missing < 0 or any(s != 1 and s != x.shape[missing + i] for i, s in enumerate(mask.shape)):
        raise ValueError(
            f"a mask of shape {tuple(mask.shape)} does not broadcast to {tuple(x.shape)}"
        )
    return mask[(None,) * missing]


def in_unit_range(values: Tensor, name: str) -> None:
    """Raises unless the values lie in [0, 1], or cannot be read."""
    if modes.seems_eager():
        in_unit_range_now(values, name)


def in_unit_range_now(values: Tensor, name: str) -> None:
    """For a caller that knows that it runs eagerly."""
    is_readable = values.is_cpu and is_plain(values) and values.is_contiguous()
    if is_readable and values.dtype in _FLOATS and selection.range_check()(values):
        return
    if modes.holds_values(values) and values.numel():
        extremes = torch.aminmax(values.detach())
        # One wait for a GPU. Subclasses such as DTensor have no `tolist`.
        low, high = torch.stack(extremes).tolist() if is_plain(values) else map(float, extremes)
        if not (low >= 0 and high <= 1):
            found = f"they run from {low:.9g} to {high:.9g}" if low == low else "there is a NaN"
            raise ValueError(f"{name} must lie in [0, 1], but {found}")


def logarithms_now(values: Tensor, name: str) -> None:
    """Raises unless the values are at most 0, or cannot be read."""
    is_readable = modes.holds_values(values) and values.numel()
    if is_readable and not (largest := float(values.detach().max())) <= 0:
        found = f"one is {largest:.9g}" if largest == largest else "there is a NaN"
        raise ValueError(f"{name} must be at most 0, but {found}")


def range_if_debugging(values: Tensor, mask: Tensor | None = None) -> None:
    """Reading the values stalls a GPU, so operators do it only under anomaly detection."""
    if not is_dynamo_compiling() and torch.is_anomaly_enabled():
        counted = values if mask is None else torch.where(mask, values.detach(), 0.0)
        in_unit_range(counted, "truth values")
