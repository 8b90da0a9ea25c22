"""Under `rowwise=True` calls are reused and merged, and rules meet in SatAgg."""

import copy
import functools
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastfuzzy as ff
from tests.support.both_ways import assert_same, both_ways

ltn = pytest.importorskip("ltn")

from fastfuzzy._ltn import satisfaction  # noqa: E402
from fastfuzzy._ltn.calls import moment  # noqa: E402
from tests.support.rowwise import (  # noqa: E402, F401
    And,
    Counted,
    Exists,
    Forall,
    Implies,
    Not,
    Or,
    Sat,
    constants,
    gradients,
    on_the_cpu,
    ops,
    rowwise,
    variable,
)

with_rowwise = pytest.mark.usefixtures("rowwise")
assert_same_rowwise = functools.partial(assert_same, rowwise=True)


def test_the_flag_is_checked_and_ends_with_its_block():
    with pytest.raises(TypeError, match="rowwise must be True or False, not 1"):
        ff.patch_ltn(rowwise=1)
    holds, x = ltn.Predicate(model := Counted()), variable()
    with ff.patch_ltn():
        with ff.patch_ltn(rowwise=True):
            waiting = holds(x)
        assert model.runs == []
        holds(x)
        assert model.runs == [5]
    assert Forall(x, waiting).value.requires_grad
    with ff.patch_ltn(predicates=False, rowwise=True):
        holds(x)
    assert model.runs == [5, 5, 5]


@with_rowwise
@pytest.mark.parametrize("shape", [(5, 3), (5,)])
def test_a_call_is_reused_under_other_names(shape):
    holds, points = ltn.Predicate(model := Counted(3 if shape[1:] else 1)), torch.randn(shape)
    x, y = ltn.Variable("x", points), ltn.Variable("y", points)
    first, second = holds(x).value, ltn.Predicate(model)(y)
    assert (second.free_vars, model.runs) == (["y"], [5])
    assert torch.equal(second.value, first)
    first.detach().zero_()
    assert second.value.min() > 0
    assert holds(x).value.min() > 0
    assert model.runs == [5]


@with_rowwise
def test_what_differs_is_not_reused():
    holds, points = ltn.Predicate(model := Counted(6)), torch.randn(4, 3)
    x, y = ltn.Variable("x", points), ltn.Variable("y", points)
    results = holds(x, y), holds(x, x), holds(x, x, power=2), holds(y, x)
    table, diagonal, squared, same = [result.value for result in results]
    torch.testing.assert_close((diagonal, squared, same), (table.diag(), diagonal**2, table))
    assert sorted(model.runs) == [4, 20]


@with_rowwise
def test_facts_and_variables_share_one_run():
    knows, (a, b, c) = ltn.Predicate(model := Counted(6)), constants(3)
    x, y = variable(), variable("y", 2)
    facts = Sat(knows(a, b), Not(knows(b, c)), Sat(knows(c, a), Implies(knows(a, b), knows(b, a))))
    rules = Forall(x, knows(x, a)), Exists(y, knows(y, b))
    assert model.runs == []
    Sat(facts, *rules).backward()
    assert model.runs == [4 + 5 + 2]


@with_rowwise
def test_functions_are_merged_and_reused_too():
    holds, parent = ltn.Predicate(outer := Counted()), ltn.Function(inner := Counted(3, 3))
    people = constants(4)
    facts = [And(holds(parent(each)), holds(parent(parent(each)))) for each in people]
    float(Sat(*facts).detach())
    assert (inner.runs, outer.runs) == ([4, 4], [4, 4])


def test_a_functions_result_over_two_variables():
    def program():
        pair, knows = ltn.Function(inner := Counted(6, 3)), ltn.Predicate(outer := Counted(6))
        x, y = variable(), variable("y", 2)
        value = knows(y, pair(x, y)).value
        return value, gradients(value.square().sum(), inner, outer)

    assert_same_rowwise(program)


