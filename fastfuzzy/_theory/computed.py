"""Reads the atoms of predicates: before their models run to note what is needed, and after."""

from collections.abc import Sequence

from fastfuzzy._formula import bound, relations
from fastfuzzy._formula.bound import Bound
from fastfuzzy._formula.demands import Guards
from fastfuzzy._logic import connectives, labels
from fastfuzzy._text import syntax
from fastfuzzy._theory import terms
from fastfuzzy._theory.scope import UNSIZED, Awaited, Computed, Need, Scope, Size
from fastfuzzy._theory.terms import Argument, Line


def note(
    scope: Scope, use: syntax.Name | syntax.Application, symbol: Awaited, guards: Guards
) -> Bound:
    """What it gives only holds the atom's place."""
    scope.shape_of(use)
    assert isinstance(use, syntax.Application)
    if symbol.needs is not None:
        found = [terms.term_of(scope, each) for each in use.arguments[: len(symbol.sizes)]]
        symbol.needs[scope.rule.text, use.at] = Need(found, guards)
    return scope.world.truth(True)


def known(scope: Scope, conjuncts: Sequence[Bound]) -> Guards:
    """Those whose variables all have their sizes before any model has run."""
    unsized = {name for name, size in scope.variables.items() if size is UNSIZED}
    return tuple([each for each in conjuncts if unsized.isdisjoint(each.sizes)])


def read(scope: Scope, use: syntax.Name | syntax.Application, symbol: Computed) -> Bound:
    arguments, domains = terms.arguments_of(scope, use), len(symbol.sizes)
    further, in_range = arguments[domains:], scope.world.in_range and not symbol.logits
    if symbol.axes is not None:
        own = [arguments[symbol.axes.index(axis)] for axis in range(max(symbol.axes) + 1)]
        found = terms.of_tensor(scope, symbol.values, [*own, *further], in_range)
    else:
        (variables, is_relation, row), binding = symbol.addresses[scope.rule.text, use.at]
        if row is not None:
            at_its_row = Argument(syntax.Integer(row, use.at), Line(None, row))
            found = terms.of_tensor(scope, symbol.values, [at_its_row, *further], in_range)
        elif not is_relation:
            assert binding is not None
            at_rows = Argument(use, None, bound.atom(binding, variables, True))
            found = terms.of_tensor(scope, symbol.values, [at_rows, *further], in_range)
        else:
            assert binding is not None
            extents = [*map(scope.extent, variables), _extent(scope, labels.ROW, symbol, 0)]
            tuples = bound.over(labels.Relation(), extents, (binding,))
            found = _on_tuples(scope, symbol, tuples, further, in_range)
    return bound.over(labels.Connected(connectives.SIGMOID), [found]) if symbol.logits else found


def _extent(scope: Scope, name: str, symbol: Computed, axis: int) -> Bound:
    return scope.world.extent(name, Size(symbol.values.value.shape[axis], True))


def _on_tuples(
    scope: Scope, symbol: Computed, tuples: Bound, further: Sequence[Argument], in_range: bool
) -> Bound:
    """A term that is looked up ahead would be so for every row, and so gets a variable too."""
    hidden, guards, arguments = [labels.ROW], [tuples], [_whole(labels.ROW)]
    for axis, argument in enumerate(further, 1):
        if argument.computed is not None and argument.computed.sizes:
            hidden.append(name := f"axis {axis} of the result")
            extents = [
                *map(scope.extent, argument.computed.sizes),
                _extent(scope, name, symbol, axis),
            ]
            guards.append(bound.over(labels.Graph(), [*extents, argument.computed]))
            arguments.append(_whole(name))
        else:
            arguments.append(argument)
    values = terms.of_tensor(scope, symbol.values, arguments, in_range)
    return relations.picked(values, tuple(hidden), guards)


def _whole(name: str) -> Argument:
    return Argument(syntax.Name(name, 0), Line(name, 0, 1), None, True)
