"""Runs the models of a call's predicates, and adds their results to its inputs.

The results follow the call's other tensors. After those come the tensors of any addresses, which a
compiled graph leaves for its operator to add.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._ground import grids, models
from fastfuzzy._theory import book as books
from fastfuzzy._theory import coverage
from fastfuzzy._theory.book import Book
from fastfuzzy._theory.inputs import (
    FormulaEntry,
    Inputs,
    Packer,
    PredicateEntry,
    Setting,
)
from fastfuzzy._theory.listings import Grids, Listed, listed, with_addresses


def grids_of(book: Book, inputs: Inputs, can_list: bool) -> Grids:
    if is_dynamo_compiling():
        return _grids_by_digest(book.digest, _kinds(book, inputs.structure), can_list)
    return _kept_grids(book, inputs.structure, can_list)


def _kinds(book: Book, structure: tuple[Any, ...]) -> list[PredicateEntry | bool]:
    """A symbol that is no predicate says whether it has a relation in it."""
    return [
        each
        if isinstance(each, PredicateEntry)
        else isinstance(each, FormulaEntry) and each.node.has_relation
        for each in structure[: len(book.symbols)]
    ]


@torch_internals.constant_when_compiled
def _grids_by_digest(book: str, kinds: list[PredicateEntry | bool], can_list: bool) -> Grids:
    return _grids(books.by_digest[book], kinds, can_list)


@caches.memo
def _kept_grids(book: Book, structure: tuple[Any, ...], can_list: bool) -> Grids:
    return _grids(book, _kinds(book, structure), can_list)


def _grids(book: Book, kinds: list[PredicateEntry | bool], can_list: bool) -> Grids:
    by_name = dict(zip(book.symbols, kinds, strict=True))
    predicates = {
        name: coverage.Signature(kind.table, kind.domains)
        for name, kind in by_name.items()
        if isinstance(kind, PredicateEntry)
    }
    relations = [name for name, kind in by_name.items() if kind is True and can_list]
    found = coverage.grids_for([rule.tree for rule in book.rules], predicates, relations, book.free)
    domains = dict(predicates.values())
    return tuple(
        [grid or (None if can_list else grids.whole(domains[n])) for n, grid in enumerate(found)]
    )


def with_results(inputs: Inputs, own_grids: Grids, results: Sequence[Tensor]) -> Inputs:
    structure, tensors, integers, parameters = inputs
    return Inputs(
        (*structure, Setting("results", own_grids)), [*tensors, *results], integers, parameters
    )


def grounded(book: Book, inputs: Inputs, packer: Packer) -> Inputs:
    """Where no index can be read, as in an exported graph, a list becomes the whole table."""
    own_grids, device = grids_of(book, inputs, True), packer.device
    if None in own_grids and not modes.can_read_indices(inputs.tensors):
        own_grids = grids_of(book, inputs, False)
    rows: Sequence[Any] = own_grids
    if lists := None in own_grids and listed(book, inputs, own_grids, packer.sizes, device):
        rows = [grid or lists[number].plan.rows for number, grid in enumerate(own_grids)]
    results = models.results_of(packer.tables, rows, packer.titles, device)
    inputs = with_results(inputs, own_grids, results)
    return with_addresses(inputs, lists) if lists else inputs


def domains_of(structure: Sequence[Any]) -> list[int]:
    """How many each table has."""
    return [*{e.table: e.domains for e in structure if isinstance(e, PredicateEntry)}.values()]


def listed_for_a_graph(
    book: Book, inputs: Inputs, own_grids: Grids, device: torch.device
) -> tuple[dict[int, Listed], tuple[int, ...]]:
    """A graph puts the sizes of the domains after the integers. They come back without those."""
    counts = domains_of(inputs.structure)
    integers, flat = inputs.integers[: -sum(counts)], iter(inputs.integers[-sum(counts) :])
    sizes = tuple([tuple([next(flat) for _ in range(count)]) for count in counts])
    return listed(book, inputs._replace(integers=integers), own_grids, sizes, device), integers


def addressed(book: Book, inputs: Inputs) -> Inputs:
    """With the addresses that a compiled graph has left out, if it has."""
    structure, tensors, _, _ = inputs
    last = structure[-1]
    if not (isinstance(last, Setting) and last.name == "results" and None in last.entry):
        return inputs
    before = inputs._replace(structure=structure[:-1], tensors=tensors[: -len(last.entry)])
    lists, integers = listed_for_a_graph(book, before, last.entry, tensors[-1].device)
    return with_addresses(inputs._replace(integers=integers), lists)
