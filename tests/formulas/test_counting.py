import itertools
import math
import pickle

import pytest
import torch

import fastfuzzy as ff
from tests.support.formulas import on_each_streaming_backend

COUNTS = [ff.exactly, ff.at_least, ff.at_most]


def at_least(k, truths, logic):
    """Of a list of tensors, straight from the definitions."""
    one = torch.ones((), dtype=torch.float64)
    if not 0 < k <= len(truths):
        return one * (k <= 0)
    ranked = torch.stack(truths).cpu().sort(descending=True).values
    if logic == "godel":
        return ranked[k - 1]
    if logic == "lukasiewicz":
        return (ranked[:k].sum() - k + 1).clamp_min(0)
    ways = [each for each in itertools.product((0, 1), repeat=len(truths)) if sum(each) >= k]
    return sum(torch.where(torch.tensor(way).bool(), ranked, 1 - ranked).prod() for way in ways)


def expected_count(count, k, truths, logic):
    least, most = (
        at_least(k, truths, logic),
        at_least(len(truths) - k, [1 - u for u in truths], logic),
    )
    if count is not ff.exactly:
        return least if count is ff.at_least else most
    if logic == "godel":
        return least.minimum(most)
    return (least + most - 1).clamp_min(0)


@on_each_streaming_backend
@pytest.mark.may_fall_back
@pytest.mark.parametrize(
    ("logic", "expected"),
    [("product", 0.674), ("probability", 0.674), ("godel", 0.8), ("lukasiewicz", 0.6)],
)
def test_exactly_one_of_the_worked_example(backend, logic, expected):
    rule = ff.exactly(1, "d", ff.atom(backend.tensor([0.9, 0.1, 0.2]), "d")).under(logic)
    assert rule.value.item() == pytest.approx(expected, abs=1e-6)
    assert rule.loss.item() == pytest.approx(1 - expected, abs=1e-6)
    assert rule.log_value.item() == pytest.approx(math.log(expected), abs=1e-6)
    if backend.name in ("cpu", "triton") and expected == 0.674:
        assert sum(program.reducer.kind == "tally" for program in backend.programs) == 3


@on_each_streaming_backend
@pytest.mark.parametrize(
    "guard", [None, "mask", pytest.param("relation", marks=pytest.mark.slow_when_interpreted)]
)
@pytest.mark.parametrize("k", [0, 2, pytest.param(5, marks=pytest.mark.slow_when_interpreted)])
@pytest.mark.parametrize("logic", ["product", "godel", "lukasiewicz"])
@pytest.mark.parametrize("count", COUNTS)
def test_against_the_definitions(backend, count, logic, k, guard):
    table = backend.tensor(torch.rand(4, 5), torch.float64)
    mask = torch.arange(4)[:, None] < torch.arange(5) if guard else torch.ones(4, 5).bool()
    where = guard and ff.atom(mask.to(backend.device), "d x")
    if guard == "relation":
        where = ff.relation(mask.nonzero().T.to(backend.device), "d x", (4, 5))
    hidden = torch.where(mask.to(backend.device), table, math.nan)
    found = count(k, "d", ff.atom(hidden, "d x", check=False), where).under(logic).value.cpu()
    rows = [expected_count(count, k, [*table[mask[:, x], x]], logic) for x in range(5)]
    torch.testing.assert_close(found, expected := torch.stack(rows))
    ours, theirs = [
        torch.autograd.grad(v.square().sum() + 0 * table.sum().cpu(), table)
        for v in (found, expected)
    ]
    torch.testing.assert_close(ours, theirs)


@on_each_streaming_backend
@pytest.mark.parametrize("logic", ["godel", "lukasiewicz"])
def test_truths_that_tie_share_the_gradient(backend, logic):
    table = backend.tensor([0.875, 0.75, 0.75, 0.75, 0.125])
    ff.at_least(2, "d", ff.atom(table, "d")).under(logic).value.backward()
    assert table.grad.tolist() == pytest.approx([int(logic != "godel"), 1 / 3, 1 / 3, 1 / 3, 0])


@on_each_streaming_backend
@pytest.mark.parametrize("side", ["value", "loss", "log_value"])
def test_two_derivatives_through_a_body_and_a_guard(backend, side):
    where = ff.atom(torch.tensor([[1, 1, 0], [1, 1, 1]], device=backend.device).bool(), "x y")

    def function(u, z):
        body = ff.atom(u, "x y", check=False) & ff.atom(z, "y w", logits=True)
        return getattr(ff.exactly(1, "y", body, where), side)

    tensors = (
        backend.tensor(torch.rand(2, 3), torch.float64),
        backend.tensor(torch.randn(3, 2), torch.float64),
    )
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@on_each_streaming_backend
@pytest.mark.parametrize("bound", ["a", "b", "c", "a c", "c b", "a b c"])
def test_any_axes_may_be_counted(backend, bound):
    table = backend.tensor(torch.rand(19, 2, 3).permute(2, 1, 0) / 4)
    dims = ["abc".index(name) for name in bound.split()]
    found = ff.exactly(1, bound, ff.atom(table, "a b c")).value
    wide = table.double()
    expected = (1 - wide).log().sum(dims).exp() * (wide / (1 - wide)).sum(dims)
    torch.testing.assert_close(found, expected.float())
    torch.testing.assert_close(*[torch.autograd.grad(v.sum(), table) for v in (found, expected)])


