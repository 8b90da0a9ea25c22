"""Theories and single rules against the oracle."""

import math
import random

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._theory import reading
from tests.support.formulas import on_each_streaming_backend
from tests.support.theories import (
    Oracle,
    as_relation,
    assert_same_with_gradients,
    check_theory,
    moved,
    p_mean_error,
)
from tests.theories.world import RELATIONS, SMOKERS, symbols_for

RULES = [
    *SMOKERS.values(),
    "Rain -> Smokes(anna) | ~Ill(N - 1)",
    "forall x: Smokes(x) <-> Ill(x)",
    "forall x: ~Friends(x, x)",
    "forall[p=sharp] x, y: Friends(x, y) -> Likes(y, x)",
    "forall[min] x: exists[max] y: Friends(x, y)",
    "forall[mean] x: exists[geometric] y where edge(x, y): Likes(x, y)",
    "forall x: Friends(x, 2) & Friends(anna, x) -> Smokes(x)",
    "forall t < N - 1: Smokes(t) -> Smokes(t + 1)",
    "forall t < 2: Friends(2 * t + 1, t) | Ill(N - 1 - t)",
    "forall t < N: Smokes(t) -> Smokes((t + 1) % N)",
    "forall t where t + 1 < N: Smokes(t) -> Smokes(t + 1)",
    "forall t < anna + 1: Ill(t // 2)",
    "forall t < 0: Smokes(t)",
    "forall t < 3: Rain",
    "forall x: Smokes(mother(x)) -> Smokes(x)",
    "forall x: Ill(mother(mother(x))) & Friends(x, mother(x))",
    "forall x, y where x < y: Friends(x, y) -> Smokes(child(x, y))",
    "forall x, y: Friends(mother(x), y) -> Ill(y)",
    "forall x, y: x == y | ~Friends(x, y)",
    "forall x, y where known(x, y) & x != y & ~adult(y): Likes(x, y)",
    "forall x, y where edge(x, y) | x - y == 1: Smokes(x) -> Smokes(y)",
    "forall x, y where adult(x) -> mother(x) != y: Friends(x, y)",
    "forall x, y where known(mother(x), y): Smokes(x) -> Smokes(y)",
    "forall x, y where edge(x, y): Smokes(mother(x)) -> exists z where z > y: Likes(x, z)",
    "forall x: adult(x) & known(x, 1) -> Smokes(x)",
    "forall x, y: edge(x, y) -> Friends(x, y)",
    "forall x where x > 0 & adult(x - 1): Smokes(x)",
    "forall x < 3, y < 3: Smokes(x + y)",
    "forall x: Smokes(x) & exists x: Ill(x)",
    "forall i: exists a, b where a + b == total(i): Digit(left(i), a) & Digit(right(i), b)",
]


@pytest.mark.slow_when_interpreted
@on_each_streaming_backend
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.may_fall_back  # some have no points, or no kernel
def test_each_rule(backend, rule):
    symbols = symbols_for(rule)
    check_theory([rule], symbols, backend.device, RELATIONS)
    if not symbols.keys().isdisjoint(RELATIONS):
        check_theory([rule], symbols, backend.device)
    assert backend.name == "reference" or backend.calls


@pytest.mark.parametrize("backend", ["reference", "cpu", "cpu-portable"], indirect=True)
@pytest.mark.parametrize("relations", [(), RELATIONS])
def test_all_rules_at_once(backend, relations):
    weights = [number % 4 for number in range(len(RULES))]
    check_theory(RULES, symbols_for(*RULES), backend.device, relations, weights=weights, p=3)


@on_each_streaming_backend
def test_smokers(backend):
    check_theory([*SMOKERS.values()], symbols_for(*SMOKERS.values()), backend.device, RELATIONS)


@pytest.mark.parametrize("rule", [r for r in RULES if "mother" in r or "left" in r or "+ y" in r])
def test_terms_that_the_kernels_gather(rule, monkeypatch):
    monkeypatch.setitem(reading._MOST_GATHERED, "cpu", 0)
    monkeypatch.setattr(reading, "_FAR_MORE", 0)
    check_theory([rule + " "], symbols_for(rule), relations=RELATIONS)  # a text that is not cached


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_alone_is_a_formula(rule):
    symbols = symbols_for(rule)
    exact, ours = moved(symbols, "cpu", torch.float64), moved(symbols, "cpu")
    formula = ff.rule(rule, **ours)
    assert_same_with_gradients(formula.value, ours, Oracle(exact).truth_of(rule), exact)
    assert str(formula)
    assert ff.explain(formula)


def test_one_theory_serves_each_size_in_turn():
    theory = ff.Theory(RULES)
    for people in (6, 5, 7, 9, 6):
        symbols = symbols_for(*RULES, people=people)
        expected = torch.stack([Oracle(symbols).truth_of(rule) for rule in RULES])
        truths = torch.stack([*theory(**symbols).truths.values()])
        torch.testing.assert_close(truths.double(), expected, atol=1e-6, rtol=0)


