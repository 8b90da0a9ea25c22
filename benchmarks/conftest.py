"""`pytest benchmarks`: each test times one contender on one case, for one row of results."""

import datetime
import importlib.metadata
import platform
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import harness, results
from benchmarks.harness import Setting, Step

_SECONDS_PER_ROW = {"cpu": 1.5, "cuda": 0.2}
_ROWS = pytest.StashKey[list[results.Row]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--results", type=Path, help="the folder for the result file")
    parser.addoption("--quick", action="store_true", help="tiny sizes, to try the set-up")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "only_on(device): a case for one kind of device")
    config.stash[_ROWS] = []


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    device = config.getoption("device")
    items[:] = [i for i in items if all(m.args == (device,) for m in i.iter_markers("only_on"))]


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    for suite in dict.fromkeys(row.suite for row in config.stash[_ROWS]):
        terminalreporter.write_line("\n" + results.table(config.stash[_ROWS], suite))


@pytest.fixture
def setting(request: pytest.FixtureRequest) -> Setting:
    torch.manual_seed(0)
    return Setting(torch.device(request.config.option.device), request.config.option.quick)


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


def _median_seconds(request: pytest.FixtureRequest, step: Step, setting: Setting) -> float:
    clock = harness.clock_for(setting.device)

    def timed(calls: int) -> float:
        began = clock()
        for _ in range(calls):
            step()
        return (clock() - began) / calls

    estimate = timed(1)
    calls = max(1, min(50, int(0.005 / estimate)))
    budget = 0 if setting.quick else _SECONDS_PER_ROW[setting.device.type]
    rounds = max(1 if estimate > 5 else 5, int(budget / (estimate * calls)))
    # A GPU machine with no network may lack the plugin.
    if not request.config.pluginmanager.hasplugin("benchmark"):
        return statistics.median(timed(calls) for _ in range(rounds))
    benchmark = request.getfixturevalue("benchmark")
    benchmark._timer = clock
    benchmark.pedantic(step, rounds=rounds, iterations=calls)
    return benchmark.stats.stats.median


@pytest.fixture
def measure(request: pytest.FixtureRequest, setting: Setting) -> Callable[..., None]:
    def run(case: str, contender: str, step: Step, target: str = "", traffic: int = 0) -> None:
        seconds = peak = None
        try:
            with harness.failing_when_memory_ends(setting.device):
                step()  # compiles, and fills the caches
                peak = harness.peak_extra_bytes(step, setting.device)
                seconds = _median_seconds(request, step, setting)
        except (RuntimeError, MemoryError) as error:
            if not harness.is_out_of_memory(error):
                raise
        suite = request.path.stem.removeprefix("test_")
        stamp = _hardware(setting.device), _versions(), datetime.date.today().isoformat()
        rows = request.config.stash[_ROWS]
        rows.append(results.Row(suite, case, contender, seconds, peak, traffic, target, *stamp))
        # After each row, so that a run that is cut short keeps what it measured.
        if folder := request.config.getoption("results"):
            name = re.sub(r"\W+", "-", stamp[0].lower()) + ("-quick" if setting.quick else "")
            results.write(folder / f"{name}.csv", rows)

    return run
