"""What a formula shows of itself: its text, its number and its explanation."""

import functools
import operator
import re

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._base import units

A, B, C = (ff.atom(torch.rand(3), "x", name=name) for name in "ABC")


def test_a_rule_prints_as_logic():
    smokes = torch.rand(3)
    friends = ff.atom(torch.randn(3, 3), "x y", logits=True, name="Friends")
    first, second = (ff.atom(smokes, name, name="Smokes") for name in "xy")
    rule = ff.forall("x y", (friends & first).implies(second))
    assert str(rule) == f"{rule.under('godel')}" == "∀x,y (Friends(x,y) ∧ Smokes(x) → Smokes(y))"


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        (A & B & C, "A(x) ∧ B(x) ∧ C(x)"),
        (A & (B & C), "A(x) ∧ (B(x) ∧ C(x))"),
        ((A | B) & ~C, "(A(x) ∨ B(x)) ∧ ¬C(x)"),
        (~(A & B) | C, "¬(A(x) ∧ B(x)) ∨ C(x)"),
        (A.implies(B).implies(C), "(A(x) → B(x)) → C(x)"),
        (A.iff(B | C), "A(x) ↔ B(x) ∨ C(x)"),
        (A.iff(B).under("lukasiewicz") & C, "(A(x) ↔ B(x)) ∧ C(x)"),
        (~ff.exists("x", A, where=ff.atom(torch.ones(3) > 0, "x", name="G")), "¬∃x:[G(x)] A(x)"),
        (ff.forall("x", A) & ff.atom(torch.tensor(0.5), name="Rain"), "∀x A(x) ∧ Rain"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_brackets_stand_only_where_they_are_needed(formula, text):
    assert str(formula) == text


def test_unnamed_tensors_are_numbered():
    r, s = torch.rand(2, 3, 3)
    assert str(ff.atom(r, "x y") & ff.atom(r, "y y") | ff.atom(s, "y x")) == (
        "P1(x,y) ∧ P1(y,y) ∨ P2(y,x)"
    )


def test_a_number_is_not_one_that_an_atom_has_as_its_name():
    assert str(ff.atom(torch.rand(())) & ff.atom(torch.rand(()), name="P1")) == "P2 ∧ P1"


def test_long_formulas_are_cut_short():
    chain, doubled = functools.reduce(operator.and_, [A] * 5000), A
    for _ in range(100):
        doubled = doubled | doubled
    for formula in (chain, doubled, chain.under("godel"), doubled.under("godel")):
        assert re.fullmatch(r"A\(x\) .{100,160}…", str(formula))


def test_float_reads_a_closed_formula():
    rule = ff.forall("x", ff.atom(torch.tensor([0.25, 0.75], requires_grad=True), "x"))
    assert float(rule) == pytest.approx(0.44094946)
    assert f"{rule:.2f}, {rule:>9}" == "0.44,  ∀x P1(x)"
    assert rule.value.requires_grad
    with pytest.raises(ValueError, match=r"\(x\) are free in A\(x\)"):
        float(A)


def test_satagg_takes_formulas():
    rules = ff.forall("x", A), ff.exists("x", B)
    sat = ff.fuzzy_ops.SatAgg()
    assert sat(rules[0], rules[1].value) == sat(*[rule.value for rule in rules])
    with pytest.raises(ValueError, match=r"shapes \[\(3,\)\]"):
        sat(A)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(1.23e-4, "0.12 ms"), (0.151, "150 ms"), (12.3, "12 s"), (200, "3.3 min"), (1e6, "12 days")],
)
def test_times_can_be_read(seconds, text):
    assert units.duration(seconds) == text


def test_explain_gives_the_aggregator_time_and_memory():
    r = torch.tensor(0.5).expand(16384, 16384)
    xy, yz, xz = (ff.atom(r, names, check=False) for names in ("x y", "y z", "x z"))
    rule = ff.forall("x y z", (xy & yz).implies(xz), aggregator=ff.fuzzy_ops.AggregMin())
    text = ff.explain(rule.under("godel"))
    assert "with the minimum" in text
    # Only the conclusion of Gödel's implication gets a gradient, which is summed in float64.
    assert re.search(r"streaming \(cpu\), about [\d.]+ (min|hours) and 3 GiB of memory", text)


def test_explain_counts_every_pass_and_mask():
    edge = ff.relation([[0, 1], [1, 2]], "x y", 3000)
    a = ff.atom(torch.rand(3000), "x")
    text = ff.explain(ff.forall("x", a.implies(ff.exists("y", a("y"), where=~edge))))
    assert "A relation is built as its dense mask; values: 9,000,000 (8.6 MiB)" in text
    assert "Masks are joined; values: 9,000,000" in text
    assert re.search(r"^In all: about [\d.]+ ms and 17 MiB", text.splitlines()[-1])


def test_explain_sees_that_the_mask_of_a_sliced_relation_is_sparse():
    is_a = ff.relation(torch.stack([torch.arange(100), torch.arange(100) // 5]), "a b", 100)
    text = "forall x, b < 20: S(x, b) -> exists[max] a where is_a(a, b): S(x, a)"
    rule = ff.rule(text, S=torch.rand(20_000, 100), is_a=is_a)
    assert "the guard is true at about 100 of its 2,000 points" in ff.explain(rule)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"p": 2.5}, "p is not a whole number"),
        ({"aggregator": ff.fuzzy_ops.AggregMax()}, "the aggregator is no p-mean"),
    ],
)
def test_explain_gives_the_real_reason_under_a_relation(options, reason):
    holds = ff.atom(torch.rand(3, 200, 200), "a x y")
    body = (holds & holds("b y z")).implies(holds("a x z"))
    pairs = ff.relation([[0, 1], [1, 2]], "a b", 3)
    rule = ff.forall("a b", ff.forall("x y z", body, **options), where=pairs)
    assert f"why:  no contraction: {reason}" in ff.explain(rule).split("Quantifier")[1]


def test_explain_says_what_falls_to_plain_pytorch_or_is_stored():
    labels = ff.atom(torch.rand(50, 4), "x label")
    assert "blocks of plain PyTorch: no kernel serves this p" in ff.explain(
        ff.forall("x", labels, -2)
    )
    each = ff.Clauses([[1, -3], [2, 4]])(labels, "label")
    assert "one pass that stores nothing" in ff.explain(ff.forall("x", each))
    text = ff.explain(ff.forall("x", each, 0.5))
    assert "stored for each row, since p is not a number from 1 up" in text
