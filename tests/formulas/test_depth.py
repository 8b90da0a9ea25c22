"""Deep and repeated formulas cost in proportion to their text."""

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._base import caches
from tests.support.routines import instructions

NODES = 12


def graph():
    mask = (torch.rand(NODES, NODES) < 0.3) | torch.eye(NODES, dtype=torch.bool).roll(1, 1)
    return mask, ff.relation(mask.nonzero().T, "x y", NODES)


def assert_same_with_gradients(found, expected, leaf):
    pairs = [(each, *torch.autograd.grad(each.sum(), leaf)) for each in (found, expected)]
    torch.testing.assert_close(*pairs, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_formula_that_uses_itself_twice_in_each_round(is_sparse):
    (mask, edge), start = graph(), (torch.rand(NODES, dtype=torch.float64) / 1e3).requires_grad_()
    edge = edge if is_sparse else ff.atom(mask, "x y")
    reached, expected, counts = ff.atom(start, "x"), start, {}
    for rounds in range(1, 65):
        reached = reached | ff.exists("y", reached("y"), where=edge)
        expected = ff.or_prob_sum(expected, ff.pmean(expected.expand(NODES, -1), dim=1, mask=mask))
        if rounds == 8:
            assert_same_with_gradients(reached.value, expected.clone(), start)
            expected = expected.detach()
        if rounds in (16, 32, 64):
            work = [each.program.work for each in instructions(reached) if hasattr(each, "program")]
            counts[rounds] = sum(work)
    assert counts[64] <= 2.5 * counts[32] <= 2.5**2 * counts[16]
    torch.testing.assert_close(reached.value, expected)
    assert len(str(reached)) <= 160


def test_128_nested_quantifiers_over_a_relation():
    (mask, edge), start = graph(), torch.rand(NODES, dtype=torch.float64, requires_grad=True)
    formula, expected = ff.atom(start, "x"), start
    for _ in range(128):
        formula = ff.exists("y", formula("y"), where=edge)
        expected = ff.pmean(expected.expand(NODES, -1), dim=1, mask=mask)
    assert_same_with_gradients(formula.value, expected, start)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_guard_500_deep(is_sparse):
    table = torch.rand(NODES, NODES, dtype=torch.float64, requires_grad=True)
    mask, guard = graph()
    for depth in range(500):
        other_mask, other = graph()
        other = other if is_sparse else ff.atom(other_mask, "x y")
        guard, mask = (
            (guard & ~other, mask & ~other_mask)
            if depth % 2
            else (guard | other, mask | other_mask)
        )
    found = ff.forall("x y", ff.atom(table, "x y"), where=guard).value
    assert_same_with_gradients(found, ff.pmean_error(table, mask=mask), table)


def test_a_large_knowledge_base_keeps_little_for_each_batch_size():
    def step(batch):
        atoms = [ff.atom(column, "x") for column in torch.rand(40, batch, requires_grad=True)]
        rules = [ff.forall("x", a.implies(b)) for a in atoms for b in atoms if a is not b]
        ff.KnowledgeBase(rules).loss.backward()
        return sum(table._load for table in caches._tables)

    caches.clear()
    loads = [step(batch) for batch in range(33, 38)]
    assert loads[-1] - loads[0] < 4 * 200  # by its 40 tensors, and not by its 1,560 rules
