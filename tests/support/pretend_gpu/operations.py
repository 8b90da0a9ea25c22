"""Sees each of torch's operations: where it runs, and whether it launches or waits."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastfuzzy._base import torch_internals
from tests.support.pretend_gpu import card
from tests.support.pretend_gpu.card import GPU, HOST

# The host needs their values, or the size of their results.
WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero"),
    *("masked_select", "bincount", "_unique2", "unique_consecutive", "unique_dim", "isin"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
WITHOUT_A_LAUNCH = {"_local_scalar_dense", "_unsafe_view", "lift_fresh", "promote_types", "resize_"}


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


def _waits(name, arguments, options):
    if name in INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
    return name in WAITING or (name == "repeat_interleave" and options.get("output_size") is None)


def _place_for(tensors):
    """A scalar of the host's goes wherever the other operands are."""
    if GPU in map(card.place_of, tensors):
        return GPU
    deciding = [tensor for tensor in tensors if tensor.dim()]
    return HOST if HOST in map(card.place_of, deciding or tensors) else None


def _check_mixed(name, tensors):
    """Some are the GPU's. A scalar of the host's travels with the launch."""
    from_host = [tensor for tensor in tensors if card.place_of(tensor) == HOST]
    if from_host and name == "copy_":
        card.wait("a copy between the host and the GPU")
    elif any(tensor.dim() or name in ("stack", "cat") for tensor in from_host):
        if name not in INDEXING or card.place_of(tensors[0]) == HOST:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        card.wait("a copy of indices from the host")


class _Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        if card.is_hidden:
            return operation(*arguments, **options)
        name, tensors = operation.overloadpacket.__name__, tensors_in(arguments, options)
        with torch._C.DisableTorchFunction():
            place = _place_for(tensors)
            if place == GPU:
                _check_mixed(name, tensors)
            if place != HOST and _waits(name, arguments, options):
                card.wait(name)
        is_free = operation.is_view or name in WITHOUT_A_LAUNCH or "empty" in name
        is_launch = place != HOST and operation.namespace == "aten" and not is_free
        if is_launch:
            card.launches[name] += 1
        with card.hidden():
            if is_launch and card.graph is not None:
                results = card.graph.add_operation(operation, arguments, options)
            else:
                results = operation(*arguments, **options)
        for result in tensors_in(results):
            if card.place_of(result) is None:
                is_new = place == GPU and (storage := card.storage_of(result)) is not None
                card.allocated_bytes += storage.nbytes() if is_new else 0
                card.placed(result, place)
        return results


def install():
    _Watcher().__enter__()
    # The package must not take the watcher for a mode of the user's.
    torch_internals._dispatch_modes = lambda: torch._C._len_torch_dispatch_stack() > 1
