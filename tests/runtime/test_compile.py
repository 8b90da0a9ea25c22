"""torch.compile with fullgraph=True, and how often it compiles again."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastfuzzy as ff
from fastfuzzy import fuzzy_ops as ops
from tests.support.backends import Backend
from tests.support.oracle import CONNECTIVES, assert_gradient, assert_value

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Compiled code always traces the reference, so one run serves for every back end.
REFERENCE = Backend("reference", DEVICE, None)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def truths(*shape, dtype=torch.float32):
    return torch.rand(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def compilations(function, calls, compiler="aot_eager", **options):
    """Checks each call against eager execution. The first argument is differentiated."""
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(function, fullgraph=True, backend=counter, **options)
    for x, *rest in calls:
        actual, expected = compiled(x, *rest), function(x, *rest)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_value(REFERENCE, actual, expected)
        gradients = [torch.autograd.grad(result.sum(), x)[0] for result in (actual, expected)]
        assert_gradient(REFERENCE, *gradients)
    return counter.frame_count


def forall(x, p):
    return ff.pmean_error(x, p, dim=1)


def test_every_function():
    def function(x, mask):
        results = torch.stack([op(x, x.flip(1)[0]) for op in CONNECTIVES])
        return ff.pmean_error(ff.pmean(results, 3, (2,), mask=mask), dim=1, stable=False)

    assert compilations(function, [(truths(3, 4), torch.arange(4, device=DEVICE) > 0)]) == 1


def test_every_class():
    binary = [getattr(ops, n)() for n in ops.__all__ if n.startswith(("And", "Or", "Implies"))]
    binary += [ops.Equiv(ops.AndProd(), ops.ImpliesReichenbach()), ops.Equiv(*binary[:2])]
    aggregators = [getattr(ops, f"Aggreg{n}")() for n in ("Min", "Max", "Mean", "PMean")]
    satisfaction = ops.SatAgg()

    def function(x):
        results = [op(x, ops.NotStandard()(x.flip(0))) for op in binary] + [ops.NotGodel()(x)]
        grid = torch.stack(results)
        return satisfaction(*[op(grid, mask=grid > 0.1) for op in aggregators])

    assert compilations(function, [(truths(4),)]) == 1


@pytest.mark.parametrize("kind", [int, float, torch.tensor])
def test_new_p_does_not_compile_again(kind):
    x = truths(3, 4)
    assert compilations(forall, [(x, kind(2 + 1.25 * step)) for step in range(12)]) <= 2


def test_new_p_on_an_operator_does_not_compile_again():
    x, op = truths(3, 4), ops.AggregPMean()

    def schedule():
        for step in range(12):
            op.p = 1.5 + step
            yield (x,)

    assert compilations(lambda x: op(x), schedule()) <= 2


def test_graph_for_a_changing_p_is_not_used_outside_its_range():
    x = truths(3, 4)
    compilations(forall, [(x, p) for p in (2.0, 3.0, -2.0, -math.inf, math.inf)])


def test_new_size_does_not_compile_again():
    def function(x, y, mask):
        return ff.pmean_error(ff.implies_reichenbach(x, y), 2, 1, mask=mask)

    sizes = [(n, n + 20) for n in range(2, 14)]
    calls = [(truths(n, 1), truths(m), truths(n, m) > 0.3) for n, m in sizes]
    assert compilations(function, calls) <= 2


def test_new_number_as_an_operand_does_not_compile_again():
    x = truths(4)
    assert compilations(ff.and_prod, [(x, step / 13) for step in range(1, 13)]) <= 2


def test_new_module_eps_is_seen(monkeypatch):
    op = ops.AndProd()
    compiled = torch.compile(lambda x: op(x, x), fullgraph=True, backend="aot_eager")
    for eps in (0.5, 0.25):
        monkeypatch.setattr(ops, "eps", eps)
        assert compiled(torch.zeros(())) == eps**2


def test_autocast_and_use_backend_inside_the_graph():
    def function(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return ff.pmean(x)

    def chosen(x):
        with ff.use_backend("cpu"):
            return ff.pmean(x.cpu())

    x = truths(8, dtype=torch.bfloat16)
    result = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    assert result.dtype == torch.float32
    assert_value(REFERENCE, result, function(x))
    assert compilations(chosen, [(truths(8),)]) == 1


def test_export_with_a_dynamic_batch():
    class Loss(torch.nn.Module):
        def forward(self, x):
            return ff.pmean_error(ff.and_prod(x, x[0]), 4, dim=1, mask=x[0] > -1)

    shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(Loss(), (truths(5, 3).detach(),), dynamic_shapes=shapes)
    x = truths(9, 3)
    assert_value(REFERENCE, exported.module()(x), Loss()(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_inductor_with_a_mask_saturation_and_a_schedule():
    def function(x, mask, p):
        return ff.pmean_error(ff.or_prob_sum(x, x[:, :1]), p, 1, mask=mask)

    x, mask = truths(4, 20), truths(4, 20) > 0.3
    with torch.no_grad():
        x[0], mask[1] = 1, False
    calls = [(x, mask, p) for p in (2.0, 2.5, 4.0, 12.0)]
    assert compilations(function, calls, "inductor") <= 2
