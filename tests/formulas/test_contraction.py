"""What is particular to contractions: float32 products, and when the planner takes one."""

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import products
from fastfuzzy._formula import evaluate
from fastfuzzy._plan import planner, rates
from tests.support.backends import forget_choices
from tests.support.formulas import World, exact_transitivity, hi, implies, lo, transitivity


@pytest.fixture
def product_dtypes(monkeypatch):
    """Of each matrix product that BLAS is given."""
    seen, multiply = [], products._multiply

    def recorded(first, *arguments, **options):
        seen.append(first.dtype)
        multiply(first, *arguments, **options)

    monkeypatch.setattr(products, "_multiply", recorded)
    return seen


def chain(a, b, c, p):
    body = (ff.atom(a, "x y") & ff.atom(b, "y z")).implies(ff.atom(c, "x z"))
    return evaluate.value_of(ff.forall("x y z", body, p)._bound, planner.CONTRACTION)


@pytest.mark.parametrize(
    ("p", "length", "dtype"),
    [
        (1, 256, torch.float32),
        (1, 257, torch.float32),  # its many pieces are added in float64
        (1, 400, torch.float64),
        (2, 104, torch.float32),
        (2, 512, torch.float32),
        (3, 700, torch.float32),
        (4, 50, torch.float64),  # its powers could be subnormal in float32
    ],
)
def test_equal_terms_which_all_round_the_same_way(product_dtypes, p, length, dtype):
    """On a rule that is almost wholly false, so that the value shows all of the error."""
    for premise in torch.linspace(0.9, 1, 40):
        a, b = premise.repeat(length, length).requires_grad_(), torch.ones(length, length)
        value = chain(a, b, torch.zeros(length, length), p)
        exact_premise = premise.double().requires_grad_()
        expected = hi(implies(lo(exact_premise) * lo(1.0), 0.0))
        assert value.item() == pytest.approx(expected.item(), abs=1e-6)
    (found,), (right,) = torch.autograd.grad(value, a), torch.autograd.grad(expected, exact_premise)
    torch.testing.assert_close(found.double() * a.numel(), right.expand_as(a), rtol=1e-5, atol=0)
    assert set(product_dtypes) == {dtype}


def test_autocast_and_low_precision_in_backward_alone(product_dtypes):
    r = torch.rand(48, 48, requires_grad=True)
    value, precision = chain(r, r, r, 2), torch.get_float32_matmul_precision()
    (right,) = torch.autograd.grad(exact_transitivity(r.double(), 2), r)
    for setting in ("highest", "medium"):
        torch.set_float32_matmul_precision(setting)
        try:
            with torch.autocast("cpu"):
                (found,) = torch.autograd.grad(value, r, retain_graph=True)
        finally:
            torch.set_float32_matmul_precision(precision)
        torch.testing.assert_close(found, right, rtol=0, atol=1e-5 * right.abs().max().item())
    assert set(product_dtypes) == {torch.float32}


def test_second_derivatives_are_matrix_products_too(product_dtypes):
    tensors = [
        torch.rand(size, dtype=torch.float64) * 0.9 + 0.05 for size in [(3, 4), (4, 5), (3, 5)]
    ]
    leaves = [tensor.requires_grad_() for tensor in tensors]
    assert torch.autograd.gradgradcheck(lambda *t: chain(*t, 2), leaves, check_batched_grad=True)
    assert product_dtypes


def test_a_wide_guard_over_few_classes_is_streamed():
    memberships = torch.rand(2708, 7)
    guard = ff.atom(torch.zeros((), dtype=torch.bool).expand(2708, 2708), "x y")
    same = ff.atom(memberships, "x c").iff(ff.atom(memberships, "y c"))
    assert "plan: streaming" in ff.explain(ff.forall("x y c", same, where=guard))


@pytest.mark.parametrize(
    ("capability", "multiprocessors", "strategy"),
    [((9, 0), 132, "contraction"), ((7, 5), 40, "streaming"), ((8, 9), 128, "streaming")],
    ids=["H100", "T4", "RTX 4090"],
)
def test_a_card_with_weak_float64_streams_many_products(
    monkeypatch, capability, multiprocessors, strategy
):
    monkeypatch.setattr(rates, "of", lambda _, d: rates.of_gpu(capability, multiprocessors, d))
    forget_choices()
    rule = transitivity(torch.zeros(()).expand(4096, 4096), 6, check=False)
    monkeypatch.setattr(planner, "_CONTRACTION_VALUES", 2**40)
    plan = ff.explain(rule)
    forget_choices()
    assert f"plan: {strategy}" in plan


def test_a_capture_that_cannot_read_the_atoms_keeps_the_plan(monkeypatch):
    def plan():
        r = torch.rand(300, 300)
        body = (ff.atom(r, "x y") & ff.atom(r, "y z")).implies(ff.atom(r, "x z"))
        return ff.explain(ff.forall("x y z", body, where=ff.atom(r > 0.5, "x y")))

    warm = plan()
    monkeypatch.setattr("fastfuzzy._base.modes.holds_values", lambda _: False)
    monkeypatch.setattr("fastfuzzy._backends.selection.range_check", lambda: lambda _: False)
    assert "plan: contraction" in warm
    assert plan() == warm


