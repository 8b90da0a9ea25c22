"""Tells whether tensors have changed, even through `.data` or NumPy, which torch does not count."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base.torch_internals import counted_version, is_plain

# A weight of more bytes than this is compared in samples.
MOST_BYTES = 2**17
_SAMPLES, _SAMPLE_BYTES = 32, 2**9


class Weights:
    """Of a model's plain tensors on one device, as they are now."""

    __slots__ = (
        *("_addresses", "_copies", "_counted", "_storages", "_versions", "_windows"),
        *("is_exact", "is_spent", "on_device", "tensors"),
    )

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._counted = [*itertools.filterfalse(Tensor.is_inference, tensors)]
        self._addresses = [*map(Tensor.data_ptr, tensors)]
        # While these live, no other tensor can come to lie at the same address.
        self._storages = [*map(Tensor.untyped_storage, tensors)]
        self._windows = [
            window
            for tensor, address in zip(tensors, self._addresses, strict=True)
            for window in (_samples(address, _span(tensor)) if tensor.is_cpu else ())
        ]
        # The host compares every byte. Otherwise no computed call is reused.
        self.is_exact = all(each.is_cpu and _span(each) <= MOST_BYTES for each in tensors)
        self._read()

    def _read(self) -> None:
        self._versions = [*map(counted_version, self._counted)]
        self._copies = [*map(bytes, self._windows)]
        is_remote = self.tensors and not self.tensors[0].is_cpu
        self.on_device = torch.cat(self.bytes_on_device()) if is_remote else None
        self.is_spent = False  # it is not exact, and has served for a run

    def taken_anew(self) -> "Weights":
        if [*map(Tensor.data_ptr, self.tensors)] != self._addresses:
            return Weights(self.tensors)
        later = object.__new__(Weights)
        later.tensors, later._counted, later._windows = self.tensors, self._counted, self._windows
        later._addresses, later._storages = self._addresses, self._storages
        later.is_exact = self.is_exact
        later._read()
        return later

    def holds(self) -> bool:
        """As far as the host can tell."""
        return (
            [*map(counted_version, self._counted)] == self._versions
            and [*map(Tensor.data_ptr, self.tensors)] == self._addresses
            and all(map(bytes.startswith, self._copies, self._windows))
        )

    def share_memory_with(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and tensor.untyped_storage() in self._storages

    def bytes_on_device(self) -> list[Tensor]:
        # An odd step meets every byte of a number.
        return [flat[:: len(flat) // MOST_BYTES | 1] for flat in map(_as_bytes, self.tensors)]


class Argument:
    """Of one plain tensor, in full."""

    __slots__ = (
        *("__weakref__", "_copy", "_mark", "_scattered", "_storage", "_window"),
        *("device", "dtype", "is_exact", "is_spent", "on_device", "requires_grad", "shape"),
        "tensor",
    )

    def __init__(self, tensor: Tensor, mark: "Mark") -> None:
        self.tensor, self._mark, self._storage = tensor, mark, tensor.untyped_storage()
        address, self.shape, _, self.dtype, _, self.requires_grad = mark
        self.device, self.is_spent, is_cpu = tensor.device, False, tensor.is_cpu
        self.is_exact = is_cpu
        span = _span(tensor) if is_cpu else 0
        # A few columns of a wide table are gathered for each look.
        self._scattered = tensor.detach() if span > 2 * tensor.nbytes else None
        self._window = _memory_at(address, span)
        self._copy = bytes(self._window) if self._scattered is None else _gathered(self._scattered)
        self.on_device = None if is_cpu else _as_bytes(tensor).clone()

    @property
    def held_bytes(self) -> int:
        return self._storage.nbytes() + len(self._copy)

    def is_like(self, mark: "Mark") -> bool:
        if self._scattered is not None:
            return mark == self._mark and self._copy == _gathered(self._scattered)
        return mark == self._mark and self._copy.startswith(self._window)

    def holds(self) -> bool:
        return self.is_like(mark_of(self.tensor))

    def bytes_on_device(self) -> list[Tensor]:
        return [_as_bytes(self.tensor)]


Imprint = Weights | Argument
Mark = tuple[int, torch.Size, tuple[int, ...], torch.dtype, int | None, bool]


def mark_of(tensor: Tensor) -> Mark:
    """Its address and layout, and its standing with autograd."""
    version = None if tensor.is_inference() else counted_version(tensor)
    return (
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        version,
        tensor.requires_grad,
    )


def differ_on_device(imprints: Sequence[Imprint]) -> Tensor:
    """One flag for them all, which is left on their device."""
    now, then = [], []
    for imprint in imprints:
        assert imprint.on_device is not None
        now += imprint.bytes_on_device()
        then.append(imprint.on_device)
    return torch.ne(torch.cat(now), torch.cat(then)).any()


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _gathered(tensor: Tensor) -> bytes:
    dense = tensor.resolve_conj().contiguous()
    return bytes(_memory_at(dense.data_ptr(), dense.nbytes))


def _span(tensor: Tensor) -> int:
    """In bytes, from its first value to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.itemsize


def _samples(address: int, span: int) -> list[memoryview]:
    if span <= MOST_BYTES:
        return [_memory_at(address, span)]
    step = (span - _SAMPLE_BYTES) // (_SAMPLES - 1)
    return [_memory_at(address + number * step, _SAMPLE_BYTES) for number in range(_SAMPLES)]


def _memory_at(address: int, span: int) -> memoryview:
    # One type serves every size, where ctypes would make and keep one for each.
    return memoryview(_Memory.from_address(address))[:span] if span else memoryview(b"")


_Memory: Any = ctypes.c_char * 2**46
