"""A call that was put off gives what it would have given at once, or a clear error."""

import functools
import gc
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import fastfuzzy as ff
from tests.support.both_ways import assert_same

ltn = pytest.importorskip("ltn")

from fastfuzzy._ltn.calls import imprint, ledger  # noqa: E402
from tests.support.rowwise import (  # noqa: E402, F401
    Counted,
    Exists,
    Forall,
    Not,
    Sat,
    constants,
    gradients,
    on_the_cpu,
    rowwise,
    variable,
)

with_rowwise = pytest.mark.usefixtures("rowwise")
assert_same_rowwise = functools.partial(assert_same, rowwise=True)
TEMPERATURE = 1.0


def step(model, **options):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.5, **options).step()


CHANGES = {
    "an optimiser": step,
    "a fused optimiser": functools.partial(step, fused=True),
    "eval": lambda model: model.eval(),
    "a number": lambda model: setattr(model, "scale", 3.0),
    "a layer's number": lambda model: setattr(model.layers[1], "p", 0.0),
    "a new weight": lambda model: setattr(model.layers[0], "bias", nn.Parameter(torch.ones(4))),
    "a new layer": lambda model: model.layers.append(nn.Sigmoid()),
    "a hook": lambda model: model.register_forward_hook(lambda *given: given[-1] / 2),
    "freezing": lambda model: model.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_call_sees_the_model_of_its_moment(change):
    def program():
        holds, x = ltn.Predicate(model := Counted(3, 1, nn.Dropout(1.0))), variable()
        before = holds(x)
        CHANGES[change](model)
        results = holds(x).value, before.value, holds(x).value
        return results, [each.requires_grad for each in results]

    assert_same_rowwise(program)


class Settings:
    shift = 0.0

    def shifted(self, rows):
        return rows + self.shift


def test_it_sees_the_variables_of_its_moment(monkeypatch):
    def program():
        options, table, x = types.SimpleNamespace(), {}, variable()
        shifted, results = functools.partial(Settings().shifted), []

        def model(v):
            return torch.sigmoid(shifted(v[:, column] * options.gain * table["gain"]) / TEMPERATURE)

        holds = ltn.Predicate(func=model)
        for number in range(6):
            column, options.gain, table["gain"] = (
                int(number > 0),
                1 + (number > 1),
                1 + (number > 2),
            )
            monkeypatch.setitem(globals(), "TEMPERATURE", 1 + (number > 3))
            monkeypatch.setattr(Settings, "shift", float(number > 4))
            results.append(holds(x))
        return [result.value for result in results], column, TEMPERATURE

    assert_same_rowwise(program)


MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]


@pytest.mark.parametrize("when_made", MODES)
@pytest.mark.parametrize("when_read", MODES)
def test_it_sees_the_mode_of_its_moment(when_made, when_read):
    def program():
        holds, x, (a, b) = ltn.Predicate(Counted()), variable(), constants(2)
        with when_made():
            results = [holds(x), Not(holds(a)), Forall(x, holds(x))]
            facts = Sat(holds(a), holds(b))
        with when_read():
            values = [each.value for each in (holds(x), *results)]
            values.append(facts.clone())
        return values, [(each.requires_grad, each.is_inference()) for each in values]

    assert_same_rowwise(program)


def in_place(tensor):
    with torch.no_grad():
        tensor.add_(1)


WRITES = {
    "in place": in_place,
    "data": lambda tensor: tensor.data.add_(1),
    "new data": lambda tensor: setattr(tensor, "data", tensor.data + 1),
    "numpy": lambda tensor: tensor.detach().numpy().__setitem__((-1, -1), 7),
}


@with_rowwise
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", ["a weight", "an argument"])
def test_a_write_ends_reuse_and_refuses_what_waits(write, target):
    holds, x = ltn.Predicate(model := Counted()), variable()
    earlier = holds(x).value
    waiting = holds(x, power=2)
    WRITES[write](model.layers[0].weight if target == "a weight" else x.value)
    assert torch.equal(holds(x).value, model(x.value).flatten())
    assert not torch.equal(holds(x).value, earlier)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{target} was changed in place after .* Counted"):
            Forall(x, waiting).value.item()


@with_rowwise
def test_a_write_that_is_taken_back_leaves_no_wrong_number():
    holds, x = ltn.Predicate(model := Counted()), variable()
    bias = model.layers[0].bias.data
    first, kept = holds(x), bias.clone()
    bias.add_(1)
    second = holds(x)
    bias.copy_(kept)
    for result in first, second:
        with pytest.raises(RuntimeError, match="a weight was changed"):
            result.value.sum()