@on_each_streaming_backend
@pytest.mark.slow_when_interpreted
def test_a_long_row_is_binomial_in_logarithms_where_its_value_underflows(backend):
    events, k, logits = 600, 7, backend.tensor(torch.zeros(600))
    rule = ff.exactly(k, "d", ff.atom(logits, "d", logits=True))
    assert rule.value == 0
    expected = math.log(math.comb(events, k)) - events * math.log(2)
    assert rule.log_value.item() == pytest.approx(expected, rel=1e-6)
    rule.log_value.backward()
    torch.testing.assert_close(logits.grad, torch.full_like(logits, k / events - 0.5))


def test_a_solved_sudoku_is_true_and_a_nearly_solved_one_keeps_its_loss():
    rows = torch.arange(9)[:, None]
    board = torch.nn.functional.one_hot((3 * rows + rows // 3 + torch.arange(9)) % 9).float()
    rules = [
        f"forall {kept}: exactly[1] {bound}: Has(r, c, d)"
        for kept, bound in [("r, c", "d"), ("r, d", "c"), ("c, d", "r")]
    ]
    theory = ff.Theory(
        rules, forall=ff.fuzzy_ops.AggregProd(), aggregator=ff.fuzzy_ops.AggregProd()
    )
    assert theory(Has=board).value == 1
    confident = ff.atom(60 * board - 30, "r c d", logits=True)
    assert theory(Has=confident).loss.item() == pytest.approx(243 * 9 * math.exp(-30), rel=1e-4)


@on_each_streaming_backend
def test_a_nan_that_counts_is_never_dropped(backend):
    atom = ff.atom(backend.tensor([0.9, math.nan, 0.2]), "d", check=False)
    for count, logic in itertools.product(COUNTS, ["product", "godel", "lukasiewicz"]):
        assert count(1, "d", atom).under(logic).value.isnan()


@pytest.mark.parametrize("logic", ["product", "godel", "lukasiewicz"])
def test_no_groundings(logic):
    atom = ff.atom(torch.rand(2, 0), "x d")
    found = [count(k, "d", atom).under(logic).value.tolist() for count in COUNTS for k in (0, 1)]
    assert found == [[each] * 2 for each in (1, 0, 1, 0, 1, 1)]


def test_an_inner_logic_wins_and_survives_pickling():
    inner = ff.exactly(1, "d", ff.atom(torch.tensor([0.9, 0.1, 0.2]), "d", name="A")).under("godel")
    rule = pickle.loads(pickle.dumps(inner.under(ff.Logic(and_op=ff.fuzzy_ops.AndYager()))))
    assert (str(rule), float(rule)) == ("∃=1 d A(d)", pytest.approx(0.8))


def test_mistakes_are_named():
    atom = ff.atom(torch.rand(3), "d")
    with pytest.raises(TypeError, match=r"whole number, not 1\.5"):
        ff.exactly(1.5, "d", atom)
    for k in (-1, 1001):
        with pytest.raises(ValueError, match=f"from 0 to 1,000, not {k}"):
            ff.at_most(k, "d", atom)
    with pytest.raises(TypeError, match="counting is defined for"):
        ff.exactly(1, "d", atom).under(ff.Logic(and_op=ff.fuzzy_ops.AndYager()))


@pytest.mark.parametrize(
    "text",
    [
        "at_most[2] d where d > 0: A(d)",
        "AtMost [k] d where d > 0. A(d)",
        "atmost[k*1] d where d>0: A(d)",
    ],
)
def test_as_text(text):
    table, k = torch.rand(5), {"k": 2} if "k" in text else {}
    theory = ff.Theory([text], aggregator=ff.fuzzy_ops.AggregMean())
    expected = ff.at_most(2, "d", ff.atom(table[1:], "d")).value
    torch.testing.assert_close(theory(A=table, **k).value, expected)
    torch.testing.assert_close(ff.rule(theory.extra_repr()[3:], A=table, **k).value, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exactly 1 d: A(d)", r"written 'exactly\[1\] x"),
        ("exactly(1) d: A(d)", r"written 'exactly\[1\] x"),
        ("at least 2 d: A(d)", r"written 'at_least\[1\] x"),
        ("at_most[k=2] d: A(d)", r"written 'at_most\[1\] x"),
        ("∃! d: A(d)", r"exactly\[1\]"),
        ("exactly[0.5] d: A(d)", "whole number"),
        ("exactly[-1] d: A(d)", "from 0 to 1,000"),
        ("forall x: exactly[x] d: A(d) & A(x)", "a count cannot depend on the variable 'x'"),
    ],
)
def test_mistakes_in_text_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        ff.rule(text, A=torch.rand(3))


def test_the_words_that_count_are_still_names():
    assert (
        float(ff.rule("exactly(0) & at_most", exactly=torch.ones(1), at_most=torch.ones(()))) == 1
    )
