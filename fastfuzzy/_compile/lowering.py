"""Turns a form into programs: one for each quantifier, and one for any connectives above them."""

from collections.abc import Sequence
from typing import Any

import torch

from fastfuzzy._compile import plumbing
from fastfuzzy._compile.grids import Grid, Operand
from fastfuzzy._compile.guards import Guard, Listing
from fastfuzzy._compile.instructions import (
    ClauseFold,
    ClauseQuantifier,
    Conversion,
    Instruction,
    Join,
    OwnCall,
    ShardedStage,
    Stage,
    Take,
    View,
)
from fastfuzzy._compile.operands import Operands
from fastfuzzy._compile.rewrites.ordering import listed
from fastfuzzy._compile.scopes import Context, Scopes
from fastfuzzy._ir import domain
from fastfuzzy._ir.builder import pruned
from fastfuzzy._ir.domain import Domain, Expression, Names
from fastfuzzy._ir.program import (
    COUNT,
    EXP_OF_MEAN,
    LOG_SUM,
    MAX_AXES,
    MAXIMUM,
    MINIMUM,
    PEAK,
    POWER_MEAN,
    TALLY,
    Output,
    Program,
    Reducer,
    Tally,
    Value,
    arithmetic_dtype,
)
from fastfuzzy._logic import aggregators, connectives, labels
from fastfuzzy._logic.aggregators import SUM_OF_TRUTHS
from fastfuzzy._logic.form import Form
from fastfuzzy._logic.windows import Cut

_ATOMS = (labels.Atom, labels.Picked)


