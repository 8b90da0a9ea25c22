"""Writes subformulas and their guards onto a grid, and makes a stage of that grid."""

from collections.abc import Sequence
from typing import Any

import torch

from fastfuzzy._compile.grids import Grid, Operand
from fastfuzzy._compile.guards import Guard, Listing
from fastfuzzy._compile.instructions import (
    Conversion,
    Stage,
)
from fastfuzzy._compile.operands import Operands
from fastfuzzy._compile.rewrites.ordering import listed
from fastfuzzy._compile.scopes import Context, Scopes
from fastfuzzy._ir import domain
from fastfuzzy._ir.builder import pruned
from fastfuzzy._ir.domain import Domain, Expression, Names
from fastfuzzy._ir.program import (
    MAX_AXES,
    Output,
    Program,
    Reducer,
    Value,
    arithmetic_dtype,
)
from fastfuzzy._logic import labels
from fastfuzzy._logic.form import Form

_ATOMS = (labels.Atom, labels.Picked)


class Staging:
    def __init__(self, form: Form, bindings: int, dtype: torch.dtype, listing: Listing) -> None:
        self.form, self.dtype, self.arithmetic = form, dtype, arithmetic_dtype(dtype)
        self.scopes = Scopes(form, listing)
        self.operands = Operands(form, self.scopes.guards, bindings, self.arithmetic)
        self.operands.work_out_deep_guards()
        self.results: dict[tuple[int, Context], list[Operand]] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}

    def _guarded_body(self, place: int, context: Context) -> tuple[Grid, Value]:
        children, guard = self.form[place].children, self.scopes.guard(place, context)
        grid = Grid(self.scopes.variables_of(children), guard.tuples)
        truth = self.truth(grid, children[0])
        self._apply(guard, grid)
        return grid, truth

    def _apply(self, guard: Guard, grid: Grid) -> None:
        """Gives the grid its mask or its condition."""
        tuples, mask, computed = guard
        masks = []
        if mask is not None:
            is_inside = tuples is not None and set(mask.variables) <= set(tuples.variables)
            if not mask.spans_a_grid:
                masks = [self.operands.mask(mask)]
            elif is_inside:
                masks = [self._flags(mask, grid)]
            else:  # the kernels join the masks as they go
                grid.condition = self.operands.condition(grid, computed, joined=mask)
                return
        if len(computed) == 1 and not masks and self._is_leaf(alone := computed[0]):
            computed, masks = (), [self.operands.leaf(alone, torch.bool)]
        if computed:
            grid.condition = self.operands.condition(grid, computed, *masks)
        elif masks:
            grid.mask = grid.number_of(masks[0])

    def _dense_guard(self, place: int) -> Operand:
        """A quantifier's guard as one mask."""
        guard = self.form[place].children[1]
        tuples, computed = self.scopes.guards.conjuncts(guard)
        masks = [] if tuples is None else [self.operands.mask(tuples)]
        if not computed:
            return masks[0]
        grid = Grid(self.form[guard].variables)
        holds = grid.b("holds", self.operands.condition(grid, computed, *masks))
        return self._as_mask(grid, holds, tuple(grid.variables))

    def _flags(self, masks: Expression, reader: Grid) -> Operand:
        """Whether the masks hold, at each of the reader's tuples."""
        assert reader.guard is not None
        reader.number_by(context := self.scopes.numbered(reader.guard))
        grid = Grid((), context)
        grid.number_of(self.operands.extent(context))

        def holds(part: Expression) -> Value:
            if not part.parts:
                return grid.load(self.operands.mask(part))
            first, *others = [holds(each) for each in part.parts]
            for other in others:
                first = grid.b("and" if part.kind == domain.AND else "or", first, other, 0.0)
            return grid.b("not", first) if part.kind == domain.NOT else first

        return self._as_mask(grid, holds(masks), context.names)

    def _as_mask(self, grid: Grid, value: Value, names: Names) -> Operand:
        (numbers,) = self.store(grid, [value], names, self.arithmetic)
        flags = self.operands.add(Conversion((numbers.source,), torch.bool))
        return Operand(flags, names, torch.bool)

    def _cover(self, grid: Grid, place: int, context: Context, free: Names) -> Names:
        """The output's variables. An input of the grid must give the size of each."""
        if context is not None:
            grid.number_by(context)
            grid.number_of(self.operands.extent(context))
            free = (*context.names, *[name for name in free if name not in context.variables])
        for name in free:
            if not grid.has(name):
                extent = self.operands.extent_below(self.form[place].children[1], name)
                grid.number_of(self.operands.leaf(extent, torch.bool))
        return free

    def _membership(self, relation: int, reader: Grid) -> Operand:
        """1 at each of the reader's tuples that is in the relation."""
        members = self.scopes.guards.expression(relation)
        assert reader.guard is not None
        assert members is not None
        is_numbered = reader.guard.kind == domain.NUMBERED
        context = reader.guard if is_numbered else self.scopes.numbered(reader.guard)
        reader.number_by(context)
        grid = Grid((), domain.both(context, members))
        one = grid.load(self.operands.extent(context))
        return self.store(grid, [one], context.names, self.arithmetic)[0]

    def stored(self, place: int, dtype: torch.dtype) -> Operand:
        grid = Grid(names := self.form[place].variables)
        return self.store(grid, [self.truth(grid, place)], names, dtype)[0]

    def _is_leaf(self, place: int) -> bool:
        label, children, _, _ = self.form[place]
        if isinstance(label, (labels.Sliced, labels.Lookup)):
            return self._is_leaf(children[0])
        return isinstance(label, (*_ATOMS, *labels.RELATIONS))

    def sides(self, place: int) -> list[Operand]:
        """The stored truths, and the falsities too if they know more than 1 minus those."""
        label, children, _, names = self.form[place]
        if self._is_leaf(place):
            return [self.operands.truths(place)]
        if isinstance(label, (labels.Sliced, labels.Lookup)):
            return [self.operands.indexed(place, side) for side in self.sides(children[0])]
        if labels.is_pass(label) or (isinstance(label, labels.Quantified) and label.counting):
            return self.results[place, None]
        grid = Grid(names)
        return self._store_sides(grid, self.truth(grid, place), names)

    def _shared_connectives(self, place: int) -> list[Operand]:
        label, children, scalars, names = self.form[place]
        assert isinstance(label, labels.Connected)
        grid = Grid(names)
        operands = [self.truth(grid, child) for child in children]
        return self._store_sides(grid, self._written(grid, label, operands, scalars), names)

    def _written(
        self, grid: Grid, label: labels.Connected, operands: Sequence[Value], scalars: Sequence[int]
    ) -> Value:
        loaded = [grid.load(self.operands.scalar(binding)) for binding in scalars]
        return label.connective.write(grid.b, *operands, *loaded, *label.parameters)

    def _store_sides(self, grid: Grid, truth: Value, names: Names) -> list[Operand]:
        falsity = grid.b.complement(truth)
        values = [truth] if grid.is_plain_complement(falsity, truth) else [truth, falsity]
        return [self.store(grid, [value], names, self.arithmetic)[0] for value in values]

    def truth(self, grid: Grid, top: int) -> Value:
        values: dict[int, Value] = {}
        for place in self.scopes.inline_below(top):
            label, children, scalars, _ = self.form[place]
            if isinstance(label, labels.Connected) and self.scopes.is_inline(place):
                operands = [values[child] for child in children]
                values[place] = self._written(grid, label, operands, scalars)
            else:
                values[place] = self._load(grid, place)
        return values[top]

    def _load(self, grid: Grid, place: int) -> Value:
        label, _, _, variables = self.form[place]
        if isinstance(label, (labels.Comparison, labels.Outside)):
            return grid.b("holds", self.operands.condition(grid, [place]))
        is_on_tuples = grid.guard is not None and set(variables) <= set(grid.guard.variables)
        if isinstance(label, labels.Relation) and is_on_tuples:
            return grid.load(self._membership(place, grid))
        if not self.scopes.is_stored[place]:
            return grid.load_sides(self.sides(place))
        grid.number_by(context := self.scopes.context_of(place, grid.guard))
        results = self.results[place, context]
        if not isinstance(label, labels.Clausal) or label.disjunction.is_traced:
            return grid.load_sides(results)
        assert label.disjunction.connective.fold is not None
        return label.disjunction.connective.fold.truth(grid.b, *[grid.load(r) for r in results])

    def store(
        self, grid: Grid, values: Sequence[Value], names: Names, dtype: torch.dtype
    ) -> list[Operand]:
        stage = self.stage(grid, values, names, dtype, Reducer())
        first = self.operands.add(stage, len(values))
        return [self._operand_of(stage, first + number) for number in range(len(values))]

    def stage(
        self,
        grid: Grid,
        values: Sequence[Value],
        names: Names,
        dtype: torch.dtype,
        reducer: Reducer,
        p: tuple[int, ...] = (),
        bound: Names = (),
        is_quantifier: bool = False,
    ) -> Stage:
        """Reduces values to these variables. Equal stages share their program."""
        if len(own := [name for name in grid.variables if " " not in name]) > MAX_AXES:
            raise ValueError(
                f"one launch takes at most {MAX_AXES} variables, but this formula needs {len(own)} "
                f"at once ({listed(own)}). Only one sum or maximum over them all takes "
                "more, a few at a time"
            )
        sparse = None if grid.tuples is None else self._domain(grid, grid.tuples, names)
        steps, values = pruned(grid.b.steps, values)
        axes = tuple([grid.variables.index(name) for name in names])
        outputs = tuple([Output(value, axes, dtype) for value in values])
        fields = (
            *(len(grid.variables), self.arithmetic, tuple(grid.b.inputs), steps, outputs, reducer),
            *(grid.mask, None, sparse, tuple(grid.conditions), grid.condition),
        )
        if fields not in self._programs:
            self._programs[fields] = Program(*fields)
        sources = (*[operand.source for operand in grid.numbers], *p)
        bound = tuple([name for name in grid.variables if name in bound])
        program, is_planned = self._programs[fields], is_quantifier and len(bound) > 0
        return Stage(sources, program, len(p) > 0, tuple(grid.variables), bound, False, is_planned)

    def _operand_of(self, stage: Stage, source: int, is_falsity: bool = False) -> Operand:
        output, inputs = stage.program.outputs[0], stage.program.inputs
        names = tuple([stage.variables[axis] for axis in output.axes if axis is not None])
        in_range = all(spec.in_range for spec in inputs if spec.dtype.is_floating_point)
        return Operand(source, names, output.dtype, in_range, is_falsity)

    def _domain(self, grid: Grid, tuples: Expression, kept: Names) -> Domain:
        variables = tuples.variables
        names = tuple([n if n in variables and grid.has(n) else None for n in grid.variables])
        is_own = tuples.kind == domain.NUMBERED and tuples.names[0] in kept
        numbering = grid.variables.index(tuples.names[0]) if is_own else None
        index = self.operands.index
        expression = tuples.with_sources(lambda leaf: grid.number_of(index(leaf), True))
        return Domain(expression, names, numbering)
