"""Quantifiers, and the aggregate of several rules, from what the user has chosen."""

from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy import _checks, _stock, fuzzy_ops
from fastfuzzy._base import caches
from fastfuzzy._base.exponents import NUMBERS, exponent
from fastfuzzy._base.protocols import Ranks, Sharded
from fastfuzzy._formula import bound
from fastfuzzy._formula.bound import Binding, Bound, Own
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.program import MAX_AXES, POWER_MEAN
from fastfuzzy._logic import labels
from fastfuzzy._logic.aggregators import (
    COUNTING,
    FAMILIES,
    NO_P,
    PMEAN,
    PMEAN_ERROR,
    Aggregator,
    Family,
)
from fastfuzzy._logic.nodes import may_eliminate


class Choice(NamedTuple):
    aggregator: Aggregator | None  # None for the user's own
    binding: Binding  # of p, or of that operator
    ranks: Ranks | None = None  # if it is sharded
    counting: labels.Counting | None = None


def of_family(family: Family, p: Any, eps: float, device: torch.device) -> Choice:
    if type(p) in NUMBERS and not is_dynamo_compiling():
        return _of_a_number(family.operator, p, eps)
    if type(p) in NUMBERS:
        binding = Binding(_checks.exponent_for(p, device))
    else:
        with torch.enable_grad():  # the mode that counts is the one in which it is read
            binding = Binding(_checks.exponent_for(p, device))
        if isinstance(p, Tensor) and isinstance(binding.value, Tensor):
            binding.source = p
    return Choice(family.member(binding.value, eps), binding)


@caches.memo
def _of_a_number(operator: str, p: float, eps: float) -> Choice:
    return Choice(FAMILIES[operator].member(exponent(p), eps), Binding(exponent(p)))


def of_exponent(is_universal: bool, p: Any, device: torch.device) -> Choice:
    return of_family(PMEAN_ERROR if is_universal else PMEAN, p, _checks.default_eps(), device)


def of_operator(operator: Any, device: torch.device) -> Choice:
    if isinstance(operator, Sharded) and (parts := operator._in_parts()):
        local, ranks = parts
        aggregator, binding, *_ = of_operator(local, device)
        return Choice(aggregator, binding, ranks)
    if (stock := _stock.identify(operator)) is None:
        return Choice(None, Binding(Own(operator)))
    return of_family(stock.family, stock.exponent(operator), stock.shift(operator), device)


def check_aggregator(aggregator: Any, p: Any, name: str = "aggregator") -> None:
    if not isinstance(aggregator, fuzzy_ops.AggregationOperator):
        raise TypeError(
            f"{name} must be an instance of an AggregationOperator, such as "
            f"fuzzy_ops.AggregMin(), not {aggregator!r}"
        )
    if isinstance(p, Tensor) or p != 2:
        raise ValueError(f"the aggregator {aggregator!r} replaces p, but p={p} was given too")


def of_counting(comparison: str, number: Any) -> Choice:
    if not _checks.is_whole_number(number):
        raise TypeError(f"{comparison} counts to a whole number, not {number!r}")
    if not 0 <= (number := index(number)) <= labels.MAX_NUMBER:
        raise ValueError(
            f"{comparison} counts to a number from 0 to {labels.MAX_NUMBER:,}, not {number}"
        )
    counting = labels.Counting(comparison, number)
    return Choice(Aggregator(COUNTING, False, 0.0), Binding(NO_P), None, counting)


def quantified(
    is_universal: bool, names: Names, choice: Choice, body: Bound, guard: Bound | None = None
) -> Bound:
    label = labels.Quantified(is_universal, names, choice.aggregator, choice.ranks, choice.counting)
    if guard is None:
        found = bound.quantified(label, body, choice.binding)
    else:
        found = bound.over(label, [body, guard], (choice.binding,))
    if (count := len(found.sizes) + len(names)) > MAX_AXES and not may_eliminate(label):
        raise bound.TooWideError(
            f"at most {MAX_AXES} variables can be free at once, but {count} are. Only a sum or a "
            "maximum takes more"
        )
    return found


def weighted(body: Bound, weights: Bound, choice: Choice) -> Bound:
    """The body of a quantifier that has weights."""
    if choice.aggregator is None or choice.ranks is not None:
        raise ValueError(
            "weights need one of the aggregators of fuzzy_ops, not a sharded one or one of your own"
        )
    return bound.over(labels.WEIGHTED, [body, weights])


def takes_numbers(choice: Choice) -> bool:
    """Whether weights that are numbers can be constants of the aggregator's own launch."""
    aggregator, p = choice.aggregator, choice.binding.value
    is_mean = aggregator is not None and aggregator.reducer == POWER_MEAN
    return is_mean and type(p) is float and p >= 1


def total(
    rules: Bound,
    choice: Choice,
    weights: tuple[float, ...] | Binding | None,
    faults: Sequence[Bound],
) -> Bound:
    """Over the variable RULE."""
    if isinstance(weights, Binding):
        label = labels.Total(choice.aggregator, None, True)
        return bound.over(label, [rules, *faults], (choice.binding, weights))
    return bound.over(labels.Total(choice.aggregator, weights), [rules, *faults], (choice.binding,))