class Lowering:
    def __init__(self, form: Form, bindings: int, dtype: torch.dtype, listing: Listing) -> None:
        self.form, self.dtype, self.arithmetic = form, dtype, arithmetic_dtype(dtype)
        self.scopes = Scopes(form, listing)
        self.operands = Operands(form, self.scopes.guards, bindings, self.arithmetic)
        self.operands.work_out_deep_guards()
        self.results: dict[tuple[int, Context], list[Operand]] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}

    def values_of(self, wanted: Sequence[int]) -> list[Operand]:
        """The truths of these subformulas, of the final dtype, and all that is stored below."""
        # A result that nothing else reads is written as such a value straight away.
        direct = {}
        for place in wanted:
            top, is_negated, is_shared = self.under_negations(place)
            if not (is_shared or (is_negated and self._is_a_sum(top))):
                direct[top] = place, is_negated
        values: dict[int, Operand] = {}
        for place, (label, _, _, _) in enumerate(self.form):
            for context in self.scopes.contexts[place] if self.scopes.is_stored[place] else ():
                final, is_negated = direct.get(place, (None, False))
                if labels.is_pass(label):
                    found, final = [self._pass(place, context)], None
                elif self.scopes.is_fused_quantifier(place):
                    found = self._quantifier(place, context, final is not None, is_negated)
                elif isinstance(label, labels.Quantified) and label.counting is not None:
                    found, final = self._counted(place), None
                elif isinstance(label, labels.Several) and self._is_a_vector(place):
                    found, final = [self._joined(place)], None
                elif isinstance(label, labels.Clausal) and label.disjunction.is_traced:
                    found, final = [self._folded(place)], None
                elif isinstance(label, (labels.Quantified, labels.OwnConnected)):
                    final = final if final == place else None
                    found = [self._own_call(place, final is not None)]
                elif isinstance(label, labels.Clausal):
                    found, final = self._clauses(place), None
                elif isinstance(label, labels.Connected):
                    found, final = self._shared_connectives(place), None
                else:
                    continue
                self.results[place, context] = found
                if final is not None:
                    values[final] = found[0]
        return [values[p] if p in values else self.stored(p, self.dtype) for p in wanted]

    def _is_a_sum(self, place: int) -> bool:
        """Its reducer cannot negate it."""
        label = self.form[place].label
        aggregator = label.aggregator if isinstance(label, labels.Quantified) else None
        return aggregator is not None and aggregator.reducer == SUM_OF_TRUTHS

    def _is_a_vector(self, several: int) -> bool:
        """Whether rules are read as any subformula is. Otherwise the routine joins them."""
        return several != len(self.form) - 1 and not isinstance(self.form[-1].label, labels.Total)

    def under_negations(self, place: int) -> tuple[int, bool, bool]:
        """What stands there, whether it is negated, and whether anything else reads it."""
        parents = self.scopes.parents
        top, is_negated, is_shared = place, False, parents[place] > 1
        while self.form[top].label == labels.NEGATION and self.scopes.is_inline(top):
            (top,), is_negated = self.form[top].children, not is_negated
            is_shared = is_shared or parents[top] > 1
        return top, is_negated, is_shared

    def _quantifier(
        self, place: int, context: Context, is_final: bool, is_negated: bool
    ) -> list[Operand]:
        label, children, bindings, free = self.form[place]
        assert isinstance(label, labels.Quantified)
        assert label.aggregator is not None
        clausal = self._clauses_under(place)
        clauses = [] if clausal is None else self._clause_stages(clausal)
        if clausal is None:
            grid, truth = self._guarded_body(place, context)
        else:  # the clauses are never stored, so the sources of their results mean nothing
            self.results[clausal, None] = [
                self._operand_of(stage, -1 - number) for number, stage in enumerate(clauses)
            ]
            grid = Grid(self.scopes.variables_of(children))
            truth = self.truth(grid, children[0])
            grid.mask = grid.number_of(self._dense_guard(place)) if children[1:] else None
        value, reducer = aggregators.reduction(
            grid.b, truth, label.aggregator, float(label.is_universal)
        )
        # An inner mean of errors hands over its root itself: 1 - that would lose a small falsity.
        is_falsity = is_negated if is_final else label.aggregator.of_errors
        reducer = aggregators.negated(reducer) if is_falsity else reducer
        dtype = self.dtype if is_final else self.arithmetic
        names = self._cover(grid, place, context, free)
        stage = self.stage(grid, [value], names, dtype, reducer, bindings, label.bound, True)
        work: Instruction = stage
        if label.ranks is not None:
            work = ShardedStage(stage.sources, stage, label.ranks)
        elif clausal is not None:
            of_the_body = reducer.kind == EXP_OF_MEAN or value == truth
            _, is_opposite, _ = self.under_negations(children[0])
            work = self._as_one(clausal, clauses, stage, of_the_body != is_opposite)
        return [self._operand_of(stage, self.operands.add(work), is_falsity)]

    def _pass(self, place: int, context: Context) -> Operand:
        """A peak or several sums are never planned, so that they find the same values."""
        label, (body, *_), bindings, free = self.form[place]
        assert isinstance(label, labels.Quantified)
        assert label.aggregator is not None
        grid, value = self._guarded_body(place, context)
        choice, operands, _, _ = self.form[body]
        is_one_of = isinstance(choice, labels.Connected) and choice.kind == connectives.ONE_OF
        which = int(choice.parameters[0]) if is_one_of else 0  # type: ignore[union-attr]
        kind, values, reducer = label.aggregator.reducer, [value], Reducer()
        if kind == PEAK:
            values, reducer = (
                [value if is_one_of else grid.b("detach", value)],
                Reducer(MAXIMUM, empty=0.0),
            )
        elif kind == LOG_SUM:
            reducer = Reducer(LOG_SUM)
        elif is_one_of:
            values = [self.truth(grid, each) for each in operands]
        names, is_planned = self._cover(grid, place, context, free), kind != PEAK and not is_one_of
        stage = self.stage(
            grid, values, names, self.arithmetic, reducer, bindings, label.bound, is_planned
        )
        if not (is_one_of and kind == PEAK):
            return self._operand_of(stage, self.operands.add(stage, len(values)) + which)
        source = self.operands.add(Stage(*stage._replace(keeps_state=True)), 2)
        if which:  # the ties are a plane of the state
            window = Cut(None, COUNT), *[Cut(dim) for dim in range(len(names))]
            source = self.operands.add(View((source + 1,), window))
        return self._operand_of(stage, source)

    def _clauses_under(self, place: int) -> int | None:
        """The place of clauses that are this quantifier's whole body, and that it alone reads."""
        if not self.scopes.is_fused_quantifier(place) or self.scopes.contexts[place] != [None]:
            return None
        if self.scopes.is_sharded(place) or labels.is_pass(self.form[place].label):
            return None
        if self._is_a_sum(place):
            return None
        children = self.form[place].children
        body, _, is_shared = self.under_negations(children[0])
        label, _, _, variables = self.form[body]
        if not isinstance(label, labels.Clausal) or label.negation.kind != labels.NEGATION.kind:
            return None
        if label.disjunction.is_traced:
            return None
        has_no_others = len(self.scopes.variables_of(children)) == len(variables)
        return body if has_no_others and not is_shared else None

    def _as_one(
        self, clausal: int, clauses: list[Stage], quantifier: Stage, of_truths: bool
    ) -> ClauseQuantifier:
        label, (_, literals), _, _ = self.form[clausal]
        assert isinstance(label, labels.Clausal)
        clause, of_labels, *_ = self.form[literals].variables
        sources = *clauses[0].sources, *[source for source in quantifier.sources if source >= 0]
        return ClauseQuantifier(
            sources, tuple(clauses), quantifier, label.disjunction, of_truths, of_labels, clause
        )

    def _only_errors_are_read(self, place: int) -> bool:
        """Whether all that reads a subformula is a p-mean of its errors."""

        def takes_errors(label: labels.Label) -> bool:
            mean = label.aggregator if isinstance(label, labels.Quantified) else None
            return mean is not None and mean.reducer == POWER_MEAN and mean.of_errors

        readers = [each.label for each in self.form if place in each.children]
        return len(readers) > 0 and all(map(takes_errors, readers))

    def least(self, place: int) -> list[int]:
        """The least truth at each of the guard's tuples and kept variables, and any such tuples."""
        label = self.form[place].label
        assert isinstance(label, labels.Least)
        grid, truth = self._guarded_body(place, None)
        names = self._cover(
            grid, place, grid.guard and self.scopes.numbered(grid.guard), label.kept
        )
        reducer = Reducer(MINIMUM, empty=connectives.NO_GROUNDING)
        results = [self.operands.add(self.stage(grid, [truth], names, self.arithmetic, reducer))]
        if grid.guard is not None:
            results.append(self.operands.on_tuples(plumbing.columns, grid.guard))
        return results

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

    def _clauses(self, place: int) -> list[Operand]:
        waits = any(self._clauses_under(other) == place for other in range(place, len(self.form)))
        stages = [] if waits else self._clause_stages(place)
        return [self._operand_of(stage, self.operands.add(stage)) for stage in stages]

    def _clause_stages(self, place: int) -> list[Stage]:
        label, (table, literals), scalars, names = self.form[place]
        assert isinstance(label, labels.Clausal)
        disjunction, negation, sides = label.disjunction, label.negation, self.sides(table)
        assert disjunction.connective.fold is not None
        clause, _, negated, _ = [
            self.operands.leaf(each, torch.bool) for each in self.form[literals].children
        ]
        tuples = Expression(domain.DISTINCT, self.form[literals].variables, (), literals)
        grid = Grid(self.scopes.variables_of([place, table]), tuples)
        truth, is_negated = grid.load_sides(sides), grid.load(negated)
        opposite = self._written(grid, negation, [truth], scalars)
        reductions = disjunction.connective.fold.reductions(
            grid.b,
            grid.b("select", is_negated, opposite, truth),
            self._only_errors_are_read(place),
            *disjunction.parameters,
        )
        grid.number_of(clause)
        bound = (self.form[literals].variables[1],)
        return [
            self.stage(grid, [value], names, self.arithmetic, reducer, (), bound)
            for value, reducer in reductions
        ]

    def _folded(self, place: int) -> Operand:
        label, (table, literals), bindings, free = self.form[place]
        assert isinstance(label, labels.Clausal)
        either, count = label.disjunction, labels.slots_of(label.disjunction)
        grid = Grid(names := self.form[table].variables)
        truth = self.truth(grid, table)
        negation = self._written(grid, label.negation, [truth], bindings[count:])
        sides = self.store(grid, [truth, negation], names, self.arithmetic)
        scalars = [self.operands.scalar(binding) for binding in bindings[:count]]
        program = connectives.connective_program(
            either.kind, either.parameters, self.arithmetic, (len(names), len(names)), count
        )
        sources = tuple([each.source for each in (self.operands.index(literals), *sides, *scalars)])
        work = ClauseFold(sources, program, names.index(self.form[literals].variables[1]))
        return Operand(self.operands.add(work), free, self.arithmetic, sides[0].in_range)

    def _counted(self, place: int) -> list[Operand]:
        label, (body, *guards), _, free = self.form[place]
        assert isinstance(label, labels.Quantified)
        assert label.counting is not None
        comparison, number, _, _, side = label.counting
        masks, variables = [self._dense_guard(place) for _ in guards], (*free, *label.bound)
        is_whole = len(self.form[body].variables) == len(variables)
        if side is None and is_whole and self._is_leaf(body):
            tables = [self.operands.leaf(body, self.arithmetic)]
        elif side is None and not masks:
            tables = self.sides(body)
        else:  # under the mask, so that no gradient meets a NaN that it hides
            grid = Grid(variables)
            grid.mask = grid.number_of(masks[0]) if masks else None
            if side is None:
                tables = self._store_sides(grid, self.truth(grid, body), variables)
            else:
                both = [self.truth(grid, each) for each in self.form[body].children]
                tables = self.store(grid, both, variables, self.arithmetic)
        grid = Grid(variables)
        loads = [grid.load(table) for table in tables]
        grid.mask = grid.number_of(masks[0]) if masks else None
        holds = comparison == labels.AT_MOST, True, comparison == labels.AT_LEAST
        reducer = Reducer(TALLY, tally=(*Tally(number, *holds, side is not None),))
        stage = self.stage(
            grid, [loads[0], loads[-1]], free, self.arithmetic, reducer, (), label.bound
        )
        first = self.operands.add(stage, 2)
        found = [self._operand_of(stage, first + n) for n in (0, 1)]
        return found if side is None else [found[side]]

    def _joined(self, place: int) -> Operand:
        """Closed rules as a vector, in the user's order."""
        label, rules, _, names = self.form[place]
        assert isinstance(label, labels.Several)
        pieces = [self.stored(rule, self.arithmetic).source for rule in rules]
        source = self.operands.add(Join(tuple(pieces), 1))
        if label.positions != tuple(sorted(label.positions)):
            index = self.operands.constant(label.positions, torch.int64)
            source = self.operands.add(Take((source, index)))
        return Operand(source, names, self.arithmetic, False)

    def _own_call(self, place: int, is_final: bool) -> Operand:
        label, children, (operator,), free = self.form[place]
        variables = self.scopes.variables_of(children)
        truths = children if isinstance(label, labels.OwnConnected) else children[:1]
        operands = [self.stored(child, self.arithmetic) for child in truths]
        operands += [self._dense_guard(place)] if len(children) > len(truths) else []
        call = OwnCall(
            (operator, *[operand.source for operand in operands]),
            tuple([tuple(map(variables.index, operand.names)) for operand in operands]),
            variables,
            tuple([axis for axis, name in enumerate(variables) if name not in free]),
            float(isinstance(label, labels.Quantified) and label.is_universal),
            self.dtype if is_final else self.arithmetic,
        )
        return Operand(self.operands.add(call), free, call.dtype, False)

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
                f"at once ({listed(own)}). Only a sum or a maximum takes more, a few at a time"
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
