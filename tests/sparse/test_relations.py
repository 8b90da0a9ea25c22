"""A relation means what its dense mask means, and costs by its tuples."""

import copy
import gc
import math
import pickle
import random
import weakref

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._formula import evaluate
from fastfuzzy._plan import planner
from fastfuzzy._sparse import algebra, tuples
from tests.support import logics
from tests.support.formulas import on_each_streaming_backend
from tests.support.relations import SparseWorld, assert_ran_on_tuples, dense, random_edges

ops = ff.fuzzy_ops
MASKS = [("x", "y"), ("y", "yx"), ("xz", "z")]


@on_each_streaming_backend
@pytest.mark.parametrize("steps", [None, 4])
def test_random_formulas_under_random_guards(backend, steps):
    for seed in range(4 if backend.name == "triton" else 60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        sizes = dict(zip("wxyz", rng.sample([1, 2, 3, 5, 18], 4), strict=True))
        world = SparseWorld(sizes, backend.device, steps=steps)
        world.rng = rng
        body = logics.random_formula(world, rng, rng.randint(0, 3))
        guard = world.guard(rng.sample(list(sizes), rng.randint(1, 3)))
        free = list(dict.fromkeys(body[0].variables + guard[0].variables))
        bound, aggregator = (
            rng.sample(free, rng.randint(1, len(free))),
            rng.choice(logics.AGGREGATORS),
        )
        world.check_exactly(world.aggregate(rng.random() < 0.5, bound, body, aggregator, guard))
    assert_ran_on_tuples(backend)


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"], indirect=True)
def test_masks_that_the_kernels_gather_as_on_a_gpu(backend, monkeypatch):
    monkeypatch.setattr("fastfuzzy._compile.guards.ALL", "relations")
    monkeypatch.setattr(algebra, "snapshot", lambda _: pytest.fail("a mask was read"))
    for seed in range(4 if backend.name == "triton" else 60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        world = SparseWorld({"x": 6, "y": 5, "z": 3}, backend.device)
        (edge, at), (a, at_a), (b, at_b) = [
            world.relation("xy", 0.6),
            *[logics.MixedWorld.guard(world, names, 0.6) for names in rng.choice(MASKS)],
        ]
        guard = rng.choice(
            [(edge & a & ~b, at & at_a & ~at_b), ((a | b) & edge, (at_a | at_b) & at)]
        )
        body = world.atom(rng.choice(["xz", "yz", "zyx"]))
        bound = rng.sample("xyz", rng.randint(1, 3))
        aggregator = rng.choice(logics.AGGREGATORS)
        world.check_exactly(world.aggregate(rng.random() < 0.5, bound, body, aggregator, guard))
    assert_ran_on_tuples(backend)


@on_each_streaming_backend
@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("bound", ["xyc", "y", "yc", "xy", "c"])
@pytest.mark.parametrize(("nodes", "classes"), [(300, 1), (150, 7), (120, 16), (9, 1100)])
@pytest.mark.parametrize("layout", ["xc", "cx"])
def test_lines_chunks_and_segments_in_float32(backend, bound, nodes, classes, layout):
    nodes, classes = (min(nodes, 20), min(classes, 40)) if backend.interpreted else (nodes, classes)
    world = SparseWorld({"x": nodes, "y": nodes, "c": classes}, backend.device, torch.float32)
    table = world.tensor(layout)
    body = world.connect("implies", *[world.atom(layout.replace("x", n), table) for n in "xy"])
    world.check(world.quantify(True, bound, body, 2, world.relation("xy", 0.8)), None)
    assert_ran_on_tuples(backend)


@on_each_streaming_backend
@pytest.mark.may_fall_back
@pytest.mark.parametrize("p", [1, 0.5, 2.5, 7, 11, 20, -3, 0.01, math.inf])
@pytest.mark.parametrize("universal", [False, True])
def test_any_p(backend, p, universal):
    world = SparseWorld({"x": 9, "y": 11}, backend.device, torch.float32)
    body = world.connect("__and__", world.atom("x"), world.atom("y"))
    kind = ops.AggregPMeanError if universal else ops.AggregPMean
    world.check(world.aggregate(universal, "y", body, kind(p), world.relation("xy", 0.2)), None)


@on_each_streaming_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types(backend, dtype):
    world = SparseWorld({"x": 9, "y": 11, "c": 20}, backend.device, dtype)
    body = world.connect("__or__", world.atom("xc"), world.atom("yc"))
    rounding = torch.finfo(dtype).eps
    world.check(
        world.quantify(False, "yc", body, 2, world.relation("xy")), None, rounding, rounding
    )
    assert_ran_on_tuples(backend)


def chains(world):
    table = world.tensor("axy")
    first, second, third = (world.atom(names, table) for names in ("axy", "byz", "cxz"))
    body = world.connect("implies", world.connect("__and__", first, second), third)
    return world.quantify(
        True, "abc", world.quantify(True, "xyz", body, 2), 2, world.relation("abc", 0.1)
    )


@on_each_streaming_backend
def test_one_template_covers_many_rules(backend):
    world = SparseWorld({**dict.fromkeys("abc", 4), **dict.fromkeys("xyz", 5)}, backend.device)
    world.check(chains(world), None, 1e-11, 1e-9)
    bodies = [each for each in backend.programs if any(step.op == "and" for step in each.steps)]
    assert all(program.domain for program in bodies)
    assert_ran_on_tuples(backend)


def test_a_templates_inner_quantifier_is_contracted_on_its_tuples():
    table = torch.rand(30, 60, 60, requires_grad=True)
    rules = torch.randint(30, (3, 25)).unique(dim=1)

    def chain(first, second, third):
        return ff.forall("x y z", (first & second).implies(third))

    template = chain(*[ff.atom(table, names) for names in ("a x y", "b y z", "c x z")])
    found = ff.forall("a b c", template, where=ff.relation(rules, "a b c", 30))
    picked = zip(table[rules], ("r x y", "r y z", "r x z"), strict=True)
    expected = ff.forall("r", chain(*[ff.atom(*pair) for pair in picked]))
    assert (
        "25 tuples of (a, b, c) by x=60, y=60, z=60; groundings: 5,400,000\n  plan: contraction"
        in ff.explain(found)
    )
    results = [(rule.value, torch.autograd.grad(rule.value, table)) for rule in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-10)


def spreads(table, guard, p=2):
    return ff.forall("x y c", ff.atom(table, "x c").implies(ff.atom(table, "y c")), p, where=guard)


def test_a_million_nodes_cost_only_their_edges():
    table, edges = torch.rand(10**6, 2, requires_grad=True), random_edges(10**6, 1000)
    edge = ff.relation(edges, "x y", 10**6)
    expected = ff.pmean_error(ff.implies_reichenbach(*table[edges]))
    found = spreads(table, edge & ~edge("y x")).value
    torch.testing.assert_close(*[(v, torch.autograd.grad(v, table)) for v in (found, expected)])


@pytest.mark.parametrize("bound", ["x y c", "y"])
def test_the_bits_depend_on_neither_the_threads_nor_the_order_of_the_tuples(bound):
    table, edges, before = (
        torch.rand(50, 9, requires_grad=True),
        random_edges(50, 10**4),
        torch.get_num_threads(),
    )
    wide = table.repeat(1, 30)
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            guard = ff.relation(edges[:, torch.randperm(10**4)], "x y", 50)
            value = ff.forall(bound, ff.atom(wide, "x c") | ff.atom(wide, "y c"), where=guard).value
            results.append((value, torch.autograd.grad(value.sum(), wide)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_sorting_and_joining_are_done_once_and_let_go_with_the_relation(monkeypatch):
    table, edge = torch.rand(30, requires_grad=True), ff.relation(random_edges(30, 90), "x y", 30)

    def step(edge):
        inner = ff.exists("w", ff.atom(table, "w") & ff.atom(table, "x"), where=edge("z w"))
        ff.forall("x y z", inner, where=edge & edge("y z")).value.backward()

    step(edge)
    with monkeypatch.context() as patch:
        patch.delattr(algebra, "_computed")
        patch.delattr(tuples.Tuples, "_sorted")
        step(edge)
    kept = weakref.ref(algebra.relation_tuples(edge._bound.bindings[-1].value))
    del edge
    gc.collect()
    assert kept() is None


@on_each_streaming_backend
@pytest.mark.may_fall_back
@pytest.mark.parametrize("nodes", [0, 3])
def test_an_empty_relation(backend, nodes):
    a = backend.tensor(torch.rand(nodes))
    nobody = ff.relation(torch.empty(2, 0, dtype=torch.int64, device=a.device), "x y", nodes)
    for guard in (nobody, nobody & nobody("y z"), nobody | nobody("y x")):
        body = ff.atom(a, "y") & ff.exists("w", ff.atom(a, "w") & ff.atom(a, "x"))
        others = [name for name in guard.variables if name != "x"]
        assert ff.exists(others, body, where=guard).value.tolist() == [0] * nodes
        value = ff.forall(guard.variables, body, where=guard).value
        assert value == 1
        assert not torch.autograd.grad(value, a)[0].any()


@on_each_streaming_backend
def test_a_nan_counts_only_at_a_tuple(backend):
    a = backend.tensor([0.5, math.nan, 0.25])
    guard = ff.relation(torch.tensor([[0, 0, 2], [0, 2, 1]], device=a.device), "x y", 3)
    for aggregator in (ops.AggregPMean(), ops.AggregMax(), ops.AggregPMean(50)):
        value = ff.exists(
            "y", ff.atom(a, "y", check=False), where=guard, aggregator=aggregator
        ).value
        assert value.isnan().tolist() == [False, False, True]


def test_a_relation_keeps_its_own_tuples_and_a_mask_may_change():
    table, edges = torch.rand(9, 2), random_edges(9, 30).int()
    guard, mask = ff.relation(edges, "x y", 9), dense(edges, 9)
    edges += 10**6
    allowed = torch.ones(9, dtype=torch.bool)
    for node in range(3):
        allowed.numpy()[node] = False  # which torch cannot see
        found = spreads(table, guard & ff.atom(allowed, "y"))
        torch.testing.assert_close(
            found.value, spreads(table, ff.atom(mask & allowed, "x y")).value
        )


@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda m: m.to_sparse(1)]
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_bool_tensor_is_a_relation(convert):
    mask = torch.rand(5, 7) < 0.3
    atom = ff.atom(convert(mask), "x y", name="E")
    assert (str(atom), atom.value.tolist()) == ("E(x,y)", mask.float().tolist())


def test_a_relation_outside_a_guard_is_its_mask():
    edges, a = random_edges(4, 6), ff.atom(torch.rand(4), "y")
    edge, mask = ff.relation(edges, "x y", (4, 4)), ff.atom(dense(edges, 4), "x y")
    for names in ("x y", "y x", "y y"):
        assert torch.equal(edge(names).implies(a).value, mask(names).implies(a).value)
        found, expected = (ff.exists("y", a, where=each(names)).value for each in (edge, mask))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_copies(duplicate):
    edge = ff.relation(random_edges(9, 30), "x y", 9)
    rule = spreads(torch.rand(9, 2), edge | edge("y x"))
    assert str(rule) == "∀x,y,c:[P1(x,y) ∨ P1(y,x)] (P2(x,c) → P2(y,c))"
    assert (str(duplicate(rule)), float(duplicate(rule))) == (str(rule), float(rule))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            ([[0, 3], [1, 1]], "x y", 3),
            ValueError,
            "index 3 is out of range for 'x', whose size is 3",
        ),
        (([[0, 1], [1, -1]], "x y", (2, 5)), ValueError, "index -1 is out of range for 'y'"),
        (([[2**32], [0]], "x y", 5), ValueError, "index 4294967296"),
        (([[0, 1]] * 3, "x y", 3), ValueError, r"shape \[2, tuples\], but they have \[3, 2\]"),
        (([[0.5], [1.0]], "x y", 3), TypeError, "integers"),
        (([[0], [1]], "x y", (3,)), ValueError, "needs 2 sizes"),
        (([[0], [1]], "x y", 2.5), TypeError, "sizes must be"),
        (([[0], [1]], "x x", (2, 3)), ValueError, "two sizes"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ff.relation(*arguments)


def test_a_join_too_large_for_memory_is_refused_with_its_size():
    spokes = torch.arange(10**5)
    star = ff.relation(torch.stack([spokes, 0 * spokes]), "x y", 10**5)
    rule = ff.forall("x y z", ff.atom(torch.rand(10**5), "x"), where=star & star("z y"))
    with pytest.raises(ValueError, match="10,000,000,000 tuples"):
        _ = rule.value


def test_a_dense_mask_too_large_for_memory_is_refused_with_its_size():
    edge = ff.relation([[0], [1]], "x y", 10**7)
    with pytest.raises(ValueError, match="dense mask of 10,000,000 by 10,000,000"):
        _ = (~edge).value


@on_each_streaming_backend
def test_relations_under_a_sparse_guard_stay_sparse(backend):
    edges = torch.tensor([[0, 1, 1, 2, 0], [1, 0, 2, 3, 2]], device=backend.device)
    truths = torch.rand(10**6, device=backend.device)
    results = []
    for edge, nodes in (
        (ff.relation(edges, "x y", 10**6), 10**6),
        (ff.atom(dense(edges, 4), "x y"), 4),
    ):
        further = ff.exists(
            "z", ff.atom(truths[:nodes], "z") | edge("z y"), where=edge("y z") & ~edge("x z")
        )
        results.append(ff.forall("x y", edge("y x") | further, where=edge).value)
    torch.testing.assert_close(*results)


def test_what_was_made_in_inference_mode_can_be_trained_with():
    table = torch.rand(5, 2, requires_grad=True)
    with torch.inference_mode():
        edge, clauses = (
            ff.relation(random_edges(5, 9), "x y", torch.tensor([5, 5])),
            ff.Clauses([[1, -2]]),
        )
    each = clauses(ff.atom(table, "x c"), "c")
    ff.forall("x y clause", each & each("y clause"), where=edge).value.backward()
    assert table.grad.any()


def test_keys_do_not_overflow():
    size = 2**31 - 1
    indices = torch.tensor([[size - 1, size - 1, 5, size - 1]] * 3 + [[0, 1, 0, 0]])
    guard = ff.relation(indices, "a b c d", [size] * 3 + [2])
    rule = ff.exists(
        "a b c d", ff.atom(torch.tensor([0.0, 1.0]), "d"), where=guard, aggregator=ops.AggregMean()
    )
    assert float(rule) == pytest.approx(1 / 3)


@on_each_streaming_backend
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_dense_guard_that_is_mostly_false_runs_on_its_tuples(backend, is_compiled, monkeypatch):
    monkeypatch.setattr(planner, "_WORTH_SAMPLING", 0)
    monkeypatch.setattr(planner, "seconds_on_tuples", lambda *_: -1)
    table, mask = backend.tensor(torch.rand(20, 3)), (torch.rand(20, 20) < 0.05).to(backend.device)

    def rule(table):
        return spreads(table, ff.atom(mask, "x y"), 2.5).value

    expected = evaluate.value_of(
        spreads(table, ff.atom(mask, "x y"), 2.5)._bound, planner.STREAMING
    )
    torch.compiler.reset()
    found = (torch.compile(rule, backend="aot_eager", fullgraph=True) if is_compiled else rule)(
        table
    )
    torch.testing.assert_close(*[(v, torch.autograd.grad(v, table)) for v in (found, expected)])
    assert_ran_on_tuples(backend)


def test_the_planner_lists_a_mask_only_if_it_is_mostly_false():
    table, places = torch.rand(2000, 16), torch.arange(2000)
    for mask in (torch.rand(2000, 2000) < 0.01, (places - places[:, None]).abs() < 10):
        assert "only those run" in ff.explain(spreads(table, ff.atom(mask, "x y"), 2.5))
        assert "only those run" not in ff.explain(spreads(table, ff.atom(~mask, "x y"), 2.5))
