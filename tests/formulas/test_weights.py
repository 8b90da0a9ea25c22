"""Quantifiers with weights, against the definition in float64."""

import math
import pickle

import pytest
import torch

import fastfuzzy as ff
from tests.support.formulas import hi, implies, lo, on_each_streaming_backend
from tests.support.oracle import assert_gradient, assert_value, random_like, wide

ops = ff.fuzzy_ops


def mean_of(terms, weights, dims, p):
    """Empty rows give 0. A weight of 0 has no gradient."""
    weights = weights.where(weights > 0, 0).expand_as(terms)
    total = weights.sum(dims)
    mean = (weights * terms.where(weights > 0, 1) ** p).sum(dims) / total.where(total > 0, 1)
    return mean.where(total > 0, 1) ** (1 / p) * (total > 0)


def compare(backend, formula, leaves, expected_of, p=2):
    twins = [wide(leaf).requires_grad_() for leaf in leaves]
    found, expected = formula.value, expected_of(*twins)
    assert_value(backend, found, expected)
    incoming = random_like(found)
    wanted = torch.autograd.grad(expected, twins, wide(incoming), materialize_grads=True)
    given = torch.autograd.grad(found, leaves, incoming, materialize_grads=True)
    for ours, exact in zip(given, wanted, strict=True):
        assert_gradient(backend, ours, exact, p)


def some_weights(backend, *shape, dtype=torch.float32):
    return backend.tensor(5 * torch.rand(shape) * (torch.rand(shape) > 0.3), dtype)


def test_a_worked_example():
    truths, weights = torch.tensor([0.2, 0.6, 0.9]), torch.tensor([3.0, 1.0, 0.0])
    mean = ops.AggregPMean(2, stable=False)
    found = ff.exists(
        "x", ff.atom(truths, "x"), aggregator=mean, weights=ff.atom(weights, "x", check=False)
    )
    assert float(found) == pytest.approx(math.sqrt((3 * 0.04 + 0.36) / 4))
    assert str(found) == "∃x[weights=P1(x)] P2(x)"


@on_each_streaming_backend
@pytest.mark.may_fall_back
@pytest.mark.parametrize("p", [1, 2, 2.5, 0.5, -3, 60])
@pytest.mark.parametrize("bound", ["x y", "x", "y"])
def test_p_means(backend, p, bound):
    a, b = backend.tensor(torch.rand(6)), backend.tensor(torch.rand(6, 7))
    w, dims = some_weights(backend, 6), ["xy".index(name) for name in bound.split()]
    body = ff.atom(a, "x").implies(ff.atom(b, "x y"))
    rule = ff.forall(bound, body, p, weights=ff.atom(w, "x", check=False))
    leaves = [a, b] if bound == "y" else [a, b, w]  # where each row's one weight cancels

    def expected(a, b, w=wide(w)):  # noqa: B008
        return 1 - mean_of(1 - hi(implies(a[:, None], b)), w[:, None], dims, p)

    compare(backend, rule, leaves, expected, p)


@on_each_streaming_backend
@pytest.mark.parametrize(
    "aggregator",
    [ops.AggregMean(), ops.AggregGeometricMean(), ops.AggregMax(), ops.AggregMin()],
    ids=repr,
)
def test_other_aggregators(backend, aggregator):
    truths = backend.tensor((torch.rand(5, 9) * 4).round() / 4)
    w = some_weights(backend, 5, 9)
    w.data[0], w.data[1:, 0] = 0, 1
    weights = ff.atom(w, "x y", check=False)
    rule = ff.forall("y", ff.atom(truths, "x y"), aggregator=aggregator, weights=weights)

    def expected(truths, w):
        if isinstance(aggregator, ops.AggregMean):
            found = mean_of(truths, w, [1], 1)
        elif isinstance(aggregator, ops.AggregGeometricMean):
            found = (-mean_of(-lo(truths).log(), w, [1], 1)).exp()
        else:
            sign = 1 if isinstance(aggregator, ops.AggregMax) else -1
            found = sign * (sign * truths).where(w > 0, -2).amax(1)
        return found.where(w.sum(1) > 0, 1)

    compare(backend, rule, [truths, w], expected)


@on_each_streaming_backend
def test_a_weight_of_zero_hides_a_nan(backend):
    a, b = backend.tensor([0.3, math.nan, 0.8]), backend.tensor([0.4, 0.1])
    w = backend.tensor([2, 0, 1])
    body = ff.atom(a, "x", check=False) & ff.atom(b, "y")
    rule = ff.exists("x y", body, weights=ff.atom(w, "x", check=False))

    def expected(a, b, w):
        return mean_of(lo(lo(a.nan_to_num(0.5))[:, None] * lo(b)), w[:, None], [0, 1], 2)

    compare(backend, rule, [a, b, w], expected)


