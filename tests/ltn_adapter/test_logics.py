"""Under the patch every stock operator fuses, and gives what LTNtorch does."""

import pytest
import torch

import fastfuzzy as ff
from tests.support.both_ways import assert_alike, assert_same

ltn = pytest.importorskip("ltn")
ops = ltn.fuzzy_ops

BINARY = [
    *[ops.AndMin(), ops.AndLuk(), ops.OrMax(), ops.OrLuk(), ops.ImpliesKleeneDienes()],
    *[ops.ImpliesGodel(), ops.ImpliesLuk(), ops.ImpliesGoguen(), ff.fuzzy_ops.AndLuk()],
    *[ops.Equiv(ops.AndLuk(), ops.ImpliesLuk()), ops.Equiv(ops.AndMin(), ops.ImpliesGoguen())],
]
AGGREGATORS = [
    *[ops.AggregMin(), ops.AggregMean(), ops.AggregPMean(3), ops.AggregPMeanError(3)],
    *[ff.fuzzy_ops.AggregMax(), ff.fuzzy_ops.AggregGeometricMean()],
]
And, Forall = ltn.Connective(ops.AndProd()), ltn.Quantifier(ops.AggregPMeanError(), "f")
on_the_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))


def world(steps=4, dtype=torch.float32):
    """Two variables, a truth of each, and the tensors behind those."""
    truths = [(torch.rand(size) * steps).round().div(steps) for size in (9, 13)]
    leaves = [each.to(dtype).requires_grad_() for each in truths]
    pairs = list(zip("xy", leaves, strict=True))
    variables = [ltn.Variable(name, torch.arange(len(leaf))) for name, leaf in pairs]
    return variables, [ltn.LTNObject(leaf, [name]) for name, leaf in pairs], leaves


def outcome(result, leaves):
    return result.value, torch.autograd.grad(result.value.sum(), leaves, allow_unused=True)


def assert_one_launch_each_way(backend, program):
    backend.calls.clear()
    with ff.patch_ltn():
        program()
    assert backend.calls == {"reduction": 1, "gradient": 1}


@on_the_cpu
@pytest.mark.parametrize("op", BINARY, ids=repr)
@pytest.mark.parametrize("negation", [ops.NotStandard(), ops.NotGodel()], ids=repr)
def test_each_connective(backend, op, negation):
    def program(dtype=torch.float32):
        torch.manual_seed(0)
        variables, (a, b), leaves = world(dtype=dtype)
        body = And(ltn.Connective(op)(a, b), ltn.Connective(negation)(a))
        return outcome(Forall(variables, body), leaves)

    # In float32, LTNtorch's own rounding is up to 2e-4 of a small gradient here.
    exact_value, exact_gradients = program(torch.float64)
    with ff.patch_ltn():
        value, gradients = program()
    assert_alike(value, exact_value.float(), terms=1)  # it is 1 less a mean of errors
    assert_alike(gradients, [each if each is None else each.float() for each in exact_gradients])
    assert_one_launch_each_way(backend, program)


@on_the_cpu
@pytest.mark.parametrize("op", AGGREGATORS, ids=repr)
@pytest.mark.parametrize("kind", "fe")
@pytest.mark.parametrize("guarded", [False, True])
def test_each_aggregator_for_either_quantifier(backend, op, kind, guarded):
    def program(is_separable=False):
        (x, y), (a, b), leaves = world(steps=1000)
        guard = ([x, y], lambda x, y: y.value < x.value) if guarded else ()  # none for x = 0
        body = And(a, b) if is_separable else And(And(a, b), b)
        result = ltn.Quantifier(op, kind)(y, body, *guard)
        return result.value, torch.autograd.grad(result.value[1:].sum(), leaves[0])[0][1:]

    assert_same(program, atol=1e-6, rtol=1e-5)
    assert_same(lambda: program(is_separable=True), atol=1e-6, rtol=1e-5)  # an extreme moves in
    assert_one_launch_each_way(backend, program)


def test_godels_negation_needs_no_gradient():
    def program():
        _, (a, _), _ = world()
        return ltn.Connective(ops.NotGodel())(a).value.numpy()

    assert_same(program)


@pytest.mark.parametrize("masked", [False, True])
def test_the_minimum_alone(masked):
    def program():
        x = torch.rand(3, 9000, requires_grad=True)
        result = ops.AggregMin()(x, 1, mask=x > 0.5 if masked else None)
        return result, torch.autograd.grad(result.sum(), x)

    assert_same(program)


def test_a_logic_takes_ltntorchs_operators():
    a, b = torch.rand(2, 5)
    rule = ff.forall("x", ff.atom(a, "x") | ff.atom(b, "x"), aggregator=ops.AggregMin())
    rule = rule.under(ff.Logic(or_op=ops.OrLuk()))
    assert "not fused" not in ff.explain(rule)
    assert rule.value == (a + b).clamp_max(1).min()


class Einstein(ops.BinaryConnectiveOperator):
    def __call__(self, x, y):
        return (x + y) / (1 + x * y)


class Median(ops.AggregationOperator):
    def __call__(self, xs, dim=None):
        return xs.median()


def test_explain_says_what_was_fused_and_what_was_not():
    def program():
        variables, (a, b), leaves = world()
        return outcome(Forall(variables, And(ltn.Connective(Einstein())(a, b), a)), leaves)

    assert_same(program)
    with ff.patch_ltn():
        variables, (a, b), _ = world()
        fused = Forall(variables, ltn.Connective(ops.OrLuk())(a, b))
        own = Forall(variables, And(ltn.Connective(Einstein())(a, b), a))
        median = ltn.Quantifier(Median(), "f")(variables, And(a, b))
    assert "streaming" in ff.explain(fused)
    assert "not fused" not in ff.explain(fused)
    assert ff.explain(own).startswith(
        "Einstein is not fused, since it is not a stock operator\n"
        "  grid: x=9, y=13; groundings: 117\n"
    )
    assert "streaming" in ff.explain(own)
    assert "Median is not fused" in ff.explain(median)
