"""Tells whether tensors have changed, even through `.data` or NumPy, which torch does not count."""

import ctypes
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base.torch_internals import version_of

# A weight of more bytes than this is compared in samples.
MOST_BYTES = 2**20
_SAMPLES, _SAMPLE_BYTES = 64, 2**10


class Imprint:
    """Of plain tensors on one device, as they are now."""

    __slots__ = (
        *("__weakref__", "_addresses", "_copies", "_is_sampled", "_layouts", "_storages"),
        *("_versions", "_windows", "is_spent", "on_device", "tensors"),
    )

    def __init__(self, tensors: Sequence[Tensor], is_sampled: bool) -> None:
        self.tensors, self._is_sampled = tensors, is_sampled
        self._versions = [*map(version_of, tensors)]
        self._addresses = [*map(Tensor.data_ptr, tensors)]
        self._layouts = [*map(layout_of, tensors)]
        # While these live, no other tensor can come to lie at the same address.
        self._storages = [*map(Tensor.untyped_storage, tensors)]
        self._windows: list[Any] = []
        self.on_device: Tensor | None = None
        self.is_spent = False  # a device has compared it once, and another time would take a wait
        if tensors and not tensors[0].is_cpu:
            self.on_device = torch.cat(self._bytes_on_device())
        else:
            for tensor, address in zip(tensors, self._addresses, strict=True):
                self._windows += _windows(address, _span(tensor), is_sampled)
        self._copies = [*map(bytes, self._windows)]

    def holds(self) -> bool:
        """As far as the host can tell, and quickly enough for every call."""
        tensors = self.tensors
        return (
            [*map(version_of, tensors)] == self._versions
            and [*map(Tensor.data_ptr, tensors)] == self._addresses
            and all(map(bytes.startswith, self._copies, self._windows))
        )

    def holds_with_layouts(self) -> bool:
        return all(map(operator.eq, map(layout_of, self.tensors), self._layouts)) and self.holds()

    def _bytes_on_device(self) -> list[Tensor]:
        flat = [each.detach().contiguous().view(-1).view(torch.uint8) for each in self.tensors]
        if not self._is_sampled:
            return flat
        return [each[:: len(each) // MOST_BYTES | 1] for each in flat]  # odd, to meet every byte


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def differ_on_device(imprints: Sequence[Imprint]) -> Tensor:
    """One flag for them all, which is left on their device. Each is spent."""
    now, then = [], []
    for imprint in imprints:
        assert imprint.on_device is not None
        imprint.is_spent = True
        now += imprint._bytes_on_device()
        then.append(imprint.on_device)
    return torch.ne(torch.cat(now), torch.cat(then)).any()


def _span(tensor: Tensor) -> int:
    """In bytes, from its first value to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.itemsize


def _windows(address: int, span: int, is_sampled: bool) -> list[Any]:
    if span <= MOST_BYTES or not is_sampled:
        return [_memory_at(address, span)] if span else []
    step = (span - _SAMPLE_BYTES) // (_SAMPLES - 1)
    return [_memory_at(address + number * step, _SAMPLE_BYTES) for number in range(_SAMPLES)]


def _memory_at(address: int, span: int) -> memoryview:
    # One type serves every size, where ctypes would make and keep one for each.
    return memoryview(_Memory.from_address(address))[:span]


_Memory: Any = ctypes.c_char * 2**46
