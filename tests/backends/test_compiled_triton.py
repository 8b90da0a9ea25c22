"""What Triton makes of the kernels for an H100, which it can tell without one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compiled_triton")]


def on_a_stub(*arguments):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.triton_on_a_stub", *arguments]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, env=environment, cwd=root))


@pytest.fixture(scope="module")
def report():
    return on_a_stub("9.0")


def cases_where(report, fault):
    return [name for name, kernels in report["cases"].items() if any(map(fault, kernels))]


def test_dense_layouts_move_128_bits_at_a_time(report):
    wide = {name: kernels for name, kernels in report["cases"].items() if name.startswith("wide")}
    assert wide
    for name, (forward, *_, backward) in wide.items():
        assert forward["wide_loads"], name
        assert forward["wide_stores"] or forward["name"] in ("pmean_kernel", "fold_kernel"), name
        assert backward["wide_loads"], name
        assert backward["wide_stores"], name


def test_nothing_spills(report):
    spilling = cases_where(report, lambda kernel: kernel["stack"] > allowed_stack(kernel))
    # In one kernel of each, ptxas trades up to four words for more warps.
    assert set(spilling) <= {"yager, sigmoidal", "log-sum"}
    assert all(kernel["stack"] <= 16 for name in spilling for kernel in report["cases"][name])


def allowed_stack(kernel):
    """Down columns a thread has four rows' state, and a few words of it give way to more warps."""
    return 32 if kernel["is_lean"] and kernel["across"] and kernel["name"] == "pmean_kernel" else 0


def test_large_half_tensors_take_few_registers(report):
    means = ["wide whole bfloat16", "wide rows bfloat16", "columns float16", "wide past 2^31"]
    for name in [*means, "wide equiv"]:
        forward, *_, backward = report["cases"][name]  # between them, float32 sums are merged
        assert max(forward["registers"], backward["registers"]) <= 64, name
    for kernel in report["cases"]["columns float16"][::2]:
        assert kernel["half_wide_loads"] >= 2  # so a thread still has 16 bytes in flight


def test_a_second_call_launches_the_kept_kernel(report):
    expected = {"alike": [True] * 6, "address": 0, "misaligned is another": True}
    assert report["second calls"] == expected


def test_nothing_uses_atomics(report):
    assert cases_where(report, lambda kernel: kernel["atomics"]) == []


def test_p_and_eps_arrive_as_float64(report):
    assert cases_where(report, lambda kernel: set(kernel["scalars"]) != {"fp64"}) == []


def test_a_float64_formula_keeps_every_digit_of_its_shift(report):
    assert not any(kernel["narrows"] for kernel in report["cases"]["formula float64"])
    assert any(kernel["narrows"] for kernel in report["cases"]["formula"])


def test_a_column_and_a_row_are_each_loaded_their_own_way(report):
    column, row = report["cases"]["outer product"][0]["loaded_tiles"]
    assert column[0] != "1" == column[1]
    assert row[0] == "1" != row[1]


def test_new_sizes_and_exponents_hardly_compile(report):
    assert 0 < report["compilations"]["pmean"] <= 2
    assert 0 < report["compilations"]["three rules"] <= 24


def test_a_long_body_compiles_few_and_short_kernels(report):
    for name in ("60 atoms", "200 atoms"):
        kernels = report["cases"][name]
        assert 3 < len({kernel["hash"] for kernel in kernels}) <= 14
        assert max(kernel["operands"] for kernel in kernels) <= 48


def test_clauses_take_one_pass_each_way(report):
    for name in ("clauses", "clauses past 2^31"):
        names = [kernel["name"] for kernel in report["cases"][name]]
        assert names == ["pmean_kernel", "pmean_kernel", "sum_kernel"]  # the second merges
    forward, _merge, backward = report["cases"]["clauses past 2^31"]
    assert forward["index"] == backward["index"] == "int64"


def test_few_instructions_for_each_element(report):
    assert 60 < report["transitivity"] <= 150
    assert min(report["shares"].values()) > 0.95, report["shares"]


def test_a_row_just_under_2_to_the_31_is_covered_with_wide_indices(report):
    forward, _merge, backward = report["cases"]["just under 2^31"]
    for kernel in (forward, backward):
        tiles, width, length = kernel["schedule"]
        assert (kernel["index"], length, tiles * width) == ("int64", 2**31 - 16, 2**31)


@pytest.mark.parametrize("capability", ["7.0", "7.5"])
def test_older_cards_get_kernels(capability):
    cases = ["formula", "wide whole bfloat16", "columns float16", "clauses", "one of nine"]
    targets = on_a_stub(capability, *cases)
    assert set(targets) == {"sm" + capability.replace(".", "")}


def test_an_amd_card_gets_kernels():
    """These cases would each limit the registers on an NVIDIA card."""
    cases = ["formula float64", "godel, minimum", "edges", "columns float16", "clauses"]
    assert set(on_a_stub("gfx942", *cases)) == {"gfx942"}
