"""All that one call of a theory is given, packed so that it is quick to look up.

Its tensors, integers and parameters lie in three lists, and its *structure* says how to read them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _checks, _stock
from fastfuzzy._base import caches
from fastfuzzy._base.protocols import Ranks, Sharded
from fastfuzzy._formula import bound, logics
from fastfuzzy._formula.bound import Binding, Bound, Own
from fastfuzzy._formula.quantifiers import Choice
from fastfuzzy._ground.plans import Address
from fastfuzzy._ground.predicates import Predicate, table_number
from fastfuzzy._logic import aggregators, labels
from fastfuzzy._logic.form import flatten
from fastfuzzy._theory import symbols
from fastfuzzy._theory.book import Book
from fastfuzzy._theory.reading import Choices
from fastfuzzy._theory.scope import Awaited, Computed, Place, Symbol

TENSOR, INTEGER, PARAMETER = "tensor", "integer", "parameter"  # which list holds a value


class Inputs(NamedTuple):
    # An entry for each of the book's symbols and exponents, for the aggregator of the rules, and
    # then any `Setting`s.
    structure: tuple[Any, ...]
    tensors: list[Tensor]
    integers: tuple[int, ...]
    parameters: tuple[Any, ...]  # each is a p that is a number, or an operator of the user's own

    @property
    def has_effects(self) -> bool:
        """Whether the call runs an operator of the user's, or exchanges with other ranks."""
        entries = [each.entry for each in self.structure if isinstance(each, Setting)]
        nodes = [each.node for each in self.structure if isinstance(each, FormulaEntry)]
        return (
            any(isinstance(each, Own) for each in self.parameters)
            or any(isinstance(each, _Mean) and each.ranks is not None for each in entries)
            or any(node.is_sharded for node in nodes)
        )

    def for_the_logarithm(self, book: Book) -> "Inputs":
        before_the_settings = len(book.symbols) + len(book.exponents) + 1
        given, settings = self.structure[:before_the_settings], self.structure[before_the_settings:]
        structure = *given, Setting(LOGARITHM, None), *settings
        return Inputs(structure, self.tensors, self.integers, self.parameters)

    def ranges(self) -> list[tuple[int, ...]]:
        """The values of the tensors that give a range."""
        read = [self.tensors[each.position] for each in self.structure if type(each) is _InARange]
        return [tuple(tensor.flatten().tolist()) for tensor in read]


class _InARange(NamedTuple):
    position: int  # among the tensors


class FormulaEntry(NamedTuple):
    node: Any  # a Node, or on the way through a compiler, its plain records
    kinds: tuple[str, ...]  # of each binding
    names: tuple[str | None, ...]
    is_held: bool  # and so its tables may have changed since its atoms checked them


class PredicateEntry(NamedTuple):
    table: int
    domains: int  # how many
    logits: bool | str


class Addresses:
    """Of all the atoms of one table. There may be thousands, so it is hashed by its identity."""

    def __init__(self, by_place: dict[Place, Address]) -> None:
        self.by_place = by_place


_addresses: caches.Table[Addresses] = caches.Table(2**16)


def addresses_of(places: tuple[Place, ...], addresses: tuple[Address, ...]) -> Addresses:
    if (found := _addresses.get((places, addresses))) is None:
        found = Addresses(dict(zip(places, addresses, strict=True)))
        _addresses.keep((places, addresses), found, 1 + len(places))
    return found


class _Mean(NamedTuple):
    family: str | None  # None for the user's own
    eps: float
    kind: str  # of its p, or of that operator
    ranks: Ranks | None = None


class Setting(NamedTuple):
    name: str  # forall, exists, logic, weights, or the predicates' results and addresses
    entry: Any


LOGARITHM = "logarithm"  # a setting with no entry. The one result is then `log_value`
# The aggregator of the rules, for a p that is a number. Its shift is `_checks.default_eps()`.
USUAL_MEAN = "usual mean"


