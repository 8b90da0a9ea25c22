"""A theory as an nn.Module: what it holds, stores and shows."""

import copy
import io
import pickle
import weakref

import pytest
import torch

import fastfuzzy as ff
from tests.support.theories import as_relation
from tests.theories.world import SMOKERS, symbols_for

RULES = {**SMOKERS, "heredity": "forall x: Ill(mother(x)) -> Ill(x) | Ill(N - 1)"}


def theory_and_tables():
    symbols = symbols_for(*RULES.values())
    held = {
        "known": as_relation(symbols["known"]),
        "mother": symbols["mother"],
        "Ill": ff.atom(torch.nn.Parameter(torch.randn(5)), "x", logits=True),
        "Smokes": torch.nn.Parameter(symbols["Smokes"]),
        "N": 5,
    }
    weights = {"facts": 3, "first": torch.nn.Parameter(torch.rand(()))}
    return ff.Theory(RULES, weights, symbols=held), {"Friends": symbols["Friends"]}


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(thing, dict))


def test_it_learns_what_it_holds():
    theory, tables = theory_and_tables()
    optimizer, losses = torch.optim.SGD(theory.parameters(), 0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss := theory(**tables).loss)
        loss.backward()
        optimizer.step()
    assert [parameter.grad.any() for parameter in theory.parameters()] == [True] * 3
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize(
    "twin_of", [copy.deepcopy, lambda theory: pickle.loads(pickle.dumps(theory)), saved_and_loaded]
)
def test_a_copy_is_whole_and_apart(twin_of):
    theory, tables = theory_and_tables()
    expected, twin = float(theory(**tables)), twin_of(theory)
    for parameter in theory.parameters():
        parameter.detach().fill_(0.5)
    assert float(twin(**tables)) == expected != float(theory(**tables))


def test_a_state_dict_brings_other_tuples_too():
    (theory, tables), (other, _) = theory_and_tables(), theory_and_tables()
    assert float(other(**tables)) != float(theory(**tables))
    other.load_state_dict(state := saved_and_loaded(theory.state_dict()))
    assert float(other(**tables)) == float(theory(**tables))
    with pytest.raises(ValueError, match="out of range"):
        other.load_state_dict({**state, "symbols.of_known": state["symbols.of_known"] + 5})
    del state["symbols.of_known"]
    with pytest.raises(RuntimeError, match=r"Missing key.*of_known"):
        other.load_state_dict(state)


def test_the_symbols_follow_to():
    theory, tables = theory_and_tables()
    expected = float(theory(**tables))
    value = theory.double()(Friends=tables["Friends"].double()).value
    assert (value.dtype, float(value.detach())) == (torch.float64, pytest.approx(expected))
    dense = ff.Theory(["forall x: A(f(x))"], symbols={"f": torch.tensor([0, 1])}).to("meta")
    assert dense(A=torch.rand(2, device="meta")).loss.is_meta


def test_a_call_overrides_a_symbol_for_itself_alone():
    theory, a = ff.Theory(["A(i)"], symbols={"i": 0}), torch.tensor([0.25, 0.75])
    assert [float(theory(A=a, **given).truths[0]) for given in ({}, {"i": 1}, {})] == [
        0.25,
        0.75,
        0.25,
    ]


def test_symbols_may_have_the_names_of_methods():
    theory = ff.Theory(["train(type) & p"], symbols={"train": torch.ones(1), "p": torch.ones(())})
    assert float(theory.train()(type=0)) == pytest.approx(1, abs=2e-4)


def test_p_may_be_moved():
    theory, a = ff.Theory(["A(0)", "A(1)"]), torch.tensor([0.0, 1.0])
    for theory.p in (1, 2.5, float("inf"), -1):
        assert float(theory(A=a)) == pytest.approx(float(ff.pmean_error(a, theory.p)), abs=1e-6)


def test_what_it_shows_parses_to_the_same_rules():
    theory, _ = theory_and_tables()
    lines = [line.strip().partition(": ") for line in str(theory).splitlines()]
    assert {key: text for key, _, text in lines if key in RULES} == RULES


def test_a_result_prints_a_table():
    theory = ff.Theory({"one": "A(0)", "all": "∀x: A(x)"}, {"one": 3})
    assert str(theory(A=torch.tensor([0.5, 0.5]))).splitlines() == [
        "rule   truth  weight  formula",
        "one   0.5000       3  A(0)",
        "all   0.4999       1  forall x: A(x)",
        "all   0.4999",
    ]


def test_its_rules_are_formulas():
    theory, tables = theory_and_tables()
    result = theory(**tables)
    for key, rule in result.rules.items():
        torch.testing.assert_close(rule.value, result.truths[key])
    assert "x=5, y=5" in ff.explain(result.rules["spreads"])
    worst = ff.violations(result.rules["facts"], 1)
    known = theory.state_dict()["symbols.of_known"].long()
    assert worst.truths[0] == tables["Friends"][known[0], known[1]].min()


def test_no_input_is_changed_or_kept():
    rules = ["forall x: A(x)", "A(0)"]
    a = torch.rand(4, requires_grad=True)
    before, result = a.detach().clone(), ff.Theory(rules)(A=a)
    result.loss.backward()
    result.value.detach().zero_()
    assert torch.equal(a, before)
    reference = weakref.ref(a)
    del a, result
    assert reference() is None


def test_a_name_is_read_as_python_reads_it():
    micro, half = "\N{MICRO SIGN}", torch.tensor(0.5)
    assert ff.Theory([micro], symbols={micro: half})().truths[0] == 0.5
    assert ff.Theory([micro])(**{micro: half}).truths[0] == 0.5
    assert ff.rule(micro, **{micro: half}).value == 0.5


def test_a_formula_that_is_held_stays_sound():
    a, f = torch.tensor([0.25, 0.5]), torch.tensor([0])
    symbols = {"F": ff.rule("A(f(x))", A=a, f=f)}
    theory = ff.Theory(["F(0)"], symbols=symbols)
    f[0] = 99
    assert theory().truths[0] == 0.25
    a.fill_(7)
    with pytest.raises(ValueError, match="the truth values of 'F' must lie in"):
        theory()


def test_numbers_and_an_aggregators_p_are_in_the_state_dict():
    def theory(n, p):
        exists = ff.fuzzy_ops.AggregPMean(torch.nn.Parameter(torch.tensor(p)))
        rules = ["exists t < n: A(t)", "forall[p=sharp] x: A(x)"]
        return ff.Theory(rules, symbols={"n": n, "sharp": p}, exists=exists)

    one, other, a = theory(2, 1.5), theory(3, 4.0), torch.rand(3)
    other.load_state_dict(one.state_dict())
    assert str(other(A=a)) == str(one(A=a))
    other.double()(A=a.double()).loss.backward()
    assert [bool(parameter.grad) for parameter in other.parameters()] == [True]
