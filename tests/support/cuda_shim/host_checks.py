"""What the CUDA module does around its kernels. test_sanitizers.py runs these on the shim."""

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import selection
from fastfuzzy._backends.cuda import CudaKernels
from tests.support.backends import ShimKernels

GPU = torch.device("cuda", 0)


def test_launches_on_the_tensors_device_and_then_restores_the_current_one(backend, monkeypatch):
    x = torch.full((40_000,), 0.5)
    monkeypatch.setattr(ShimKernels, "queue", (1, 1))
    assert ff.pmean_error(x).item() == pytest.approx(0.49995, abs=1e-6)
    # Now any change of device fails, and none is needed if 0 is current again.
    monkeypatch.setenv("SHIM_DEVICES", "0")
    monkeypatch.setattr(ShimKernels, "queue", (0, 0))
    assert ff.pmean_error(x).item() == pytest.approx(0.49995, abs=1e-6)


@pytest.mark.parametrize(
    ("queue", "reason"), [((0, 1), "invalid configuration"), ((2, 2), "invalid device")]
)
def test_a_failed_call_raises(backend, monkeypatch, queue, reason):
    monkeypatch.setattr(ShimKernels, "queue", queue)
    with pytest.raises(RuntimeError, match=f"fastfuzzy: CUDA error: {reason}"):
        ff.and_prod(torch.rand(3), torch.rand(3))


def test_running_out_of_scratch_memory_raises_torchs_error(backend, monkeypatch):
    def exhausted(*arguments, **options):
        raise torch.OutOfMemoryError

    x = torch.rand(40_000)
    monkeypatch.setattr(torch, "empty", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        ff.pmean(x)


@pytest.mark.may_fall_back
@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("SHIM_DRIVER_VERSION", "0", "no NVIDIA driver is loaded"),
        ("SHIM_DRIVER_VERSION", "12040", "supports CUDA 12.4 but the kernels were built with 13.0"),
        ("SHIM_HAS_CODE", "0", r"\(.*no kernel image\)\. Reinstall .* TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_says_why_it_cannot_run(backend, monkeypatch, setting, value, message):
    assert isinstance(selection._load_cuda(GPU), CudaKernels)
    monkeypatch.setenv(setting, value)
    with pytest.raises(RuntimeError, match=message):
        selection._load_cuda(GPU)
