"""A relation with values is its dense table, and as a guard it is its tuples."""

import copy
import pickle

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._base import caches
from fastfuzzy._sparse import operators
from fastfuzzy._theory import reading
from tests.support.memory import needs_resident_memory, peak_mebibytes
from tests.support.predicates import assert_same_with_gradients

N = 5
PAIRS = torch.tensor([[3, 0, 1, 2, 4], [1, 1, 2, 2, 0]])


def learnt(device="cpu", dtype=torch.float32):
    """One of them is 0, and still a tuple."""
    return torch.tensor([0.9, 0.0, 0.3, 1.0, 0.6], device=device, dtype=dtype, requires_grad=True)


def dense(values):
    table = values.new_zeros(N, N).index_put((*PAIRS.to(values.device),), values)
    mask = torch.zeros(N, N, dtype=torch.bool).index_put((*PAIRS,), torch.tensor(True))
    return table, mask.to(values.device)


FORMULAS = {
    "alone": lambda w, _, a: w,
    "turned": lambda w, _, a: w("y x") & a,
    "diagonal": lambda w, _, a: w("x x"),
    "dense": lambda w, _, a: ff.forall("x y", (w & a).implies(a("y"))),
    "its own guard": lambda w, edge, a: ff.forall("x y", (w & a).implies(a("y")), where=edge),
    "off its tuples": lambda w, edge, a: ff.exists("y", w("y x") | w, where=edge),
    "joined": lambda w, edge, a: ff.exists("y z", w & w("y z"), where=edge & edge("y z")),
    "negated guard": lambda w, edge, a: ff.forall("y", a("y"), where=~edge),
    "lukasiewicz": lambda w, edge, a: ff.forall("x y", w.implies(a), where=edge).under(
        "lukasiewicz"
    ),
}


@pytest.mark.parametrize("case", FORMULAS)
def test_against_the_dense_table(backend, case):
    values, a = learnt(backend.device), torch.rand(N, device=backend.device, requires_grad=True)
    weight = ff.relation(PAIRS.to(backend.device), "x y", N, values=values)
    found = FORMULAS[case](weight, weight, ff.atom(a, "x"))
    expected = FORMULAS[case](*[ff.atom(each, "x y") for each in dense(values)], ff.atom(a, "x"))
    assert found.variables == expected.variables
    assert_same_with_gradients(found.value, expected.value, [values, a])


RULES = [
    "forall x, y where {guard}(x, y): W(x, y) & A(x) -> A(y)",
    "forall x: exists y where {guard}(y, x) & x != y: W(y, x)",
    "forall x where {guard}(x, 1): W(x, x % 3) | A(x)",
    "W(3, 1) & ~W(0, 0)",
]


def in_a_theory(**symbols):
    return ff.Theory([rule.format(guard="W") for rule in RULES], symbols=symbols)


def expected_loss(values, a):
    table, mask = dense(values)
    return ff.Theory([rule.format(guard="mask") for rule in RULES])(W=table, mask=mask, A=a).loss


@pytest.fixture(params=["small", "large"])
def _each_size(request, monkeypatch):
    """A large relation is read at terms without its dense table."""
    if request.param == "large":
        monkeypatch.setattr(reading, "_MOST_GATHERED", {"other": 0})
    caches.clear_tables()
    yield
    caches.clear_tables()


@pytest.mark.usefixtures("_each_size")
def test_in_a_theory(backend):
    values, a = learnt(backend.device), torch.rand(N, device=backend.device, requires_grad=True)
    found = in_a_theory()(W=ff.relation(PAIRS.to(backend.device), "x y", N, values=values), A=a)
    assert_same_with_gradients(found.loss, expected_loss(values, a), [values, a])
    assert str(found.rules[0]) == "∀x,y:[W(x,y)] (W(x,y) ∧ A(x) → A(y))"


def test_bound_values_are_learnt_stored_and_checked():
    values, a = torch.nn.Parameter(learnt().detach()), torch.rand(N)
    theory = in_a_theory(W=ff.relation(PAIRS, "x y", N, values=values))
    assert [*theory.parameters()] == [values]
    values.detach().mul_(0.5)
    other = in_a_theory(W=ff.relation(PAIRS.flip(0), "x y", N, values=torch.rand(5)))
    other.load_state_dict(theory.state_dict())
    for each in (theory, other, copy.deepcopy(theory), pickle.loads(pickle.dumps(theory))):
        torch.testing.assert_close(each(A=a).loss, expected_loss(values, a))
    values.detach()[0] = 2
    with pytest.raises(ValueError, match="values of 'W' must lie"):
        theory(A=a)


