"""The examples of the LTN tutorial, on every back end."""

import pytest

from fastfuzzy import fuzzy_ops as ops
from tests.support.oracle import assert_digits, assert_value

S = [1, 1, 1, 0.5, 0.3, 0.2, 0.2, 0.1]


def test_product_conjunction(backend):
    x, y = backend.tensor(0.4), backend.tensor(0.7)
    assert_value(backend, ops.AndProd(stable=False)(x, y), 0.28)


@pytest.mark.may_fall_back
def test_lukasiewicz_conjunction_and_its_vanishing_gradient(backend):
    assert_value(backend, ops.AndLuk()(backend.tensor(0.4), backend.tensor(0.7)), 0.1)
    x, y = backend.tensor(0.3), backend.tensor(0.5)
    result = ops.AndLuk()(x, y)
    result.backward()
    assert (result.item(), x.grad.item(), y.grad.item()) == (0, 0, 0)


@pytest.mark.may_fall_back
def test_minimum_is_single_passing(backend):
    x = backend.tensor(S)
    result = ops.AggregMin()(x, dim=0)
    result.backward()
    assert_value(backend, result, 0.1)
    assert x.grad.tolist() == [0] * 7 + [1]


def test_unstable_mean_error_explodes_at_truth(backend):
    x = backend.tensor([1, 1, 1])
    result = ops.AggregPMeanError(p=4, stable=False)(x, dim=0)
    result.backward()
    assert result.item() == 1
    assert x.grad.isnan().all()


def test_stable_at_the_call_cures_it(backend):
    x = backend.tensor([1, 1, 1])
    result = ops.AggregPMeanError(p=4, stable=False)(x, dim=0, stable=True)
    result.backward()
    assert_value(backend, result, 0.9999)
    assert_digits(x.grad, 0.3333, 1e-6)


@pytest.mark.parametrize(
    ("p", "value", "gradient"),
    [
        (None, 0.3133991, [0, 0, 0, 0.0483, 0.1325, 0.1977, 0.1977, 0.2815]),
        (20, 0.1815752, [0, 0, 0, 1.0734e-5, 6.4147e-3, 0.0811, 0.0811, 0.76019]),
    ],
)
def test_larger_p_favours_the_worst_case(backend, p, value, gradient):
    x = backend.tensor(S)
    result = ops.AggregPMeanError(p=4, stable=False)(x, dim=0, p=p)
    result.backward()
    assert_value(backend, result, value)
    assert_digits(x.grad, gradient, 5e-5)
    assert x.grad.tolist() == pytest.approx(gradient, rel=1e-3)
