"""Predicates under torch's compiler, autocast, higher derivatives and transforms."""

import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel

import fastfuzzy as ff
from tests.support import predicates
from tests.support.predicates import Scores, assert_same_with_gradients
from tests.theories.test_predicates import EDGES, N, relation, world
from tests.theories.test_values import Average

RULES = {
    "grids": ["forall x, y: P(x, y) & Q(x) -> R(y, y)", "P(0, 1)"],
    "lists": ["forall x, y where edge(x, y): P(x, y) & Q(mother(x)) -> R(y, x)", "P(5, n)"],
    "one row": ["P(0, 1) & Q(2) & R(3, 3)"],
}
on_each_theory = pytest.mark.parametrize("rules", RULES.values(), ids=RULES)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=predicates.WAYS)
def _each_addressing(request, monkeypatch):
    yield from predicates.addressing(request.param, monkeypatch)


class Step(torch.nn.Module):
    """P and R have one model."""

    def __init__(self, rules):
        super().__init__()
        self.theory = ff.Theory(rules, symbols=world(rules))
        self.pairs, self.singles = torch.nn.Linear(4, 1), torch.nn.Linear(2, 1)

    def score(self, a, b):
        return self.pairs(torch.cat([a, b], 1)).sigmoid()

    def forward(self, x):
        p, r = ff.predicate(self.score, x, x), ff.predicate(self.score, x, 2 * x)
        return self.theory(P=p, Q=ff.predicate(self.singles, x, logits=True), R=r).loss

    def on_tables(self, x):
        left, right = x.repeat_interleave(len(x), 0), x.repeat(len(x), 1)
        p, r = (self.score(left, each).view(len(x), -1) for each in (right, 2 * right))
        return self.theory(P=p, Q=ff.atom(self.singles(x)[:, 0], "x", logits=True), R=r).loss


@on_each_theory
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(rules, dynamic):
    step, x = Step(rules), torch.randn(N, 2, requires_grad=True)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_same_with_gradients(compiled(x), step.on_tables(x), [x, *step.parameters()])


@pytest.mark.slow
def test_compiled_by_inductor():
    step, x = Step(RULES["lists"]), torch.randn(N, 2, requires_grad=True)
    compiled = torch.compile(step, fullgraph=True)
    assert_same_with_gradients(compiled(x), step.on_tables(x), [x, *step.parameters()])


def test_a_compiled_theory_lists_its_rows_at_each_call_with_two_graphs():
    counter, model = CompileCounterWithBackend("aot_eager"), torch.nn.Conv1d(1, 1, 3)
    theory = ff.Theory(["forall i: P(picked(i))"])

    def score(rows):
        return model(rows).flatten(1)

    def loss(x, picked):
        return theory(P=ff.predicate(score, x, logits=True), picked=picked).loss

    compiled = torch.compile(loss, fullgraph=True, backend=counter)
    for size in range(4, 9):
        x, picked = torch.randn(2 * size, 1, 3), torch.randint(size, (size + 1,))
        x[size:] = torch.nan  # a row that is given to the model spoils its gradient
        expected = ff.Theory(["forall i: P(i)"])(P=score(x[picked])[:, 0].sigmoid()).loss
        assert_same_with_gradients(compiled(x, picked), expected, [model.weight])
    assert counter.frame_count == 2


def test_a_compiled_theory_with_bound_predicates_gives_its_rules():
    rules, model = ["forall x, y where edge(x, y): P(x, y)"], Scores(N, N)
    theory = ff.Theory(rules, symbols={"P": model.predicate(), "edge": relation(EDGES)})
    found = torch.compile(theory, fullgraph=True, backend="aot_eager")()
    assert str(found) == str(theory())
    torch.testing.assert_close(found.rules[0].value, theory().truths[0])


@pytest.mark.parametrize("text", ["forall x: P(x, x)", "forall x, y where edge(x, y): P(x, y)"])
def test_a_model_that_breaks_the_graph_runs_once(text):
    theory, model = ff.Theory([text], symbols=world([text])), Scores(N, N)
    apart = ff.predicate(torch.compiler.disable(model.forward), N, N)
    found = torch.compile(lambda: theory(P=apart).loss, backend="aot_eager")()
    assert len(model.rows()) == (len(EDGES) if "edge" in text else N)
    assert_same_with_gradients(found, theory(P=model.table()).loss, [model.weights])


