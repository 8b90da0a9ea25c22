"""Clauses against their definition, one clause at a time."""

import copy
import functools
import operator
import pickle
import random
from pathlib import Path

import pytest
import torch

import fastfuzzy as ff
from tests.support import logics
from tests.support.backends import CPU_NAMES
from tests.support.formulas import lo, on_each_streaming_backend
from tests.support.memory import needs_resident_memory, peak_mebibytes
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
in_one_pass = pytest.mark.parametrize("backend", [*CPU_NAMES, "triton"], indirect=True)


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


@in_one_pass
@on_each_logic
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "p"), [((2,), 1), ((150, 41), 2), ((3, 23, 5), 2.5), ((64, 17), 7)]
)
@pytest.mark.may_fall_back
def test_all_clauses_on_all_rows_in_one_pass(backend, logic, dtype, shape, p):
    if backend.interpreted:
        shape = (*[min(size, 9) for size in shape[:-1]], shape[-1])
    clauses, table = (
        random_clauses(12 if backend.interpreted else 70, shape[-1]),
        backend.tensor((torch.rand(shape) * 8).round() / 8, dtype),
    )
    names = ["label", *"xy"[: len(shape) - 1]]
    each = ff.Clauses(clauses).to(backend.device)(ff.atom(table.movedim(-1, 0), names), "label")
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


def written_out(clause, table):
    """With the connectives, on the formula that `table` makes of each column."""
    literals = [table(k - 1) if k > 0 else ~table(-k - 1) for k in clause]
    return functools.reduce(operator.or_, literals)


def cross_entropy(body):
    aggregator = ops.AggregGeometricMean(stable=False)
    return -ff.forall(body.variables, body, aggregator=aggregator).value.log()


def test_confidently_wrong_logits_keep_their_loss():
    z = torch.tensor([[17, 17], [0.5, -1]], requires_grad=True)
    each = ff.Clauses([[-1, -2]])(ff.atom(z, "x label", logits=True), "label")
    loss = cross_entropy(each.under(UNSHIFTED))
    assert loss.item() == pytest.approx(8.24503, abs=1e-5)
    twin = wide(z).requires_grad_()
    (expected,) = torch.autograd.grad(-(1 - twin.sigmoid().prod(1)).log().mean(), twin)
    torch.testing.assert_close(torch.autograd.grad(loss, z)[0], expected.float())


TABLES = {
    "logits": lambda z, names: ff.atom(z, names, logits=True),
    "negated": lambda z, names: ~ff.atom(-z, names, logits=True),
    "joined": lambda z, names: ff.atom(z, names, logits=True) & ff.atom(z + 1, names, logits=True),
}


@on_each_streaming_backend
@pytest.mark.parametrize(
    ("logic", "table"),
    [
        *[(UNSHIFTED, table) for table in TABLES],
        *[(logic, "logits") for logic in ("product", "godel")],
    ],
    ids=lambda each: str(each)[:11],
)
@pytest.mark.parametrize("holds", [False, True])
def test_small_truths_and_falsities_keep_their_digits(backend, logic, table, holds):
    if logic is UNSHIFTED:
        logic = ff.Logic(and_op=ops.AndProd(stable=False), or_op=logic.or_op)
    wrong = torch.tensor([[-17.0, 18], [-30, 25], [-9, 9.5], [0.5, -1]])
    z = backend.tensor(-wrong if holds else wrong)
    twin, table = z.detach().double().requires_grad_(), TABLES[table]
    bodies = (
        ff.Clauses([[1, -2]]).to(z.device)(table(z, "x label"), "label"),
        written_out([1, -2], lambda label: table(twin[:, label], "x")),
    )
    found, expected = [cross_entropy((~each if holds else each).under(logic)) for each in bodies]
    torch.testing.assert_close(found.double(), expected, rtol=1e-6, atol=0)
    (gradient,) = torch.autograd.grad(expected, twin)
    assert_gradient(backend, torch.autograd.grad(found, z)[0], gradient)


@on_each_streaming_backend
@on_each_logic
def test_small_truths_that_are_given_as_they_are(backend, logic):
    table = backend.tensor([[1e-10, 3e-10], [2e-7, 1e-30], [1e-3, 2e-3]])
    found = ff.Clauses([[1, 2]]).to(table.device)(ff.atom(table, "x c"), "c").under(logic).value
    twin = table.detach().double().requires_grad_()
    expected = written_out([1, 2], lambda c: ff.atom(twin[:, c], "x")).under(logic).value
    torch.testing.assert_close(found[:, 0].double(), expected, rtol=1e-6, atol=0)
    (gradient,) = torch.autograd.grad(expected.sum(), twin)
    assert_gradient(backend, torch.autograd.grad(found.sum(), table)[0], gradient)


