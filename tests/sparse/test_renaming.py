import pytest
import torch

import fastfuzzy as ff

R = torch.rand(4, 4)
XY = ff.atom(R, "x y", name="R")


def test_names_are_given_in_order():
    assert XY("y x").variables == ("y", "x")
    torch.testing.assert_close((XY & XY("y x")).value, ff.and_prod(R, R.T))
    assert torch.equal(XY(["z", "z"]).value, R.diagonal())


def test_a_bound_variable_captures_nothing():
    somebody = ff.exists("y", XY & XY("y x"))
    assert str(somebody("y")) == "∃y' (R(y,y') ∧ R(y',y))"
    assert torch.equal(somebody("y").value, somebody.value)


def test_logics_logits_and_aggregators_are_kept():
    body = (ff.atom(R, "x y", logits=True) & XY).under("godel")
    rule = ff.forall("y", body, aggregator=ff.fuzzy_ops.AggregMin())
    assert torch.equal(rule("y").under("lukasiewicz").value, rule.value)


def test_a_changed_tensor_is_still_noticed():
    values = torch.rand(3)
    atom = ff.atom(values, "x")
    values.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = atom("y").value


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"one name for each .*\(x, y\), but got 1"):
        XY("x")
    with pytest.raises(ValueError, match="two sizes"):
        ff.atom(torch.rand(2, 3), "x y")("x x")
