"""Builds the GPU back ends and tests or benchmarks them, within nine minutes, with no network.

It uses this Python and the packages that it has, goes on past a failing part, and prints a summary
last. Results and the full log go to $OUT if that is set, and otherwise to benchmarks/results.
"""

import argparse
import contextlib
import importlib.util
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider"]
PRETEND_GPU = "tests.support.pretend_gpu.plugin"
MOST_SECONDS, GRACE_SECONDS = 9 * 60, 3
REHEARSAL_SECONDS = 3600  # the CPU does the card's work
SHOWN_LINES = 25
PASSED, PARTLY, LEFT_OUT = "passed", "PARTLY RUN", "LEFT OUT"
# Without a check of its own, a run in which every GPU test was skipped would pass.
REQUIRE_BACKENDS = """
import runpy, torch, fastfuzzy
runpy.run_module("fastfuzzy", run_name="__main__")
for name in ("triton", "cuda"):
    with fastfuzzy.use_backend(name):
        print(name, "gives", fastfuzzy.pmean_error(torch.tensor([0.25, 0.75], device="cuda")))
"""

# Compiling takes most of the time, so the limits follow from how much there is to compile.
START_SECONDS, KERNEL_SECONDS, GRAPH_SECONDS = 10, 2, 8  # a graph is torch.compile's
CASE_SECONDS, TRACE_SECONDS = 2, 2.5  # to time a case, and to trace a graph that is cached
UNEVENNESS = 1.3  # workers compile some kernels twice, and do not end together
MOST_WORKERS = 16
MOST_BENCHMARK_WORKERS = 8  # each holds several GiB of the card's memory


class Tests(NamedTuple):
    """A rehearsal counts the Triton kernels, and fails if there are more than these."""

    backend: str
    kernels: int
    selection: Sequence[str]
    graphs: int = 0


class Suite(NamedTuple):
    """Of benchmarks. The kernels are those of the full sizes."""

    cases: int
    graphs: int
    kernels: int


PATHS = "tests/backends/test_kernel_paths.py"
# The most telling first.
TESTS = {
    "steps": Tests(
        "triton",
        300,
        [
            "tests/gpu",
            "tests/ir/test_conditions.py::test_each_op_gives_what_python_does",
            "tests/ir/test_conditions.py::test_an_integer_keeps_every_digit",
            *["-k", "not (the_gpus_tests or shares_launches or no_room or uncut)"],
        ],
        graphs=3,
    ),
    "cuda": Tests(
        "cuda",
        160,
        [
            *[PATHS, "tests/backends/test_kernel_pitfalls.py", "tests/operators"],
            *["tests/gpu/test_streams.py", "tests/runtime/test_exponents.py", "-k", "cuda"],
        ],
    ),
    "examples": Tests(
        "triton",
        108,
        [
            "tests/operators/test_worked_examples.py",
            "tests/operators/test_ltntorch_faults.py",
            "tests/runtime/test_exponents.py",
            "tests/tools/test_example_devices.py",
        ],
    ),
    "layout": Tests("triton", 217, [PATHS, "-k", "lean or not (float16 or float64)"]),
    "accuracy": Tests(
        "triton",
        379,
        [
            "tests/operators/test_accuracy.py",
            "tests/formulas/test_values.py",
            *["tests/backends/test_kernel_pitfalls.py", "-k", "triton and not across_threads"],
        ],
    ),
    "logics": Tests(
        "triton",
        350,
        [
            *["tests/formulas/test_logics.py", "tests/operators/test_limits.py"],
            *["-k", "triton and not layouts and not drops"],
        ],
    ),
    "sparse": Tests(
        "triton",
        268,
        [
            "tests/sparse",
            "--ignore=tests/sparse/test_values.py",
            "-k",
            # Of the kernels for clauses, each logic's on falsities.
            "triton and not (random_rule or any_p or cx or in_one_pass or on_logits)"
            " and ((with_ties and False) or not test_clause_kernels)",
        ],
    ),
}
# The parts above have left these kernels in Triton's cache.
SANITIZED = [
    *[PATHS, "tests/sparse/test_relations.py", "-k"],
    "(layouts and float32 and (split or misaligned or short)) or (segments and not cx)",
]
# The files that a name lists share one process.
SUITES = {
    "operators": Suite(cases=12, graphs=12, kernels=30),
    "formulas": Suite(cases=7, graphs=6, kernels=40),
    "theories, probabilities": Suite(cases=6, graphs=7, kernels=85),
    "logics": Suite(cases=4, graphs=5, kernels=30),
    "sparse": Suite(cases=9, graphs=6, kernels=65),
    "ordinary, programs": Suite(cases=11, graphs=0, kernels=105),
}
NEEDS_LTNTORCH = "ordinary, programs"


