"""A theory calls each model once, on just the tuples that its rules need."""

import copy
import gc
import pickle
import random
import re
import weakref

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._ground import plans, surveys
from fastfuzzy._theory import reading
from tests.support import predicates
from tests.support.memory import needs_resident_memory, peak_mebibytes
from tests.support.predicates import Scores, assert_same_with_gradients, every
from tests.support.theories import as_relation

N = 6
EDGES = {(0, 1), (1, 2), (2, 2), (4, 1)}
BACK = {(y, x) for x, y in EDGES}
MOTHERS = [3, 3, 0, 5, 5, 5]


@pytest.fixture(params=predicates.WAYS)
def _each_addressing(request, monkeypatch):
    yield from predicates.addressing(request.param, monkeypatch)


def relation(tuples, sizes=N):
    return ff.relation(torch.tensor(sorted(tuples)).T, "x y", sizes)


def used(rules, symbols):
    names = set(re.findall(r"\w+", " ".join(rules)))
    return {name: symbol for name, symbol in symbols.items() if name in names}


def world(rules):
    edge = relation(EDGES)
    symbols = {
        "edge": edge,
        "either": edge | edge("y x"),
        "none": ff.relation(torch.empty(2, 0, dtype=torch.long), "x y", N),
        "weight": ff.relation(
            torch.tensor([[5, 3], [0, 3]]), "x y", N, values=torch.rand(2).double()
        ),
        "mother": torch.tensor(MOTHERS),
        "even": torch.arange(N) % 2 == 0,
        "anna": torch.tensor(4),
        "n": 2,
    }
    return used(rules, symbols)


ROWS = {
    "forall x, y: P(x, y) -> P(y, x)": every(N, N),
    "forall x, y where even(x): P(x, y)": every(N, N),
    "forall x, y where ~edge(x, y): P(x, y)": every(N, N),
    "forall x: ~P(x, x); P(2, 2)": {(x, x) for x in range(N)},
    "P(0, 1) & ~P(3, 2); P(0, 1) | P(anna, n)": {(0, 1), (3, 2), (4, 2)},
    "forall y: P(3, y)": {(3, y) for y in range(N)},
    "forall x < n: P(x, x + 1)": {(0, 1), (1, 2)},
    "forall x: P(mother(x), 0)": {(3, 0), (0, 0), (5, 0)},
    "forall x where x > 0: P(x, x - 1)": {(x, x - 1) for x in range(1, N)},
    "forall x, y where edge(x, y): P(x, y) -> P(y, x)": EDGES | BACK,
    "forall x, y where either(x, y): P(x, y)": EDGES | BACK,
    "forall x, y where edge(x, y) | edge(y, x): P(x, y)": EDGES | BACK,
    "forall x, y where weight(x, y): weight(x, y) -> P(x, y)": {(5, 0), (3, 3)},
    "forall x, y where edge(x, y) & x != y & even(x): P(x, y)": {(0, 1), (4, 1)},
    "forall x, y where edge(x, y) & ~edge(y, x): P(x, y)": EDGES - {(2, 2)},
    "forall x where edge(x, x): P(x, x)": {(2, 2)},
    "forall x where edge(x, 1): P(x, x)": {(0, 0), (4, 4)},
    "forall x, y where edge(mother(x), y): P(x, y)": {(2, 1)},
    "forall x, y where edge(x, y): P(mother(x), y)": {(MOTHERS[x], y) for x, y in EDGES},
    "forall x, y, z where edge(x, y) & edge(y, z): P(x, z)": {(0, 2), (1, 2), (2, 2), (4, 2)},
    "forall x: exists y where edge(x, y): P(y, x)": BACK,
    "forall x, y where edge(x, y): exists z where edge(y, z): P(z, y)": {(2, 1), (2, 2)},
    "forall x, y where edge(x, y): exists z: P(y, z)": {(y, z) for y in (1, 2) for z in range(N)},
    "forall x, y where edge(x, y): exists y: P(x, y)": {(x, y) for x, _ in EDGES for y in range(N)},
    "forall x, y where none(x, y): P(x, y)": set(),
    "forall x: P(x, x); P(5, 0); forall x, y where edge(x, y): P(x, y)": (
        {(x, x) for x in range(N)} | {(5, 0)} | EDGES
    ),
}


