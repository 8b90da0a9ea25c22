"""Reports tables that are out of range, and terms that are at fault."""

from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import modes
from fastfuzzy._formula import evaluate
from fastfuzzy._formula.api import Formula
from fastfuzzy._formula.bound import Bound
from fastfuzzy._theory import reading
from fastfuzzy._theory.scope import Fault


def sound_formula(formula: Bound, read: reading.Reading) -> Formula:
    """It raises if a term is at fault. Where values cannot be read, it is then NaN instead."""
    tensors = [each.value for each in formula.bindings if isinstance(each.value, Tensor)]
    if not (modes.seems_eager() and all(map(modes.holds_values, tensors))):
        return Formula(read.poisoned(formula))
    raise_any(read.faults)
    return Formula(formula)


def check_table(name: str, table: Tensor) -> None:
    _checks.in_unit_range(table, f"the truth values of {name!r}")


def raise_any(faults: list[Fault]) -> None:
    for fault in faults:
        if evaluate.value_of(fault.formula):
            raise fault.error() from None
