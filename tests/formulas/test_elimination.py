"""Sums and maxima that take their variables a few at a time."""

import functools
import itertools
import math
import random

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._formula import explanation
from tests.support import additions
from tests.support.formulas import on_each_streaming_backend

ops = ff.fuzzy_ops
SUM, MAX = ops.AggregSum(), ops.AggregMax()


def both(atoms):
    return functools.reduce(ff.Formula.__and__, atoms)


def assert_same_with_gradient(found, expected, leaves, tolerance):
    torch.testing.assert_close(found.double(), expected.double(), rtol=tolerance, atol=0)
    weights = torch.rand_like(found)
    ours, theirs = [torch.autograd.grad(v, leaves, weights.to(v.dtype)) for v in (found, expected)]
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * other.abs().max().item())


@on_each_streaming_backend
@pytest.mark.parametrize("spelling", [additions.flat, additions.nested])
@pytest.mark.parametrize(("keyword", "reduce"), [("sum", torch.logsumexp), ("max", torch.amax)])
@pytest.mark.parametrize(
    "digits", [1, 2, pytest.param(15, marks=pytest.mark.slow_when_interpreted)]
)
def test_long_addition(backend, digits, keyword, reduce, spelling):
    logits, total = additions.data(digits, 3)
    logits, total = backend.tensor(logits), total.to(backend.device)
    rule = additions.rule(spelling(digits, keyword), logits, total)
    expected = additions.logarithms(logits.double(), total, reduce)
    assert_same_with_gradient(rule.log_value, expected, [logits], 1e-5)
    if digits < 15:
        expected = additions.logarithms(logits.double(), total, reduce).exp()
        assert_same_with_gradient(rule.value, expected, [logits], 1e-5)


@pytest.mark.parametrize("scale", [1, 30])
def test_a_hundred_digits_keep_their_digits(scale):
    logits, total = additions.data(100, 8, scale)
    rule = additions.rule(additions.flat(100), logits.requires_grad_(), total)
    expected = additions.logarithms(logits.double(), total)
    assert expected.max() < -200
    assert_same_with_gradient(rule.log_value, expected, [logits], 1e-5)


@pytest.mark.parametrize(("keyword", "allowed"), [("sum", 1.1), ("max", 3)])
def test_the_flat_spelling_costs_about_what_the_nested_one_does(keyword, allowed):
    logits, total = additions.data(15, 32)
    flat, nested = [
        explanation.cost_of(additions.rule(spelling(15, keyword), logits, total)._bound).seconds
        for spelling in (additions.flat, additions.nested)
    ]
    assert flat <= allowed * nested


@pytest.mark.parametrize("backend", ["cpu", "cpu-portable"], indirect=True)
def test_columns_that_are_alike_share_a_launch(backend):
    logits, total = additions.data(15, 4)
    assert additions.rule(additions.flat(15), logits, total).log_value.isfinite().all()
    assert 1 <= sum(program.guard is not None for program in backend.programs) <= 3


def random_network(seed, backend, few_values):
    """Atoms and masks over a few of six variables each, and the same on their whole grid."""
    draw, names = random.Random(seed), "abcdef"
    sizes = {name: draw.randint(1, 3) for name in names}

    def on_the_grid(table, own):
        order = sorted(range(len(own)), key=own.__getitem__)
        return table.permute(order).reshape([sizes[n] if n in own else 1 for n in names])

    spans = [draw.sample(names, draw.randint(1, 2)) for _ in range(8)]
    spans[:6] = [[n, *[m for m in own[:1] if m != n]] for n, own in zip(names, spans, strict=False)]
    shapes = [[sizes[name] for name in own] for own in spans]
    values = [torch.randint(1, 3, s) / 2 if few_values else torch.rand(s) for s in shapes]
    tables = [backend.tensor(each, torch.float64) for each in values[:5]]
    masks = [(torch.rand(shape) < 0.8).to(backend.device) for shape in shapes[5:]]
    atoms = [ff.atom(table, own) for table, own in zip(tables + masks, spans, strict=True)]
    grids = [on_the_grid(table, own) for table, own in zip(tables + masks, spans, strict=True)]
    bound = draw.sample(names, draw.randint(4, 6))
    return tables, both(atoms[:5]), both(atoms[5:]), grids[:5], math.prod(grids[5:]).bool(), bound