class Packer:
    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.parameters: list[Any] = []
        self.tables: list[Predicate] = []
        self.titles: list[str] = []  # of those

    @property
    def device(self) -> torch.device:
        for table in self.tables:
            if (device := table.known_device) is not None:
                return device
        if self.tables and not self.tensors:
            return self.tables[0].device
        return self.tensors[0].device if self.tensors else torch.device("cpu")

    @property
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        """Of each table's domains."""
        return tuple([(*table.sizes,) for table in self.tables])

    def inputs(self) -> Inputs:
        return Inputs((*self.structure,), self.tensors, (*self.integers,), (*self.parameters,))

    def value(self, value: Any) -> str:
        (self.tensors if isinstance(value, Tensor) else self.parameters).append(value)
        return TENSOR if isinstance(value, Tensor) else PARAMETER

    def symbols(self, book: Book, given: Mapping[str, Any]) -> None:
        for name in book.symbols:
            self.structure.append(self._symbol(name, given[name], name in book.in_ranges))
        for name in book.exponents:
            p = symbols.checked_exponent(name, given[name], self.device)
            self.structure.append(self.value(p))

    def _symbol(self, name: str, given: Any, is_in_a_range: bool) -> Any:
        is_dense = type(given) is Tensor and given.layout == torch.strided  # the rest can wait
        symbol: Any = (
            given if is_dense or type(given) is Predicate else symbols.checked(name, given)
        )
        if isinstance(symbol, Predicate):
            if (table := table_number(self.tables, symbol)) == len(self.titles):
                self.titles.append(f"the predicate {name!r}")
            return PredicateEntry(table, len(symbol.domains), symbol.logits)
        if isinstance(symbol, Bound):
            kinds = tuple([self.value(binding.value) for binding in symbol.bindings])
            names = tuple([each.name for each in symbol.bindings])
            return FormulaEntry(symbol.node, kinds, names, isinstance(given, Bound))
        if not isinstance(symbol, Tensor):
            self.integers.append(symbol)
            return INTEGER
        self.tensors.append(symbol)
        return _InARange(len(self.tensors) - 1) if is_in_a_range else TENSOR

    def mean(self, p: Any) -> _Mean:
        kind = self.value(_checks.exponent_for(p, self.device))
        return _Mean(aggregators.PMEAN_ERROR.operator, _checks.default_eps(), kind)

    def aggregator(self, operator: Any) -> _Mean:
        if (stock := _stock.identify(operator)) is None:
            return _Mean(None, 0.0, self.value(Own(operator)))
        kind = self.value(_checks.exponent_for(stock.exponent(operator), self.device))
        return _Mean(stock.name, stock.shift(operator), kind)

    def of_quantifiers(self, operator: Any) -> _Mean:
        if isinstance(operator, Sharded) and (parts := operator._in_parts()):
            local, ranks = parts
            family, eps, kind, _ = self.aggregator(local)
            return _Mean(family, eps, kind, ranks)
        return self.aggregator(operator)

    def logic(self, logic: logics.Logic) -> tuple[Any, ...]:
        meanings, own = logics.meanings_of(logic)
        for each in own:
            self.value(each if isinstance(each, Own) else _checks.scalar_for(each, self.device))
        return meanings


