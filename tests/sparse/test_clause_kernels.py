"""A quantifier straight over clauses is one launch each way, whatever it is."""

import pytest
import torch

import fastfuzzy as ff
from tests.sparse.test_clauses import compare, exact, in_one_pass, on_each_logic, random_clauses
from tests.support import logics
from tests.support.backends import SMALL_GRID
from tests.support.oracle import wide

ops = ff.fuzzy_ops
pytestmark = in_one_pass
AGGREGATORS = [
    *[ops.AggregPMeanError(p) for p in (1, 2.5, 20, 100)],
    ops.AggregPMeanError(3, stable=False),
    ops.AggregPMean(6),
    ops.AggregMean(),
    ops.AggregGeometricMean(),
    ops.AggregGeometricMean(stable=False),
    ops.AggregMin(),
    ops.AggregMax(),
]
SIZES = {"n": 3, "x": 50, "clause": 37}


def sizes_on(backend):
    """The interpreter takes a second for every few hundred literals on a tile."""
    return {"n": 3, "x": 7, "clause": 6} if backend.interpreted else SIZES


def check(
    backend, table, bound, aggregator, logic="product", guard=None, negated=False, count=None
):
    """The table is over n, x and the labels. A guard is a mask and its variables."""
    clauses = random_clauses(count or sizes_on(backend)["clause"], table.shape[-1])
    module = ff.Clauses(clauses).to(backend.device)
    each = module(ff.atom(table, "n x label", check=False), "label")
    where = guard and ff.atom(guard[0].to(backend.device), guard[1])
    rule = ff.forall(bound, ~each if negated else each, where=where, aggregator=aggregator)
    dims = tuple([dim for dim, name in enumerate(SIZES) if name in bound.split()])

    def expected(twin):
        truths, mask = exact(clauses, twin.nan_to_num(0.5), logic), None
        if guard:
            mask, names = guard[0], guard[1].split()
            mask = mask.permute([names.index(name) for name in SIZES if name in names])
            shape = [truths.shape[d] if name in names else 1 for d, name in enumerate(SIZES)]
            mask = mask.reshape(shape).expand_as(truths)
        body = 1 - truths if negated else truths
        return logics.aggregated(aggregator, body, dims, mask, 1.0).squeeze(dims)

    compare(backend, rule.under(logic).value, table, expected)
    assert backend.calls["clauses"] == 2


def table_on(backend, rows=None, dtype=torch.float32):
    rows = rows or sizes_on(backend)["x"]
    return backend.tensor(0.05 + 0.9 * torch.rand(SIZES["n"], rows, 6), dtype)


@pytest.mark.parametrize("aggregator", AGGREGATORS, ids=repr)
@pytest.mark.parametrize("bound", ["n x clause", "n x", "clause"])
def test_each_aggregator(backend, aggregator, bound):
    # In float32 the truest clauses tie by rounding, and in the oracle they do not.
    dtype = torch.float64 if isinstance(aggregator, ops.AggregMax) else torch.float32
    check(backend, table_on(backend, dtype=dtype), bound, aggregator)


@on_each_logic
@pytest.mark.parametrize("aggregator", [ops.AggregPMean(2), ops.AggregMin()], ids=repr)
@pytest.mark.parametrize("negated", [False, True])
def test_each_logic_with_ties(backend, logic, aggregator, negated):
    table = backend.tensor(
        (torch.rand(3, sizes_on(backend)["x"], 6) * 4).round() / 4, torch.float64
    )
    if isinstance(aggregator, ops.AggregMin) and logic == "product":  # rounding breaks its ties
        table = table_on(backend, dtype=torch.float64)
    check(backend, table, "x clause", aggregator, logic, negated=negated)


@pytest.mark.parametrize("bound", ["x clause", "n clause"])
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_some_of_the_rows_variables_stay_free(backend, bound, rows):
    check(backend, table_on(backend, rows), bound, ops.AggregPMeanError(20))