@pytest.mark.parametrize("text", ROWS)
@pytest.mark.usefixtures("_each_addressing")
def test_one_call_on_the_rows_that_are_needed(text):
    rules, model = text.split(";"), Scores(N, N)
    theory, symbols = ff.Theory(rules), world(rules)
    for _ in range(2):
        found = theory(P=model.predicate(), **symbols)
        assert model.rows() == ROWS[text]
    assert_same_with_gradients(found.loss, theory(P=model.table(), **symbols).loss, [model.weights])


@pytest.mark.parametrize("text", [t for t in ROWS if "edge(x, 1)" in t or "edge(mother" in t])
def test_a_large_relation_at_terms_names_the_same_rows(text, monkeypatch):
    monkeypatch.setitem(reading._MOST_GATHERED, "cpu", 0)
    model, theory = Scores(N, N), ff.Theory({"large": text})
    found = theory(P=model.predicate(), **world([text]))
    assert model.rows() == ROWS[text]
    torch.testing.assert_close(found.loss, theory(P=model.table(), **world([text])).loss)


class RandomRules:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def term(self, variables):
        name = self.rng.choice(variables or ["anna", "1"])
        return self.rng.choice([*[name] * 5, f"mother({name})", f"({name} + 1) % {N}", "2", "anna"])

    def atom(self, variables):
        a, b, c = (self.term(variables) for _ in range(3))
        return self.rng.choice(
            [
                *[f"P({a}, {b})", f"P({a}, {a})", f"Q({a})", f"weight({a}, {b})"],
                *[f"C({a}, {b}, {c} % 3)", f"C({a}, {b}, 1)", f"(exists d: C({a}, {b}, d))"],
            ]
        )

    def guard(self, own, variables):
        pick = self.rng.choice
        a, b, c = pick(own), pick(variables), self.term(variables)
        sparse = [f"edge({a}, {b})", f"edge({c}, {a})", f"weight({b}, {a})", f"either({a}, {b})"]
        tests = [f"even({a})", f"{a} != {c}", f"~edge({b}, {a})", f"{a} == {c}", *sparse]
        guards = [
            pick(sparse),
            f"{pick(sparse)} & {pick(tests)}",
            f"{pick(sparse)} | {pick(tests)}",
        ]
        return pick([*guards, pick(tests)])

    def formula(self, variables, depth):
        kind = self.rng.random()
        if depth == 0 or kind < 0.1:
            return self.atom(variables)
        if kind < 0.45:
            left, right = (self.formula(variables, depth - 1) for _ in range(2))
            return f"({left} {self.rng.choice(['&', '|', '->', '& ~'])} {right})"
        own = self.rng.sample("xyz", self.rng.choice([1, 2]))
        inner = sorted({*variables, *own})
        guard = f" where {self.guard(own, inner)}" if self.rng.random() < 0.8 else ""
        body = self.formula(inner, depth - 1)
        sized = [
            v if re.search(rf"[PQC]\({v}[,)]", body) and depth == 1 else f"{v} < {N}" for v in own
        ]
        return f"({self.rng.choice(['forall', 'exists'])} {', '.join(sized)}{guard}: {body})"


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.usefixtures("_each_addressing")
def test_random_theories_against_their_full_tables(seed):
    maker = RandomRules(seed)
    rules = [maker.formula([], 3) for _ in range(2)] + ["Q(0)"]
    symbols = {**world(rules), **used(rules, {"edge": as_relation(torch.rand(N, N) < 0.3)})}
    models = {"P": Scores(N, N), "Q": Scores(N), "C": Scores(N, N, 3, domains=2, logits=True)}
    models, theory = used(rules, models), ff.Theory(rules)
    found = theory(**{name: model.predicate() for name, model in models.items()}, **symbols)
    expected = theory(**{name: model.table() for name, model in models.items()}, **symbols)
    for model in models.values():
        model.rows()
    torch.testing.assert_close(found.truths, expected.truths, msg=str(rules))
    assert_same_with_gradients(found.loss, expected.loss, [m.weights for m in models.values()])


