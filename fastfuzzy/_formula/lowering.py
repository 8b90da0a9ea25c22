"""Turns a formula into programs: one for each quantifier, and one for any connectives above them.

A formula is first flattened into its *form*, which holds no tensors, sizes or p. A rule that is
built anew at each training step has the same form each time, and so is lowered once.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._formula import tree
from fastfuzzy._formula.tree import ATOM, EXISTS, FORALL, Atom, Node, Quantified
from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.program import Input, Output, Program, Reducer, Value, arithmetic_dtype
from fastfuzzy._logic import aggregators, connectives
from fastfuzzy._runtime import modes

# For each distinct subformula: its label, the number of its tensor or p, and its children's places.
Form = tuple[tuple[Any, ...], ...]
Names = tuple[str, ...]


class Flattened(NamedTuple):
    form: Form
    tensors: list[Tensor]
    exponents: list[float | Tensor]


def flatten(root: Node) -> Flattened:
    """Equal tensors get one number and equal subformulas one place, however often they occur."""
    tensors: dict[Tensor, int] = {}
    exponents: dict[float | Tensor, int] = {}
    entries: dict[tuple[Any, ...], int] = {}
    places: dict[Node, int] = {}
    entry: tuple[Any, ...]
    for node in tree.post_order(root):
        if type(node) is Atom:
            if change := node.change():
                raise RuntimeError(
                    f"the tensor of the atom over ({', '.join(node.sizes)}) {change} before the "
                    "formula was evaluated. Read `.value` first, or use a clone"
                )
            entry = node.label, tensors.setdefault(node.tensor, len(tensors))
        else:
            p = exponents.setdefault(node.p, len(exponents)) if type(node) is Quantified else None
            entry = node.label, p, *[places[child] for child in node.children]
        places[node] = entries.setdefault(entry, len(entries))
    return Flattened(tuple(entries), list(tensors), list(exponents))


class Conversion(NamedTuple):
    source: int
    dtype: torch.dtype


class Diagonal(NamedTuple):
    """Two dimensions, counted from the end, become one more at the end."""

    source: int
    dims: tuple[int, int]


class Stage(NamedTuple):
    program: Program
    sources: tuple[int, ...]
    variables: Names  # the grid's
    exponent: int | None  # None above the last quantifier


# Each makes one more tensor. A source counts the formula's tensors first, and then those made.
Instruction = Conversion | Diagonal | Stage


class _Operand(NamedTuple):
    """A tensor that programs can read."""

    source: int
    names: Names
    dtype: torch.dtype
    in_range: bool


class _Entry(NamedTuple):
    """One subformula of a form. tree.py says what the details of each kind's label are."""

    kind: str
    details: tuple[Any, ...]
    number: int  # of its tensor or p
    children: list[int]


