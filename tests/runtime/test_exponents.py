"""A p that is a tensor, wherever it lies, and a p near 0."""

import math

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import blocks
from fastfuzzy._runtime import engines
from tests.support.backends import CPU_NAMES
from tests.support.oracle import MEANS, assert_gradient, assert_value, label, uniform, wide


def exact(op, x, p, mask):
    """The rows' values, and the gradients of their sum by x and by p."""
    x, p, mask = wide(x).requires_grad_(), wide(p).requires_grad_(), mask.cpu()
    t = 1 - 0.9999 * x if op is ff.pmean_error else 0.9999 * x + 1e-4
    logs = torch.where(mask, p * t.log(), -math.inf)
    root = ((logs.logsumexp(1) - mask.sum(1).double().log()) / p).exp()
    value = 1 - root if op is ff.pmean_error else root
    return value, *torch.autograd.grad(value.sum(), (x, p))


def check_learnt(backend, op, p, shape):
    x, p = uniform(backend, *shape), backend.tensor(p)
    mask = (torch.arange(shape[1]) % 3 > 0).to(backend.device).expand(shape)
    value = op(x, p, 1, mask=mask)
    by_x, by_p = torch.autograd.grad(value.sum(), (x, p))
    expected = exact(op, x, p, mask)
    assert_value(backend, value, expected[0])
    assert_gradient(backend, by_x, expected[1], p.item())
    torch.testing.assert_close(wide(by_p), expected[2], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("op", MEANS, ids=label)
@pytest.mark.parametrize("p", [0.3, 1, 2, 2.5, 40])
@pytest.mark.tensor_p
def test_a_learnt_p_runs_in_the_kernels(backend, op, p):
    check_learnt(backend, op, p, (3, 70))
    if backend.name in ("cpu", "triton"):
        assert backend.calls == {"reduction": 1, "gradient": 1}


@pytest.mark.parametrize("p", [0.5, 1, 2.5])
@pytest.mark.tensor_p
def test_zero_terms_and_empty_rows_add_nothing_to_the_gradient_of_p(backend, p):
    x, p = backend.tensor([[0, 0.5], [0, 0], [0.3, 0.3]], requires_grad=False), backend.tensor(p)
    mask = backend.tensor([[1, 1], [1, 1], [0, 0]], torch.bool)
    ff.pmean(x, p, 1, mask=mask, stable=False).nan_to_num().sum().backward()
    assert_gradient(backend, p.grad, 0.5 * 0.5 ** (1 / p.item()) * math.log(2) / p.item() ** 2)


def test_a_p_that_moves_before_backward_does_no_harm(backend):
    x, p = uniform(backend, 9), backend.tensor(2.0)
    value, expected = ff.pmean(x, p), torch.autograd.grad(ff.pmean(x, 2), x)
    p.detach().add_(5)
    torch.testing.assert_close(torch.autograd.grad(value, x), expected)


@pytest.fixture
def unread(backend, monkeypatch):
    """p reaches the kernels as it does from a GPU, and any attempt to read it fails."""
    if backend.interpreted:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(engines, "on_the_host", lambda p: p)
    return backend


on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@on_triton
@pytest.mark.parametrize("shape", [(3, 70), (1, 17_000)], ids=["whole rows", "split rows"])
@pytest.mark.parametrize("p", [-30, -1, -0.05, 0.3, 1, 2.5])
@pytest.mark.slow_when_interpreted
def test_the_kernels_serve_any_p_that_the_host_has_not_read(unread, p, shape):
    check_learnt(unread, ff.pmean_error, p, shape)
    assert unread.calls == {"reduction": 1, "gradient": 1}


@on_triton
def test_the_limits_of_an_unread_p(unread):
    x = unread.tensor([0.25, 1, 0.25, 1])
    limits = {
        math.inf: (1, [0, 0.5] * 2),
        -math.inf: (0.25, [0.5, 0] * 2),
        1e-17: (0.5, [0.5, 0.125] * 2),
    }
    for p, (expected, slopes) in limits.items():
        value = ff.pmean(x, unread.tensor(p, requires_grad=False), stable=False)
        assert_value(unread, value, expected)
        assert_gradient(unread, torch.autograd.grad(value, x)[0], slopes)
    for p in (0, math.nan):
        assert ff.pmean(x, unread.tensor(p)).isnan()
    assert_value(unread, ff.pmean(x - 0.25, unread.tensor(-2), stable=False), 0)


@pytest.mark.parametrize("p", [1e-17, -1e-17, 5e-324, 1e-14])
@pytest.mark.parametrize("kind", ["number", "learnt", "traced", "blocks"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=label)
@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_a_vanishing_p_gives_the_geometric_mean(backend, dtype, kind, p, monkeypatch):
    x, y = uniform(backend, 150, dtype=dtype), uniform(backend, 100, dtype=dtype)
    terms = 0.9999 * ff.and_prod(x.double()[:, None], y.double()) + 1e-4
    expected = terms.log().mean().exp()
    if kind == "blocks":
        monkeypatch.setattr(blocks, "_CPU_VALUES", 1)
        value = ff.exists("x y", ff.atom(x, "x") & ff.atom(y, "y"), p).value
    elif kind == "traced":
        ps = backend.tensor([p], torch.float64, requires_grad=False)
        value = torch.func.functionalize(ff.pmean)(ff.and_prod(x[:, None], y), ps)
    else:
        exponent = p if kind == "number" else backend.tensor(p, torch.float64)
        value = ff.pmean(ff.and_prod(x[:, None], y), exponent)
    assert_value(backend, value, expected)
    assert_gradient(backend, *[torch.autograd.grad(v, x)[0] for v in (value, expected)])


def test_a_zero_term_makes_the_geometric_mean_zero():
    assert ff.pmean(torch.tensor([0, 0.5, 1]), 1e-17, stable=False) == 0


@pytest.mark.parametrize("backend", [*CPU_NAMES, "triton"], indirect=True)
@pytest.mark.parametrize("p", [0.1, 0.5, 2])
def test_the_gradient_of_p_on_values_that_lie_close_together(backend, p):
    x, p = backend.tensor(0.9 + 0.01 * torch.rand(1, 1000)), backend.tensor(p)
    (by_p,) = torch.autograd.grad(ff.pmean(x, p, 1), p)
    *_, expected = exact(ff.pmean, x, p, x > 0)
    torch.testing.assert_close(wide(by_p), expected, rtol=2e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
def test_an_infinite_p_with_a_subformula_that_is_computed_ahead(dtype):
    a, b, c = ((torch.randperm(400) / 512).to(dtype).requires_grad_() for _ in range(3))
    d = (0.5 + torch.rand(400, 400) / 2).to(dtype)  # over both, so the minimum cannot move inwards
    body = (ff.atom(a, "x") & ff.atom(b, "x")).implies(ff.atom(c, "y") & ff.atom(d, "x y"))
    rule = ff.forall("x y", body, math.inf)
    assert "computed ahead" in ff.explain(rule)
    conclusion = ff.and_prod(c.double(), d.double())
    grid = ff.implies_reichenbach(ff.and_prod(a.double(), b.double())[:, None], conclusion)
    values = rule.value, (0.9999 * grid.amin()).to(dtype)
    torch.testing.assert_close(*[(v, *torch.autograd.grad(v, (a, b, c))) for v in values])