@pytest.mark.parametrize("guarded", ["x", "x n", "clause", "clause x"])
@pytest.mark.parametrize("bound", ["n x clause", "n x", "clause"])
@pytest.mark.parametrize(
    "aggregator", [ops.AggregPMeanError(), ops.AggregGeometricMean(), ops.AggregMin()], ids=repr
)
def test_guards(backend, guarded, bound, aggregator):
    mask = torch.rand([sizes_on(backend)[name] for name in guarded.split()]) < 0.6
    check(backend, table_on(backend), bound, aggregator, guard=(mask, guarded))


@pytest.mark.parametrize("guarded", ["x", "x clause"])
def test_a_hidden_row_may_hold_anything(backend, guarded):
    sizes = sizes_on(backend)
    table, mask = table_on(backend), torch.arange(sizes["x"]) % 3 > 0
    table.data[:, ~mask] = torch.nan
    if "clause" in guarded:
        mask = mask[:, None] & (torch.rand(sizes["x"], sizes["clause"]) < 0.8)
    check(backend, table, "n x clause", ops.AggregPMeanError(), guard=(mask, guarded))


@pytest.mark.parametrize("p", [2, 2.5, 20])
@pytest.mark.parametrize("bound", ["x clause", "x", "clause"])
def test_powers_that_would_underflow(backend, p, bound):
    table = backend.tensor(1e-25 * (1 + torch.rand(70, 3)))
    each = ff.Clauses([[-1], [-2], [-3]]).to(backend.device)(ff.atom(table, "x label"), "label")
    unshifted = ops.AggregPMeanError(p, stable=False)
    loss = ff.forall(bound, each, aggregator=unshifted).under("godel").loss
    twin = wide(table).requires_grad_()
    dims = [dim for dim, name in enumerate(["x", "clause"]) if name in bound.split()]
    expected = 1e-25 * (twin * 1e25).pow(p).mean(dims).pow(1 / p)
    torch.testing.assert_close(wide(loss), expected, rtol=2e-6, atol=0)
    (gradient,) = torch.autograd.grad(loss.sum(), table)
    (exactly,) = torch.autograd.grad(expected.sum(), twin)
    torch.testing.assert_close(wide(gradient), exactly, rtol=2e-5, atol=0)
    assert backend.calls["clauses"] == 2


@pytest.mark.parametrize("guard", ["x < 20", "few(x)"])
def test_a_guard_that_is_a_comparison_or_a_relation(backend, guard):
    clauses, table = random_clauses(9, 6), backend.tensor(torch.rand(30, 6))
    symbols = {"Holds": ff.Clauses(clauses).to(backend.device)(ff.atom(table, "x label"), "label")}
    if "few" in guard:
        symbols["few"] = ff.relation(torch.arange(20, device=backend.device), "x", 30)
    found = ff.rule(f"forall x, c where {guard}: Holds(x, c)", **symbols).value

    def expected(twin):
        truths = exact(clauses, twin[:20], "product").flatten()
        return logics.aggregated(ops.AggregPMeanError(), truths, 0)[0]

    compare(backend, found, table, expected)
    assert backend.calls["clauses"] == 2


@on_each_logic
@pytest.mark.parametrize(
    "aggregator", [ops.AggregPMeanError(), ops.AggregGeometricMean(), ops.AggregMin()], ids=repr
)
def test_a_nan_spoils_its_own_row_alone(backend, logic, aggregator):
    table = backend.tensor([[0.2, 0.3, 0.1], [0.9, torch.nan, 0.4]])
    module = ff.Clauses([[1, 2, -3], [3]]).to(backend.device)
    each = module(ff.atom(table, "x label", check=False), "label")
    found = ff.forall("clause", each, aggregator=aggregator).under(logic).value
    (gradient,) = torch.autograd.grad(found.sum(), table)
    assert found.isnan().tolist() == [False, True]
    assert gradient[0].isfinite().all()
    assert backend.calls["clauses"] == 2


@pytest.mark.parametrize("bound", ["n x clause", "x clause", "n x"])
def test_tiles_that_are_fitted_to_sizes_that_eight_divides(backend, bound, monkeypatch):
    if backend.name == "triton":
        monkeypatch.setattr(SMALL_GRID, 0)
    table, mask = backend.tensor(torch.rand(2, 16, 8)), torch.rand(8, 16) < 0.7
    check(backend, table, bound, ops.AggregPMeanError(3), guard=(mask, "clause x"), count=8)
