"""What the names in a rule stand for while it is read, and what the reading has relied on."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._formula import bound
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._ground.grids import Axes
from fastfuzzy._ground.plans import Address
from fastfuzzy._sparse import operators
from fastfuzzy._text import syntax
from fastfuzzy._theory import uses
from fastfuzzy._theory.uses import Rule

Place = tuple[str, int]  # of an atom: its rule's text, and where it stands in that


class Need(NamedTuple):
    terms: list[Bound]  # one for each of the predicate's domains
    guards: tuple[Bound, ...]


class Awaited(NamedTuple):
    """A predicate whose model has yet to run."""

    sizes: tuple[int, ...]  # of its domains
    needs: dict[Place, Need] | None  # which the reader fills, if its tuples are to be listed
    device: torch.device


class Computed(NamedTuple):
    """A predicate whose model has run: on a grid, or else on a list of tuples."""

    sizes: tuple[int, ...]
    values: Binding
    logits: bool | str
    axes: Axes | None
    addresses: Mapping[Place, tuple[Address, Binding | None]]

    @property
    def device(self) -> torch.device:
        return self.values.value.device


Symbol = int | Binding | Bound | Awaited | Computed  # a binding is a tensor's


class Size(NamedTuple):
    number: int
    is_of_an_axis: bool  # and so it changes with the tensors. Otherwise it is a range's


UNSIZED = Size(1, False)  # stands in for a size that only a model's result will give


class Fault(NamedTuple):
    """A crisp formula that holds where a term cannot be computed or looked up."""

    formula: Bound
    anywhere: Bound  # the same whatever the guards say, which takes no pass over their grid
    kind: type[Exception]
    rule: Rule
    at: int
    problem: str

    def error(self) -> Exception:
        return self.kind(self.rule.located(self.at, self.problem))


class World:
    """The symbols of one call, which all its rules share."""

    def __init__(
        self,
        symbols: Mapping[str, Symbol],
        device: torch.device,
        in_range: bool,
        only_weights: Collection[str],
        awaits_models: bool = False,
    ) -> None:
        self.only_weights, self.awaits_models = only_weights, awaits_models
        self.symbols, self.device, self.in_range = symbols, device, in_range
        self.extents: dict[Size, Binding] = {}
        # The reading holds for other tensors too, if their axes meet these needs.
        self.least_sizes: dict[int, int] = {}  # by an axis's present size
        self.exact_sizes: set[int] = set()

    def extent(self, name: str, size: Size) -> Bound:
        if size not in self.extents:
            self.extents[size] = Binding(operators.extent(size.number, self.device))
        return bound.atom(self.extents[size], (name,), True)

    def truth(self, holds: bool) -> Bound:
        return bound.atom(Binding(torch.full((), holds, device=self.device)), (), True)

    def rely_on(self, axis: int, at_least: int) -> None:
        self.least_sizes[axis] = max(at_least, self.least_sizes.get(axis, 0))


class Scope:
    def __init__(self, world: World, rule: Rule) -> None:
        self.world, self.rule = world, rule
        self.variables: dict[str, Size] = {}
        self.faults: list[Fault] = []  # of what has been read under the innermost guard

    def error(self, at: int, problem: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(self.rule.located(at, problem))

    def add_fault(self, formula: Bound, kind: type[Exception], at: int, problem: str) -> None:
        self.faults.append(Fault(formula, formula, kind, self.rule, at, problem))

    def extent(self, variable: str) -> Bound:
        return self.world.extent(variable, self.variables[variable])

    def symbol(self, use: syntax.Name | syntax.Application) -> Symbol:
        if use.name in self.variables:
            problem = f"{use.name!r} is a variable here, and so neither a predicate nor a function"
            raise self.error(use.at, problem, TypeError)
        return self.world.symbols[use.name]

    def shape_of(self, use: syntax.Name | syntax.Application) -> list[int]:
        """Of a symbol, which must have an axis for each argument."""
        symbol, shape = self.symbol(use), []
        if isinstance(symbol, Bound):
            shape = list(symbol.sizes.values())
        elif isinstance(symbol, Binding):
            shape = list(symbol.value.shape)
        given = len(use.arguments) if isinstance(use, syntax.Application) else 0
        if isinstance(symbol, Awaited):
            shape = [*symbol.sizes, *[bound.UNKNOWN_SIZE] * (given - len(symbol.sizes))]
        elif isinstance(symbol, Computed):
            leading = 1 if symbol.axes is None else max(symbol.axes) + 1
            shape = [*symbol.sizes, *symbol.values.value.shape[leading:]]
        if given != len(shape):
            what = "an integer," if isinstance(symbol, int) else f"of shape {tuple(shape)},"
            problem = f"{use.name!r}, {what} takes {_arguments(len(shape))}, but has {given}"
            raise self.error(use.at, problem)
        return shape

    def size_of(self, variable: str, at: int, within: list[syntax.Proposition]) -> Size:
        """That of the axes where it stands alone."""
        first, size, is_awaited = None, 0, False
        for use, axis in [place for tree in within for place in uses.places_of(variable, tree)]:
            if use.name not in self.world.symbols:  # it is a variable, which is reported later
                continue
            found = self.shape_of(use)[axis]
            if found == bound.UNKNOWN_SIZE:
                is_awaited = True
            elif first is None:
                first, size = use, found
            elif found != size:
                problem = (
                    f"the variable {variable!r} has two sizes: {size} in {first.name!r} and "
                    f"{found} in {use.name!r}"
                )
                raise self.error(use.arguments[axis].at, problem)
        if first is None and is_awaited:
            return UNSIZED
        if first is None:
            problem = (
                f"the variable {variable!r} has no size, as it is nowhere an argument by itself. "
                f"Give it a range, as in `forall {variable} < n`"
            )
            raise self.error(at, problem)
        return Size(size, True)


def _arguments(count: int) -> str:
    return {0: "no arguments", 1: "1 argument"}.get(count, f"{count} arguments")


def is_function(symbol: Symbol) -> bool:
    """Whether its values are integers."""
    if isinstance(symbol, Binding):
        tensor: Tensor = symbol.value
        return not tensor.is_floating_point() and tensor.dtype != torch.bool
    return isinstance(symbol, int)
