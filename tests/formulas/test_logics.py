"""Formulas in every logic and under every aggregator, against the definitions on the full grid."""

import copy
import math
import pickle
import random

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import fastfuzzy as ff
from fastfuzzy._formula import evaluate
from fastfuzzy._plan import planner
from fastfuzzy._runtime import executor
from tests.support import logics
from tests.support.formulas import on_each_streaming_backend
from tests.support.logics import (
    CONJUNCTIONS,
    METHODS,
    NEGATIONS,
    ROLES,
    MixedWorld,
    random_formula,
)

ops = ff.fuzzy_ops
BINARY = [pytest.param(role, op, id=repr(op)) for role, family in ROLES.items() for op in family]
LOG_PRODUCT = ops.AggregGeometricMean(stable=False)
UNSHIFTED = ff.Logic(
    and_op=ops.AndProd(False), or_op=ops.OrProbSum(False), implies_op=ops.ImpliesReichenbach(False)
)


@on_each_streaming_backend
@pytest.mark.parametrize("steps", [None, 4])
def test_random_formulas_in_mixed_logics(backend, steps):
    for seed in range(6 if backend.name == "triton" else 80):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        sizes = dict(zip("xyz", rng.sample([1, 2, 3, 8, 19], 3), strict=True))
        world = MixedWorld(sizes, backend.device, steps=steps)
        world.check_exactly(random_formula(world, rng, rng.randint(1, 3)))
    assert backend.name == "reference" or (backend.calls["reduction"] and backend.calls["gradient"])


@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
def test_random_formulas_pass_gradcheck_twice_over(backend):
    checked = 0
    for seed in range(40):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        world = MixedWorld({"x": 2, "y": 3}, backend.device)
        formula, _ = random_formula(world, rng, 2)
        task = evaluate.task_of(formula._bound)

        def value(*tensors, task=task):
            return executor.evaluate(*task._replace(tensors=tensors))[0][0]

        if value(*task.tensors).requires_grad:
            checked += torch.autograd.gradcheck(value, task.tensors)
            assert torch.autograd.gradgradcheck(value, task.tensors)
    assert checked > 30


@on_each_streaming_backend
@pytest.mark.parametrize(("role", "op"), BINARY)
@pytest.mark.parametrize("universal", [False, True])
def test_each_connective_at_its_kinks(backend, role, op, universal):
    world = MixedWorld({"x": 12, "y": 35}, backend.device, torch.float32, steps=4)
    body = world.join(role, op, world.atom("x"), world.atom("y"))
    world.check(world.quantify(universal, "xy", body, 2), planner.STREAMING)


@on_each_streaming_backend
@pytest.mark.parametrize("logic", ["lukasiewicz", "godel"])
def test_rounding_meets_the_kinks_where_the_classes_do(backend, logic):
    """Tenths are inexact, and the falsities of tiny truths all round to 1."""
    values = [0, 1e-12, 1e-9, *[tenths / 10 for tenths in range(1, 11)]]
    a, b, c = (backend.tensor(values) for _ in range(3))
    both, implies = {
        "lukasiewicz": (ops.AndLuk(), ops.ImpliesLuk()),
        "godel": (ops.AndMin(), ops.ImpliesGodel()),
    }[logic]
    body = ff.atom(a, "x").implies(ff.atom(b, "y") & ff.atom(c, "z"))
    found = ff.forall("x y z", body).under(logic).value
    expected = ff.pmean_error(implies(a[:, None, None], both(b[:, None], c)))
    gradients = [
        torch.autograd.grad(v, (a, b, c), materialize_grads=True) for v in (found, expected)
    ]
    torch.testing.assert_close(
        (found, gradients[0]), (expected, gradients[1]), atol=1e-7, rtol=1e-5
    )