@on_each_streaming_backend
@pytest.mark.parametrize("bound", ["x y c", "y"])
def test_a_relations_values_weigh_its_tuples_with_no_grid(backend, bound):
    nodes, edges = 100_000, torch.tensor([[0, 0, 2, 2, 2], [1, 2, 0, 1, 3]], device=backend.device)
    nodes = 4 if backend.interpreted or bound == "y" else nodes
    table, values = backend.tensor(torch.rand(nodes, 2)), backend.tensor(torch.rand(5))
    link = ff.relation(edges, "x y", nodes, values=values)
    rule = ff.exists(bound, ff.atom(table, "y c"), 3, link, weights=link)

    def expected(table, values):
        weights = values.new_zeros(4, 4).index_put(tuple(edges.cpu()), values)
        terms = lo(table[:4]).T[:, None].expand(2, 4, 4)
        return mean_of(terms, weights, [2] if bound == "y" else [0, 1, 2], 3)

    compare(backend, rule, [table, values], expected)
    assert "dense mask" not in ff.explain(rule)


def test_weights_over_some_variables_leave_the_others_to_a_contraction():
    z, w = torch.randn(200, 200, requires_grad=True), torch.rand(200, requires_grad=True)
    knows = ff.atom(z, "x y", logits=True)
    body = (knows & knows("y z")).implies(knows("x z"))
    rule = ff.forall("x y z", body, weights=ff.atom(w, "x"))
    assert "plan: contraction" in ff.explain(rule)
    rows = ff.forall("y z", body).loss
    expected = ((w * rows.square()).sum() / w.sum()).sqrt()
    torch.testing.assert_close(rule.loss, expected)
    torch.testing.assert_close(*[torch.autograd.grad(e, (z, w)) for e in (rule.loss, expected)])


def test_a_guard_beside_the_weights_hides_a_nan_from_the_inner_contraction():
    z, w = torch.randn(300, 200), torch.rand(300)
    counts, z[::3] = torch.arange(300) % 3 > 0, math.nan
    a, b = z.requires_grad_(), torch.rand(200, 200, requires_grad=True)

    def rule(rows, where=None):
        has = ff.atom(a[rows], "x y", logits=True)
        body = (has & ff.atom(b, "y z")).implies(has("x z"))
        return ff.forall("x y z", body, where=where, weights=ff.atom(w[rows], "x"))

    guarded = rule(slice(None), ff.atom(counts, "x"))
    assert "plan: contraction" in ff.explain(guarded)
    torch.testing.assert_close(
        *[torch.autograd.grad(r.value, (a, b)) for r in (guarded, rule(counts))]
    )


def test_weights_whose_sum_overflows_give_nan():
    weights = ff.atom(torch.full((9,), 1e38), "x", check=False)
    assert ff.forall("x", ff.atom(torch.rand(9), "x"), weights=weights).value.isnan()


