"""The tables of training steps say what the result file holds."""

import pytest

from benchmarks import report, results
from benchmarks.results import AS_A_THEORY, BY_HAND, ROWWISE, Row

CASE = "regression, batch of 64"


def row(contender, milliseconds, target=None, case=CASE):
    seconds, peak = [milliseconds / 1e3] * 2, milliseconds * 2**20
    return Row("ordinary", case, contender, seconds, peak, 0, target, "a CPU", "some", "today")


ROWS = [row("LTNtorch", 8), row("fastfuzzy", 10, 1), row(ROWWISE, 4, 1.5), row(BY_HAND, 1)]


@pytest.fixture
def blocks(monkeypatch):
    monkeypatch.setattr(report, "STEP_TABLES", {"steps": [CASE]})
    monkeypatch.setattr(report, "TABLES", {})
    return report.blocks_of(ROWS)


def test_each_version_is_set_against_ltntorch(blocks):
    line = f"| {CASE} | 8 ±0% | **0.8 ±0%** | 2 ±0% |  | 8 ±0% | 8 / 10 / 4 / 1 |"
    assert blocks["steps"].splitlines()[-1] == line


def test_a_version_that_loses_to_ltntorch_is_listed(blocks):
    assert (
        blocks["losses"] == f"A rival wins 1 of the 2 cases:\n\n- **LTNtorch:** {CASE} (**0.80**)"
    )


def test_each_version_has_its_own_target():
    default, rowwise = results.table(ROWS, "ordinary", with_targets=True).splitlines()[2:]
    assert "| 0.8 ±0% (MISSED 1) | **0.1 ±0%** |" in default
    assert rowwise.startswith(f"| {CASE}: rowwise=True | 4 ±0% | 2 ±0% (met 1.5) |")


def test_a_case_that_is_measured_again_replaces_all_its_rows_and_no_others(tmp_path):
    file, other = tmp_path / "results.csv", row("LTNtorch", 3, case="another")
    again = [row("LTNtorch", 6), row(AS_A_THEORY, 2)]
    for rows in (ROWS, [other], again):
        results.update(file, rows)
    assert results.read(file) == [*again, other]
