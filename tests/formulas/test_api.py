"""Formulas as users meet them: errors, plans, caching, memory and torch's transforms."""

import copy
import pickle

import pytest
import torch

import fastfuzzy as ff
from tests.support.formulas import transitivity


def truth(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, requires_grad=True)


def rule(a, b, p=2.5, mask=None):
    guard = None if mask is None else ff.atom(mask, "x y")
    return ff.forall("x y", ff.atom(a, "x").implies(ff.atom(b, "y")), p, where=guard)


def on_the_grid(a, b, p=2.5, mask=None):
    return ff.pmean_error(ff.implies_reichenbach(a[:, None], b), p, mask=mask)


def test_variables_stand_in_order_of_first_appearance():
    r, s = truth(2, 3), truth(4, 2)
    formula = ff.atom(r, "x y") & ff.atom(s, "z, x")
    assert formula.variables == ("x", "y", "z")
    torch.testing.assert_close(formula.value, ff.and_prod(r[:, :, None], s.T[:, None]))
    guard = ff.atom(torch.ones(5, 3, dtype=torch.bool), ["w", "y"])
    assert ff.exists("y", formula, where=guard).variables == ("x", "z", "w")
    assert repr(formula) == "Formula(x=2, y=3, z=4)"


def test_a_repeated_name_takes_the_diagonal():
    r = truth(3, 2, 3)
    diagonal = ff.atom(r, "x y x")
    assert diagonal.variables == ("x", "y")
    assert torch.equal(diagonal.value, torch.stack([r[i, :, i] for i in range(3)]))


def test_dtypes_promote_and_bool_atoms_are_crisp():
    crisp, half = torch.tensor([True, False]), truth(2, dtype=torch.bfloat16)
    assert (~ff.atom(crisp, "x")).value.tolist() == [0.0, 1.0]
    assert (ff.atom(crisp, "x") & ff.atom(half, "x")).value.dtype == torch.bfloat16
    assert rule(half, truth(2, dtype=torch.float64)).value.dtype == torch.float64
    with torch.autocast("cpu"):
        assert rule(half, half).value.dtype == torch.float32


