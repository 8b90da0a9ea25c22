"""Pickles that an earlier release wrote still open, and give what they gave then."""

import json
import pickle

import pytest
import torch

import fastfuzzy as ff
from tests.promises import write_format_2, write_format_4, write_predicates, write_probabilities
from tests.promises.write_format_1 import FOLDER, result_of

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def stored(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_same(found, expected, within=1e-6):
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(found.detach().double(), expected, atol=within, rtol=0)


@pytest.mark.parametrize("name", EXPECTED["operators"])
def test_operator(name):
    operator = stored("operators")[name]
    text, values = EXPECTED["operators"][name]
    assert repr(operator) == text
    assert_same(result_of(operator), values)


@pytest.mark.parametrize("stored_again", [False, True])
@pytest.mark.parametrize("name", EXPECTED["formulas"])
def test_formula(name, stored_again):
    formula = stored("formulas")[name]
    if stored_again:
        formula = pickle.loads(pickle.dumps(formula))
    variables, dtype, values = EXPECTED["formulas"][name]
    assert (list(formula.variables), str(formula.value.dtype)) == (variables, dtype)
    assert_same(formula.value, values)
    assert formula.value.requires_grad == (
        name in ("transitivity", "nested and guarded", "open", "diagonal", "learnt p")
    )


def test_a_stored_formula_joins_new_ones():
    formula = stored("formulas")["negation"]
    joined = ff.exists("x", formula & ff.atom(torch.full((4,), 0.5), "x"))
    torch.testing.assert_close(joined.value, ff.pmean(ff.and_prod(formula.value, 0.5)))


def test_a_formula_that_was_stored_after_its_tensor_changed_still_says_so():
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = stored("changed").value


def test_format_2_as_it_was_before_logics():
    formula = pickle.loads(FOLDER.with_name("format_2").joinpath("formula.pickle").read_bytes())
    anew = write_format_2.formula()
    assert (str(formula), float(formula)) == (str(anew), float(anew))
    assert float(formula.under("godel")) == float(anew.under("godel")) != float(anew)


def test_format_4_with_theories():
    loaded, tables = torch.load(write_format_4.FILE, weights_only=False), write_format_4.TABLES
    anew, restored = write_format_4.theory(), write_format_4.theory(first=2)
    restored.load_state_dict(loaded["state"])
    expected = anew(**tables)
    gradients = torch.autograd.grad(expected.loss, [*anew.parameters()])
    for theory in (loaded["theory"], restored):
        result = theory(**tables)
        assert (str(theory), str(result)) == (str(anew), str(expected))
        torch.testing.assert_close(
            torch.autograd.grad(result.loss, [*theory.parameters()]), gradients
        )
    for key, formula in loaded["rules"].items():
        assert str(formula) == str(expected.rules[key])
        torch.testing.assert_close(formula.value, expected.truths[key])


def test_format_4_with_predicates_and_values():
    loaded = torch.load(write_predicates.FILE, weights_only=False)
    anew, restored = write_predicates.objects(), write_predicates.objects(0.125)["theory"]
    restored.load_state_dict(loaded["state"])
    for truth in (loaded["theory"]().truths[0], restored().truths[0], loaded["formula"].value):
        torch.testing.assert_close(truth, anew["formula"].value)
    link = loaded["link"]
    assert ff.exists("x y", link, p=1, where=link).value.item() == pytest.approx(0.5, abs=1e-4)


def test_format_4_with_probabilities_and_traced_connectives():
    loaded = torch.load(write_probabilities.FILE, weights_only=False)
    anew, restored = write_probabilities.objects(), write_probabilities.objects(3.0)["theory"]
    restored.load_state_dict(loaded["state"])
    for theory in (loaded["theory"], restored):
        torch.testing.assert_close(theory().truths[0], anew["formulas"]["traced"].value)
    for name, formula in anew["formulas"].items():
        assert str(loaded["formulas"][name]) == str(formula)
        torch.testing.assert_close(loaded["formulas"][name].log_value, formula.log_value)