@on_each_streaming_backend
@pytest.mark.parametrize(("role", "op"), BINARY)
@pytest.mark.parametrize("negated", [False, True])
def test_no_connective_drops_a_nan(backend, role, op, negated):
    a, b = (
        backend.tensor([math.nan] * 3 + [0, 0.5, 1]),
        backend.tensor([0, 0.5, 1] + [math.nan] * 3),
    )
    body = getattr(ff.atom(a, "x", check=False), METHODS[role])(ff.atom(b, "x", check=False))
    assert (~body if negated else body).under(ff.Logic(**{role: op})).value.isnan().all()


@on_each_streaming_backend
@pytest.mark.parametrize("op", logics.LIMITS, ids=repr)
@pytest.mark.parametrize("bound", ["x", "y"])
def test_each_aggregator_over_a_product_in_float32(backend, op, bound):
    """Backward must find the very extreme that forward did, however the products round."""
    world = MixedWorld({"x": 37, "y": 41}, backend.device, torch.float32)
    body = world.connect(
        "implies", world.connect("__and__", *map(world.atom, "xy")), world.atom("xy")
    )
    rule = world.aggregate(True, bound, body, op, world.guard("xy", 0.1))
    world.check(rule, planner.STREAMING)
    world.check((~rule[0], 1 - rule[1]), planner.STREAMING)


@on_each_streaming_backend
@pytest.mark.parametrize("op", [ops.AndMin(), ops.AndLuk(), ops.AndProd()], ids=repr)
@pytest.mark.parametrize("aggregator", [ops.AggregMin(), ops.AggregGeometricMean()], ids=repr)
def test_subformulas_of_any_logic_are_computed_ahead(backend, op, aggregator, monkeypatch):
    monkeypatch.setattr(planner, "_HOISTING_GROUNDINGS", 1)
    world = MixedWorld({"x": 9, "y": 11}, backend.device, steps=4)
    a, b = (world.join("and_op", op, world.atom(name), world.atom(name)) for name in "xy")
    body = world.join("or_op", ops.OrMax(), world.negate(NEGATIONS[0], a), b)
    rule = world.aggregate(True, "xy", body, aggregator, world.guard("xy"))
    assert "computed ahead: 2" in ff.explain(rule[0])
    world.check_exactly(rule)


def test_only_products_are_contracted():
    world = MixedWorld(dict.fromkeys("xyz", 9), "cpu")
    local = world.join("and_op", ops.AndMin(), world.atom("xy"), world.atom("xy"))
    for conjunction in CONJUNCTIONS:
        premise = world.join("and_op", conjunction, local, world.atom("yz"))
        rule = world.quantify(True, "xyz", world.connect("implies", premise, world.atom("xz")), 2)
        if isinstance(conjunction, ops.AndProd):
            world.check(rule, planner.CONTRACTION, 1e-11, 1e-9)
        else:
            with pytest.raises(ValueError, match="only the product connectives"):
                evaluate.value_of(rule[0]._bound, planner.CONTRACTION)


def test_an_inner_under_wins_and_the_original_is_left_alone():
    a, b, c = torch.rand(3, 20)
    inner = ff.atom(a, "x") & ff.atom(b, "x")
    whole = (inner.under("godel") | (inner & ff.atom(c, "x"))).under("lukasiewicz")
    expected = ops.OrLuk()(a.minimum(b), ops.AndLuk()(ops.AndLuk()(a, b), c))
    assert torch.equal(whole.value, expected)
    assert torch.equal(whole.under("product").value, expected)
    assert torch.equal(inner.value, inner.under("product").value)
    torch.testing.assert_close(inner.value, ff.and_prod(a, b))


def test_a_logic_reads_eps_when_it_is_applied(monkeypatch):
    both = ff.atom(torch.tensor(0.0)) & ff.atom(torch.tensor(1.0))
    monkeypatch.setattr(ops, "eps", 0.25)
    shifted = both.under(ff.Logic())
    monkeypatch.undo()
    assert float(shifted) == 0.25


def test_a_result_that_no_gradient_reaches_needs_none():
    a, b = torch.rand(5, requires_grad=True), torch.rand(5)
    rule = ff.forall("x", ff.atom(a, "x").implies(ff.atom(b, "x"))).under("godel")
    assert not rule.value.requires_grad


