"""Predicates on a GPU: their values, their waits and their capture."""

import pytest
import torch

import fastfuzzy as ff
from tests.support import predicates
from tests.support.gpu import captured, needs_a_gpu, waits_of
from tests.support.predicates import Scores
from tests.theories.test_predicates import N, world

pytestmark = [needs_a_gpu, pytest.mark.parametrize("backend", ["triton"], indirect=True)]

RULES = {
    "grids": ["forall x, y: P(x, y) -> P(y, x)", "P(0, 1)"],
    "lists": ["forall x, y where edge(x, y) & even(x): P(y, x)", "P(0, 1)", "forall x: P(x, x)"],
    "terms": ["forall x: P(mother(x), x)"],
}


@pytest.fixture(params=predicates.WAYS)
def _each_addressing(request, monkeypatch):
    yield from predicates.addressing(request.param, monkeypatch)


class Step:
    def __init__(self, case, device):
        self.model = Scores(N, N, dtype=torch.float32).to(device)
        self.theory = ff.Theory(RULES[case], symbols=world(RULES[case])).to(device)

    def __call__(self, on_the_table=False):
        loss = self.theory(P=self.model.table() if on_the_table else self.model.predicate()).loss
        return loss.detach(), *torch.autograd.grad(loss, self.model.weights)


@pytest.mark.parametrize("case", RULES)
@pytest.mark.usefixtures("_each_addressing")
def test_a_warm_step_waits_once(backend, case):
    step = Step(case, backend.device)
    torch.testing.assert_close(step(), step(on_the_table=True))
    waits = waits_of(step)
    assert len(waits) == 1, waits


def test_a_function_that_is_written_to_is_listed_again(backend):
    step = Step("terms", backend.device)
    before = step()
    step.theory.symbols.of_mother.fill_(1)
    torch.testing.assert_close(step(), step(on_the_table=True))
    assert step()[0] != before[0]


@pytest.mark.parametrize("case", ["grids", "lists"])
def test_a_replay_follows_the_weights(backend, case):
    step = Step(case, backend.device)
    graph, results = captured(step)
    step.model.weights.detach().neg_()
    graph.replay()
    torch.testing.assert_close(results, step(on_the_table=True))


def test_a_capture_refuses_tuples_that_a_replay_could_not_follow(backend):
    with pytest.raises(RuntimeError, match="a CUDA graph cannot hold this predicate"):
        captured(Step("terms", backend.device))
