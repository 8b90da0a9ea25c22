"""Times the contenders on one case in turns, and measures the peak memory of each."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import re
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

import fastfuzzy as ff
from fastfuzzy._backends import selection
from fastfuzzy._ltn_source.finder import find_ltn

Step = Callable[[], object]
OURS, LTNTORCH, PLAIN, COMPILED = "fastfuzzy", "LTNtorch", "eager PyTorch", "torch.compile"

_ROUNDS = 25
_SECONDS_PER_TURN = 0.02  # a quick step is repeated for this long
_SECONDS_PER_CONTENDER = {"cpu": 2.0, "cuda": 0.3}  # a slow one sits some rounds out
_FEWEST_TURNS = 3


@dataclasses.dataclass(frozen=True)
class Setting:
    device: torch.device
    quick: bool

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full


class Contender(NamedTuple):
    step: Step
    target: float | None = None  # as in `results.Row`
    traffic: int = 0  # the fewest bytes that must move, where that is the yardstick
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


Measure = Callable[[str, dict[str, Contender]], None]


class Timing(NamedTuple):
    seconds: list[float | None]  # for a step in each round. Empty if memory ran out
    peak_bytes: int | None


def on_each_backend(ours: Contender, device: torch.device) -> dict[str, Contender]:
    if device.type == "cpu":
        return {OURS: ours}
    return {
        f"{OURS} {name}": ours._replace(context=functools.partial(ff.use_backend, name))
        for name in ("cuda", "triton")
        if selection.load(name, device).kernels
    }


def ltn_on(device: torch.device) -> ModuleType | None:
    if ltn := find_ltn():
        ltn.device = device
    return ltn


def compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Specialised for the one case, which is torch.compile at its best."""
    return torch.compile(function, dynamic=False)


def compile_only(contenders: dict[str, Contender], setting: Setting) -> None:
    """Leaves the kernels in the caches on disk. Several processes can do so at once."""
    for name, (step, _, _, context) in contenders.items():
        if name not in (LTNTORCH, PLAIN):  # these compile nothing, and take the most memory
            with context(), unless_memory_ends(setting.device):
                step()


def race(contenders: Sequence[Contender], setting: Setting) -> list[Timing]:
    """In each round they take turns, so that the machine's moods touch them all alike."""
    clock, rounds = clock_for(setting.device), setting.size(_ROUNDS, 1)

    def timed(step: Step, calls: int) -> float:
        began = clock()
        for _ in range(calls):
            step()
        return (clock() - began) / calls

    timings, estimates = [], []
    for step, _, _, context in contenders:
        peak = estimate = None
        with context(), unless_memory_ends(setting.device):
            step()  # compiles, and fills the caches
            peak = peak_extra_bytes(step, setting.device)
            estimate = timed(step, 1)
        timings.append(Timing([], peak))
        estimates.append(estimate)

    budget = _SECONDS_PER_CONTENDER[setting.device.type]
    for number in range(rounds):
        for contender, timing, estimate in zip(contenders, timings, estimates, strict=True):
            if estimate is None:
                continue
            turns = max(_FEWEST_TURNS, int(budget / estimate))
            if number * turns % rounds >= turns:
                timing.seconds.append(None)
                continue
            calls = int(min(_SECONDS_PER_TURN, budget / rounds) / estimate) + 1
            with contender.context():
                if turns >= rounds:  # takes the caches over from the one before
                    contender.step()
                timing.seconds.append(timed(contender.step, calls))
    return timings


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
def unless_memory_ends(device: torch.device) -> Iterator[None]:
    """Leaves the block where the kernel would otherwise kill the process."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if device.type == "cpu":
        available = int(0.9 * _kernel_figure("/proc/meminfo", "MemAvailable"))
        mapped = _kernel_figure("/proc/self/status", "VmSize")
        resource.setrlimit(resource.RLIMIT_AS, (mapped + available, limits[1]))
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        pass
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