def test_second_derivatives():
    def loss(logits, a):
        return in_a_theory()(W=ff.relation(PAIRS, "x y", N, values=logits.sigmoid()), A=a).loss

    leaves = [torch.rand(N, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradgradcheck(loss, leaves, fast_mode=True)


def test_compiled():
    theory, values, a = in_a_theory(), learnt(), torch.rand(N)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def losses(pairs):
        weight = ff.relation(pairs, "x y", N, values=values)
        return theory(W=weight, A=a).loss, ff.forall("x y", weight, where=weight).value

    expected = torch.stack([expected_loss(values, a), ff.pmean_error(values)])
    assert_same_with_gradients(torch.stack(losses(PAIRS)), expected, [values])
    with pytest.raises(ValueError, match="is repeated"):
        losses(PAIRS.clamp_max(1))


def test_the_same_indices_are_sorted_once_and_changed_ones_again(monkeypatch):
    calls, numbered, pairs = [], operators.numbered, PAIRS.clone()
    monkeypatch.setattr(operators, "numbered", lambda each: calls.append(1) or numbered(each))
    for values in torch.rand(2, 5):
        assert ff.relation(pairs, "x y", N, values=values).value[3, 1] == values[0]
    assert len(calls) == 1
    pairs.data[1, 0] = 4
    assert ff.relation(pairs, "x y", N, values=values).value[3, 4] == values[0]


def test_a_copy_is_still_a_guard():
    weight = pickle.loads(pickle.dumps(ff.relation(PAIRS, "x y", N, values=learnt())))
    torch.testing.assert_close(
        ff.forall("x y", weight, where=weight).value, ff.pmean_error(learnt())
    )


def test_with_no_tuples():
    empty = ff.relation(PAIRS[:, :0], "x y", N, values=torch.empty(0))
    assert not empty.value.any()
    assert ff.forall("x y", empty, where=empty).value == 1


@pytest.mark.parametrize(
    ("pairs", "values", "kind", "message"),
    [
        (PAIRS[:, [0, 2, 0]], torch.rand(3), ValueError, r"\(3, 1\) is repeated"),
        (PAIRS, torch.rand(4), ValueError, r"shape \(5,\), one for each tuple"),
        (PAIRS, torch.rand(5, 1), ValueError, r"shape \(5,\), one for each tuple"),
        (PAIRS, torch.rand(5) + 1, ValueError, r"values must lie in \[0, 1\]"),
        (PAIRS, [0.5] * 5, TypeError, "values must be a tensor"),
        (PAIRS + 1, torch.rand(5), ValueError, "out of range"),
    ],
)
def test_mistakes(pairs, values, kind, message):
    with pytest.raises(kind, match=message):
        ff.relation(pairs, "x y", N, values=values)


@needs_resident_memory
def test_under_its_guard_it_costs_by_its_tuples():
    nodes = 300_000
    edges = torch.randint(nodes, (2, 10_000)).unique(dim=1)
    values, a = torch.rand(edges.shape[1], requires_grad=True), torch.rand(nodes)
    at_terms = "forall x, y where W(x, y): W(y, 7) | W(x, (y + 1) % 9) | ~W(0, 1)"
    theory = ff.Theory(["forall x, y where W(x, y): W(x, y) -> A(y)", at_terms])

    def truth():
        return theory(W=ff.relation(edges, "x y", nodes, values=values), A=a).truths[0]

    assert peak_mebibytes(lambda: truth().backward()) < 64
    torch.testing.assert_close(truth(), ff.pmean_error(ff.implies_reichenbach(values, a[edges[1]])))


@pytest.mark.parametrize("count", [2, 4])
def test_a_state_with_another_number_of_tuples_is_refused_whole(count):
    def theory(pairs):
        values = torch.nn.Parameter(torch.rand(pairs.shape[1]))
        link = ff.relation(pairs, "x y", N, values=values)
        return ff.Theory(["exists x, y where link(x, y): link(x, y)"], symbols={"link": link})

    own = theory(PAIRS[:, :3])
    before = float(own())
    with pytest.raises(RuntimeError, match="size mismatch"):
        own.load_state_dict(theory(PAIRS[:, -count:]).state_dict())
    assert float(own()) == before
