"""Programs made from other programs: with a batch axis, and with small subformulas taken out."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from fastfuzzy._base import caches
from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.conditions import inputs_of
from fastfuzzy._ir.domain import Domain
from fastfuzzy._ir.gradient import gradient
from fastfuzzy._ir.program import (
    TALLY,
    Axes,
    Derivation,
    Input,
    Output,
    Program,
    Reducer,
    Step,
    Value,
)

AxisSet = frozenset[int]


@caches.memo
def batched(program: Program, shared: frozenset[int] = frozenset()) -> Program:
    """Every output gains a first axis, and so does each input that is neither shared nor an index.

    In a state it comes after the planes.
    """

    if program.reducer.kind == TALLY and program.derivation is not None:
        return gradient(Derivation(batched(program.derivation.program), *program.derivation[1:]))

    def widened(axes: Axes) -> Axes:
        return (0, *[None if axis is None else axis + 1 for axis in axes])

    inputs = [
        spec if spec.is_index else spec._replace(axes=widened(spec.axes)[number in shared :])
        for number, spec in enumerate(program.inputs)
    ]
    return dataclasses.replace(
        program,
        rank=program.rank + 1,
        inputs=tuple(inputs),
        domain=program.domain and Domain(program.domain.expression, (None, *program.domain.names)),
        outputs=tuple([spec._replace(axes=widened(spec.axes)) for spec in program.outputs]),
        derivation=None,
    )


def axis_set(axes: Axes) -> AxisSet:
    return frozenset([axis for axis in axes if axis is not None])


def condition_axes(program: Program) -> list[AxisSet]:
    return [
        axis_set(tuple([axis for n in inputs_of(steps) for axis in program.inputs[n].axes]))
        for steps in program.conditions
    ]


def factors(b: Builder, conditions: Sequence[AxisSet] = ()) -> dict[Value, AxisSet]:
    """The values that are no larger than one of the inputs they read, each with its axes.

    Conditions count as inputs if their axes are given.
    """
    found: dict[Value, AxisSet] = {}
    for value, (op, arguments, parameters) in enumerate(b.steps):
        if op == "load":
            found[value] = axis_set(b.inputs[int(parameters[0])].axes)
        elif op == "holds" and conditions:
            found[value] = conditions[int(parameters[0])]
        elif op == "constant":
            found[value] = frozenset()
        elif arguments and all(argument in found for argument in arguments):
            widest = max([found[argument] for argument in arguments], key=len)
            if all(found[argument] <= widest for argument in arguments):
                found[value] = widest
    return found


class Part(NamedTuple):
    """A program that reads some of the whole one's inputs, and of the earlier parts' outputs."""

    program: Program
    operands: tuple[int, ...]


@caches.memo
def hoisted(program: Program, long_axes: AxisSet) -> tuple[Part, ...]:
    """Computes each factor that lacks one of these axes once, ahead of the grid.

    Its truth and its falsity are both stored. The last part is what remains. An earlier part's
    mask, if it has one, says where any point of the whole mask reads it.
    """
    b = Builder(program.inputs, program.steps)
    small = {value: axes for value, axes in factors(b).items() if not long_axes <= axes}
    readers = [step for value, step in enumerate(program.steps) if value not in small]
    read = {program.outputs[0].value, *[value for step in readers for value in step.arguments]}
    parts, available = [], len(program.inputs)
    steps, inputs = list(program.steps), list(program.inputs)
    taken: dict[Value, int] = {}
    for value in sorted(read & small.keys()):
        op, arguments, _ = program.steps[value]
        if (program.steps[arguments[0]].op if op == "not" else op) in ("load", "constant"):
            continue
        if value not in taken:
            pair, axes = (value, b.complement(value)), tuple(sorted(small[value]))
            part = _stored(program, b, pair, axes)
            if not part.operands:  # it is made of constants
                continue
            in_range = all(program.inputs[number].in_range for number in part.operands)
            if program.guard is not None and not in_range:  # only the grid shows what is hidden
                continue
            parts.append(part)
            truth, falsity = available, available + 1
            inputs.append(Input(axes, program.dtype, in_range, complement=falsity))
            inputs.append(Input(axes, program.dtype, in_range, complement=truth))
            taken.update(zip(pair, (truth, falsity), strict=True))
            available += 2
        steps[value] = Step("load", (), (taken[value], 0))
    rest = dataclasses.replace(program, inputs=tuple(inputs), steps=tuple(steps))
    extents = set(range(len(program.inputs))) - set(without_unread_inputs(program).operands)
    return (*parts, without_unread_inputs(rest, extents))


def _stored(program: Program, b: Builder, values: tuple[Value, ...], axes: tuple[int, ...]) -> Part:
    outputs = tuple([Output(value, axes, program.dtype) for value in values])
    whole = Program(program.rank, program.dtype, program.inputs, tuple(b.steps), outputs, Reducer())
    part = without_unread_inputs(whole)
    if program.mask is None or all(spec.in_range for spec in part.program.inputs):
        return part
    # A NaN that the mask hides would reach the other inputs' gradients, as NaN times zero.
    mask_axes = [axis if axis in axes else None for axis in program.inputs[program.mask].axes]
    inputs = (*part.program.inputs, Input(tuple(mask_axes), torch.bool))
    masked = dataclasses.replace(part.program, inputs=inputs, mask=len(inputs) - 1)
    return Part(masked, (*part.operands, program.mask))


def without_unread_inputs(program: Program, spared: Collection[int] = ()) -> Part:
    """Unread steps and conditions go too."""
    steps, values = pruned(program.steps, [output.value for output in program.outputs])
    tested = {int(step.parameters[0]) for step in steps if step.op == "holds"}
    numbers = sorted(tested if program.guard is None else {*tested, program.guard})
    conditions = [program.conditions[number] for number in numbers]
    read = {*inputs_of(steps, *conditions), *spared}
    unread_but_needed = {program.mask, *[program.inputs[number].complement for number in read]}
    kept = sorted(read | {number for number in unread_but_needed if number is not None})
    moved: dict[float | None, int] = {old: new for new, old in enumerate(kept)}

    def renumbered(step: Step) -> Step:
        if step.op == "load":
            return Step("load", (), (moved[step.parameters[0]], *step.parameters[1:]))
        if step.op == "holds":
            return Step("holds", (), (numbers.index(int(step.parameters[0])),))
        return step

    inputs = [program.inputs[old] for old in kept]
    smaller = dataclasses.replace(
        program,
        inputs=tuple([spec._replace(complement=moved.get(spec.complement)) for spec in inputs]),
        steps=tuple(map(renumbered, steps)),
        outputs=tuple([o._replace(value=v) for o, v in zip(program.outputs, values, strict=True)]),
        mask=moved.get(program.mask),
        conditions=tuple([tuple(map(renumbered, condition)) for condition in conditions]),
        guard=None if program.guard is None else numbers.index(program.guard),
    )
    return Part(smaller, tuple(kept))
