"""The least true groundings, against a sort of the full grid."""

import math
import random
import sys

import pytest
import torch

import fastfuzzy as ff
from tests.support import logics
from tests.support.formulas import on_each_streaming_backend
from tests.support.relations import SparseWorld


@on_each_streaming_backend
@pytest.mark.parametrize("kind", [logics.MixedWorld, SparseWorld])
def test_random_rules(backend, kind, monkeypatch):
    monkeypatch.setattr(sys.modules["fastfuzzy._formula.violations"], "_MOST_AT_ONCE", 40)
    for seed in range(2 if backend.name == "triton" else 30):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        world = kind({"x": 4, "y": 7, "z": 3}, backend.device, steps=rng.choice([None, 2]))
        world.rng = rng
        body = world.connect("implies", world.atom("zx"), logics.random_formula(world, rng, 2))
        body, truths = world.connect("__and__", body, world.atom("y"))
        guard, mask = world.guard(rng.sample("xyz", 2)) if seed % 3 else (None, truths > -1)
        k = rng.choice([0, 1, 5, 1000])
        found = ff.violations(ff.forall("x y z", body, where=guard), k)
        index = tuple(found.groundings[name].cpu() for name in "xyz")
        torch.testing.assert_close(found.truths.cpu(), truths[mask].sort().values[:k])
        torch.testing.assert_close(found.truths.cpu(), truths[index])
        assert mask[index].all()
        assert len(set(zip(*[each.tolist() for each in index], strict=True))) == len(found.truths)


def test_a_nan_comes_first_and_the_result_prints():
    values = torch.tensor([[0.5, 0.25], [1, math.nan]], requires_grad=True)
    found = ff.violations(ff.forall("x y", ff.atom(values, "x y", check=False)), 2)
    assert str(found).splitlines() == ["x  y   truth", "1  1     nan", "0  1  0.2500"]


def test_no_groundings():
    found = ff.violations(ff.forall("x y", ff.atom(torch.rand(3, 0), "x y")))
    assert [len(each) for each in (found.truths, *found.groundings.values())] == [0, 0, 0]


def test_mistakes_are_named():
    atom = ff.atom(torch.rand(3, 3), "x y")
    for wrong in (atom, ff.forall("x", atom), ff.exists("x y", atom)):
        with pytest.raises(ValueError, match="takes a closed `forall`"):
            ff.violations(wrong)
    with pytest.raises(ValueError, match="k must be"):
        ff.violations(ff.forall("x y", atom), -1)
