"""Each spelling of a rule has one value, one gradient, and about one planned cost."""

import functools
import itertools
import math
import random

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._formula import explanation
from tests.support.formulas import on_each_streaming_backend
from tests.support.logics import MixedWorld
from tests.support.relations import SparseWorld

ops = ff.fuzzy_ops
UNSHIFTED = ff.Logic(and_op=ops.AndProd(stable=False))
EXTREMES = [
    ops.AggregMax(),
    ops.AggregMin(),
    ops.AggregPMean(math.inf),
    ops.AggregPMeanError(math.inf),
]
PRODUCT = {
    "and_op": ops.AndProd(),
    "or_op": ops.OrProbSum(),
    "implies_op": ops.ImpliesReichenbach(),
}


def was_narrowed(formula):
    return "A pass that finds the peak" in ff.explain(formula)


def repeating(world, names):
    """An atom whose rows and columns come twice, so that groundings tie however they round."""
    number = world.tensor(names)
    for leaf in (world.leaves[number], world.exact_leaves[number]):
        for dim, size in enumerate(leaf.shape):
            leaf.data = leaf.data.index_select(dim, torch.arange(size, device=leaf.device) // 2)
    return world.atom(names, number)


@on_each_streaming_backend
@pytest.mark.parametrize("aggregator", EXTREMES, ids=repr)
@pytest.mark.parametrize("seed", range(3))
def test_an_extreme_over_a_chain_shares_its_gradient_among_all_ties(backend, aggregator, seed):
    rng, world = random.Random(seed), MixedWorld({"w": 2, "x": 5, "y": 3, "z": 2}, backend.device)
    body = repeating(world, "wx")
    for names in ("xy", "yz"):
        role, other = rng.choice([*PRODUCT]), repeating(world, names)
        body = world.negate(ops.NotStandard(), body) if rng.random() < 0.4 else body
        body = world.join(role, PRODUCT[role], *rng.sample([body, other], 2))
    guard = world.guard("yz") if seed == 2 else None
    rule = world.aggregate(seed % 2, "xyz" if seed == 1 else "xy", body, aggregator, guard)
    assert was_narrowed(rule[0])
    world.check_exactly(rule)


@on_each_streaming_backend
@pytest.mark.may_fall_back
@pytest.mark.parametrize("steps", [1, 2, 8])
@pytest.mark.parametrize("order", [("wx", "yz", "xy"), ("xy", "x", "wx", "yz")])
@pytest.mark.parametrize("negated", [False, True])
def test_an_unshifted_product_is_regrouped_with_its_ties_and_zeros(backend, steps, order, negated):
    world = MixedWorld({"w": 4, "x": 3, "y": 3, "z": 4}, backend.device, steps=steps)
    both = functools.partial(world.join, "and_op", ops.AndProd(stable=False))
    body = functools.reduce(both, [world.atom(names) for names in order])
    body = world.negate(ops.NotStandard(), body) if negated else body
    rule = world.aggregate(False, "xy", body, ops.AggregMin() if negated else ops.AggregMax())
    assert was_narrowed(rule[0])
    world.check_exactly(rule)


def chain_of(order, size=4):
    atoms = [ff.atom(torch.rand(size, size), names) for names in order]
    return functools.reduce(ff.Formula.__and__, atoms)


@pytest.mark.parametrize(
    ("logic", "remedy"),
    [("product", "AndProd(stable=False)"), ("godel", "how ties share"), ("lukasiewicz", "ties")],
)
def test_explain_says_what_would_allow_a_rewrite_that_is_not_exact(logic, remedy):
    rule = ff.exists("x y", chain_of(["w x", "y z", "x y"]), aggregator=ops.AggregMax())
    text = ff.explain(rule.under(logic))
    assert "could run on grids of 3 variables in place of 4" in text
    assert remedy in text
    assert not was_narrowed(rule.under(logic))


def test_explain_offers_only_remedies_that_work():
    chain = chain_of(["w x", "y z", "x y"])
    assert "side by side" in (text := ff.explain(ff.forall("x y", chain, math.inf)))
    assert "stable=False" not in text
    where = ff.relation((torch.rand(4, 4) < 0.5).nonzero().T, "x y", 4)
    text = ff.explain(ff.exists("x y", chain_of(["w x", "x y", "y z"]), math.inf, where))
    assert "Its guard has the variables that would go first" in text


@pytest.mark.parametrize("logic", ["product", UNSHIFTED], ids=["shifted", "unshifted"])
@pytest.mark.parametrize("guarded", ["w", "y", "z"])
def test_a_narrowed_extreme_of_logits_ignores_what_its_guard_hides(logic, guarded):
    mask, tables = torch.tensor([False, True, True]), torch.randn(3, 3, 3, dtype=torch.float64)
    spans = "wx", "xy", "yz"
    for table, names in zip(tables, spans, strict=True):
        if guarded in names:
            table.select(names.index(guarded), 0).fill_(math.nan)
    atoms = [
        ff.atom(t, [*n], logits=True) for t, n in zip(tables.requires_grad_(), spans, strict=True)
    ]
    body, where = (atoms[0] & atoms[1] & atoms[2]).under(logic), ff.atom(mask, guarded)
    rule = ff.exists("x y", body, where=where, aggregator=ops.AggregMax())
    assert was_narrowed(rule)

    clean = [ff.atom(t, [*n], logits=True) for t, n in zip(tables.nan_to_num(), spans, strict=True)]
    grid = (clean[0] & clean[1] & clean[2]).under(logic).table("w x y z")
    counts = mask.reshape([3 if name == guarded else 1 for name in "wxyz"])
    expected = (grid * counts).amax((1, 2))
    torch.testing.assert_close(rule.value, expected)
    torch.testing.assert_close(
        *[torch.autograd.grad(e.sum(), tables) for e in (rule.value, expected)]
    )


@pytest.mark.parametrize(("quantifier", "empty"), [(ff.forall, 1), (ff.exists, 0)])
def test_an_extreme_over_nothing(quantifier, empty):
    a, b, c = (torch.rand(shape) for shape in ((2, 0), (0, 3), (3, 2)))
    body = ff.atom(a, "w x") & ff.atom(b, "x y") & ff.atom(c, "y z")
    rule = quantifier("x y", body, math.inf)
    assert was_narrowed(rule)
    assert rule.value.tolist() == [[empty] * 2] * 2


def test_a_narrowed_extreme_has_second_derivatives_and_is_compiled():
    def value(a):
        body = ff.atom(a, "w x") & ff.atom(a, "x y") & ff.atom(a, "y z")
        return ff.exists("x y", body, aggregator=ops.AggregMax()).value

    a = (0.1 + 0.8 * torch.rand(3, 3, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradgradcheck(value, a)
    compiled = torch.compile(value, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*[torch.autograd.grad(f(a).sum(), a) for f in (compiled, value)])


@on_each_streaming_backend
@pytest.mark.parametrize("bound", ["abxyz", "xyz", "bxyz", "abxy"])
@pytest.mark.parametrize("also", [None, "xy", "a", "ax"])
def test_one_quantifier_over_a_relation_and_more(backend, bound, also):
    world = SparseWorld({"a": 3, "b": 3, "x": 3, "y": 2, "z": 2}, backend.device)
    both = world.join("and_op", ops.AndProd(), world.atom("axy"), world.atom("byz"))
    body = world.join("implies_op", ops.ImpliesReichenbach(), both, world.atom("axz"))
    guard, mask = world.relation("ab", 0.5)
    if also:
        other, other_mask = MixedWorld.guard(world, also)
        guard, mask = guard & other, mask & other_mask
    for universal, op in ((True, ops.AggregPMeanError(2)), (False, ops.AggregPMean(3))):
        world.check_exactly(world.aggregate(universal, bound, body, op, (guard, mask)))


def test_masks_that_span_the_grid_together_are_never_joined():
    size = 300
    knows = ff.atom(torch.rand(size, size), "x y")
    differ = ff.atom(~torch.eye(size, dtype=torch.bool), "x y")
    body, where = (
        (knows & knows("y z")).implies(knows("x z")),
        differ & differ("y z") & differ("x z"),
    )
    for p, strategy in ((2, "contraction"), (2.5, "streaming")):
        rule = ff.forall("x y z", body, p, where)
        assert f"plan: {strategy}" in ff.explain(rule)
        assert explanation.cost_of(rule._bound).bytes < size**3 / 2


# ---- Random rules, respelt. Each function gives the spellings of one rule, on the same tensors.


def shuffled(rng, items):
    return rng.sample(items, len(items))


def of_a_template(rng, table):
    count, size = rng.choice([8, 12]), 160
    triples = torch.stack(torch.unravel_index(torch.randperm(64)[:count], (4,) * 3))
    chain, holds = ff.relation(triples, "a b c", 4), ff.atom(table(4, size, size), "a x y")
    premises = [holds, holds(rng.choice(["b y z", "b z y"]))]
    conclusion, p = holds(rng.choice(["c x z", "c z x"])), rng.choice([1, 2])

    def body():
        first, second = shuffled(rng, premises)
        return rng.choice([(first & second).implies(conclusion), ~(first & second) | conclusion])

    # The flat spelling shifts each term once, and so must the nested one.
    outer = ops.AggregPMeanError(p, stable=False)
    return [
        ff.forall(shuffled(rng, [*"abcxyz"]), body(), p, chain),
        ff.forall("a b c", ff.forall("x y z", body(), p), where=chain, aggregator=outer),
        ff.forall("a b c", ff.forall("z x y", body(), p, chain), where=chain, aggregator=outer),
        ~ff.exists(shuffled(rng, [*"abcxyz"]), ~body(), p, chain),
    ]


def of_a_path(rng, table):
    names, greatest = [*"vwxyz"][: rng.choice([4, 5])], ops.AggregMax()
    atoms = [ff.atom(table(90, 90), pair) for pair in itertools.pairwise(names)]
    nested = atoms[0]
    for name, atom in zip(names[1:], atoms[1:], strict=False):
        nested = ff.exists(name, nested & atom, aggregator=greatest)
    logic = rng.choice(["product", UNSHIFTED])
    orders = [atoms] if logic == "product" else [atoms, shuffled(rng, atoms)]
    bodies = [functools.reduce(ff.Formula.__and__, order) for order in orders]
    flat = [ff.exists(shuffled(rng, names[1:-1]), each, aggregator=greatest) for each in bodies]
    flat.append(~ff.forall(names[1:-1], ~bodies[0], aggregator=ops.AggregMin()))
    return [each.under(logic) for each in (nested, *flat)]


def of_pairs_of_classes(rng, table):
    scores, valid = table(rng.choice([3000, 9000]), 100), torch.rand(9000) < 0.9
    valid, mean = valid[: len(scores)], ops.AggregPMean(rng.choice([2, 5]), stable=False)
    tables = [
        (ff.atom(scores, "x c"), ff.atom(valid, "x")),
        (ff.atom(scores.logit(), "x c", logits=True), ff.atom(valid, "x")),
        (ff.atom(scores.T, "c x", check=False)("c x"), ~ff.atom(~valid, "x")),
        (ff.atom(scores[valid], "x c"), None),
    ]
    return [
        ff.exists(
            "x",
            atom & atom(["d" if n == "c" else n for n in atom.variables]),
            where=where,
            aggregator=mean,
        ).under(UNSHIFTED)
        for atom, where in tables
    ]


def of_distinct_individuals(rng, table):
    knows, p = table(size := rng.choice([150, 220]), size), rng.choice([2, 2.5])
    symbols = {"K": knows, "differ": ~torch.eye(size, dtype=torch.bool)}
    guards = ["x != y", "y != z", "x != z"], ["differ(x, y)", "differ(y, z)", "differ(x, z)"]
    body, mixed = "K(x, y) & K(y, z) -> K(x, z)", [*guards[0][:1], *guards[1][1:]]
    texts = [
        f"forall[p={p}] x, y, z where {' & '.join(shuffled(rng, each))}: {body}"
        for each in (*guards, mixed)
    ]
    return [ff.rule(text, **{n: s for n, s in symbols.items() if n in text}) for text in texts]


def of_clauses(rng, table):
    clauses = [[rng.choice([-1, 1]) * k for k in rng.sample(range(1, 21), 3)] for _ in range(100)]
    labels, p = table(20_000, 20), rng.choice([2, 2.5, 20])
    each = ff.Clauses(clauses)(ff.atom(labels, "x label"), "label")
    everywhere = ff.atom(torch.ones(len(labels), dtype=torch.bool), "x")
    outer = ops.AggregPMeanError(p, stable=False)
    return [
        ff.forall("x clause", each, p),
        ff.forall("clause x", each, p, everywhere),
        ff.forall("x", ff.forall("clause", each, p), aggregator=outer),
        ff.forall("clause", ff.forall("x", each, p), aggregator=outer),
        ~ff.exists("x clause", ~each, p),
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "spellings_of",
    [of_a_template, of_a_path, of_pairs_of_classes, of_distinct_individuals, of_clauses],
)
def test_random_rules_respelt(spellings_of, seed):
    torch.manual_seed(seed)
    leaves = []

    def table(*shape):
        leaves.append((0.05 + 0.9 * torch.rand(shape, dtype=torch.float64)).requires_grad_())
        return leaves[-1]

    spellings = spellings_of(random.Random(seed), table)
    values = [each.table(sorted(each.variables)) for each in spellings]
    incoming = torch.rand_like(values[0])
    gradients = [torch.autograd.grad(value, leaves, incoming) for value in values]
    for value, gradient in zip(values, gradients, strict=True):
        torch.testing.assert_close(value, values[0], rtol=0, atol=1e-12)
        torch.testing.assert_close(gradient, gradients[0], rtol=1e-8, atol=1e-13)
    seconds = [explanation.cost_of(each._bound).seconds for each in spellings]
    assert max(seconds) < 3 * min(seconds), [ff.explain(each) for each in spellings]
