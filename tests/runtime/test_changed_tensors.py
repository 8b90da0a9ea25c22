"""Tensors that come back changed: through saved-tensor hooks, and through `.data`."""

import weakref

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._formula import evaluate
from tests.support.formulas import on_each_strategy
from tests.support.oracle import assert_gradient, uniform

HALVING_HOOKS = {
    "restored": (
        lambda t: (t.dtype, t.detach().half() if t.is_floating_point() else t),
        lambda packed: packed[1].to(packed[0]),
    ),
    "left as they are": (lambda t: t.detach().half(), lambda t: t),
}


def exact_in_half(backend, *shape):
    return uniform(backend, *shape, dtype=torch.float16).detach().float().requires_grad_()


@pytest.mark.parametrize("hooks", HALVING_HOOKS)
@pytest.mark.parametrize("p", [1, 2, 300])
@pytest.mark.slow_when_interpreted
def test_hooks_that_keep_activations_in_float16(backend, hooks, p):
    x = exact_in_half(backend, 70_000)
    mask = None if p == 2 else x >= 0
    with torch.autograd.graph.saved_tensors_hooks(*HALVING_HOOKS[hooks]):
        value = ff.pmean_error(x, p, mask=mask)
    gradients = [torch.autograd.grad(v, x)[0] for v in (value, ff.pmean_error(x, p))]
    assert_gradient(backend, *gradients, p)


@on_each_strategy
@pytest.mark.parametrize("hooks", HALVING_HOOKS)
def test_those_hooks_around_a_formula(backend, strategy, hooks):
    sizes = (20, 25) if backend.interpreted else (280, 250)
    a, b = (exact_in_half(backend, size) for size in sizes)

    def value():
        rule = ff.exists("x y", ff.atom(a, "x") | ff.atom(b, "y"))
        return evaluate.value_of(rule._bound, strategy)

    with torch.autograd.graph.saved_tensors_hooks(*HALVING_HOOKS[hooks]):
        hooked = value()
    assert_gradient(backend, *[torch.autograd.grad(v, a)[0] for v in (hooked, value())])


@pytest.mark.slow_when_interpreted
def test_those_hooks_around_a_double_backward(backend):
    x = exact_in_half(backend, 70_000)

    def second_derivative():
        (first,) = torch.autograd.grad(ff.pmean_error(x, 3), x, create_graph=True)
        return torch.autograd.grad(first, x, x.detach())[0]

    expected = second_derivative()
    with torch.autograd.graph.saved_tensors_hooks(*HALVING_HOOKS["restored"]):
        found = second_derivative()
    assert_gradient(backend, found, expected)


@pytest.mark.parametrize("shape", ["operator", "streamed", "contracted"])
def test_those_hooks_around_compiled_code(shape):
    def value(x):
        if shape == "operator":
            return ff.pmean_error(x)
        body = ff.atom(x[:3000], "x") | ff.atom(x[-3000:], "y")
        return ff.exists("x y", body, 2.5 if shape == "streamed" else 2).value

    torch.compiler.reset()
    x = torch.rand(70_000).half().float().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(*HALVING_HOOKS["restored"]):
        hooked = torch.compile(value, fullgraph=True, backend="aot_eager")(x)
    gradients = [torch.autograd.grad(v, x)[0] for v in (hooked, value(x))]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_one_compiled_call_under_hooks_does_not_slow_the_others(backend):
    def launches_of_a_step():
        backend.calls.clear()
        compiled(x).backward()
        return backend.calls.total()

    torch.compiler.reset()
    compiled = torch.compile(ff.pmean_error, fullgraph=True, backend="aot_eager")
    x = backend.tensor(torch.rand(100))
    with torch.autograd.graph.saved_tensors_hooks(*HALVING_HOOKS["restored"]):
        assert launches_of_a_step() == 3
    assert launches_of_a_step() == 2


