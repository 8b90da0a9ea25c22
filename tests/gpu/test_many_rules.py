"""Long rules and many rules: how their launches grow. Only the pretend GPU counts them."""

import functools
import operator
import random
import sys

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._compile import stacking
from tests.support.gpu import captured, needs_a_gpu, waits_of

card = sys.modules.get("tests.support.pretend_gpu.card")
pytestmark = [needs_a_gpu, pytest.mark.parametrize("backend", ["triton"], indirect=True)]
LABELS = 41


def requirements():
    """243 clauses of few shapes, since each shape has kernels of its own."""
    rng = random.Random(0)
    triples = [rng.sample(range(1, LABELS + 1), 3) for _ in range(243)]
    return [
        [-a, -b, c] if number % 9 == 0 else [-a, -b] for number, (a, b, c) in enumerate(triples)
    ]


def as_formulas(clauses):
    def rule(table):
        atoms = [ff.atom(column, "x", check=False) for column in table.unbind(1)]
        literals = [[atoms[k - 1] if k > 0 else ~atoms[-k - 1] for k in each] for each in clauses]
        rules = [ff.forall("x", functools.reduce(operator.or_, each)) for each in literals]
        return ff.KnowledgeBase(rules).value

    return rule


def theory_of(clauses, atom):
    bodies = [" | ".join("~" * (k < 0) + atom.format(abs(k) - 1) for k in each) for each in clauses]
    return ff.Theory([f"forall x: {body}" for body in bodies], check=False)


def over_a_table(clauses):
    theory = theory_of(clauses, "T(x, {})")
    return lambda table: theory(T=table).value


def over_columns(clauses):
    theory = theory_of(clauses, "P{}(x)")
    return lambda table: theory(**{f"P{n}": each for n, each in enumerate(table.unbind(1))}).value


def step(rule, table):
    value = rule(table)
    return value.detach(), *torch.autograd.grad(value, table)


def assert_as_on_the_cpu(found, rule, table):
    with ff.use_backend("cpu"):
        value, gradient = step(rule, table.detach().cpu().requires_grad_())
    torch.testing.assert_close(found[0].cpu(), value, atol=1e-6, rtol=1e-4)
    bound = 1e-5 * gradient.abs().max().item()
    torch.testing.assert_close(found[1].cpu(), gradient, atol=bound, rtol=0)


def warm_launches(backend, rule, table):
    """The programs that a step runs, and all its launches."""
    step(rule, table)
    backend.calls.clear()
    if card:
        card.launches.clear()
    assert waits_of(lambda: step(rule, table)) == []
    return backend.calls.total(), card.launches.total() if card else 0


@pytest.mark.skipif(card is None, reason="a card would only compile more kernels")
@pytest.mark.parametrize("written", [as_formulas, over_a_table, over_columns])
def test_a_large_batch_shares_launches_as_a_small_one_does(backend, written):
    rule = written(requirements())
    tables = [backend.tensor(torch.rand(batch, LABELS)) for batch in (256, 17_001, 33_000, 70_001)]
    (programs, launches), *others = [warm_launches(backend, rule, table) for table in tables]
    # Each shape's mean over a long batch is split, and one launch merges its parts.
    assert others == [(programs, launches + 2)] * 3
    assert launches < 40
    assert_as_on_the_cpu(step(rule, tables[1]), written(requirements()), tables[1])


def test_rules_that_find_no_room_for_their_copies_run_alone(backend, monkeypatch):
    clauses, table = requirements()[1:9], backend.tensor(torch.rand(2**15, LABELS))
    monkeypatch.setattr(stacking, "MOST_STACKED_IN_ALL", 5 * 2 * len(table))
    assert_as_on_the_cpu(step(rule := over_a_table(clauses), table), over_a_table(clauses), table)
    backend.programs.clear()
    rule(table)
    ranks = [each.rank for each in backend.programs if each.reducer.has_state]
    assert sorted(ranks) == [1, 1, 1, 1, 2]  # three rules, the mean of all, and the other five


@pytest.mark.parametrize(("atoms", "most_launches"), [(25, 6), (LABELS, 11)], ids=["uncut", "cut"])
def test_a_long_disjunction(backend, atoms, most_launches):
    def rule(table):
        literals = [ff.atom(row, "x", check=False) for row in table.unbind()]
        return ff.forall("x", functools.reduce(operator.or_, literals)).value

    table = backend.tensor(torch.rand(atoms, 256) / atoms)
    programs, launches = warm_launches(backend, rule, table)
    assert programs == 2
    assert launches <= most_launches
    graph, results = captured(lambda: step(rule, table))
    table.detach().mul_(2)
    graph.replay()
    assert_as_on_the_cpu(results, rule, table)


def test_clauses_store_no_value_for_each_clause(backend):
    module = ff.Clauses(requirements()).to(backend.device)

    def rule(table):
        each = module(ff.atom(table, "x label", check=False), "label")
        return ff.forall("x clause", each).value

    table = backend.tensor(torch.rand(17_001, LABELS))
    _, launches = warm_launches(backend, rule, table)
    assert backend.calls == {"clauses": 2}
    if card:
        assert launches == 4, card.launches
        before = card.allocated_bytes
        step(rule, table)
        assert card.allocated_bytes - before < 1.5 * table.nbytes
    graph, results = captured(lambda: step(rule, table))
    table.detach().square_()
    graph.replay()
    module = ff.Clauses(requirements())
    assert_as_on_the_cpu(results, rule, table)
