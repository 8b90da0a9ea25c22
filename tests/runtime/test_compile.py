"""torch.compile with fullgraph=True, and how often it compiles again."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastfuzzy as ff
from fastfuzzy import fuzzy_ops as ops
from fastfuzzy._runtime import operators
from tests.support.backends import Backend
from tests.support.formulas import transitivity
from tests.support.oracle import CONNECTIVES, assert_gradient, assert_value, uniform

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REFERENCE = Backend("reference", DEVICE, None)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    operators._hooked.clear()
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


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_function(dynamic):
    def function(x, mask):
        results = torch.stack([op(x, x.flip(1)[0]) for op in CONNECTIVES])
        return ff.pmean_error(ff.pmean(results, 3, (2,), mask=mask), dim=1, stable=False)

    calls = [(truths(3, 4), torch.arange(4, device=DEVICE) > 0)]
    # Torch starts over once when it has made symbols of floats.
    assert compilations(function, calls, dynamic=dynamic) <= 1 + dynamic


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


def test_a_changing_eps_does_not_compile_again():
    def function(x, eps):
        return ff.pmean_error(ff.implies_reichenbach(x, x[0], eps=eps), 3, eps=eps)

    x = truths(3, 4)
    assert compilations(function, [(x, step / 100) for step in range(1, 13)]) <= 2


def test_a_formula_with_new_sizes_and_a_new_p_takes_two_graphs():
    def rule(r, p):
        return transitivity(r, p).value

    # Both strategies are among these.
    calls = [(truths(n, n), p) for n, p in [(5, 2.0), (9, 2.5), (150, 2.0), (12, 1.0), (140, 3.0)]]
    assert "contraction" in ff.explain(transitivity(*calls[2])).splitlines()[2]
    assert compilations(rule, calls) <= 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_calls_run_on_the_kernels(backend, dynamic):
    def loss(a, b, p):
        body = (ff.atom(a, "x") & ff.atom(a.flip(0), "x")).implies(ff.atom(b, "y")).negated()
        return ff.pmean_error(ff.exists("y", body, p).value, 3)

    inputs = uniform(backend, 6), uniform(backend, 7), backend.tensor(2.5)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    found = torch.autograd.grad(compiled(*inputs), inputs)
    if backend.name in ("cpu", "triton"):
        assert backend.calls["reduction"] == 2 <= backend.calls["gradient"]
    torch.testing.assert_close(found, torch.autograd.grad(loss(*inputs), inputs))


def test_a_tensor_p_is_checked_when_the_graph_runs():
    compiled = torch.compile(ff.pmean, fullgraph=True, backend="aot_eager")
    x = torch.tensor([0.25, 0.5], requires_grad=True)
    for p in (2.0, -3.0, 1e-17, math.inf):
        values = compiled(x, torch.tensor(p)), ff.pmean(x, p)
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*[torch.autograd.grad(value, x) for value in values])
    with pytest.raises(ValueError, match="p must be a number other than 0"):
        compiled(x, torch.tensor(0.0))


def test_backend_for_names_the_kernels_in_a_graph():
    named = torch.compile(lambda x: (x + 1, ff.backend_for(x)), fullgraph=True, backend="eager")
    assert named(torch.rand(2))[1] == "cpu"


@pytest.mark.parametrize("dynamic", [False, True])
def test_transforms_inside_a_graph(dynamic):
    function = torch.func.vmap(torch.func.grad(lambda r: transitivity(r, 2.5).value))
    r = truths(2, 5, 5).detach()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    torch.testing.assert_close(compiled(r), function(r))


def test_compiled_autograd_over_an_eager_forward():
    r = truths(5, 5)
    value = transitivity(r, 2.5).value + ff.pmean(ff.and_prod(r, r[0]))
    value = value + ff.Theory(["forall x where m(x): R(x, 0)"])(R=r, m=r[0] > 0.5).loss
    (expected,) = torch.autograd.grad(value, r, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        value.backward()
    torch.testing.assert_close(r.grad, expected)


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


class Loss(torch.nn.Module):
    def forward(self, x):
        body = ff.atom(x, "x y").implies(ff.atom(x[0], "y")).negated()
        rule = ff.exists("y", body, 2.5, where=ff.atom(x > 0.1, "x y")).value
        return rule * ff.pmean_error(ff.and_prod(x, x[0]), 4, dim=1, mask=x[0] > -1)


DYNAMIC_BATCH = [{0: torch.export.Dim("batch")}]


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch_holds_only_torchs_operators(strict):
    example = (truths(5, 3).detach(),)
    exported = torch.export.export(Loss(), example, dynamic_shapes=DYNAMIC_BATCH, strict=strict)
    assert "ops.fastfuzzy" not in exported.graph_module.code
    x = truths(9, 3)
    assert_value(REFERENCE, exported.module()(x), Loss()(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    path, x = str(tmp_path / "loss.onnx"), torch.rand(5, 3)
    torch.onnx.export(Loss().eval(), (x,), path, input_names=["x"], dynamo=dynamo)
    x = torch.rand(5, 3)
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator(path)
    assert_value(REFERENCE, torch.tensor(evaluator.run(None, {"x": x.numpy()})[0]), Loss()(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_inductor_with_a_formula_on_each_strategy():
    def rule(r, p):
        return transitivity(r.T * 0.5, p).value

    calls = [(truths(n, n), p) for n, p in [(150, 2.0), (9, 2.5), (140, 2.0)]]
    assert compilations(rule, calls, "inductor") <= 2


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


def test_a_formula_is_renamed_in_a_graph_and_is_still_no_truth_value():
    def renamed(r):
        each = ff.atom(r, "x y")
        return ff.forall("x y z", each & each("y z")).value

    def mistaken(r):
        return ff.forall("x y", ff.atom(r, "x y") and ff.atom(r, "y x")).value

    assert compilations(renamed, [(truths(3, 3),)]) == 1
    with pytest.raises(TypeError, match="not True or False"):
        torch.compile(mistaken, backend="eager")(truths(3, 3))
