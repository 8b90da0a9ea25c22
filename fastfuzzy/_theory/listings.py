"""Finds the plans of the predicates that a call needs on lists of tuples."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._formula.bound import Binding
from fastfuzzy._formula.demands import DemandWriter
from fastfuzzy._ground.grids import Axes
from fastfuzzy._ground.plans import Demands, Plan
from fastfuzzy._ground.surveys import Survey, survey_of
from fastfuzzy._sparse import operators
from fastfuzzy._theory import reading
from fastfuzzy._theory.book import Book
from fastfuzzy._theory.inputs import (
    Addresses,
    Inputs,
    Setting,
    Unpacked,
    addresses_of,
)
from fastfuzzy._theory.scope import Awaited, Need, World

Grids = tuple[Axes | None, ...]  # of each table. With None its tuples are listed
Sizes = tuple[tuple[int, ...], ...]  # of each table's domains


class _Listing(NamedTuple):
    """How the plan of one table is found."""

    survey: Survey
    places: tuple[tuple[str, int], ...]  # of its atoms
    extents: list[Tensor]  # of its domains


class _Listings(NamedTuple):
    tables: dict[int, _Listing]
    constants: list[Tensor]  # which follow the call's tensors


class Listed(NamedTuple):
    """A table whose tuples have been listed."""

    plan: Plan
    listing: _Listing


_listings: caches.Table[_Listings] = caches.Table(2**16)


def listed(
    book: Book, inputs: Inputs, own_grids: Grids, sizes: Sizes, device: torch.device
) -> dict[int, Listed]:
    """For inputs that have no results yet."""
    structure, tensors, integers, _ = inputs
    layouts = tuple([(each.shape, each.dtype, each.device) for each in tensors])
    ranges = book.in_ranges and (*inputs.ranges(),)
    key = book, structure, integers, ranges, layouts, sizes, device
    if (found := _listings.get(key)) is None:
        with torch_internals.making_constants():
            found = _surveyed(book, inputs, own_grids, sizes, device)
        _listings.keep(key, found, 8 + sum([len(each.places) for each in found.tables.values()]))
    tensors, tables = [*tensors, *found.constants], found.tables
    return {n: Listed(each.survey.plan(tensors, len(tables)), each) for n, each in tables.items()}


def _surveyed(
    book: Book, inputs: Inputs, own_grids: Grids, sizes: Sizes, device: torch.device
) -> _Listings:
    """Reads the rules with no results, which also finds most mistakes before any model runs."""
    needs: dict[int, dict[tuple[str, int], Need]] = {
        table: {} for table, grid in enumerate(own_grids) if grid is None
    }
    plain = inputs._replace(tensors=[torch.func.debug_unwrap(each) for each in inputs.tensors])
    given = Unpacked(
        book, plain, [Awaited(own, needs.get(n), device) for n, own in enumerate(sizes)]
    )
    world = World(given.symbols, given.device, False, book.only_weights, awaits_models=True)
    for rule in book.rules:
        reading.read(rule, world, given.choices, book.free)
    writer, tables = DemandWriter(given.tensors), {}
    for table, own in needs.items():
        atoms = tuple([writer.demand(need.terms, [need.guards]) for need in own.values()])
        extents = [operators.extent(size, device) for size in sizes[table]]
        tables[table] = _Listing(survey_of(Demands(sizes[table], atoms), device), (*own,), extents)
    constants: list[Binding] = [*writer.numbers][len(given.tensors) :]
    return _Listings(tables, [each.value for each in constants])


def with_addresses(inputs: Inputs, tables: dict[int, Listed]) -> Inputs:
    structure, tensors, integers, parameters = inputs
    entries: list[Addresses] = []
    tensors = [*tensors]
    for plan, listing in tables.values():
        entries.append(addresses_of(listing.places, plan.addresses))
        tensors += [*listing.extents, *plan.tensors]
        if plan.rows.is_cuda:
            for extent in listing.extents:
                modes.keep_if_captured(extent)
    return Inputs((*structure, Setting("addresses", (*entries,))), tensors, integers, parameters)
