"""Formulas against the contract's own arithmetic on the full grid, in float64."""

import functools
import math
import operator
import random
import re

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import blocks
from fastfuzzy._formula import evaluate
from fastfuzzy._plan import planner
from tests.support.backends import CPU_NAMES
from tests.support.formulas import (
    CONNECTIVES,
    EPS,
    World,
    hi,
    lo,
    on_each_strategy,
    on_each_streaming_backend,
)


def random_formula(world, rng, exponents, depth):
    made = []

    def some(names, most):
        return rng.sample(list(names), rng.randint(1, min(most, len(names))))

    def quantified(body):
        guard = world.guard(some(world.sizes, 2)) if rng.random() < 0.4 else None
        free = dict.fromkeys(body[0].variables + (guard[0].variables if guard else ()))
        if not free:
            return body
        return world.quantify(rng.random() < 0.5, some(free, 3), body, rng.choice(exponents), guard)

    def grow(depth):
        roll = rng.random()
        if made and roll < 0.15:
            pair = rng.choice(made)
        elif depth == 0:
            pair = world.atom(rng.choices(list(world.sizes), k=rng.choice([0, 1, 1, 2, 2, 3])))
        elif roll < 0.3:
            pair = quantified(grow(depth - 1))
        else:
            pair = world.connect(
                rng.choice(list(CONNECTIVES)), grow(depth - 1), grow(rng.randrange(depth))
            )
        made.append((~pair[0], 1 - pair[1]) if rng.random() < 0.3 else pair)
        return made[-1]

    return quantified(grow(depth)) if rng.random() < 0.9 else grow(depth)


def assert_strategy_ran(backend, strategy):
    if strategy == planner.CONTRACTION:
        assert not backend.calls["reduction"]
    elif backend.name != "reference":
        assert backend.calls["reduction"]
        assert backend.calls["gradient"]


@on_each_strategy
def test_random_formulas(backend, strategy):
    whole = strategy == planner.CONTRACTION
    exponents = [1, 2, 2, 3] if whole else [1, 2, 2.5, 4, 0.7, 11]
    seeds = range(12 if backend.name == "triton" else 60)
    checked = 0
    for seed in seeds:
        rng = random.Random(seed)
        sizes = dict(zip("xyz", rng.sample([1, 2, 3, 8, 13, 37], 3), strict=True))
        world = World(sizes, backend.device, torch.float64 if seed % 3 == 0 else torch.float32)
        pair = random_formula(world, rng, exponents, rng.randint(1, 2 if whole else 3))
        tolerances = (1e-11, 1e-9) if world.dtype == torch.float64 else ()
        try:
            world.check(pair, strategy, *tolerances)
            checked += 1
        except ValueError as error:
            if not (whole and "too many terms" in str(error)):
                raise
    assert checked > 0.75 * len(seeds)
    assert_strategy_ran(backend, strategy)


def transitive(world, p, low=0.0, high=1.0):
    r = world.tensor("xy", low, high)
    premise = world.connect("__and__", world.atom("xy", r), world.atom("yz", r))
    return world.quantify(True, "xyz", world.connect("implies", premise, world.atom("xz", r)), p)


@on_each_strategy
@pytest.mark.parametrize("p", [1, 2, 6])
def test_transitivity(backend, strategy, p):
    world = World(dict.fromkeys("xyz", 7 if backend.interpreted else 19), backend.device)
    world.check(transitive(world, p), strategy)
    assert_strategy_ran(backend, strategy)


@on_each_strategy
@pytest.mark.parametrize("connective", ["__and__", "__or__", "implies", "iff"])
def test_nearly_satisfied_formulas_keep_each_atoms_gradient(backend, strategy, connective):
    world = World({"x": 20, "y": 33}, backend.device)
    a, b = (world.atom(name, world.tensor(name, 1 - 2e-4, 1)) for name in "xy")
    inner = world.quantify(True, "y", world.connect(connective, a, b), 2)
    world.check(world.quantify(True, "x", inner, 3), strategy)


