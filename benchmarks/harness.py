"""Times one contender on one case, and measures its peak memory."""

import contextlib
import ctypes
import dataclasses
import gc
import re
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import selection
from fastfuzzy._ltn.finder import find_ltn

Step = Callable[[], object]
OURS, LTNTORCH, COMPILED, FLOOR, COPY = "fastfuzzy", "LTNtorch", "torch.compile", "floor", "copy"
GPU_BACKENDS = [f"{OURS} triton", f"{OURS} cuda"]


@dataclasses.dataclass(frozen=True)
class Setting:
    device: torch.device
    quick: bool

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full


def backend_of(contender: str, device: torch.device) -> contextlib.AbstractContextManager[None]:
    if contender not in GPU_BACKENDS:
        return contextlib.nullcontext()
    name = contender.split()[1]
    if reason := selection.load(name, device).problem:
        pytest.skip(reason)
    return ff.use_backend(name)


def require_ltn(device: torch.device) -> ModuleType:
    ltn = find_ltn() or pytest.skip("LTNtorch is not installed")
    ltn.device = device
    return ltn


def compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Specialised afresh for each case, which is torch.compile at its best."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def forward_backward(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Step:
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    incoming = []

    def step() -> None:
        result = function(*inputs)
        if not incoming:
            incoming.append(torch.rand_like(result))
        torch.autograd.grad(result, leaves, incoming[0])

    return step


class EventClock:
    """Seconds on the GPU's own clock, as of the end of the work queued so far."""

    def __init__(self) -> None:
        self._last, self._seconds = self._mark(), 0.0

    @staticmethod
    def _mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        return event

    def __call__(self) -> float:
        event = self._mark()
        self._seconds += self._last.elapsed_time(event) / 1e3
        self._last = event
        return self._seconds


def clock_for(device: torch.device) -> Callable[[], float]:
    return EventClock() if device.type == "cuda" else time.perf_counter


def _kernel_figure(file: str, name: str) -> int:
    return int(re.search(rf"{name}:\s+(\d+) kB", Path(file).read_text())[1]) * 1024


def peak_extra_bytes(step: Step, device: torch.device) -> int:
    """On the CPU this is resident memory, so that it includes what native code allocates."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _kernel_figure("/proc/self/status", "VmRSS")
    step()
    return max(0, _kernel_figure("/proc/self/status", "VmHWM") - before)


@contextlib.contextmanager
def failing_when_memory_ends(device: torch.device) -> Iterator[None]:
    """Makes an allocation raise where the kernel would otherwise kill the process."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if device.type == "cpu":
        available = int(0.9 * _kernel_figure("/proc/meminfo", "MemAvailable"))
        mapped = _kernel_figure("/proc/self/status", "VmSize")
        resource.setrlimit(resource.RLIMIT_AS, (mapped + available, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def is_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    return known or "allocate memory" in str(error)
