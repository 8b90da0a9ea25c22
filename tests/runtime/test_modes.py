"""Autocast, transforms, tracers and checkpoints. Kernels are invisible to most of these."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fastfuzzy as ff
from fastfuzzy import fuzzy_ops as ops
from tests.support.oracle import (
    assert_gradient,
    assert_value,
    exact_connective,
    exact_mean,
    label,
    random_like,
    random_mask,
    uniform,
    wide,
)

# Forward-mode AD scripts its decompositions on first use.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="torch has dropped it"
)


def rule(x):
    return ff.pmean_error(ff.implies_reichenbach(x, x[:1]), 3, dim=-1)


def exact_rule(x):
    body = exact_connective(ff.implies_reichenbach, x, x[:1], 1e-4)
    return 1 - (1 - 0.9999 * body).pow(3).mean(-1).pow(1 / 3)


def exact_jacobian(x):
    return torch.autograd.functional.jacobian(exact_rule, wide(x))


@pytest.fixture
def x(backend):
    """An input on which the kernels have been seen to serve `rule`."""
    x = uniform(backend, 3, 4)
    assert_value(backend, rule(x), exact_rule(wide(x)))
    return x


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=label)
def test_aggregators_give_float32_under_autocast(backend, dtype):
    x = uniform(backend, 50, dtype=dtype)
    with torch.autocast(backend.device.type, dtype):
        result = ff.pmean_error(x, 3)
        others = [op(x) for op in (ops.AggregMin(), ops.AggregMean(), ops.AggregPMean(-1))]
        assert ff.and_prod(x, x).dtype == dtype
        assert ff.pmean(x.double()).dtype == torch.float64
    assert {tensor.dtype for tensor in (result, *others)} == {torch.float32}
    # A loss scale that float16 cannot hold.
    (result * 2**17).backward()
    value, gradient = exact_mean(ff.pmean_error, x, 3, None, None, 1e-4, 2**17)
    assert_value(backend, result, value[0])
    assert_gradient(backend, x.grad, gradient)


def test_autocast_leaves_float32_arithmetic_alone(backend, x):
    with torch.autocast(backend.device.type, torch.bfloat16):
        result = rule(x)
        (gradient,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    assert result.dtype == torch.float32
    assert_value(backend, result, exact_rule(wide(x)))
    assert_gradient(backend, gradient, exact_jacobian(x).sum(0))


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd], ids=label)
def test_func_jacobians(backend, x, jacobian):
    assert_gradient(backend, jacobian(rule)(x), exact_jacobian(x))


def test_func_hessian(backend, x):
    expected = torch.autograd.functional.hessian(lambda x: exact_rule(x).sum(), wide(x))
    assert_gradient(backend, torch.func.hessian(lambda x: rule(x).sum())(x), expected)


def test_vmap_over_values_masks_and_p(backend):
    x, masks, p = uniform(backend, 3, 20), random_mask(backend, 3, 20), backend.tensor([1, 2, 3.5])
    batched = torch.func.vmap(lambda x, m, p: ff.pmean(x, p, mask=m))(x, masks, p)
    only_masks = torch.func.vmap(lambda m: ff.pmean(x[0], mask=m))(masks)
    for i in range(3):
        assert_value(backend, batched[i], ff.pmean(x[i], p[i].item(), mask=masks[i]))
        assert_value(backend, only_masks[i], ff.pmean(x[0], mask=masks[i]))


def test_functionalize(backend, x):
    assert_value(backend, torch.func.functionalize(rule)(x.detach()), exact_rule(wide(x)))


def test_forward_mode(backend, x):
    direction = random_like(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(rule(forward_ad.make_dual(x, direction))).tangent
    assert_gradient(backend, tangent, (exact_jacobian(x) * wide(direction)).sum((1, 2)))


def test_batched_gradients(backend, x):
    result, basis = rule(x), torch.eye(3, device=backend.device)

    def pull_back(incoming, **options):
        return torch.autograd.grad(result, x, incoming, retain_graph=True, **options)[0]

    assert_gradient(backend, pull_back(basis, is_grads_batched=True), exact_jacobian(x))
    assert_gradient(backend, torch.func.vmap(pull_back)(basis), exact_jacobian(x))


def test_gradient_penalty(backend, x):
    def penalty_gradient(function, x):
        (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    expected = penalty_gradient(exact_rule, wide(x).requires_grad_())
    assert_gradient(backend, penalty_gradient(rule, x), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}],
    ids=["real", "symbolic", "pre_dispatch"],
)
def test_make_fx_records_the_computation(backend, x, options):
    graph = make_fx(rule, **options)(uniform(backend, 3, 4).detach())
    assert_value(backend, graph(x), exact_rule(wide(x)))


def test_make_fx_records_the_backward_of_a_kernel(backend, x):
    result = rule(x)
    graph = make_fx(lambda g: torch.autograd.grad(result, x, g)[0])(torch.zeros_like(result))
    assert_gradient(backend, graph(torch.ones_like(result)), exact_jacobian(x).sum(0))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@needs_torchscript
def test_jit_trace(backend, x):
    traced = torch.jit.trace(rule, uniform(backend, 3, 4).detach())
    assert_value(backend, traced(x), exact_rule(wide(x)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(backend, x, reentrant):
    checkpoint(rule, x, use_reentrant=reentrant).sum().backward()
    assert_gradient(backend, x.grad, exact_jacobian(x).sum(0))


def test_saved_tensors_may_come_back_in_another_layout(backend):
    x = uniform(backend, 4, 3).T
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        result = rule(x)
    assert_gradient(backend, torch.autograd.grad(result.sum(), x)[0], exact_jacobian(x).sum(0))


def test_saved_state_may_come_back_in_another_layout(backend, x):
    def restride(tensor):
        return torch.stack([tensor, tensor.logical_not().to(tensor.dtype)], -1)[..., 0].detach()

    with torch.autograd.graph.saved_tensors_hooks(restride, lambda t: t):
        result = rule(x)
    assert_gradient(backend, torch.autograd.grad(result.sum(), x)[0], exact_jacobian(x).sum(0))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=label)
def test_without_autograd(backend, mode):
    with mode():
        x = uniform(backend, 3, 4)
        result = rule(x)
    assert not result.requires_grad
    assert_value(backend, result, exact_rule(wide(x)))


def test_parameters_reach_the_kernels(backend):
    x = torch.nn.Parameter(uniform(backend, 3, 4).detach())
    rule(x).sum().backward()
    assert_gradient(backend, x.grad, exact_jacobian(x).sum(0))


def test_tensor_subclass_is_kept(backend, x):
    class Tagged(torch.Tensor):
        pass

    result = rule(x.as_subclass(Tagged))
    assert type(result) is Tagged
    assert_value(backend, result.as_subclass(torch.Tensor), exact_rule(wide(x)))


def test_lazily_negated_input_and_gradient(backend, x):
    def negated_lazily(values):
        return torch.complex(values, -values).conj().imag

    assert negated_lazily(x).is_neg()
    assert_value(backend, rule(negated_lazily(x)), exact_rule(wide(x)))
    result = rule(x)
    result.backward(negated_lazily(torch.ones_like(result)))
    assert_gradient(backend, x.grad, exact_jacobian(x).sum(0))


@pytest.mark.parametrize("anomaly", [False, True])
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values(kind, anomaly):
    mode = FakeTensorMode() if kind == "fake" else torch.device("meta")
    with mode, torch.autograd.set_detect_anomaly(anomaly):
        x = torch.empty(3, 4, dtype=torch.float16)
        result = rule(x)
        total = ops.SatAgg()(result[0], ff.pmean(x, torch.ones(())))
    assert (result.shape, result.dtype, total.shape) == ((3,), torch.float16, ())


def test_anomaly_detection_accepts_masked_out_values_and_empty_rows(backend):
    x = backend.tensor([[0.5, 7], [torch.nan, -1]])
    with torch.autograd.set_detect_anomaly(True):
        ff.pmean_error(x, dim=1, mask=x == 0.5).nan_to_num(1).sum().backward()
    assert_gradient(backend, x.grad, [[0.9999, 0], [0, 0]])


def test_calls_from_several_threads(backend):
    inputs = [uniform(backend, 30, 200) for _ in range(4)]
    # An interpreter keeps its program's state in globals.
    with ThreadPoolExecutor(1 if backend.interpreted else 4) as pool:
        for x, result in zip(inputs, pool.map(rule, inputs), strict=True):
            assert_value(backend, result, exact_rule(wide(x)))


@pytest.mark.parametrize("p", [2, 2.5])
@pytest.mark.parametrize("mode", ["func", "compile"])
def test_a_guard_hides_a_nan_that_nothing_could_check(mode, p):
    def rule(b, a, c, check=True):
        both = ff.atom(a, "x", check=check) & ff.atom(b, "x")
        return ff.forall("x y", both | ff.atom(c, "y"), p, where=ff.atom(a == a, "x")).value

    a, b, c = torch.rand(1800), torch.rand(1800, requires_grad=True), torch.rand(1800)
    a[1] = float("nan")
    if mode == "func":
        found = torch.func.grad(rule)(b, a, c)
    else:
        compiled = torch.compile(rule, fullgraph=True, backend="aot_eager", dynamic=True)
        (found,) = torch.autograd.grad(compiled(b, a, c), b)
    assert found[1] == 0
    torch.testing.assert_close(found, *torch.autograd.grad(rule(b, a, c, check=False), b))


def test_a_vectorised_hessian_of_the_plain_mean():
    def squared_mean(x):
        return ff.pmean(x, 1, stable=False) ** 2

    hessian = torch.autograd.functional.hessian(squared_mean, torch.rand(2), vectorize=True)
    torch.testing.assert_close(hessian, torch.full((2, 2), 0.5))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ff.pmean(x, dim=1),
        lambda x: ff.pmean(x, dim=0, mask=x >= 0),
        lambda x: ff.forall("y", ff.atom(x, "x y") & ff.atom(x[0], "y")).value,
    ],
)
@needs_torchscript
def test_a_trace_of_one_row_serves_more(function):
    x = torch.rand(4, 3)
    torch.testing.assert_close(torch.jit.trace(function, x[:1])(x), function(x))


def test_a_call_that_is_like_the_latest_still_sees_each_mode():
    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.seen += "pow" in str(function)
            return function(*args, **(kwargs or {}))

    theory, half = ff.Theory(["forall x: A(x)"]), torch.rand(6, dtype=torch.bfloat16)
    for function, x in [(ff.pmean, half), (lambda x: theory(A=x).value, half.float())]:
        expected = [function(x) for _ in range(4)][-1]
        with Counting() as mode:
            function(x)
        assert mode.seen
        with torch.autocast("cpu"):
            assert function(x).dtype == torch.float32
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
            assert torch.autograd.forward_ad.unpack_dual(function(dual)).tangent > 0
        with (
            pytest.raises(ValueError, match="must lie in"),
            torch.autograd.set_detect_anomaly(True),
        ):
            function(x + 1)
        torch.testing.assert_close(function((-x)._neg_view()), expected)
        torch.testing.assert_close(torch.func.vmap(function)(x.expand(2, 6)), expected.expand(2))
        torch.testing.assert_close(function(x.repeat_interleave(2)[::2]), expected)
        learnt = x.clone().requires_grad_()
        with torch.no_grad():
            assert not any(function(learnt).requires_grad for _ in range(4))
        assert function(learnt).requires_grad


@pytest.mark.filterwarnings("ignore")
def test_a_call_that_is_nearly_like_the_latest_is_checked_anew():
    x, theory = torch.rand(4, 4), ff.Theory(["forall x, y: A(x, y)"])
    for _ in range(4):
        whole, _, _ = ff.pmean(x, 1), ff.pmean(x, 1, (1,)), theory(A=x)
    assert ff.pmean(x, 1, mask=x > 0.5) > whole
    for p, dim in [(True, (1,)), (1, (True,)), (1, (1.0,))]:
        with pytest.raises(TypeError):
            ff.pmean(x, p, dim)
    nested = [
        torch.nested.nested_tensor([*x], layout=each) for each in (torch.strided, torch.jagged)
    ]
    for other in (*nested, x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn(), x.tolist(), None):
        for function in (lambda x: ff.pmean(x, 1), lambda x: theory(A=x)):
            with pytest.raises(TypeError, match="must be a"):
                function(other)
