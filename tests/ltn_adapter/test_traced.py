"""Under the patch a traced connective fuses, and gives what its function does under LTNtorch."""

import functools

import pytest
import torch

import fastfuzzy as ff
from tests.ltn_adapter.test_logics import Forall, assert_one_launch_each_way, outcome, world
from tests.support.both_ways import assert_alike

ltn = pytest.importorskip("ltn")
on_the_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))


def hamacher(u, v, gamma):
    return u * v / (gamma + (1 - gamma) * (u + v - u * v))


def sugeno(u, gamma):
    return (1 - u) / (1 + gamma * u)


def untraced(function, role, **parameters):
    kinds = ltn.fuzzy_ops.UnaryConnectiveOperator, ltn.fuzzy_ops.BinaryConnectiveOperator
    members = {"__call__": staticmethod(functools.partial(function, **parameters))}
    return type("Untraced", (kinds[role != "not"],), members)()


@on_the_cpu
@pytest.mark.parametrize("in_an_equivalence", [False, True])
def test_one_launch_gives_the_gradients_and_the_parameters(backend, in_an_equivalence):
    def program(make=ff.connective):
        torch.manual_seed(0)
        variables, (a, b), leaves = world(steps=1000, dtype=torch.float64)
        gamma = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
        binary = make(hamacher, "and", gamma=gamma)
        if in_an_equivalence:
            binary = ltn.fuzzy_ops.Equiv(binary, ltn.fuzzy_ops.ImpliesReichenbach())
        body = ltn.Connective(binary)(a, ltn.Connective(make(sugeno, "not", gamma=2))(b))
        return outcome(Forall(variables, body), [*leaves, gamma])

    with ff.patch_ltn():
        patched = program()
    assert_alike(patched, program(untraced))
    assert_alike(program(), program(untraced))
    assert_one_launch_each_way(backend, program)


@pytest.mark.parametrize("rowwise", [False, True])
@pytest.mark.parametrize("learns", [False, True])
def test_many_rules_and_facts_follow_a_changing_parameter(rowwise, learns):
    def program(make):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Sigmoid())
        holds, found = ltn.Predicate(network), []
        variables = [ltn.Variable("x", rows) for rows in torch.randn(20, 5, 2)]
        ann, bob = map(ltn.Constant, torch.randn(2, 2))
        for step in range(5):  # past the third, the rules of a SatAgg may become a theory
            gamma = torch.tensor(0.5 + step, requires_grad=True) if learns else 0.5 + step
            both = ltn.Connective(make(hamacher, "and", gamma=gamma))
            rules = [Forall(x, both(holds(x), holds(ann))) for x in variables]
            truth = ltn.fuzzy_ops.SatAgg()(*rules, both(holds(ann), holds(bob)))
            leaves = [*network.parameters(), *[gamma] * learns]
            found.append((truth.detach(), torch.autograd.grad(truth, leaves)))
        return found

    with ff.patch_ltn(rowwise=rowwise):
        patched = program(ff.connective)
    assert_alike(patched, program(untraced))


def test_a_waiting_result_has_the_parameter_of_its_call():
    operator = ff.connective(hamacher, "and", gamma=0.5)
    with ff.patch_ltn():
        _, (a, b), (u, v) = world(steps=1000)
        waiting = ltn.Connective(operator)(a, b)
        operator.gamma = 7
        torch.testing.assert_close(waiting.value, hamacher(u[:, None], v, 0.5))
