"""The quantifiers that count. Each is read in its formula's logic."""

from fastfuzzy._formula import quantifiers
from fastfuzzy._formula.api import Formula, quantifier_parts
from fastfuzzy._formula.names import Names
from fastfuzzy._logic import labels


def _counted(
    comparison: str, k: int, variables: Names, formula: Formula, where: Formula | None
) -> Formula:
    names, body, guard = quantifier_parts(variables, formula, where)
    choice = quantifiers.of_counting(comparison, k)
    return Formula(quantifiers.quantified(False, names, choice, body, guard))


def exactly(k: int, variables: Names, formula: Formula, where: Formula | None = None) -> Formula:
    """That just k of the groundings that `where` lets through hold.

    In the product logics it is the probability of that, for independent events and with no shift.
    """
    return _counted(labels.EXACTLY, k, variables, formula, where)


def at_least(k: int, variables: Names, formula: Formula, where: Formula | None = None) -> Formula:
    """That k or more hold. The arguments are those of `exactly`."""
    return _counted(labels.AT_LEAST, k, variables, formula, where)


def at_most(k: int, variables: Names, formula: Formula, where: Formula | None = None) -> Formula:
    """That k or fewer hold. The arguments are those of `exactly`."""
    return _counted(labels.AT_MOST, k, variables, formula, where)
