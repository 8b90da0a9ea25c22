"""Tells ordinary eager execution from everything that must see each torch operation.

Kernels read raw addresses, so they are invisible to compilers, tracers, `torch.func`, forward-mode
AD and tensor subclasses. All of those get the reference.
"""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

_Key = torch._C.DispatchKey
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _plain_key_bits() -> int:
    keys = torch._C.DispatchKeySet(_Key.ADInplaceOrView)
    for device in ("CPU", "CUDA"):
        for prefix in ("", "Autograd", "Autocast"):
            keys = keys | torch._C.DispatchKeySet(getattr(_Key, prefix + device))
    return keys.raw_repr()


_EXOTIC_KEY_BITS = ~_plain_key_bits()


def is_eager() -> bool:
    """Whether values can be read, and nothing is recording or transforming the operations."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_Key.PreDispatch)
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_plain(tensor: Tensor | None) -> bool:
    """Whether the tensor's memory holds its values: not batched, lazily negated, meta and so on."""
    return tensor is None or (
        type(tensor) in _PLAIN_TYPES
        and not torch._C._dispatch_keys(tensor).raw_repr() & _EXOTIC_KEY_BITS
    )


def can_inspect(tensor: Tensor) -> bool:
    """Whether a check may branch on the tensor's values."""
    if not is_eager() or tensor.is_meta or isinstance(tensor, FakeTensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def aggregate_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Aggregators give float32 under autocast, as torch's own losses do."""
    lowered = dtype in (torch.float16, torch.bfloat16) and device.type != "meta"
    return torch.float32 if lowered and torch.is_autocast_enabled(device.type) else dtype
