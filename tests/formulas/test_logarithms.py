"""`log_value`, log atoms and softmax atoms. test_against_mpmath.py has the random formulas."""

import copy
import math
import pickle

import pytest
import torch

import fastfuzzy as ff
from tests.support import additions
from tests.support.formulas import on_each_streaming_backend

ops = ff.fuzzy_ops
AGGREGATORS = [
    *(ops.AggregSum(), ops.AggregProd(), ops.AggregProbSum(), ops.AggregMax(), ops.AggregMin()),
    *(ops.AggregMean(), ops.AggregPMean(3, False), ops.AggregPMeanError(2.5, False)),
    *(ops.AggregGeometricMean(False), ops.AggregPMeanError()),
]


def assert_same(found, expected, leaves, tolerance=1e-5):
    torch.testing.assert_close(found.double(), expected.double(), rtol=tolerance, atol=0)
    ours, theirs = [torch.autograd.grad(each.sum(), leaves) for each in (found, expected)]
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * other.abs().max().item())


@on_each_streaming_backend
def test_logltn_on_logits_of_scale_30(backend):
    a, b = (
        backend.tensor(30 * torch.randn(40, 5) - 60),
        backend.tensor(30 * torch.randn(40, 5) - 60),
    )
    either = ff.connective(lambda u, v, p: ((u**p + v**p) / 2) ** (1 / p), "or", p=2)
    logic = ff.Logic(and_op=ops.AndProd(False), or_op=either)
    first, second = ff.atom(a, "x y", logits=True), ff.atom(b, "x y", logits=True)
    some = ff.exists("y", first & second | second, aggregator=ops.AggregPMean(4, False))
    rule = ff.forall("x", some, aggregator=ops.AggregGeometricMean(False)).under(logic)
    u, v = [torch.nn.functional.logsigmoid(each.double()) for each in (a, b)]
    body = (torch.logaddexp(2 * (u + v), 2 * v) - math.log(2)) / 2
    assert_same(rule.log_value, (((4 * body).logsumexp(1) - math.log(5)) / 4).mean(), [a, b])


@on_each_streaming_backend
@pytest.mark.parametrize("aggregator", AGGREGATORS, ids=repr)
@pytest.mark.parametrize("kind", ["plain", "log"])
def test_a_truth_of_0_gives_minus_infinity_and_zeros(backend, aggregator, kind):
    truths = torch.tensor([[0, 0, 0], [1, 1, 1], [0, 1, 0.5]])
    table = backend.tensor(truths.log() if kind == "log" else truths)
    atom = ff.atom(table, "x y", log=kind == "log")
    rule = ff.exists("y", atom & (atom | atom), aggregator=aggregator).under("probability")
    for formula in (rule, ~rule):
        found = formula.log_value
        torch.testing.assert_close(found.exp(), formula.value.clamp_min(0), atol=1e-6, rtol=1e-5)
        (gradient,) = torch.autograd.grad(found, table, torch.ones_like(found))
        assert gradient.isfinite().all()
        assert not gradient[found == -math.inf].any()
    assert rule.log_value[0] == -math.inf


@on_each_streaming_backend
@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("aggregator", AGGREGATORS, ids=repr)
@pytest.mark.parametrize("side", ["value", "log_value"])
def test_two_derivatives(backend, aggregator, side):
    where = ff.atom(torch.tensor([[1, 1, 0], [1, 1, 1]], device=backend.device).bool(), "x y")

    def function(z, logs):
        body = ff.atom(z, "x y", logits="y") & ~ff.atom(logs, "y", log=True)
        some = ff.exists("y", body, where=where, aggregator=aggregator)
        return getattr((~some | ff.atom(logs[0], log=True)).under("probability"), side)

    tensors = [backend.tensor(t, torch.float64) for t in (torch.randn(2, 3), -0.1 - torch.rand(3))]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@on_each_streaming_backend