@pytest.mark.parametrize("bound", ["x", "y", "xy", "xc", "xyc"])
@pytest.mark.parametrize("guard", ["", "xy", "xyc"])
@pytest.mark.parametrize(
    "backend",
    ["reference", *CPU_NAMES, pytest.param("triton", marks=pytest.mark.slow)],
    indirect=True,
)
def test_streaming_grids_that_split_across_threads_and_runs(backend, bound, guard):
    sizes = {"x": 1100, "y": 131, "c": 3}
    if backend.interpreted:  # it takes seconds to reach a split, so one guard does that
        sizes.update({"x": 70, "y": 67} if guard == "xy" else {"x": 14, "y": 11})
    world = World(sizes, backend.device)
    body = world.connect("iff", world.atom("xc"), world.atom("cy"))
    body = world.connect("__or__", body, world.atom("xyc" if guard == "xyc" else ""))
    pair = world.quantify(True, bound, body, 2.5, world.guard(guard) if guard else None)
    world.check(pair, planner.STREAMING)
    assert_strategy_ran(backend, planner.STREAMING)


@pytest.mark.parametrize("p", [-3, 0.05, -0.001, math.inf, 2.5])
@pytest.mark.parametrize("bound", ["x", "xy"])
def test_reference_streams_in_blocks_for_any_p(p, bound, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_VALUES", 1)
    world = World({"x": 150, "y": 140}, "cpu")
    body = world.connect("implies", world.atom("x"), world.atom("y"))
    with ff.use_backend("reference"):
        world.check(world.quantify(True, bound, body, p, world.guard("xy")), planner.STREAMING)


def test_learnable_p_gets_its_gradient():
    a, b = torch.rand(90, dtype=torch.float64), torch.rand(80, dtype=torch.float64)

    def satisfaction(p):
        return ff.forall("x y", ff.atom(a, "x").implies(ff.atom(b, "y")), p).value

    assert torch.autograd.gradcheck(satisfaction, torch.tensor(2.0).double().requires_grad_())


@on_each_strategy
def test_empty_guards_and_variables_give_one_or_zero(backend, strategy):
    r = backend.tensor(torch.rand(3, 4))
    mask = torch.tensor([[False] * 4, [True] * 4, [False] * 4], device=backend.device)
    body, guard = ff.atom(r, "x y") & ff.atom(r[0], "y"), ff.atom(mask, "x y")
    nobody = ff.atom(r[:, :0], "x y") & ff.atom(r[:, 0], "x")
    for quantifier, neutral in ((ff.forall, 1.0), (ff.exists, 0.0)):
        with torch.autograd.set_detect_anomaly(True):
            value = evaluate.value_of(quantifier("y", body, where=guard)._bound, strategy)
            assert value[[0, 2]].tolist() == [neutral] * 2
            assert not torch.autograd.grad(value[[0, 2]].sum(), r, retain_graph=True)[0].any()
        assert evaluate.value_of(quantifier("y", nobody)._bound, strategy).tolist() == [neutral] * 3


@on_each_streaming_backend
def test_unchecked_nan_is_ignored_outside_the_guard_and_kept_inside(backend):
    a, b = backend.tensor([0.5] * 99 + [math.nan]), backend.tensor(torch.rand(90))
    body = ff.atom(a, "x", check=False) & ff.atom(b, "y")
    value = ff.forall("x y", body, where=ff.atom(~a.isnan(), "x")).value
    expected = ff.pmean_error(ff.and_prod(0.5, b))
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, b) for v in (value, expected)))
    assert ff.forall("x y", body).value.isnan()


@on_each_strategy
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_atoms_are_rounded_only_once(backend, strategy, dtype):
    world = World({"x": 9, "y": 40}, backend.device, dtype)
    body = world.connect("__or__", world.atom("x"), world.atom("y"))
    rounding = torch.finfo(dtype).eps
    world.check(world.quantify(False, "xy", body, 2), strategy, rounding, rounding)


def test_contraction_ignores_autocast_and_reduced_matmul_precision():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    world = World(dict.fromkeys("xyz", 48), device)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            world.check(transitive(world, 2, 0.999, 1), planner.CONTRACTION)
    finally:
        torch.set_float32_matmul_precision(precision)


