"""Starts a skeleton again and again. Triton's own look-up of the kernel outlasts the launch."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fastfuzzy._backends.triton import tiling
from fastfuzzy._base import torch_internals
from fastfuzzy._ir import moments

# Its tensor's place in a launch's list, and the rest of an operand. None for an absent one.
Argument = tuple[int, tuple[Any, ...]] | None
_ALIGNMENT = 16  # Triton compiles anew for an address that this does not divide


class _Patience:
    """Says once that Triton is compiling, when it has been at it for long."""

    SHORTEST_COMPILATION, LONGEST_SILENCE = 0.2, 2.0  # seconds

    def __init__(self) -> None:
        self._waited, self._has_spoken = 0.0, False

    def wait(self, seconds: float) -> None:
        self._waited += seconds if seconds > self.SHORTEST_COMPILATION else 0
        if self._waited > self.LONGEST_SILENCE and not self._has_spoken:
            self._has_spoken = True
            logging.getLogger("fastfuzzy").warning(
                "fastfuzzy: Triton is compiling GPU kernels, which can take half a minute for many "
                "rules. It keeps them on disk for later runs."
            )


_patience = _Patience()


def register_limit(registers: int) -> dict[str, int]:
    """As an option of a launch. Triton has none for AMD's cards."""
    return {} if torch.version.hip else {"maxnreg": registers}


class Starter:
    """A skeleton's parameters are its inputs, its outputs, the geometry, p, and then named ones.

    All that Triton compiles by is fixed here, apart from the alignment of the operands and where p
    lies. The tensors must have the same dtypes at each call.
    """

    def __init__(
        self,
        skeleton: Any,
        blocks: int,
        inputs: Sequence[Argument],
        outputs: Sequence[Argument],
        geometry: Sequence[Any],
        **named: Any,
    ) -> None:
        self._skeleton, self._blocks, self._geometry = skeleton, blocks, tuple(geometry)
        self._inputs, self._outputs = inputs, outputs
        self._named = dict(named, num_warps=tiling.THREADS // 32)
        self._last = tuple([named[name] for name in skeleton.arg_names if name in named])
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, tensors: Sequence[Tensor], p: float | Tensor) -> None:
        pointer, number = (None, moments.bounded(p)) if isinstance(p, float) else (p, 1.0)
        addresses = [*map(Tensor.data_ptr, tensors)]
        variant: tuple[Any, ...] = ()  # the usual one
        if math.gcd(_ALIGNMENT, *addresses) < _ALIGNMENT:
            variant += tuple([address % _ALIGNMENT == 0 for address in addresses])
        if pointer is not None:
            variant += (pointer.dtype, pointer.data_ptr() % _ALIGNMENT == 0)
        if (kept := self._compiled.get(variant)) is None:
            self._start_afresh(variant, tensors, pointer, number)
            return
        start, device = kept
        start(
            *self._operands(addresses),
            *self._geometry,
            pointer,
            number,
            *self._last,
            stream=torch_internals.current_stream(device),
        )

    def _operands(self, pointers: Sequence[Any]) -> tuple[Any, Any]:
        return (
            tuple([(pointers[each[0]], *each[1]) if each else () for each in self._inputs]),
            tuple([(pointers[each[0]], *each[1]) if each else () for each in self._outputs]),
        )

    def _start_afresh(self, variant: tuple[Any, ...], tensors: Sequence[Tensor], *p: Any) -> None:
        began = time.perf_counter()
        start = self._skeleton[(self._blocks,)]
        kernel = start(*self._operands(tensors), *self._geometry, *p, **self._named)
        if kernel is not None:  # the interpreter compiles nothing
            device = triton.runtime.driver.active.get_current_device()
            self._compiled[variant] = kernel[self._blocks, 1, 1], device
            _patience.wait(time.perf_counter() - began)
