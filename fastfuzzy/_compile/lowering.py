"""Turns a form into programs: one for each quantifier, and one for any connectives above them."""

from collections.abc import Sequence

import torch

from fastfuzzy._compile import plumbing
from fastfuzzy._compile.grids import Grid, Operand
from fastfuzzy._compile.instructions import (
    ClauseFold,
    ClauseQuantifier,
    Instruction,
    Join,
    OwnCall,
    ShardedStage,
    Stage,
    Take,
    View,
)
from fastfuzzy._compile.scopes import Context
from fastfuzzy._compile.staging import Staging
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Expression
from fastfuzzy._ir.program import (
    COUNT,
    EXP_OF_MEAN,
    LOG_SUM,
    MAXIMUM,
    MINIMUM,
    PEAK,
    POWER_MEAN,
    TALLY,
    Reducer,
    Tally,
)
from fastfuzzy._logic import aggregators, connectives, labels
from fastfuzzy._logic.aggregators import SUM_OF_TRUTHS
from fastfuzzy._logic.windows import Cut


class Lowering(Staging):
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
