"""Turns a form into programs: one for each quantifier, and one for any connectives above them."""

from collections import Counter
from typing import NamedTuple

import torch

from fastfuzzy._base import caches
from fastfuzzy._formula import form as forms
from fastfuzzy._formula.instructions import (
    Boolean,
    ClauseMean,
    Columns,
    Conversion,
    Diagonal,
    Extent,
    Instruction,
    Mask,
    OwnCall,
    Results,
    Snapshot,
    Stage,
)
from fastfuzzy._formula.scopes import Context, Listing, Scopes
from fastfuzzy._formula.tree import ATOM, CLAUSES, FORALL, LEAST, OWN, RELATION, SEVERAL
from fastfuzzy._ir import domain
from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.domain import Domain, Expression, Names
from fastfuzzy._ir.program import (
    MINIMUM,
    POWER_MEAN,
    Input,
    Output,
    Program,
    Reducer,
    Step,
    Value,
    arithmetic_dtype,
)
from fastfuzzy._logic import aggregators, clauses, connectives

NO_GROUNDING = 2.0**127  # the least truth where the guard lets nothing through


class _Operand(NamedTuple):
    """A tensor that programs can read."""

    source: int
    names: Names
    dtype: torch.dtype
    in_range: bool
    is_falsity: bool = False  # it holds 1 - the subformula's truth


class _Grid:
    """A stage that is being written."""

    def __init__(self, variables: Names, tuples: Expression | None = None) -> None:
        self.variables, self.b = list(variables), Builder()
        self.guard = self.tuples = tuples  # the second gains the numbers of inner results
        self.numbers: dict[_Operand, int] = {}

    def number_of(self, operand: _Operand, is_index: bool = False) -> int:
        operand = operand._replace(names=(), in_range=False) if is_index else operand
        if operand not in self.numbers:
            self.variables += [name for name in operand.names if name not in self.variables]
            axes = tuple([self.variables.index(name) for name in operand.names])
            spec = Input(axes, operand.dtype, operand.in_range, is_index=is_index)
            self.numbers[operand] = self.b.add_input(spec)
        return self.numbers[operand]

    def load(self, operand: _Operand) -> Value:
        stored = self.b.load(self.number_of(operand))
        return self.b.complement(stored) if operand.is_falsity else stored

    def load_pair(self, truths: _Operand, falsities: _Operand) -> Value:
        """The truth, whose complement is read from the second."""
        pair, inputs = (self.number_of(truths), self.number_of(falsities)), self.b.inputs
        for number, other in (pair, pair[::-1]):
            # Dynamo 2.11 cannot carry what `_replace` makes across a break in the graph.
            inputs[number] = Input(*inputs[number]._replace(complement=other))
        return self.load(truths)

    def number_by(self, context: Context) -> None:
        if context and self.tuples and context.names[0] not in self.tuples.variables:
            is_whole = context.parts == (self.tuples,)
            self.tuples = context if is_whole else domain.both(self.tuples, context)

    def has(self, name: str) -> bool:
        return any(name in operand.names for operand in self.numbers)


