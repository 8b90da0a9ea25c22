"""One line says so when Triton takes long to compile."""

import itertools
from unittest import mock

import pytest
import torch

starter = pytest.importorskip("fastfuzzy._backends.triton.starter", exc_type=ImportError)


@pytest.mark.parametrize(("seconds", "lines"), [(0.05, 0), (0.5, 1), (30, 1)])
def test_only_slow_compilations_are_mentioned_and_only_once(seconds, lines, monkeypatch, caplog):
    monkeypatch.setattr(starter, "_patience", starter._Patience())
    monkeypatch.setattr(starter, "triton", mock.MagicMock())
    monkeypatch.setattr(
        starter, "time", mock.Mock(perf_counter=itertools.count(0, seconds).__next__)
    )
    for _ in range(100):
        starter.Starter(mock.MagicMock(), 1, [], [], [])([torch.ones(1)], 2.0)
    assert ["Triton is compiling" in line for line in caplog.text.splitlines()] == [True] * lines
