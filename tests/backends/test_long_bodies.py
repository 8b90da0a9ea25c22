"""A body that is too long for one Triton kernel runs in sections."""

import functools
import itertools
from collections import Counter

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._formula import evaluate
from tests.support.oracle import assert_gradient, assert_value

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
TRITON = "fastfuzzy._backends.triton"
SIZES = {"x": 5, "y": 3}


@pytest.fixture
def launches(backend, monkeypatch):
    """Of each of Triton's bodies. Blocks of plain PyTorch add none."""
    from fastfuzzy._backends.triton.starter import Starter

    counts, start = Counter(), Starter.__call__

    def counted(starter, *arguments):
        counts[starter._named["BODY"]] += 1
        start(starter, *arguments)

    monkeypatch.setattr(Starter, "__call__", counted)
    return counts


def compare(backend, rule, names, order=1, **options):
    """`rule` is given an atom over each of the names."""

    def results(tensors):
        atoms = [ff.atom(t, [*n], **options) for t, n in zip(tensors, names, strict=True)]
        total = value = evaluate.value_of(rule(atoms)._bound, "streaming")
        for step in range(order, 0, -1):
            gradients = torch.autograd.grad(total.sum(), tensors, create_graph=step > 1)
            total = sum(each.square().sum() for each in gradients)
        return value, torch.cat([each.flatten() for each in gradients])

    values = [torch.rand([SIZES[name] for name in each]) / len(names) * 0.7 for each in names]
    value, gradient = results([backend.tensor(each) for each in values])
    with ff.use_backend("reference"):
        expected, exact = results([each.double().requires_grad_() for each in values])
    assert exact.any()
    assert_value(backend, value, expected)
    assert_gradient(backend, gradient, exact)


def any_of(atoms):
    return functools.reduce(lambda a, b: a | b, atoms)


def tangle(atoms):
    """Each part is read again much later, so that many values pass over each cut."""
    parts = [a | b for a, b in itertools.pairwise(atoms)]
    return any_of(parts) & ~any_of([a & b for a, b in zip(parts, parts[::-1], strict=True)])


@pytest.mark.parametrize(("atoms", "most_launches"), [(25, 2), (60, 11), (200, 34)])
def test_a_disjunction(backend, launches, atoms, most_launches):
    compare(backend, lambda each: ff.forall("x", any_of(each)), ["x"] * atoms)
    assert 2 <= launches.total() <= most_launches
    assert len(launches) <= 12


@pytest.mark.parametrize("logic", ["product", "godel", "lukasiewicz"])
def test_atoms_of_different_variables_under_a_guard(backend, launches, logic):
    mask = ff.atom((torch.rand(5, 3) < 0.7).to(backend.device), "x y")

    def rule(atoms):
        return ff.exists("y", tangle(atoms), 3, where=mask).under(logic)

    compare(backend, rule, ["x", "xy", "y", "yx"] * 6)
    assert launches.total() > 4


def test_an_extreme_is_found_again(backend, launches):
    aggregator = ff.fuzzy_ops.AggregMin()
    compare(backend, lambda each: ff.forall("x", any_of(each), aggregator=aggregator), ["x"] * 50)
    assert launches.total() > 4


def test_a_condition_and_no_quantifier(backend, launches):
    def rule(atoms):
        body = " | ".join(f"A{number}(x, y)" for number in range(len(atoms)))
        symbols = {f"A{number}": atom for number, atom in enumerate(atoms)}
        return ff.rule(f"forall x, y where x != y: {body} | x + 2 < y", **symbols)

    compare(backend, rule, ["xy"] * 45)
    compare(backend, any_of, ["x", "y"] * 22)
    assert launches.total() > 8


@pytest.mark.slow_when_interpreted
def test_second_derivatives(backend, launches):
    compare(backend, lambda each: ff.forall("x", any_of(each)), ["x"] * 35, order=2)
    assert launches.total() > 4


@pytest.mark.parametrize(("atoms", "expected"), [(40, 3), (70, 0)])
def test_where_the_spares_would_be_too_large(backend, launches, monkeypatch, atoms, expected):
    monkeypatch.setattr(f"{TRITON}.sections.MOST_SPARE_VALUES", 0)
    monkeypatch.setattr(f"{TRITON}.sections._MOST_GROWTH", 0)
    compare(backend, lambda each: ff.forall("x y", any_of(each)), ["x", "y"] * (atoms // 2))
    assert launches.total() == expected
