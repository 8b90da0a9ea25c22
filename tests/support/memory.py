"""Peak resident memory, which includes what native code allocates."""

import sys

import pytest
import torch

from benchmarks import harness

needs_resident_memory = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def peak_mebibytes(step, warm_up=None):
    """The first call imports and caches, which is not the step's memory."""
    (warm_up or step)()
    return harness.peak_extra_bytes(step, torch.device("cpu")) / 2**20
