"""Conditions: crisp tests of int64 and bool inputs, which kernels compute at each point.

A condition is a list of steps whose last is its result. Beside the ops of the table there are
`load`, whose parameter is an input, and `integer`. Arithmetic wraps on overflow and divides as
Python does, but a divisor of 0 counts as 1, so nothing traps.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches
from fastfuzzy._ir.builder import pruned
from fastfuzzy._ir.program import TALLY, Condition, Program, Step, Value

_INTEGER, _TRUTH = torch.int64, torch.bool
_MIRRORED = {">": "<", ">=": "<="}


class CrispOp(NamedTuple):
    value: Callable[..., Tensor]
    takes: torch.dtype
    gives: torch.dtype


def _divisor(b: Tensor) -> Tensor:
    """The least integer over -1 would trap too."""
    return torch.where((b == 0) | (b == -1), 1, b)


CRISP_OPS = {
    "+": CrispOp(operator.add, _INTEGER, _INTEGER),
    "-": CrispOp(operator.sub, _INTEGER, _INTEGER),
    "*": CrispOp(operator.mul, _INTEGER, _INTEGER),
    "//": CrispOp(lambda a, b: torch.where(b == -1, -a, a // _divisor(b)), _INTEGER, _INTEGER),
    "%": CrispOp(lambda a, b: a % _divisor(b), _INTEGER, _INTEGER),
    "==": CrispOp(operator.eq, _INTEGER, _TRUTH),
    "!=": CrispOp(operator.ne, _INTEGER, _TRUTH),
    "<": CrispOp(operator.lt, _INTEGER, _TRUTH),
    "<=": CrispOp(operator.le, _INTEGER, _TRUTH),
    ">": CrispOp(operator.gt, _INTEGER, _TRUTH),
    ">=": CrispOp(operator.ge, _INTEGER, _TRUTH),
    "&": CrispOp(operator.and_, _TRUTH, _TRUTH),
    "|": CrispOp(operator.or_, _TRUTH, _TRUTH),
    "~": CrispOp(operator.invert, _TRUTH, _TRUTH),
}


def truths(
    condition: Condition, inputs: Sequence[Sequence[Tensor]], rank: int, device: torch.device
) -> Tensor:
    """In plain PyTorch, given each input's planes on a grid of this rank."""
    values: list[Tensor] = []
    for op, arguments, parameters in condition:
        if op == "load":
            values.append(inputs[int(parameters[0])][0])
        elif op == "integer":
            values.append(torch.full([1] * rank, parameters[0], dtype=_INTEGER, device=device))
        else:
            function, takes, _ = CRISP_OPS[op]
            values.append(function(*[values[argument].to(takes) for argument in arguments]))
    return values[-1].to(_TRUTH)


def inputs_of(*conditions: Condition) -> list[int]:
    steps = [step for condition in conditions for step in condition]
    return sorted({int(step.parameters[0]) for step in steps if step.op == "load"})


class Inlined(NamedTuple):
    """A program and its conditions as one list, for a kernel. The conditions come first.

    Their loads are `read`, each has arguments of the type that it takes, and `>` and `>=` are
    turned round. `as_integer` and `as_float` make a truth 1 or 0, and `guard` marks the guard.
    """

    steps: tuple[Step, ...]
    results: list[Value]


@caches.memo
def inlined(program: Program, outputs: tuple[int, ...] | None = None) -> Inlined:
    """Just what these outputs need, or all of them."""
    if program.reducer.kind == TALLY:
        return Inlined(program.steps, [output.value for output in program.outputs])
    crisp: dict[Step, Value] = {}
    integers: set[Value] = set()

    def write(step: Step, dtype: torch.dtype) -> Value:
        value = crisp.setdefault(step, len(crisp))
        integers.update([value] if dtype == _INTEGER else [])
        return value

    def converted(value: Value, dtype: torch.dtype) -> Value:
        if (value in integers) == (dtype == _INTEGER):
            return value
        if dtype == _INTEGER:
            return write(Step("as_integer", (value,)), dtype)
        return write(Step("!=", (value, write(Step("integer", (), (0,)), _INTEGER))), dtype)

    def written(condition: Condition) -> Value:
        values: list[Value] = []
        for op, arguments, parameters in condition:
            if op == "load":
                number = int(parameters[0])
                values.append(write(Step("read", (), (number, 0)), program.inputs[number].dtype))
            elif op == "integer":
                values.append(write(Step(op, (), parameters), _INTEGER))
            else:
                _, takes, gives = CRISP_OPS[op]
                operands = tuple([converted(values[argument], takes) for argument in arguments])
                step = Step(_MIRRORED.get(op, op), operands[::-1] if op in _MIRRORED else operands)
                values.append(write(step, gives))
        return converted(values[-1], _TRUTH)

    found = [written(condition) for condition in program.conditions]
    guard = [] if program.guard is None else [write(Step("guard", (found[program.guard],)), _TRUTH)]
    steps = [*crisp]
    places: list[Value] = []  # of each of the program's values
    for op, arguments, parameters in program.steps:
        places.append(places[arguments[0]] if op == "detach" else len(steps))
        if op == "holds":
            steps.append(Step("as_float", (found[int(parameters[0])],)))
        elif op != "detach":
            steps.append(Step(op, tuple([places[each] for each in arguments]), parameters))
    numbers = range(len(program.outputs)) if outputs is None else outputs
    results = [places[program.outputs[number].value] for number in numbers]
    needed, moved = pruned(steps, [*results, *guard])
    return Inlined(needed, moved[: len(results)])
