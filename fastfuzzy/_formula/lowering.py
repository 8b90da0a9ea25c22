"""Turns a formula into programs: one for each quantifier, and one for any connectives above them.

A formula is first flattened into its *form*, which holds no tensors, sizes or p. A rule that is
built anew at each training step has the same form each time, and so is lowered once.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._formula import tree
from fastfuzzy._formula.tree import (
    ATOM,
    EXISTS,
    FORALL,
    OWN,
    Atom,
    Node,
    Own,
    OwnConnective,
    Quantified,
)
from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.program import Axes, Input, Output, Program, Reducer, Value, arithmetic_dtype
from fastfuzzy._logic import aggregators, connectives
from fastfuzzy._runtime import modes

# For each distinct subformula: its label, the number of its tensor or parameter, and its children's
# places.
Form = tuple[tuple[Any, ...], ...]
Names = tuple[str, ...]


class Flattened(NamedTuple):
    form: Form
    tensors: list[Tensor]
    parameters: list[Any]  # each is a p, or an operator of the user's own


def flatten(root: Node) -> Flattened:
    """Equal tensors get one number and equal subformulas one place, however often they occur."""
    tensors: dict[Tensor, int] = {}
    parameters: dict[float | Tensor | Own, int] = {}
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
            number = None
            if type(node) is Quantified:
                number = parameters.setdefault(node.p, len(parameters))
            elif type(node) is OwnConnective:
                number = parameters.setdefault(node.own, len(parameters))
            entry = node.label, number, *[places[child] for child in node.children]
        places[node] = entries.setdefault(entry, len(entries))
    return Flattened(tuple(entries), list(tensors), list(parameters))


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


class OwnCall(NamedTuple):
    """The user's operator, which gets its operands on the whole grid. A guard comes last."""

    operator: int
    sources: tuple[int, ...]
    axes: tuple[Axes, ...]  # of each source
    variables: Names  # the grid's
    reduced: tuple[int, ...]  # none for a connective
    empty: float
    dtype: torch.dtype


# Each makes one more tensor. A source counts the formula's tensors first, and then those made.
Instruction = Conversion | Diagonal | Stage | OwnCall


class _Operand(NamedTuple):
    """A tensor that programs can read."""

    source: int
    names: Names
    dtype: torch.dtype
    in_range: bool


class _Grid:
    """A stage that is being written."""

    def __init__(self, variables: Names) -> None:
        self.variables, self.b = variables, Builder()
        self.numbers: dict[_Operand, int] = {}

    def number_of(self, operand: _Operand) -> int:
        if operand not in self.numbers:
            axes = tuple([self.variables.index(name) for name in operand.names])
            self.numbers[operand] = self.b.add_input(Input(axes, operand.dtype, operand.in_range))
        return self.numbers[operand]


class _Entry(NamedTuple):
    """One subformula of a form. tree.py says what the details of each kind's label are."""

    kind: str
    details: tuple[Any, ...]
    number: int  # of its tensor or parameter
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
        self.results: dict[int, _Operand] = {}  # of each quantifier, and each call of the user's
        self.falsities: set[int] = set()  # those among them that are stored as 1 - their truth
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
        for place, (kind, details, *_) in enumerate(self.entries):
            is_quantifier = kind in (FORALL, EXISTS)
            if kind == OWN or (is_quantifier and OWN in details):
                self._own_call(place, place == root)
                if place == root:
                    return tuple(self.instructions)
            elif is_quantifier:
                self._quantifier(place, place == top, negated)
                if place == top:
                    return tuple(self.instructions)
        self._stored(root, self.dtype)
        return tuple(self.instructions)

    def _quantifier(self, place: int, is_result: bool, negated: bool) -> None:
        kind, (_, eps, reducer_kind, of_errors), exponent, children = self.entries[place]
        body, *guard = children
        grid = _Grid(self._variables_of(children))
        truth, empty = self._truth(grid, body), float(kind == FORALL)
        value, reducer = aggregators.reduction(grid.b, truth, reducer_kind, of_errors, eps, empty)
        # An inner mean of errors hands over its root itself: 1 - that would lose a small falsity.
        if negated if is_result else of_errors:
            reducer = aggregators.negated(reducer)
            self.falsities.add(place)
        mask = grid.number_of(self._atom(guard[0], torch.bool)) if guard else None
        dtype = self.dtype if is_result else arithmetic_dtype(self.dtype)
        self.results[place] = self._stage(grid, value, place, dtype, reducer, mask, exponent)

    def _own_call(self, place: int, is_result: bool) -> None:
        kind, _, operator, children = self.entries[place]
        variables, arithmetic = self._variables_of(children), arithmetic_dtype(self.dtype)
        truths, guards = (children, []) if kind == OWN else (children[:1], children[1:])
        operands = [self._stored(child, arithmetic) for child in truths]
        operands += [self._atom(guard, torch.bool) for guard in guards]
        call = OwnCall(
            operator,
            tuple([operand.source for operand in operands]),
            tuple([tuple(map(variables.index, operand.names)) for operand in operands]),
            variables,
            tuple([axis for axis, name in enumerate(variables) if name not in self.free[place]]),
            float(kind == FORALL),
            self.dtype if is_result else arithmetic,
        )
        self.results[place] = _Operand(self._add(call), self.free[place], call.dtype, False)

    def _stored(self, place: int, dtype: torch.dtype) -> _Operand:
        grid = _Grid(self.free[place])
        return self._stage(grid, self._truth(grid, place), place, dtype, Reducer())

    def _truth(self, grid: _Grid, top: int) -> Value:
        b = grid.b
        values: dict[int, Value] = {}
        for place in self._connected_below(top):
            kind, details, _, children = self.entries[place]
            if kind == ATOM:
                values[place] = b.load(grid.number_of(self._truths(place)))
            elif place in self.results:
                stored = b.load(grid.number_of(self.results[place]))
                values[place] = b.complement(stored) if place in self.falsities else stored
            else:
                operands = [values[child] for child in children]
                values[place] = connectives.CONNECTIVES[kind].write(b, *operands, *details)
        return values[top]

    def _stage(
        self,
        grid: _Grid,
        value: Value,
        place: int,
        dtype: torch.dtype,
        reducer: Reducer,
        mask: int | None = None,
        exponent: int | None = None,
    ) -> _Operand:
        """Reduces a value to the free variables of the subformula at this place."""
        variables, inputs, free = grid.variables, tuple(grid.b.inputs), self.free[place]
        steps, (value,) = pruned(grid.b.steps, [value])
        output = Output(value, tuple([variables.index(name) for name in free]), dtype)
        working = arithmetic_dtype(self.dtype)
        program = Program(len(variables), working, inputs, steps, (output,), reducer, mask)
        sources = tuple([operand.source for operand in grid.numbers])
        source = self._add(Stage(program, sources, variables, exponent))
        return _Operand(source, free, dtype, all(spec.in_range for spec in inputs))

    def _connected_below(self, top: int) -> list[int]:
        """Children first, down to the atoms and the stored results."""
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
        if isinstance(instruction, (Conversion, Diagonal)):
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
