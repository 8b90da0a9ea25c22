"""A relation's indices, sizes and names, in the forms and the modes that they may come in."""

import contextlib
import os
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import fastfuzzy as ff
from tests.sparse.test_modes import EDGES, outcome, spreads
from tests.support.relations import assert_ran_on_tuples, dense, random_edges


class Tagged(torch.Tensor):
    pass


class EdgeIndex(torch.Tensor):
    """Like PyG's: it wraps its values, and a copy stays one of its kind."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        wrapper = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        wrapper.values_ = values
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        arguments = tree_map_only(cls, lambda each: each.values_, arguments)
        result = operation(*arguments, **(options or {}))
        return cls(result) if operation is torch.ops.aten._to_copy.default else result


def rule(table, edges):
    return spreads(table, ff.relation(edges, "x y", table.shape[0])).value


def on_the_mask(table, edges):
    return spreads(table, ff.atom(dense(edges, len(table)), "x y")).value


@pytest.fixture
def table():
    torch.compiler.reset()
    return torch.rand(5, 3, requires_grad=True)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("wrap", [EdgeIndex, lambda edges: edges.as_subclass(Tagged)])
def test_indices_of_a_subclass_take_the_sparse_route(backend, wrap, table):
    found = outcome(lambda table: rule(table, wrap(EDGES)), table)
    assert_ran_on_tuples(backend)
    torch.testing.assert_close(found, outcome(lambda table: on_the_mask(table, EDGES), table))


@pytest.mark.parametrize("grows", ["edges", "nodes", "both"])
def test_a_relation_of_changing_size_takes_two_graphs(grows):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(rule, backend=counter, fullgraph=True)
    for step in range(5):
        nodes = 7 + step * (grows != "edges")
        table = torch.rand(nodes, 3, requires_grad=True)
        edges = random_edges(nodes, 20 + step * (grows != "nodes"))
        found, expected = (
            outcome(lambda t, run=run, edges=edges: run(t, edges), table)
            for run in (compiled, on_the_mask)
        )
        torch.testing.assert_close(found, expected)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("wrong", [-1, 5, 2**32 + 1])
def test_an_index_out_of_range_never_wraps(wrong, table):
    edges = EDGES.clone()
    edges[1, 3] = wrong
    message = f"index {wrong} is out of range for 'y'"
    with pytest.raises(ValueError, match=message), FlopCounterMode(display=False):
        rule(table, edges)
    with pytest.raises(ValueError, match=message):
        torch.vmap(rule, (None, 1))(table, torch.stack([EDGES, edges], 1))
    with pytest.raises(ValueError, match=message):
        torch.func.jacfwd(rule)(table, edges)
    module = type("Rule", (torch.nn.Module,), {"forward": lambda self, t, e: rule(t, e)})()
    exported = torch.export.export(module, (table.detach(), EDGES)).module()
    for traced in (exported, make_fx(rule)(table.detach(), EDGES)):
        torch.testing.assert_close(traced(table, EDGES.flip(0)), rule(table, EDGES.flip(0)))
        with pytest.raises(RuntimeError, match="out of range for 'y'"):
            traced(table, edges)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_vmap_over_indices(dim, table):
    batch = [EDGES, EDGES.flip(0), EDGES.roll(1)]
    found = torch.vmap(torch.func.grad_and_value(rule), (None, dim))(table, torch.stack(batch, dim))
    expected = [torch.func.grad_and_value(on_the_mask)(table, edges) for edges in batch]
    torch.testing.assert_close(found, tuple(map(torch.stack, zip(*expected, strict=True))))


@pytest.mark.parametrize("names", [["", "y"], ["x", ""], ["an x", "x'"]])
def test_any_string_is_a_name(names, table):
    first, second = (ff.atom(table, [name, "c"]) for name in names)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        edge = ff.relation(EDGES, names, 5)
    found = ff.forall([*names, "c"], first.implies(second), where=edge).value
    torch.testing.assert_close(found, on_the_mask(table, EDGES))


def test_a_name_that_is_taken_is_refused(table):
    with pytest.raises(ValueError, match="'tuple 1' is one of fastfuzzy's own"):
        ff.atom(table, ["tuple 1", "c"])


@pytest.mark.parametrize(("names", "term"), [("t+1 c", "t+1"), ("x 3", "3"), ("f(x),c", "f(x)")])
def test_a_name_that_looks_like_a_term_gets_a_warning(names, term, table):
    for make in (ff.atom(table, "t c"), lambda names: ff.atom(table, names)):
        with pytest.warns(UserWarning, match="only the name of a variable") as caught:
            assert term in make(names).variables
        (warning,) = caught
        assert (repr(term) in str(warning.message), warning.filename) == (True, __file__)


@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.may_fall_back
def test_too_many_groundings_are_refused_at_once(backend, is_sparse):
    x, y, z = (ff.atom(torch.rand(10**5), name) for name in "xyz")
    every = ff.relation(torch.arange(10**5), "x", 10**5)
    endless = ff.forall("x y z", (x & y).implies(z), 2.5, where=every if is_sparse else None)
    for use in (float, ff.violations, ff.explain):
        with pytest.raises(ValueError, match=r"1e\+15 groundings are more than the 2\^48"):
            use(endless)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("p", [1e-16, -1e-16, 1e-30, 1e-9, 1e-4, -0.05])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_a_p_near_0_gives_what_the_dense_mask_does(p, dtype, mode):
    table = torch.rand(5, 3, dtype=dtype, requires_grad=True)

    def results(guard):
        with mode():
            value = ff.exists("y", ff.atom(table, "y c"), p, where=guard).value
        return value, value.requires_grad and torch.autograd.grad(value.sum(), table)

    guards = ff.relation(EDGES, "x y", 5), ff.atom(dense(EDGES, 5), "x y")
    within = 1e-6 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(*map(results, guards), atol=within, rtol=within)


def test_a_join_needs_nothing_that_windows_lacks(monkeypatch, table):
    monkeypatch.delattr(os, "sysconf")
    edge, mask = ff.relation(EDGES, "x y", 5), ff.atom(dense(EDGES, 5), "x y")
    found, expected = (
        ff.forall("x y z c", ff.atom(table, "z c"), where=each & each("y z")).value
        for each in (edge, mask)
    )
    torch.testing.assert_close(found, expected)