def test_a_range_follows_its_tensor():
    theory, length = ff.Theory(["forall t < n: On(t)"]), torch.tensor(1)
    for expected in (1, 1 - math.sqrt(1 / 2), 1 - math.sqrt(2 / 3)):
        result = theory(On=torch.tensor([1.0, 0, 0]), n=length)
        assert float(result.truths[0]) == pytest.approx(expected, abs=2e-4)
        length += 1


def test_free_variables_and_table():
    friends, smokes = torch.rand(3, 4), torch.rand(4)
    formula = ff.rule("Smokes(y) -> Friends(x, y)", Friends=friends, Smokes=smokes)
    assert formula.variables == ("y", "x")
    expected = ff.implies_reichenbach(smokes, friends)
    torch.testing.assert_close(formula.table("x y"), expected)
    torch.testing.assert_close(formula.loss, 1 - expected.T)
    with pytest.raises(ValueError, match=r"each of the free variables \(y, x\) once"):
        formula.table("x")


def test_a_formula_is_a_predicate():
    rules = ["forall x: Ill(x) & Ill(mother(x)) -> Both(2, x)", "forall t < 2: Both(t, t + 1)"]
    symbols = {**symbols_for(*rules), "Both": torch.rand(5, 5)}
    logits = symbols["Ill"].logit().requires_grad_()
    exact = moved({**symbols, "Ill": logits}, "cpu", torch.float64)
    both = ff.atom(symbols["Both"].requires_grad_(), "a b")
    given = {**symbols, "Ill": ff.atom(logits, "i", logits=True), "Both": both & both("b a")}
    table = ff.and_prod(exact["Both"], exact["Both"].T)
    oracle = Oracle({**exact, "Ill": exact["Ill"].sigmoid(), "Both": table})
    expected = p_mean_error(torch.stack([oracle.truth_of(rule) for rule in rules]))
    found = ff.Theory(rules)(**given).value
    assert_same_with_gradients(found, {**symbols, "Ill": logits}, expected, exact)


def test_the_loss_keeps_its_digits_where_the_value_is_1():
    sure = ff.atom(torch.full((4,), 25.0), "x", logits=True)
    plain = ff.fuzzy_ops.AggregPMeanError(stable=False)
    result = ff.Theory(["forall x: A(x)"], forall=plain, aggregator=plain)(A=sure)
    assert result.value == 1
    for loss in (result.loss, result.rules[0].loss):
        assert float(loss) == pytest.approx(math.exp(-25), rel=1e-5)
    base = ff.KnowledgeBase([ff.forall("x", sure)], p=1)
    assert float(base.loss) == pytest.approx(2e-4 - 1e-8, rel=1e-6)


class Median(ff.fuzzy_ops.AggregationOperator):
    def __call__(self, x, dim=None, keepdim=False, mask=None):
        return x.flatten(dim[0]).median(-1).values


class Average(ff.fuzzy_ops.BinaryConnectiveOperator):
    def __call__(self, x, y):
        return (x + y) / 2


@pytest.mark.parametrize("logic", ["godel", "lukasiewicz", ff.Logic(and_op=Average())])
@pytest.mark.parametrize("aggregator", [ff.fuzzy_ops.AggregMin(), Median()], ids=["min", "own"])
def test_the_settings_are_those_of_formulas(logic, aggregator):
    rules = ["forall x: A(x) & B(x) -> exists y: R(x, y)", "forall[p=3] x: A(x) | B(x)", "A(1)"]
    a, b, r = leaves = [torch.rand(shape, requires_grad=True) for shape in (5, 5, (5, 4))]
    some = ff.fuzzy_ops.AggregPMean(5)
    theory = ff.Theory(rules, logic=logic, forall=aggregator, exists=some, aggregator=aggregator)
    is_a, is_b, any_y = ff.atom(a, "x"), ff.atom(b, "x"), ff.exists("y", ff.atom(r, "x y"), 5)
    truths = [
        ff.forall("x", (is_a & is_b).implies(any_y), aggregator=aggregator).under(logic).value,
        ff.forall("x", is_a | is_b, 3).under(logic).value,
        a[1],
    ]
    result = theory(A=a, B=b, R=r)
    torch.testing.assert_close([*result.truths.values()], truths)
    values = result.value, aggregator(torch.stack(truths), dim=(0,))
    torch.testing.assert_close(*values)
    torch.testing.assert_close(
        *[torch.autograd.grad(v, leaves, materialize_grads=True) for v in values]
    )