@pytest.mark.parametrize("text", ["forall x, y: P(x, y)", "forall x, y where edge(x, y): P(y, x)"])
def test_domains_that_are_tensors_give_their_rows(backend, text):
    left = torch.randn(N, 2, 3, device=backend.device, requires_grad=True)
    right = torch.randn(3, N, device=backend.device).T.requires_grad_()
    theory = ff.Theory([text], symbols=world([text])).to(backend.device)
    found = theory(
        P=ff.predicate(lambda a, b: (a[:, 0] * b).sum(1, True), left, right, logits=True)
    )
    expected = theory(P=(left[:, 0] @ right.T).sigmoid())
    assert_same_with_gradients(found.loss, expected.loss, [left, right])


def test_further_axes_give_their_variables_sizes():
    rules = [
        "forall i: exists a, b where a + b == total(i): Digit(left(i), a) & Digit(right(i), b)"
    ]
    model, theory = Scores(50, 10, domains=1), ff.Theory(rules)
    for batch in (4, 4, 3, 9):
        (left, right), total = torch.randint(50, (2, batch)), torch.randint(19, (batch,))
        symbols = {"left": left, "right": right, "total": total}
        found = theory(Digit=model.predicate(), **symbols)
        assert model.rows() == {(n,) for n in [*left.tolist(), *right.tolist()]}
        expected = theory(Digit=model.table(), **symbols)
        assert_same_with_gradients(found.loss, expected.loss, [model.weights])


def test_a_term_of_a_variable_that_only_a_result_sizes_takes_the_whole_table():
    digit, after = Scores(2, 3, domains=1), Scores(N)
    theory = ff.Theory(["forall x, d: Digit(x, d) -> After(d + 1)"])
    found = theory(Digit=digit.predicate(), After=after.predicate())
    assert after.rows() == every(N)
    torch.testing.assert_close(found.loss, theory(Digit=digit.table(), After=after.table()).loss)


@pytest.mark.usefixtures("_each_addressing")
def test_logits_keep_a_tiny_loss():
    sure = ff.predicate(lambda x: torch.full(x.shape, 30.0), 3, logits=True)
    exact = ff.fuzzy_ops.AggregPMeanError(stable=False)
    for text in ("forall x: P(x)", "P(1)", "forall x < 2: P(x + 1)"):
        loss = ff.Theory([text], forall=exact, aggregator=exact)(P=sure).loss
        assert loss.item() == pytest.approx(torch.e**-30, rel=1e-5, abs=0)


def test_predicates_of_one_model_share_its_call():
    model, theory = Scores(N), ff.Theory(["forall x: A(x) -> B(x)", "C(1) & D(1) & D(2)"])
    first, second = torch.tensor([0, 1]), torch.tensor([2, 3])
    domains = {"A": first, "B": second, "C": second, "D": torch.tensor([0, 4, 5])}
    found = theory(**{name: ff.predicate(model.forward, each) for name, each in domains.items()})
    assert model.rows() == every(N)
    expected = theory(**{name: model.table()[each] for name, each in domains.items()})
    assert_same_with_gradients(found.loss, expected.loss, [model.weights])


def test_batches_that_cannot_be_joined_or_would_share_statistics_stay_apart():
    theory, calls = ff.Theory(["forall x: A(x) -> B(x)"]), []
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Sigmoid())
    a, b = torch.randn(2, 5, 1)
    expected = theory(A=model(a)[:, 0], B=model(b + 3)[:, 0]).loss
    model.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(
        theory(A=ff.predicate(model, a), B=ff.predicate(model, b + 3)).loss, expected
    )
    assert len(calls) == 2
    theory(A=ff.predicate(model.eval(), a), B=ff.predicate(model, b))
    assert len(calls) == 3

    def mean(rows):
        return rows.mean(1)

    a, b = torch.rand(5, 2), torch.rand(5, 3)
    found = theory(A=ff.predicate(mean, a), B=ff.predicate(mean, b))
    torch.testing.assert_close(found.loss, theory(A=mean(a), B=mean(b)).loss)


