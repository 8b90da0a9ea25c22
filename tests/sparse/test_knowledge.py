"""Knowledge bases, against their rules evaluated one by one."""

import copy
import math
import pickle
import random

import pytest
import torch

import fastfuzzy as ff
from tests.support import logics
from tests.support.formulas import hi, on_each_streaming_backend
from tests.support.relations import SparseWorld


def closed(formula):
    return ff.forall(formula.variables, formula) if formula.variables else formula


def exclusions(table, pairs):
    atoms = [ff.atom(column, "x") for column in table.unbind(1)]
    return [ff.forall("x", ~(atoms[a] & atoms[b])) for a, b in pairs]


def exact(truths, weights, p):
    truths, weights = truths.double(), weights.double()
    return 1 - ((weights * (1 - hi(truths)) ** p).sum() / weights.sum()) ** (1 / p)


@on_each_streaming_backend
@pytest.mark.parametrize("kind", [logics.MixedWorld, SparseWorld])
def test_random_rule_sets(backend, kind):
    for seed in range(1 if backend.name == "triton" else 15):
        world, rng = kind({"x": 3, "y": 4, "z": 2}, backend.device), random.Random(seed)
        forms = [seed * 10 + rng.randrange(3) for _ in range(6)]
        rules = [closed(logics.random_formula(world, random.Random(n), 2)[0]) for n in forms]
        rules += [rules[0], ~rules[1], rules[2] | rules[1], world.atom("")[0]]
        base, alone = ff.KnowledgeBase(rules), torch.stack([rule.value for rule in rules])
        torch.testing.assert_close(torch.stack([*base.truths.values()]), alone)
        values = base.value, exact(alone, torch.ones_like(alone), 2)
        torch.testing.assert_close(
            *[(v, torch.autograd.grad(v, world.leaves, materialize_grads=True)) for v in values]
        )


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
def test_rules_of_one_form_share_their_launches(backend):
    table = backend.tensor(torch.rand(8, 9))
    base = ff.KnowledgeBase(exclusions(table, [(a, b) for a in range(9) for b in range(a)]))
    base.value.backward()
    assert len(base.truths) == 36
    assert backend.calls["reduction"] == 2  # the rules, and then their mean


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(("exponents", "launches"), [((2, 2, 2), 1), ((2, 3, 4), 3)])
def test_a_shared_subformula_is_computed_once(backend, exponents, launches):
    popular = ff.exists("y", ff.atom(torch.rand(5, 5), "x y"))
    rules = [ff.forall("x", popular.implies(ff.atom(torch.rand(5), "x")), p) for p in exponents]
    float(ff.KnowledgeBase(rules))
    assert backend.calls["reduction"] == 1 + launches + 1  # rules that are alike share a launch
    # Computing it for each of those would be one launch too, but over a third axis.
    assert backend.programs[0].rank == 2


@pytest.mark.parametrize("p", [1, 2, 3.5, 30, -2])
@pytest.mark.parametrize("given", ["tensor", "list", "dict"])
def test_weights_and_p_can_be_learnt(p, given):
    rules = dict(zip("abc", exclusions(torch.rand(8, 3), [(0, 1), (1, 2), (0, 0)]), strict=True))
    weights, p = (
        torch.tensor([0.5, 0.0, 1.0], requires_grad=True),
        torch.tensor(float(p), requires_grad=True),
    )
    spelt = {
        "tensor": weights,
        "list": [*weights[:2], 1],
        "dict": {"b": weights[1], "a": weights[0]},
    }
    base = ff.KnowledgeBase(rules, spelt[given], p)
    values = base.value, exact(torch.stack([*base.truths.values()]), weights, p).float()
    found, expected = [
        (v, *torch.autograd.grad(v, (weights, p), retain_graph=True)) for v in values
    ]
    torch.testing.assert_close(*[(v, by_w[:2], by_p) for v, by_w, by_p in (found, expected)])


@pytest.mark.parametrize("p", [1000, 1e25, math.inf])
def test_a_rule_of_weight_0_does_not_count_however_large_p_is(p):
    truths = torch.tensor([0.0, 0.9, 1.0], requires_grad=True)
    base = ff.KnowledgeBase([ff.atom(truth) for truth in truths], [0, 1, 3], p)
    assert float(base) == pytest.approx(0.9, abs=1e-3)
    assert torch.autograd.grad(base.value, truths)[0].tolist() == pytest.approx([0, 1, 0], abs=2e-3)


def test_a_false_rule_of_a_tiny_weight_still_counts():
    truths, weights = torch.tensor([1.0, 0.0], requires_grad=True), torch.tensor([1, 1e-18])
    value = ff.KnowledgeBase([ff.atom(truth) for truth in truths], weights, 10).value
    results = [
        (v, torch.autograd.grad(v, truths)) for v in (value, exact(truths, weights, 10).float())
    ]
    torch.testing.assert_close(*results)


def test_the_truths_lie_in_the_graph_of_the_value():
    table = torch.rand(8, 3, requires_grad=True)
    base = ff.KnowledgeBase(exclusions(table, [(0, 1), (1, 2)]), p=1)
    with torch.no_grad():
        assert not base.truths[0].requires_grad
    assert torch.autograd.grad(base.value, base.truths[1])[0].item() == pytest.approx(0.49995)


def test_it_prints_a_table_and_is_stored():
    a = ff.atom(torch.tensor([0.25, 0.75]), "x", name="A")
    base = ff.KnowledgeBase({"everybody": ff.forall("x", a), "one": ff.exists("x", a)}, {"one": 3})
    assert str(base).splitlines() == [
        "rule        truth  weight  formula",
        "everybody  0.4409       1  ∀x A(x)",
        "one        0.5591       3  ∃x A(x)",
        "all        0.5267",
    ]
    assert str(copy.deepcopy(base)) == str(pickle.loads(pickle.dumps(base))) == str(base)
    many = ff.KnowledgeBase([ff.atom(truth) for truth in torch.linspace(1, 0, 100)])
    assert str(many).splitlines()[1].startswith("99 ")
    assert "and 60 truer rules" in str(many)


RULE = ff.forall("x", ff.atom(torch.rand(3), "x"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({"a": RULE}, {"b": 1}), ValueError, "unknown rule 'b'"),
        (({"a": RULE}, {"a": -1}), ValueError, "not negative, but 'a' has -1"),
        (([RULE], torch.tensor([math.nan])), ValueError, "finite"),
        (([RULE], [0]), ValueError, "more than 0"),
        (([RULE], [1, 2]), ValueError, "as many weights"),
        (([RULE], ["1"]), TypeError, "one number"),
        (({"a": ff.atom(torch.rand(3), "x")},), ValueError, r"rule 'a' is open: \(x\)"),
        (([RULE.value],), TypeError, "rule 0 must be a formula"),
        ((RULE,), TypeError, "dict or a list"),
        (([],), ValueError, "at least one rule"),
        (([RULE], None, 0), ValueError, "other than 0"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ff.KnowledgeBase(*arguments)


def test_one_rules_backward_leaves_the_others_alone():
    a, b = torch.rand(4, requires_grad=True), torch.full((5,), math.nan, requires_grad=True)
    rules = [ff.forall("x", ff.atom(each, "x", check=False)) for each in (a, b, torch.rand(6))]
    first, second, constant = ff.KnowledgeBase(rules).truths.values()
    first *= 2
    first.backward()
    assert (a.grad.isfinite().all(), b.grad, constant.requires_grad) == (True, None, False)
    second.backward()
    assert b.grad.isnan().all()
