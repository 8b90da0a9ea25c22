"""The example of C-HMCNN, on a small ontology that is made here."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.ontology import write_data

pytest.importorskip("sklearn")
EXAMPLE = Path(__file__).parents[2] / "examples/gene_ontology.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def test_it_learns_and_keeps_to_the_hierarchy(tmp_path, monkeypatch, capsys):
    settings = "--width=32", "--dropout=0.1", "--epochs=15", "--rate=0.02", "--weight-decay=0"
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(write_data(tmp_path)), *settings])
    example.main()
    printed = capsys.readouterr().out
    assert float(re.search(r"curve: (\S+)", printed)[1]) > 0.95
    assert "break the hierarchy: 0\n" in printed
    assert re.search(r"by the dense form: [\d.]+ ms", printed)


def test_the_loss_is_the_papers(tmp_path):
    data = example.read(write_data(tmp_path), False, torch.device("cpu"))
    labels, scores = data.train.labels[:5], torch.rand(5, 7, requires_grad=True)
    assert labels[:, 0].all()
    below = {0: range(7), 1: [1, 3, 4], 2: [2, 3, 5, 6], **{leaf: [leaf] for leaf in range(3, 7)}}
    losses = []
    for row, truth in zip(scores, labels.bool(), strict=True):
        for c in range(1, 7):
            best = max(row[d] for d in below[c] if truth[d] or not truth[c])
            losses.append(-(best if truth[c] else 1 - best).log())
    expected = sum(losses) / labels.numel()
    found = example.loss_of(
        scores, labels, lambda s: example.coherent(s, data.descends), data.scored
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*[torch.autograd.grad(each, scores) for each in (found, expected)])


def test_validating_reads_nothing_of_the_test_set(tmp_path):
    data = example.read(write_data(tmp_path), True, torch.device("cpu"))
    assert (len(data.train.labels), len(data.test.labels)) == (80, 40)
