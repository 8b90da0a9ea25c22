"""The knowledge graph's example ranks rightly, and learns from the training triples alone."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/knowledge_graph.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
needs_triples = pytest.mark.skipif(not importlib.util.find_spec("pykeen"), reason="needs PyKEEN")
CPU = torch.device("cpu")


def test_a_rank_leaves_out_other_true_triples_and_halves_ties():
    scores = torch.zeros(4, 1, 4)
    scores[0, 0] = torch.tensor([9.0, 5.0, 7.0, 5.0])
    scores[1:, 0, 1] = torch.tensor([6.0, 8.0, 7.0])
    is_true = torch.zeros(4, 1, 4, dtype=torch.bool)
    is_true[0, 0, 1] = is_true[0, 0, 2] = is_true[3, 0, 1] = True
    ranks = example.filtered_ranks(scores, is_true, torch.tensor([[0], [0], [1]]))
    assert ranks.tolist() == [3, 2.5]


@needs_triples
def test_the_rules_help_when_few_links_are_known():
    graph = example.read_umls(CPU)
    unseen = graph._replace(splits={"train": graph.splits["train"]})
    reciprocal_ranks = []
    for with_rules in (False, True):
        torch.manual_seed(0)
        model = example.train(unseen, example.Experiment(0.2, with_rules, 8, 1), steps=40)
        reciprocal_ranks.append(example.metrics(model, graph, "valid")[0])
    assert reciprocal_ranks[1] > reciprocal_ranks[0] + 0.05


@needs_triples
@pytest.mark.slow
def test_it_prints_the_metrics_of_each_experiment(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--steps=2", "--seeds=1", "--device=cpu"])
    example.main()
    printed = re.findall(r"^(.*): +MRR 0\.\d+ .*Hits@10 0\.\d+", capsys.readouterr().out, re.M)
    assert printed == list(example.EXPERIMENTS)
