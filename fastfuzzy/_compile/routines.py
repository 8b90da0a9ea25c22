"""The routine for a whole node: one formula, several rules, or their aggregate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from fastfuzzy._base import caches
from fastfuzzy._compile import grouping, rewrites, stacking, weighting
from fastfuzzy._compile.grids import Grid, Operand
from fastfuzzy._compile.guards import Listing
from fastfuzzy._compile.instructions import (
    Computed,
    Join,
    OwnCall,
    Routine,
    RuleOrder,
    Take,
    Verify,
)
from fastfuzzy._compile.lowering import Lowering
from fastfuzzy._compile.sizes import Shapes
from fastfuzzy._ir.program import Reducer, Value
from fastfuzzy._logic import aggregators, clauses, labels
from fastfuzzy._logic.aggregators import PRODUCT
from fastfuzzy._logic.form import flatten
from fastfuzzy._logic.labels import RULE
from fastfuzzy._logic.nodes import Node


class Subject(NamedTuple):
    """What is to be computed, apart from the values of its bindings."""

    node: Node
    numbers: tuple[int, ...]  # of the binding in each slot. Tensors come first
    bindings: int  # how many there are
    dtype: torch.dtype  # of the results
    verified: tuple[int, ...] | None = None  # tensors to check, along with any faults and weights
    strategy: str | None = None  # tests force each one


_routines: caches.Table[Routine] = caches.Table(2**16)


def routine_for(subject: Subject, listing: Listing, shapes: Shapes | None) -> Routine:
    """Only if the shapes are known are rules stacked, and variables eliminated by their sizes."""
    if is_dynamo_compiling():
        return _lowered(subject, listing, shapes)
    key = subject, listing, shapes
    if (routine := _routines.get(key)) is None:
        routine = _lowered(subject, listing, shapes)
        _routines.keep(key, routine, routine.weight + len(subject.numbers))
    return routine


def _lowered(subject: Subject, listing: Listing, shapes: Shapes | None) -> Routine:
    form, groups = flatten(subject.node, subject.numbers), []
    for several in [n for n, each in enumerate(form) if isinstance(each.label, labels.Several)]:
        groups = [[number] for number in range(len(form[several].children))]
        # Stacking goes by sizes, and ranks whose shards differ must exchange in the same order.
        if shapes is not None and not subject.node.is_sharded:
            form, groups = stacking.stacked(form, several, shapes)
    form, notes, has_eliminated = rewrites.rewritten(form, listing, shapes)
    lowering = Lowering(form, subject.bindings, subject.dtype, listing)
    root, operands, order = form[-1], lowering.operands, None
    if isinstance(root.label, labels.Total):
        total = _Total(lowering, groups)
        results, order = total.results(), total.order
        if subject.verified is not None:
            operands.add(Verify((*operands.covering(subject.verified), *total.alarms())), 0)
    elif isinstance(root.label, labels.Several):
        results = [each.source for each in lowering.values_of(root.children)]
        order = _order(groups, [False] * len(groups))
    elif isinstance(root.label, labels.Least):
        lowering.values_of([])
        results = lowering.least(len(form) - 1)
    else:
        results = [lowering.values_of([len(form) - 1])[0].source]
    routine = Routine(tuple(operands.instructions), tuple(results), order, notes)
    return grouping.grouped(routine, operands.made) if has_eliminated else routine


def _order(groups: list[list[int]], is_falsity: list[bool]) -> RuleOrder:
    pairs = zip(groups, is_falsity, strict=True)
    sides = tuple([side for group, side in pairs for _ in group])
    return RuleOrder(stacking.positions_in(groups), sides)


class _Total:
    """Its results are the truth, the falsity, and any rules' own results in one vector."""

    def __init__(self, lowering: Lowering, groups: list[list[int]]) -> None:
        self.lowering, self.operands = lowering, lowering.operands
        label, (rules, *self.faults), self.bindings, _ = lowering.form[-1]
        assert isinstance(label, labels.Total)
        self.label, self.order = label, None
        self.falsities: list[Operand] = []  # beside the vector, if both sides are needed
        lowering.values_of([])
        if not groups:
            self.vector = self.operands.truths(rules)
            return
        if label.aggregator and label.aggregator.reducer == PRODUCT and not label.binds_weights:
            self._join_both_sides(lowering.form[rules].children, groups)
            return
        pieces = [self._exact_side(rule) for rule in lowering.form[rules].children]
        joined = self.operands.add(Join(tuple([piece.source for piece in pieces]), 1))
        self.vector = Operand(joined, (RULE,), lowering.arithmetic, False)
        self.order = _order(groups, [piece.is_falsity for piece in pieces])
        if label.aggregator is None or label.binds_weights:  # these need the user's order
            positions, is_falsity = self.order
            index = self.operands.constant(positions, torch.int64)
            taken = self.operands.add(Take((joined, index)))
            self.vector = Operand(taken, (RULE,), lowering.arithmetic, False)
            sides = tuple([is_falsity[position] for position in positions])
            self.order = RuleOrder(tuple(range(len(positions))), sides)

    def _join_both_sides(self, rules: Sequence[int], groups: list[list[int]]) -> None:
        """A product may be near 0 or near 1, and keeps its digits at either end."""
        lowering, pieces = self.lowering, []
        for rule in rules:
            truth = lowering.truth(grid := Grid(names := lowering.form[rule].variables), rule)
            sides = lowering.store(
                grid, [truth, grid.b.complement(truth)], names, lowering.arithmetic
            )
            pieces.append([side.source for side in sides])
        joined = [self.operands.add(Join(side, 1)) for side in zip(*pieces, strict=True)]
        self.vector, *self.falsities = [
            Operand(s, (RULE,), lowering.arithmetic, False) for s in joined
        ]
        self.order = _order(groups, [False] * len(groups))

    def _exact_side(self, rule: int) -> Operand:
        """Its truth or its falsity: whichever has more digits, or else is aggregated."""
        lowering = self.lowering
        top, is_negated, _ = lowering.under_negations(rule)
        if lowering.scopes.is_fused_quantifier(top):
            ((source, names, dtype, in_range, is_falsity),) = lowering.results[top, None]
            return Operand(source, names, dtype, in_range, is_falsity != is_negated)
        grid = Grid(names := lowering.form[rule].variables)
        truth = lowering.truth(grid, rule)
        falsity = grid.b.complement(truth)
        of_errors = self.label.aggregator is not None and self.label.aggregator.of_errors
        is_falsity = not grid.is_plain_complement(falsity, truth) and (
            of_errors or grid.is_plain_complement(truth, falsity)
        )
        value = falsity if is_falsity else truth
        (stored,) = lowering.store(grid, [value], names, lowering.arithmetic)
        return Operand(stored.source, names, stored.dtype, False, is_falsity)

    def _truths(self, grid: Grid) -> Value:
        stored = grid.load_sides([self.vector, *self.falsities])
        is_falsity = () if self.order is None else self.order.is_falsity
        if not any(is_falsity):
            return stored
        if all(is_falsity):
            return grid.b.complement(stored)
        flags = self._along_rules(tuple(map(float, is_falsity)), self.lowering.arithmetic)
        return grid.b("select", grid.load(flags), grid.b.complement(stored), stored)

    def _along_rules(self, numbers: tuple[float, ...], dtype: torch.dtype) -> Operand:
        return Operand(self.operands.constant(numbers, dtype), (RULE,), dtype)

    def results(self) -> list[int]:
        lowering, aggregator, grid = self.lowering, self.label.aggregator, Grid((RULE,))
        truths, vector = self._truths(grid), [] if self.order is None else [self.vector.source]
        if aggregator is None:
            (stored,) = lowering.store(grid, [truths], (RULE,), lowering.arithmetic)
            sources = self.bindings[0], stored.source
            call = OwnCall(sources, ((0,),), (RULE,), (0,), 1.0, lowering.arithmetic)
            root = Operand(self.operands.add(call), (), lowering.arithmetic, False)
        elif self.label.binds_weights:
            side = grid.b.complement(truths) if aggregator.of_errors else truths
            (stored,) = lowering.store(grid, [side], (RULE,), lowering.arithmetic)
            details = aggregator, lowering.dtype
            work = Computed((stored.source, *self.bindings), weighting.weighted, details, True)
            first = self.operands.add(work, 2)
            return [first, first + 1, *vector]
        elif aggregator.reducer != PRODUCT:
            root = self._mean(grid, truths, aggregator)
        if aggregator is not None and aggregator.reducer == PRODUCT:
            grid, truth = self._product(grid, truths, aggregator.of_errors)
        else:
            truth = (grid := Grid(())).load(root)
        both = lowering.store(grid, [truth, grid.b.complement(truth)], (), lowering.dtype)
        return [*[each.source for each in both], *vector]

    def _product(self, grid: Grid, truths: Value, is_noisy_or: bool) -> tuple[Grid, Value]:
        """The whole truth, on a grid of its own."""
        events, whole = truths if is_noisy_or else grid.b.complement(truths), Grid(())
        terms = [term for term, _ in clauses.PRODUCT.reductions(grid.b, events, False, 0.0)]
        sums = self.lowering.store(grid, terms, (), self.lowering.arithmetic)
        any_holds = clauses.PRODUCT.truth(whole.b, *[whole.load(each) for each in sums])
        return whole, any_holds if is_noisy_or else whole.b.complement(any_holds)

    def _mean(self, grid: Grid, truths: Value, aggregator: aggregators.Aggregator) -> Operand:
        lowering, b = self.lowering, grid.b
        value, reducer = aggregators.reduction(b, truths, aggregator, None)
        if self.label.weights is not None:
            value = b("multiply", b("lo", value, reducer.eps), self._scales(grid))
            reducer = Reducer(reducer.kind, 0, reducer.complemented)
        reducer = aggregators.negated(reducer) if aggregator.of_errors else reducer
        stage = lowering.stage(grid, [value], (), lowering.arithmetic, reducer, self.bindings[:1])
        source = self.operands.add(stage)
        return Operand(source, (), lowering.arithmetic, False, aggregator.of_errors)

    def _scales(self, grid: Grid) -> Value:
        """A weighted p-mean is the plain one of terms times (weight / mean weight)^(1/p)."""
        given = self.label.weights or ()
        positions = range(len(given)) if self.order is None else self.order.positions
        weights = [weight for _, weight in sorted(zip(positions, given, strict=True))]
        counts = tuple([weight > 0 for weight in weights])
        mean = sum([weight / sum(counts) for weight in weights])
        logs = tuple([math.log(weight) - math.log(mean) if weight else 0.0 for weight in weights])
        if not all(counts):
            grid.mask = grid.number_of(self._along_rules(counts, torch.bool))
        loaded = grid.load(self._along_rules(logs, self.lowering.arithmetic))
        return grid.b("exp", grid.b("divide", loaded, grid.b("p")))

    def alarms(self) -> list[int]:
        """Values that lie outside [0, 1] if there is a fault, or if a weight is unsound."""
        found, lowering = [], self.lowering
        if self.faults:
            grid = Grid(())
            total, *others = [lowering.truth(grid, fault) for fault in self.faults]
            for other in others:
                total = grid.b("add", total, other)
            negative = grid.b.scaled(total, -1)
            found.append(lowering.store(grid, [negative], (), lowering.arithmetic)[0].source)
        if self.label.binds_weights:
            found.append(self.operands.add(Computed(self.bindings[1:], weighting.alarm)))
        return found