# Triton leaves so long a body to the reference.
@pytest.mark.parametrize("backend", ["reference", *CPU_NAMES], indirect=True)
def test_a_conjunction_of_2000_atoms(backend):
    values = backend.tensor(1 - 1e-3 * torch.rand(2000, 70))
    atoms = values.unbind()
    formula = ff.atom(atoms[0], "x")
    exact_values = values.detach().double().requires_grad_()
    first, *rest = exact_values.unbind()
    for tensor, exact in zip(atoms[1:], rest, strict=True):
        formula, first = formula & ff.atom(tensor, "x"), lo(first) * lo(exact)
    value, expected = ff.forall("x", formula).value, 1 - (1 - hi(first)).square().mean().sqrt()
    # Each of 2,000 float32 gates may add a rounding.
    bound = 2000 * 2**-24
    assert value.item() == pytest.approx(expected.item(), abs=bound)
    found, wanted = torch.autograd.grad(value, values), torch.autograd.grad(expected, exact_values)
    torch.testing.assert_close(found[0].double(), wanted[0], rtol=2 * bound, atol=0)


@on_each_streaming_backend
def test_streaming_gives_the_same_bits_each_time(backend):
    r = backend.tensor(
        torch.rand(12 if backend.interpreted else 96, 12 if backend.interpreted else 96)
    )

    def run():
        xy, yz, xz = (ff.atom(r, names) for names in ("x y", "y z", "x z"))
        value = ff.forall("x y z", (xy & yz).implies(xz), 2.5).value
        return value, torch.autograd.grad(value, r)[0]

    torch.testing.assert_close(run(), run(), atol=0, rtol=0)


@on_each_streaming_backend
def test_saved_tensor_hooks_may_change_strides(backend):
    world = World({"x": 5, "y": 7, "z": 40}, backend.device)
    body = world.connect("__and__", world.atom("xy"), world.atom("z"))

    def reverse_axes(tensor):
        return tensor.permute(list(reversed(range(tensor.dim()))))

    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: reverse_axes(tensor.detach()).contiguous(), reverse_axes
    ):
        world.check(world.quantify(True, "z", body, 2.5), planner.STREAMING)


@pytest.mark.parametrize("threads", [3, 7])
@pytest.mark.parametrize("bound", ["x", "c", "xyc"])
def test_streaming_backward_on_more_threads_than_divide_an_axis(threads, bound):
    world = World({"x": 1543, "y": 31, "c": 5}, "cpu")
    body = world.connect("implies", world.atom("xc"), world.atom("cy"))
    pair = world.quantify(True, bound, body, 2.5, world.guard("yx"))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        world.check(pair, planner.STREAMING)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("atoms", [2, 3, 4])
def test_a_contraction_never_rounds_out_of_the_range(atoms):
    """SatAgg and `atom` would refuse the result."""
    for size in range(2, 24):
        ones = torch.ones(size, requires_grad=True)
        first, *rest = (ff.atom(ones, name) for name in "xyzw"[:atoms])
        body = ~functools.reduce(operator.and_, rest, first)
        value = evaluate.value_of(ff.forall(body.variables, body, 1)._bound, planner.CONTRACTION)
        assert 0 <= value < 1e-15
        assert torch.autograd.grad(value, ones)[0].sum() == pytest.approx(-atoms, rel=4 * EPS)


@on_each_strategy
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_inner_result_is_not_narrowed(backend, strategy, dtype):
    a = torch.ones(4, 100)
    a[0, 0], a[1, 0] = 0.9, 0.99
    a = backend.tensor(a, dtype)
    rule = ff.forall("x", ff.exists("y", ff.atom(a, "x y")))
    (found,) = torch.autograd.grad(evaluate.value_of(rule._bound, strategy), a)
    exact = a.detach().cpu().double().requires_grad_()
    (1 - (1 - hi(lo(exact).square().mean(1).sqrt())).square().mean().sqrt()).backward()
    rows = found.cpu().double().sum(1)
    torch.testing.assert_close(rows, exact.grad.sum(1), rtol=torch.finfo(dtype).eps, atol=0)
    if dtype == torch.bfloat16:
        assert rows.tolist() == pytest.approx([0.486, 0.099, 0.046, 0.046], abs=3e-3)


