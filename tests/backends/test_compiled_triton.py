"""What Triton makes of the kernels for an H100, which it can tell without one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compiled_triton")]


@pytest.fixture(scope="module")
def report():
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.triton_ahead_of_time"]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, env=environment, cwd=root))


def cases_where(report, fault):
    return [name for name, kernels in report["cases"].items() if any(map(fault, kernels))]


def test_dense_layouts_move_128_bits_at_a_time(report):
    wide = {name: kernels for name, kernels in report["cases"].items() if name.startswith("wide")}
    assert wide
    for name, (forward, *_, backward) in wide.items():
        assert forward["wide_loads"], name
        assert forward["wide_stores"] or forward["name"] == "pmean_kernel", name
        assert backward["wide_loads"], name
        assert backward["wide_stores"], name


def test_nothing_spills(report):
    assert cases_where(report, lambda kernel: kernel["stack"]) == []


def test_nothing_uses_atomics(report):
    assert cases_where(report, lambda kernel: kernel["atomics"]) == []


def test_p_and_eps_arrive_as_float64(report):
    assert cases_where(report, lambda kernel: kernel["scalars"] != ["fp64", "fp64"]) == []


def test_a_float64_formula_keeps_every_digit_of_its_shift(report):
    assert not any(kernel["narrows"] for kernel in report["cases"]["formula float64"])
    assert any(kernel["narrows"] for kernel in report["cases"]["formula"])


def test_a_column_and_a_row_are_each_loaded_their_own_way(report):
    column, row = report["cases"]["outer product"][0]["loaded_tiles"]
    assert column[0] != "1" == column[1]
    assert row[0] == "1" != row[1]


@pytest.mark.parametrize("schedule", ["pmean", "formula"])
def test_new_sizes_and_exponents_stop_compiling(report, schedule):
    distinct = report["distinct"][schedule]
    half = len(distinct) // 2
    assert 0 < distinct[half] == distinct[-1] < half
