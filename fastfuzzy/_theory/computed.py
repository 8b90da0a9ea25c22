"""Reads the atoms of predicates: before their models run to note what is needed, and after."""

from collections.abc import Sequence

from fastfuzzy._formula import bound
from fastfuzzy._formula.bound import Bound
from fastfuzzy._formula.demands import Guards
from fastfuzzy._ground.predicates import SOFTMAX, check_classes
from fastfuzzy._logic import connectives, labels
from fastfuzzy._text import syntax
from fastfuzzy._theory import picking, terms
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

    def at(own: Sequence[Argument]) -> Bound:
        if symbol.logits != SOFTMAX:
            return terms.of_tensor(scope, symbol.values, own, in_range)
        check_classes(len(further), f"the predicate {use.name!r}")
        axes = bound.axis_names(len(own))
        return terms.applied(scope, bound.softmax(symbol.values, axes, len(axes) - 1), own)

    if symbol.axes is not None:
        own = [arguments[symbol.axes.index(axis)] for axis in range(max(symbol.axes) + 1)]
        found = at([*own, *further])
    else:
        (variables, is_relation, row), binding = symbol.addresses[scope.rule.text, use.at]
        if row is not None:
            at_its_row = Argument(syntax.Integer(row, use.at), Line(None, row))
            found = at([at_its_row, *further])
        elif not is_relation:
            assert binding is not None
            at_rows = Argument(use, None, bound.atom(binding, variables, True))
            found = at([at_rows, *further])
        else:
            assert binding is not None
            rows = scope.world.extent(labels.ROW, Size(len(symbol.values.value), True))
            tuples = bound.over(
                labels.Relation(), [*map(scope.extent, variables), rows], (binding,)
            )
            found = picking.of_rows(scope, symbol.values, tuples, further, at)
    return (
        bound.over(labels.Connected(connectives.SIGMOID), [found])
        if symbol.logits is True
        else found
    )
