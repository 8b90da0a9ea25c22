"""Transitivity over 400 in each of torch's modes, against our own plain forward plus backward."""

import pytest
import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import OURS, Contender, Measure, Setting, Step
from benchmarks.rules import TRANSITIVE, as_formula


def rule(r: Tensor, p: float | Tensor) -> Tensor:
    return as_formula(TRANSITIVE, p)(r)


def eager(r: Tensor, p: float) -> Step:
    return harness.forward_backward(lambda r: rule(r, p), r)


def compiled(r: Tensor, p: float, dynamic: bool = False) -> Step:
    function = torch.compile(rule, fullgraph=True, dynamic=dynamic)
    return harness.forward_backward(lambda r: function(r, p), r)


def compiled_dynamically(r: Tensor, p: float) -> Step:
    return compiled(r, p, dynamic=True)


def func_grad(r: Tensor, p: float) -> Step:
    return lambda: torch.func.grad(rule)(r, p)


def vmap_over_two(r: Tensor, p: float) -> Step:
    batched = torch.func.vmap(lambda r: rule(r, p))
    return harness.forward_backward(batched, torch.stack([r, r.flip(0)]))


def double_backward(r: Tensor, p: float) -> Step:
    def gradient(r: Tensor) -> Tensor:
        return torch.autograd.grad(rule(r, p), r, create_graph=True)[0]

    return harness.forward_backward(gradient, r)


def learnt_p(r: Tensor, p: float) -> Step:
    return harness.forward_backward(rule, r, r.new_tensor(p))


# What makes the step, p, and the target as a share of eager's speed.
CASES = {
    "torch.compile, p = 2": (compiled, 2.0, 0.8),
    "torch.compile, p = 2.5": (compiled, 2.5, 0.8),
    "the same with dynamic sizes and p, p = 2": (compiled_dynamically, 2.0, None),
    "the same with dynamic sizes and p, p = 2.5": (compiled_dynamically, 2.5, None),
    "a learnt p of 2.5": (learnt_p, 2.5, 0.6),
    "torch.func.grad, p = 2.5": (func_grad, 2.5, None),
    "vmap over two, p = 2.5": (vmap_over_two, 2.5, None),
    "double backward, p = 2.5": (double_backward, 2.5, None),
}


@pytest.mark.parametrize("case", CASES)
def test_mode(case: str, setting: Setting, measure: Measure) -> None:
    make_step, p, target = CASES[case]
    size = setting.size(400, 12)
    r = torch.rand(size, size, device=setting.device)
    measure(case, {OURS: Contender(make_step(r, p)), "eager": Contender(eager(r, p), target)})
