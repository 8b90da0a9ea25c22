"""The logarithms of a connective, from those of its operands.

A connective is written out in ops, and each op has a rule. A rule holds only for arguments that
cannot be negative, which is just what it takes for them to have rules of their own.
"""

import math
from collections.abc import Callable, Sequence

import torch

from fastfuzzy._compile.rewrites.logarithms import terms
from fastfuzzy._compile.rewrites.logarithms.terms import Sides, Terms
from fastfuzzy._compile.rewrites.writer import Writer
from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.program import Input, Value
from fastfuzzy._logic import connectives, labels


def of(writer: Writer, place: int, operands: Sequence[Sides]) -> Sides:
    """A side that has an op with no rule is computed in plain arithmetic."""
    label, children, bindings, _ = writer.form[place]
    assert isinstance(label, labels.Connected)
    scalars = [writer.add(labels.Connected(connectives.PARAMETER), [], (n,)) for n in bindings]
    b = Builder([Input((), torch.float32)] * (len(children) + len(scalars)))
    loads = [b.load(number) for number in range(len(b.inputs))]
    truth = label.connective.write(b, *loads, *label.parameters)
    falsity = b.complement(truth)
    steps = _Steps(writer, [*children, *scalars], operands)
    for op, arguments, parameters in b.steps:
        steps.add(op, arguments, parameters)

    def side(value: Value, plain: int) -> Terms:
        found = steps.logarithms[value] or terms.of_plain(writer, plain)
        if len(writer.variables(found)) == len(writer.form[place].variables):
            return found
        # A traced function may ignore an operand, whose variables must stay.
        return (writer.connected(connectives.ONE_OF, [writer.total(found), place], 0),)

    return Sides(side(truth, place), side(falsity, writer.negation(place)))


class _Steps:
    """For each step its place in the form, and its logarithm if that has a rule."""

    def __init__(self, writer: Writer, inputs: Sequence[int], operands: Sequence[Sides]) -> None:
        self.writer, self._inputs, self._operands = writer, inputs, operands
        self.places: list[int] = []
        self.logarithms: list[Terms | None] = []

    def add(self, op: str, arguments: tuple[Value, ...], parameters: tuple[float, ...]) -> None:
        found: Terms | None = None
        if op == "load":  # the loads are the first steps
            number = len(self.places)
            place = self._inputs[number]
            found = self._operands[number].truth if number < len(self._operands) else None
        elif op == "not":
            (number,) = arguments
            place = self.writer.negation(self.places[number])
            found = self._operands[number].falsity if number < len(self._operands) else None
        else:
            place = self.writer.op(op, *[self.places[each] for each in arguments], *parameters)
            if op in _RULES:
                positive, rule = _RULES[op]
                if all(self.logarithms[each] is not None for each in arguments[positive]):
                    found = rule(self, *arguments, *parameters)
        self.places.append(place)
        self.logarithms.append(found)

    def terms(self, value: Value, eps: float = 0.0) -> Terms:
        """Of lo(value)."""
        if eps:
            return terms.of_plain(self.writer, self.places[value], eps)
        return self.logarithms[value] or ()

    def total(self, value: Value, eps: float = 0.0) -> int:
        return self.writer.total(self.terms(value, eps))


def _constant(s: _Steps, number: float) -> Terms | None:
    if number < 0:
        return None
    return (s.writer.number(math.log(number)) if number else s.writer.never(),)


def _product(s: _Steps, u: Value, v: Value, eps: float = 0.0) -> Terms:
    return terms.joined(s.writer, s.terms(u, eps), s.terms(v, eps))


def _disjunction(s: _Steps, u: Value, v: Value, eps: float) -> Terms:
    sides = [s.writer.total(terms.lowered(s.writer, s.terms(each), eps)) for each in (u, v)]
    return (s.writer.op("log_or", *sides),)


def _goguen(s: _Steps, u: Value, v: Value, eps: float, is_falsity: int) -> Terms:
    writer, premise, conclusion = s.writer, s.total(u, eps), s.total(v)
    fails = writer.is_above(premise, conclusion)
    truth = writer.op("select", fails, writer.less(conclusion, premise), writer.number(0))
    return (writer.op("log_not", truth) if is_falsity else truth,)


def _minimum(s: _Steps, x: Value, y: Value, *_: Value) -> Terms:
    return (s.writer.op("minimum", s.total(x), s.total(y), s.total(y), s.total(x)),)


def _maximum(s: _Steps, x: Value, y: Value, *_: Value) -> Terms:
    return (s.writer.op("maximum", s.total(x), s.total(y), s.total(x), s.total(y)),)


def _power(s: _Steps, x: Value, y: Value, _: int) -> Terms:
    writer = s.writer
    scaled = writer.op("scale", s.total(x), s.places[y])
    return (writer.op("select", s.places[y], scaled, writer.number(0)),)


def _selection(s: _Steps, condition: Value, x: Value, y: Value) -> Terms:
    return (s.writer.op("select", s.places[condition], s.total(x), s.total(y)),)


_NONE, _FIRST, _TWO = slice(0), slice(1), slice(2)
# Each has the arguments whose logarithms it reads.
_RULES: dict[str, tuple[slice, Callable[..., Terms | None]]] = {
    "constant": (_NONE, _constant),
    "exp": (_NONE, lambda s, x: (s.places[x],)),
    "sigmoid": (_NONE, lambda s, z, side: (s.writer.op("log_sigmoid", s.places[z], side),)),
    "and": (_TWO, _product),
    "or": (_TWO, _disjunction),
    "goguen": (_TWO, _goguen),
    "minimum": (_TWO, _minimum),
    "maximum": (_TWO, _maximum),
    "multiply": (_TWO, _product),
    "divide": (_TWO, lambda s, x, y: (s.writer.less(s.total(x), s.total(y)),)),
    "add": (_TWO, lambda s, x, y: (s.writer.op("log_add", s.total(x), s.total(y)),)),
    "pow": (_FIRST, _power),
    "select": (slice(1, 3), _selection),
}
