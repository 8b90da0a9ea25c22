"""Which back end serves a call, what is said when one cannot, and `python -m fastfuzzy`."""

import functools
import importlib
import os
import runpy
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import cpu, selection
from tests.support.backends import forget_choices
from tests.support.routines import instructions

X = torch.tensor([0.25, 0.75])
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _nothing_chosen_or_loaded(monkeypatch):
    monkeypatch.delenv("FASTFUZZY_BACKEND", raising=False)
    monkeypatch.setattr(selection, "load", functools.cache(selection.load.__wrapped__))
    forget_choices()
    yield
    forget_choices()


@pytest.fixture
def without_cpu_module(monkeypatch):
    for name in cpu.MODULES.values():
        monkeypatch.setitem(sys.modules, f"fastfuzzy.{name}", None)


def enter(name):
    with ff.use_backend(name):
        return ff.backend_for(X)


def run_command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["fastfuzzy", *arguments])
    runpy.run_module("fastfuzzy", run_name="__main__")
    return capsys.readouterr().out


def test_backend_for_names_the_one_that_runs(backend):
    x = backend.tensor(X)
    ff.pmean(x)
    assert ff.backend_for(x) == backend.name


def test_cpu_tensors_get_the_cpu_kernels_silently():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ff.backend_for(X) == "cpu"
        assert ff.backend_for(X.to("meta")) == ff.backend_for(X[:0]) == "reference"


def test_blocks_nest_and_unwind_after_an_error():
    with ff.use_backend("reference"):
        assert enter("cpu") == "cpu"
        with pytest.raises(IndexError), ff.use_backend("cpu"):
            ff.pmean(X, dim=3)
        assert ff.backend_for(X) == "reference"
    assert ff.backend_for(X) == "cpu"


def test_blocks_that_end_out_of_order_as_on_two_threads():
    first, second = ff.use_backend("cpu"), ff.use_backend("reference")
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert ff.backend_for(X) == "reference"
    assert ff.backend_for(X) == "cpu"


def test_backward_stays_on_the_back_end_of_its_forward(backend):
    x = backend.tensor(X)
    result = ff.pmean(x)
    with ff.use_backend("reference"):
        result.backward()
    assert backend.calls["gradient"] == (backend.name != "reference")


def test_environment_variable(monkeypatch):
    monkeypatch.setenv("FASTFUZZY_BACKEND", "reference")
    assert ff.backend_for(X) == "reference"
    assert enter("cpu") == "cpu"
    monkeypatch.setenv("FASTFUZZY_BACKEND", "")
    assert ff.backend_for(X) == "cpu"


def test_unknown_name(monkeypatch):
    message = "'gpu' is not a back end.*reference, cpu, cuda, triton"
    with pytest.raises(ValueError, match=message):
        enter("gpu")
    monkeypatch.setenv("FASTFUZZY_BACKEND", "gpu")
    with pytest.raises(ValueError, match=message):
        ff.pmean(X)


@pytest.mark.usefixtures("without_cpu_module")
def test_missing_kernels_warn_once_and_fall_back():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ff.pmean_error(X).item() == pytest.approx(0.44094946, abs=1e-6)
        ff.and_prod(X, X)
        assert ff.backend_for(X) == "reference"
    (warning,) = caught
    assert warning.category is RuntimeWarning
    assert "reference back end on cpu" in str(warning.message)
    assert "was not built. Install GCC or Clang" in str(warning.message)


@pytest.mark.usefixtures("without_cpu_module")
def test_missing_kernels_raise_when_asked_for(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert enter("reference") == "reference"
    with pytest.raises(RuntimeError, match=r"cpu back end cannot run: .* was not built.*reinstall"):
        enter("cpu")
    monkeypatch.setenv("FASTFUZZY_BACKEND", "cpu")
    with pytest.raises(RuntimeError, match=r"cannot serve a tensor on cpu: .* was not built"):
        ff.pmean(X)


@pytest.mark.parametrize(("capability", "found"), [("AVX2", ["avx2"]), ("DEFAULT", [])])
def test_one_instruction_set_is_enough_if_the_processor_has_it(monkeypatch, capability, found):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: "avx" in name)
    assert cpu.instruction_sets() == found


def test_module_that_does_not_load(monkeypatch):
    def refuse(name):
        raise ImportError("undefined symbol: omp")

    with monkeypatch.context() as patch:
        patch.setattr(importlib, "import_module", refuse)
        reason = selection.load("cpu", X.device).problem
    assert "does not load (undefined symbol: omp)" in reason


