"""Builds the GPU back ends and tests or benchmarks them, within seven minutes, with no network.

It uses this Python and the packages that it has, goes on past a failing part, and prints a summary
last. Results and the full log go to $OUT if that is set, and otherwise to benchmarks/results.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider"]
GRACE_SECONDS = 3
SHOWN_LINES = 25
PASSED, PARTLY = "passed", "PARTLY RUN"
# Without a check of its own, a run in which every GPU test was skipped would pass.
REQUIRE_BACKENDS = """
import runpy, sys, torch, fastfuzzy
device, *names = sys.argv[1:]
del sys.argv[1:]
runpy.run_module("fastfuzzy", run_name="__main__")
for name in names:
    with fastfuzzy.use_backend(name):
        print(name, "gives", fastfuzzy.pmean_error(torch.tensor([0.25, 0.75], device=device)))
"""


BUILD_FOR_THIS_CARD = """
import os, runpy, sys, torch
if torch.cuda.is_available():
    os.environ["TORCH_CUDA_ARCH_LIST"] = "%d.%d" % torch.cuda.get_device_capability()
else:
    os.environ["FASTFUZZY_BUILD_CUDA"] = "0"
sys.argv = ["setup.py", "build_ext", "--inplace"]
runpy.run_path("setup.py", run_name="__main__")
"""
# The most telling first. A Triton kernel takes about 2 s to compile, and twelve compile at once.
TRITON_TESTS = {
    "first": [  # about 60 kernels
        "tests/runtime/test_on_gpu.py",
        "tests/operators/test_worked_examples.py",
        "tests/operators/test_ltntorch_faults.py",
        "tests/runtime/test_exponents.py",
    ],
    "layout": ["tests/backends/test_kernel_paths.py", "-k", "not float16 and not float64"],  # 220
    "accuracy": [  # 310
        "tests/operators/test_accuracy.py",
        "tests/formulas/test_values.py",
        "tests/backends/test_kernel_pitfalls.py",
    ],
    "logics": [  # 200
        *["tests/formulas/test_logics.py", "tests/operators/test_limits.py"],
        *["-k", "not layouts and not drops"],
    ],
    "sparse": ["tests/sparse", "-k", "not random_rule and not any_p and not cx"],  # 200
}


class Part(NamedTuple):
    name: str
    seconds: int  # to which the time that earlier parts left over is added
    command: Sequence[str]
    missing: Sequence[str] = ()
    settings: Sequence[tuple[str, str]] = ()


def missing_packages(*names: str) -> list[str]:
    return [name for name in names if importlib.util.find_spec(name) is None]


def find_tool(name: str) -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = [os.environ.get("PATH", ""), str(Path(sys.executable).parent), str(toolkit)]
    return shutil.which(name, path=os.pathsep.join(folders))


def pytest_options() -> tuple[list[str], list[str]]:
    """Options that suit the packages at hand, and a note for each one that is not there."""
    options, notes = [], []
    if missing_packages("xdist"):
        notes.append("pytest-xdist is missing: the tests ran in one process.")
    else:
        # Compiling Triton kernels takes most of the time.
        options += ["-n", str(min(os.cpu_count() or 1, 12)), "--dist", "loadgroup"]
    if missing_packages("hypothesis"):
        notes.append("Hypothesis is missing: the property tests were skipped.")
    if missing_packages("ltn"):
        notes.append("LTNtorch is missing: eager PyTorch stood in, and its programs were left out.")
    return options, notes


def native_backend(rehearse: bool) -> str:
    """And its device. A rehearsal has the CPU kernels in place of the CUDA ones."""
    return "cpu" if rehearse else "cuda"


def set_up(rehearse: bool) -> list[Part]:
    device = native = native_backend(rehearse)
    no_builder = missing_packages("setuptools")
    no_builder += [tool for tool in ("cmake", "ninja") if find_tool(tool) is None]
    build = [sys.executable, "-c", BUILD_FOR_THIS_CARD]
    return [
        Part("build", 110, build, no_builder, [("FASTFUZZY_STRICT_BUILD", "1")]),
        Part("back ends", 20, [sys.executable, "-c", REQUIRE_BACKENDS, device, "triton", native]),
    ]


def tests(rehearse: bool, options: list[str]) -> list[Part]:
    native, no_pytest = native_backend(rehearse), missing_packages("pytest")

    def part(name: str, seconds: int, backend: str, selection: list[str]) -> Part:
        command = [*PYTEST, *options, f"--backends={backend}", *selection]
        if rehearse:  # the interpreter would need far longer for them all
            command += ["-k", "worked_examples or each_connective or hessian or one_template"]
        return Part(f"{name} tests", seconds, command, no_pytest, [("OMP_NUM_THREADS", "1")])

    def sanitized(tool: str, seconds: int, names: str, *filters: str) -> Part:
        sanitizer = find_tool("compute-sanitizer")
        prefix = [str(sanitizer), "--tool", tool, "--error-exitcode", "1", *filters]
        prefix += ["--target-processes", "application-only", "--report-api-errors", "no"]
        # The layout tests have left these kernels in Triton's cache.
        command = [*PYTEST, f"--backends={names}", "tests/backends/test_kernel_paths.py", "-k"]
        command.append("layouts and float32 and (split or misaligned or short)")
        if rehearse:
            return Part(f"{tool}'s tests, unchecked", seconds, command, no_pytest)
        missing = no_pytest if sanitizer else ["compute-sanitizer"]
        # Within one of torch's cached blocks, an access out of bounds would go unseen.
        uncached = [("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")]
        return Part(tool, seconds, [*prefix, *command], missing, uncached)

    return [
        part("first triton", 35, "triton", TRITON_TESTS["first"]),
        part(native, 40, native, ["tests/backends", "tests/operators", *TRITON_TESTS["first"][:1]]),
        part("triton layout", 45, "triton", TRITON_TESTS["layout"]),
        part("triton accuracy", 50, "triton", TRITON_TESTS["accuracy"]),
        part("triton logics", 35, "triton", TRITON_TESTS["logics"]),
        part("triton sparse", 35, "triton", TRITON_TESTS["sparse"]),
        sanitized("memcheck", 30, f"{native},triton"),
        sanitized("racecheck", 20, native, "--kernel-name", "kns=fastfuzzy"),
    ]


def benchmarks(rehearse: bool, results: Path) -> list[Part]:
    """Each case writes its results as it ends. Inductor takes about 8 s for each."""

    def part(suite: str, seconds: int, *packages: str) -> Part:
        command = [*PYTEST, f"benchmarks/test_{suite}.py", "--results", str(results)]
        command += ["--device", native_backend(rehearse), *["--quick"] * rehearse]
        return Part(suite, seconds, command, missing_packages("pytest", *packages))

    return [
        part("operators", 85),  # 12 cases
        part("formulas", 75),  # 11 with a grid to compile
        part("logics", 40),  # 7
        part("sparse", 55),  # 8
        part("ordinary", 20, "ltn"),
        part("programs", 15, "ltn"),
    ]


def stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, so that pytest reports what it has."""
    for request in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(GRACE_SECONDS)


