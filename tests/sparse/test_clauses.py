"""Clauses against their definition, one clause at a time."""

import copy
import pickle
import random

import pytest
import torch

import fastfuzzy as ff
from tests.support import logics
from tests.support.backends import CPU_NAMES
from tests.support.formulas import lo, on_each_streaming_backend
from tests.support.oracle import assert_gradient, assert_value, random_like, wide

ops = ff.fuzzy_ops
UNSHIFTED = ff.Logic(or_op=ops.OrProbSum(stable=False))
DEFINITIONS = {
    "product": lambda truths: 1 - lo(1 - truths).prod(-1),
    "godel": lambda truths: truths.amax(-1),
    "lukasiewicz": lambda truths: truths.sum(-1).minimum(torch.tensor(1.0)),
    UNSHIFTED: lambda truths: 1 - (1 - truths).prod(-1),
}
on_each_logic = pytest.mark.parametrize("logic", DEFINITIONS, ids=lambda logic: str(logic)[:11])


def random_clauses(count, labels, seed=0):
    rng = random.Random(seed)
    lengths = rng.choices([1, 2, 2, 3, 9], k=count)
    return [[rng.choice([-1, 1]) * rng.randint(1, labels) for _ in range(n)] for n in lengths]


def exact(clauses, table, logic):
    def truths(clause):
        return torch.stack(
            [table[..., k - 1] if k > 0 else 1 - table[..., -k - 1] for k in clause], -1
        )

    return torch.stack([DEFINITIONS[logic](truths(clause)) for clause in clauses], -1)


def compare(backend, found, table, expected_of):
    twin = wide(table).requires_grad_()
    expected, weights = expected_of(twin), random_like(found)
    assert_value(backend, found, expected)
    (gradient,) = torch.autograd.grad(expected, twin, wide(weights))
    assert_gradient(backend, torch.autograd.grad(found, table, weights)[0], gradient)


@on_each_streaming_backend
@on_each_logic
@pytest.mark.parametrize("steps", [4, 2**20])
def test_each_clauses_truth(backend, logic, steps):
    clauses, table = (
        random_clauses(12, 6),
        backend.tensor((torch.rand(9, 7) * steps).round() / steps),
    )
    found = ff.Clauses(clauses).to(backend.device)(ff.atom(table, "x label"), "label").under(logic)
    assert found.variables == ("x", "clause")
    compare(backend, found.value, table, lambda twin: exact(clauses, twin, logic))


@pytest.mark.parametrize("backend", CPU_NAMES, indirect=True)
@pytest.mark.parametrize("logic", list(DEFINITIONS)[:3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "p"), [((2,), 1), ((150, 41), 2), ((3, 23, 5), 2.5), ((64, 17), 7)]
)
@pytest.mark.may_fall_back
def test_all_clauses_on_all_rows_in_one_pass(backend, logic, dtype, shape, p):
    clauses, table = (
        random_clauses(70, shape[-1]),
        backend.tensor((torch.rand(shape) * 8).round() / 8, dtype),
    )
    names = ["label", *"xy"[: len(shape) - 1]]
    each = ff.Clauses(clauses)(ff.atom(table.movedim(-1, 0), names), "label")
    assert each.variables == ("clause", *names[1:])
    found = ff.forall(each.variables, each, p).under(logic).value

    def expected(twin):
        return logics.aggregated(ops.AggregPMeanError(p), exact(clauses, twin, logic).flatten(), 0)[
            0
        ]

    compare(backend, found, table, expected)
    assert backend.calls == {"clauses": 2}


@on_each_streaming_backend
@pytest.mark.parametrize(
    "aggregator", [ops.AggregGeometricMean(), ops.AggregPMeanError(20)], ids=repr
)
def test_clauses_are_a_formula_like_any_other(backend, aggregator):
    clauses, z = random_clauses(8, 5), backend.tensor(torch.randn(6, 5), torch.float64)
    each = ff.Clauses(clauses).to(backend.device)(~ff.atom(z, "x label", logits=True), "label")
    pairs = ff.relation(torch.tensor([[0, 0, 5], [1, 7, 7]], device=z.device), "label x", (6, 8))
    found = ff.forall("label x", ~each("label x"), where=pairs, aggregator=aggregator).value

    def expected(twin):
        chosen = 1 - exact(clauses, (-twin).sigmoid(), "product")[[0, 0, 5], [1, 7, 7]]
        return logics.aggregated(aggregator, chosen, 0)[0]

    compare(backend, found, z, expected)


def rule_of(module, table):
    return ff.forall("x clause", module(ff.atom(table, "x label"), "label"))


@pytest.mark.parametrize("logic", ["product", UNSHIFTED], ids=["shifted", "unshifted"])
def test_second_derivatives(logic):
    module, table = ff.Clauses(random_clauses(6, 4)), torch.rand(3, 4, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda t: rule_of(module, t).under(logic).value, table.requires_grad_()
    )


def test_no_clauses_and_no_rows_hold():
    assert float(rule_of(ff.Clauses([]), torch.rand(3, 2))) == 1
    assert float(rule_of(ff.Clauses([[1, -2]]), torch.rand(0, 2))) == 1


def test_the_module_is_stored_loaded_and_moved():
    module, other, table = ff.Clauses([[1, -3], [2]]), ff.Clauses([[-1], [1, 2]]), torch.rand(5, 3)
    rule = rule_of(module, table)
    assert float(rule_of(other, table)) != float(rule)
    other.load_state_dict(module.state_dict())
    assert list(module.state_dict()) == ["literals", "lengths"]
    for twin in (other, copy.deepcopy(module).half(), pickle.loads(pickle.dumps(module))):
        assert float(rule_of(twin, table)) == float(rule)
    assert float(pickle.loads(pickle.dumps(rule.under("godel")))) == float(rule.under("godel"))
    assert str(rule) == "∀x,clause ⋁label∈clause ±P1(x,label)"
    assert "one pass that stores nothing" in ff.explain(rule)
    assert rule_of(module.to("meta"), table.to("meta")).value.is_meta
    with pytest.raises(ValueError, match="literal 0"):
        other.load_state_dict({**other.state_dict(), "literals": torch.tensor([1, 0, 2])})


def test_the_buffers_are_what_counts():
    module, other, table = ff.Clauses([[1, 2]]), ff.Clauses([[-3, 1]]), torch.rand(5, 3)
    arguments = ff.atom(table, "x label"), "label"
    expected = other(*arguments).value
    assert torch.equal(
        torch.func.functional_call(module, other.state_dict(), arguments).value, expected
    )
    assert not torch.equal(module(*arguments).value, expected)
    module.literals.copy_(other.literals)
    assert torch.equal(module(*arguments).value, expected)


@pytest.mark.parametrize(
    ("clauses", "names", "error", "message"),
    [
        ([[1], [2, 0]], "x label", ValueError, "clause 1 has the literal 0"),
        ([[1], []], "x label", ValueError, "clause 1 is empty"),
        ([1, 2], "x label", TypeError, "clause 0 must be a list of integers"),
        ([[True]], "x label", TypeError, "integers"),
        ([[1.5]], "x label", TypeError, "integers"),
        ([[-4]], "x label", ValueError, "literal 4 is out of range: there are 3 labels"),
        ([[1]], "x y", ValueError, "must have the variable 'label'"),
        ([[1]], "clause label", ValueError, "not 'clause'"),
    ],
)
def test_mistakes_are_named(clauses, names, error, message):
    with pytest.raises(error, match=message):
        ff.Clauses(clauses)(ff.atom(torch.rand(2, 3), names), "label")
