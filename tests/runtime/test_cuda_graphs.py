"""Which operators `mode="reduce-overhead"` may put into a CUDA graph."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import fastfuzzy as ff
from fastfuzzy._sparse import algebra
from tests.sparse import test_modes as sparse
from tests.support.formulas import transitivity

RARE = torch.rand(700, 700) < 0.002


def guarded(table):
    each = ff.atom(table, "x c")
    return ff.forall("x y c", each.iff(each("y c")), 2.5, where=ff.atom(RARE, "x y")).value


def our_operators(rule, table):
    """Those in the forward graph and in the backward one."""
    graphs = []

    def record(graph, inputs):
        targets = [node.target for node in graph.graph.nodes]
        graphs.append([each for each in targets if getattr(each, "namespace", "") == "fastfuzzy"])
        return graph

    torch.compiler.reset()
    torch.compile(rule, backend=aot_autograd(fw_compiler=record), fullgraph=True)(table).backward()
    return graphs


def are_left_out(operators):
    return {torch.Tag.cudagraph_unsafe in operator.tags for operator in operators}


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
class TestTags:
    def test_dense_rules_go_into_graphs_and_list_no_mask(self, monkeypatch):
        monkeypatch.setattr(algebra, "snapshot", lambda _: pytest.fail("it read a mask"))

        def rule(table):
            return transitivity(table[:9, :9], 2.5).value + ff.pmean(table, 2.5, mask=RARE[0, :16])

        forward, backward = our_operators(rule, torch.rand(2**19, 16, requires_grad=True))
        assert are_left_out(forward) == are_left_out(backward) == {False}

    @pytest.mark.parametrize("rule", [sparse.made_inside, sparse.joined, sparse.clauses, guarded])
    def test_whatever_keeps_tuples_is_left_out(self, rule):
        shape = (700, 16) if rule is guarded else (5, 3)
        forward, backward = our_operators(rule, torch.rand(shape, requires_grad=True))
        dense = torch.ops.fastfuzzy.run.default  # the mean over the clauses
        for operators in (forward, backward):
            assert are_left_out({*operators} - ({dense} if rule is sparse.clauses else set())) == {
                True
            }