class _Lowering:
    def __init__(self, form: forms.Form, dtype: torch.dtype, listing: Listing) -> None:
        self.dtype, self.arithmetic = dtype, arithmetic_dtype(dtype)
        self.entries = forms.entries_of(form)
        self.scopes = Scopes(self.entries, listing)
        self.free = self.scopes.free
        self.uses = Counter([e.number for e in self.entries if e.kind in (ATOM, RELATION)])
        self.parents = Counter([child for entry in self.entries for child in entry.children])
        self.instructions: list[Instruction] = []
        self.sources: dict[tuple[type, Instruction], int] = {}
        self.results: dict[tuple[int, Context], list[_Operand]] = {}

    def run(self) -> tuple[Instruction, ...]:
        root = self.entries[-1]
        wanted = root.children if root.kind == SEVERAL else [len(self.entries) - 1]
        # A result that nothing else reads is written as the formula's value straight away.
        direct = dict([self._under_negations(place) for place in wanted])
        values: dict[int, int] = {}
        for place, (kind, *_) in enumerate(self.entries):
            for context in self.scopes.contexts[place] if kind != SEVERAL else ():
                final, negated = direct.get(place, (None, False))
                if kind == LEAST:
                    return self._least(place)
                if kind == CLAUSES:
                    self.results[place, context] = self._clauses(place)
                    continue
                if self.scopes.is_fused_quantifier(place):
                    result = self._quantifier(place, context, final is not None, negated)
                else:
                    final = None if final != place else final
                    result = self._own_call(place, final is not None)
                self.results[place, context] = [result]
                if final is not None:
                    values[final] = result.source
        for place in wanted:
            if place not in values:
                values[place] = self._stored(place, self.dtype).source
        if root.kind == SEVERAL:
            self._add(Results(tuple([values[place] for place in wanted])))
        return tuple(self.instructions)

    def _under_negations(self, place: int) -> tuple[int, tuple[int | None, bool]]:
        """What stands there, with this place unless others read it too, and if it is negated."""
        top, negated, is_shared = place, False, self.parents[place] > 1
        while self.entries[top].kind == connectives.NOT:
            (top,), negated = self.entries[top].children, not negated
            is_shared = is_shared or self.parents[top] > 1
        return top, (None if is_shared else place, negated)

    def _quantifier(self, place: int, context: Context, is_final: bool, negated: bool) -> _Operand:
        kind, (bound, eps, reducer_kind, of_errors), exponent, children = self.entries[place]
        grid, truth, mask = self._guarded_body(place, context)
        empty = float(kind == FORALL)
        value, reducer = aggregators.reduction(grid.b, truth, reducer_kind, of_errors, eps, empty)
        # An inner mean of errors hands over its root itself: 1 - that would lose a small falsity.
        is_falsity = negated if is_final else of_errors
        reducer = aggregators.negated(reducer) if is_falsity else reducer
        dtype = self.dtype if is_final else self.arithmetic
        names = self._cover(grid, place, context, self.free[place])
        stage = self._stage(grid, value, names, dtype, reducer, mask, exponent, bound)
        is_whole_mean = (
            of_errors and reducer.kind == POWER_MEAN and not names and len(children) == 1
        )
        work = self._with_its_clauses(stage, children[0]) if is_whole_mean else stage
        return self._result(work, names)._replace(is_falsity=is_falsity)

    def _with_its_clauses(self, mean: Stage, body: int) -> Stage | ClauseMean:
        """If its body is clauses that were the last to be lowered, it takes their stages' place."""
        (kind, details, *_), count, end = self.entries[body], len(mean.sources), self._next_source()
        are_last = mean.sources == tuple(range(end - count, end))
        if kind != CLAUSES or self.parents[body] > 1 or not are_last:
            return mean
        _, disjunction, eps, negation = details
        stages = tuple([each for each in self.instructions[-count:] if isinstance(each, Stage)])
        if negation != connectives.NOT or len(stages) < count:
            return mean
        self.instructions = self.instructions[:-count]
        return ClauseMean(stages[0].sources, stages, mean, disjunction, eps)

    def _least(self, place: int) -> tuple[Instruction, ...]:
        """The guard's tuples, if any, and the least truth at each with the kept variables."""
        _, (kept,), *_ = self.entries[place]
        grid, truth, mask = self._guarded_body(place, None)
        context = grid.guard and self.scopes.numbered(grid.guard)
        names = self._cover(grid, place, context, kept)
        stage = self._stage(
            grid, truth, names, self.arithmetic, Reducer(MINIMUM, empty=NO_GROUNDING), mask
        )
        results = [self._add(stage)]
        if grid.guard is not None:
            results.append(self._add(Columns(*self._on_sources(grid.guard))))
        self._add(Results(tuple(results)))
        return tuple(self.instructions)

    def _guarded_body(self, place: int, context: Context) -> tuple[_Grid, Value, int | None]:
        children = self.entries[place].children
        tuples, mask = self.scopes.guard(place, context)
        grid = _Grid(self.scopes.variables_of(children), tuples)
        truth = self._truth(grid, children[0])
        if mask is None:
            return grid, truth, None
        is_inside = tuples is not None and set(mask.variables) <= set(tuples.variables)
        flags = self._flags(mask, grid) if is_inside and mask.spans_a_grid else self._mask(mask)
        return grid, truth, grid.number_of(flags)

    def _flags(self, masks: Expression, reader: _Grid) -> _Operand:
        """Whether the masks hold, at each of the reader's tuples."""
        assert reader.guard is not None
        reader.number_by(context := self.scopes.numbered(reader.guard))
        grid = _Grid((), context)
        grid.number_of(self._extent(context))

        def holds(part: Expression) -> Value:
            if not part.parts:
                return grid.load(self._atom(part.source, torch.bool))
            first, *others = [holds(each) for each in part.parts]
            for other in others:
                first = grid.b("and" if part.kind == domain.AND else "or", first, other, 0.0)
            return grid.b("not", first) if part.kind == domain.NOT else first

        stage = self._stage(grid, holds(masks), context.names, self.arithmetic, Reducer())
        flags = self._add(Conversion((self._add(stage),), torch.bool))
        return _Operand(flags, context.names, torch.bool, True)

    def _cover(self, grid: _Grid, place: int, context: Context, free: Names) -> Names:
        """The output's variables. An input of the grid must give the size of each."""
        if context is not None:
            grid.number_by(context)
            grid.number_of(self._extent(context))
            free = (*context.names, *[name for name in free if name not in context.variables])
        for name in free:
            if not grid.has(name):
                guard = self.scopes.expression(self.entries[place].children[1])
                extents = [each for leaf in guard.sources for each in self.entries[leaf].children]
                grid.number_of(
                    self._atom(next(e for e in extents if self.free[e] == (name,)), torch.bool)
                )
        return free

    def _extent(self, context: Expression) -> _Operand:
        return _Operand(
            self._add(Extent(*self._on_sources(context.parts[0]))), context.names, torch.bool, True
        )

    def _membership(self, relation: int, reader: _Grid) -> _Operand:
        """1 at each of the reader's tuples that is in the relation."""
        assert reader.guard is not None
        is_numbered = reader.guard.kind == domain.NUMBERED
        context = reader.guard if is_numbered else self.scopes.numbered(reader.guard)
        reader.number_by(context)
        grid = _Grid((), domain.both(context, self.scopes.expression(relation)))
        one = grid.load(self._extent(context))
        return self._result(
            self._stage(grid, one, context.names, self.arithmetic, Reducer()), context.names
        )

    def _clauses(self, place: int) -> list[_Operand]:
        _, (_, disjunction, eps, negation), _, (table, literals) = self.entries[place]
        labels = [self._truths(table)] if self.entries[table].kind == ATOM else self._sides(table)
        clause, _, negated, _ = [
            self._atom(each, torch.bool) for each in self.entries[literals].children
        ]
        tuples = Expression(domain.DISTINCT, self.free[literals], (), literals)
        grid = _Grid(self.scopes.variables_of([place, table]), tuples)
        label = grid.load(*labels) if len(labels) == 1 else grid.load_pair(*labels)
        only_falsity = self._only_errors_are_read(place)
        reductions = clauses.reductions(
            grid.b, label, grid.load(negated), disjunction, eps, negation, only_falsity
        )
        grid.number_of(clause)
        names = self.free[place]
        stages = [
            self._stage(grid, v, names, self.arithmetic, reducer) for v, reducer in reductions
        ]
        return [self._result(stage, names) for stage in stages]

    def _only_errors_are_read(self, place: int) -> bool:
        """Whether all that reads a subformula is a p-mean of its errors."""
        readers = [entry for entry in self.entries if place in entry.children]
        return len(readers) > 0 and all(
            reader.details[2:] == (POWER_MEAN, True) for reader in readers
        )

    def _own_call(self, place: int, is_final: bool) -> _Operand:
        kind, _, operator, children = self.entries[place]
        variables, (_, mask) = self.scopes.variables_of(children), self.scopes.guard(place, None)
        truths = children if kind == OWN else children[:1]
        operands = [self._stored(child, self.arithmetic) for child in truths]
        operands += [] if mask is None else [self._mask(mask)]
        call = OwnCall(
            tuple([operand.source for operand in operands]),
            operator,
            tuple([tuple(map(variables.index, operand.names)) for operand in operands]),
            variables,
            tuple([axis for axis, name in enumerate(variables) if name not in self.free[place]]),
            float(kind == FORALL),
            self.dtype if is_final else self.arithmetic,
        )
        return _Operand(self._add(call), self.free[place], call.dtype, False)

    def _stored(self, place: int, dtype: torch.dtype) -> _Operand:
        grid = _Grid(self.free[place])
        stage = self._stage(grid, self._truth(grid, place), self.free[place], dtype, Reducer())
        return self._result(stage, self.free[place])

    def _sides(self, place: int) -> list[_Operand]:
        """The stored truths, and the falsities too if they know more than 1 minus those."""
        grid, names = _Grid(self.free[place]), self.free[place]
        truth = self._truth(grid, place)
        falsity = grid.b.complement(truth)
        values = [truth] if grid.b.steps[falsity] == Step("not", (truth,)) else [truth, falsity]
        stages = [self._stage(grid, value, names, self.arithmetic, Reducer()) for value in values]
        return [self._result(stage, names) for stage in stages]

    def _truth(self, grid: _Grid, top: int) -> Value:
        values: dict[int, Value] = {}
        for place in self.scopes.connected_below(top):
            kind, details, _, children = self.entries[place]
            if (
                kind == RELATION
                and grid.guard
                and set(self.free[place]) <= set(grid.guard.variables)
            ):
                values[place] = grid.load(self._membership(place, grid))
            elif kind in (ATOM, RELATION):
                values[place] = grid.load(self._truths(place))
            elif kind in connectives.CONNECTIVES:
                operands = [values[child] for child in children]
                values[place] = connectives.CONNECTIVES[kind].write(grid.b, *operands, *details)
            else:
                grid.number_by(context := self.scopes.context_of(place, grid.guard))
                stored = [grid.load(result) for result in self.results[place, context]]
                values[place] = (
                    clauses.truth(grid.b, stored, details[1]) if kind == CLAUSES else stored[0]
                )
        return values[top]

    def _stage(
        self,
        grid: _Grid,
        value: Value,
        names: Names,
        dtype: torch.dtype,
        reducer: Reducer,
        mask: int | None = None,
        exponent: int | None = None,
        bound: Names = (),
    ) -> Stage:
        """Reduces a value to these variables."""
        sparse = None if grid.tuples is None else self._domain(grid, grid.tuples, names)
        steps, (value,) = pruned(grid.b.steps, [value])
        output = Output(value, tuple([grid.variables.index(name) for name in names]), dtype)
        rank, inputs = len(grid.variables), tuple(grid.b.inputs)
        program = Program(
            rank, self.arithmetic, inputs, steps, (output,), reducer, mask, None, sparse
        )
        sources = tuple([operand.source for operand in grid.numbers])
        bound = tuple([name for name in grid.variables if name in bound])
        return Stage(sources, program, tuple(grid.variables), exponent, bound)

    def _result(self, work: Stage | ClauseMean, names: Names) -> _Operand:
        last = work.mean if isinstance(work, ClauseMean) else work
        truths = [spec for spec in last.program.inputs if spec.dtype.is_floating_point]
        dtype = last.program.outputs[0].dtype
        return _Operand(self._add(work), names, dtype, all(spec.in_range for spec in truths))

    def _domain(self, grid: _Grid, tuples: Expression, kept: Names) -> Domain:
        names = tuple(
            [n if n in tuples.variables and grid.has(n) else None for n in grid.variables]
        )
        is_own = tuples.kind == domain.NUMBERED and tuples.names[0] in kept
        numbering = grid.variables.index(tuples.names[0]) if is_own else None
        expression = tuples.with_sources(lambda leaf: grid.number_of(self._index(leaf), True))
        return Domain(expression, names, numbering)

    def _on_sources(self, tuples: Expression) -> tuple[tuple[int, ...], Expression]:
        sources = tuple([self._index(leaf).source for leaf in tuples.sources])
        return sources, tuples.with_sources(tuples.sources.index)

    def _index(self, place: int) -> _Operand:
        kind, _, tensor, _ = self.entries[place]
        if kind != ATOM:
            return _Operand(tensor, (), torch.int32, False)
        mask = self._atom(place, torch.bool)
        return mask._replace(source=self._add(Snapshot((mask.source,))))

    def _mask(self, guard: Expression) -> _Operand:
        if not guard.parts:
            return self._atom(guard.source, torch.bool)
        masks, variables = [self._mask(part) for part in guard.parts], guard.variables
        axes = tuple([tuple([variables.index(name) for name in mask.names]) for mask in masks])
        sources = tuple([mask.source for mask in masks])
        return _Operand(
            self._add(Boolean(sources, guard.kind, axes, len(variables))),
            variables,
            torch.bool,
            True,
        )

    def _truths(self, place: int) -> _Operand:
        kind, details, tensor, _ = self.entries[place]
        # Kernels read half types as they are, but several gradients would each be rounded.
        is_half = kind == ATOM and details[1] in (torch.float16, torch.bfloat16)
        keeps = is_half and self.arithmetic == torch.float32 and self.uses[tensor] == 1
        return self._atom(place, details[1] if keeps else self.arithmetic)

    def _atom(self, place: int, dtype: torch.dtype) -> _Operand:
        """A relation becomes its dense mask."""
        kind, details, source, extents = self.entries[place]
        if kind == RELATION:
            source = self._add(Mask((source, *[self.entries[each].number for each in extents])))
            details = [self.free[extent][0] for extent in extents], torch.bool, True
        (*names,), own_dtype, in_range = details
        if dtype != own_dtype:
            source = self._add(Conversion((source,), dtype))
        for name in self.free[place]:
            while names.count(name) > 1:
                first = names.index(name)
                second = names.index(name, first + 1)
                source = self._add(Diagonal((source,), (first - len(names), second - len(names))))
                names = [*names[:first], *names[first + 1 : second], *names[second + 1 :], name]
        return _Operand(source, tuple(names), dtype, in_range)

    def _next_source(self) -> int:
        return len(self.uses) + len(self.instructions)

    def _add(self, instruction: Instruction) -> int:
        """The source of what it makes. All but the stages and the user's calls are made once."""
        if not isinstance(instruction, (Stage, ClauseMean, OwnCall)):
            key = type(instruction), instruction
            if key in self.sources:
                return self.sources[key]
            self.sources[key] = self._next_source()
        self.instructions.append(instruction)
        return self._next_source() - 1


@caches.traceable_memo
def lower(form: forms.Form, dtype: torch.dtype, listing: Listing) -> tuple[Instruction, ...]:
    """The last instruction makes the formula's value, of this dtype."""
    return _Lowering(form, dtype, listing).run()
