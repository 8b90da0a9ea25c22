"""The machine code in the built fastfuzzy._cuda."""

import importlib.util
import os
import shutil

import pytest

pytest.importorskip("triton", reason="cuobjdump comes with Triton")
from tests.support import sass

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compiled_cuda")]


@pytest.fixture(scope="module")
def module():
    if os.environ.get("TORCH_CUDA_ARCH_LIST"):
        pytest.skip("TORCH_CUDA_ARCH_LIST replaces the default architectures")
    spec = importlib.util.find_spec("fastfuzzy._cuda")
    if spec is None and (not shutil.which("nvcc") or os.environ.get("FASTFUZZY_BUILD_CUDA") == "0"):
        pytest.skip("the CUDA kernels are built only with nvcc, and unless FASTFUZZY_BUILD_CUDA=0")
    assert spec is not None, "nvcc is here, but fastfuzzy._cuda was not built"
    return spec.origin


@pytest.fixture(scope="module", params=["sm_75", "sm_80", "sm_90"])
def kernels(module, request):
    return sass.kernels_in(module, "-arch", request.param)


def named(kernels, name):
    found = [kernel for kernel in kernels if name in kernel["name"]]
    assert found
    return found


def test_loads_and_stores_are_128_bits_wide(kernels):
    maps, reductions = named(kernels, "map_kernel"), named(kernels, "reduce_kernel")
    assert [kernel for kernel in maps + reductions if not kernel["wide_loads"]] == []
    assert [kernel for kernel in maps if not kernel["wide_stores"]] == []


@pytest.mark.parametrize("fault", ["stack", "atomics"])
def test_no_spills_and_no_atomics(kernels, fault):
    assert [kernel for kernel in named(kernels, "_kernel") if kernel[fault]] == []


def test_later_gpus_get_ptx(module):
    assert sass.cuobjdump("--list-ptx", module).count("sm_90.ptx") == 3
