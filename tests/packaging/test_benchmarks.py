"""pytest-benchmark saves and compares every contender of a case."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.results import AS_A_THEORY, BY_HAND, ROWWISE

pytest.importorskip("pytest_benchmark")
pytest.importorskip("ltn")


def benchmark(folder, *options):
    command = [sys.executable, "-m", "pytest", "benchmarks/test_ordinary.py", "-k", "regression"]
    command += ["--quick", "-pno:cacheprovider", f"--benchmark-storage={folder}", *options]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.slow
def test_a_run_is_saved_and_a_slower_one_fails_the_comparison(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    report = tmp_path / "report.json"
    assert benchmark(tmp_path / "runs", f"--benchmark-json={report}").returncode == 0
    saved = json.loads(report.read_text())
    contenders = "LTNtorch", "fastfuzzy", ROWWISE, AS_A_THEORY, BY_HAND
    names = [f"regression, batch of 64: {contender}" for contender in contenders]
    assert [entry["name"] for entry in saved["benchmarks"]] == names
    assert all(entry["stats"]["median"] > 0 for entry in saved["benchmarks"])

    for entry in saved["benchmarks"]:
        entry["stats"]["median"] *= 1e-6 if entry["name"].endswith(": fastfuzzy") else 1e6
    report.write_text(json.dumps(saved))
    options = f"--benchmark-compare={report}", "--benchmark-compare-fail=median:50%"
    compared = benchmark(tmp_path / "runs", *options)
    failures = [line for line in compared.stderr.splitlines() if "has failed" in line]
    assert compared.returncode != 0
    assert ["batch of 64: fastfuzzy" in line for line in failures] == [True], compared.stderr