A = ff.atom(torch.rand(3), "x")
MISTAKES = [
    (lambda: A & ff.atom(torch.rand(4), "x"), ValueError, "'x' has two sizes: 3 and 4"),
    (lambda: ff.atom(torch.rand(2, 3), "x x"), ValueError, "'x' has two sizes: 2 and 3"),
    (lambda: ff.atom(torch.rand(2, 3), "x"), ValueError, r"one name for each axis.*\(2, 3\)"),
    (lambda: ff.atom([0.5], "x"), TypeError, "must be a tensor"),
    (lambda: ff.atom(torch.rand(2), 3), TypeError, "variables must be"),
    (lambda: ff.atom(torch.tensor([1.5]), "x"), ValueError, r"\[0, 1\]"),
    (lambda: ff.atom(torch.tensor([2]), "x"), ValueError, r"\[0, 1\]"),
    (lambda: ff.atom(torch.tensor([torch.nan]), "x"), ValueError, "NaN"),
    (lambda: ff.forall("y", A), ValueError, "'y': it is unbound"),
    (lambda: ff.forall("x", ff.forall("x", A)), ValueError, "'x': it is unbound"),
    (lambda: ff.forall("x x", A), ValueError, "distinct"),
    (lambda: ff.forall("", A), ValueError, "one or more"),
    (lambda: ff.forall("x", A, p=0), ValueError, "p must be"),
    (lambda: ff.forall("x", torch.rand(3)), TypeError, "must be a formula"),
    (lambda: ff.forall("x", A, where=A), ValueError, "bool tensor, not torch.float32"),
    (
        lambda: ff.forall("x", A, where=ff.exists("x", ff.atom(torch.ones(2) > 0, "x"))),
        ValueError,
        "joined by &",
    ),
    (lambda: A & ff.atom(torch.rand(3, device="meta"), "x"), ValueError, "mix devices"),
    (lambda: A & 0.5, TypeError, "must be a formula"),
    (lambda: A and A, TypeError, "in place of `and`"),
    (lambda: not A, TypeError, "in place of `and`"),
    (lambda: ff.atom(torch.rand([1] * 17), list("abcdefghijklmnopq")), ValueError, "at most 16"),
    (
        lambda: transitivity(torch.rand(1).expand(2**17, 2**17), 2.5, check=False).value,
        ValueError,
        r"2\^48",
    ),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@pytest.mark.parametrize("changed", [0, 2])
def test_an_atom_or_guard_changed_in_place_is_refused(changed):
    tensors = torch.rand(3), torch.rand(3), torch.rand(3, 3) > 0.5
    formula = rule(*tensors[:2], mask=tensors[2])
    tensors[changed].zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = formula.value


def test_inference_tensors_cannot_change_under_a_formula():
    with torch.inference_mode():
        a, b = torch.rand(30), torch.rand(30)
        formula, expected = rule(a, b), on_the_grid(a, b)
        a.zero_()
        torch.testing.assert_close(formula.value, expected)


def test_the_value_is_kept_but_never_loses_its_gradient():
    formula = rule(truth(30), truth(30))
    with torch.no_grad():
        assert not formula.value.requires_grad
    assert formula.value.requires_grad
    assert formula.value is formula.value


@pytest.mark.parametrize(
    ("size", "p", "expected"),
    [
        (2, 2, ["streaming (cpu)", "too small"]),
        (512, 2, ["contraction", "6 terms", "134,217,728"]),
        (512, 2.5, ["streaming (cpu)", "not a whole number"]),
        (512, 30, ["streaming", "too many terms"]),
        (20, 2, ["streaming", "too small"]),
        (512, -2, ["streaming (reference)"]),
    ],
)
def test_explain_gives_the_plan_and_the_reason(size, p, expected):
    text = ff.explain(transitivity(torch.empty(size, size), p, check=False))
    assert all(phrase in text for phrase in expected), text


@pytest.mark.parametrize(("size", "p"), [(3, 2), (12, 2.5)])
def test_first_and_second_derivatives(size, p):
    inputs = truth(size, dtype=torch.float64), truth(size, dtype=torch.float64)
    mask = torch.rand(size, size) > 0.3
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda a, b: rule(a, b, p, mask).value, inputs, check_batched_grad=True)


def test_second_derivatives_of_a_contraction():
    a, b = truth(2000, dtype=torch.float64), truth(2000, dtype=torch.float64)
    assert "plan: contraction" in ff.explain(rule(a, b, 2))
    products = [
        torch.autograd.functional.vhp(function, (a, b), (b, a))[1]
        for function in (lambda a, b: rule(a, b, 2).value, lambda a, b: on_the_grid(a, b, 2))
    ]
    torch.testing.assert_close(*products, rtol=1e-9, atol=1e-14)


def test_torch_func():
    a, b = torch.rand(4, 30), torch.rand(20)
    found, expected = (
        torch.func.vmap(torch.func.grad(function), (0, None))(a, b)
        for function in (lambda a, b: rule(a, b).value, on_the_grid)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compile(fullgraph):
    def loss(r, mask):
        body = ff.atom(r, "x y").iff(ff.atom(r, "y x")) & ff.atom(r, "x x")
        body = body.negated() | ff.atom(r[1], "x")
        if not fullgraph:  # Dynamo breaks the graph at ~ on anything but tensors and numbers
            body = ~body | ff.atom(r[0], "y")
        return ff.forall("x", ff.exists("y", body, 3, where=ff.atom(mask, "x y"))).value

    compiled = torch.compile(loss, fullgraph=fullgraph, backend="aot_eager")
    for size in (9, 12, 20):
        r, mask = truth(size, size), torch.rand(size, size) > 0.3
        found, expected = compiled(r, mask), loss(r, mask)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(v, r) for v in (found, expected)))


COPIERS = [copy.deepcopy, lambda formula: pickle.loads(pickle.dumps(formula))]


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_formulas_copy_and_pickle(copier, mode):
    a, b = torch.rand(30).mul_(0.5).mul_(0.5), torch.rand(20)
    formula, expected = rule(a, b, mask=b < a[:, None]), on_the_grid(a, b, mask=b < a[:, None])
    with mode():
        before = copier(formula)
        a.zero_()
        torch.testing.assert_close(before.value, expected)
        with pytest.raises(RuntimeError, match="changed in place"):
            _ = copier(formula).value