@with_rowwise
def test_calls_on_the_same_individuals_spare_them_together():
    network = nn.Sequential(nn.Linear(64, 512), nn.Linear(512, 8), nn.Sigmoid())
    has = ltn.Predicate(func=lambda x, label: (network(x) * label).sum(1))
    x, labels = ltn.Variable("x", torch.randn(50, 64)), map(ltn.Constant, torch.eye(8))
    rules = [Forall(x, has(x, label)) for label in labels]
    with torch.profiler.profile(record_shapes=True) as profile:
        Sat(*rules)
    seen = [event.input_shapes[1][0] for event in profile.events() if event.name == "aten::addmm"]
    assert seen == [50, 50]


@with_rowwise
def test_satagg_runs_only_what_it_needs():
    holds, (used, unused) = ltn.Predicate(model := Counted()), constants(2, trainable=True)
    x, waiting = variable(), holds(unused)
    Sat(Forall(x, holds(x)), holds(used)).backward()
    assert model.runs == [6]
    assert unused.value.grad is None
    assert waiting.value.requires_grad


def test_batch_norm_in_training_is_neither_skipped_nor_merged():
    def program():
        holds, x, y = (
            ltn.Predicate(model := Counted(3, 1, nn.BatchNorm1d(4))),
            variable(),
            variable("y"),
        )
        model.eval()
        before = holds(x), holds(y)
        model.train()
        value = Sat(Forall(x, holds(x)), Exists(x, holds(x)), Forall(y, holds(y)))
        assert model.runs[-3:] == [5, 5, 5]
        return value, [each.value for each in before], [*model.buffers()]

    assert_same_rowwise(program)


@with_rowwise
def test_a_model_whose_calls_keep_running_alone_takes_a_pause():
    holds = ltn.Predicate(model := Counted())

    def runs_of(calls):
        model.runs.clear()
        rules = [Forall(x := variable(), holds(x)) for _ in range(calls)]
        early = len(model.runs)
        Sat(*rules)
        return early, len(model.runs)

    assert [runs_of(1) for _ in range(moment.LONE_RUNS + 1)][-2:] == [(0, 1), (1, 1)]
    with torch.no_grad():
        assert runs_of(3) == (0, 1)
    assert [runs_of(3) for _ in range(45)][-1] == (0, 1)


def test_a_call_outside_the_loss_leaves_its_gradient_alone():
    def program():
        encoder, unrelated = nn.Linear(3, 3), nn.Linear(3, 3)
        close = ltn.Predicate(
            func=lambda a, b: (-encoder(a - b).mul(a - b).square().sum(1).sqrt()).exp()
        )
        x, y = variable(), variable("y")
        other = ltn.Variable("z", unrelated(y.value))
        waiting = [Forall(x, close(x, x)), close(other, y)]
        found = gradients(Forall([x, y], close(x, y)).value, encoder, unrelated)
        waiting = [close(other, y)]
        return found, gradients(close(x, y).value.sum(), unrelated), waiting[0].value

    assert_same_rowwise(program)


@with_rowwise
def test_results_that_are_read_one_by_one_share_a_run():
    holds = ltn.Predicate(model := Counted())
    torch.stack([each.value for each in [*map(holds, constants(4, trainable=True))]])
    with torch.no_grad():
        rules = [Forall(x := variable(), holds(x)) for _ in range(3)]
        torch.stack([rule.value for rule in rules])
    assert model.runs == [4, 15]


@pytest.mark.parametrize("encoder", [nn.Identity, lambda: nn.Linear(3, 3)])
def test_two_models_keep_their_graphs_apart(encoder):
    def program():
        models, leaves, encode = [Counted(), Counted()], constants(4, trainable=True), encoder()
        first, second = map(ltn.Predicate, models)
        a, b, c, d = [ltn.Constant(encode(each.value)) for each in leaves]
        knows = ltn.Predicate(Counted(6))
        rules = (
            And(first(a), first(b)),
            And(second(c), second(d)),
            And(knows(*constants(2)), knows(leaves[0], leaves[0])),
        )
        return Sat(*rules) + 0, [gradients(r.value, m) for r, m in zip(rules, models, strict=False)]

    assert_same_rowwise(program)