class Unpacked:
    """With a binding for each tensor and parameter."""

    def __init__(self, book: Book, inputs: Inputs, awaited: Sequence[Awaited] = ()) -> None:
        """Inputs that have no results yet come with what stands in for each table."""
        self.tensors = [Binding(tensor) for tensor in inputs.tensors]
        self.parameters = [Binding(parameter) for parameter in inputs.parameters]
        self._unread = {TENSOR: iter(self.tensors), PARAMETER: iter(self.parameters)}
        self._integers, self._only_weights = iter(inputs.integers), book.only_weights
        self.tables: list[tuple[str, Binding]] = []  # whose range is to be checked, by symbol
        entries: Iterator[Any] = iter(inputs.structure)
        own_entries = {name: next(entries) for name in book.symbols}
        predicates = {
            n: each for n, each in own_entries.items() if isinstance(each, PredicateEntry)
        }
        self.symbols = {
            n: self._symbol(n, e) for n, e in own_entries.items() if n not in predicates
        }
        self._results: list[tuple[Any, Binding]] = []  # each table's grid and values
        exponents = {name: self._next(next(entries)) for name in book.exponents}
        self.total = self._choice(next(entries))
        eps, two = _checks.default_eps(), Binding(2.0)
        means = {
            "forall": Choice(aggregators.PMEAN_ERROR.member(2.0, eps), two),
            "exists": Choice(aggregators.PMEAN.member(2.0, eps), two),
        }
        self.meanings: tuple[Any, ...] = ()
        self.operators: Sequence[Binding] = ()  # what the logic binds
        self.wants_the_logarithm = False
        self.weights: Binding | None = None
        addresses: Sequence[Addresses] = ()
        for name, entry in entries:
            if name == "logic":
                self.meanings = entry
                self.operators = [
                    self._next(PARAMETER if isinstance(meaning, labels.OwnConnected) else TENSOR)
                    for meaning in entry
                    for _ in range(labels.slots_of(meaning))
                ]
            elif name == LOGARITHM:
                self.wants_the_logarithm = True
            elif name == "weights":
                self.weights = self._next(entry)
            elif name == "results":
                self._results = [(grid, self._next(TENSOR)) for grid in entry]
            elif name == "addresses":
                addresses = entry
            else:
                means[name] = self._choice(entry)
        if awaited:
            self.symbols.update({name: awaited[each.table] for name, each in predicates.items()})
        elif predicates:
            self._add_computed(predicates, iter(addresses))
        self.device = symbols.common_device(
            {
                name: (symbol.value if isinstance(symbol, Binding) else symbol).device
                for name, symbol in self.symbols.items()
                if not isinstance(symbol, int)
            }
        )
        self.choices = Choices(means["forall"], means["exists"], exponents)

    def _next(self, kind: str) -> Binding:
        return next(self._unread[kind])

    def _add_computed(
        self, predicates: dict[str, PredicateEntry], addresses: Iterator[Addresses]
    ) -> None:
        for table, (grid, values) in enumerate(self._results):
            sharers = {name: each for name, each in predicates.items() if each.table == table}
            values.name, by_place = next(iter(sharers)), {}
            if grid is not None:
                sizes = [values.value.shape[axis] for axis in grid]
            else:
                sizes = [len(self._next(TENSOR).value) for _ in range(sharers[values.name].domains)]
                for place, address in next(addresses).by_place.items():
                    by_place[place] = address, self._rows() if address.row is None else None
            for name, entry in sharers.items():
                self.symbols[name] = Computed(tuple(sizes), values, entry.logits, grid, by_place)
            self.tables += [(name, values) for name, e in sharers.items() if not e.logits][:1]

    def _rows(self) -> Binding:
        binding = self._next(TENSOR)
        binding.name = "row"
        return binding

    def _symbol(self, name: str, entry: Any) -> Symbol:
        if isinstance(entry, FormulaEntry):
            bindings = tuple([self._next(kind) for kind in entry.kinds])
            top = entry.node.label
            is_relation = isinstance(top, labels.Relation) or labels.is_picking(top)
            for binding, own_name in zip(bindings, entry.names, strict=True):
                is_alone = is_relation or len(bindings) == 1
                binding.name = own_name or (name if is_alone else None)
            for label, _, own, variables in flatten(entry.node) if entry.is_held else ():
                is_whole = isinstance(label, labels.Atom) and label.names == variables
                if is_whole and label.in_range and label.dtype.is_floating_point:  # type: ignore[union-attr]
                    self.tables.append((name, bindings[own[0]]))
            stale = Bound(entry.node, bindings, {}, bindings[0].value.device)
            return bound.taken_apart(stale).bound  # which finds the sizes and dtypes anew
        if entry == INTEGER:
            return next(self._integers)
        binding = self._next(TENSOR)
        binding.name, binding.value = name, symbols.checked(name, binding.value)
        if binding.value.is_floating_point() and name not in self._only_weights:
            self.tables.append((name, binding))
        return binding

    def _choice(self, entry: Any) -> Choice:
        if entry == USUAL_MEAN:
            entry = _Mean(aggregators.PMEAN_ERROR.operator, _checks.default_eps(), PARAMETER)
        binding = self._next(entry.kind)
        if entry.family is None:
            return Choice(None, binding)
        aggregator = aggregators.FAMILIES[entry.family].member(binding.value, entry.eps)
        return Choice(aggregator, binding, entry.ranks)