@in_one_pass
@on_each_logic
@pytest.mark.parametrize("centre", [-20, 0, 12, 20])
@pytest.mark.parametrize("again", [False, True], ids=["once", "twice"])
def test_one_pass_on_logits(backend, logic, centre, again):
    clauses, signs = [[1, -2], [-2, 3, 1], [3]], torch.tensor([1, -1, 1])[:, None]
    z = backend.tensor(signs * (centre + torch.rand(3, 70)))
    each = ff.Clauses(clauses).to(backend.device)(ff.atom(z, "label x", logits=True), "label")
    found = ff.forall("x clause", each).under(logic).value
    (gradient,) = torch.autograd.grad(found, z, create_graph=again)
    assert backend.calls["clauses"] == 2 - again

    twin = wide(z).requires_grad_()
    falsities = [
        torch.stack([(twin[abs(k) - 1] * (-1 if k > 0 else 1)).sigmoid() for k in clause])
        for clause in clauses
    ]
    fold = {
        "product": lambda each: lo(each).prod(0),
        "godel": lambda each: each.amin(0),
        "lukasiewicz": lambda each: (1 - (1 - each).sum(0)).relu(),
        UNSHIFTED: lambda each: each.prod(0),
    }[logic]
    expected = 1 - lo(torch.stack([*map(fold, falsities)])).square().mean().sqrt()
    assert_value(backend, found, expected)
    if logic != "lukasiewicz" or centre <= 0:  # whose sums round to the kink
        assert_gradient(backend, gradient, torch.autograd.grad(expected, twin)[0])


@pytest.mark.parametrize(
    ("logic", "truth"), [(UNSHIFTED, 0.4375), ("lukasiewicz", 0.5), ("godel", 0.25)], ids=repr
)
def test_a_repeated_literal_counts_twice(logic, truth):
    each = ff.Clauses([[1, 1]])(ff.atom(torch.tensor([0.25]), "c"), "c")
    assert each.under(logic).value.item() == pytest.approx(truth)


@needs_resident_memory
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("rows", "labels", "length"), [(1, 2_000_000, 2), (64, 100_000, 2), (2, 20, 200_000)]
)
def test_memory_is_about_the_gradients(backend, rows, labels, length):
    module = ff.Clauses([[1, -labels], [k % 20 + 1 for k in range(length)]])
    table = backend.tensor(torch.rand(rows, labels))
    peak = peak_mebibytes(lambda: torch.autograd.grad(rule_of(module, table).value, table))
    assert peak < table.nbytes / 2**20 + 8


@in_one_pass
@pytest.mark.parametrize("logic", ["product", "godel", "lukasiewicz"])
@pytest.mark.parametrize("p", [2, 0.5], ids=["one pass", "two stages"])
def test_the_gradient_of_labels_that_many_clauses_share(backend, logic, p):
    clauses, table = random_clauses(30, 5), backend.tensor(torch.rand(3, 5))
    module = ff.Clauses(clauses)
    copies = 8 if backend.interpreted else 3000
    module.literals, module.lengths = module.literals.repeat(copies), module.lengths.repeat(copies)
    module.to(backend.device)
    found = ff.forall("x clause", module(ff.atom(table, "x c"), "c"), p).under(logic).value

    def expected(twin):
        return logics.aggregated(ops.AggregPMeanError(p), exact(clauses, twin, logic).flatten(), 0)

    compare(backend, found, table, lambda twin: expected(twin)[0])
    assert ("clauses" in backend.calls) == (p == 2)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("has_a_hub", [False, True])
def test_a_label_in_far_more_clauses_than_the_others_takes_two_stages(
    backend, has_a_hub, monkeypatch
):
    monkeypatch.setattr("fastfuzzy._backends.triton.clause_launch._NEGLIGIBLE_STEPS", 0)
    clauses = [[-k, 1 if has_a_hub else k - 1] for k in range(2, 201)]
    rule = rule_of(ff.Clauses(clauses).to(backend.device), backend.tensor(torch.rand(2, 200)))
    assert 0 < rule.value < 1
    assert ("clauses" in backend.calls) != has_a_hub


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
    module.literals.data.neg_()  # which torch does not count
    assert torch.equal(module(*arguments).value, ff.Clauses([[3, -1]])(*arguments).value)


class Model(torch.nn.Module):
    def __init__(self, clauses):
        super().__init__()
        self.clauses = ff.Clauses(clauses)

    def forward(self, table):
        return rule_of(self.clauses, table).value


