"""The sum, the product and the noisy-or, as operators on tensors."""

import math

import pytest
import torch

import fastfuzzy as ff
from tests.support.formulas import on_each_streaming_backend

ops = ff.fuzzy_ops
MEANINGS = {
    ops.AggregSum: (0.0, lambda x: x.sum(-1)),
    ops.AggregProd: (1.0, lambda x: x.prod(-1)),
    ops.AggregProbSum: (0.0, lambda x: 1 - (1 - x).prod(-1)),
}
on_each = pytest.mark.parametrize("kind", MEANINGS)


@on_each_streaming_backend
@on_each
@pytest.mark.parametrize("is_masked", [False, True])
def test_values_and_gradients_at_zeros_and_ones(backend, kind, is_masked):
    rows = [[0.3, 0.6, 0.9], [0, 0.5, 0.4], [0, 0, 0.5], [1, 0.5, 0.4], [1, 1, 0], [0.5, 0.5, 0.5]]
    x, (neutral, meaning) = backend.tensor(rows), MEANINGS[kind]
    mask = torch.ones_like(x).bool()
    if is_masked:
        mask[0, 1] = mask[-1] = False
    found = kind()(torch.where(mask, x, math.nan), 1, mask=mask if is_masked else None)
    expected = meaning(torch.where(mask, x, neutral))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*[torch.autograd.grad(v.sum(), x) for v in (found, expected)])


@on_each
def test_dims_and_dtypes(kind):
    x, (neutral, meaning) = torch.rand(2, 3, 4), MEANINGS[kind]
    torch.testing.assert_close(kind()(x), meaning(x.flatten()))
    expected = meaning(x.transpose(0, 1).flatten(1)).view(1, 3, 1)
    torch.testing.assert_close(kind()(x, (0, -1), True), expected)
    torch.testing.assert_close(kind()(x[0, 0, 0]), x[0, 0, 0])
    assert kind()(x[:, :0], 1).tolist() == [[neutral] * 4] * 2
    assert kind()(x.bfloat16(), 1).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="mask has shape"):
        kind()(x, mask=x[0] > 0)


@on_each
@pytest.mark.parametrize("quantify", [ff.forall, ff.exists])
def test_no_groundings_give_the_neutral_value_under_either_quantifier(kind, quantify):
    nowhere = ff.atom(torch.zeros(3).bool(), "x")
    rule = quantify("x", ff.atom(torch.rand(3), "x"), where=nowhere, aggregator=kind())
    assert rule.value == rule.log_value.exp() == 1 - rule.loss == MEANINGS[kind][0]


@on_each_streaming_backend
def test_a_noisy_or_of_tiny_truths_keeps_its_digits(backend):
    found = ops.AggregProbSum()(backend.tensor([1e-20, 3e-20]))
    assert found.item() == pytest.approx(4e-20, rel=1e-6, abs=0)
