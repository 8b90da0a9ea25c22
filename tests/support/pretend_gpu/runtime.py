"""As much of `torch.cuda` as the tests, the benchmarks and the examples use."""

import contextlib
import time
from types import SimpleNamespace

import psutil
import torch

from fastfuzzy._base import torch_internals
from tests.support.pretend_gpu import card, graphs

H100 = SimpleNamespace(
    name="Pretend GPU", major=9, minor=0, multi_processor_count=132, total_memory=80 * 2**30
)


class Stream:
    """All work is done at once, so there is nothing to order."""

    cuda_stream = 0

    def synchronize(self):
        pass

    def wait_stream(self, other):
        pass

    def is_capturing(self):
        return card.graph is not None


class Event(Stream):
    def __init__(self, enable_timing=False):
        self.seconds = None

    def record(self):
        self.seconds = time.perf_counter()

    def elapsed_time(self, later):
        return (later.seconds - self.seconds) * 1e3


def _nothing(*_):
    pass


FUNCTIONS = {
    "is_available": lambda: True,
    "is_bf16_supported": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "device": contextlib.nullcontext,
    "get_device_properties": lambda device=None: H100,
    "get_device_capability": lambda device=None: (H100.major, H100.minor),
    "get_device_name": lambda device=None: H100.name,
    "Stream": Stream,
    "Event": Event,
    "stream": contextlib.nullcontext,
    "current_stream": lambda device=None: Stream(),
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capturing,
    "is_current_stream_capturing": lambda: card.graph is not None,
    "set_sync_debug_mode": lambda mode: setattr(card, "sync_debug_mode", mode),
    "memory_stats": lambda device=None: {"requested_bytes.all.allocated": card.allocated_bytes},
    "mem_get_info": lambda device=None: (psutil.virtual_memory().available, H100.total_memory),
    **dict.fromkeys(["memory_allocated", "max_memory_allocated"], lambda device=None: 0),
    **dict.fromkeys(["synchronize", "set_device", "reset_peak_memory_stats", "_sleep"], _nothing),
    **dict.fromkeys(["manual_seed_all", "get_rng_state", "set_rng_state"], _nothing),
}


def install():
    vars(torch.cuda).update(FUNCTIONS)
    torch.accelerator.current_stream = FUNCTIONS["current_stream"]
    torch_internals.current_stream = lambda index: 0
    torch.compile = lambda function, **options: function
