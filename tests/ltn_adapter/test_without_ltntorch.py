"""The classes work alone, and a package that merely shares the name `ltn` is never imported."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fastfuzzy as ff
from fastfuzzy._ltn_source import finder

ALONE = """
import pickle, sys
sys.path.insert(0, sys.argv[1])
import torch
from fastfuzzy import fuzzy_ops as ops

assert "ltn" not in sys.modules
assert "fastfuzzy._backends.triton" not in sys.modules
satisfaction = pickle.loads(sys.stdin.buffer.read())
assert isinstance(satisfaction.agg_op, ops.AggregationOperator)
assert isinstance(ops.AndProd(), ops.BinaryConnectiveOperator)
assert isinstance(ops.NotGodel(), ops.ConnectiveOperator)
closed = ops.LTNObject(ops.AndProd(stable=False)(0.5, 0.5), [])
assert closed.shape() == ()
print(satisfaction(closed, torch.tensor(0.75)).item())
try:
    ops.AggregationOperator()(closed.value)
except NotImplementedError as error:
    print(error)
"""


def write_package(folder, operators):
    (folder / "ltn").mkdir()
    (folder / "ltn" / "__init__.py").write_text("raise SystemExit('the wrong ltn was imported')")
    if operators:
        (folder / "ltn" / "fuzzy_ops.py").write_text(operators)


@pytest.mark.parametrize(
    ("operators", "message"),
    [
        ("import tensorflow as tf", "is the TensorFlow package.*pip uninstall ltn"),
        (None, "is not LTNtorch. Rename or remove it"),
    ],
)
def test_other_package_called_ltn(tmp_path, monkeypatch, operators, message):
    write_package(tmp_path, operators)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "ltn", raising=False)
    with pytest.raises(ImportError, match=message):
        finder.import_ltn()
    assert finder.find_ltn() is None


def test_no_package_called_ltn(monkeypatch):
    monkeypatch.setitem(sys.modules, "ltn", None)
    with pytest.raises(ImportError, match=r"not installed.*pip install LTNtorch"):
        finder.import_ltn()


@pytest.mark.slow
def test_classes_and_pickles_work_beside_tensorflow_ltn(tmp_path):
    write_package(tmp_path, "import tensorflow as tf")
    done = subprocess.run(
        [sys.executable, "-c", ALONE, tmp_path],
        input=pickle.dumps(ff.fuzzy_ops.SatAgg()),
        capture_output=True,
        cwd=Path(ff.__file__).parents[1],
    )
    assert done.returncode == 0, done.stderr.decode()
    value, refusal = done.stdout.decode().splitlines()
    assert float(value) == pytest.approx(0.44094946, abs=1e-6)
    assert refusal == "AggregationOperator must define __call__"
