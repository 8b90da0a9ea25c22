"""The real C++ and CUDA sources under sanitizers, each driven by a pytest of its own.

The CUDA kernels run on the CPU, one thread for each of a block's: see support/cuda_shim/.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from fastfuzzy._backends import cpu

pybind11 = pytest.importorskip("pybind11")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC"),
]

ROOT = Path(__file__).parents[2]
PATHS = "tests/backends/test_kernel_paths.py"
COUNTING = "tests/formulas/test_counting.py"
SPARSE_AND_FOLDS = [
    "tests/sparse/test_relations.py::test_lines_chunks_and_segments_in_float32",
    "tests/sparse/test_relations.py::test_half_types",
    "tests/sparse/test_clauses.py::test_all_clauses_on_all_rows_in_one_pass",
    "tests/sparse/test_clause_kernels.py::test_guards",
    "tests/sparse/test_clause_kernels.py::test_some_of_the_rows_variables_stay_free",
    "tests/sparse/test_panels.py",
    f"{COUNTING}::test_any_axes_may_be_counted",
    f"{COUNTING}::test_two_derivatives_through_a_body_and_a_guard",
    f"{COUNTING}::test_a_long_row_is_binomial_in_logarithms_where_its_value_underflows",
    "tests/operators/test_limits.py::test_layouts_and_splits",
    "tests/ir/test_conditions.py::test_each_op_gives_what_python_does",
    "tests/ir/test_conditions.py::test_long_ragged_and_tiled_runs",
    "tests/ir/test_conditions.py::test_random_conditions",
]
SHIM = "tests/support/cuda_shim"
MEMORY = "address,undefined"
# pybind11 is slow to instrument, so only one of the builds checks the shared binding code.
UNCHECKED = "-fno-sanitize=all"
INSTRUCTION_FLAGS = {
    "portable": [],
    "avx2": ["-march=x86-64-v3"],
    "avx512": ["-march=x86-64-v4"],
}


def library(name):
    command = ["g++", f"-print-file-name={name}"]
    path = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    if not Path(path).is_absolute():
        pytest.skip(f"GCC has no {name}")
    return path


def build(target, sanitizers, units, *options):
    """`units` holds each source file with its own flags. Optimising would triple the time."""
    includes = ["csrc", pybind11.get_include(), sysconfig.get_path("include")]
    compiler = ["g++", "-g1", "-fPIC", "-fvisibility=hidden", *[f"-I{path}" for path in includes]]
    compiler += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", *options]
    objects = [target.with_name(f"{number}.o") for number in range(len(units))]
    for unit, output in zip(units, objects, strict=True):
        subprocess.run([*compiler, "-xc++", "-c", *unit, "-o", output], check=True, cwd=ROOT)
    subprocess.run([*compiler, "-shared", *objects, "-o", target], check=True)


def build_on_shim(folder, sanitizers, *binding_flags):
    device_maths = ["-D__CUDA_ARCH__=900", "-D__log2f=log2f"]
    units = [[path, *device_maths] for path in ROOT.glob("csrc/cuda/*.cu")]
    units.append(["csrc/cuda/module.cpp", *binding_flags])
    build(folder / "_cuda.so", sanitizers, units, "-std=c++20", f"-I{SHIM}")


def run_tests(folder, runtime, *arguments):
    environment = {
        **os.environ,
        # Python does not link libstdc++, and the runtime must find its `throw` at start-up.
        "LD_PRELOAD": f"{runtime} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch leave memory behind on purpose
        "TSAN_OPTIONS": "halt_on_error=1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    # A sanitizer ends the process, so pytest must not be holding its report back.
    command = [sys.executable, "-m", "pytest", "-xq", "--capture=sys", "-pno:cacheprovider"]
    command += [f"--native-modules={folder}", *arguments]
    assert subprocess.run(command, env=environment, cwd=ROOT, timeout=900).returncode == 0


@pytest.mark.parametrize("instruction_set", cpu.MODULES)
def test_cpu_kernels_under_asan_and_ubsan(tmp_path, instruction_set):
    runtime, available = library("libasan.so"), cpu.instruction_sets()
    if instruction_set not in available:
        pytest.skip(f"this processor has no {instruction_set}")
    module, flags = cpu.MODULES[instruction_set], INSTRUCTION_FLAGS[instruction_set]
    units = [["csrc/cpu/module.cpp", UNCHECKED, f"-DFF_MODULE={module}"]]
    units += [["csrc/cpu/tape_binding.cpp", UNCHECKED]]
    units += [
        [f"csrc/cpu/{name}.cpp"] for name in ("conditions", "kernels", "float32", "float64", "tape")
    ]
    build(tmp_path / f"{module}.so", MEMORY, units, "-std=c++17", "-fopenmp", *flags)
    label = "cpu" if instruction_set == available[0] else f"cpu-{instruction_set}"
    run_tests(tmp_path, runtime, f"--backends={label}", PATHS, *SPARSE_AND_FOLDS)


def test_cuda_kernels_under_asan_and_ubsan(tmp_path):
    runtime = library("libasan.so")
    build_on_shim(tmp_path, MEMORY)
    run_tests(tmp_path, runtime, "--backends=cuda", PATHS, f"{SHIM}/host_checks.py")


def test_cuda_kernels_have_no_races_within_a_block(tmp_path, monkeypatch):
    runtime = library("libtsan.so")
    build_on_shim(tmp_path, "thread", UNCHECKED)
    # ThreadSanitizer cannot see the locks in torch's thread pool.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run_tests(tmp_path, runtime, "--backends=cuda", PATHS, "-k", "split and float32")