class _Lowering:
    def __init__(self, form: Form, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.entries = [
            _Entry(kind, tuple(details), number, children)
            for (kind, *details), number, *children in form
        ]
        self.uses = Counter([entry.number for entry in self.entries if entry.kind == ATOM])
        self.instructions: list[Instruction] = []
        self.next_source = len(self.uses)
        self.sources: dict[Instruction, int] = {}
        self.results: dict[int, _Operand] = {}  # R of each quantifier
        self.free: list[Names] = []
        for kind, details, _, children in self.entries:
            names = details[0] if kind == ATOM else self._variables_of(children)
            bound = details[0] if kind in (FORALL, EXISTS) else ()
            self.free.append(tuple(dict.fromkeys([name for name in names if name not in bound])))

    def _variables_of(self, places: list[int]) -> Names:
        return tuple(dict.fromkeys([name for place in places for name in self.free[place]]))

    def run(self) -> tuple[Instruction, ...]:
        root = len(self.entries) - 1
        top, negated = root, False
        while self.entries[top].kind == connectives.NOT:
            (top,), negated = self.entries[top].children, not negated
        for place, entry in enumerate(self.entries):
            if entry.kind in (FORALL, EXISTS):
                self._quantifier(place, place == top, negated)
        if top not in self.results:
            self._stage(root, None, self.free[root], (), Reducer(), self.dtype, None, False)
        return tuple(self.instructions)

    def _quantifier(self, place: int, is_result: bool, negated: bool) -> None:
        kind, (bound, eps, reducer), exponent, children = self.entries[place]
        body, guard = children if len(children) == 2 else (children[0], None)
        # An inner quantifier hands over R itself, unrounded: 1 - R would lose a small falsity.
        complemented = is_result and negated != (kind == FORALL)
        dtype = self.dtype if is_result else arithmetic_dtype(self.dtype)
        self.results[place] = self._stage(
            body,
            guard,
            self._variables_of(children),
            bound,
            Reducer(reducer, eps, complemented),
            dtype,
            exponent,
            kind == FORALL,
        )

    def _stage(
        self,
        body: int,
        guard: int | None,
        variables: Names,
        bound: Names,
        reducer: Reducer,
        dtype: torch.dtype,
        exponent: int | None,
        of_falsity: bool,
    ) -> _Operand:
        b = Builder()
        numbers: dict[_Operand, int] = {}

        def number_of(operand: _Operand) -> int:
            if operand not in numbers:
                axes = tuple([variables.index(name) for name in operand.names])
                numbers[operand] = b.add_input(Input(axes, operand.dtype, operand.in_range))
            return numbers[operand]

        values: dict[int, Value] = {}
        for place in self._connected_below(body):
            kind, details, _, children = self.entries[place]
            if kind == ATOM:
                values[place] = b.load(number_of(self._truths(place)))
            elif kind in (FORALL, EXISTS):
                root = b.load(number_of(self.results[place]))
                values[place] = b.complement(root) if kind == FORALL else root
            else:
                operands = [values[child] for child in children]
                values[place] = connectives.CONNECTIVES[kind](b, *operands, *details)
        mask = None if guard is None else number_of(self._atom(guard, torch.bool))
        result = b.complement(values[body]) if of_falsity else values[body]
        steps, (result,) = pruned(b.steps, [result])

        free = tuple([name for name in variables if name not in bound])
        output = Output(result, tuple([variables.index(name) for name in free]), dtype)
        working = aggregators.working_dtype(reducer.kind, self.dtype, self.device)
        program = Program(len(variables), working, tuple(b.inputs), steps, (output,), reducer, mask)
        sources = tuple([operand.source for operand in numbers])
        source = self._add(Stage(program, sources, variables, exponent))
        return _Operand(source, free, dtype, all(spec.in_range for spec in b.inputs))

    def _connected_below(self, top: int) -> list[int]:
        """Children first, down to the atoms and the inner quantifiers."""
        reached = {top}
        for place in range(top, -1, -1):
            if place in reached and self.entries[place].kind in connectives.CONNECTIVES:
                reached.update(self.entries[place].children)
        return sorted(reached)

    def _truths(self, place: int) -> _Operand:
        _, (_, dtype, _), tensor, _ = self.entries[place]
        arithmetic = arithmetic_dtype(self.dtype)
        # Kernels read half types as they are, but several gradients would each be rounded.
        is_half = dtype in (torch.float16, torch.bfloat16)
        keeps = is_half and arithmetic == torch.float32 and self.uses[tensor] == 1
        return self._atom(place, dtype if keeps else arithmetic)

    def _atom(self, place: int, dtype: torch.dtype) -> _Operand:
        _, (own_names, own_dtype, in_range), source, _ = self.entries[place]
        if dtype != own_dtype:
            source = self._add(Conversion(source, dtype))
        names = list(own_names)
        for name in self.free[place]:
            while names.count(name) > 1:
                first = names.index(name)
                second = names.index(name, first + 1)
                source = self._add(Diagonal(source, (first - len(names), second - len(names))))
                names = [*names[:first], *names[first + 1 : second], *names[second + 1 :], name]
        return _Operand(source, tuple(names), dtype, in_range)

    def _add(self, instruction: Instruction) -> int:
        """The source of what it makes. A conversion or a diagonal is made once."""
        if not isinstance(instruction, Stage):
            if instruction in self.sources:
                return self.sources[instruction]
            self.sources[instruction] = self.next_source
        self.instructions.append(instruction)
        self.next_source += 1
        return self.next_source - 1


@modes.remembered
def lower(form: Form, dtype: torch.dtype, device: torch.device) -> tuple[Instruction, ...]:
    """The last instruction makes the formula's value, of this dtype."""
    return _Lowering(form, dtype, device).run()
