"""The back ends under test, each wrapped so that a test can prove that its kernels ran."""

import contextlib
from collections import Counter
from pathlib import Path

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import native, selection

NAMES = ["reference", "cpu", "cpu-portable", "triton", "cuda"]


class Backend:
    """Forwards to the real kernels, and counts the calls by method name."""

    def __init__(self, name, device, kernels):
        self.name, self.device, self.calls = name, device, Counter()
        self._kernels = kernels

    def __getattr__(self, attribute):
        found = getattr(self._kernels, attribute)
        if not callable(found):
            return found

        def counted(*arguments):
            self.calls[attribute] += 1
            return found(*arguments)

        return counted

    @property
    def interpreted(self):
        """Whether it is a GPU back end running on the CPU, where large inputs take minutes."""
        return self.name in ("triton", "cuda") and self.device.type == "cpu"

    def tensor(self, values, dtype=torch.float32, requires_grad=True):
        tensor = torch.as_tensor(values, dtype=dtype).detach().to(self.device, copy=True)
        return tensor.requires_grad_(requires_grad and tensor.is_floating_point())


class ShimKernels(native.CudaKernels):
    """The CUDA kernels built against cuda_shim/, which run on CPU tensors."""

    queue = (0, 0)  # device and stream

    def _queue(self, device):
        return self.queue


_preferred_modules = set()


def prefer_modules_in(folder):
    ff.__path__.insert(0, folder)
    _preferred_modules.update(path.stem for path in Path(folder).glob("*.so"))
    for name in _preferred_modules:
        assert Path(native.import_module(name, "").__file__).parent == Path(folder)


def _load(label):
    name = label.partition("-")[0]
    if name == "cuda" and "_cuda" in _preferred_modules:
        return Backend(name, torch.device("cpu"), ShimKernels(native.import_module("_cuda", "")))
    on_gpu = name in ("triton", "cuda") and torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    if name == "reference":
        return Backend(name, device, None)
    if name == "cuda" and not on_gpu:
        pytest.skip("the cuda back end needs an NVIDIA GPU")
    if name == "triton":
        pytest.importorskip("triton")
    kernels = selection.load(name, device)
    assert not isinstance(kernels, str), kernels
    if label == "cpu-portable":
        kernels = native.CpuKernels(native.import_module("_cpu", ""), "portable")
    return Backend(name, device, kernels)


@contextlib.contextmanager
def running_on(label):
    backend = _load(label)
    load = selection.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            selection, "load", lambda name, on: backend if name == backend.name else load(name, on)
        )
        selection._resolve.cache_clear()
        try:
            with ff.use_backend(backend.name):
                yield backend
        finally:
            selection._resolve.cache_clear()
