"""The registered operators, by torch's own checks."""

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy import _functional
from fastfuzzy._ir import text
from fastfuzzy._ir.gradient import gradient
from fastfuzzy._ir.program import Derivation
from fastfuzzy._logic.aggregators import PMEAN_ERROR
from fastfuzzy._runtime import operators
from tests.ir.test_programs import program_of
from tests.support.formulas import transitivity

RUN, EVALUATE = torch.ops.fastfuzzy.run.default, torch.ops.fastfuzzy.evaluate.default


def truths(*shape):
    return torch.rand(shape, requires_grad=True)


def masked_mean():
    x, mask = torch.rand(5, 3).T.requires_grad_(), torch.arange(5) % 2 == 0
    return _functional.checked_aggregation(PMEAN_ERROR, x, 2, 1, True, mask, True, 1e-4)[:2]


def formula(size):
    return program_of(transitivity(torch.rand(2, 2), 2)), [truths(size, size) for _ in range(3)]


def formula_gradient():
    program, tensors = formula(4)
    result, state = operators.apply(program, tensors, 2.5, "")
    derived = gradient(Derivation(program, (True, False, True), False, (True, False)))
    return derived, [*tensors, state.detach(), torch.ones_like(result)]


@pytest.mark.parametrize(
    ("operator", "case", "p"),
    [
        (RUN, masked_mean, 2.5),
        (RUN, masked_mean, torch.tensor(3.0, requires_grad=True)),
        (RUN, formula_gradient, 2.5),
        (RUN, lambda: formula(150), 2.0),
        (EVALUATE, lambda: formula(5), 2.5),
    ],
    ids=["mean", "learnt p", "gradient", "contraction", "evaluate"],
)
def test_opcheck(operator, case, p):
    program, tensors = case()
    fixed, changing = (1.0, p) if isinstance(p, torch.Tensor) else (p, None)
    outcomes = torch.library.opcheck(
        operator, (text.encode(program), list(tensors), fixed, changing, "")
    )
    assert set(outcomes.values()) == {"SUCCESS"}


def test_the_operators_own_batching_rule():
    (program, (_, mask)), x = masked_mean(), torch.rand(3, 4, 5)
    found = torch.vmap(lambda x: operators.apply(program, [x, mask], 3.0, "")[0], 1)(x)
    expected = ff.pmean_error(x.transpose(0, 1), 3, 2, keepdim=True, mask=mask)
    torch.testing.assert_close(found, expected)


def test_a_contractions_state_serves_a_second_derivative():
    program, r = formula(2)[0], truths(150, 150)

    def curvature(value):
        (first,) = torch.autograd.grad(value, r, create_graph=True)
        return torch.autograd.grad(first.square().sum() * 1e8, r)[0]

    found = curvature(operators.apply(program, [r] * 3, 2.0, "")[0])
    torch.testing.assert_close(found, curvature(transitivity(r, 2).value), rtol=1e-3, atol=1e-5)
