"""One formula from text."""

from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import modes
from fastfuzzy._formula import evaluate, quantifiers
from fastfuzzy._formula.api import Formula, watched
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._theory import reading, symbols, uses
from fastfuzzy._theory.scope import Fault, Symbol, World


def rule(text: str, /, **symbols: Any) -> Formula:
    """The formula that the text states. A name that is only an argument, and no symbol, is free."""
    return _formula(uses.parsed(text, "the rule"), symbols)


def _formula(written: uses.Rule, given: dict[str, Any]) -> Formula:
    given, found = symbols.by_normal_name(given), uses.uses_in(written.tree)
    spare = [name for name in given if all(use.name != name for use in found)]
    free: dict[str, int] = {}
    for use in found:
        if use.name not in given and not (use.is_bare_term and not use.is_in_a_range):
            raise uses.missing(written, use, spare)
        if use.name not in given:
            free.setdefault(use.name, use.at)
    if spare:
        raise uses.unused(spare[0], [use.name for use in found])

    names = {use.name: None for use in found if use.name in given and not use.is_exponent}
    values = {name: symbols.checked(name, given[name]) for name in names}
    device = symbols.common_device(
        {name: value.device for name, value in values.items() if not isinstance(value, int)}
    )
    exponents = {
        use.name: _exponent(use.name, given[use.name], device) for use in found if use.is_exponent
    }
    defaults = [quantifiers.of_exponent(is_universal, 2, device) for is_universal in (True, False)]
    world = World(
        {name: _symbol(name, value) for name, value in values.items()}, device, modes.seems_eager()
    )
    read = reading.read(written, world, reading.Choices(defaults[0], defaults[1], exponents), free)
    return sound_formula(read.formula, read)


def sound_formula(formula: Bound, read: reading.Reading) -> Formula:
    """It raises if a term is at fault. Where values cannot be read, it is then NaN instead."""
    tensors = [each.value for each in formula.bindings if isinstance(each.value, Tensor)]
    if not (modes.seems_eager() and all(map(modes.holds_values, tensors))):
        return Formula(read.poisoned(formula))
    raise_any(read.faults)
    return Formula(formula)


def _exponent(name: str, given: Any, device: torch.device) -> Binding:
    symbols.checked_exponent(name, given, device)
    return quantifiers.of_exponent(True, given, device).binding


def _symbol(name: str, value: Tensor | int | Bound) -> Symbol:
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point():
        check_table(name, value)
    return watched(value, (), name)


def check_table(name: str, table: Tensor) -> None:
    _checks.in_unit_range(table, f"the truth values of {name!r}")


def raise_any(faults: list[Fault]) -> None:
    for fault in faults:
        if evaluate.value_of(fault.formula):
            raise fault.error() from None