@pytest.mark.parametrize("outer", [(3000, 10), (1, 40), (5, 5), (3000, 2)], ids=str)
def test_equal_terms_in_thin_matrices(product_dtypes, outer):
    rows, cols = outer
    for premise in torch.linspace(0.9, 1, 11):
        value = chain(premise.repeat(rows, 512), torch.ones(512, cols), torch.zeros(outer), 2)
        expected = hi(implies(lo(premise.double()) * lo(1.0), 0.0))
        assert value.item() == pytest.approx(expected.item(), abs=1e-6)
    assert set(product_dtypes) == {torch.float32}


@pytest.mark.parametrize("universal", [False, True])
@pytest.mark.parametrize("outer", ["__and__", "__or__", "implies"])
@pytest.mark.parametrize("inner", ["__and__", "__or__"])
@pytest.mark.parametrize(("low", "high"), [(0, 0.01), (0.99, 1)])
def test_gradients_that_are_small_differences_of_large_sums(universal, outer, inner, low, high):
    world = World(dict.fromkeys("xyz", 24), "cpu")
    a, b, c = (world.atom(names, world.tensor(names, low, high)) for names in ("xy", "yz", "xz"))
    body = world.connect(outer, world.connect(inner, a, b), c)
    world.check(world.quantify(universal, "xyz", body, 2), planner.CONTRACTION)


def pairs_of_classes(table, p, where=None, logits=False):
    score = ff.atom(table, "x c", logits=logits)
    rule = ff.exists(
        "x", score & score("x d"), where=where, aggregator=ff.fuzzy_ops.AggregPMean(p, False)
    )
    return rule.under(ff.Logic(and_op=ff.fuzzy_ops.AndProd(stable=False)))


def assert_pairs(rule, table, p, scores_of, scale=1):
    twin = table.detach().double().requires_grad_()
    powers = (scores_of(twin) / scale) ** p
    expected = scale**2 * (powers.T @ powers / len(powers)) ** (1 / p)
    torch.testing.assert_close(rule.value.double(), expected, rtol=2e-6, atol=0)
    incoming = torch.rand_like(rule.value)
    (found,), (right,) = (
        torch.autograd.grad(*each)
        for each in ((rule.value, table, incoming), (expected, twin, incoming.double()))
    )
    torch.testing.assert_close(found.double(), right, rtol=0, atol=1e-5 * right.abs().max().item())


@pytest.mark.parametrize(
    ("p", "scale", "dtypes"),
    [
        (5, 1, [torch.float32] * 2),  # one product forward, and one for both factors' gradients
        (5, 1e-4, [torch.float32, torch.float64, torch.float64]),
        (20, 1e-9, [torch.float32, torch.float64]),  # and then it streams
    ],
)
def test_with_no_shift_a_result_that_underflowed_is_found_again(product_dtypes, p, scale, dtypes):
    table = (scale * (0.5 + torch.rand(9000, 40) / 2)).requires_grad_()
    rule = pairs_of_classes(table, p)
    assert "If its powers underflow" in ff.explain(rule)
    assert_pairs(rule, table, p, lambda twin: twin, scale)
    assert product_dtypes == dtypes


@pytest.mark.parametrize("wrapper", ["checkpoint", "hooks"])
def test_one_table_in_two_atoms_whose_saved_tensors_come_back_as_copies(product_dtypes, wrapper):
    def value(table):
        return pairs_of_classes(table, 5).value.sum()

    table = torch.rand(9000, 40, requires_grad=True)
    if wrapper == "checkpoint":
        found = torch.utils.checkpoint.checkpoint(value, table, use_reentrant=False)
    else:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            found = value(table)
    assert product_dtypes
    torch.testing.assert_close(
        *[torch.autograd.grad(each, table) for each in (found, value(table))]
    )


def test_logits_that_a_mask_hides_may_be_nan(product_dtypes):
    z, valid = torch.randn(9000, 40), torch.rand(9000) < 0.8
    z[~valid] = torch.nan
    rule = pairs_of_classes(z.requires_grad_(), 5, ff.atom(valid, "x"), logits=True)
    assert_pairs(rule, z, 5, lambda twin: twin[valid].sigmoid())
    assert product_dtypes == [torch.float32] * 2


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_nan_that_a_wider_mask_hides_makes_it_stream(product_dtypes, is_hidden):
    z, mask = torch.randn(400, 30), torch.rand(400, 400) < 0.8
    mask[0], mask[:, 0], z[0] = False, False, torch.nan if is_hidden else 0
    score = ff.atom(z.requires_grad_(), "x c", logits=True)
    rule = ff.forall("x y c", score.implies(score("y c")), where=ff.atom(mask, "x y"))
    values = [evaluate.value_of(rule._bound, strategy) for strategy in (None, "streaming")]
    assert product_dtypes
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*[torch.autograd.grad(each, z) for each in values])