@on_each_streaming_backend
@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("kind", ["sum", "max", "shifted max"])
@pytest.mark.parametrize("seed", range(25))
def test_random_networks_agree_with_their_whole_grid(backend, seed, kind):
    torch.manual_seed(seed)
    has_ties = kind == "max" and seed % 2
    tables, body, where, grids, mask, bound = random_network(seed, backend, has_ties)
    rule = ff.exists(bound, body, where=where, aggregator=SUM if kind == "sum" else MAX)
    rule = rule.under("product" if kind == "shifted max" else "probability")
    eps = 1e-4 * (kind == "shifted max")
    truths = functools.reduce(lambda u, v: (u + eps * (1 - u)) * (v + eps * (1 - v)), grids)
    counted, dims = torch.where(mask, truths, 0.0), ["abcdef".index(name) for name in bound]
    expected = counted.sum(dims) if kind == "sum" else counted.amax(dims)
    found = rule.table(sorted(rule.variables))
    torch.testing.assert_close(found, expected)
    ours, theirs = [
        torch.autograd.grad(v.sum(), tables, retain_graph=True) for v in (found, expected)
    ]
    torch.testing.assert_close(ours, theirs)
    order = [rule.variables.index(name) for name in sorted(rule.variables)]
    torch.testing.assert_close(rule.log_value.permute(order), expected.log())


@pytest.mark.parametrize("logic", ["product", "probability"])
def test_a_wide_maximum_whose_groundings_all_tie(logic):
    table, names = torch.ones(10, 10, requires_grad=True), [f"x{n}" for n in range(46)]
    body = both([ff.atom(table, pair) for pair in itertools.pairwise(names)])
    found = ff.exists(names, body, aggregator=MAX).under(logic).value
    assert found.item() == pytest.approx(1, abs=1e-5)
    (gradient,) = torch.autograd.grad(found, table)
    assert gradient.sum().item() == pytest.approx(45, rel=1e-2)
    torch.testing.assert_close(gradient, gradient.mean().expand(10, 10))


def test_the_order_follows_the_sizes():
    tables = torch.rand(400, 2), torch.rand(2, 400), torch.rand(400, 2), torch.rand(2, 400)
    body = both([ff.atom(t, n) for t, n in zip(tables, ["a b", "b c", "c d", "d a"], strict=True)])
    rule = ff.exists("a b c d", body, aggregator=SUM).under("probability")
    assert "groundings: 320,000" not in ff.explain(rule)
    assert rule.value.item() == pytest.approx(
        torch.linalg.multi_dot(tables).trace().item(), rel=1e-5
    )


def test_a_large_sum_is_a_matrix_product():
    left, right = torch.rand(2, 300, 300, requires_grad=True).unbind()
    rule = ff.exists("y", ff.atom(left, "x y") & ff.atom(right, "y z"), aggregator=SUM)
    rule = rule.under("probability")
    assert "plan: contraction" in ff.explain(rule)
    assert_same_with_gradient(rule.value, left.double() @ right.double(), [left, right], 1e-5)
    mean = ff.exists("z", rule & ff.atom(right, "z w"), 1).under("probability")
    assert mean.value.min() > 10  # nothing cuts it off at 1


@pytest.mark.parametrize("aggregator", [SUM, MAX])
@pytest.mark.parametrize(
    ("count", "size", "groundings"), [(20, 2, "1.05e\\+06"), (17, 10, "1e\\+17")]
)
def test_too_wide_an_order_is_refused_with_its_size(aggregator, count, size, groundings):
    table, names = torch.rand(size, size), [f"x{n}" for n in range(count)]
    body = both([ff.atom(table, pair) for pair in itertools.combinations(names, 2)])
    rule = ff.exists(names, body, aggregator=aggregator).under("probability")
    with pytest.raises(ValueError, match=f"too wide.*grid of {count}.*{groundings} groundings"):
        _ = rule.value


def test_what_cannot_be_eliminated_says_why():
    names = [f"x{n}" for n in range(20)]
    body = both([ff.atom(torch.rand(2), name) for name in names])
    with pytest.raises(ValueError, match=r"shift ties.*'probability'"):
        _ = ff.exists(names, body, aggregator=SUM).value
    with pytest.raises(ValueError, match=r"16 variables.*Only a sum or a maximum"):
        ff.forall(names, body)
    with pytest.raises(ValueError, match="one launch takes at most 16"):
        _ = body.value
    with pytest.raises(ValueError, match=r"one launch takes at most 16.*nest"):
        _ = ff.exists(names, body, aggregator=MAX).under("godel").value


def test_a_wide_rule_reports_a_term_that_strays():
    logits, total = additions.data(7, 2)
    text = "forall[prod] i: " + additions.flat(7).replace("Digit(i, 0", "Digit(row(i), 0")
    theory, digit = ff.Theory([text], logic="probability"), ff.atom(logits, "i n k d", logits="d")
    found = theory(Digit=digit, total=total, row=torch.arange(2)).log_value
    assert found.item() == pytest.approx(additions.logarithms(logits, total).sum().item(), abs=1e-3)
    with pytest.raises(IndexError, match="row"):
        theory(Digit=digit, total=total, row=torch.tensor([0, 2]))