@with_rowwise
def test_a_functions_result_is_the_one_that_was_used():
    image = ltn.Function(model := Counted(3, 1, nn.Dropout()))(variable())
    truths = ltn.Predicate(func=lambda v: v)(image).value
    truths.sum().backward()
    assert torch.equal(image.value.flatten(), truths)
    assert model.runs == [5]


@with_rowwise
def test_a_model_that_starts_batch_norm_itself_is_refused():
    network = Counted(3, 1, nn.BatchNorm1d(4)).eval()
    with pytest.raises(RuntimeError, match="put batch norm in training as it ran"):
        ltn.Predicate(func=lambda v: network.train()(v))(variable()).value.sum()


@with_rowwise
def test_rules_that_come_again_are_one_node():
    holds, x, y = ltn.Predicate(Counted()), variable(), variable("y")

    def nodes_of_ours():
        value = Sat(
            Forall(x, holds(x)),
            Exists(y, Not(holds(y))),
            Forall(x, Exists(y, Or(holds(x), holds(y)))),
        )
        found, ahead = set(), [value.grad_fn]
        while ahead:
            found.add(node := ahead.pop())
            ahead += [below for below, _ in node.next_functions if below is not None]
        return sum("Routine" in node.name() for node in found)

    counts = [nodes_of_ours() for _ in range(satisfaction.MEETINGS_BEFORE_COMPILING + 1)]
    assert counts[-1] == 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return 2 * tensor

    @staticmethod
    def backward(ctx, incoming):
        return 2 * incoming