@pytest.mark.parametrize("guarded", [False, True])
def test_more_groundings_than_an_int64_counts(guarded):
    values = torch.full((10_000,), 0.9, requires_grad=True)
    body = functools.reduce(operator.and_, [ff.atom(values, name) for name in "abcde"])
    guard = ff.atom(torch.ones(10_000, dtype=torch.bool), "a") if guarded else None
    value = ff.exists("a b c d e", body, where=guard).value
    assert value.item() == pytest.approx(0.5906, abs=1e-4)
    assert torch.autograd.grad(value, values)[0].sum() == pytest.approx(5 * 0.9**4, rel=1e-3)


@pytest.mark.parametrize("order", ["x a b c d", "a b x c d", "a b c d x"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_star_of_atoms_is_contracted_whatever_the_order_of_its_variables(order, transposed):
    r = torch.rand(1000, 1000, dtype=torch.float64)
    first = ff.atom(r.T, "a x") if transposed else ff.atom(r, "x a")
    body = functools.reduce(operator.and_, [ff.atom(r, ["x", name]) for name in "bcd"], first)
    rule = ff.exists(order, body, p=1)
    assert float(re.search(r"plan: contraction, about (\S+) ms", ff.explain(rule))[1]) < 1000
    mean = r.mean(1)
    expected = lo(functools.reduce(lambda u, v: lo(u) * lo(v), [mean] * 4)).mean()
    torch.testing.assert_close(rule.value, expected, rtol=1e-12, atol=0)


@on_each_streaming_backend
@pytest.mark.parametrize("guard", ["", "xy", "y"])
def test_subformulas_that_are_computed_ahead(backend, guard, monkeypatch):
    monkeypatch.setattr(planner, "_HOISTING_GROUNDINGS", 1)
    world = World({"x": 9, "y": 11}, backend.device)
    a, b, c, d = (world.atom(name, world.tensor(name, 1 - 2e-4, 1)) for name in "xxyy")
    body = world.connect("iff", world.connect("__and__", a, b), world.connect("implies", c, d))
    rule = world.quantify(True, "xy", body, 2.5, world.guard(guard) if guard else None)
    assert "computed ahead: 2" in ff.explain(rule[0])
    world.check(rule, planner.STREAMING)
    if backend.name != "reference":
        (on_the_grid,) = [program for program in backend.programs if program.reducer.has_state]
        assert sum(step.op in ("and", "or") for step in on_the_grid.steps) == 3


@on_each_streaming_backend
def test_a_nan_that_the_guard_hides_stays_out_of_a_subformula_computed_ahead(backend, monkeypatch):
    monkeypatch.setattr(planner, "_HOISTING_GROUNDINGS", 1)
    a, b, c = backend.tensor([0.5] * 7 + [math.nan]), *backend.tensor(torch.rand(2, 8))
    guard = ff.atom(~a.isnan()[:, None].expand(8, 8), "x y")
    body = (ff.atom(a, "x", check=False) & ff.atom(b, "x")).implies(ff.atom(c, "y"))
    rule = ff.forall("x y", body, 2.5, where=guard)
    assert "computed ahead: 1" in ff.explain(rule)
    expected = ff.pmean_error(ff.implies_reichenbach(ff.and_prod(a[:7], b[:7])[:, None], c), 2.5)
    gradients = [torch.autograd.grad(value, (a, b, c)) for value in (rule.value, expected)]
    torch.testing.assert_close(*gradients)


@on_each_streaming_backend
@pytest.mark.parametrize("connective", CONNECTIVES)
@pytest.mark.parametrize("universal", [False, True])
def test_a_huge_p_finds_the_same_extreme_in_backward(backend, connective, universal):
    world = World({"x": 5, "y": 37}, backend.device)
    body = world.connect(connective, world.atom("x"), world.atom("xy"))
    quantifier = ff.forall if universal else ff.exists
    values = quantifier("y", body[0], 1e30).value, quantifier("y", body[0], math.inf).value
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*[torch.autograd.grad(v.sum(), world.leaves) for v in values])
