"""Writes a program's steps. Equal steps are written once, and unused ones are dropped."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.program import SCALE, Input, Step, Value


class Builder:
    def __init__(self, inputs: Sequence[Input] = (), steps: Sequence[Step] = ()) -> None:
        self.inputs = list(inputs)
        self.steps = list(steps)
        self._values = {step: value for value, step in enumerate(steps)}
        self.has_logits = False  # whether a sigmoid has been written
        self._complements: dict[Value, Value] = {}
        self._negated: dict[Value, Value] = {}  # what `negative` made each of its results from

    def __call__(self, op: str, *operands: Any) -> Value:
        """The operands are the op's arguments and then its parameters."""
        arity = len(OPS[op].partials)
        if "sign" in OPS[op].parameters and operands[0] in self._negated:
            # One sign more is free, where the negative itself would be a step.
            gradient, *others, sign = operands
            operands = (self._negated[gradient], *others, -sign)
        step = Step(op, operands[:arity], operands[arity:])
        if step not in self._values:
            self._values[step] = len(self.steps)
            self.steps.append(step)
        return self._values[step]

    def add_input(self, spec: Input) -> int:
        self.inputs.append(spec)
        return len(self.inputs) - 1

    def load(self, number: int, plane: int = SCALE) -> Value:
        return self("load", number, plane)

    def complement(self, value: Value) -> Value:
        """1 - value, with the negation pushed down to the inputs.

        A falsity is thus built from falsities. As 1 - truth it would cancel on a nearly satisfied
        formula. This is a loop, since formulas can be thousands deep.
        """
        known, pending = self._complements, [value]
        while pending:
            step = self.steps[pending[-1]]
            needed = step.arguments if OPS[step.op].complement and pending[-1] not in known else ()
            missing = [argument for argument in needed if argument not in known]
            if missing:
                pending += missing[::-1]
                continue
            current = pending.pop()
            if current not in known:
                known[current] = self._complement_of(current)
        return known[value]

    def with_complement(self, truth: Value, falsity: Value) -> Value:
        """The truth, whose falsity is known by other means."""
        self._complements.update({truth: falsity, falsity: truth})
        return truth

    def _complement_of(self, value: Value) -> Value:
        op, arguments, parameters = self.steps[value]
        if complement := OPS[op].complement:
            return complement(self, *arguments, *parameters)
        if op == "constant":
            return self("constant", 1 - parameters[0])
        if op == "not":
            return arguments[0]
        stored = self.inputs[int(parameters[0])].complement if op == "load" else None
        return self("not", value) if stored is None else self.load(stored)

    def logarithm(self, value: Value, eps: float) -> Value:
        """log(lo(value)). With no shift it goes down to the logits, so that nothing underflows."""
        if isinstance(eps, Tensor) or eps:
            return self("log", value, eps)
        reached = {value}
        for current in range(value, -1, -1):
            if current in reached and self._is_plain_product(current):
                reached.update(self.steps[current].arguments)
        logarithms: dict[Value, Value] = {}
        for current in sorted(reached):
            op, arguments, parameters = self.steps[current]
            if self._is_plain_product(current):
                logarithms[current] = self("add", *[logarithms[factor] for factor in arguments])
            elif op == "sigmoid":
                logarithms[current] = self("log_sigmoid", *arguments, *parameters)
            elif op == "exp":
                (logarithms[current],) = arguments
            else:
                logarithms[current] = self("log", current, 0.0)
        return logarithms[value]

    def _is_plain_product(self, value: Value) -> bool:
        return self.steps[value].op == "and" and self.steps[value].parameters == (0.0,)

    def scaled(self, value: Value, factor: float) -> Value:
        return value if factor == 1 else self("multiply", value, self("constant", factor))

    def negative(self, value: Value) -> Value:
        op, arguments, parameters = self.steps[value]
        if "sign" in OPS[op].parameters:
            *others, sign = parameters
            result = self(op, *arguments, *others, -sign)
        else:
            result = self.scaled(value, -1)
        if result > value:
            self._negated[result] = value
        return result

    def unless_zero(self, condition: Value, value: Value) -> Value:
        return self("select", condition, value, self("constant", 0))

    def divisor(self, value: Value) -> Value:
        """1 in place of 0."""
        return self("select", value, value, self("constant", 1))


def pruned(steps: Sequence[Step], results: Sequence[Value]) -> tuple[tuple[Step, ...], list[Value]]:
    """The steps that the results need, and the results' numbers among them."""
    needed = set(results)
    for value in range(len(steps) - 1, -1, -1):
        if value in needed:
            needed.update(steps[value].arguments)
    kept = sorted(needed)
    renumbered = {old: new for new, old in enumerate(kept)}

    def moved(step: Step) -> Step:
        return Step(step.op, tuple([renumbered[old] for old in step.arguments]), step.parameters)

    return tuple([moved(steps[old]) for old in kept]), [renumbered[old] for old in results]
