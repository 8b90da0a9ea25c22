"""Theories under torch's compiler, autocast, higher derivatives and transforms."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastfuzzy as ff
from tests.support.theories import as_relation, is_table, moved
from tests.theories.test_values import Average
from tests.theories.world import SMOKERS, symbols_for

RULES = [
    *SMOKERS.values(),
    "Smokes(1)",
    "forall t < N - 1: Smokes(t) -> Smokes(t + 1)",
    "forall x: Smokes(mother(x)) -> Smokes(x)",
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def tables_and_theory(dtype=torch.float32, rules=RULES, **options):
    symbols = moved(symbols_for(*rules), "cpu", dtype)
    tables = [symbols.pop(name) for name in ("Friends", "Smokes")]
    symbols["known"] = as_relation(symbols["known"])
    return tables, ff.Theory(rules, symbols=symbols, **options)


def with_gradients(result, leaves):
    return result, *torch.autograd.grad(result, leaves)


def assert_compiles(function, tables, leaves=(), backend="aot_eager", **options):
    compiled = torch.compile(function, fullgraph=True, backend=backend, **options)
    found, expected = (with_gradients(f(*tables), [*tables, *leaves]) for f in (compiled, function))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_compiled(backend, dynamic):
    weight = torch.nn.Parameter(torch.tensor(2.0))
    tables, theory = tables_and_theory(weights={1: weight, 2: 3})

    def loss(friends, smokes):
        result = theory(Friends=friends.T, Smokes=ff.atom(smokes, "x", logits=True))
        return result.loss + result.value * result.truths[3]

    assert_compiles(loss, tables, [weight], dynamic=dynamic)


def test_a_compiled_theory_takes_two_graphs_for_all_sizes_and_exponents():
    rules = ["forall[p=sharp] t < N - 1: Smokes(t) -> Smokes(t + 1)", SMOKERS["friendly"]]
    theory, counter = ff.Theory(rules), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(theory, fullgraph=True, backend=counter)
    for people in range(3, 12):
        symbols = {**moved(symbols_for(*rules, people=people), "cpu"), "sharp": people / 2}
        leaves = [*filter(is_table, symbols.values())]
        found, expected = compiled(**symbols), theory(**symbols)
        assert str(found) == str(expected)
        torch.testing.assert_close(*[with_gradients(r.loss, leaves) for r in (found, expected)])
    assert counter.frame_count <= 2


def test_a_compiled_theory_checks():
    theory = ff.Theory(["forall x: A(f(x))"])
    compiled = torch.compile(
        lambda a, f: theory(A=a, f=f).loss, fullgraph=True, backend="aot_eager"
    )
    with pytest.raises(IndexError, match="leaves axis 0"):
        compiled(torch.rand(2), torch.tensor([2]))
    with pytest.raises(ValueError, match="must lie in"):
        compiled(torch.rand(2) + 1, torch.tensor([1]))


@pytest.mark.parametrize("logic", ["godel", ff.Logic(and_op=Average())], ids=["stock", "own"])
def test_compiled_with_settings(logic):
    tables, theory = tables_and_theory(logic=logic, exists=ff.fuzzy_ops.AggregMax())
    assert_compiles(lambda friends, smokes: theory(Friends=friends, Smokes=smokes).loss, tables)


def test_a_rule_in_a_compiled_function():
    text, f = "forall x: exists y where x != y: A(x, y) & B(f(y)) & B(0)", torch.tensor([2, 0, 1])
    tables = [torch.rand(shape, requires_grad=True) for shape in ((3, 3), 3)]
    assert_compiles(lambda a, b: ff.rule(text, A=a, B=b, f=f).loss, tables)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_inductor():
    tables, theory = tables_and_theory()

    def loss(friends, smokes):
        return theory(Friends=friends.T.sigmoid(), Smokes=smokes[:].flip(0)).loss

    assert_compiles(loss, tables, backend="inductor")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast(is_compiled):
    halves, theory = tables_and_theory(torch.bfloat16)

    def loss(friends, smokes):
        return theory(Friends=friends, Smokes=smokes).loss

    function = torch.compile(loss, fullgraph=True, backend="aot_eager") if is_compiled else loss
    assert function(*halves).dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        found = with_gradients(function(*halves), halves)
    torch.testing.assert_close(found, with_gradients(loss(*[h.float() for h in halves]), halves))
    assert function(*halves).dtype == torch.bfloat16


@pytest.mark.parametrize("backend", ["reference", "cpu", "cpu-portable"], indirect=True)
def test_first_and_second_derivatives(backend):
    tables, theory = tables_and_theory(torch.float64, check=False)

    def results(friends, smokes):
        result = theory(Friends=friends, Smokes=smokes)
        return result.loss, result.value, result.truths[1]

    assert torch.autograd.gradcheck(results, tables, fast_mode=True)
    assert torch.autograd.gradgradcheck(results, tables, fast_mode=True)


def test_transforms():
    (friends, smokes), theory = tables_and_theory()

    def loss(smokes):
        return theory(Friends=friends, Smokes=smokes).loss

    batch = torch.rand(3, 5, requires_grad=True)
    (expected,) = torch.autograd.grad(sum(map(loss, batch)), batch)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(batch), expected)
    _, slope = torch.func.jvp(loss, (batch[0],), (smokes,))
    torch.testing.assert_close(slope, expected[0] @ smokes)


def test_a_stray_term_gives_nan_where_nothing_can_raise():
    theory, a = ff.Theory(["forall x: A(f(x))"]), torch.rand(3)
    losses = torch.func.vmap(lambda f: theory(A=a, f=f).loss)(
        torch.tensor([[0, 2], [0, 3], [-1, 0]])
    )
    assert losses.isnan().tolist() == [False, True, True]


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_torchs_operators(strict):
    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.theory = ff.Theory([SMOKERS["friendly"], "Friends(0, 1)"])

        def forward(self, friends):
            return self.theory(Friends=friends).loss

    exported = torch.export.export(Loss(), (torch.rand(4, 4),), strict=strict)
    assert "ops.fastfuzzy" not in exported.graph_module.code
    torch.testing.assert_close(exported.module()(friends := torch.rand(4, 4)), Loss()(friends))


def test_inference_mode_leaves_nothing_that_spoils_training():
    tables, theory = tables_and_theory(rules=[rule + " " for rule in RULES])
    with torch.inference_mode():
        expected = theory(Friends=tables[0].clone(), Smokes=tables[1].clone()).loss
    found, *gradients = with_gradients(theory(Friends=tables[0], Smokes=tables[1]).loss, tables)
    assert found == expected
    assert all(gradient.any() for gradient in gradients)


def test_checkpoint():
    tables, theory = tables_and_theory()

    def loss(friends, smokes):
        return theory(Friends=friends, Smokes=smokes).loss

    found = torch.utils.checkpoint.checkpoint(loss, *tables, use_reentrant=False)
    torch.testing.assert_close(with_gradients(found, tables), with_gradients(loss(*tables), tables))


def test_a_compiled_theory_with_no_tensors():
    theory = ff.Theory(["forall[mean] t < n: t < 2"])
    compiled = torch.compile(lambda n: theory(n=n).truths[0], fullgraph=True, backend="aot_eager")
    assert [float(compiled(n)) for n in (4, 8, 16)] == [0.5, 0.25, 0.125]