@on_each_streaming_backend
@pytest.mark.parametrize("spelling", ["signs", "iff"])
@pytest.mark.parametrize("logits", [[17.0], [-80.0] * 3, [80, -80, 17, -17, 0, 3, -0.5, 40] * 5])
def test_the_log_product_over_logits_is_the_cross_entropy(backend, spelling, logits):
    z = backend.tensor(logits)
    labels = (z.detach() < 0) ^ (torch.arange(len(z), device=z.device) % 4 == 3)
    if spelling == "signs":
        body = ff.atom(torch.where(labels, z, -z), "x", logits=True)
    else:
        body = ff.atom(z, "x", logits=True).iff(ff.atom(labels, "x")).under(UNSHIFTED)
    found = -ff.forall("x", body, aggregator=LOG_PRODUCT).value.log()
    expected = binary_cross_entropy_with_logits(z.double(), labels.double())
    torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=1e-6)
    gradients = [torch.autograd.grad(loss, z) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=2e-5, atol=1e-12)


@on_each_streaming_backend
def test_a_product_of_logits_does_not_underflow(backend):
    z = backend.tensor([-150.0, 2, 2, 2, 2, 2])
    body = (ff.atom(z, "x", logits=True) & ff.atom(z, "y", logits=True)).under(UNSHIFTED)
    found = -ff.forall("x y", body, aggregator=LOG_PRODUCT).value.log()
    expected = 2 * binary_cross_entropy_with_logits(z, torch.ones_like(z))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*[torch.autograd.grad(loss, z) for loss in (found, expected)])


@on_each_streaming_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logits_give_a_truth_and_a_falsity_with_all_their_digits(backend, dtype):
    z = backend.tensor([-math.inf, -60, -17, -1, 0, 1, 17, 60, math.inf], dtype)
    atom, exact = ff.atom(z, "x", logits=True), z.detach().double()
    slope = exact.sigmoid() * (-exact).sigmoid()
    close = {"rtol": 1e-5 if dtype == torch.float32 else 1e-13, "atol": 0}
    for formula, sign in ((atom, 1), (~atom, -1)):
        torch.testing.assert_close(formula.value.double(), (sign * exact).sigmoid(), **close)
        (gradient,) = torch.autograd.grad(formula.value.sum(), z)
        torch.testing.assert_close(gradient.double(), sign * slope, **close)


@pytest.mark.parametrize("strategy", [planner.STREAMING, planner.CONTRACTION])
def test_logits_under_either_strategy(strategy):
    z = (4 * torch.randn(11, 11, dtype=torch.float64)).requires_grad_()

    def transitivity(tensor, **options):
        xy, yz, xz = (ff.atom(tensor, names, **options) for names in ("x y", "y z", "x z"))
        value = evaluate.value_of(ff.forall("x y z", (xy & yz).implies(xz))._bound, strategy)
        return value, torch.autograd.grad(value, z)

    torch.testing.assert_close(transitivity(z, logits=True), transitivity(z.sigmoid()))


class Hamacher(ops.BinaryConnectiveOperator):
    __hash__ = None

    def __call__(self, x, y):
        assert x.shape == y.shape
        return x * y / (x + y - x * y)


class SoftMinimum(ops.AggregationOperator):
    def __call__(self, xs, dim=None, keepdim=False, mask=None):
        weights = (-xs).exp() * (1 if mask is None else mask)
        return (weights * xs).sum(dim) / weights.sum(dim).clamp_min(1e-9)


def with_own_operators(a, b, guard):
    body = (ff.atom(a, "x") & ~ff.atom(b, "y x")).under(ff.Logic(and_op=Hamacher()))
    inner = ff.forall("y", body, where=ff.atom(guard, "y x"), aggregator=SoftMinimum())
    return ff.exists("x", ~inner)


