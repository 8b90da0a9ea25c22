"""The examples, and the code in the README and the manual, run as they stand."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastfuzzy as ff
from benchmarks import report, results
from tests.tools.test_distributed import LOOPBACK

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    yield run
    ff.unpatch_ltn()


def figure(label, output):
    return float(re.search(label + r" ([\d.]+)", output)[1])


def curve(output):
    return [float(value) for value in re.findall(r"satisfaction ([\d.]+)", output)]


@pytest.mark.slow
def test_digits_are_learnt_from_sums(run_example):
    pytest.importorskip("sklearn")
    assert figure("Held-out accuracy:", run_example("digit_sums.py", "--pairs=4096")) >= 86


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_the_compiled_demo_trains_on_the_same_objective(run_example):
    pytest.importorskip("sklearn")
    plain, compiled = (
        curve(run_example("digit_sums.py", "--steps=24", "--pairs=1001", *flags))
        for flags in ([], ["--compile"])
    )
    assert len(plain) == 12
    assert compiled == pytest.approx(plain, abs=2e-4)


@pytest.mark.slow
def test_torchrun_trains_on_the_same_objective(run_example):
    pytest.importorskip("sklearn")
    arguments = ["--steps=24", "--pairs=1001"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*torchrun, *meeting, str(ROOT / "examples/digit_sums.py"), *arguments]
    sharded = subprocess.check_output(
        command, env={**os.environ, **LOOPBACK}, text=True, timeout=200
    )
    curves = curve(sharded), curve(run_example("digit_sums.py", *arguments))
    assert "ranks: 2" in sharded
    assert len(curves[0]) == 12
    assert curves[0] == pytest.approx(curves[1], abs=2e-4)


@pytest.mark.slow
def test_digits_are_learnt_from_long_sums(run_example):
    pytest.importorskip("sklearn")
    assert figure("Sums right:", run_example("long_sums.py", "--digits=2", "--epochs=40")) >= 60


def test_long_sums_read_a_file_and_may_leave_its_test_set_alone(run_example, tmp_path):
    pytest.importorskip("sklearn")
    images, labels = np.zeros((360, 28, 28), np.uint8), np.arange(360, dtype=np.uint8) % 10
    file = tmp_path / "digits.npz"
    np.savez(file, x_train=images, y_train=labels, x_test=images[:100], y_test=labels[:100])
    arguments = "long_sums.py", str(file), "--digits=15", "--epochs=2"
    assert "of 3," in run_example(*arguments)
    assert "of 2," in run_example(*arguments, "--validate")


@pytest.mark.slow
def test_wines_fall_into_their_cultivars(run_example):
    pytest.importorskip("sklearn")
    pytest.importorskip("ltn")
    assert figure("cultivars:", run_example("wine_clustering.py")) > 0.7


@pytest.mark.slow
def test_the_neighbours_rule_helps(run_example):
    pytest.importorskip("sklearn")
    output = run_example("digit_neighbours.py")
    assert figure("With the rule:", output) > figure("Without the rule:", output) + 3
    assert "The worst violations" in output


@pytest.mark.slow
def test_every_choice_of_operators_trains_and_is_charted(run_example, tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib").use("agg")
    chart = tmp_path / "choices.png"
    output = run_example(
        "compare_operators.py", f"--chart={chart}", "--seeds=1", "--steps=60", "--pairs=256"
    )
    assert figure("product, geometric ∀: mean", output) > 60
    assert figure(r"\(vanishing\): mean", output) < 30
    assert chart.exists()


def test_the_plots_are_drawn(run_example, tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    run_example("gradient_plots.py", str(tmp_path))
    assert {path.name for path in tmp_path.iterdir()} == {"conjunctions.png", "exponents.png"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_manuals_code_runs_and_prints_what_it_says(page, capsys):
    """A `text` block right after a `python` block is its output."""
    blocks = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text(), re.S)
    namespace = {}
    try:
        for code, shown in blocks:
            if "import ltn" in code:
                pytest.importorskip("ltn")
            exec(compile(code, str(page), "exec"), namespace)
            assert capsys.readouterr().out == shown
    finally:
        ff.unpatch_ltn()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_performance_page_shows_the_committed_results():
    page = (ROOT / "docs/performance.md").read_text()
    (file,) = ROOT.glob(re.search(r"benchmarks\.report (\S+)", page)[1])
    for name, block in report.blocks_of(results.read(file)).items():
        assert f"<!-- {name} -->\n{block}\n<!-- end -->" in page
