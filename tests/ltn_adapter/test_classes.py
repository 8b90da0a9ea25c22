"""LTNtorch as a second oracle, and as the host of our classes."""

import inspect

import pytest
import torch

from fastfuzzy import fuzzy_ops as ops
from tests.support.oracle import assert_gradient, assert_value, random_mask, uniform, wide

ltn = pytest.importorskip("ltn")
theirs = ltn.fuzzy_ops

PUBLIC = [n for n, v in vars(theirs).items() if not n.startswith("_") and not inspect.ismodule(v)]
CLASSES = [n for n in PUBLIC if inspect.isclass(getattr(theirs, n)) and n != "LTNObject"]
CONCRETE = [name for name in CLASSES if not name.endswith("Operator")]
BINARY = [name for name in CONCRETE if name.startswith(("And", "Or", "Implies", "Equiv"))]


def build(module, name, **options):
    if name == "Equiv":
        return module.Equiv(
            *[build(module, n, **options) for n in ("AndProd", "ImpliesReichenbach")]
        )
    accepted = inspect.signature(getattr(theirs, name)).parameters
    return getattr(module, name)(**{k: v for k, v in options.items() if k in accepted})


def parameters(function):
    return [
        (p.name, p.kind, repr(p.default)) for p in inspect.signature(function).parameters.values()
    ]


def compare(backend, ours, oracle, *inputs):
    twins = [wide(tensor).requires_grad_() for tensor in inputs]
    actual, expected = ours(*inputs), oracle(*twins)
    assert actual.shape == expected.shape
    assert_value(backend, actual, expected)
    assert actual.requires_grad == expected.requires_grad
    if expected.requires_grad:
        found = torch.autograd.grad(actual.sum(), inputs, materialize_grads=True)
        wanted = torch.autograd.grad(expected.sum(), twins, materialize_grads=True)
        for pair in zip(found, wanted, strict=True):
            assert_gradient(backend, *pair)


def test_public_names():
    aggregators = ["AggregMax", "AggregGeometricMean", "AggregSum", "AggregProd", "AggregProbSum"]
    connectives = ["AndYager", "OrYager", "AndHamacher", "OrHamacher", "ImpliesSigmoidal"]
    assert set(ops.__all__) == {*PUBLIC, *aggregators, *connectives}
    assert ops.eps == theirs.eps
    for name in ("pi_0", "pi_1", "check_values", "check_mask"):
        assert parameters(getattr(ops, name)) == parameters(getattr(theirs, name))


@pytest.mark.parametrize("name", CONCRETE)
def test_signatures_attributes_reprs_and_bases(name):
    ours, original = getattr(ops, name), getattr(theirs, name)
    assert parameters(ours) == parameters(original)
    assert parameters(ours.__call__) == parameters(original.__call__)
    assert issubclass(ours, original.__base__)
    for options in ({}, {"p": 2.5, "stable": False}, {"p": torch.tensor(3.0)}):
        a, b = build(ops, name, **options), build(theirs, name, **options)
        assert (repr(a), str(a), repr(vars(a))) == (repr(b), str(b), repr(vars(b)))


@pytest.mark.may_fall_back
@pytest.mark.parametrize("name", BINARY)
def test_connectives_agree(backend, name):
    # Quarters fall on the ties and kinks.
    values = torch.cat([torch.arange(1, 5) / 4, torch.rand(4)])
    x, y = backend.tensor(values[:, None], torch.float64), backend.tensor(values, torch.float64)
    for stable in (True, False):
        compare(backend, build(ops, name, stable=stable), build(theirs, name, stable=stable), x, y)


@pytest.mark.parametrize("name", ["NotStandard", "NotGodel"])
@pytest.mark.may_fall_back
def test_negations_agree(backend, name):
    compare(backend, build(ops, name), build(theirs, name), backend.tensor([0, 0.3, 1]))


@pytest.mark.may_fall_back
@pytest.mark.parametrize("name", ["AggregMin", "AggregMean", "AggregPMean", "AggregPMeanError"])
def test_aggregators_agree(backend, name):
    x, mask = uniform(backend, 3, 20, 2, dtype=torch.float64), random_mask(backend, 3, 20, 2)
    cases = [
        (2, True, None, None),
        (0.5, False, 1, mask),
        (7, True, (0, 1), mask),
        (-2, True, 2, None),
    ]
    for p, stable, dim, mask in cases:

        def using(module, p=p, stable=stable, dim=dim, mask=mask):
            op = build(module, name, p=p, stable=stable)
            return lambda x: op(x, dim, True, None if mask is None else mask.to(x.device))

        compare(backend, using(ops), using(theirs), x)


def knowledge_base(module, points, weights):
    forall = ltn.Quantifier(module.AggregPMeanError(p=2), "f")
    exists = ltn.Quantifier(module.AggregPMean(p=2), "e")
    negation, conjunction = ltn.Connective(module.NotStandard()), ltn.Connective(module.AndProd())
    implies = ltn.Connective(module.ImpliesReichenbach())
    x, y = ltn.Variable("x", points[:4]), ltn.Variable("y", points[4:])
    good = ltn.Predicate(func=lambda a: (a * weights).sum(1).sigmoid())
    near = ltn.Predicate(func=lambda a, b: (-((a - b) * weights).square().sum(1)).exp())
    # The last x has no larger y, so one row of this guard is empty.
    guard = {"cond_vars": [x, y], "cond_fn": lambda x, y: x.value[:, 0] < y.value[:, 0]}
    return module.SatAgg()(
        forall([x, y], implies(conjunction(good(x), near(x, y)), good(y))),
        forall(x, exists(y, negation(near(x, y)), p=6)),
        forall(x, forall(y, near(x, y), **guard)),
        forall([x, y], near(x, y), **guard),
    )


def test_knowledge_base_in_ltntorch(backend, monkeypatch):
    monkeypatch.setattr(ltn, "device", backend.device)
    points = uniform(backend, 9, 2).detach()  # predicates give float32 whatever they take
    points[3, 0] = 1.5
    weights = uniform(backend, 2)
    actual, expected = (knowledge_base(module, points, weights) for module in (ops, theirs))
    assert_value(backend, actual.float(), expected)
    assert_gradient(backend, *[torch.autograd.grad(r, weights)[0] for r in (actual, expected)])


@pytest.mark.parametrize(("quantifier", "expected"), [("f", 1), ("e", 0)])
def test_quantifier_settles_an_empty_guard(backend, monkeypatch, quantifier, expected):
    monkeypatch.setattr(ltn, "device", backend.device)
    x = ltn.Variable("x", uniform(backend, 3, 1).detach())
    formula = ltn.Predicate(func=lambda a: a[:, 0])(x)
    quantify = ltn.Quantifier(ops.AggregPMeanError(), quantifier)
    assert quantify(x, formula, cond_vars=[x], cond_fn=lambda x: x.value > 2).value == expected


def test_each_satagg_takes_the_others_aggregators():
    values = torch.tensor([0.25, 0.75])
    assert theirs.SatAgg(ops.AggregMax())(*values) == 0.75
    assert ops.SatAgg(theirs.AggregMin())(*values) == 0.25
