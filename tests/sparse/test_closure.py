"""The transitive closure, against powers of the dense mask."""

import pytest
import torch

import fastfuzzy as ff
from tests.support.relations import dense, random_edges


def reachable(mask):
    while not torch.equal(longer := mask | (mask.float() @ mask.float() > 0), mask):
        mask = longer
    return mask


@pytest.mark.parametrize("reflexive", [False, True])
@pytest.mark.parametrize(("nodes", "count"), [(1, 0), (5, 0), (1, 1), (30, 25), (30, 60), (0, 0)])
def test_random_graphs_with_cycles(nodes, count, reflexive):
    edges = random_edges(max(nodes, 1), count)
    found = ff.closure(ff.relation(edges, "y x", nodes), reflexive=reflexive)
    assert found.variables == ("y", "x")
    expected = reachable(dense(edges, nodes)) | (torch.eye(nodes, dtype=torch.bool) & reflexive)
    assert torch.equal(found.value.bool(), expected)


def test_any_guard_over_two_variables():
    edges, mask = random_edges(12, 9), torch.rand(12, 12) < 0.6
    edge, own = ff.relation(edges, "x y", 12), dense(edges, 12)
    valued = ff.relation(own.nonzero().T, "x y", 12, values=torch.zeros(int(own.sum())))
    for guard, expected in [
        (edge | edge("y x"), own | own.T),
        (ff.atom(mask, "y x") & edge, mask & own.T),
        (ff.atom(own, "x y"), own),
        (valued, own),
        (ff.atom(own, "x y") & ~ff.atom(mask, "y x"), own & ~mask.T),
        (~(~edge | ~ff.atom(mask, "x y")), own & mask),
        (ff.rule("E(x, y) & x < y", E=edge), own.triu(1)),
        (edge("x x") & ff.atom(mask[0], "y"), own.diag()[:, None] & mask[0]),
    ]:
        assert torch.equal(ff.closure(guard).value.bool(), reachable(expected))


def test_it_needs_no_grid_and_no_square_of_the_paths():
    nodes, steps = 2**30, torch.arange(400) * 1000
    chain = ff.relation(torch.stack([steps[:-1], steps[1:]]), "x y", nodes)
    anywhere = ff.atom(torch.tensor(0.5))
    explained = ff.explain(ff.exists("x y", anywhere, where=ff.closure(chain | chain)))
    assert f"{400 * 399 // 2:,} tuples" in explained


@pytest.mark.parametrize(
    ("edges", "error", "message"),
    [
        (torch.zeros(2, 3, dtype=torch.long), TypeError, "must be a formula, not Tensor"),
        (ff.atom(torch.rand(3, 3), "x y"), ValueError, "closure must have atoms over a bool"),
        (ff.relation([[0], [1]], "x y", (2, 3)), ValueError, r"one size.*\(x=2, y=3\)"),
        (ff.relation([[0], [1], [1]], "x y z", 2), ValueError, "two variables"),
    ],
    ids=["a tensor", "fuzzy", "two sizes", "three variables"],
)
def test_mistakes(edges, error, message):
    with pytest.raises(error, match=message):
        ff.closure(edges)
