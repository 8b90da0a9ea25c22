"""Triton's real compiler, driver and launcher over a libcuda that does nothing, on CPU tensors.

It needs a process of its own, without the interpreter. Results are whatever the memory held.
"""

import ctypes
import functools
import importlib
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel

from fastfuzzy._backends import selection
from fastfuzzy._backends.triton import maths
from fastfuzzy._backends.triton.launch import TritonKernels
from fastfuzzy._base import torch_internals


class Launched(NamedTuple):
    kernel: Any  # as compiled
    blocks: int
    arguments: dict[str, Any]


def _build_libcuda(folder):
    """Every other function that Triton names succeeds."""
    sources = [path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*")]
    versions = ["", "_v2"]  # cuda.h renames some
    names = {n + v for n in re.findall(r"\bcu[A-Z]\w+", "".join(sources)) for v in versions}
    rest, library = folder / "rest.c", folder / "libcuda.so.1"
    rest.write_text("".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in names))
    answers = Path(__file__).with_name("stub_libcuda.c")
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(["cc", answers, rest, *options], check=True)
    return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _use(driver):
    triton.runtime.driver.set_active(driver)
    torch_internals.current_stream = driver.get_current_stream
    selection._LOADERS["triton"] = lambda device: TritonKernels()


class StubGpu:
    """Makes `ff.use_backend("triton")` take CPU tensors, and can record the launches."""

    def __init__(self, capability=(9, 0)):
        self._folder = tempfile.TemporaryDirectory(prefix="fastfuzzy-libcuda-")
        self._count = ctypes.c_long.in_dll(_build_libcuda(Path(self._folder.name)), "launches")
        triton.knobs.nvidia.libcuda_path = self._folder.name
        driver = nvidia.CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: capability
        _use(driver)

    def record(self):
        """From now on. It adds to the time of a launch."""
        self._count.value = 0
        self._launched, launcher_of = [], CompiledKernel.run.fget

        def recorded(kernel, blocks, *arguments):
            names = kernel.src.fn.arg_names
            named = dict(zip(names, arguments[-len(names) :], strict=True))
            self._launched.append(Launched(kernel, blocks, named))
            launcher_of(kernel)(blocks, *arguments)

        def recording_launcher(kernel):
            launcher_of(kernel)  # loads it
            return functools.partial(recorded, kernel)

        CompiledKernel.run = property(recording_launcher)

    def take_launches(self):
        """Those since the last call."""
        launched, self._launched = self._launched, []
        assert self._count.value == len(launched), "a launch did not reach the driver"
        self._count.value = 0
        return launched


class AmdCompiler:
    """As `StubGpu`, for a card that there is no driver to stub: it compiles, and no more."""

    def __init__(self, architecture):
        torch.version.hip = "pretended"
        importlib.reload(maths)  # which asks for the kind of card as it is imported
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("hip", architecture, 64),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
        _use(driver)

    def record(self):
        self._launched, run = [], triton.JITFunction.run

        def compile_only(function, *arguments, grid, warmup, **options):
            kernel = run(function, *arguments, grid=grid, warmup=True, **options)
            assert kernel.asm["hsaco"]
            self._launched.append(Launched(kernel, grid[0], options))

        triton.JITFunction.run = compile_only

    def take_launches(self):
        launched, self._launched = self._launched, []
        return launched