def test_compiled_with_an_operator_of_the_users_own():
    rules, model = ["forall x, y where edge(x, y): P(x, y) & P(0, 1)"], Scores(N, N)
    theory = ff.Theory(rules, symbols=world(rules), logic=ff.Logic(and_op=Average()))
    compiled = torch.compile(theory, fullgraph=True, backend="aot_eager")
    found, expected = compiled(P=model.predicate()), theory(P=model.predicate())
    assert model.rows() == EDGES
    assert_same_with_gradients(found.loss, expected.loss, [model.weights])
    torch.testing.assert_close(expected.loss, theory(P=model.table()).loss)


def test_compiled_formulas_and_rules_take_grids():
    model = Scores(N, N)

    def loss():
        p = model.predicate()
        formula = ff.forall("x y", ff.atom(p, "x y").implies(ff.atom(p, "y x")))
        return formula.loss + ff.rule("forall x: P(x, 1)", P=p).loss

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(compiled(), loss(), [model.weights])


@on_each_theory
@pytest.mark.usefixtures("_each_addressing")
def test_autocast(rules):
    step, x = Step(rules), torch.randn(N, 2)
    with torch.autocast("cpu"):
        found, expected = step(x), step.on_tables(x)
    assert found.dtype == expected.dtype == torch.float32
    torch.testing.assert_close(found, expected)
    assert found != step(x)
    assert torch.autograd.grad(found, step.pairs.weight)[0].any()


@on_each_theory
@pytest.mark.usefixtures("_each_addressing")
def test_second_derivatives(rules):
    x = torch.randn(N, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(Step(rules).double(), [x], fast_mode=True)


@on_each_theory
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.usefixtures("_each_addressing")
def test_training_after_a_first_call_without_gradients(rules, mode):
    step, x = Step(rules), torch.randn(N, 2)
    with mode():
        assert not step(x).requires_grad
    assert_same_with_gradients(step(x), step.on_tables(x), [*step.parameters()])


@on_each_theory
@pytest.mark.usefixtures("_each_addressing")
def test_torch_func(rules):
    step, xs = Step(rules), torch.randn(2, N, 2)
    found, expected = (torch.vmap(torch.func.grad(f))(xs) for f in (step, step.on_tables))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(step(xs[0]), step.on_tables(xs[0]))


def test_indices_that_vmap_batches_take_the_whole_table():
    theory, model = ff.Theory(["forall i: P(picked(i))"]), Scores(N)
    picks = torch.randint(N, (3, 2))
    found = torch.vmap(lambda picked: theory(P=model.predicate(), picked=picked).loss)(picks)
    expected = [theory(P=model.table(), picked=picked).loss for picked in picks]
    torch.testing.assert_close(found, torch.stack(expected))


@on_each_theory
def test_export(rules):
    step, x = Step(rules), torch.randn(N, 2)
    exported = torch.export.export(step, (torch.randn(N, 2),))
    torch.testing.assert_close(exported.module()(x), step.on_tables(x))


@pytest.mark.parametrize("text", ["forall x: P(x, x)", "forall x, y: P(x, y)", "forall x: P(x, 0)"])
def test_changing_batch_sizes(text):
    theory = ff.Theory([text])
    for size in (5, 6, 1, 7, 40, 5):
        model = Scores(size, size)
        found, expected = theory(P=model.predicate()), theory(P=model.table())
        assert_same_with_gradients(found.loss, expected.loss, [model.weights])


def test_compiled_on_an_empty_domain():
    theory, model = ff.Theory(["exists x: P(x, 1)"]), Scores(0, N)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def truths():
        return theory(P=model.predicate()).truths

    assert truths()[0] == 0


@pytest.fixture
def _lone_rank(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    # DDP must go first. As the group's last owner it would join gloo's threads while it holds the
    # GIL, which one of them may be waiting for.
    gc.collect()
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("_lone_rank")
@pytest.mark.parametrize("find_unused", [False, True])
def test_ddp_around_a_theory_that_holds_its_model(find_unused):
    model = Scores(N, N)
    symbols = {"edge": relation(EDGES), "P": model.predicate()}
    theory = ff.Theory(["forall x, y where edge(x, y): P(x, y)"], symbols=symbols)
    (expected,) = torch.autograd.grad(theory().loss, model.weights)
    wrapped = DistributedDataParallel(theory, find_unused_parameters=find_unused)
    for _ in range(2):
        wrapped.zero_grad()
        wrapped().loss.backward()
        torch.testing.assert_close(model.weights.grad, expected)
