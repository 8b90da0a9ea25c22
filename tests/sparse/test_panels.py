"""Rules over few classes and many rows, which the CPU runs on panels."""

import math

import pytest
import torch

import fastfuzzy as ff
from tests.sparse.test_clauses import compare
from tests.support.backends import CPU_NAMES
from tests.support.formulas import hi, implies, lo
from tests.support.logics import aggregated
from tests.support.oracle import wide
from tests.support.relations import dense, random_edges

ops = ff.fuzzy_ops
pytestmark = pytest.mark.parametrize("backend", CPU_NAMES, indirect=True)
LAYOUTS = {
    "classes last": lambda rows, classes: torch.rand(rows, classes),
    "rows last": lambda rows, classes: torch.rand(classes, rows).T,
    "strided": lambda rows, classes: torch.rand(rows, classes, 2)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("rows", "classes"), [(2, 5), (3, 37), (7, 16), (16, 21), (37, 19), (530, 18), (1100, 3)]
)
def test_the_maximum_with_ties_in_any_layout(backend, layout, dtype, rows, classes):
    table = LAYOUTS[layout](rows, classes).mul_(4).round_().div_(4).to(dtype).requires_grad_()
    edges = random_edges(classes, 3 * classes)
    edge, mask = ff.relation(edges, "d c", classes), dense(edges, classes)
    found = ff.exists("d", ff.atom(table, "x d"), where=edge, aggregator=ops.AggregMax()).value

    def expected(twin):
        grid = twin[:, :, None].expand(-1, -1, classes)
        return aggregated(ops.AggregMax(), grid, [1], mask, 0.0)[:, 0]

    compare(backend, found, table, expected)
    assert len(backend.panel_widths) == 2


@pytest.mark.parametrize(
    "aggregator",
    [
        ops.AggregMin(),
        ops.AggregPMeanError(math.inf),
        ops.AggregPMean(20),
        ops.AggregGeometricMean(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("bound", ["d", "d c", "x d", "x d c"])
def test_each_reducer_with_a_mask_on_the_rows(backend, aggregator, bound):
    table, edges = backend.tensor(torch.rand(40, 9)), random_edges(9, 30)
    counts = torch.rand(40, 9) < 0.7
    where = ff.relation(edges, "d c", 9) & ff.atom(counts, "x d")
    found = ff.forall(bound, ff.atom(table, "x d"), where=where, aggregator=aggregator).value
    dims = ["xdc".index(name) for name in bound.split()]

    def expected(twin):
        mask = dense(edges, 9) & counts[:, :, None]
        return aggregated(aggregator, twin[:, :, None].expand(-1, -1, 9), dims, mask, 1.0).squeeze(
            dims
        )

    compare(backend, found, table, expected)
    assert backend.panel_widths


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_rules_on_one_table_add_into_one_gradient(backend, layout, monkeypatch):
    z = torch.randn(2, 20, 30, 31).to(memory_format=layout).requires_grad_()
    is_a, apart = random_edges(20, 25), random_edges(20, 40)
    a = ff.atom(z, "n a h w", logits=True)
    b = a("n b h w")
    rules = [
        ff.forall("n h w a b", a.implies(b), where=ff.relation(is_a, "a b", 20)),
        ff.forall("n h w a b", ~(a & b), where=ff.relation(apart, "a b", 20)),
    ]
    sizes, add = [], torch.Tensor.add_
    monkeypatch.setattr(torch.Tensor, "add_", lambda t, u: sizes.append(t.numel()) or add(t, u))

    def expected(twin):
        truths = twin.sigmoid()
        (a, b), (c, d) = ([truths[:, n] for n in e.unique(dim=1)] for e in (is_a, apart))
        errors = [
            (1 - hi(each)).square().mean().sqrt() for each in (implies(a, b), 1 - lo(c) * lo(d))
        ]
        return lo(torch.stack(errors)).square().mean().sqrt()

    compare(backend, ff.KnowledgeBase(rules).loss, z, expected)
    assert z.numel() not in sizes
    assert max(backend.panel_widths) == 64


def test_a_class_with_very_many_equal_terms(backend):
    table = backend.tensor(torch.full((4, 20_000), 0.7))
    star = ff.relation(
        torch.stack([torch.arange(20_000), torch.zeros(20_000).long()]), "d c", (20_000, 1)
    )
    hub = backend.tensor(torch.full((4, 1), 0.3))
    found = ff.exists("d", ff.atom(table, "x d") & ff.atom(hub, "x c"), 1, star).value
    compare(backend, found, hub, lambda twin: lo(lo(wide(table)[:, :1]) * lo(twin)))
    assert backend.panel_widths


def test_a_nan_wins_a_maximum_and_stays_in_its_row(backend):
    table = torch.tensor([[0.2, math.nan, 0.1], [0.3, 0.4, 0.5]])
    edge = ff.relation([[0, 1, 2, 2], [0, 0, 0, 1]], "d c", 3)
    found = ff.exists(
        "d", ff.atom(table, "x d", check=False), where=edge, aggregator=ops.AggregMax()
    )
    expected = torch.tensor([[math.nan, 0.1, 0], [0.5, 0.5, 0]])
    torch.testing.assert_close(found.value, expected, equal_nan=True)
    assert backend.panel_widths


def test_the_bits_do_not_depend_on_the_threads(backend):
    table, edge = backend.tensor(torch.rand(5000, 30)), ff.relation(random_edges(30, 99), "a b", 30)
    found, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            a = ff.atom(table, "x a")
            value = ff.forall("x a b", a.implies(a("x b")), where=edge).value
            found.append((value, *torch.autograd.grad(value, table)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert backend.panel_widths


@pytest.mark.parametrize(("length", "step"), [(96, 64), (160, 128)])
def test_windows_that_overlap(backend, length, step):
    frames, edges = backend.tensor(torch.rand(length + 39 * step, 9)), random_edges(9, 20)
    score = ff.atom(frames.unfold(0, length, step), "n d t")
    found = ff.exists("d", score, where=ff.relation(edges, "d c", 9), aggregator=ops.AggregMax())

    def expected(twin):
        grid = twin.unfold(0, length, step)[..., None].expand(-1, -1, -1, 9)
        return aggregated(ops.AggregMax(), grid, [1], dense(edges, 9)[:, None], 0.0)[:, 0]

    compare(backend, found.value, frames, expected)
    assert backend.panel_widths