def test_backward_is_consistent_with_the_values_that_a_hook_gives_back(backend):
    x = backend.tensor(1 - 1e-3 * torch.rand(50))
    with torch.autograd.graph.saved_tensors_hooks(*HALVING_HOOKS["restored"]):
        value = ff.pmean_error(x, 200)
    rounded = x.detach().half().float().requires_grad_()
    expected = torch.autograd.grad(ff.pmean_error(rounded, 200), rounded)[0]
    assert_gradient(backend, torch.autograd.grad(value, x)[0], expected, 200)


REBINDINGS = {
    "smaller": lambda x: x[:3].clone(),
    "broadcastable": lambda x: x[:1].clone(),
    "larger": lambda x: x.repeat(2, 1),
    "another rank": lambda x: x.flatten(),
    "narrower": lambda x: x.half(),
    "wider": lambda x: x.double(),
}
CALLS = [
    ff.pmean,
    lambda x: ff.and_prod(x, 0.5).sum(),
    lambda x: ff.forall("x y z", ff.atom(x, "x y") & ff.atom(x, "y z"), 2.5).value,
]


@pytest.mark.parametrize("rebinding", REBINDINGS)
def test_data_rebound_before_a_formula_is_read(rebinding):
    x = torch.rand(30, 30, requires_grad=True)
    rule = ff.forall("x y z", ff.atom(x, "x y") & ff.atom(x, "y z"), 2.5)
    x.data = REBINDINGS[rebinding](x.data)
    with pytest.raises(RuntimeError, match=r"changed through `\.data`"):
        _ = rule.value


@pytest.mark.parametrize("backend", ["cpu", "triton", "cuda"], indirect=True)
@pytest.mark.parametrize("rebinding", REBINDINGS)
@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
def test_data_rebound_before_backward(backend, rebinding, create_graph):
    for call in CALLS:
        x = uniform(backend, 6, 6)
        value = call(x)
        x.data = REBINDINGS[rebinding](x.data)
        with pytest.raises(RuntimeError, match=r"changed through `\.data`"):
            value.backward(create_graph=create_graph)


def test_data_rebound_to_the_same_values_in_another_layout(backend):
    for call in CALLS:
        x = uniform(backend, 6, 6)
        value, expected = call(x), torch.autograd.grad(call(x), x)
        x.data = x.data.T.contiguous().T
        torch.testing.assert_close(torch.autograd.grad(value, x), expected)


def test_storage_that_was_freed_before_backward():
    x = torch.rand(8, requires_grad=True)
    value = ff.pmean(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its storage has been freed"):
        torch.autograd.grad(value, x)


@pytest.mark.parametrize("backend", ["cpu", "cpu-portable"], indirect=True)
def test_a_tensor_that_backward_does_not_read_may_change(backend):
    a, b = torch.rand(3, requires_grad=True), torch.rand(3)
    value = ff.Theory(["(forall x: A(x)) & exists x: B(x)"])(A=a, B=b).value
    (expected,) = torch.autograd.grad(value, a, retain_graph=True)
    b.mul_(0.5)
    with pytest.raises(RuntimeError, match="changed in place after"):
        torch.autograd.grad(value, a, create_graph=True)
    assert torch.equal(torch.autograd.grad(value, a)[0], expected)
    storage = weakref.ref(b.untyped_storage())
    del b
    assert storage() is None


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("pack", [torch.clone, torch.Tensor.double])
def test_a_hook_on_each_saved_tensor(backend, pack):
    a = torch.rand(4, 5, dtype=torch.float64, requires_grad=True)
    for _ in range(3):
        (expected,) = torch.autograd.grad(ff.pmean(a), a)
    value = ff.pmean(a)
    for saved in value.grad_fn._raw_saved_tensors:
        saved.register_hooks(pack, lambda tensor: tensor)
    torch.testing.assert_close(torch.autograd.grad(value, a)[0], expected)


def test_what_needs_no_gradient_is_not_kept_for_backward():
    formula, learnt = ff.atom(torch.rand(600, 600), "x y"), torch.rand(3, requires_grad=True)
    for _ in range(12):
        formula = ff.exists("z", formula & ff.atom(torch.rand(2), "z"))
    value = (ff.forall("x y", formula) & ff.forall("c", ff.atom(learnt, "c"))).value
    assert sum(each.nbytes for each in value.grad_fn.saved_tensors if each is not None) < 1000
