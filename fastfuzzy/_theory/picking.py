"""Reads a sparse table at terms. To look them up would take its dense table, or a copy of each row.

So each term gets a hidden variable, which one more guard ties to its value.
"""

from collections.abc import Callable, Sequence

from fastfuzzy._formula import bound, relations
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._logic import labels
from fastfuzzy._text import syntax
from fastfuzzy._theory import terms
from fastfuzzy._theory.scope import Scope, Size
from fastfuzzy._theory.terms import Argument, Line


def of_rows(
    scope: Scope,
    values: Binding,
    tuples: Bound,
    further: Sequence[Argument],
    read: Callable[[Sequence[Argument]], Bound],
) -> Bound:
    """A model's result, at the rows that a relation names and at these further arguments."""
    ties, arguments = {}, [_whole(labels.ROW)]
    for axis, argument in enumerate(further, 1):
        if argument.computed is not None and argument.computed.sizes:
            name = _hidden(axis)
            ties[name] = _tie(scope, name, values.value.shape[axis], argument.computed)
            arguments.append(_whole(name))
        else:
            arguments.append(argument)
    truths = read(arguments)
    return relations.picked(truths, (labels.ROW, *ties), [tuples, *ties.values()])


def of_values(scope: Scope, relation: Bound, arguments: Sequence[Argument]) -> Bound:
    """A relation with values."""
    ties, names = {}, []
    for axis, (argument, size) in enumerate(zip(arguments, relation.sizes.values(), strict=True)):
        names.append(name := argument.name or _hidden(axis))
        if not argument.is_whole:
            ties[name] = _tie(scope, name, size, terms.as_term(scope, argument))
    truths, tuples = bound.taken_apart(bound.renamed(relation, tuple(names))).children
    return relations.picked(truths.bound, (labels.ROW, *ties), [tuples.bound, *ties.values()])


def _hidden(axis: int) -> str:
    return f"axis {axis}'s term"  # a space keeps it apart from the user's variables


def _whole(name: str) -> Argument:
    return Argument(syntax.Name(name, 0), Line(name, 0, 1), None, True)


def _tie(scope: Scope, name: str, size: int, term: Bound) -> Bound:
    extent = scope.world.extent(name, Size(size, True))
    if not term.sizes:
        return bound.over(labels.Comparison("=="), [bound.over(labels.Count(), [extent]), term])
    return bound.over(labels.Graph(), [*map(scope.extent, term.sizes), extent, term])