def test_a_plan_is_kept_until_an_index_or_a_mask_changes(monkeypatch):
    made, plan_for = [], plans.plan_for
    monkeypatch.setattr(plans, "plan_for", lambda *given: made.append(1) or plan_for(*given))
    rules = ["forall x, y where edge(x, y) & even(x): P(mother(x), y)"]
    model, theory, symbols = Scores(N, N), ff.Theory(rules), world(rules)

    def rows_and_plans(**changed):
        theory(P=model.predicate(), **{**symbols, **changed})
        return model.rows(), len(made)

    assert rows_and_plans() == rows_and_plans() == ({(3, 1), (0, 2), (5, 1)}, 1)
    assert rows_and_plans(edge=relation({(2, 4)})) == ({(0, 4)}, 2)
    assert rows_and_plans(mother=symbols["mother"].clone()) == ({(3, 1), (0, 2), (5, 1)}, 2)
    symbols["mother"].data[0] = 1
    assert rows_and_plans() == ({(1, 1), (0, 2), (5, 1)}, 3)
    symbols["even"].data[4] = False
    assert rows_and_plans() == ({(1, 1), (0, 2)}, 4)


def test_a_model_that_writes_to_its_indices_spoils_no_later_call():
    theory, shifted = ff.Theory(["P(1) & P(3)"]), ff.predicate(lambda i: i.add_(1) / 10, 5)
    assert float(theory(P=shifted)) == float(theory(P=shifted))


@needs_resident_memory
def test_a_knowledge_graph_costs_by_its_triples():
    entities, kinds, count = 100_000, 10, 20_000  # its table would take 373 GiB
    heads, tails = torch.randint(entities, (2, count))
    triples = torch.stack([heads, torch.randint(kinds, (count,)), tails]).unique(dim=1)
    vectors, ways = (torch.randn(n, 4, requires_grad=True) for n in (entities, kinds))
    rows = []

    def score(head, kind, tail):
        rows.append(len(head))
        return (head * kind * tail.flip(1)).sum(1)

    rules = [
        "forall h, r, t where known(h, r, t): Holds(h, r, t)",
        "forall h, t where known(h, 3, t): Holds(h, 3, t) -> Holds(t, 4, h)",
        "forall h: exists r, t where known(h, r, t): Holds(h, r, t)",
        "Holds(7, 1, 99999)",
    ]
    known = ff.relation(triples, "h r t", (entities, kinds, entities))
    holds = ff.predicate(score, vectors, ways, vectors, logits=True)
    theory = ff.Theory(rules, symbols={"known": known, "Holds": holds})
    assert peak_mebibytes(lambda: theory().loss.backward()) < 64
    assert set(rows) == {triples.shape[1] + int((triples[1] == 3).sum()) + 1}
    truths = score(vectors[triples[0]], ways[triples[1]], vectors[triples[2]]).sigmoid()
    torch.testing.assert_close(theory().truths[0], ff.pmean_error(truths))
    with pytest.raises(ValueError, match="'Holds' is needed on all its 100,000,000,000 tuples"):
        ff.Theory(["forall h, r, t: Holds(h, r, t)"])(Holds=holds)


