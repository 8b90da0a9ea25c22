"""An atom of a predicate runs its model when a formula is read, on the tuples that this needs."""

import copy
import pickle

import pytest
import torch

import fastfuzzy as ff
from tests.support import predicates
from tests.support.memory import needs_resident_memory, peak_mebibytes
from tests.support.predicates import Scores, assert_same_with_gradients, every

N = 5
EDGES = {(0, 1), (1, 2), (2, 2), (4, 1)}
EDGE = ff.relation(torch.tensor(sorted(EDGES)).T, "x y", N)
BACK = {(y, x) for x, y in EDGES}


@pytest.fixture(params=predicates.WAYS, autouse=True)
def _each_addressing(request, monkeypatch):
    yield from predicates.addressing(request.param, monkeypatch)


CASES = {
    "open": (lambda p: p("y x") & p("x y"), every(N, N)),
    "diagonal": (lambda p: ff.forall("x", ~p("x x")), {(x, x) for x in range(N)}),
    "guarded": (lambda p: ff.forall("x y", p("x y").implies(p("y x")), where=EDGE), EDGES | BACK),
    "partly bound": (lambda p: ff.exists("y", p("x y"), where=EDGE).under("godel"), EDGES),
    "two guards": (
        lambda p: (
            ff.forall("x y", p("x y"), where=EDGE) & ff.forall("x y", p("x y"), where=EDGE("y x"))
        ),
        EDGES | BACK,
    ),
    "bound again": (
        lambda p: ff.forall("x y", ff.exists("y", p("x y")), where=EDGE),
        {(x, y) for x, _ in EDGES for y in range(N)},
    ),
    "guarded and diagonal": (
        lambda p: ff.exists("y", p("x y"), where=EDGE) | p("x x"),
        EDGES | {(x, x) for x in range(N)},
    ),
    "guarded and dense": (lambda p: ff.exists("y", p("x y"), where=EDGE) | p("x y"), every(N, N)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("further", [False, True])
def test_one_call_on_the_rows_that_are_needed(case, further):
    build, rows = CASES[case]
    model = Scores(N, N, *[3] * further, domains=2, logits=further)
    found, expected = (
        build(lambda names, table=table: ff.atom(table, names + " d" * further))
        for table in (model.predicate(), model.table())
    )
    assert not model.calls
    assert found.variables == expected.variables
    assert_same_with_gradients(found.value, expected.value, [model.weights], retain_graph=True)
    assert_same_with_gradients(found.loss, expected.loss, [model.weights])
    assert model.rows() == rows


def test_a_knowledge_base_calls_a_model_once_for_all_its_rules():
    model = Scores(N, N)

    def rules(table):
        guarded = ff.forall("x y", ff.atom(table(), "x y"), where=EDGE)
        return ff.KnowledgeBase([guarded, ff.exists("x", ff.atom(table(), "x x"))])

    found, expected = rules(model.predicate), rules(model.table)
    assert_same_with_gradients(found.loss, expected.loss, [model.weights])
    torch.testing.assert_close(found.truths, expected.truths)
    assert model.rows() == EDGES | {(x, x) for x in range(N)}


def test_a_value_that_was_read_without_gradients_is_computed_again():
    model = Scores(N)
    formula = ff.forall("x", ff.atom(model.predicate(), "x"))
    with torch.no_grad():
        assert not formula.value.requires_grad
    assert formula.loss.requires_grad
    assert formula.value.requires_grad
    assert len(model.calls) == 2


def test_a_formula_that_is_a_symbol_runs_its_model_at_each_call():
    model, theory = Scores(N), ff.Theory(["forall x: Not(x)"])
    symbol = ~ff.atom(model.predicate(), "x")
    before = theory(Not=symbol).loss
    model.weights.detach().add_(1)
    assert theory(Not=symbol).loss > before


def test_printing_runs_no_model_and_the_tools_run_it_once():
    model = Scores(N, N, 3, domains=2)
    atom = ff.atom(model.predicate(), "x y d", name="Near")
    rule = ff.forall("x y d", atom, where=EDGE)
    assert (repr(atom), str(atom)) == ("Formula(x=5, y=5, d=?)", "Near(x,y,d)")
    assert not model.calls
    assert "4 tuples" in ff.explain(rule)
    assert model.rows() == EDGES
    expected = ff.forall("x y d", ff.atom(model.table(), "x y d"), where=EDGE)
    assert str(ff.violations(rule)) == str(ff.violations(expected))
    assert model.rows() == EDGES
    torch.testing.assert_close(atom.table("d y x"), model.table().permute(2, 1, 0))


def test_diagnose():
    model = Scores(N)
    found, expected = (
        ff.diagnose(ff.forall("x", ff.atom(each, "x")))
        for each in (model.predicate(), model.table())
    )
    assert str(found) == str(expected)


def test_clauses_over_a_results_axis():
    model, clauses = Scores(N, 3, domains=1), ff.Clauses([[1, -3], [2, 3]])
    found, expected = (clauses(ff.atom(t, "x l"), "l") for t in (model.predicate(), model.table()))
    assert_same_with_gradients(found.value, expected.value, [model.weights])


def test_copies():
    rule = ff.forall("x y", ff.atom(Scores(N, N).predicate(), "x y"), where=EDGE)
    for twin in (copy.deepcopy(rule), pickle.loads(pickle.dumps(rule))):
        assert twin.value == rule.value


def test_mistakes_name_the_predicate():
    pairs, beyond = Scores(N, 2, domains=1).predicate(), ff.predicate(lambda i: i + 0.5, N)
    with pytest.raises(ValueError, match=r"one name for each axis, .* Predicate\(Scores, 5 by 5\)"):
        ff.atom(Scores(N, N).predicate(), "x")
    with pytest.raises(ValueError, match=r"predicate over \(x\) has the shape \(5, 2\)"):
        _ = ff.atom(pairs, "x").value
    with pytest.raises(ValueError, match="'d' has two sizes: 2 and 3, with the predicate 'Two'"):
        _ = (ff.atom(pairs, "x d", name="Two") & ff.atom(torch.rand(3), "d")).value
    with pytest.raises(ValueError, match="values of the predicate 'Far' must lie"):
        _ = ff.atom(beyond, "x", name="Far").value
    assert ff.atom(beyond, "x", check=False).value.max() == 4.5
    with pytest.raises(ValueError, match="where takes relations"):
        ff.forall("x", ff.atom(torch.rand(N), "x"), where=ff.atom(beyond, "x"))


@needs_resident_memory
def test_a_huge_graph_costs_by_its_edges():
    nodes = 300_000
    edges = torch.randint(nodes, (2, 10_000)).unique(dim=1)
    edge, vectors = ff.relation(edges, "x y", nodes), torch.randn(nodes, 2, requires_grad=True)
    near = ff.atom(ff.predicate(lambda a, b: (a * b).sum(1), vectors, vectors), "x y", logits=True)
    assert peak_mebibytes(lambda: ff.forall("x y", near, where=edge).loss.backward()) < 64
    expected = ff.pmean_error(vectors[edges].prod(0).sum(1).sigmoid())
    torch.testing.assert_close(ff.forall("x y", near, where=edge).value, expected)
