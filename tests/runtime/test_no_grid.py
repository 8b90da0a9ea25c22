"""No route builds a streamed formula's grid. That of transitivity over 200 takes 31 MiB."""

import pytest
import torch

import fastfuzzy as ff
from tests.support.formulas import exact_transitivity, on_each_streaming_backend, transitivity
from tests.support.memory import needs_resident_memory, peak_mebibytes
from tests.support.oracle import uniform


def rule(r, p=2.5):
    return transitivity(r, p).value


def backward(function, r):
    return torch.autograd.grad(function(r.requires_grad_()), r)[0]


def penalty(function, r):
    (first,) = torch.autograd.grad(function(r.requires_grad_()), r, create_graph=True)
    return torch.autograd.grad(first.square().sum(), r)[0]


def learnt_p(function, r):
    p = r.new_tensor(2.5, requires_grad=True)
    (first,) = torch.autograd.grad(function(r, p), p, create_graph=True)
    return torch.stack([first, *torch.autograd.grad(first, p)])


def batch(r):
    return torch.stack([r, r.flip(0)]).detach()


ROUTES = {
    "eager": backward,
    "double backward": penalty,
    "learnt p": learnt_p,
    "grad": lambda function, r: torch.func.grad(function)(r),
    "vjp": lambda function, r: torch.func.vjp(function, r)[1](r.new_ones(()))[0],
    "vmap of grad": lambda function, r: torch.func.vmap(torch.func.grad(function))(batch(r)),
    "backward of vmap": lambda f, r: backward(lambda b: torch.func.vmap(f)(b).prod(), batch(r)),
    "grad of grad": lambda f, r: torch.func.grad(lambda r: torch.func.grad(f)(r).square().sum())(r),
}


@on_each_streaming_backend
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_is_right_and_runs_on_the_kernels(backend, route):
    r = uniform(backend, 5, 5, dtype=torch.float64).detach()
    expected = ROUTES[route](lambda r, p=2.5: exact_transitivity(r, p), r.clone())
    torch.testing.assert_close(ROUTES[route](rule, r), expected, rtol=1e-9, atol=1e-14)
    assert backend.name == "reference" or backend.calls["gradient"]


@pytest.mark.slow
@needs_resident_memory
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_needs_no_grid(route):
    r = torch.rand(200, 200)
    assert peak_mebibytes(lambda: ROUTES[route](rule, r)) < 15


@pytest.mark.slow
@needs_resident_memory
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("p", [2, 2.5])
def test_a_compiled_graph_needs_no_grid(p, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(rule, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    r = torch.rand(200, 200)
    assert peak_mebibytes(lambda: backward(lambda r: compiled(r, p), r)) < 15


@pytest.mark.slow
@needs_resident_memory
def test_diagnose_needs_no_grid():
    def open_rule(r):
        xy, yz, xz = (ff.atom(r, names) for names in ("x y", "y z", "x z"))
        return ff.forall("y z", (xy & yz).implies(xz), 2.5)

    def diagnose(size):
        assert ff.diagnose(open_rule, torch.rand(size, size)).advice == "No pitfall found."

    assert peak_mebibytes(lambda: diagnose(200), lambda: diagnose(20)) < 25


@needs_resident_memory
@pytest.mark.parametrize(
    ("size", "p"),
    [(3000, -2), (3000, float("inf")), pytest.param(14_000, 2.5, marks=pytest.mark.slow)],
)
def test_the_reference_needs_a_few_blocks(size, p):
    def step(size):
        a, b = torch.rand(2, size, requires_grad=True)
        with ff.use_backend("reference"):
            ff.forall("x y", ff.atom(a, "x").implies(ff.atom(b, "y")), p).value.backward()

    assert peak_mebibytes(lambda: step(size), lambda: step(1000)) < 30


@needs_resident_memory
def test_the_measure_sees_a_grid():
    r = torch.rand(200, 200)
    assert peak_mebibytes(lambda: backward(lambda r: exact_transitivity(r, 2.5), r)) > 31