USES = {
    "backward": lambda value: value,
    "arithmetic": lambda value: 1 - value,
    "in place": lambda value: value.mul_(3),
    "stack": lambda value: torch.stack([value, value]).sum(),
    "keyword": lambda value: torch.add(torch.ones(()), other=value),
    "own function": lambda value: Doubled.apply(value.clone()),
    "number": lambda value: value * value.item() * float(f"{value:.2f}"),
    "copy": lambda value: value * pickle.loads(pickle.dumps(value.detach())),
    "new tensor": lambda value: value * torch.tensor([value]).sum(),
    "attributes": lambda value: (
        value * (value.requires_grad + (value.grad_fn is not None) + value.dim())
    ),
    "an object": lambda value: Not(ltn.LTNObject(value, [])).value,
    "read and nested": lambda value: value.item() * Sat(value, value),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("use", USES)
def test_a_satagg_of_facts_serves_as_a_tensor(use):
    def program():
        holds = ltn.Predicate(model := Counted())
        value = USES[use](Sat(*map(holds, constants(3))))
        return value.item(), gradients(value, model)

    assert_same_rowwise(program)


@with_rowwise
def test_a_function_of_ones_own_on_a_satagg_of_facts_loses_no_gradient_in_silence():
    holds, people = ltn.Predicate(model := Counted()), constants(2, trainable=True)
    for leaf in model.layers[0].weight, people[0].value:
        loss = Doubled.apply(Sat(Sat(*map(holds, people)))) + leaf.sum()
        with pytest.raises(RuntimeError, match=r"Give them its `.clone\(\)`"):
            torch.autograd.grad(loss, leaf)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_round_a_step(is_reentrant):
    def program():
        holds, points = ltn.Predicate(model := Counted()), torch.randn(3, 3, requires_grad=True)

        def facts(rows):
            return Sat(*[holds(ltn.Constant(row)) for row in rows])

        return gradients(checkpoint(facts, points, use_reentrant=is_reentrant), model, points)

    assert_same_rowwise(program)


def test_an_aggregator_of_ones_own_gets_the_rules_in_order():
    class Weighted(ops.AggregationOperator):
        def __call__(self, xs, dim=None, keepdim=False, mask=None):
            return (xs * torch.arange(len(xs))).sum() / len(xs) ** 2

    def program():
        holds, x, (a, b) = ltn.Predicate(model := Counted()), variable(), constants(2)
        operands = torch.tensor(0.25), Forall(x, holds(x)), holds(a), Sat(holds(b), holds(a))
        value = ops.SatAgg(Weighted())(*operands, Exists(x, holds(x)), Not(holds(b)))
        return value, gradients(value, model)

    assert_same_rowwise(program)


@with_rowwise
def test_satagg_refuses_what_it_always_did():
    holds, x, (a,) = ltn.Predicate(Counted()), variable(), constants(1)
    with pytest.raises(ValueError, match="scalars"):
        Sat(holds(a), holds(x))
    with pytest.raises(TypeError, match="SatAgg takes"):
        Sat(holds(a), 0.5)
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        Sat(holds(a), torch.tensor(1.5))


@with_rowwise
def test_a_predicate_is_copied_and_pickled_as_before():
    holds, x = ltn.Predicate(Counted()), variable()
    result, image = holds(x), ltn.Function(Counted(3, 3))(x)
    for twin in copy.deepcopy(holds), pickle.loads(stored := pickle.dumps(holds)):
        assert torch.equal(twin(x).value, result.value)
    assert b"_ltn" not in stored
    for each in result, image:
        restored = pickle.loads(pickle.dumps(each))
        assert type(restored) is ltn.LTNObject
        assert torch.equal(restored.value, each.value)


@with_rowwise
def test_explain_runs_no_model():
    holds, x = ltn.Predicate(model := Counted()), variable()
    assert "nothing to evaluate" in ff.explain(holds(x))
    assert "x=5" in ff.explain(Forall(x, Not(holds(x))))
    assert model.runs == []


class RandomRules:
    def __init__(self, seed):
        self.rng, self.models = random.Random(seed), [Counted(), Counted(6), Counted(3, 3)]
        self.holds, self.knows = map(ltn.Predicate, self.models[:2])
        self.parent, self.people = ltn.Function(self.models[2]), constants(3, trainable=True)
        self.points = torch.randn(4, 3, requires_grad=True)
        self.variables = [*map(ltn.Variable, "xy", [self.points] * 2), variable("z", 2)]

    def term(self, variables):
        term = self.rng.choice([*self.people, *variables, *variables])
        return self.parent(term) if self.rng.random() < 0.2 else term

    def formula(self, variables, depth):
        rng, kind = self.rng, self.rng.randrange(5) if depth else 0
        if kind < 2:
            predicate, arity = rng.choice([(self.holds, 1), (self.knows, 2)])
            found = predicate(*[self.term(variables) for _ in range(arity)])
        elif kind == 2:
            found = Not(self.formula(variables, depth - 1))
        else:
            operands = [self.formula(variables, depth - 1) for _ in range(2)]
            found = rng.choice([And, Or, Implies])(*operands)
        if rng.random() < 0.05:
            assert found.value.dim() == len(found.free_vars)
        return found

    def rule(self, depth):
        rng = self.rng
        if depth and rng.random() < 0.3:
            aggregator = rng.choice([ops.AggregPMeanError(3), ops.AggregPMean(), ops.AggregMean()])
            return ops.SatAgg(aggregator)(*[self.rule(depth - 1) for _ in range(rng.randint(1, 3))])
        rule = self.formula(rng.sample(self.variables, rng.choice([0, 0, 1, 2])), 2)
        for each in [each for each in self.variables if each.free_vars[0] in rule.free_vars]:
            guard = ([each], lambda v: v.value[:, 0] > v.value[:, 0].min()) * (rng.random() < 0.2)
            rule = rng.choice([Forall, Exists])(each, rule, *guard, p=rng.choice([1, 2, 5]))
        return rule


@pytest.mark.parametrize("as_a_theory", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed, as_a_theory, monkeypatch):
    monkeypatch.setattr(satisfaction, "MEETINGS_BEFORE_COMPILING", 0 if as_a_theory else 99)

    def program():
        maker = RandomRules(seed)
        rules = [maker.rule(2) for _ in range(maker.rng.randint(1, 6))]
        value = Sat(*rules)
        leaves = *maker.models, maker.points, *[each.value for each in maker.people]
        found = gradients(value, *leaves)
        return value + 0, found, [getattr(rule, "value", rule) + 0 for rule in rules]

    plain, patched = both_ways(program, seed, rowwise=True)
    torch.testing.assert_close(patched, plain, rtol=1e-4, atol=2e-6)