@with_rowwise
def test_a_large_weight_is_sampled_and_no_computed_call_on_it_is_reused():
    table = torch.zeros(imprint.MOST_BYTES)
    holds = ltn.Predicate(func=lambda index: table[index])
    x = ltn.Variable("x", torch.arange(3) + 1000)
    assert holds(x).value.sum() == 0
    table.data[1001] = 0.5
    assert holds(x).value.sum() == 0.5
    waiting = holds(x)
    table.data.add_(0.5)
    with pytest.raises(RuntimeError, match="a weight was changed"):
        waiting.value.sum()


@with_rowwise
def test_a_few_columns_of_a_table_are_watched_alone():
    table = torch.rand(5, 100)
    first, x = ltn.Predicate(func=lambda v: v[:, 0]), ltn.Variable("x", table[:, :2])
    waiting = first(x)
    table.data[:, 2:] = 0
    assert torch.equal(waiting.value, table[:, 0])
    table.data[3, 0] = 0
    assert first(x).value[3] == 0


class Base:
    gain = 1.0


class Derived(Base):
    pass


def test_settings_in_odd_places(monkeypatch):
    def program():
        def model(v):
            import settings_of_a_test

            return (v[:, 0] * settings_of_a_test.gain * model.gain * Derived.gain).sigmoid()

        settings, x = types.ModuleType("settings_of_a_test"), variable()
        monkeypatch.setitem(sys.modules, settings.__name__, settings)
        holds, results, model.gain, settings.gain = ltn.Predicate(func=model), [], 1.0, 1.0
        with monkeypatch.context() as changes:
            for owner in settings, model, Base, Derived:
                results.append(holds(x))
                changes.setattr(owner, "gain", 2.0 + len(results))
            results.append(holds(x))
        with nn.modules.module.register_module_forward_pre_hook(lambda *_: torch.ones(5, 3) * 0.1):
            scaled = ltn.Predicate(func=model).forward(x)
        return [each.value for each in (*results, scaled)], vars(Derived).get("gain"), Base.gain

    assert_same_rowwise(program)


def test_an_embedding_that_renormalises_itself():
    def program():
        table, x = nn.Embedding(4, 3, max_norm=0.1), ltn.Variable("x", torch.arange(4))
        one, other = [
            ltn.Predicate(func=lambda v, k=k: table(v)[:, 0, k].sigmoid()) for k in (0, 1)
        ]
        return [each.value for each in (one(x), other(x))]

    assert_same_rowwise(program)


@with_rowwise
def test_threads_train_their_own_models_and_a_model_may_start_one():
    def train(_):
        holds = ltn.Predicate(model := Counted())
        for _ in range(10):
            rules = [Forall(x := variable(), holds(x)) for _ in range(2)]
            step(model)
            Sat(*rules)

    inner = ltn.Predicate(Counted())

    def in_a_thread(rows):
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: inner(ltn.Variable("v", rows)).value).result(timeout=60)

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(train, range(4))]
    x = variable()
    assert torch.equal(ltn.Predicate(func=in_a_thread)(x).value, inner(x).value)


@with_rowwise
def test_what_cannot_be_watched_runs_at_once():
    gains, x = np.ones(1), variable()
    holds = ltn.Predicate(func=lambda v: v[:, 0].sigmoid() * gains[0])
    first = holds(x)
    gains[0] = 0.5
    assert torch.equal(first.value, 2 * holds(x).value)
    lazy = ltn.Predicate(nn.Sequential(nn.LazyLinear(1), nn.Sigmoid()))
    assert torch.equal(lazy(x).value, lazy(x).value)


def test_nothing_is_reused_once_a_backward_has_freed_it():
    def program():
        holds, x = ltn.Predicate(model := Counted()), variable()
        first, second, third = Forall(x, holds(x)), Exists(x, holds(x)), holds(variable("y"))
        values = first.value, Sat(second), third.value.sum(), Forall(x, holds(x)).value
        return [each + 0 for each in values], gradients(sum(values), model)

    def one_by_one():
        holds, x = ltn.Predicate(model := Counted()), variable()
        rules = Forall(x, holds(x)), Exists(x, holds(x)), Not(holds(*constants(1)))
        found = [gradients(rule.value, model) for rule in rules]
        return found, gradients(Forall(x, holds(x)).value, model)

    assert_same_rowwise(program)
    assert_same_rowwise(one_by_one)


@with_rowwise
def test_a_rule_is_read_after_its_step_without_another_run():
    holds, x = ltn.Predicate(model := Counted(3, 1, nn.Dropout())), variable()
    rules = Forall(x, holds(x)), Not(holds(*constants(1)))
    value = Sat(*rules)
    value.backward()
    step(model)
    torch.testing.assert_close(Sat(*[rule.value for rule in rules]), value)
    assert model.runs == [6]


