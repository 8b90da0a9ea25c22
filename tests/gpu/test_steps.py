"""Typical training steps on a GPU: their values, launches and waits, and their capture."""

import gc
import re
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._base import caches
from fastfuzzy._runtime import machines
from tests.support.gpu import captured, needs_a_gpu, waits_of

pytestmark = [needs_a_gpu, pytest.mark.parametrize("backend", ["triton"], indirect=True)]
NODES, LABELS = 40, 23


class World:
    """The same data on any device."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.logits = torch.randn(NODES, LABELS).to(device).requires_grad_()
        self.weight = torch.tensor(0.5, device=device, requires_grad=True)
        self.edge = ff.relation(torch.randint(NODES, (2, 150)).to(device), "x y", NODES)
        self.clauses = ff.Clauses([[1, -2], [-3, -4, 5], [6]]).to(device)
        self.is_known = (torch.rand(NODES) < 0.7).to(device)

    def has(self, names):
        return ff.atom(self.logits, names, logits=True)

    def known(self, name):
        return ff.atom(self.is_known, name)

    def exclusions(self):
        atoms = [ff.atom(column, "x", check=False) for column in self.logits.sigmoid().unbind(1)]
        return [ff.forall("x", ~(a & b)) for n, a in enumerate(atoms) for b in atoms[:n]]

    def spreads(self, guard):
        bound = [*guard.variables, "c"]
        return ff.forall(bound, self.has("x c").implies(self.has("y c")), where=guard)

    def move_on(self):
        """In place, as between the replays of a graph."""
        self.logits.detach().mul_(-0.5)
        self.weight.detach().add_(2)
        self.is_known.logical_not_()


class Case(NamedTuple):
    rule: Any
    kernels: int  # launches of ours in a warm step
    launches: int  # with torch's, which only the pretend GPU counts
    waits: int = 0


CASES = {
    "two atoms": Case(lambda w: ff.forall("x y c", w.has("x c").implies(w.has("y c"))), 2, 9),
    "rules": Case(lambda w: ff.KnowledgeBase(w.exclusions()), 6, 19),
    "number weights": Case(lambda w: ff.KnowledgeBase(w.exclusions(), {3: 2, 7: 0}), 6, 19),
    "a learnt weight": Case(
        lambda w: ff.KnowledgeBase(w.exclusions(), {3: 2, 7: w.weight.exp()}), 4, 71, waits=1
    ),
    "all weights learnt": Case(
        lambda w: ff.KnowledgeBase(w.exclusions()[:LABELS], w.logits[0].exp()), 4, 87, waits=1
    ),
    "a relation": Case(lambda w: w.spreads(w.edge), 2, 14),
    "a relation and a mask": Case(lambda w: w.spreads(w.edge & w.known("x")), 3, 29),
    "a relation and a mask at each end": Case(
        lambda w: w.spreads(w.edge & w.known("x") & w.known("y")), 4, 32
    ),
    "a relation and a new mask": Case(
        lambda w: w.spreads(~ff.atom(w.logits[:, 0] > 0, "y") & w.edge), 3, 31
    ),
    "neighbours": Case(
        lambda w: ff.forall("x c", ff.exists("y", w.has("y c"), where=w.edge)), 5, 14
    ),
    "clauses": Case(lambda w: ff.forall("x clause", w.clauses(w.has("x c"), "c")), 6, 12),
}
on_each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def step(rule, world):
    value = rule(world).value
    leaves = [world.logits, world.weight]
    return value.detach(), *torch.autograd.grad(value, leaves, materialize_grads=True)


def assert_as_on_the_cpu(found, rule, world):
    with ff.use_backend("cpu"):
        expected = step(rule, world)
    torch.testing.assert_close([each.cpu() for each in found], [*expected], atol=1e-6, rtol=1e-4)


@on_each_case
def test_launches_and_waits(backend, case):
    world = World(backend.device)
    assert_as_on_the_cpu(step(case.rule, world), case.rule, World("cpu"))
    backend.calls.clear()
    if card := sys.modules.get("tests.support.pretend_gpu.card"):
        card.launches.clear()
    waits = waits_of(lambda: step(case.rule, world))
    assert len(waits) == case.waits, waits
    assert backend.calls.total() <= case.kernels
    assert card is None or 0 < card.launches.total() <= case.launches, card.launches


@on_each_case
def test_a_replay_follows_the_tensors(backend, case):
    world, twin = World(backend.device), World("cpu")
    graph, results = captured(lambda: step(case.rule, world))
    for _ in range(2):
        world.move_on()
        twin.move_on()
        graph.replay()
        assert_as_on_the_cpu(results, case.rule, twin)


def test_a_mask_beside_a_join_waits_once_and_refuses_a_capture(backend):
    def rule(world):
        return world.spreads(world.edge & world.edge("z x") & world.known("x"))

    world = World(backend.device)
    assert_as_on_the_cpu(step(rule, world), rule, World("cpu"))
    assert len(waits_of(lambda: step(rule, world))) == 1
    with pytest.raises(RuntimeError, match="CUDA graph cannot hold this guard"):
        captured(lambda: step(rule, world))


def test_what_a_graph_reads_outlives_the_cache(backend):
    rules = World(backend.device).exclusions()[:2]
    captured(lambda: ff.KnowledgeBase(rules, [0.25, 4]).value)
    constants = [*map(weakref.ref, machines._constants._entries.values())]
    caches.clear()
    gc.collect()
    assert {constant() is None for constant in constants} == {False}


def test_a_weight_that_turns_negative_is_named(backend):
    world = World(backend.device)
    base = ff.KnowledgeBase(world.exclusions()[:2], {1: world.weight})
    world.weight.detach().neg_()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"1 has -0\.5"):
            float(base)


def test_captured_clauses_outlive_the_modules_next_call(backend):
    world = World(backend.device)
    captured(lambda: step(CASES["clauses"].rule, world))
    relation = world.clauses._latest
    read = [weakref.ref(binding.value) for binding in relation.bindings]
    del relation
    world.clauses.literals.neg_()
    world.clauses(world.has("x label"), "label")
    gc.collect()
    assert all(tensor() is not None for tensor in read)


def test_clauses_that_ddp_has_overwritten_wait_once(backend):
    world, rule = World(backend.device), CASES["clauses"].rule
    step(rule, world)
    for buffer in world.clauses.buffers():
        buffer.copy_(buffer.clone())
    assert [len(waits_of(lambda: step(rule, world))) for _ in range(2)] == [1, 0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["two atoms", "a relation and a mask", "clauses"])
def test_reduce_overhead(backend, name):
    rule, world, twin = CASES[name].rule, World(backend.device), World("cpu")
    torch.compiler.reset()
    compiled = torch.compile(lambda: rule(world).value, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # to warm up, to record and to replay
        torch.compiler.cudagraph_mark_step_begin()
        value = compiled()
        found = torch.autograd.grad(value, [world.logits, world.weight], materialize_grads=True)
        assert_as_on_the_cpu([value.detach(), *found], rule, twin)
        world.move_on()
        twin.move_on()


def test_the_manuals_step_is_captured_and_learns(backend, capsys):
    page = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    assert (namespace["train"].__name__, capsys.readouterr().out) == ("replay", "True\n")