@pytest.mark.parametrize("guard", ["mask", "relation"])
def test_a_learnt_p(backend, guard):
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]], device=backend.device).bool()
    where = (
        ff.atom(mask, "x y") if guard == "mask" else ff.relation(mask.nonzero().T, "x y", (2, 3))
    )

    def function(z, p):
        some = ff.exists(
            "y", ff.atom(z, "x y", logits=True), where=where, aggregator=ops.AggregPMean(p, False)
        )
        return ff.forall("x", some, aggregator=ops.AggregPMeanError(p, False)).log_value

    tensors = backend.tensor(torch.randn(2, 3), torch.float64), backend.tensor(2.5, torch.float64)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)


@on_each_streaming_backend
@pytest.mark.parametrize("shape", [(1, 100_000), (3000, 7), (5, 1001)], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.slow_when_interpreted
def test_the_log_of_a_long_sum(backend, shape, dim):
    logs = backend.tensor(-200 - 30 * torch.rand(shape))
    rule = ff.exists("xy"[dim], ff.atom(logs, "x y", log=True), aggregator=ops.AggregSum())
    assert_same(rule.log_value, logs.double().logsumexp(dim), [logs])


@on_each_streaming_backend
def test_a_nan_is_hidden_by_a_guard_and_by_nothing_else(backend):
    logs = backend.tensor([[-1, math.nan, -2], [-1, math.nan, -2]])
    where = ff.atom(torch.tensor([[1, 0, 1], [1, 1, 1]], device=backend.device).bool(), "x y")
    for aggregator in AGGREGATORS:
        atom = ff.atom(logs, "x y", log=True, check=False)
        found = ff.exists("y", atom, where=where, aggregator=aggregator).log_value
        assert found.isnan().tolist() == [False, True]
        assert torch.autograd.grad(found[0], logs)[0][0].isfinite().all()


@on_each_streaming_backend
def test_a_softmax_falsity_is_the_sum_of_the_other_classes(backend):
    logits = backend.tensor([[40.0, 0, -math.inf], [1000, 800, 800]])
    atom = ff.atom(logits, "x d", logits="d")
    assert atom.loss[0, 0].item() == pytest.approx(math.exp(-40), rel=1e-5)
    assert atom.value[0].tolist() == pytest.approx([1, math.exp(-40), 0], rel=1e-5)
    assert (~atom).log_value[1, 0].item() == pytest.approx(math.log(2) - 200)
    (gradient,) = torch.autograd.grad((~atom).log_value[1, 0], logits)
    assert gradient.flatten().tolist() == pytest.approx([0, 0, 0, -1, 0.5, 0.5], abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_softmax_may_be_renamed_and_read_at_terms(dtype):
    logits, label = torch.randn(4, 4).to(dtype), torch.tensor([2, 0, 3, 3])
    atom, expected = (
        ff.atom(logits, "d x", logits="d", name="P"),
        logits.float().log_softmax(0).to(dtype),
    )
    assert str(atom("a b")) == "P(a,b)"
    torch.testing.assert_close(atom("x x").log_value, expected.diagonal())
    picked = ff.rule("P(label(x), x)", P=atom, label=label)
    assert str(picked) == "P(label(x),x)"
    torch.testing.assert_close(picked.log_value, expected[label, torch.arange(4)])
    torch.testing.assert_close(copy.deepcopy(picked).value, picked.log_value.exp())


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_predicate_with_a_softmax(as_text, is_sparse):
    model, calls = torch.nn.Bilinear(2, 2, 3), []
    people, pairs = 40 * torch.randn(5, 2), torch.tensor([[0, 1, 4], [1, 3, 4]])
    model.register_forward_hook(lambda _, arguments, __: calls.append(len(arguments[0])))
    kind, product = ff.predicate(model, people, people, logits="softmax"), ops.AggregProd()
    mask = torch.zeros(5, 5).bool().index_put((*pairs,), torch.tensor(True))
    edge = ff.relation(pairs, "x y", 5) if is_sparse else ff.atom(mask, "x y")
    if as_text:
        theory = ff.Theory(
            ["forall[prod] x, y, d where edge(x, y): Kind(x, y, d)"], aggregator=product
        )
        whole = theory(edge=edge, Kind=kind)
    else:
        whole = ff.forall("x y d", ff.atom(kind, "x y d"), where=edge, aggregator=product)
    found, _ = whole.log_value, whole.value
    assert calls == [3 if is_sparse else 25]
    assert_same(found, model(*people[pairs]).log_softmax(-1).sum(), [model.weight], 1e-4)


@on_each_streaming_backend
@pytest.mark.parametrize("logic", ["product", "probability"])
def test_clauses(backend, logic):
    logits = backend.tensor(30 * torch.randn(6, 4))
    clauses = ff.Clauses([[1, -2], [3], [-1, 2, 4]]).to(backend.device)
    found = clauses(ff.atom(logits, "x l", logits=True), "l").under(logic)
    a, b, c, d = [ff.atom(logits[:, n], "x", logits=True) for n in range(4)]
    if logic == "probability":
        expected = [each.under(logic).log_value for each in (a | ~b, c, ~a | b | d)]
        torch.testing.assert_close(found.log_value, torch.stack(expected, 1))
    falsities = (~found).log_value.exp()
    torch.testing.assert_close(falsities, found.loss, rtol=1e-4, atol=1e-37)


def transitivity(table):
    r = ff.atom(table, "x y")
    return ff.forall("x y z", (r & r("y z")).implies(r("x z")))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_an_ordinary_mean_keeps_its_plan_and_a_false_one_its_digits(backend):
    table = torch.rand(200, 200, requires_grad=True)
    assert_same(transitivity(table).log_value, transitivity(table.double()).value.log(), [table])
    assert not any(step.op == "log_or" for each in backend.programs for step in each.steps)
    logs = torch.tensor([-300.0, -301.0], requires_grad=True)
    found = ff.forall("x", ff.atom(logs, "x", log=True)).log_value
    assert_same(found, logs.double().logsumexp(0) + math.log(0.9999 / 2), [logs])


@pytest.mark.parametrize("aggregator", [None, *AGGREGATORS], ids=repr)
@pytest.mark.parametrize("weights", [None, [1, 0, 2.5, 1], "learnt"])
def test_a_theory(aggregator, weights):
    rules = [
        "forall[prod] x: A(x)",
        "B(0) & B(1)",
        "forall[prod] x: B(x)",
        "forall[prod] x: A(x) | B(x)",
    ]
    tables = {name: (0.3 * torch.rand(3, dtype=torch.float64)).requires_grad_() for name in "AB"}
    leaves = [*tables.values()]
    if weights == "learnt":
        leaves.append(weights := torch.rand(4, dtype=torch.float64).add(0.5).requires_grad_())
    theory = ff.Theory(rules, weights, logic="probability", aggregator=aggregator)
    found, expected = theory(**tables).log_value, theory(**tables).value.log()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *[torch.autograd.grad(v, leaves, materialize_grads=True) for v in (found, expected)]
    )


@on_each_streaming_backend
def test_a_theory_and_a_knowledge_base_whose_values_underflow(backend):
    logs = backend.tensor([-300.0, -301.0, -250.0])
    atom = ff.atom(logs, "x", log=True)
    result = ff.Theory(["forall[prod] x: A(x)", "A(0)"], [3, 1])(A=atom)
    base = ff.KnowledgeBase(result.rules, [3, 1])
    for whole in (result, base):
        assert whole.log_value is whole.log_value
        terms = torch.stack([logs.double().sum() + math.log(3), logs.double()[0]])
        assert_same(whole.log_value, terms.logsumexp(0) + math.log(0.9999 / 4), [logs])


def test_an_operator_of_the_users_own_runs_once_for_a_theory():
    calls = []

    class Least(ops.AggregationOperator):
        def __call__(self, xs, dim):
            calls.append(dim)
            return xs.amin(dim)

    result = ff.Theory(["forall x: A(x)"], forall=Least())(A=torch.tensor([0.01, 0.5]))
    assert (result.log_value.item(), len(calls)) == (pytest.approx(math.log(0.009999), abs=1e-4), 1)


def test_a_symbol_that_changed_since_the_call_is_reported():
    result = ff.Theory(["forall[prod] x: A(x)"])(A=(table := torch.rand(30)))
    table.mul_(0.5)
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = result.log_value


def test_mistakes_are_named():
    table = torch.rand(2, 3)
    with pytest.raises(ValueError, match="logarithms must be at most 0, but one is 0"):
        ff.atom(table, "x d", log=True)
    with pytest.raises(ValueError, match="either logits or logarithms"):
        ff.atom(table, "x d", log=True, logits=True)
    with pytest.raises(ValueError, match=r"logits='softmax' must name the one axis.*\(x, d\)"):
        ff.atom(table, "x d", logits="softmax")
    scalar = ff.predicate(lambda x: x.float(), 3, logits="softmax")
    with pytest.raises(ValueError, match="only one logit for each row"):
        _ = ff.atom(scalar, "x").value
    with pytest.raises(ValueError, match="only one logit for each row"):
        ff.Theory(["forall x: P(x)"])(P=scalar)


@pytest.mark.parametrize(
    ("logic", "remedy"), [("product", "'probability'"), ("probability", "Minimise -log_value")]
)
def test_diagnose_names_a_gradient_that_vanishes_with_depth(logic, remedy):
    logits, total = additions.data(15, 4)
    digit = ff.atom(logits.softmax(-1).requires_grad_(), "i number k d")
    text = additions.nested(15, "p=2" if logic == "product" else "sum")
    report = ff.diagnose(ff.rule(f"forall i: {text}", Digit=digit, total=total).under(logic))
    assert report.vanishing
    assert "Vanishing with depth" in report.advice
    assert remedy in report.advice
    assert ("shift" in report.advice) == (logic == "product")
    assert "depth" not in ff.diagnose(transitivity(torch.rand(5, 5))).advice


@on_each_streaming_backend
@pytest.mark.parametrize("other", [0.05, 0.5])
def test_the_worst_grounding_of_a_shifted_rule_learns_at_exactly_0(backend, other):
    truths = torch.tensor([0.0, other], device=backend.device, requires_grad=True)
    rule = ff.forall("x", ff.atom(truths, "x"))
    found, expected = (torch.autograd.grad(v, truths) for v in (rule.log_value, rule.value.log()))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def test_a_wide_shifted_maximum_has_a_logarithm():
    names, table = [f"v{k}" for k in range(20)], torch.rand(19, 3, 3, requires_grad=True)
    body = " & ".join(f"M({k}, v{k}, v{k + 1})" for k in range(19))
    rule = ff.rule(f"exists[max] {', '.join(names)}: {body}", M=table)
    found, expected = (
        [v, *torch.autograd.grad(v, table)] for v in (rule.log_value, rule.value.log())
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_softmax_of_half_logits_rounds_its_gradient_once(dtype):
    half = torch.randn(50, 7).to(dtype).requires_grad_()
    found, expected = (
        torch.autograd.grad(ff.atom(z, "x d", logits="d").log_value.sum(), z)[0]
        for z in (half, half.float())
    )
    torch.testing.assert_close(found, expected.to(dtype), rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("logits", [-1, 2, ["d"]], ids=str)
def test_an_axis_by_number_is_not_taken_for_a_sigmoid(logits):
    with pytest.raises(TypeError, match="the softmax's variable"):
        ff.atom(torch.randn(2, 3), "x d", logits=logits)


@pytest.mark.parametrize("truth", [0.1, 0.9])
def test_a_theorys_logarithm_that_is_first_read_in_inference_mode_still_learns(truth):
    table = torch.full((5,), truth, requires_grad=True)
    result = ff.Theory(["forall x: A(x)"])(A=table)
    with torch.inference_mode():
        float(result.log_value.detach())
    (gradient,) = torch.autograd.grad(result.log_value, table)
    torch.testing.assert_close(gradient, torch.full((5,), 0.2 / truth))


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copied_result_knows_whether_its_symbols_changed(twin_of):
    result = ff.Theory(["forall x: A(x)"])(A=(table := torch.full((5,), 0.1)))
    torch.testing.assert_close(twin_of(result).log_value, result.value.log())
    table.add_(0.5)
    with pytest.raises(RuntimeError, match="changed in place"):
        float(twin_of(result).log_value)