@with_rowwise
def test_two_losses_that_share_a_run_are_told_what_to_do():
    holds, x = ltn.Predicate(Counted()), variable()
    first, second, third = [each(x, holds(x)).value for each in (Forall, Exists, Forall)]
    first.backward(retain_graph=True)
    second.backward()
    with pytest.raises(RuntimeError, match=r"Counted.* rowwise=True.* retain_graph=True"):
        third.backward()


@with_rowwise
def test_a_models_error_comes_out_once_for_each_reader_and_it_runs_once():
    runs = []

    def model(rows):
        runs.append(len(rows))
        raise KeyError("mine")

    results = [*map(ltn.Predicate(func=model), constants(2))]
    for result in results:
        with pytest.raises(KeyError, match="mine"):
            result.value.item()
    assert runs == [2]


@with_rowwise
def test_a_bad_result_names_its_model_and_spoils_no_other():
    first = ltn.Predicate(func=lambda v: v[:, 0])
    good, bad = first(ltn.Constant(torch.tensor([0.5]))), first(ltn.Constant(torch.tensor([1.5])))
    assert good.value == 0.5
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\].* 1.5.*<lambda> \(.*line \d+"):
        Sat(good, bad).item()
    with pytest.raises(RuntimeError, match=r"Counted must give .* 5 rows, .* \(5, 2\)"):
        ltn.Predicate(Counted(3, 2))(variable()).value.sum()


@with_rowwise
def test_results_that_were_dropped_hold_nothing_and_never_run():
    holds, x = ltn.Predicate(model := Counted()), variable()
    Forall(x, holds(x))
    points = weakref.ref(x.value)
    del x
    assert points() is None
    step(model)
    holds(variable(count=2)).value.sum()
    assert model.runs == [2]
    watched = weakref.ref(model)
    del holds, model
    gc.collect()
    assert watched() is None


@with_rowwise
def test_results_that_are_kept_let_go_of_their_arguments(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_WAITING_BYTES", 2**16)
    mean, results, batches = ltn.Predicate(func=lambda v: v.mean(1)), [], []
    for number in range(40):
        x = ltn.Variable("x", torch.full((2, 1024), number / 64))
        batches.append(weakref.ref(x.value))
        results.append(mean(x))
    assert sum(batch() is not None for batch in batches) <= 10
    assert [float(result.value[0]) * 64 for result in results] == [*range(40)]


@with_rowwise
def test_unread_results_hold_no_copy_of_the_weights():
    holds, history = ltn.Predicate(model := Counted()), []
    for _ in range(10):
        with torch.no_grad():
            history.append(Forall(x := variable(), holds(x)))
        step(model)
    gc.collect()
    copies = [each for each in gc.get_objects() if type(each) is imprint.Weights and each.tensors]
    assert sum(any(t is model.layers[0].bias for t in each.tensors) for each in copies) == 1
    assert all(0 < rule.value < 1 for rule in history)


@with_rowwise
def test_results_that_were_read_and_dropped_keep_few_graphs_and_no_large_storage():
    holds, watched = ltn.Predicate(Counted()), []
    for _ in range(10):
        watched.append(weakref.ref((x := variable()).value))
        holds(x).value.sum()
    assert sum(each() is not None for each in watched) <= 4
    large = weakref.ref((x := ltn.Variable("x", torch.zeros(2**21, 3)[:2])).value)
    holds(x).value.sum()
    del x
    assert large() is None


class Centred(Counted):
    def forward(self, rows):
        return super().forward(rows - rows.mean(0))


@with_rowwise
@pytest.mark.parametrize(
    ("arguments", "held"),
    [
        (lambda: [variable()], None),
        (lambda: constants(2), None),
        (lambda: [variable()], np.ones(1)),
    ],
)
def test_anomaly_detection_names_a_model_that_mixes_rows(arguments, held):
    mixes = ltn.Predicate(model := Centred())
    model.held = held
    refusal = pytest.raises(RuntimeError, match="rowwise=True does not hold for the model Centred")
    with torch.autograd.set_detect_anomaly(True), refusal:
        Sat(*[Forall(x, mixes(x)) if x.free_vars else mixes(x) for x in arguments()]).item()


@pytest.mark.parametrize("layer", [nn.Identity, lambda: nn.BatchNorm1d(4), lambda: nn.Dropout(0.5)])
def test_anomaly_detection_changes_nothing_else(layer):
    def program(is_on):
        torch.manual_seed(0)
        holds, x, y = ltn.Predicate(model := Counted(3, 1, layer())), variable(), variable("y", 2)
        with ff.patch_ltn(rowwise=True), torch.autograd.set_detect_anomaly(is_on):
            value = Sat(Forall(x, holds(x)), Forall(y, holds(y)))
            return (
                value,
                gradients(value, model),
                [*model.buffers()],
                torch.rand(()),
                model.training,
            )

    torch.testing.assert_close(program(True), program(False))
