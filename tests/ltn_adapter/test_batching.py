"""Many rules of one form share their launches in SatAgg, and behave as if they did not."""

import pytest
import torch

import fastfuzzy as ff
from tests.support.both_ways import assert_same

ltn = pytest.importorskip("ltn")
ops = ltn.fuzzy_ops
Forall, RULES = ltn.Quantifier(ops.AggregPMeanError(), "f"), 20


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))


def second_step(implication=None):
    """The rules, their satisfaction and the weights. It is the first step that shows them alike."""
    implies = ltn.Connective(implication or ops.ImpliesReichenbach())
    weights = torch.randn(RULES, 2, 9, requires_grad=True)
    for _ in range(2):
        x = ltn.Variable("x", torch.zeros(9))
        truths = [
            [ltn.LTNObject(weights[n, side].sigmoid(), ["x"]) for side in (0, 1)]
            for n in range(RULES)
        ]
        rules = [Forall(x, implies(*pair)) for pair in truths]
        satisfaction = ops.SatAgg()(*rules, rules[0])
    return rules, satisfaction, weights


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("implication", [None, ops.ImpliesGodel()], ids=repr)
def test_they_share_one_launch_each_way(backend, implication):
    def program():
        _, satisfaction, weights = second_step(implication)
        return satisfaction, torch.autograd.grad(satisfaction, weights)

    assert_same(program)
    with ff.patch_ltn():
        backend.calls.clear()
        program()
    assert backend.calls == {"reduction": 2 * 2, "gradient": 2}  # SatAgg's own are the others


def test_each_rule_has_a_backward_of_its_own():
    def program():
        rules, _, weights = second_step()
        for rule in rules[:3]:
            rule.value.backward()
        return weights.grad

    assert_same(program)


def test_a_rules_value_is_the_one_in_satisfactions_graph():
    def program():
        rules, satisfaction, _ = second_step()
        return torch.autograd.grad(satisfaction, [rule.value for rule in rules])

    assert_same(program)


def test_double_backward():
    def program():
        _, satisfaction, weights = second_step()
        (gradient,) = torch.autograd.grad(satisfaction, weights, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), weights)[0] * 1e4

    assert_same(program)


def test_a_rule_that_waits_can_be_read_or_joined_first():
    def program():
        second_step()
        x, truths = ltn.Variable("x", torch.zeros(9)), torch.rand(2, 9, requires_grad=True)
        pair = [ltn.LTNObject(row * 1, ["x"]) for row in truths]
        rule = Forall(x, ltn.Connective(ops.ImpliesReichenbach())(*pair))
        pair[0].value.detach().zero_()
        joined = ltn.Connective(ops.AndProd())(rule, rule)
        return rule.value.item(), joined.value.item(), torch.autograd.grad(joined.value, truths)

    assert_same(program)
