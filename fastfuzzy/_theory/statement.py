"""A theory's rules, read against the inputs of one call and joined into one node."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import modes
from fastfuzzy._compile.routines import Subject
from fastfuzzy._formula import bound, evaluate, logarithm, logics, quantifiers
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._formula.weights import check_weights
from fastfuzzy._ir.program import widest_dtype
from fastfuzzy._logic import labels
from fastfuzzy._logic.nodes import Node
from fastfuzzy._runtime.machines import constant
from fastfuzzy._sparse import operators
from fastfuzzy._theory import reading
from fastfuzzy._theory.book import Book, Checking
from fastfuzzy._theory.inputs import Inputs, Unpacked
from fastfuzzy._theory.scope import World
from fastfuzzy._theory.soundness import check_table, raise_any


class Rules:
    def __init__(self, book: Book, inputs: Inputs) -> None:
        self.book, self.given = book, Unpacked(book, inputs)
        given, is_checked = self.given, book.check and modes.seems_eager()
        self.world = World(given.symbols, given.device, is_checked, book.only_weights)
        self.readings = [
            reading.read(rule, self.world, given.choices, book.free) for rule in book.rules
        ]
        self.faults = [fault for each in self.readings for fault in each.faults]
        self.formulas = [each.formula for each in self.readings]
        if given.meanings:
            self.formulas = [
                logics.read_in(each, given.meanings, tuple(given.operators))
                for each in self.formulas
            ]
        self.tables = given.tables if is_checked else []

    def total(self, checking: Checking) -> Bound:
        given, numbers, rules = self.given, self.book.weights, self.formulas
        if checking == Checking.EXACT:  # no error may be raised, as in a CUDA graph
            rules = [each.poisoned(rule) for each, rule in zip(self.readings, rules, strict=True)]
        weights: Any = given.weights or numbers
        if weights is not None and given.total.aggregator is None:
            raise ValueError("weights need one of the stock aggregators, not one of your own")
        takes_numbers = quantifiers.takes_numbers(given.total) and not given.wants_the_logarithm
        if numbers is not None and not takes_numbers:
            weights = Binding(constant(numbers, widest_dtype(given.device), given.device))
        if given.wants_the_logarithm:
            return logarithm.of_rules(bound.over(labels.Several(), rules), given.total, weights)
        faults = [
            fault.anywhere if checking == Checking.HOPEFUL else fault.formula
            for fault in (self.faults if checking != Checking.NONE else ())
        ]
        return quantifiers.total(bound.over(labels.Several(), rules), given.total, weights, faults)

    def name_the_cause(self) -> None:
        """Of a check that has failed. It raises, if there is one."""
        for name, table in self.tables:
            check_table(name, table.value)
        if self.given.weights is not None:
            check_weights(self.book.keys, self.given.weights.value.tolist())
        raise_any(self.faults)


class Statement(NamedTuple):
    """It holds none of the call's tensors, and serves others whose sizes are much the same."""

    node: Node
    numbers: tuple[int, ...]
    bindings: int
    verified: tuple[int, ...] | None
    device: torch.device
    constants: Sequence[Tensor | int]  # an int stands for an extent that is as long as that axis
    parameters: tuple[Any, ...]  # which follow the call's own
    # Axes are counted through all the tensors. Each has the least and the greatest size allowed.
    limits: Sequence[tuple[int, int, float]]

    def serves(self, sizes: Sequence[int]) -> bool:
        return all(least <= sizes[axis] <= greatest for axis, least, greatest in self.limits)

    def constants_for(self, sizes: Sequence[int]) -> list[Tensor]:
        return [
            operators.extent(sizes[each], self.device) if isinstance(each, int) else each
            for each in self.constants
        ]

    @property
    def has_changing_dtype(self) -> bool:
        """Whether that of its results depends on autocast, or on torch's default."""
        return self.node.dtype.itemsize <= 2

    def subject(self) -> Subject:
        dtype = evaluate.result_dtype(self.node, self.device)
        return Subject(self.node, self.numbers, self.bindings, dtype, self.verified)


def statement_of(
    book: Book, inputs: Inputs, sizes: Sequence[int] | None, checking: Checking
) -> Statement:
    """With no sizes it serves this call alone."""
    rules = Rules(book, inputs)
    total, given, world = rules.total(checking), rules.given, rules.world
    own = {*given.tensors, *given.parameters}
    others = [binding for binding in dict.fromkeys(total.bindings) if binding not in own]
    constants = [binding for binding in others if isinstance(binding.value, Tensor)]
    numbers = {each: n for n, each in enumerate([*given.tensors, *constants, *given.parameters])}
    first, parameters = len(numbers), {}  # type: ignore[var-annotated]
    for binding in others:
        if binding not in numbers:
            numbers[binding] = parameters.setdefault(binding.value, first + len(parameters))

    verified = None
    is_wanted = checking != Checking.NONE and (book.check or given.device.type == "cpu")
    if is_wanted and modes.seems_eager():
        verified = tuple([numbers[table] for _, table in rules.tables])
    axes: dict[Binding, int] = {}
    limits: list[tuple[int, int, float]] = []
    if sizes is not None:
        axes = {b: sizes.index(s.number) for s, b in world.extents.items() if s.is_of_an_axis}
        limits += [
            (sizes.index(size), least, math.inf) for size, least in world.least_sizes.items()
        ]
        limits += [(sizes.index(size), size, size) for size in world.exact_sizes]
    return Statement(
        total.node,
        tuple([numbers[binding] for binding in total.bindings]),
        first + len(parameters),
        verified,
        given.device,
        [axes.get(binding, binding.value) for binding in constants],
        tuple(parameters),
        limits,
    )