@pytest.mark.parametrize("aggregator", [ops.AggregGeometricMean(), ops.AggregMin()], ids=repr)
def test_compiled_for_any_size(aggregator):
    def value(truths, w):
        weights = ff.atom(w, "x", check=False)
        return ff.forall("x", ff.atom(truths, "x"), aggregator=aggregator, weights=weights).value

    compiled = torch.compile(value, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = torch.rand(7, requires_grad=True), 3 * torch.rand(7)
    torch.testing.assert_close(
        *[torch.autograd.grad(f(*inputs), inputs[0]) for f in (compiled, value)]
    )


def test_derivatives_of_the_truths_the_weights_and_p():
    def value(truths, w, p):
        where = ff.atom(torch.tensor([True, False, True, True]), "y")
        weights = ff.atom(w, "x y", check=False)
        return ff.forall("y", ff.atom(truths, "x y"), p, where, weights=weights).value

    inputs = 0.1 + 0.8 * torch.rand(3, 4), 0.5 + torch.rand(3, 4), torch.tensor(2.5)
    inputs = [each.double().requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(value, inputs)
    assert torch.autograd.gradgradcheck(value, inputs)


def test_in_text_a_table_that_is_only_weights_may_pass_one():
    theory = ff.Theory(["forall[p=3, weights=W(x)] x, y: A(x) -> B(y)"])
    a, b, w = torch.rand(5), torch.rand(4), torch.tensor([0, 1, 7.5, 2, 30])
    expected = 1 - mean_of(1 - hi(implies(a[:, None], b)), w[:, None], [0, 1], 3)
    torch.testing.assert_close(theory(A=a, B=b, W=w).truths[0], expected)
    (text,) = theory.extra_repr().removeprefix("0: ").splitlines()
    assert text == "forall[p=3, weights=W(x)] x, y: A(x) -> B(y)"
    torch.testing.assert_close(ff.rule(text, A=a, B=b, W=w).value, expected)
    with pytest.raises(ValueError, match=r"'W' must lie in \[0, 1\]"):
        ff.rule("forall[weights=W(x)] x: W(x)", W=w)


def test_in_text_weights_may_be_a_formula_or_a_predicate():
    a, b = torch.rand(6), torch.rand(6)
    expected = mean_of(lo(a), lo(b) * lo(1 - a), [0], 2)
    for given in (b, ff.predicate(lambda rows: b[rows], 6)):
        found = ff.rule("exists[weights=(B(x) & ~A(x))] x: A(x)", A=a, B=given)
        torch.testing.assert_close(found.value, expected)


def test_alike_rules_of_a_theory_keep_their_own_weights():
    tables, weights = torch.rand(3, 8), 3 * torch.rand(3, 8)
    theory = ff.Theory([f"exists[weights=W({n}, x)] x: A({n}, x)" for n in range(3)])
    found = torch.stack([*theory(A=tables, W=weights).truths.values()])
    torch.testing.assert_close(found, mean_of(lo(tables), weights, [1], 2))


@pytest.mark.parametrize("weight", [-1, math.inf, math.nan])
def test_unsound_weights(weight):
    a, w, text = torch.rand(2), torch.tensor([2.0, weight]), "forall[weights=W(x)] x: A(x)"
    truths, weights = ff.atom(a, "x"), ff.atom(w, "x", check=False)
    with pytest.raises(ValueError, match="weights must be finite"):
        ff.forall("x", truths, weights=weights)
    with pytest.raises(ValueError, match="weights must be finite"):
        ff.Theory([text])(A=a, W=w)
    with pytest.raises(ValueError, match="weights must be finite"):
        ff.rule(text, A=a, W=w)
    for counts in (True, False):
        where = ff.atom(torch.tensor([True, counts]), "x")
        assert ff.forall("x", truths, where=where, weights=weights).value.isnan() == counts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("weights=2", "a table or a formula"),
        ("weights=W(x) * 2", "cannot be computed"),
        ("weights=W(x), weights=W(x)", "one 'weights=', not two"),
        ("weight=W(x)", "Did you mean 'weights'"),
    ],
)
def test_mistakes_in_text(options, message):
    with pytest.raises(ValueError, match=message):
        ff.Theory([f"forall[{options}] x: A(x)"])


def test_mistakes_in_a_call():
    class Own(ops.AggregationOperator):
        def __call__(self, xs, dim=None):
            return xs.mean(dim)

    truths = ff.atom(torch.rand(3), "x")
    with pytest.raises(TypeError, match="weights must be a formula, not Tensor"):
        ff.forall("x", truths, weights=torch.rand(3))
    with pytest.raises(ValueError, match="weights need one of the aggregators"):
        ff.forall("x", truths, aggregator=Own(), weights=truths)


def test_violations_and_pickles():
    truths, w = torch.tensor([0.1, 0.5, 0.3]), torch.tensor([0.0, 1, 4])
    rule = ff.forall("x", ff.atom(truths, "x"), weights=ff.atom(w, "x", check=False))
    assert ff.violations(rule).groundings["x"].tolist() == [2, 1]
    assert pickle.loads(pickle.dumps(rule)).value == rule.value


@pytest.mark.parametrize("mode", ["compiled", "vmap"])
def test_modes(mode):
    def value(truths, w):
        weights = ff.atom(w, "x", check=False)
        return ff.forall("x", ff.atom(truths, "x y"), 3, weights=weights).value.sum()

    truths, w = torch.rand(2, 5, 4, requires_grad=True), 3 * torch.rand(5)
    if mode == "vmap":
        found = torch.vmap(torch.func.grad(value), (0, None))(truths, w)
    else:
        compiled = torch.compile(value, fullgraph=True, backend="aot_eager")
        (found,) = torch.autograd.grad(sum(compiled(each, w) for each in truths), truths)
    (expected,) = torch.autograd.grad(sum(value(each, w) for each in truths), truths)
    torch.testing.assert_close(found, expected)