def test_the_users_own_operators_run_unfused():
    a, b = torch.rand(4, requires_grad=True), torch.rand(3, 4, requires_grad=True)
    guard = torch.tensor([[False, True, True, True]] * 2 + [[False] * 4])
    rule = with_own_operators(a, b, guard)
    inner = SoftMinimum()(Hamacher()(a.expand(3, 4), 1 - b), 0, mask=guard)
    expected = ff.pmean(1 - inner.where(guard.any(0), 1))
    torch.testing.assert_close(rule.value, expected)
    torch.testing.assert_close(*[torch.autograd.grad(v, (a, b)) for v in (rule.value, expected)])
    assert "Hamacher is not fused, since it is not a stock operator" in ff.explain(rule)
    assert "SoftMinimum is not fused" in ff.explain(rule)
    assert float(pickle.loads(pickle.dumps(rule))) == float(rule)


def test_a_subclass_is_the_users_own_only_if_it_has_its_own_call():
    class Renamed(ops.AndLuk):
        pass

    class Changed(ops.AndLuk):
        def __call__(self, x, y):
            return x[:1]

    both = ff.atom(torch.rand(3), "x") & ff.atom(torch.rand(3), "x")
    assert "not fused" not in ff.explain(both.under(ff.Logic(and_op=Renamed())))
    with pytest.raises(ValueError, match=r"must return a tensor of shape \(3,\), not \(1,\)"):
        _ = both.under(ff.Logic(and_op=Changed())).value


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_copies_keep_their_logic_aggregator_logits_and_names(duplicate):
    a, b = ff.atom(torch.randn(5), "x", logits=True, name="A"), ff.atom(torch.rand(5), "x")
    rule = ff.forall("x", a.iff(b).under("lukasiewicz") | a, aggregator=ops.AggregPMean(3))
    twin, logic = duplicate(rule), ff.Logic(or_op=ops.OrMax())
    assert (str(twin), float(twin)) == (str(rule), float(rule))
    assert float(twin.under(duplicate(logic))) == float(rule.under(logic)) != float(rule)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"and_op": ops.OrLuk()}, r"and_op must be .*AndProd, AndMin, AndLuk.*not OrLuk\(\)"),
        ({"not_op": ops.AndMin()}, "not_op must be .*NotStandard"),
        ({"or_op": ops.NotStandard()}, "or_op must be"),
        ({"implies_op": ops.Equiv(ops.AndMin(), ops.ImpliesGodel())}, "implies_op must be"),
        ({"and_op": ops.AndMin}, "must be an instance"),
        ({"and_op": ops.AggregMin()}, "and_op must be"),
        ({"and_op": torch.minimum}, "and_op must be"),
    ],
)
def test_a_wrong_operator_for_a_role_is_refused(options, message):
    with pytest.raises(TypeError, match=message):
        ff.Logic(**options)


def test_other_mistakes_are_refused_at_the_call():
    a = ff.atom(torch.rand(3), "x")
    with pytest.raises(
        ValueError, match=r"no logic 'goedel'.*product, probability, lukasiewicz, godel"
    ):
        a.under("goedel")
    with pytest.raises(TypeError, match="a Logic or the name of one"):
        a.under(ops.AndMin())
    for wrong in (ops.AndMin(), ops.AggregMin, "min"):
        with pytest.raises(TypeError, match="aggregator must be an instance"):
            ff.forall("x", a, aggregator=wrong)
    with pytest.raises(ValueError, match="replaces p, but p=3"):
        ff.exists("x", a, 3, aggregator=ops.AggregMax())
    with pytest.raises(ValueError, match="other than 0"):
        ff.exists("x", a, aggregator=ops.AggregPMean(0))
    with pytest.raises(TypeError, match="logits must be numbers"):
        ff.atom(torch.tensor([True]), "x", logits=True)
    with pytest.raises(TypeError, match="name must be a string"):
        ff.atom(torch.rand(3), "x", name=3)


def test_an_aggregators_p_can_be_learnt():
    a, p = torch.rand(9), torch.tensor(3.0, requires_grad=True)
    found = ff.forall("x", ff.atom(a, "x"), aggregator=ops.AggregPMean(p)).value
    torch.testing.assert_close(*[torch.autograd.grad(v, p) for v in (found, ff.pmean(a, p))])


