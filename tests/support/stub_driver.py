"""Triton's real compiler, driver and launcher over a libcuda that does nothing, on CPU tensors.

It needs a process of its own, without the interpreter. Results are whatever the memory held.
"""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia import driver as nvidia

from fastfuzzy._backends import selection
from fastfuzzy._backends.triton.launch import TritonKernels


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


class StubGpu:
    """Makes `ff.use_backend("triton")` take CPU tensors, and records the launches."""

    def __init__(self, capability=(9, 0)):
        self._folder = tempfile.TemporaryDirectory(prefix="fastfuzzy-libcuda-")
        self._count = ctypes.c_long.in_dll(_build_libcuda(Path(self._folder.name)), "launches")
        triton.knobs.nvidia.libcuda_path = self._folder.name
        driver = nvidia.CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: capability
        triton.runtime.driver.set_active(driver)
        selection._LOADERS["triton"] = lambda device: TritonKernels()

        self._launched, run = [], triton.JITFunction.run

        def recorded(function, *arguments, grid, **options):
            kernel = run(function, *arguments, grid=grid, **options)
            named = dict(zip(function.arg_names, arguments, strict=False), **options)
            self._launched.append(Launched(kernel, grid[0], named))

        triton.JITFunction.run = recorded

    def take_launches(self):
        """Those since the last call."""
        launched, self._launched = self._launched, []
        assert self._count.value == len(launched), "a launch did not reach the driver"
        self._count.value = 0
        return launched
