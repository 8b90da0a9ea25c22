"""Reads terms, and the symbols that are applied to them."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from fastfuzzy._base.graphs import post_order
from fastfuzzy._formula import bound
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._logic import labels, windows
from fastfuzzy._text import printer, syntax
from fastfuzzy._theory.scope import Scope, Size, is_function

_OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_DIVISIONS = ("//", "%")
_POINTWISE = (labels.Connected, labels.Comparison, labels.Arithmetic)


class Line(NamedTuple):
    """The term `first + step * variable`."""

    variable: str | None
    first: int = 0
    step: int = 0


class Argument(NamedTuple):
    """It is a line if that is sure to stay on its axis, and else it is computed."""

    tree: syntax.Term
    line: Line | None
    computed: Bound | None = None
    is_whole: bool = False  # a variable that runs along all of the axis

    @property
    def name(self) -> str | None:
        return self.line.variable if self.line is not None and self.is_whole else None


def line_of(scope: Scope, tree: syntax.Term) -> Line | None:
    if isinstance(tree, syntax.Integer):
        return Line(None, tree.number)
    if isinstance(tree, syntax.Name):
        if tree.name in scope.variables:
            return Line(tree.name, 0, 1)
        symbol = scope.symbol(tree)
        return Line(None, symbol) if isinstance(symbol, int) else None
    if not isinstance(tree, syntax.Arithmetic):
        return None
    left, right = line_of(scope, tree.left), line_of(scope, tree.right)
    if left is None or right is None:
        return None
    variable, combine = left.variable or right.variable, _OPERATIONS[tree.operator]
    if (left.variable and right.variable) or (
        tree.operator in _DIVISIONS and (variable or right.first == 0)
    ):
        return None
    if tree.operator == "*":
        step = left.step * right.first + right.step * left.first
    else:
        step = combine(left.step, right.step) if variable else 0
    first = combine(left.first, right.first)
    return Line(variable, _checked(scope, tree.at, first), _checked(scope, tree.at, step))


def _computed(scope: Scope, tree: syntax.Arithmetic, left: int, right: int) -> int:
    if tree.operator in _DIVISIONS and right == 0:
        raise scope.error(tree.at, "this divides by 0", ZeroDivisionError)
    return _checked(scope, tree.at, _OPERATIONS[tree.operator](left, right))


def _checked(scope: Scope, at: int, number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise scope.error(at, "this integer does not fit in 64 bits")
    return number


def number_of(scope: Scope, tree: syntax.Term) -> int:
    """The value of a term that has no variable. It reads tensors."""
    if isinstance(tree, syntax.Integer):
        return tree.number
    if isinstance(tree, syntax.Arithmetic):
        return _computed(scope, tree, number_of(scope, tree.left), number_of(scope, tree.right))
    if tree.name in scope.variables or tree.name not in scope.world.symbols:
        problem = (
            f"a range or a count cannot depend on the variable {tree.name!r}. Use `where` for that"
        )
        raise scope.error(tree.at, problem)
    symbol, shape = _function(scope, tree), scope.shape_of(tree)
    if isinstance(symbol, int):
        return symbol
    indices = [number_of(scope, argument) for argument in syntax.children_of(tree)]  # type: ignore[arg-type]
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if not 0 <= index < size:
            raise scope.error(tree.at, _leaves(tree, axis, size), IndexError)
    return int(symbol.value[tuple(indices)])


def _function(scope: Scope, use: syntax.Name | syntax.Application) -> int | Binding:
    symbol = scope.symbol(use)
    if not (isinstance(symbol, (int, Binding)) and is_function(symbol)):
        problem = f"{use.name!r} holds truths, but a term needs an int or a tensor of integers"
        raise scope.error(use.at, problem, TypeError)
    return symbol


def _leaves(use: syntax.Name | syntax.Application, axis: int, size: int) -> str:
    term = printer.text_of(syntax.children_of(use)[axis])
    return f"the term {term} leaves axis {axis} of {use.name!r}, whose size is {size}"


def term_of(scope: Scope, tree: syntax.Term) -> Bound:
    line = line_of(scope, tree)
    if line is not None and line.variable is None:
        return bound.integer(_checked(scope, tree.at, line.first), scope.world.device)
    if isinstance(tree, syntax.Name) and tree.name in scope.variables:
        return bound.over(labels.Count(), [scope.extent(tree.name)])
    if not isinstance(tree, syntax.Arithmetic):
        assert not isinstance(tree, syntax.Integer)
        function = _function(scope, tree)
        if isinstance(function, int):
            scope.shape_of(tree)  # it raises, since only an int with arguments comes here
        assert isinstance(function, Binding)
        return applied(scope, function, arguments_of(scope, tree))
    left, right = term_of(scope, tree.left), term_of(scope, tree.right)
    if tree.operator in _DIVISIONS:
        if right.node.label == labels.Integer(0):
            scope.add_fault(
                scope.world.truth(True), ZeroDivisionError, tree.at, "this divides by 0"
            )
            return left
        if right.bindings:
            zero = bound.integer(0, scope.world.device)
            is_zero = bound.over(labels.Comparison("=="), [right, zero])
            scope.add_fault(is_zero, ZeroDivisionError, tree.at, "this divides by 0")
    return bound.over(labels.Arithmetic(tree.operator), [left, right])


def arguments_of(scope: Scope, use: syntax.Name | syntax.Application) -> list[Argument]:
    shape, found = scope.shape_of(use), []
    for axis, tree in enumerate(use.arguments if isinstance(use, syntax.Application) else ()):
        argument = _on_its_axis(scope, tree, shape[axis])
        if argument is None:
            term, extent = term_of(scope, tree), scope.world.extent("i", Size(shape[axis], True))
            is_outside = bound.over(labels.Outside(), [extent, term])
            scope.add_fault(is_outside, IndexError, tree.at, _leaves(use, axis, shape[axis]))
            argument = Argument(tree, None, term)
        found.append(argument)
    return found


def _on_its_axis(scope: Scope, tree: syntax.Term, axis: int) -> Argument | None:
    """None unless the sizes alone show that the term stays on an axis of this size."""
    line, world = line_of(scope, tree), scope.world
    if line is None or line.first < 0 or (line.variable is not None and line.step < 1):
        return None
    size = Size(1, False) if line.variable is None else scope.variables[line.variable]
    is_whole = (line.first, line.step, size.number) == (0, 1, axis)
    last = line.first + line.step * (size.number - 1)
    if last >= axis:
        return None
    if size.number <= 1 and line.variable is not None:  # a stride times its step might overflow
        line = Line(line.variable, line.first, 1)
    if size.is_of_an_axis and not is_whole:
        world.exact_sizes.add(size.number)
    if is_whole and not size.is_of_an_axis:
        world.exact_sizes.add(axis)
    if not is_whole:
        world.rely_on(axis, last + 1)
    return Argument(tree, line, None, is_whole)


def variables_in(argument: Argument) -> dict[str, None]:
    if argument.computed is not None:
        return dict.fromkeys(argument.computed.sizes)
    assert argument.line is not None
    return {} if argument.line.variable is None else {argument.line.variable: None}


def values_in(scope: Scope, arguments: Sequence[Argument]) -> int:
    names = {name for argument in arguments for name in variables_in(argument)}
    return math.prod([scope.variables[name].number for name in names])


def applied(scope: Scope, symbol: Binding | Bound, arguments: Sequence[Argument]) -> Bound:
    if isinstance(symbol, Bound):
        return _substituted(scope, symbol, arguments)
    is_checked = scope.world.in_range and symbol.name not in scope.world.only_weights
    in_range = is_checked or not symbol.value.is_floating_point()
    return of_tensor(scope, symbol, arguments, in_range)


def of_tensor(
    scope: Scope, symbol: Binding, arguments: Sequence[Argument], in_range: bool
) -> Bound:
    names = [argument.name for argument in arguments]
    if None not in names:
        return bound.atom(symbol, tuple([str(name) for name in names]), in_range)
    axes = bound.axis_names(len(names))
    return _indexed(scope, bound.atom(symbol, axes, in_range), arguments)


def _substituted(scope: Scope, formula: Bound, arguments: Sequence[Argument]) -> Bound:
    """The terms go down to its atoms, so that its connectives stay fused."""
    if all(argument.is_whole for argument in arguments):
        return _indexed(scope, formula, arguments)
    by_name = dict(zip(formula.sizes, arguments, strict=True))

    def operands(part: bound.Part) -> list[bound.Part]:
        return part.children if isinstance(part.label, _POINTWISE) else []

    found: dict[bound.Part, Bound] = {}
    for part in post_order(root := bound.taken_apart(formula), operands):
        own = [by_name[name] for name in part.bound.sizes]
        if operands(part):
            found[part] = bound.over(
                part.label, [found[child] for child in part.children], part.own
            )
        elif isinstance(part.label, labels.Count):
            found[part] = as_term(scope, own[0])
        else:
            found[part] = _indexed(scope, part.bound, own)
    return found[root]


def as_term(scope: Scope, argument: Argument) -> Bound:
    return term_of(scope, argument.tree) if argument.computed is None else argument.computed


def _indexed(scope: Scope, table: Bound, arguments: Sequence[Argument]) -> Bound:
    if all(argument.is_whole for argument in arguments):
        return bound.renamed(table, tuple([str(argument.name) for argument in arguments]))
    lines = [argument.line for argument in arguments if argument.line is not None]
    if len(lines) == len(arguments):
        names = tuple(dict.fromkeys([line.variable for line in lines if line.variable]))
        window = tuple(
            [
                windows.Cut(names.index(variable), first, step, argument.is_whole)
                if variable
                else windows.Cut(None, first, is_whole=False)
                for (variable, first, step), argument in zip(lines, arguments, strict=True)
            ]
        )
        extents = [scope.extent(names[target]) for target in windows.shortened(window)]
        return bound.over(labels.Sliced(names, window), [table, *extents])
    in_terms = {name for each in arguments if not each.is_whole for name in variables_in(each)}
    kept = tuple([None if each.name in in_terms else each.name for each in arguments])
    terms = [
        as_term(scope, each) for each, name in zip(arguments, kept, strict=True) if name is None
    ]
    return bound.over(labels.Lookup(kept), [table, *terms])
