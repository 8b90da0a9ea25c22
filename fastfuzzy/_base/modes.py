"""Which of torch's modes a call is made in.

Kernels read raw addresses. Eager calls reach them directly, and `torch.compile`, `torch.func.grad`
and `vmap` through rules of their own. All else must see each operation, and gets the reference.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastfuzzy._base import torch_internals
from fastfuzzy._base.torch_internals import has_tangents, is_plain, is_transforming, is_watched

is_eager, seems_eager = torch_internals.is_eager, torch_internals.seems_eager

# Each tensor's shape, strides, dtype and device.
Signature = tuple[tuple[Any, ...], ...]
# The tags of an operator that reads values on the host, or keeps tensors from call to call.
NOT_FOR_GRAPHS = (torch.Tag.cudagraph_unsafe,)
_read_by_graphs: set[Tensor] = set()


def signature(tensors: Sequence[Tensor]) -> Signature:
    return tuple([(t.shape, t.stride(), t.dtype, t.device) for t in tensors])


@torch_internals.constant_when_compiled
def _is_exporting() -> bool:
    """Asked outside the trace, since Dynamo 2.11 takes torch's own function to be always true."""
    return torch.compiler.is_exporting()


def suits_the_operator(tensors: Sequence[Tensor]) -> bool:
    """Whether `torch.compile` is at work, on ordinary tensors. Exports hold only torch's ops."""
    if not is_compiling() or _is_exporting() or is_transforming() or has_tangents():
        return False
    return all(type(tensor) in torch_internals.PLAIN_TYPES for tensor in tensors)


@torch_internals.constant_when_compiled
def was_compiled_under_hooks() -> bool:
    return torch_internals.has_saved_tensor_hooks()


def suits_torch_func(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing but `grad` and `vmap` lies between the call and plain tensors."""
    if is_compiling() or is_watched() or has_tangents() or not torch_internals.only_grad_and_vmap():
        return False
    return all(is_plain(torch.func.debug_unwrap(tensor)) for tensor in tensors)


def holds_values(tensor: Tensor) -> bool:
    """Whether a check in eager mode may branch on the tensor's values."""
    if tensor.is_meta or (type(tensor) is not Tensor and torch_internals.is_fake(tensor)):
        return False
    if torch.func.debug_unwrap(tensor) is not tensor:
        return False
    return not is_captured(tensor)


def is_captured(tensor: Tensor) -> bool:
    """Whether work on the tensor goes into a CUDA graph, and is not done now."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def keep_if_captured(cached: Tensor) -> None:
    """A CUDA graph holds addresses alone, so what it reads must outlive the cache it came from."""
    if is_captured(cached):
        _read_by_graphs.add(cached)


def aggregate_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Aggregators give float32 under autocast, as torch's own losses do."""
    if dtype not in (torch.float16, torch.bfloat16):
        return dtype
    is_cast = _can_autocast(device.type) and torch.is_autocast_enabled(device.type)
    return torch.float32 if is_cast else dtype


@torch_internals.constant_when_compiled
def _can_autocast(device_type: str) -> bool:
    """Dynamo 2.11 cannot follow torch's own function."""
    return torch.amp.is_autocast_available(device_type)


def can_plan(tensors: Sequence[Any]) -> bool:
    """Whether the sizes are plain numbers, and nothing has to see the operations on the grid."""
    return (is_eager() and all(map(is_plain, tensors))) or suits_torch_func(tensors)


def can_read_indices(tensors: Sequence[Tensor]) -> bool:
    """Whether those that hold no floats have plain values, of which `vmap` has made no batch."""
    indices = [each for each in tensors if not each.is_floating_point()]
    return can_plan(indices) and all(
        torch.func.debug_unwrap(each).dim() == each.dim() for each in indices
    )
