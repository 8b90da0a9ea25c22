"""`ff.connective`, and the parametric operators that are written with it."""

import copy
import functools
import itertools
import math
import operator
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

import fastfuzzy as ff
from fastfuzzy._compile import routines
from tests.support.formulas import on_each_streaming_backend

ops = ff.fuzzy_ops
STOCK = {
    ops.AndYager: "and_op",
    ops.OrYager: "or_op",
    ops.AndHamacher: "and_op",
    ops.OrHamacher: "or_op",
    ops.ImpliesSigmoidal: "implies_op",
}
FUNCTIONS = [
    lambda u, v, w: (u + v - u * v) / (1 + w) - u.neg().square(),
    lambda u, v, w: (u - v) ** 2 + (u - 1) ** 3 + u**w + w**v + u**v + v**-2,
    lambda u, v, w: u.sqrt() * torch.rsqrt(v) + v.reciprocal() + torch.pow(u, exponent=1.5),
    lambda u, v, w: torch.log1p(torch.expm1(w * u) * v.exp()) / torch.log(1 + w),
    lambda u, v, w: torch.tanh(u - v).abs() + functional.softplus(u) + functional.logsigmoid(w * v),
    lambda u, v, w: (
        functional.relu(u - v) + torch.clamp(u + v, min=0.6, max=1) + (w * u).clamp_max(1)
    ),
    lambda u, v, w: (
        torch.min(u, v) + u.maximum(torch.tensor(0.5)) + torch.maximum(v, torch.zeros_like(v))
    ),
    lambda u, v, w: torch.where((u <= v) & ~(u > 0.5) | (v == 2), 1.0, v / u) + u.where(u != v, w),
    lambda u, v, w: (u >= v).float() * u.detach() * v + torch.sigmoid(w),
    lambda u, v, w: u,
    lambda u, v, w: u * np.float32(0.5),
]


@on_each_streaming_backend
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_traced_function_is_the_function(backend, function):
    u, v = [backend.tensor(0.1 + 0.8 * torch.rand(s), torch.float64) for s in ((3, 7), (7,))]
    w = backend.tensor(1.7, torch.float64)
    found, expected = ff.connective(function, "and", w=w)(u, v), function(u, v, w)
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(r.sum(), (u, v, w), materialize_grads=True) for r in (found, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda u, v: torch.sin(u), "the operation 'sin' cannot be traced"),
        (lambda u, v: u.sum() * v, "the operation 'sum'"),
        (lambda u, v: u[0], "the operation 'getitem'"),
        (lambda u, v: u.mul_(v), "the operation 'mul_'"),
        (lambda u, v: u * v.shape, "the operation 'shape'"),
        (lambda u, v: u.max(), "'max' with these arguments"),
        (lambda u, v: torch.max(u, 0), "'max' with these arguments"),
        (lambda u, v: torch.add(u, v, alpha=2), "'add' with these arguments"),
        (lambda u, v: u if u > v else v, "`if`.*torch.where"),
        (lambda u, v: min(u, v), "`min`.*torch.where"),
        (lambda u, v: math.exp(u), "`math`"),
        (lambda u, v: operator.iadd(u * v, u), "a write in place"),
        (lambda u, v: np.sqrt(u * v), "NumPy cannot be traced"),
        (lambda u, v: u / len(v), "`len`"),
        (lambda u, v: u * torch.ones(3), "neither an operand, a parameter nor a constant"),
        (lambda u, v: u * math.inf, "numbers are finite"),
        (lambda u, v: 0.5, "must return what it computes"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(TypeError, match=message):
        ff.connective(function, "and")


def test_the_function_runs_once_and_its_own_errors_come_through():
    calls = []
    negation = ff.connective(
        lambda u, lam: calls.append(1) or (1 - u) / (1 + lam * u), "not", lam=1
    )
    rule = (~ff.atom(torch.tensor([0.5]), "x")).under(ff.Logic(not_op=negation))
    assert rule.value.item() == negation(torch.tensor(0.5)).item() == pytest.approx(1 / 3)
    assert (len(calls), repr(negation)) == (1, "lambda(lam=1)")
    with pytest.raises(ZeroDivisionError):
        ff.connective(lambda u: u * (1 / 0), "not")


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="role must be one of 'not', 'and'"):
        ff.connective(torch.mul, "xor")
    with pytest.raises(TypeError, match="or_op must be"):
        ff.Logic(or_op=ops.AndYager())
    with pytest.raises(ValueError, match=r"p of AndYager must be from 0\.05 to 1e\+06, not 0"):
        ops.AndYager(0)
    with pytest.raises(ValueError, match="one real number"):
        ops.AndHamacher(torch.ones(2))
    with pytest.raises(ValueError, match="may have 128 steps"):
        ff.connective(lambda u, v: functools.reduce(torch.mul, [u] * 200), "and")
    (operator := ops.OrHamacher()).gamma = -1
    with pytest.raises(ValueError, match="gamma of OrHamacher"):
        operator(0.5, 0.5)


@on_each_streaming_backend
@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("kind", STOCK)
def test_corners_have_boolean_values_and_finite_gradients(backend, kind, stable):
    corners = torch.tensor([*itertools.product([0, 1e-30, 0.5, 1], repeat=2)])
    is_crisp = ((corners == 0) | (corners == 1)).all(1)
    table = {"and_op": [0, 0, 0, 1], "or_op": [0, 1, 1, 1], "implies_op": [1, 1, 0, 1]}[STOCK[kind]]
    for number in [0, 1, 50] if "Hamacher" in kind.__name__ else [0.5, 1, 2, 500]:
        u, v, parameter = map(backend.tensor, (*corners.T, number))
        found = kind(parameter, stable)(u, v)
        assert found.min() >= 0
        assert found.max() <= 1
        assert found[is_crisp].tolist() == pytest.approx(table, abs=0.011 if stable else 1e-6)
        assert all(
            each.isfinite().all() for each in torch.autograd.grad(found.sum(), (u, v, parameter))
        )