def test_weights_and_exponents_are_learnt():
    rules = ["forall[p=sharp] x: Smokes(x)", "forall x: Smokes(x) -> Ill(x)", "Ill(1)"]
    symbols = {**symbols_for(*rules), "sharp": torch.tensor(3.0)}
    symbols |= {"weights": torch.tensor([1.0, 2.0, 0.5]), "p": torch.tensor(2.5)}
    exact, ours = moved(symbols, "cpu", torch.float64), moved(symbols, "cpu")
    truths = torch.stack([Oracle(exact).truth_of(rule) for rule in rules])
    theory = ff.Theory(rules, ours["weights"], ours["p"])
    found = theory(**{name: ours[name] for name in ("sharp", "Smokes", "Ill")}).value
    assert_same_with_gradients(
        found, ours, p_mean_error(truths, exact["p"], exact["weights"]), exact
    )


def test_each_truth_has_its_gradient():
    rules = [*SMOKERS.values(), "Smokes(3)", "~Smokes(1)"]
    symbols = symbols_for(*rules)
    exact, ours = moved(symbols, "cpu", torch.float64), moved(symbols, "cpu")
    truths = ff.Theory(rules)(**{**ours, "known": as_relation(ours["known"])}).truths
    for number, rule in enumerate(rules):
        assert_same_with_gradients(truths[number], ours, Oracle(exact).truth_of(rule), exact)


def random_term(rng, variables, depth=2):
    """It may leave its axis."""
    below = [random_term(rng, variables, depth - 1) for _ in range(2)] if depth else None
    leaf = rng.choice([*variables * 4, "0", "2", "anna"])
    if not depth or rng.random() < 0.55:
        return leaf
    left, right = below
    forms = [f"mother({left})", f"child({left}, {right})", f"({left} - {right}) % N"]
    return rng.choice([*forms, f"{left} // 2", f"({left} + 1)", f"({left} * {right} % 4)"])


def random_atom(rng, variables, is_crisp):
    one, other = (random_term(rng, variables) for _ in range(2))
    crisp = [f"known({one}, {other})", f"edge({one}, {other})", f"adult({one})"]
    crisp += [f"{one} {rng.choice(['==', '!=', '<', '<=', '>', '>='])} {other}"] * 2
    fuzzy = [f"Friends({one}, {other})", f"Likes({one}, {other})", f"Smokes({one})", f"Ill({one})"]
    return rng.choice(crisp if is_crisp or rng.random() < 0.15 else fuzzy)


def random_rule(rng, variables, depth, is_crisp=False):
    choice = rng.random()
    if not is_crisp and depth and len(variables) < 3 and (not variables or choice < 0.3):
        own = [*"xyz"[len(variables) :][: rng.randint(1, 2)]]
        head = ", ".join([f"{name} < {rng.choice(['N', 'N', '3'])}" for name in own])
        guard = random_rule(rng, variables + own, rng.randint(0, 1), True)
        where = f" where {guard}" if rng.random() < 0.6 else ""
        how = rng.choice(["forall", "exists"]) + rng.choice(["", "", "[p=3]", "[mean]"])
        return f"({how} {head}{where}: {random_rule(rng, variables + own, depth - 1)})"
    if not depth or choice > 0.85:
        return rng.choice(["", "~"]) + f"({random_atom(rng, variables, is_crisp)})"
    sides = [random_rule(rng, variables, depth - 1, is_crisp) for _ in range(2)]
    return "(" + f" {rng.choice(['&', '&', '|', '->', '<->'])} ".join(sides) + ")"


@pytest.mark.parametrize("seed", range(60))
def test_random_rules(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rules = [random_rule(rng, [], 3) for _ in range(rng.randint(1, 2))]
    symbols = symbols_for(*rules, people=4)
    try:
        [Oracle(symbols).truth_of(rule) for rule in rules]
    except IndexError:
        with pytest.raises(IndexError, match=r"in the rule \d, line 1: the term .* leaves axis"):
            ff.Theory(rules)(**symbols)
    else:
        check_theory(rules, symbols, relations=RELATIONS[: seed % 3])


def test_an_int_indexes_a_large_relation():
    edge, a = ff.relation(torch.tensor([[0, 1], [0, 1]]), "x y", 1100), torch.eye(1, 1100)[0]
    rule = "forall[min] y where E(k, y): A(y) & forall[min] t < k + 1: A(t)"
    truths = [float(ff.rule(rule, E=edge, A=a, k=k).under("godel")) for k in (0, 1)]
    assert truths == [1, 0]


@pytest.mark.parametrize(
    ("rule", "symbols"),
    [
        ("forall x where k > 0 & x % k == 0: A(x)", {"A": torch.rand(3), "k": 0}),
        ("forall x: A(x) -> A((x + 1) % n)", {"A": torch.rand(0), "n": 0}),
        (
            "forall i, a where f(i) >= 0: D(f(i), a)",
            {"D": torch.rand(0, 1100), "f": torch.full((1000,), -1)},
        ),
        ("forall x < 1: A(x * 4611686018427387904, 0)", {"A": torch.ones(3, 4)}),
    ],
)
def test_a_term_is_sound_at_every_grounding_that_counts(rule, symbols):
    assert float(ff.Theory([rule])(**symbols)) == pytest.approx(1, abs=3e-4)
