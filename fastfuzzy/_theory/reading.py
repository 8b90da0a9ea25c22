"""Turns a rule's syntax tree into a bound node."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastfuzzy import _checks
from fastfuzzy._formula import bound, demands, quantifiers, valued
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._formula.quantifiers import Choice
from fastfuzzy._ir.conditions import CRISP_OPS
from fastfuzzy._logic import aggregators, connectives, labels
from fastfuzzy._logic.connectives import (
    CONJUNCTION,
    DISJUNCTION,
    EQUIVALENCE,
    IMPLICATION,
    NEGATION,
)
from fastfuzzy._sparse.tuples import MAX_INDEX
from fastfuzzy._text import printer, syntax
from fastfuzzy._theory import computed, picking, terms
from fastfuzzy._theory.scope import Awaited, Computed, Fault, Scope, Size, World, is_function
from fastfuzzy._theory.terms import Argument
from fastfuzzy._theory.uses import Rule, uses_in

_KINDS = {
    CONJUNCTION: connectives.AND,
    DISJUNCTION: connectives.OR,
    IMPLICATION: connectives.REICHENBACH,
    EQUIVALENCE: connectives.EQUIV,
}
# An atom that is read at terms is gathered ahead, unless that would store more values than this,
# and far more than its tensors have. The other way sorts indices, which waits for a GPU.
_MOST_GATHERED = {"cpu": 2**20, "other": 2**26}
_FAR_MORE = 4


class Choices(NamedTuple):
    """The aggregators of quantifiers."""

    forall: Choice
    exists: Choice
    exponents: Mapping[str, Binding]  # by the symbol's name


class Reading(NamedTuple):
    formula: Bound
    faults: list[Fault]  # each is closed

    def poisoned(self, formula: Bound) -> Bound:
        """NaN if there is a fault, for where no error can be raised."""
        for fault in self.faults:
            formula = bound.over(labels.Connected(connectives.UNLESS), [formula, fault.formula])
        return formula


def read(rule: Rule, world: World, choices: Choices, free: Sequence[str]) -> Reading:
    """`free` has the variables that no quantifier binds."""
    scope = Scope(world, rule)
    places = {use.name: use.at for use in uses_in(rule.tree)[::-1]} if len(free) else {}
    scope.variables = {name: scope.size_of(name, places[name], [rule.tree]) for name in free}
    formula = _Reader(scope, choices).proposition(rule.tree, False)
    return Reading(formula, [_somewhere(fault, tuple(free), []) for fault in scope.faults])


def _connected(role: str, *operands: Bound) -> Bound:
    return bound.over(labels.Connected(_KINDS[role], (_checks.default_eps(),)), operands)


def _all_of(conjuncts: Sequence[Bound]) -> Bound | None:
    if not conjuncts:
        return None
    return functools.reduce(lambda left, right: _connected(CONJUNCTION, left, right), conjuncts)


def _somewhere(fault: Fault, variables: Sequence[str], guards: Sequence[Bound]) -> Fault:
    """The fault at any value of these variables where the guards hold."""
    formula = _any(fault.formula, variables, _all_of(guards))
    return Fault(formula, _any(fault.anywhere, variables, None), *fault[2:])


def _any(formula: Bound, variables: Sequence[str], guard: Bound | None) -> Bound:
    present = {*formula.sizes, *({} if guard is None else guard.sizes)}
    if names := tuple([name for name in variables if name in present]):
        family = aggregators.FAMILIES["AggregMax"]
        choice = Choice(family.member(aggregators.NO_P, 0.0), Binding(aggregators.NO_P))
        formula = quantifiers.quantified(False, names, choice, formula, guard)
    elif guard is not None:
        formula = bound.over(labels.Connected(connectives.AND, (0.0,)), [formula, guard])
    return formula


class _Frame:
    """A quantifier that is being read. Where a term is too costly to look up ahead, it gains a
    variable that takes the term's value, and that is named by the term's text."""

    def __init__(self, is_fused: bool) -> None:
        self.is_fused = is_fused
        self.guards: demands.Guards = ()  # its own and the outer ones, while models are awaited
        self.added: list[str] = []
        self.graphs: list[Bound] = []  # further guards, which tie those to their terms
        self.on_tuples: set[str] = set()  # the variables of its guard's relations


class _Reader:
    def __init__(self, scope: Scope, choices: Choices) -> None:
        self._scope, self._choices, self._frame = scope, choices, _Frame(False)
        self._is_closed = not scope.variables
        self._most_gathered = _MOST_GATHERED.get(scope.world.device.type, _MOST_GATHERED["other"])

    def proposition(self, tree: syntax.Proposition, is_guard: bool) -> Bound:
        try:
            if isinstance(tree, syntax.Connection):
                operands = [self.proposition(operand, is_guard) for operand in tree.operands]
                return _joined(tree.role, operands, is_guard)
            if isinstance(tree, syntax.Comparison):
                return self._comparison(tree)
            if not isinstance(tree, syntax.Quantifier):
                return self._predicate(tree, is_guard, False)
            if is_guard:
                raise self._scope.error(tree.at, "a guard is crisp, and cannot hold a quantifier")
            return self._quantifier(tree)
        except bound.TooWideError as error:
            raise self._scope.error(tree.at, str(error)) from None

    def _comparison(self, tree: syntax.Comparison) -> Bound:
        left, right = terms.term_of(self._scope, tree.left), terms.term_of(self._scope, tree.right)
        one, other = left.node.label, right.node.label
        if isinstance(one, labels.Integer) and isinstance(other, labels.Integer):
            holds = bool(CRISP_OPS[tree.operator].value(one.number, other.number))
            return self._scope.world.truth(holds)
        return bound.over(labels.Comparison(tree.operator), [left, right])

    def _predicate(
        self, tree: syntax.Name | syntax.Application, is_guard: bool, is_conjunct: bool
    ) -> Bound:
        scope, symbol = self._scope, self._scope.symbol(tree)
        if is_function(symbol):
            problem = f"{tree.name!r} holds integers, not truths. Compare it, or convert it"
            raise scope.error(tree.at, problem, TypeError)
        if isinstance(symbol, (Awaited, Computed)):
            if is_guard:
                raise self._fuzzy_guard(tree)
            if isinstance(symbol, Awaited):
                return computed.note(scope, tree, symbol, self._frame.guards)
            return computed.read(scope, tree, symbol)
        assert not isinstance(symbol, int)
        if is_guard and isinstance(symbol, Bound):
            symbol = valued.as_guard(symbol)
        arguments, equations = terms.arguments_of(scope, tree), []
        shape, frame = scope.shape_of(tree), self._frame
        is_relation = isinstance(symbol, Bound) and _is_relation(symbol)
        if isinstance(symbol, Bound) and self._picks_at_terms(symbol, arguments):
            return picking.of_values(scope, symbol, arguments)
        if (
            frame.is_fused
            and is_relation
            and is_conjunct
            and math.prod(shape) > self._most_gathered
        ):
            for axis, argument in enumerate(arguments):
                if not argument.is_whole:
                    arguments[axis] = self._variable_for(argument, shape[axis])
                    sides = [terms.as_term(scope, each) for each in (arguments[axis], argument)]
                    equations.append(bound.over(labels.Comparison("=="), sides))
        elif frame.is_fused and not is_guard and 0 not in shape:
            self._gather_in_the_kernel(arguments, shape)
        if is_relation and is_conjunct:
            frame.on_tuples.update([each.name for each in arguments if each.name])
        found = terms.applied(scope, symbol, arguments)
        if is_guard and not found.node.is_crisp:
            raise self._fuzzy_guard(tree)
        return _all_of([found, *equations]) or found

    def _picks_at_terms(self, symbol: Bound, arguments: Sequence[Argument]) -> bool:
        """Not in an open rule, whose free variables would change their order."""
        if not (self._is_closed and valued.is_valued(symbol.node)):
            return False
        has_terms = not all(each.is_whole for each in arguments)
        return has_terms and math.prod(symbol.sizes.values()) > self._most_gathered

    def _fuzzy_guard(self, use: syntax.Name | syntax.Application) -> Exception:
        problem = (
            f"a guard takes comparisons, bool tensors and relations, but {use.name!r} is fuzzy"
        )
        return self._scope.error(use.at, problem, TypeError)

    def _gather_in_the_kernel(self, arguments: list[Argument], shape: list[int]) -> None:
        """Puts variables in the place of terms, each tied to its term by a relation."""
        scope, frame = self._scope, self._frame
        sizes = {
            axis: terms.values_in(scope, [each])
            for axis, each in enumerate(arguments)
            if each.computed is not None and each.computed.sizes
        }
        held = max([math.prod(shape), *sizes.values()])
        if not sizes or terms.values_in(scope, arguments) <= max(
            self._most_gathered, _FAR_MORE * held
        ):
            return
        # Relations that share no variable would be joined into their whole product.
        axes = [a for a in sizes if frame.on_tuples.issuperset(terms.variables_in(arguments[a]))]
        if not frame.on_tuples:
            axes = [max(sizes, key=lambda axis: sizes[axis] / max(shape[axis], 1))]
        for axis in axes:
            term = terms.as_term(scope, arguments[axis])
            arguments[axis] = self._variable_for(arguments[axis], shape[axis])
            extents = [scope.extent(name) for name in (*term.sizes, str(arguments[axis].name))]
            frame.graphs.append(bound.over(labels.Graph(), [*extents, term]))
            frame.on_tuples.update(term.sizes)

    def _variable_for(self, argument: Argument, axis: int) -> Argument:
        # The brackets keep it apart from every symbol.
        name, variables = f"[{printer.text_of(argument.tree)}]", self._scope.variables
        while name in variables and (
            name not in self._frame.added or variables[name].number != axis
        ):
            name += "'"
        if name not in variables:
            variables[name] = Size(axis, True)
            self._frame.added.append(name)
        return Argument(syntax.Name(name, argument.tree.at), terms.Line(name, 0, 1), None, True)

    def _quantifier(self, tree: syntax.Quantifier) -> Bound:
        scope, choice = self._scope, self._choice(tree)
        outer = scope.variables, scope.faults, self._frame
        own = self._sizes(tree)
        scope.variables, frame = (
            {**scope.variables, **own},
            _Frame(choice.aggregator is not None and choice.counting is None),
        )
        self._frame = frame
        conjuncts, faults = self._guard(tree.guard)
        if scope.world.awaits_models:
            around = demands.under(outer[2].guards, (*own, *frame.added))
            frame.guards = (*around, *computed.known(scope, conjuncts))
        scope.faults = []
        body = self.proposition(tree.body, False)
        body = body if tree.weights is None else self._weighted(body, tree.weights, choice)
        faults += [(fault, conjuncts) for fault in scope.faults]
        present = {name for part in (body, *conjuncts, *frame.graphs) for name in part.sizes}
        unused = [scope.extent(name) for name in own if name not in present]
        names, guard = (*own, *frame.added), _all_of([*conjuncts, *frame.graphs, *unused])
        scope.variables, scope.faults, self._frame = outer
        if all(size.number for size in own.values()):
            scope.faults += [_somewhere(fault, names, guards) for fault, guards in faults]
        return quantifiers.quantified(tree.is_universal, names, choice, body, guard)

    def _weighted(self, body: Bound, tree: syntax.Proposition, choice: Choice) -> Bound:
        scope, weights = self._scope, self.proposition(tree, False)
        is_a_table = isinstance(tree, (syntax.Name, syntax.Application))
        if is_a_table and isinstance(scope.symbol(tree), (Binding, Bound)):  # type: ignore[arg-type]
            unsound = bound.over(labels.Connected(connectives.UNSOUND), [weights])
            scope.add_fault(unsound, ValueError, tree.at, "weights must be finite, from 0 up")
        try:
            return quantifiers.weighted(body, weights, choice)
        except ValueError as error:
            raise scope.error(tree.at, str(error)) from None

    def _sizes(self, tree: syntax.Quantifier) -> dict[str, Size]:
        scope, found = self._scope, {}
        within = [each for each in (tree.guard, tree.body, tree.weights) if each is not None]
        for variable in tree.variables:  # Dynamo 2.11 cannot unpack a constant record
            name, limit, at = variable.name, variable.limit, variable.at
            if limit is None:
                found[name] = scope.size_of(name, at, within)
            elif (number := terms.number_of(scope, limit)) > MAX_INDEX:
                raise scope.error(at, f"the range of {name!r} is {number}, which is 2^31 or more")
            else:
                found[name] = Size(max(number, 0), False)
        return found

    def _guard(
        self, tree: syntax.Proposition | None
    ) -> tuple[list[Bound], list[tuple[Fault, list[Bound]]]]:
        """Its conjuncts, and their faults. Each counts where the conjuncts before it hold, and
        those after it that have no fault of their own."""
        conjuncts, faults_of = [], []
        for part in _conjuncts(tree):
            self._scope.faults = []
            if isinstance(part, (syntax.Name, syntax.Application)):
                conjuncts.append(self._predicate(part, True, True))
            else:
                conjuncts.append(self.proposition(part, True))
            faults_of.append(self._scope.faults)
        return conjuncts, [
            (fault, [each for n, each in enumerate(conjuncts) if n < own or not faults_of[n]])
            for own, faults in enumerate(faults_of)
            for fault in faults
        ]

    def _choice(self, tree: syntax.Quantifier) -> Choice:
        eps, device = _checks.default_eps(), self._scope.world.device
        if tree.number is not None:
            number = terms.number_of(self._scope, tree.number)
            try:
                return quantifiers.of_counting(str(tree.keyword), number)
            except ValueError as error:
                raise self._scope.error(tree.number.at, str(error)) from None
        if tree.keyword is not None:
            (family,) = [f for f in aggregators.FAMILIES.values() if f.keyword == tree.keyword]
            shift = eps if "stable" in family.parameters else 0.0
            return quantifiers.of_family(family, aggregators.NO_P, shift, device)
        if tree.p is None:
            return self._choices.forall if tree.is_universal else self._choices.exists
        if not isinstance(tree.p, syntax.Name):
            return quantifiers.of_exponent(tree.is_universal, tree.p, device)
        family = aggregators.PMEAN_ERROR if tree.is_universal else aggregators.PMEAN
        binding = self._choices.exponents[tree.p.name]
        return Choice(family.member(binding.value, eps), binding)


def _is_relation(formula: Bound) -> bool:
    node = formula.node
    while isinstance(node.label, labels.Renamed):
        (node,) = node.children
    return isinstance(node.label, labels.Relation)


def _conjuncts(tree: syntax.Proposition | None) -> list[syntax.Proposition]:
    if isinstance(tree, syntax.Connection) and tree.role == CONJUNCTION:
        return [part for operand in tree.operands for part in _conjuncts(operand)]
    return [] if tree is None else [tree]


def _joined(role: str, operands: list[Bound], is_guard: bool) -> Bound:
    if role == NEGATION:
        return bound.negation(operands[0])
    if is_guard and role == IMPLICATION:  # guards have only the Boolean connectives
        return _connected(DISJUNCTION, bound.negation(operands[0]), operands[1])
    if is_guard and role == EQUIVALENCE:
        both_ways = [_joined(IMPLICATION, pair, True) for pair in (operands, operands[::-1])]
        return _connected(CONJUNCTION, *both_ways)
    return functools.reduce(lambda left, right: _connected(role, left, right), operands)
