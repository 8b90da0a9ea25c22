"""`pytest benchmarks`: each test times all the contenders on one case."""

import datetime
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks import harness, results
from benchmarks.harness import Contender, Measure, Setting

_ROWS = pytest.StashKey[list[results.Row]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", type=torch.device, help="cpu, cuda or cuda:N")
    parser.addoption("--results", type=Path, help="the folder for the result file")
    parser.addoption("--quick", action="store_true", help="tiny sizes, to try the set-up")
    parser.addoption(
        "--compile-only", action="store_true", help="fill the compilers' caches, and time nothing"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "only_on(device): a case for one kind of device")
    config.addinivalue_line("markers", "paged: a case that is also timed with torch's usual pages")
    config.addinivalue_line("markers", "training_step: a whole step of an LTNtorch program")
    config.stash[_ROWS] = []


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    device = config.getoption("device").type
    items[:] = [i for i in items if all(m.args == (device,) for m in i.iter_markers("only_on"))]


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    rows = config.stash[_ROWS]
    for suite in dict.fromkeys(row.suite for row in rows):
        terminalreporter.write_line("\n" + results.table(rows, suite, with_targets=True))


@pytest.fixture
def setting(request: pytest.FixtureRequest) -> Setting:
    torch.manual_seed(0)
    torch.compiler.reset()
    device = request.config.option.device
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # the clock's events are recorded on the current one
    return Setting(device, request.config.option.quick)


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()} {torch.get_num_threads()} threads"


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in ("torch", "triton", "LTNtorch"):
        found += [f"{name} {d.version}" for d in importlib.metadata.distributions(name=name)][:1]
    return "; ".join(found)


def _record(benchmark: BenchmarkFixture, rows: list[results.Row]) -> None:
    """Gives pytest-benchmark an entry for each contender, to show, save and compare.

    Its own ways of timing take one function to a test, and so could not let them take turns.
    """
    for row in rows:
        benchmark.group, benchmark.name = f"{row.suite}: {row.case}", f"{row.case}: {row.contender}"
        benchmark.fullname = f"{row.suite}: {benchmark.name}"
        benchmark.extra_info = {"peak_bytes": row.peak_bytes, "target": row.target}
        if samples := [seconds for seconds in row.seconds if seconds is not None]:
            entry = benchmark._make_stats(iterations=1)
            for seconds in samples:
                entry.update(seconds)


@pytest.fixture
def measure(
    request: pytest.FixtureRequest, setting: Setting, benchmark: BenchmarkFixture
) -> Measure:
    benchmark._mode = "in turns"  # or it would warn that it was never used
    if request.config.getoption("compile_only"):
        return lambda _, contenders: harness.compile_only(contenders, setting)
    suite = request.path.stem.removeprefix("test_")
    if setting.device.type == "cpu" and os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
        suite += results.WITH_USUAL_PAGES
    hardware, date = _hardware(setting.device), datetime.date.today().isoformat()

    def run(case: str, contenders: dict[str, Contender]) -> None:
        rows = [
            results.Row(suite, case, name, *found, c.traffic, c.target, hardware, _versions(), date)
            for (name, c), found in zip(
                contenders.items(), harness.race([*contenders.values()], setting), strict=True
            )
        ]
        _record(benchmark, rows)
        request.config.stash[_ROWS] += rows
        # After each case, so that a run that is cut short keeps what it measured.
        if folder := request.config.getoption("results"):
            name = re.sub(r"\W+", "-", hardware.lower()) + ("-quick" if setting.quick else "")
            results.update(folder / f"{name}.csv", rows)

    return run
