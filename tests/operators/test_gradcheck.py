"""First and second derivatives against finite differences."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import fastfuzzy as ff
from tests.support.oracle import CONNECTIVES, MEANS, label, uniform


def interior(backend, *shape):
    return uniform(backend, *shape, dtype=torch.float64, low=0.1, high=0.9)


def check(backend, function, *inputs):
    assert gradcheck(function, inputs, fast_mode=backend.interpreted)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize(
    ("p", "dim", "masked", "stable"),
    [(1, None, True, False), (2, 0, False, True), (0.3, 1, True, True), (12.5, 1, False, False)],
)
@pytest.mark.parametrize("op", MEANS, ids=label)
def test_means(backend, op, p, dim, masked, stable):
    mask = backend.tensor([[1, 0, 1], [1, 1, 1]], torch.bool) if masked else None
    check(backend, lambda x: op(x, p, dim, mask=mask, stable=stable), interior(backend, 2, 3))


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("shapes", [((4,), (4,)), ((2, 1), (3,))], ids=["alike", "broadcast"])
@pytest.mark.parametrize("op", CONNECTIVES, ids=label)
def test_connectives(backend, op, shapes):
    check(backend, op, *[interior(backend, *shape) for shape in shapes])


def test_operand_that_derives_from_the_other(backend):
    check(backend, lambda x: ff.equiv_prod(ff.and_prod(x, x), x), interior(backend, 3))


def test_constant_operand(backend):
    y = interior(backend, 3).detach()
    check(backend, lambda x: ff.implies_reichenbach(y, x), interior(backend, 3))


@pytest.mark.parametrize("p", [pytest.param(-2, marks=pytest.mark.may_fall_back), 0.4, 1, 2.5])
@pytest.mark.parametrize("op", MEANS, ids=label)
@pytest.mark.slow_when_interpreted
@pytest.mark.tensor_p
def test_learnable_p(backend, op, p):
    mask = backend.tensor([1, 0, 1], torch.bool)
    inputs = interior(backend, 2, 3), backend.tensor(p, torch.float64)
    check(backend, lambda x, p: op(x, p, 1, mask=mask), *inputs)


@pytest.mark.may_fall_back
@pytest.mark.parametrize("p", [-math.inf, -3, 0.01, math.inf])
def test_p_that_the_reference_serves(backend, p):
    check(backend, lambda x: ff.pmean_error(x, p, 1), interior(backend, 2, 3))


def test_second_derivative_ignores_masked_out_nan(backend):
    x = backend.tensor([[0.25, math.nan, 0.75], [math.nan] * 3])
    result = ff.pmean_error(x, 3, 1, mask=~x.isnan())
    (gradient,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(gradient.square().sum(), x)
    assert second.isfinite().all()
    assert torch.equal(second == 0, x.isnan())
