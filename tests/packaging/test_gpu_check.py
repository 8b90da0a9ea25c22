"""A GPU is hired by the minute, so the script that uses it must survive any of its parts."""

import runpy
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

gpu_check = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gpu_check.py"))
)


def part(name, code, seconds=60, **options):
    return gpu_check.Part(name, seconds, [sys.executable, "-c", code], **options)


def test_it_goes_on_past_every_kind_of_failure_and_sums_up_last(tmp_path, capsys):
    parts = [
        part("hangs", "import time; time.sleep(600)", gpu_check.GRACE_SECONDS + 1),
        part("fails", "raise SystemExit(3)"),
        part("lacks", "", missing=["some-tool"]),
        part("works", "print(6 * 7)"),
    ]
    assert not gpu_check.run_all(parts, tmp_path / "log", seconds=60)
    summary = capsys.readouterr().out.partition("== Summary\n")[2]
    verdicts = ["OUT OF TIME", "FAILED with status 3", "NOT RUN: needs some-tool", "passed | 42"]
    for verdict, line in zip(verdicts, summary.splitlines()[:4], strict=True):
        assert verdict in line
    assert (tmp_path / "log").read_text().endswith(summary)
    assert gpu_check.run_all(parts[-1:], tmp_path / "log")


def test_a_slow_build_takes_the_time_of_later_parts(tmp_path):
    build = part("build", "import time; time.sleep(2)", gpu_check.GRACE_SECONDS + 1)
    assert gpu_check.run_all([build, part("works", "")], tmp_path / "log", seconds=60)


def test_a_part_that_skipped_does_not_pass_as_whole(tmp_path, capsys):
    some, all_of_it = (
        part("some", "print('3 passed, 2 skipped')"),
        part("all", "print('5 skipped')"),
    )
    assert not gpu_check.run_all([some, all_of_it], tmp_path / "log")
    first, second, *_ = capsys.readouterr().out.partition("== Summary\n")[2].splitlines()
    assert "s  PARTLY RUN: 2 skipped |" in first
    assert "s  SKIPPED |" in second


def test_each_commands_limits_fit_nine_minutes_on_sixteen_cores(tmp_path):
    machine = gpu_check.Machine(workers=16)
    for parts in (gpu_check.tests(machine), gpu_check.benchmarks(machine, tmp_path)):
        assert sum(part.seconds for part in [*gpu_check.set_up(machine), *parts]) <= 9 * 60


def test_a_rehearsal_fails_a_part_with_more_kernels_than_its_limit_allows_for(tmp_path):
    counts = "print('A GPU would compile 7 Triton kernels.')"
    assert gpu_check.run_all([part("fits", counts, kernels=7)], tmp_path / "log")
    assert not gpu_check.run_all([part("grew", counts, kernels=6)], tmp_path / "log")


def test_ltntorch_is_left_out_or_taken_from_a_wheel(tmp_path, monkeypatch, capsys):
    def programs():
        return gpu_check.benchmarks(gpu_check.Machine(1), tmp_path)[-1]

    pytest.importorskip("pytest_benchmark")
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.delitem(sys.modules, "ltn", raising=False)
    monkeypatch.setenv("PYTHONPATH", "")
    assert gpu_check.run_all([programs()], tmp_path / "log", gpu_check.notes_on_packages())
    printed = capsys.readouterr().out
    assert "LEFT OUT: needs LTNtorch" in printed
    assert "--wheel" in printed

    with zipfile.ZipFile(tmp_path / "carried.whl", "w") as wheel:
        wheel.writestr("ltn/__init__.py", "is_carried = True")
    gpu_check.unpack([tmp_path / "carried.whl"], str(tmp_path / "site"))
    assert not programs().missing
    assert gpu_check.run_all([part("uses it", "from ltn import is_carried")], tmp_path / "log")
