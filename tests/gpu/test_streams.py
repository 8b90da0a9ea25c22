"""Streams, devices, graphs and synchronisation, on a real GPU or the pretend one."""

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import selection
from tests.support.backends import running_on
from tests.support.gpu import captured, needs_a_gpu, waits_of
from tests.support.oracle import assert_gradient, assert_value, random_mask, uniform

pytestmark = needs_a_gpu

B, B_VALUE, B_GRADIENT = [0.25, 0.75], 0.44094946, [0.6707354, 0.2236381]
GPU_BACKENDS = ["reference", "triton", "cuda"]


@pytest.fixture(params=GPU_BACKENDS)
def gpu(request):
    with running_on(request.param) as backend:
        backend.device = torch.device("cuda", 0)
        yield backend
    assert backend.calls or backend.name == "reference"


def step(x, mask=None):
    """Every kind of kernel, with split reductions if x is long."""
    x = x.detach().requires_grad_()
    result = ff.pmean_error(ff.implies_reichenbach(x, x[:, :1]), 2.5, 1, mask=mask)
    return result.detach(), *torch.autograd.grad(result.sum(), x)


def on_b(x):
    result = ff.pmean_error(ff.and_prod(x.requires_grad_(), 1.0, stable=False))
    return result, *torch.autograd.grad(result, x)


def test_side_stream(gpu):
    source, x = gpu.tensor(B, requires_grad=False), gpu.tensor([0, 0], requires_grad=False)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        on_b(x.clone())  # compiling, loading and allocating would outlast the delay below
        stream.synchronize()
        # A kernel on any other stream would run before the copy.
        torch.cuda._sleep(200_000_000)
        result, gradient = on_b(x.copy_(source))
    stream.synchronize()
    assert_value(gpu, result, B_VALUE)
    assert_gradient(gpu, gradient, B_GRADIENT)


def test_a_device_with_no_index(gpu):
    assert selection.resolve(gpu.name, torch.device("cuda")).name == gpu.name
    assert gpu.name == "reference" or selection._LOADERS[gpu.name](torch.device("cuda"))
    assert_value(gpu, on_b(torch.tensor(B, device="cuda"))[0], B_VALUE)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu(gpu):
    with torch.cuda.device(0):
        result, gradient = on_b(torch.tensor(B, device="cuda:1"))
        assert torch.cuda.current_device() == 0
    assert result.device == gradient.device == torch.device("cuda", 1)
    assert_value(gpu, result, B_VALUE)
    assert_gradient(gpu, gradient, B_GRADIENT)


def test_graph_capture_and_replay(gpu):
    x, mask = uniform(gpu, 2, 200_000).detach(), random_mask(gpu, 200_000)
    graph, results = captured(lambda: step(x, mask))
    for _ in range(2):
        x.uniform_()
        graph.replay()
        assert all(map(torch.equal, results, step(x, mask)))


@pytest.mark.parametrize("p", [2, 2.5])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_whole_training_step_is_captured(backend, p):
    logits = torch.randn(600, 600, device="cuda", requires_grad=True)
    guard, satisfaction = torch.rand(600, 600, device="cuda") < 0.5, ff.fuzzy_ops.SatAgg()

    def train():
        xy, yz, xz = (ff.atom(logits.sigmoid(), names) for names in ("x y", "y z", "x z"))
        rule = ff.forall("x y z", (xy & yz).implies(xz), p, where=ff.atom(guard, "x y"))
        value = satisfaction(rule.value, ff.exists("x y", xy).value)
        return ff.explain(rule), value.detach(), *torch.autograd.grad(value, logits)

    warm_plan, *_ = train()
    graph, (plan, *results) = captured(train)
    logits.detach().normal_()
    graph.replay()
    assert plan == warm_plan
    torch.testing.assert_close(results, list(train()[1:]))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_range_check_waits_once(backend):
    x = torch.rand(9, device="cuda")
    assert len(waits_of(lambda: ff.atom(x, "x"))) == 1
    assert 0 < ff.forall("x", ff.atom(x, "x")).value < 1


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_for_the_gpu(gpu):
    x, mask = uniform(gpu, 2, 200_000), random_mask(gpu, 200_000)
    expected = step(x, mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(x, mask)
        ff.and_prod(x, 0.5)
        ff.fuzzy_ops.AggregMin()(x, mask=x > 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, actual, expected))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_learnt_p_is_not_read():
    x = torch.tensor(B, device="cuda")
    p = torch.tensor(2.0, device="cuda", requires_grad=True)
    with running_on("triton") as backend:
        torch.autograd.grad(ff.pmean_error(x, p), p)  # compiles
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = ff.pmean_error(x, p)
            (by_p,) = torch.autograd.grad(result, p)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert backend.calls == {"reduction": 2, "gradient": 2}
    on_cpu = torch.tensor(2.0, requires_grad=True)
    assert_value(backend, result, B_VALUE)
    assert_gradient(backend, by_p, torch.autograd.grad(ff.pmean_error(x.cpu(), on_cpu), on_cpu)[0])


def test_cpu_scalar_joins_a_gpu_operand(gpu):
    x, scalar = gpu.tensor(B), torch.tensor(0.5, requires_grad=True)
    result = ff.and_prod(scalar, x, stable=False)
    result.sum().backward()
    assert (result.device, result.tolist(), scalar.grad.item()) == (x.device, [0.125, 0.375], 1)