@pytest.mark.parametrize("text", ["forall x: P(x)", "P(0) & P(1) & P(2)"])
@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [
        (lambda i: [0.5] * 3, TypeError, "'P' must return a tensor, not list"),
        (lambda i: i, TypeError, "'P' must return floats, not torch.int64"),
        (lambda i: torch.rand(3).to_sparse(), TypeError, "'P' returns must be a dense"),
        (lambda i: torch.rand(4), ValueError, r"'P' was given 3 rows .* shape \(4,\)"),
        (lambda i: torch.rand(()), ValueError, r"'P' was given 3 rows .* shape \(\)"),
        (lambda i: torch.rand(3, 2), ValueError, r"'P', of shape \(3, 2\), takes 2 arguments"),
        (lambda i: torch.rand(3, device="meta"), ValueError, "'P' must return a tensor on cpu"),
        (lambda i: i + 0.5, ValueError, r"values of 'P' must lie in \[0, 1\]"),
        (lambda i: i * torch.nan, ValueError, "values of 'P' .* NaN"),
        (lambda i: {}["the model's own"], KeyError, "the model's own"),
    ],
)
def test_a_wrong_result_is_named_after_one_call(text, model, kind, message):
    calls = []
    with pytest.raises(kind, match=message):
        ff.Theory([text])(P=ff.predicate(lambda i: calls.append(1) or model(i), 3))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("P(0)", ValueError, "'P', of shape .* takes 2 arguments, but has 1"),
        ("P", ValueError, "takes 2 arguments, but has 0"),
        ("forall x: P(x, x)", ValueError, "'P' has one variable in two places, .* 6 and 4"),
        ("forall x, y where P(x, y): P(x, y)", TypeError, "'P' is fuzzy"),
        ("P(P(0, 0), 0)", TypeError, "'P' holds truths"),
        ("P(0, 4)", IndexError, "the term 4 leaves axis 1 of 'P'"),
        ("P(0, 0) & P(0 - 1, 0)", IndexError, "leaves axis 0 of 'P'"),
        ("forall x: P(x, mother(x))", IndexError, r"mother\(x\) leaves axis 1"),
        ("forall x: P(x, 1 // (x - 1))", (ZeroDivisionError, IndexError), "the rule 0"),
    ],
)
@pytest.mark.usefixtures("_each_addressing")
def test_a_wrong_use_is_named(text, kind, message):
    model = Scores(N, 4)
    with pytest.raises(kind, match=message):
        ff.Theory([text])(P=model.predicate(), **world([text]))
    assert len(model.calls) <= 1


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((torch.rand(3), 3), TypeError, "module or a function, not Tensor"),
        ((torch.nn.Sigmoid, 3), TypeError, "not the class Sigmoid"),
        ((torch.sigmoid,), ValueError, "one or more domains"),
        ((torch.sigmoid, [1, 2]), TypeError, "a tensor or an int, not list"),
        ((torch.sigmoid, True), TypeError, "a tensor or an int, not bool"),
        ((torch.sigmoid, -1), ValueError, "from 0 to"),
        ((torch.sigmoid, torch.tensor(3)), ValueError, "a row for each individual"),
    ],
)
def test_a_wrong_predicate_is_refused(arguments, kind, message):
    with pytest.raises(kind, match=message):
        ff.predicate(*arguments)


def test_domains_on_two_devices_are_refused():
    astray = ff.predicate(torch.mul, torch.rand(2), torch.rand(2, device="meta"))
    with pytest.raises(ValueError, match="'P' has one on meta"):
        ff.Theory(["P(0, 1)"])(P=astray)


def test_a_bare_model_is_pointed_to_predicate():
    with pytest.raises(TypeError, match="`predicate` makes one from a model"):
        ff.Theory(["P(0)"])(P=torch.nn.Sigmoid())


def test_bools_and_a_squeezed_row_are_truths():
    theory = ff.Theory(["Odd(3) & Half(0)"])
    half = ff.predicate(lambda rows: rows.squeeze(), torch.full((4, 1), 0.5))
    found = theory(Odd=ff.predicate(lambda i: i % 2 == 1, 5), Half=half)
    assert found.truths[0].item() == pytest.approx(0.50005)


def test_a_bound_predicate_is_part_of_the_theory():
    network, people = torch.nn.Bilinear(2, 2, 1), torch.nn.Parameter(torch.randn(N, 2))
    near = ff.predicate(network, people, people, logits=True)
    rules = ["forall x, y where edge(x, y): Near(x, y)"]
    theory = ff.Theory(rules, symbols={"Near": near, **world(rules)})
    assert {*theory.parameters()} == {people, *network.parameters()}
    stored, before = copy.deepcopy(theory.state_dict()), theory().loss
    twins = copy.deepcopy(theory), pickle.loads(pickle.dumps(theory))
    before.backward()
    torch.optim.SGD(theory.parameters(), 0.5).step()
    assert theory().loss < before
    assert all(twin().loss == before for twin in twins)
    theory.load_state_dict(stored)
    assert theory().loss == before
    assert theory.double()().loss.dtype == torch.float64
    with pytest.raises(TypeError, match="Bind the predicate itself"):
        ff.Theory(["Near(0, 1)"], symbols={"Near": ff.atom(near, "x y")})