class Part(NamedTuple):
    name: str
    seconds: float  # to which the time that earlier parts left over is added
    command: Sequence[str]
    missing: Sequence[str] = ()
    settings: Sequence[tuple[str, str]] = ()
    kernels: float = math.inf  # what the seconds allow for


class Machine(NamedTuple):
    workers: int
    is_pretended: bool = False

    def pytest(self, workers: int = 1) -> list[str]:
        options = ["-n", str(workers), "--dist", "loadgroup"] if workers > 1 else []
        return [*PYTEST, *["-p", PRETEND_GPU] * self.is_pretended, *options]


def compiling_seconds(kernels: int, graphs: int, workers: int) -> int:
    work = kernels * KERNEL_SECONDS + graphs * GRAPH_SECONDS
    longest = GRAPH_SECONDS if graphs else 0
    return START_SECONDS + math.ceil(max(UNEVENNESS * work / workers, longest))


def missing_packages(*names: str) -> list[str]:
    return [name for name in names if importlib.util.find_spec(name) is None]


def find_tool(name: str) -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = [os.environ.get("PATH", ""), str(Path(sys.executable).parent), str(toolkit)]
    return shutil.which(name, path=os.pathsep.join(folders))


def unpack(wheels: Sequence[Path], folder: str) -> None:
    """Makes them importable here and in each part, without changing this Python."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    sys.path.append(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), folder]))


def notes_on_packages() -> list[str]:
    notes = {
        "xdist": "pytest-xdist is missing: all ran in one process.",
        "hypothesis": "Hypothesis is missing: the property tests were skipped.",
        "ltn": "LTNtorch is missing: eager PyTorch stood in, and the patch and its training steps "
        "were left out. Carry its wheel along, and name it with --wheel.",
    }
    return [notes[name] for name in missing_packages(*notes)]


def set_up(machine: Machine) -> list[Part]:
    no_builder = missing_packages("setuptools")
    no_builder += [tool for tool in ("cmake", "ninja") if find_tool(tool) is None]
    build = [sys.executable, "benchmarks/this_machine.py"]
    build += [sys.executable, "setup.py", "build_ext", "--inplace"]
    require = f"import {PRETEND_GPU}" * machine.is_pretended + REQUIRE_BACKENDS
    return [
        Part("build", 100, build, no_builder, [("FASTFUZZY_STRICT_BUILD", "1")]),
        Part("back ends", 15, [sys.executable, "-c", require]),
    ]


def tests(machine: Machine) -> list[Part]:
    no_pytest = missing_packages("pytest")

    def part(name: str, backend: str, kernels: int, selection: Sequence[str], graphs: int) -> Part:
        command = [*machine.pytest(machine.workers), f"--backends={backend}", *selection]
        seconds = compiling_seconds(kernels, graphs, machine.workers)
        threads = [("OMP_NUM_THREADS", "1")]
        return Part(f"{name} tests", seconds, command, no_pytest, threads, kernels)

    def sanitized(tool: str, seconds: int, backends: str, *filters: str) -> Part:
        command = [*machine.pytest(), f"--backends={backends}", *SANITIZED]
        if machine.is_pretended:
            return Part(f"{tool}'s tests, unchecked", seconds, command, no_pytest)
        sanitizer = find_tool("compute-sanitizer")
        prefix = [str(sanitizer), "--tool", tool, "--error-exitcode", "1", *filters]
        prefix += ["--target-processes", "application-only", "--report-api-errors", "no"]
        missing = no_pytest if sanitizer else ["compute-sanitizer"]
        # Within one of torch's cached blocks, an access out of bounds would go unseen.
        uncached = [("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")]
        return Part(tool, seconds, [*prefix, *command], missing, uncached)

    return [
        *[part(name, *fields) for name, fields in TESTS.items()],
        sanitized("memcheck", 40, "cuda,triton"),
        sanitized("racecheck", 20, "cuda", "--kernel-name", "kns=fastfuzzy"),
    ]


def benchmarks(machine: Machine, results: Path, only: str = "") -> list[Part]:
    """All workers compile first, so that one can then time. Each case writes as it ends."""
    options = ["--device", "cuda", *["--quick"] * machine.is_pretended]
    no_pytest = missing_packages("pytest", "pytest_benchmark")
    parts, files, graphs, kernels = [], [], 0, 0
    for name, (cases, own_graphs, own_kernels) in SUITES.items():
        own_files = [f"benchmarks/test_{stem}.py" for stem in name.split(", ")]
        seconds = START_SECONDS + cases * CASE_SECONDS + own_graphs * TRACE_SECONDS
        command = [*machine.pytest(), *own_files, *options, "--results", str(results)]
        missing = no_pytest or ["LTNtorch"] * bool(
            name == NEEDS_LTNTORCH and missing_packages("ltn")
        )
        parts.append(Part(name, seconds, [*command, "--benchmark-quiet"], missing))
        if only in name and not missing:
            files, graphs, kernels = files + own_files, graphs + own_graphs, kernels + own_kernels
    workers = min(machine.workers, MOST_BENCHMARK_WORKERS)
    command = [*machine.pytest(workers), *files, *options, "--compile-only"]
    seconds = compiling_seconds(kernels, graphs, workers)
    compiling = Part(f"compiling {only}".strip(), seconds, command, kernels=kernels)
    return [compiling, *parts] if files else parts


def stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, so that pytest reports what it has."""
    for request in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(GRACE_SECONDS)