def test_a_large_p_gives_the_minimum():
    u, v = torch.rand(2, 100)
    torch.testing.assert_close(ops.AndYager(1e6, False)(u, v), u.minimum(v), atol=2e-6, rtol=0)


@on_each_streaming_backend
@pytest.mark.parametrize("kind", STOCK)
def test_two_derivatives_in_a_formula_and_by_the_parameter(backend, kind):
    def function(u, v, parameter):
        a, b = ff.atom(u, "x", check=False), ff.atom(v, "x y", check=False)
        logic = ff.Logic(**{STOCK[kind]: kind(parameter)})
        return ff.forall("y", (a & b).implies(~a | b)).under(logic).value

    values = 0.6 + 0.3 * torch.rand(2), 0.4 + 0.2 * torch.rand(2, 3), 2.5
    tensors = [backend.tensor(each, torch.float64) for each in values]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_a_parameter_is_scheduled_without_compiling_again(monkeypatch):
    operator, (u, v) = ops.AndYager(), torch.rand(2, 5)
    theory = ff.Theory(
        ["forall[mean] x: A(x) & B(x)"],
        logic=ff.Logic(and_op=operator),
        aggregator=ops.AggregMean(),
    )
    theory(A=u, B=v)
    expected = [ops.AndYager(p)(u, v).mean() for p in (1.5, 3, 7.25)]
    monkeypatch.setattr(routines, "_lowered", None)
    for operator.p, value in zip((1.5, 3, 7.25), expected, strict=True):
        torch.testing.assert_close(theory(A=u, B=v).value, value)


def test_a_formula_keeps_the_value_that_its_parameter_had():
    p, atom = torch.nn.Parameter(torch.tensor(2.0)), ff.atom(torch.tensor([0.7, 0.8]), "x")
    rule = ff.forall("x", atom & atom).under(ff.Logic(and_op=ops.AndYager(p)))
    before = copy.deepcopy(rule).value
    p.data.fill_(9)
    assert rule.value == pickle.loads(pickle.dumps(rule)).value == before
    assert torch.autograd.grad(rule.value, p)[0] > 0


@pytest.mark.parametrize("is_held", [False, True])
def test_a_theory_learns_and_stores_its_parameters(is_held):
    s, table = torch.nn.Parameter(torch.tensor(3.0)), torch.rand(4)
    both = ff.connective(lambda u, v, w: u * v**w, "and", w=0.0)
    logic = ff.Logic(and_op=both, implies_op=ops.ImpliesSigmoidal(s))
    if is_held:
        a = ff.atom(table, "x")
        symbols = {"R": (a & a).implies(a("y")).under(logic)}
        theory = ff.Theory(["forall x, y < 3: R(x, y + 1)"], symbols=symbols)
    else:
        theory = ff.Theory(
            ["forall x, y < 3: A(x) & A(x) -> A(y + 1)"], symbols={"A": table}, logic=logic
        )
    assert [*theory.parameters()] == [s]
    expected = ff.pmean_error(ff.pmean_error(ops.ImpliesSigmoidal(s)(table[:, None], table[1:])))
    torch.testing.assert_close(
        *[(v, torch.autograd.grad(v, s)) for v in (theory().value, expected)]
    )
    twin = pickle.loads(pickle.dumps(theory))
    s.data.fill_(12)
    assert twin().value != theory().value
    twin.load_state_dict(theory.state_dict())
    assert twin().value == theory().value


@on_each_streaming_backend
@pytest.mark.parametrize("kind", [ops.OrYager, ops.OrHamacher])
def test_clauses_take_their_literals_from_the_left(backend, kind):
    listed = [[2], [1, -2, 4, -3], [-4, 1], [3, 3, -1], [-2]]
    table, parameter, lam = (
        backend.tensor(torch.rand(4, 6)),
        backend.tensor(2.5),
        backend.tensor(0.5),
    )
    negation = ff.connective(lambda u, lam: (1 - u) / (1 + lam * u), "not", lam=lam)
    logic = ff.Logic(or_op=kind(parameter), not_op=negation)
    clauses = ff.Clauses(listed).to(backend.device)(ff.atom(table, "l x"), "l")
    literals = [[table[n - 1] if n > 0 else negation(table[-n - 1]) for n in c] for c in listed]
    truths = torch.stack([functools.reduce(logic.or_op, each) for each in literals])
    torch.testing.assert_close(clauses.under(logic).value, truths)
    found, expected = ff.forall("clause x", clauses).under(logic).value, ff.pmean_error(truths)
    leaves = table, parameter, lam
    torch.testing.assert_close(*[(v, torch.autograd.grad(v, leaves)) for v in (found, expected)])


def test_steps_of_constants_alone_stay_in_a_large_grid():
    table = torch.rand(64, 64)
    r, halved = (
        ff.atom(table, "x y"),
        ff.connective(lambda u, v: u * v / (1 + torch.ones_like(u)), "and"),
    )
    rule = ff.forall("x y z", r & r("y z"), aggregator=ops.AggregMax()).under(
        ff.Logic(and_op=halved)
    )
    torch.testing.assert_close(rule.value, (table[..., None] * table).max() / 2)
    sigmoidal = ff.Logic(implies_op=(implies := ops.ImpliesSigmoidal()))
    rule = ff.forall("x y z", r.implies(r("y z")), 2.5).under(sigmoidal)
    torch.testing.assert_close(rule.value, ff.pmean_error(implies(table[..., None], table), 2.5))
