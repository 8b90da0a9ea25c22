"""Logarithms, sums, counts and traced connectives on a GPU: their values, waits and capture."""

import pytest
import torch

import fastfuzzy as ff
from tests.gpu.test_theories import assert_as_on_the_cpu
from tests.support import additions
from tests.support.gpu import captured, needs_a_gpu, waits_of

pytestmark = [needs_a_gpu, pytest.mark.parametrize("backend", ["triton"], indirect=True)]
DIGITS = 5
EACH_DIGIT, SUMS = "forall i, n, k", f"forall[prod] i: {additions.flat(DIGITS)}"
YAGER = ff.Logic(and_op=ff.fuzzy_ops.AndYager(3), implies_op=ff.fuzzy_ops.ImpliesSigmoidal())
# Each has its logic, and what is read of the result.
CASES = {
    "sums": (SUMS, "probability", "log_value"),
    "noisy-or": (f"{EACH_DIGIT}: exists[probsum] d: Digit(i, n, k, d)", "product", "loss"),
    "count": (f"{EACH_DIGIT}: exactly[1] d: Digit(i, n, k, d)", "product", "loss"),
    "long count": ("forall[prod] i: at_most[3] n, k, d: Digit(i, n, k, d)", "product", "log_value"),
    "rank": (f"{EACH_DIGIT}: at_least[2] d: Digit(i, n, k, d)", "godel", "value"),
    "traced": (
        "forall i, k, d: ~Digit(i, 0, k, d) & ~Digit(i, 1, k, d) -> Digit(i, 0, 0, d)",
        YAGER,
        "loss",
    ),
}
on_each_case = pytest.mark.parametrize("case", CASES)


class Step:
    def __init__(self, case, device):
        torch.manual_seed(0)
        rule, logic, self.side = CASES[case]
        logits, total = additions.data(DIGITS, 7)
        self.logits = logits.to(device).requires_grad_()
        self.theory = ff.Theory(
            [rule],
            symbols={"total": total} if "total" in rule else {},
            logic=logic,
            aggregator=ff.fuzzy_ops.AggregProd(),
            check=False,
        ).to(device)

    def __call__(self):
        result = self.theory(Digit=ff.atom(self.logits, "i n k d", logits="d"))
        found = getattr(result, self.side)
        return found.detach(), *torch.autograd.grad(found, self.logits)


@on_each_case
def test_a_warm_step_never_waits(backend, case):
    step = Step(case, backend.device)
    assert_as_on_the_cpu(step(), Step(case, "cpu"))
    assert waits_of(step) == []


@on_each_case
def test_a_replay_follows_the_logits(backend, case):
    step, twin = Step(case, backend.device), Step(case, "cpu")
    graph, results = captured(step)
    for each in (step, twin):
        each.logits.detach().mul_(-0.5)
    graph.replay()
    assert_as_on_the_cpu(results, twin)


def test_a_replay_follows_a_parameter_on_the_card(backend):
    def step(truths, p):
        a = ff.atom(truths, "x", check=False)
        logic = ff.Logic(or_op=ff.fuzzy_ops.OrYager(p))
        value = ff.forall("x y", a | a("y")).under(logic).value
        return value.detach(), *torch.autograd.grad(value, p)

    p = torch.tensor(2.0, device=backend.device, requires_grad=True)
    truths = torch.rand(50).to(backend.device)
    graph, results = captured(lambda: step(truths, p))
    p.detach().add_(1.5)
    graph.replay()
    assert_as_on_the_cpu(results, lambda: step(truths.cpu(), torch.tensor(3.5, requires_grad=True)))
