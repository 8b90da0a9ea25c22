"""Relations, clauses and knowledge bases under each of torch's modes."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import fastfuzzy as ff

EDGES = torch.tensor([[0, 0, 1, 2, 4, 4, 0], [1, 2, 2, 4, 0, 4, 1]])
EDGE, CLAUSES = ff.relation(EDGES, "x y", 5), ff.Clauses([[1, -2], [-1, -3, 2], [3]])
EVEN = torch.arange(5) % 2 == 0


def spreads(table, edge=EDGE):
    x = ff.atom(table, "x c")
    return ff.forall("x y c", x.implies(x("y c")), where=edge)


def made_inside(table):
    return spreads(table, ff.relation(EDGES, "x y", 5)).value


def nested(table):
    alike = ff.exists("c", ff.atom(table, "x c") & ff.atom(table, "y c"), p=12)
    return ff.forall("x", ff.exists("y", alike, where=EDGE)).value


def joined(table):
    alike = ff.exists("c", ff.atom(table, "x c") | ff.atom(table, "z c"))
    guard = EDGE & EDGE("y z") & ff.atom(EVEN, "y") & EDGE("z x").negated()
    return ff.forall("x y z", alike, where=guard).value


def clauses(table):
    return ff.forall("x clause", CLAUSES(ff.atom(table, "x c"), "c")).value


def other_logics(table):
    each = CLAUSES(ff.atom(table, "x c"), "c")
    body = each.under("godel") | (each("y clause") & EDGE("y x")).under("lukasiewicz")
    return ff.forall(
        "x y clause", body, where=EDGE, aggregator=ff.fuzzy_ops.AggregGeometricMean()
    ).value


def knowledge(table):
    rules = {str(c): ff.forall("x", ff.atom(table[:, c], "x")) for c in range(3)}
    return ff.KnowledgeBase({**rules, "spreads": spreads(table)}, {"1": table[0, 0], "2": 3}).value


RULES = [made_inside, nested, joined, clauses, other_logics, knowledge]
on_each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)


def outcome(rule, table):
    value = rule(table)
    return value, torch.autograd.grad(value, table)[0]


@pytest.fixture
def table():
    torch.compiler.reset()
    return torch.rand(5, 3, requires_grad=True)


@on_each_rule
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "aot_eager", "fullgraph": True},
        pytest.param({"backend": "aot_eager"}, marks=pytest.mark.slow),
        pytest.param({"fullgraph": True, "dynamic": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_compile(rule, options, table):
    torch.testing.assert_close(outcome(torch.compile(rule, **options), table), outcome(rule, table))


def test_a_compiled_graph_checks_the_indices_and_finds_violations(table):
    def rule(table, edges):
        return spreads(table, ff.relation(edges, "x y", 5)).value

    compiled = torch.compile(rule, backend="aot_eager", fullgraph=True)
    for edges in (EDGES, EDGES.flip(0)):
        torch.testing.assert_close(compiled(table, edges), rule(table, edges))
    with pytest.raises(ValueError, match="index 5 is out of range"):
        compiled(table, EDGES + 1)

    def worst(table):
        return ff.violations(spreads(table), 3).truths

    assert torch.equal(torch.compile(worst, backend="eager")(table), worst(table))


@on_each_rule
def test_double_backward(rule, table):
    assert torch.autograd.gradcheck(rule, table.double(), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(rule, table.double())


@on_each_rule
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_torch_func(rule, table):
    _, expected = outcome(rule, table)
    torch.testing.assert_close(
        torch.vmap(torch.func.grad(rule))(torch.stack([1 - table, table]))[1], expected
    )
    torch.testing.assert_close(torch.func.jacfwd(rule)(table), expected)


@on_each_rule
def test_export(rule, table):
    module = type("Rule", (torch.nn.Module,), {"forward": lambda self, table: rule(table)})()
    exported = torch.export.export(module, (torch.rand(5, 3),))
    assert "fastfuzzy" not in exported.graph_module.code
    torch.testing.assert_close(exported.module()(table), rule(table))


@on_each_rule
def test_autocast_and_hooks_that_round(rule, table):
    half = table.bfloat16()
    expected, gradient = outcome(lambda half: rule(half.float()), half)
    with torch.autocast("cpu"):
        torch.testing.assert_close(outcome(rule, half), (expected, gradient))
    with saved_tensors_hooks(lambda t: (t.dtype, t.half()), lambda kept: kept[1].to(kept[0])):
        hooked = outcome(rule, table)
    torch.testing.assert_close(hooked, outcome(rule, table), atol=2e-3, rtol=0)
    with torch.inference_mode():
        torch.testing.assert_close(rule(half.float()), expected)


def test_a_learnt_p(table):
    def rule(table, p):
        return ff.exists("y", ff.atom(table, "y c"), p, where=EDGE).value

    assert torch.autograd.gradgradcheck(
        rule, (table.double(), torch.tensor(2.5).double().requires_grad_())
    )


def test_number_weights_that_change_under_compile(table):
    def rule(table, weight):
        rules = [ff.forall("x", ff.atom(column, "x")) for column in table.unbind(1)]
        return ff.KnowledgeBase(rules, [1, weight, table[0, 0]]).value

    compiled = torch.compile(rule, backend="aot_eager", fullgraph=True)
    for weight in (0.5, 1.5, 2.5):
        torch.testing.assert_close(compiled(table, weight), rule(table, weight))


def test_a_graph_may_break_in_the_middle_of_a_formula(table):
    class Breaking(ff.fuzzy_ops.AggregPMean):
        def __call__(self, xs, **options):
            torch._dynamo.graph_break()
            return super().__call__(xs, **options)

    aggregator = Breaking()

    def rule(table):
        each = CLAUSES(ff.atom(table, "x c", logits=True), "c")
        return ff.exists("x", ff.forall("clause", each), aggregator=aggregator).value

    compiled = torch.compile(rule, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled, table), outcome(rule, table))
