"""A program's guard as factors of 1 or 0, for a contraction."""

import dataclasses
from typing import NamedTuple

from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.program import Condition, Program, Value
from fastfuzzy._ir.transforms import AxisSet, axis_set, condition_axes, factors


class Guarded(NamedTuple):
    b: Builder
    term: Value
    guards: list[Value]
    conditions: tuple[Condition, ...]
    condition_axes: list[AxisSet]
    may_leak: bool  # an unchecked atom lacks some guard's axes, and 0 times its NaN would not be 0


def as_factors(program: Program) -> Guarded:
    """Each conjunct is a factor of its own, since together they may span the grid."""
    b, conjuncts = Builder(program.inputs), []
    if program.guard is not None:
        conjuncts = _conjuncts(program.conditions[program.guard])
    conditions = (*program.conditions, *conjuncts)
    spans = condition_axes(dataclasses.replace(program, conditions=conditions))
    guards = [b("holds", number) for number in range(len(program.conditions), len(conditions))]
    guards += [] if program.mask is None else [b.load(program.mask)]
    axes, may_leak = factors(b, spans), False
    values: list[Value] = []
    for op, arguments, parameters in program.steps:
        value = b(op, *[values[argument] for argument in arguments], *parameters)
        if op == "load" and not (spec := program.inputs[int(parameters[0])]).in_range:
            for guard in guards:
                if axes[guard] <= axis_set(spec.axes):
                    value = b("select", guard, value, b("constant", 0.5))
                else:
                    may_leak = True
        values.append(value)
    return Guarded(b, values[program.outputs[0].value], guards, conditions, spans, may_leak)


def _conjuncts(condition: Condition) -> list[Condition]:
    found, pending = {}, [len(condition) - 1]
    while pending:
        value = pending.pop()
        if value not in found:
            found[value] = condition[value].op != "&"
            pending += () if found[value] else condition[value].arguments
    return [pruned(condition, [value])[0] for value in sorted(found) if found[value]]