@pytest.mark.usefixtures("_each_addressing")
def test_a_results_rules_run_no_model_again():
    rules, model = ["forall x, y where edge(x, y): P(x, y)", "P(5, 5)"], Scores(N, N)
    theory = ff.Theory(rules, symbols=world(rules))
    found, expected = theory(P=model.predicate()), theory(P=model.table())
    assert str(found) == str(expected)
    assert str(ff.violations(found.rules[0], 3)) == str(ff.violations(expected.rules[0], 3))
    assert "4 tuples" in ff.explain(found.rules[0])
    assert "P(" in str(found.rules[0])
    assert len(model.calls) == 1


@pytest.mark.usefixtures("_each_addressing")
def test_one_rule_with_free_variables():
    text, model = "exists y where edge(x, y): C(x, y, d)", Scores(N, N, 3, domains=2)
    found = ff.rule(text, C=model.predicate(), **world([text]))
    expected = ff.rule(text, C=model.table(), **world([text]))
    assert_same_with_gradients(found.value, expected.value, [model.weights])
    assert model.rows() == EDGES
    with pytest.raises(ValueError, match="values of 'P' must lie"):
        ff.rule("P(x)", P=ff.predicate(lambda i: i + 0.5, 3))


@pytest.mark.parametrize("logits", [False, True])
def test_a_predicates_atom_as_a_symbol_is_that_predicate(logits):
    model = Scores(N, N, logits=logits)
    atom = ff.atom(ff.predicate(model, N, N), "a b", logits=logits)("b a")
    text = "forall x, y where edge(x, y): P(x, y) -> Q(y, x)"
    theory, edge = ff.Theory([text]), relation(EDGES)
    found = theory(edge=edge, P=atom, Q=model.predicate()).loss
    assert model.rows() == EDGES | BACK
    expected = theory(edge=edge, P=model.table(), Q=model.table()).loss
    assert_same_with_gradients(found, expected, [model.weights])
    ff.rule(text, edge=edge, P=atom, Q=atom)
    assert model.rows() == EDGES | BACK


def test_a_formulas_model_runs_once_in_a_rule_that_has_a_predicate_too():
    one, other = Scores(N), Scores(N)
    found = ff.rule("P(1) & Q(2)", P=~ff.atom(one.predicate(), "x"), Q=other.predicate()).value
    assert (one.rows(), other.rows()) == (every(N), {(2,)})
    expected = ff.rule("~P(1) & Q(2)", P=one.table(), Q=other.table()).value
    torch.testing.assert_close(found, expected)


def test_nothing_is_kept_of_a_relation_that_served_one_step(monkeypatch):
    made, plan_for = [], plans.plan_for

    def noted(*arguments):
        made.append(weakref.ref((plan := plan_for(*arguments)).rows))
        return plan

    monkeypatch.setattr(plans, "plan_for", noted)
    theory = ff.Theory(["forall x, y where batch(x, y): batch(x, y) -> P(x, y)"])
    batch = ff.relation(torch.tensor([[0, 1], [2, 3]]), "x y", N, values=torch.rand(2))
    tuples = [weakref.ref(each.value) for each in batch._bound.bindings[:-1]]
    theory(batch=batch, P=Scores(N, N).predicate()).loss.backward()
    del batch
    gc.collect()
    assert len(made) == 1
    assert not any(each() is not None for each in (*made, *tuples))


def test_the_plans_of_many_large_predicates_are_all_kept(monkeypatch):
    made, plan_for = [], plans.plan_for
    monkeypatch.setattr(plans, "plan_for", lambda *given: made.append(1) or plan_for(*given))
    monkeypatch.setattr(surveys, "_OVERHEAD", 2**30)
    theory = ff.Theory([f"forall x, y where edge(x, y): P{n}(x, {n})" for n in range(N)])
    symbols = {"edge": relation(EDGES), **{f"P{n}": Scores(N, N).predicate() for n in range(N)}}
    for _ in range(2):
        theory(**symbols)
    assert len(made) == N
