"""What lowering makes of a formula, and how often."""

import math

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._compile.instructions import Conversion
from fastfuzzy._ir import text, transforms
from fastfuzzy._ir.gradient import gradient
from fastfuzzy._ir.program import Derivation
from fastfuzzy._runtime import prepared
from tests.support.formulas import transitivity
from tests.support.routines import instructions


def program_of(formula):
    return instructions(formula)[-1].program


def test_a_program_prints():
    a, known = ff.atom(torch.rand(2), "x"), ff.atom(torch.ones(3, 2, dtype=torch.bool), "y x")
    rule = ff.forall("y", a.implies(ff.atom(torch.rand(3), "y")), where=known)
    assert str(program_of(rule)).splitlines() == [
        "v0 = input0[i0]",
        "v1 = input1[i1]",
        "v2 = not(v1)",
        "v3 = and(v0, v2, 0.0001)",
        "output0[i0] = 1 - power mean over i1 of v3 where input2",
    ]


def test_sizes_and_p_are_no_part_of_a_program():
    first = program_of(transitivity(torch.rand(3, 3), 2))
    assert program_of(transitivity(torch.rand(40, 40), 7.5)) is first
    assert program_of(transitivity(torch.rand(5, 5), torch.ones((), requires_grad=True))) is first


def test_a_warm_call_prepares_nothing(backend):
    def step(p):
        r = backend.tensor(torch.rand(6, 6))
        (transitivity(r, p).value + ff.pmean(ff.and_prod(r, r[0]), p)).backward()

    step(2)
    before = prepared.prepare.cache_info().misses, gradient.cache_info().misses
    for p in (1, 2.5, 0.3):
        step(p)
    assert (prepared.prepare.cache_info().misses, gradient.cache_info().misses) == before


def test_equal_subformulas_and_tensors_are_shared():
    a, b = torch.rand(3), torch.rand(3, 4, dtype=torch.float16)

    def part():
        return ff.exists("y", ff.atom(b, "x y") & ff.atom(b, "x y")) & ff.atom(a, "x")

    inner, outer = [stage.program for stage in instructions(ff.forall("x", part() | part()))]
    assert (len(inner.inputs), len(outer.inputs)) == (1, 2)
    assert [step.op for step in outer.steps if step.op in ("and", "or")] == ["or", "and"]


def test_quantifiers_that_differ_only_in_p_are_not_shared():
    a = torch.rand(5)
    both = ff.exists("x", ff.atom(a, "x"), 2) & ff.exists("x", ff.atom(a, "x"), 6)
    torch.testing.assert_close(both.value, ff.and_prod(ff.pmean(a, 2), ff.pmean(a, 6)))


def test_a_tensor_in_several_atoms_is_converted_once():
    conversion, stage = instructions(transitivity(torch.rand(4, 4).bfloat16(), 2))
    assert conversion == Conversion((0,), torch.float32)
    assert stage.sources == (2, 2, 2, 1)  # the last is p


@pytest.mark.parametrize("p", [2, math.inf])
def test_a_program_survives_as_text(p):
    guard = ff.atom(torch.ones(3, dtype=torch.bool), "z")
    program = program_of(ff.exists("z", transitivity(torch.rand(3, 3), 2), p, where=guard))
    derived = gradient(Derivation(program, (True, False), True, (True, False)))
    for original in (program, derived, transforms.batched(derived)):
        copy = text.decode(text.encode(original))
        assert {**vars(copy), "derivation": None} == {**vars(original), "derivation": None}