def test_tensor_on_the_wrong_device(monkeypatch):
    with ff.use_backend("cpu"), pytest.raises(RuntimeError, match="on meta: it takes CPU tensors"):
        ff.pmean(X.to("meta"))
    monkeypatch.setenv("FASTFUZZY_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match="cuda back end cannot serve a tensor on cpu"):
        ff.pmean(X)


def fake_triton(version="3.6.0", start=lambda: None):
    space = types.SimpleNamespace
    return space(
        __version__=version,
        knobs=space(runtime=space(interpret=False)),
        runtime=space(driver=space(active=space(get_current_target=start))),
    )


@pytest.mark.parametrize(
    ("triton", "device", "capability", "reason"),
    [
        (None, GPU, 9, "Run `pip install triton`"),
        (fake_triton("3.5.1"), GPU, 9, "Triton 3.5.1 is too old"),
        (fake_triton(), X.device, 9, "With TRITON_INTERPRET=1 set it takes CPU tensors"),
        (fake_triton(), GPU, 6, "needs compute capability 7.0. Choose the cuda back end"),
        (fake_triton(start=lambda: 1 / 0), GPU, 9, "Triton does not start (division by zero)"),
    ],
)
def test_why_triton_cannot_run(monkeypatch, triton, device, capability, reason):
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert reason in selection.load("triton", device).problem


@pytest.mark.parametrize(
    ("available", "build", "reason"),
    [
        (True, "13.0", "it takes tensors on an NVIDIA GPU"),
        (False, "13.0", "torch finds none. Check the driver"),
        (False, None, "this torch is a CPU build"),
    ],
)
def test_why_cuda_cannot_run(monkeypatch, available, build, reason):
    monkeypatch.setitem(sys.modules, "fastfuzzy._cuda", types.ModuleType("fastfuzzy._cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.version, "cuda", build)
    assert reason in selection.load("cuda", X.device).problem


@pytest.mark.parametrize(
    ("working", "chosen"),
    [({"triton", "cuda"}, "cuda"), ({"triton"}, "triton"), ({"cpu"}, "reference")],
)
def test_order_of_preference_on_a_gpu(monkeypatch, working, chosen):
    def load(name, device):
        return selection.Backend(name, object() if name in working else None)

    monkeypatch.setattr(selection, "load", load)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert selection.resolve("", GPU).name == chosen


def test_a_formula_that_loses_its_gpu_kernels_warns_once(monkeypatch):
    single_operators = types.SimpleNamespace(accepts=lambda *_: False)

    def load(name, device):
        kernels = single_operators if name == "cuda" else None
        return selection.Backend(name, kernels, None if kernels else "it is too old")

    monkeypatch.setattr(selection, "load", load)
    rule = ff.forall("x", ff.atom(X, "x") & ff.atom(X, "x"))
    (stage,) = instructions(rule)
    with pytest.warns(RuntimeWarning, match="for formulas.*triton: it is too old") as caught:
        served = [selection.serving("", GPU, stage.program, selection.SERVED_P) for _ in range(2)]
    assert (len(caught), served) == (1, [selection.REFERENCE] * 2)


@pytest.mark.usefixtures("without_cpu_module")
def test_command_says_why_a_back_end_is_missing(monkeypatch, capsys, recwarn):
    output = run_command(monkeypatch, capsys)
    assert "Device cpu uses reference" in output
    assert "cpu        no: its compiled module was not built. Install GCC or Clang" in output
    assert not [warning for warning in recwarn if "fastfuzzy uses" in str(warning.message)]


def test_command_reports_a_bad_choice(monkeypatch, capsys):
    monkeypatch.setenv("FASTFUZZY_BACKEND", "gpu")
    assert "Device cpu has no back end. 'gpu' is not" in run_command(monkeypatch, capsys)


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("--fast", 2)])
def test_command_arguments(monkeypatch, capsys, argument, status):
    with pytest.raises(SystemExit) as stopped:
        run_command(monkeypatch, capsys, argument)
    assert stopped.value.code == status
    assert "usage: python -m fastfuzzy" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_command_in_a_fresh_process():
    done = subprocess.run(
        [sys.executable, "-m", "fastfuzzy"],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        cwd=Path(ff.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    heading, *lines = done.stdout.split("\n\n")[1].splitlines()
    assert heading == "Device cpu uses cpu"
    statuses = [" ".join(line.split()[:2]) for line in lines]
    assert statuses == ["reference ready", "cpu ready", "cuda no:", "triton no:"]