def run(part: Part, seconds: float, log: Path) -> str:
    if part.missing:
        verdict = LEFT_OUT if part.missing == ["LTNtorch"] else "NOT RUN"
        return f"{verdict}: needs {', '.join(part.missing)}"
    if seconds <= GRACE_SECONDS:
        return f"NOT RUN: no time was left. Give it a command of its own, with --only {part.name!r}"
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
    if counted := re.search(r"would compile (\d+) Triton kernels", "\n".join(lines)):
        is_over = verdict.startswith((PASSED, PARTLY)) and int(counted[1]) > part.kernels
        verdict = f"FAILED: its limit allows for {part.kernels} kernels" if is_over else verdict
        verdict += f" | {counted[1]} kernels"
    print(*[line[:200] for line in lines[-SHOWN_LINES:]], sep="\n", flush=True)
    return f"{verdict} | {lines[-1][:100]}"


def run_all(
    parts: Sequence[Part], log: Path, notes: Sequence[str] = (), seconds: float = MOST_SECONDS
) -> bool:
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    deadline, summary, passed = time.monotonic(), ["", "== Summary"], True
    end = deadline + seconds
    # What the limits leave of the command's time goes to whichever part needs it first.
    deadline += max(0, seconds - sum(part.seconds for part in parts))
    for part in parts:
        started = time.monotonic()
        deadline = max(deadline, started) + part.seconds
        # All else needs the build, so it may take the last parts' time.
        verdict = run(part, (end if part.name == "build" else min(deadline, end)) - started, log)
        passed &= verdict.startswith((PASSED, PARTLY, LEFT_OUT))
        summary.append(f"{part.name:<28} {time.monotonic() - started:4.0f} s  {verdict}")
    text = "\n".join([*summary, *notes, f"Full output: {log}", ""])
    with log.open("a") as file:
        file.write(text)
    print(text, end="")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="take the same steps on the pretend GPU"
    )
    parser.add_argument("--benchmarks", action="store_true", help="in place of the tests")
    parser.add_argument("--only", default="", help="run only the parts whose names contain this")
    parser.add_argument(
        "--wheel", type=Path, action="append", default=[], help="of a package that is missing"
    )
    arguments = parser.parse_args()
    if absent := [wheel for wheel in arguments.wheel if not zipfile.is_zipfile(wheel)]:
        parser.error(f"{absent[0]} is missing, or is no wheel")
    with tempfile.TemporaryDirectory(prefix="fastfuzzy-wheels-") as folder:
        unpack(arguments.wheel, folder)
        workers = 1 if missing_packages("xdist") else min(os.cpu_count() or 1, MOST_WORKERS)
        machine, notes = Machine(workers, arguments.rehearse), notes_on_packages()
        results = Path(os.environ.get("OUT") or ROOT / "benchmarks/results").resolve()
        if machine.is_pretended:
            results = Path(tempfile.mkdtemp(prefix="fastfuzzy-rehearsal-"))
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            notes.append("This was a rehearsal on the pretend GPU: no kernel ran on a card.")
        is_timed, only = arguments.benchmarks, arguments.only
        parts = set_up(machine) + (
            benchmarks(machine, results, only) if is_timed else tests(machine)
        )
        if not (chosen := [part for part in parts if only in part.name]):
            parser.error(f"no part's name contains {only!r}")
        build, needed = parts[0], "_cpu*.so" if machine.is_pretended else "_cuda.*.so"
        if build not in chosen and not any((ROOT / "fastfuzzy").glob(needed)):
            chosen.insert(0, build)
        log = results / ("gpu-bench.log" if is_timed else "gpu-check.log")
        seconds = REHEARSAL_SECONDS if machine.is_pretended else MOST_SECONDS
        sys.exit(0 if run_all(chosen, log, notes, seconds) else 1)


if __name__ == "__main__":
    main()