MODES = {
    "grad": lambda model, _: lambda table: torch.func.grad_and_value(model)(table)[1],
    "vmap": lambda model, _: lambda table: torch.vmap(model)(table[None])[0],
    "jvp": lambda model, _: lambda table: torch.func.jvp(model, (table,), (table,))[0],
    "inference": lambda model, _: torch.inference_mode()(model),
    "compile": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, table: torch.export.export(model, (table,)).module(),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_every_mode_follows_the_buffers(mode):
    torch.compiler.reset()
    model, table = Model([[1, 2], [-3]]), torch.rand(5, 3)
    model(table)
    model.clauses.literals.copy_(torch.tensor([-1, 3, 2]))
    run = MODES[mode](model, table)
    torch.testing.assert_close(run(table), Model([[-1, 3], [2]])(table))
    buffers = (run if mode == "export" else model).clauses
    buffers.lengths.copy_(torch.tensor([1, 2]))
    torch.testing.assert_close(run(table), Model([[-1], [3, 2]])(table))
    for literal in (0, 4):
        buffers.literals[0] = literal
        with pytest.raises((ValueError, RuntimeError), match=r"literal.* range"):
            run(table)


def test_a_module_that_was_made_in_inference_mode_follows_its_buffers():
    table = torch.rand(5, 3)
    with torch.inference_mode():
        model, assigned = Model([[1, 2]]), Model([[1, 2]])
        assigned.clauses.literals = torch.tensor([1, 2])
        for each in (model, assigned):
            each(table)
            each.clauses.literals.neg_()
            assert each(table) == Model([[-1, -2]])(table)


@pytest.mark.parametrize("mode", ["eager", "grad", "compile"])
def test_a_warm_call_neither_reads_nor_sorts_the_literals(mode, monkeypatch):
    torch.compiler.reset()
    model, table = Model([[1, 2], [-3]]), torch.rand(5, 3)
    run = model if mode == "eager" else MODES[mode](model, table)
    expected = run(table)
    monkeypatch.delattr("fastfuzzy._sparse.algebra.distinct")
    monkeypatch.delattr("fastfuzzy._sparse.tuples.keys_of")
    with monkeypatch.context() as patch:
        patch.delattr("fastfuzzy._formula.literals.check")
        assert run(table) == expected
    model.load_state_dict(copy.deepcopy(model.state_dict()))  # as DDP does at each step
    assert run(table) == expected


def test_an_ensemble_stacks_equal_clauses():
    model, tables = Model([[1, -2]]), torch.rand(2, 5, 3)

    def together(*models):
        _, buffers = torch.func.stack_module_state(models)
        return torch.vmap(functools.partial(torch.func.functional_call, model))(buffers, tables)

    other = Model([[3, 1]])
    torch.testing.assert_close(together(other, other), torch.stack([*map(other, tables)]))
    with pytest.raises(ValueError, match="the same throughout the batch"):
        together(model, other)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("lengths", [2**63 - 1, 2**63 - 1, 8], "do not add up"),
        ("lengths", [2, 2, 3], "do not add up"),
        ("lengths", [7, -2, 1], "no positive integer"),
        ("lengths", [2.5, 2, 2], "no positive integer"),
        ("lengths", [[2, 2, 2]], "lengths must be a dense vector"),
        ("literals", [0.5, 1, 1, 1, 1, 1], "literal that is no integer"),
        ("literals", [1.5, 1, 1, 1, 1, 1], "literal that is no integer"),
        ("literals", [torch.nan, 1, 1, 1, 1, 1], "literal that is no integer"),
        ("literals", [-(2**63), 1, 1, 1, 1, 1], "out of range"),
        ("literals", [True] * 6, "vector of integers"),
        ("literals", 1, "literals must be a dense vector"),
    ],
)
def test_unsound_buffers_are_refused_on_every_way_in(name, values, message):
    model, table = Model([[1, 2], [-3, 1], [2, 3]]), torch.rand(5, 3)
    expected, other = model(table), Model([[-1, -2], [3, 3], [1, -3]])
    setattr(other.clauses, name, torch.tensor(values))
    for way_in in (
        lambda: model.load_state_dict(other.state_dict()),
        lambda: model.load_state_dict(other.state_dict(), assign=True),
        lambda: model.load_state_dict({f"clauses.{name}": torch.tensor(values)}, strict=False),
        lambda: torch.func.functional_call(model, other.state_dict(), table),
        lambda: torch.func.grad(other)(table),
        lambda: pickle.loads(pickle.dumps(other))(table),
    ):
        with pytest.raises(ValueError, match=message):
            way_in()
        assert model(table) == expected


def test_a_load_of_another_size_changes_nothing():
    module = ff.Clauses([[1, 2], [3]])
    with pytest.raises(RuntimeError, match="size mismatch for literals"):
        module.load_state_dict(ff.Clauses([[1], [2, 3, 1]]).state_dict())
    assert (module.literals.tolist(), module.lengths.tolist()) == ([1, 2, 3], [2, 1])


@pytest.mark.parametrize("assign", [False, True])
def test_an_empty_module_takes_whole_numbers_of_any_dtype(assign):
    module = ff.Clauses([[1, 2]]).to("meta")
    module = module if assign else module.to_empty(device="cpu")
    state = {"literals": torch.tensor([2049.0, -1]), "lengths": torch.tensor([2.0])}
    module.load_state_dict(state, assign=assign)
    assert module.half().literals.tolist() == [2049, -1]


def test_pickles_of_an_earlier_release():
    """It holds `Clauses([[1, -3], [2]])`, a table, and `rule_of` the two."""
    module, table, rule = pickle.loads(Path(__file__).with_name("clauses.pickle").read_bytes())
    expected = float(rule_of(ff.Clauses([[1, -3], [2]]), table))
    module.load_state_dict(module.state_dict())
    assert float(rule) == float(rule_of(module, table)) == expected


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