@pytest.mark.parametrize("copier", COPIERS)
def test_a_deep_formula_copies_after_it_was_read(copier):
    conjunction = a = ff.atom(torch.full((3,), 0.9999, requires_grad=True), "x")
    for _ in range(2000):
        conjunction &= a
    formula = ff.forall("x", conjunction)
    assert torch.equal(formula.value, copier(formula).value)


def test_a_formula_built_without_gradients_can_be_read_with_them():
    r, p = truth(5, 5), torch.tensor([3.0], requires_grad=True)
    with torch.no_grad():
        formula = ff.forall("x", ff.atom(r, "x x"), p)
    values = formula.value, ff.pmean_error(r.diagonal(), p)
    torch.testing.assert_close(*(torch.autograd.grad(value, (r, p)) for value in values))


def test_a_tensor_p_may_change_before_the_formula_is_read():
    a, b, p = torch.rand(30), torch.rand(20), torch.tensor(2.0)
    formula = rule(a, b, p)
    p += 4
    torch.testing.assert_close(formula.value, on_the_grid(a, b, 2))


def test_negated_is_the_tilde():
    a = ff.atom(torch.tensor([0.25, 1.0]), "x")
    assert a.negated().value.tolist() == (~a).value.tolist() == [0.75, 0]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_differentiable_by_the_copies_of_its_tensors(copier):
    r, p = truth(5, 5), torch.tensor([3.0], requires_grad=True)
    formula = ff.forall("x", ff.atom(r, "x x"), p)
    with torch.no_grad():
        p += 1  # the formula keeps the p that it was made with
    copied, copied_r, copied_p = copier((formula, r, p))
    torch.testing.assert_close(copied.value, ff.pmean_error(r.diagonal(), 3))
    found = torch.autograd.grad(copied.value, (copied_r, copied_p))
    torch.testing.assert_close(found, torch.autograd.grad(formula.value, (r, p)))


@pytest.mark.parametrize("copier", COPIERS)
def test_computed_atoms_and_exponents_are_copied_without_their_history(copier):
    logits = truth(5)
    formula = ff.exists("x", ff.atom(logits.sigmoid(), "x"), 1 + logits[0])
    copied = copier(formula)
    assert torch.equal(copied.value, formula.value)
    copied.value.backward()
    assert logits.grad is None


def test_a_later_format_is_refused():
    state = {**ff.atom(torch.rand(2), "x").__getstate__(), "format": 5}
    with pytest.raises(ValueError, match=r"format 5\. Update fastfuzzy"):
        ff.Formula.__new__(ff.Formula).__setstate__(state)


def test_only_the_diagonal_has_to_lie_in_the_range():
    assert ff.atom(torch.tensor([[0.5, 7], [7, 1]]), "x x").value.tolist() == [0.5, 1]
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        ff.atom(torch.tensor([[7, 0.5], [0.5, 1]]), "x x")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [-1e-3, 1.01, torch.nan])
def test_the_range_check_sees_every_place(dtype, bad):
    for length, place in [(1, 0), (7, 6), (64, 0), (1029, 1028), (70_000, 40_000)]:
        values = torch.ones(length + 1, dtype=dtype)
        values[length] = bad
        assert ff.atom(values[:length], "x").variables == ("x",)
        values[place] = bad
        with pytest.raises(ValueError, match=r"\[0, 1\]"):
            ff.atom(values[:length], "x")


def test_a_shallow_copy_stays_in_the_graph():
    x, p = torch.rand(3, requires_grad=True), torch.tensor(1.5, requires_grad=True)
    rule = ff.forall("x", ff.atom(x * 1, "x"), p + 1)
    gradients = [
        torch.autograd.grad(v, (x, p)) for v in (copy.copy(rule).value, ff.pmean_error(x, p + 1))
    ]
    torch.testing.assert_close(*gradients)
