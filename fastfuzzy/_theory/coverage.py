"""Tells from the text alone which predicates are needed on a whole grid."""

import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from fastfuzzy._ground import grids
from fastfuzzy._ground.grids import Axes
from fastfuzzy._logic.connectives import NEGATION
from fastfuzzy._text import printer, syntax
from fastfuzzy._theory import uses


class Signature(NamedTuple):
    """Of a symbol that is a predicate."""

    table: int
    domains: int  # how many


class _Reach(enum.Enum):
    """Of a variable."""

    WHOLE = enum.auto()
    PARTIAL = enum.auto()  # it has a range, or a relation may guard it
    UNKNOWN = enum.auto()  # only a model's result will give its size


def grids_for(
    rules: Sequence[syntax.Proposition],
    predicates: Mapping[str, Signature],
    relations: Collection[str],
    free: Collection[str] = (),
) -> tuple[Axes | None, ...]:
    """For each table. With None its tuples must be listed."""
    walk = _Walk(predicates, relations)
    for rule in rules:
        walk.visit(rule, {name: walk.reach_of(name, [rule]) for name in free})
    return tuple([grids.grid_for(found) for found in walk.uses])


class _Walk:
    def __init__(self, predicates: Mapping[str, Signature], relations: Collection[str]) -> None:
        self._predicates, self._relations = predicates, relations
        self.uses: list[list[grids.Use]] = [[] for _ in {s.table for s in predicates.values()}]

    def reach_of(self, variable: str, within: Sequence[syntax.Proposition]) -> _Reach:
        for use, axis in [place for tree in within for place in uses.places_of(variable, tree)]:
            if use.name not in self._predicates or axis < self._predicates[use.name].domains:
                return _Reach.WHOLE
        return _Reach.UNKNOWN

    def visit(self, tree: syntax.Proposition, variables: Mapping[str, _Reach]) -> None:
        if isinstance(tree, syntax.Connection):
            for operand in tree.operands:
                self.visit(operand, variables)
        elif isinstance(tree, syntax.Quantifier):
            for part in [tree.body, *([tree.weights] if tree.weights else [])]:
                self.visit(part, self._inside(tree, variables))
        elif isinstance(tree, syntax.Application) and tree.name in self._predicates:
            self._note(tree, variables)

    def _inside(self, tree: syntax.Quantifier, outer: Mapping[str, _Reach]) -> dict[str, _Reach]:
        variables, within = dict(outer), [e for e in (tree.body, tree.guard, tree.weights) if e]
        for name, limit, _ in tree.variables:
            variables[name] = _Reach.PARTIAL if limit else self.reach_of(name, within)
        for name in self._guarded_names(tree.guard) if tree.guard else ():
            if variables.get(name) == _Reach.WHOLE:
                variables[name] = _Reach.PARTIAL
        return variables

    def _guarded_names(self, guard: syntax.Proposition) -> Iterator[str]:
        if isinstance(guard, syntax.Connection) and guard.role != NEGATION:
            for operand in guard.operands:
                yield from self._guarded_names(operand)
        elif isinstance(guard, syntax.Application) and guard.name in self._relations:
            yield from [use.name for use in uses.uses_in(guard)]

    def _note(self, use: syntax.Application, variables: Mapping[str, _Reach]) -> None:
        table, domains = self._predicates[use.name]
        arguments = use.arguments[:domains]
        if len(arguments) < domains:  # the reader reports it
            return
        names = [each.name for term in arguments for each in uses.uses_in(term)]
        if any(variables.get(name) == _Reach.UNKNOWN for name in names):
            self.uses[table].append(grids.Use(grids.whole(domains), True))
            return
        reaches = [isinstance(each, syntax.Name) and variables.get(each.name) for each in arguments]
        texts = tuple([printer.text_of(each) for each in arguments])
        self.uses[table].append(grids.Use(texts, reaches == [_Reach.WHOLE] * domains))
