"""A stage that is being written: its variables, its inputs and its steps."""

from typing import NamedTuple

import torch

from fastfuzzy._ir import domain
from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.domain import Expression, Names
from fastfuzzy._ir.program import Input, Step, Value


class Operand(NamedTuple):
    """A tensor that programs can read."""

    source: int
    names: Names
    dtype: torch.dtype
    in_range: bool = True
    is_falsity: bool = False  # it holds 1 - the subformula's truth


class Grid:
    def __init__(self, variables: Names, tuples: Expression | None = None) -> None:
        self.variables, self.b = list(variables), Builder()
        self.guard = self.tuples = tuples  # the second gains the numbers of inner results
        self.numbers: dict[Operand, int] = {}
        self.conditions: list[tuple[Step, ...]] = []
        self.mask: int | None = None  # an input
        self.condition: int | None = None  # in place of a mask

    def number_of(self, operand: Operand, is_index: bool = False) -> int:
        operand = Operand(operand.source, (), operand.dtype, False) if is_index else operand
        if operand not in self.numbers:
            self.variables += [name for name in operand.names if name not in self.variables]
            axes = tuple([self.variables.index(name) for name in operand.names])
            spec = Input(axes, operand.dtype, operand.in_range, is_index=is_index)
            self.numbers[operand] = self.b.add_input(spec)
        return self.numbers[operand]

    def load(self, operand: Operand) -> Value:
        stored = self.b.load(self.number_of(operand))
        return self.b.complement(stored) if operand.is_falsity else stored

    def load_sides(self, sides: list[Operand]) -> Value:
        """The truth. If there are falsities too, its complement is read from those."""
        numbers, inputs = [self.number_of(side) for side in sides], self.b.inputs
        for number, other in zip(numbers, numbers[::-1], strict=True):
            if number != other:
                # Dynamo 2.11 cannot carry what `_replace` makes across a break in the graph.
                inputs[number] = Input(*inputs[number]._replace(complement=other))
        return self.load(sides[0])

    def add_condition(self, steps: tuple[Step, ...]) -> int:
        if steps not in self.conditions:
            self.conditions.append(steps)
        return self.conditions.index(steps)

    def number_by(self, context: Expression | None) -> None:
        if context and self.tuples and context.names[0] not in self.tuples.variables:
            is_whole = context.parts == (self.tuples,)
            self.tuples = context if is_whole else domain.both(self.tuples, context)

    def has(self, name: str) -> bool:
        return any(name in operand.names for operand in self.numbers)

    def is_plain_complement(self, value: Value, of: Value) -> bool:
        """Whether a value is 1 minus another, and knows no more than that one does."""
        return self.b.steps[value] == Step("not", (of,))
