"""One formula from text."""

from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._formula import quantifiers
from fastfuzzy._formula.api import Formula, watched
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._ground.predicates import Predicate
from fastfuzzy._theory import grounding, reading, symbols, uses
from fastfuzzy._theory.book import Book, book_of
from fastfuzzy._theory.inputs import Packer
from fastfuzzy._theory.scope import Symbol, World
from fastfuzzy._theory.soundness import check_table, sound_formula
from fastfuzzy._theory.statement import Rules


def rule(text: str, /, **symbols: Any) -> Formula:
    """The formula that the text states. A name that is only an argument, and no symbol, is free."""
    return _formula(uses.parsed(text, "the rule"), symbols)


def _formula(written: uses.Rule, given: dict[str, Any]) -> Formula:
    given, found = symbols.by_normal_name(given), uses.uses_in(written.tree)
    spare = [name for name in given if all(use.name != name for use in found)]
    free: dict[str, None] = {}
    for use in found:
        if use.name not in given and not (use.is_bare_term and not use.is_in_a_range):
            raise uses.missing(written, use, spare)
        if use.name not in given:
            free[use.name] = None
    if spare:
        raise uses.unused(spare[0], [use.name for use in found])

    names = {use.name: None for use in found if use.name in given and not use.is_exponent}
    values = {name: symbols.checked(name, given[name]) for name in names}
    if any(isinstance(value, Predicate) for value in values.values()):
        # A formula's own models have run by now, and must not run again.
        ran = {name: Formula(each) for name, each in values.items() if isinstance(each, Bound)}
        return _over_predicates(_book(written.text, (*free,)), {**given, **ran})
    device = symbols.common_device(
        {name: value.device for name, value in values.items() if not isinstance(value, int)}
    )
    exponents = {
        use.name: _exponent(use.name, given[use.name], device) for use in found if use.is_exponent
    }
    defaults = [quantifiers.of_exponent(is_universal, 2, device) for is_universal in (True, False)]
    only_weights = uses.only_weights(found)
    named = {name: _symbol(name, value, name in only_weights) for name, value in values.items()}
    world = World(named, device, modes.seems_eager(), only_weights)
    read = reading.read(
        written, world, reading.Choices(defaults[0], defaults[1], exponents), [*free]
    )
    return sound_formula(read.formula, read)


@torch_internals.constant_when_compiled
def _book(text: str, free: tuple[str, ...]) -> Book:
    return _kept_book(text, free)


@caches.memo
def _kept_book(text: str, free: tuple[str, ...]) -> Book:
    return book_of((0,), (text,), None, True, free)


def _over_predicates(book: Book, given: dict[str, Any]) -> Formula:
    """Their models run now, as for a theory of this one rule."""
    packer = Packer()
    packer.symbols(book, given)
    packer.structure.append(packer.mean(2))
    rules = Rules(book, grounding.grounded(book, packer.inputs(), packer))
    for name, table in rules.tables:
        check_table(name, table.value)
    if modes.seems_eager():
        for binding in rules.given.tensors:
            binding.watch((), torch_internals.version_of(binding.value))
    return sound_formula(rules.formulas[0], rules.readings[0])


def _exponent(name: str, given: Any, device: torch.device) -> Binding:
    symbols.checked_exponent(name, given, device)
    return quantifiers.of_exponent(True, given, device).binding


def _symbol(name: str, value: Any, is_weights: bool) -> Symbol:
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point() and not is_weights:
        check_table(name, value)
    return watched(value, (), name)
