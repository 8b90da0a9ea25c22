"""Logarithms, sums, counts and traced connectives under torch's compiler and transforms."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastfuzzy as ff
from tests.support import additions

ops = ff.fuzzy_ops
YAGER = ff.Logic(and_op=ops.AndYager(3), implies_op=ops.ImpliesSigmoidal())
TOTAL = torch.tensor([[3, 9, 0], [0, 1, 1]])
SUMS = ff.Theory([f"forall[prod] i: {additions.flat(2)}"], logic="probability")
COUNTS = ff.Theory(
    ["forall i, n, k: exactly[1] d: Digit(i, n, k, d)"], logic=ff.Logic(or_op=ops.OrYager())
)


def softmax(z):
    return ff.atom(z, "i n k d", logits="d")


def sigmoid(z):
    return ff.atom(z, "i n k d", logits=True)


FUNCTIONS = {
    "softmax": lambda z: ff.forall("i n k d", softmax(z).negated()).value,
    "product": lambda z: ff.forall("i n k d", sigmoid(z), aggregator=ops.AggregProd()).log_value,
    "mean": lambda z: (
        ff.forall("i n k d", sigmoid(z) | softmax(z), 3).under("probability").log_value
    ),
    "noisy-or": lambda z: ops.AggregProbSum()(z.sigmoid() / 9, -1).sum(),
    "count": lambda z: ff.at_most(2, "d", sigmoid(z)).value.sum(),
    "count in logarithms": lambda z: ff.exactly(1, "k d", sigmoid(z)).log_value.sum(),
    "rank": lambda z: ff.exactly(2, "d", sigmoid(z)).under("godel").value.sum(),
    "traced": lambda z: (
        ff.forall("i n k d", (sigmoid(z) & sigmoid(-z)).implies(sigmoid(z))).under(YAGER).value
    ),
    "traced alone": lambda z: YAGER.and_op(z.sigmoid(), 0.9).sum(),
    "sums as a theory": lambda z: SUMS(Digit=softmax(z), total=TOTAL).log_value,
    "counts as a theory": lambda z: COUNTS(Digit=sigmoid(z)).log_value,
}
on_each = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


def with_gradient(function, z):
    value = function(z := z.clone().requires_grad_())
    return value.detach(), torch.autograd.grad(value, z)[0]


@on_each
def test_compiled_in_one_graph(function):
    z, compiled = (
        torch.randn(2, 2, 2, 10),
        torch.compile(function, backend="aot_eager", fullgraph=True),
    )
    torch.testing.assert_close(with_gradient(compiled, z), with_gradient(function, z))


@on_each
def test_under_vmap_and_grad(function):
    batch = torch.randn(3, 2, 2, 2, 10)
    gradients, values = torch.vmap(torch.func.grad_and_value(function))(batch)
    torch.testing.assert_close((values[1], gradients[1]), with_gradient(function, batch[1]))


@on_each
def test_with_saved_tensor_hooks_and_in_inference_mode(function):
    expected = with_gradient(function, z := torch.randn(2, 2, 2, 10))
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(with_gradient(function, z), expected)
    with torch.inference_mode():
        torch.testing.assert_close(function(z.clone()), expected[0])


@pytest.mark.parametrize("as_a_theory", [False, True])
def test_a_scheduled_parameter_stops_making_graphs(as_a_theory):
    operator, counter, table = (
        ops.AndYager(2.0),
        CompileCounterWithBackend("aot_eager"),
        torch.rand(5),
    )
    logic = ff.Logic(and_op=operator)
    theory = ff.Theory(["forall x: A(x) & A(x)"], logic=logic)

    def function(table):
        a = ff.atom(table, "x")
        return (theory(A=table) if as_a_theory else ff.forall("x", a & a).under(logic)).value

    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for operator.p in (2.0, 2.5, 3.0, 4.5, 6.0):
        torch.testing.assert_close(compiled(table), function(table))
    assert counter.frame_count <= 2