def run(part: Part, seconds: float, log: Path) -> str:
    if part.missing:
        return f"NOT RUN: needs {', '.join(part.missing)}"
    if seconds <= GRACE_SECONDS:
        return "NOT RUN: no time was left"
    print(f"\n== {part.name} (at most {seconds:.0f} s)", flush=True)
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **dict(part.settings)}
    with log.open("a+", errors="replace") as file:
        print(f"\n== {shlex.join(part.command)}", file=file, flush=True)
        start = file.tell()
        process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds - GRACE_SECONDS)
            verdict = f"FAILED with status {status}" if status else PASSED
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            stop(process)
        file.seek(start)
        lines = file.read().splitlines() or [""]
    if verdict == PASSED and (skipped := re.search(r"(\d+) skipped", lines[-1])):
        verdict = f"{PARTLY}: {skipped[0]}" if "passed" in lines[-1] else "SKIPPED"
    print(*[line[:200] for line in lines[-SHOWN_LINES:]], sep="\n", flush=True)
    return f"{verdict} | {lines[-1][:100]}"


def run_all(parts: Sequence[Part], log: Path, notes: Sequence[str] = ()) -> bool:
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    deadline, summary, passed = time.monotonic(), ["", "== Summary"], True
    end = deadline + sum(part.seconds for part in parts)
    for part in parts:
        started = time.monotonic()
        deadline = max(deadline, started) + part.seconds
        # All else needs the build, so it may take the last parts' time.
        verdict = run(part, (end if part.name == "build" else min(deadline, end)) - started, log)
        passed &= verdict.startswith((PASSED, PARTLY))
        summary.append(f"{part.name:<28} {time.monotonic() - started:4.0f} s  {verdict}")
    text = "\n".join([*summary, *notes, f"Full output: {log}", ""])
    with log.open("a") as file:
        file.write(text)
    print(text, end="")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="try the same steps on the CPU, at small sizes"
    )
    parser.add_argument("--benchmarks", action="store_true", help="in place of the tests")
    parser.add_argument("--only", help="run only the parts whose names contain this")
    arguments = parser.parse_args()
    options, notes = pytest_options()
    results = Path(os.environ.get("OUT") or ROOT / "benchmarks/results").resolve()
    if arguments.rehearse:
        results = Path(tempfile.mkdtemp(prefix="fastfuzzy-rehearsal-"))
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        notes.append("This was a rehearsal: nothing ran on a GPU.")
    rehearse = arguments.rehearse
    rest = benchmarks(rehearse, results) if arguments.benchmarks else tests(rehearse, options)
    parts = [*set_up(rehearse), *rest]
    if not (chosen := [part for part in parts if (arguments.only or "") in part.name]):
        parser.error(f"no part's name contains {arguments.only!r}")
    build = parts[0]
    is_built = any((ROOT / "fastfuzzy").glob(f"_{native_backend(rehearse)}.*.so"))
    parts = chosen if is_built or build in chosen else [build, *chosen]
    log = results / ("gpu-bench.log" if arguments.benchmarks else "gpu-check.log")
    sys.exit(0 if run_all(parts, log, notes) else 1)


if __name__ == "__main__":
    main()
