"""What commit 90b8f30 stored opens whole, and gives what it gave then."""

import copy
import json
import pickle

import pytest
import torch

import fastfuzzy as ff
from tests.promises.write_format_3 import FOLDER, formulas, new_leaves, uses_of

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def unpickled(name="objects"):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def opened(name, way="pickle"):
    is_torchs = way == "torch.load"
    things, leaves = (
        torch.load(FOLDER / "objects.pt", weights_only=False) if is_torchs else unpickled()
    )
    pair = things[name], leaves
    if way == "pickled again":
        return pickle.loads(pickle.dumps(pair))
    return copy.deepcopy(pair) if way == "copied" else pair


def assert_near(found, expected, share, what):
    found, expected = (torch.tensor(each, dtype=torch.float64) for each in (found, expected))
    within = share * expected.abs().max().item()
    torch.testing.assert_close(found, expected, atol=within, rtol=0, msg=lambda m: f"{what}: {m}")


def assert_as_it_was(name, thing, leaves):
    uses = uses_of(thing, leaves)
    for use, then in EXPECTED[name].items():
        now = uses[use]
        assert (now["text"], now["layout"]) == (then["text"], then["layout"])
        dtype = getattr(torch, then["layout"].split()[0].removeprefix("torch."))
        assert_near(now["value"], then["value"], max(1e-6, torch.finfo(dtype).eps), use)
        assert now["gradients"].keys() == then["gradients"].keys()
        for leaf, gradient in then["gradients"].items():
            share = max(1e-5, torch.finfo(leaves[leaf].dtype).eps)
            assert_near(now["gradients"][leaf], gradient, share, f"{use}, by {leaf}")


@pytest.mark.parametrize("way", ["pickle", "torch.load", "pickled again", "copied"])
@pytest.mark.parametrize("name", EXPECTED)
def test_object(name, way):
    assert_as_it_was(name, *opened(name, way))


def test_formulas_are_explained_as_new_ones_are():
    things, _ = unpickled()
    for name, anew in formulas(new_leaves()).items():
        assert ff.explain(things[name]) == ff.explain(anew), name


def test_the_losses_of_later_releases():
    things, _ = unpickled()
    for name, thing in things.items():
        if isinstance(thing, (ff.Formula, ff.KnowledgeBase)):
            torch.testing.assert_close(thing.loss, 1 - thing.value, msg=name)


def test_a_state_dict_loads_into_new_clauses_and_into_stored_ones():
    state = torch.load(FOLDER / "state_dict.pt", weights_only=True)
    stored, leaves = opened("module of clauses")
    other = ff.Clauses([[1], [1, 1, 1], [2, 2, 2]])
    stored.load_state_dict(other.state_dict())
    table = ff.atom(leaves["a"], "x")
    assert torch.equal(stored(table, "x").value, other(table, "x").value)
    for clauses in (other, stored):
        torch.nn.Sequential(clauses).load_state_dict(state)
        assert_as_it_was("module of clauses", clauses, leaves)


@pytest.mark.parametrize("stored_again", [False, True])
@pytest.mark.parametrize("name", ["atom", "guard"])
def test_a_formula_that_was_stored_after_its_tensor_changed_still_says_so(name, stored_again):
    formula = unpickled("changed")[name]
    if stored_again:
        formula = pickle.loads(pickle.dumps(formula))
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = formula.value


def test_a_change_after_opening_is_noticed():
    formula, leaves = opened("shared")
    leaves["r"].detach().zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = formula.value