def mixed_rule(z, aggregator):
    xy, yz, xz = (ff.atom(z, names, logits=True) for names in ("x y", "y z", "x z"))
    logic = ff.Logic(and_op=ops.AndProd(), implies_op=ops.ImpliesGoguen())
    body = (xy & yz).implies((xz | xy.negated()).under("godel"))
    return ff.forall("x y z", body, aggregator=aggregator).under(logic).value


@pytest.mark.parametrize("aggregator", [ops.AggregMin(), ops.AggregGeometricMean()], ids=repr)
@pytest.mark.parametrize("mode", ["compile", "dynamic", "grad", "vmap", "jacfwd"])
def test_torchs_modes(aggregator, mode):
    z = torch.randn(6, 6, requires_grad=True)

    def rule(z):
        return mixed_rule(z, aggregator)

    (expected,) = torch.autograd.grad(rule(z), z)
    if mode in ("compile", "dynamic"):
        torch.compiler.reset()
        compiled = torch.compile(
            rule, backend="aot_eager", fullgraph=True, dynamic=mode == "dynamic"
        )
        (found,) = torch.autograd.grad(compiled(z), z)
    elif mode == "vmap":
        found = torch.vmap(torch.func.grad(rule))(torch.stack([-z, z]))[1]
    else:
        found = getattr(torch.func, mode)(rule)(z)
    torch.testing.assert_close(found, expected)


@on_each_streaming_backend
@pytest.mark.parametrize("aggregator", [ops.AggregMin(), ops.AggregPMeanError(math.inf)], ids=repr)
@pytest.mark.parametrize("method", ["__and__", "__or__"])
def test_swapped_operands_tie(backend, aggregator, method):
    pairs = backend.tensor(torch.rand(200, 2))
    body = getattr(ff.atom(pairs, "x y"), method)(ff.atom(pairs.detach().flip(1), "x y"))
    (gradient,) = torch.autograd.grad(
        ff.forall("y", body, aggregator=aggregator).value.sum(), pairs
    )
    assert gradient.all()


@on_each_streaming_backend
def test_an_infinite_p_finds_the_worst_of_a_nearly_satisfied_rule(backend):
    x = backend.tensor([0.9999, 0.99995, 1.0])
    atom = ff.atom(x, "x")
    (gradient,) = torch.autograd.grad(ff.forall("x", atom | atom | atom, p=math.inf).value, x)
    assert gradient.nonzero().tolist() == [[0]]


@on_each_streaming_backend
def test_godels_connectives_tell_confident_logits_apart(backend):
    z = backend.tensor([20.0, 30.0])
    both = ff.atom(z[:1], "x", logits=True) & ff.atom(z[1:], "x", logits=True)
    loss = -ff.forall("x", ~both, aggregator=LOG_PRODUCT).under("godel").value.log()
    assert torch.autograd.grad(loss, z)[0].tolist() == pytest.approx([1, 0], abs=1e-5)


def test_a_mean_over_products_is_contracted():
    world = MixedWorld(dict.fromkeys("xyz", 9), "cpu", steps=2)
    premise = world.connect("__and__", world.atom("xy"), world.atom("yz"))
    body = world.connect("implies", premise, world.atom("xz"))
    world.check(
        world.aggregate(True, "xy", body, ops.AggregMean()), planner.CONTRACTION, 1e-11, 1e-9
    )


def test_double_backward_through_a_minimum_of_an_inner_quantifier():
    def rule(u):
        return ff.forall(
            "x", ff.exists("y", ff.atom(u, "y") & ff.atom(u, "x")), aggregator=ops.AggregMin()
        ).value

    u = torch.rand(5, requires_grad=True)
    found = torch.autograd.functional.hessian(rule, u)
    torch.testing.assert_close(found, torch.func.jacfwd(torch.func.jacfwd(rule))(u))
