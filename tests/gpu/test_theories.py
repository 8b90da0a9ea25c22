"""A theory's step on a GPU: its values, launches and waits, and its capture."""

import random
import sys

import pytest
import torch

import fastfuzzy as ff
from tests.support.gpu import captured, needs_a_gpu, waits_of
from tests.support.theories import as_relation, is_table, moved
from tests.theories.world import SMOKERS, symbols_for

pytestmark = [needs_a_gpu, pytest.mark.parametrize("backend", ["triton"], indirect=True)]


def many_rules():
    """Those of `benchmarks/programs.py`."""
    rng = random.Random(0)
    pairs = [rng.sample(range(20), 2) for _ in range(200)]
    bodies = [f"P{i}(x) -> P{j}(x)" if i < j else f"~(P{i}(x) & P{j}(x))" for i, j in pairs]
    return [f"forall x: {body}" for body in bodies], {f"P{i}": torch.rand(4096) for i in range(20)}


def in_the_world(*rules):
    return lambda: (rules, symbols_for(*rules))


# With the most launches of a warm step, torch's among them, which only the pretend GPU counts.
CASES = {
    "200 rules": (many_rules, 20),
    "smokers": (in_the_world(*SMOKERS.values()), 33),
    "terms": (
        in_the_world(
            "forall t < N - 1: Smokes(t) -> Smokes(t + 1)",
            "forall i: exists a, b where a + b == total(i): Digit(left(i), a) & Digit(right(i), b)",
        ),
        40,
    ),
}
on_each_case = pytest.mark.parametrize("case", CASES)


class Step:
    def __init__(self, case, device, **options):
        torch.manual_seed(0)
        rules, symbols = CASES[case][0]()
        self.tables = moved({n: each for n, each in symbols.items() if is_table(each)}, device)
        held = {name: each for name, each in symbols.items() if name not in self.tables}
        held |= {"known": as_relation(held["known"])} if "known" in held else {}
        self.theory = ff.Theory(rules, symbols=held, **options).to(device)

    def __call__(self):
        loss = self.theory(**self.tables).loss
        return loss.detach(), *torch.autograd.grad(loss, [*self.tables.values()])

    def move_on(self):
        for table in self.tables.values():
            table.detach().square_()


def assert_as_on_the_cpu(found, twin):
    with ff.use_backend("cpu"):
        torch.testing.assert_close([each.cpu() for each in found], [*twin()], atol=1e-6, rtol=1e-4)


@on_each_case
@pytest.mark.parametrize("check", [True, False])
def test_launches_and_waits(backend, case, check):
    step = Step(case, backend.device, check=check)
    assert_as_on_the_cpu(step(), Step(case, "cpu"))
    if card := sys.modules.get("tests.support.pretend_gpu.card"):
        card.launches.clear()
    waits = waits_of(step)
    assert len(waits) == check, waits
    assert card is None or 0 < card.launches.total() <= CASES[case][1], card.launches


@on_each_case
def test_a_replay_follows_the_tables(backend, case):
    step, twin = Step(case, backend.device), Step(case, "cpu")
    graph, results = captured(step)
    for _ in range(2):
        step.move_on()
        twin.move_on()
        graph.replay()
        assert_as_on_the_cpu(results, twin)


def test_learnt_weights_share_the_one_wait(backend):
    step = Step("smokers", backend.device, weights=torch.nn.Parameter(torch.ones(4)))
    step()
    assert len(waits_of(step)) == 1
    step.theory.weights.detach()[2] = -1
    with pytest.raises(ValueError, match="2 has -1"):
        step()


def test_a_stray_term_is_named_or_else_gives_nan(backend):
    given = {"A": torch.rand(3).to(backend.device), "f": torch.tensor([0, -1]).to(backend.device)}
    assert ff.Theory(["forall x: A(f(x))"], check=False)(**given).loss.isnan()
    with pytest.raises(IndexError, match=r"the term f\(x\) leaves axis 0"):
        ff.Theory(["forall x: A(f(x))"])(**given)
