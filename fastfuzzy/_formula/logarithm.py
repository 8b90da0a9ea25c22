"""A formula's `log_value`: from its loss where that is sure to do, and else in logarithms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._formula import bound, evaluate, quantifiers
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._formula.quantifiers import Choice
from fastfuzzy._ir.program import EXP_OF_MEAN, POWER_MEAN
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.form import flatten
from fastfuzzy._logic.nodes import Node

# Up to this, 1 - the loss has lost at most three bits.
_LARGEST_LOSS = 0.875


def in_logarithms(formula: Bound) -> Bound:
    return bound.over(labels.Logarithm(formula.node.dtype), [formula])


def of_rules(rules: Bound, choice: Choice, weights: Binding | None) -> Bound:
    """Their aggregate is a quantifier like any other."""
    body = rules
    if weights is not None:
        body = quantifiers.weighted(rules, bound.atom(weights, (labels.RULE,), False), choice)
    whole = quantifiers.quantified(True, (labels.RULE,), choice, body)
    return bound.over(labels.Logarithm(rules.node.dtype), [whole])


def of(formula: Bound) -> Tensor:
    if modes.is_eager() and _traits(formula.node).is_a_mean:
        found = if_plain_will_do(formula, lambda: evaluate.value_of(bound.negation(formula)))
        if found is not None:
            return found
    return evaluate.value_of(in_logarithms(formula))


def if_plain_will_do(formula: Bound, loss_of: Callable[[], Tensor]) -> Tensor | None:
    """A p-mean is tried in plain arithmetic first, which may be a contraction and far quicker."""
    if formula.device.type != "cpu" or not modes.is_eager():
        return None
    _, tensors, parameters, _ = evaluate.task_of(formula)
    if is_gentle(formula.node, tensors, parameters) and is_small(loss := loss_of()):
        return of_loss(loss)
    return None


def is_small(loss: Tensor) -> bool:
    """It is never read where that would wait for a GPU."""
    is_readable = modes.is_eager() and loss.is_cpu and torch_internals.is_plain(loss)
    if not is_readable or loss.dtype.itemsize < torch.float32.itemsize:
        return False
    return (
        bool((loss.detach() <= _LARGEST_LOSS).all()) if loss.dim() else loss.item() <= _LARGEST_LOSS
    )


def of_loss(loss: Tensor) -> Tensor:
    return loss.neg().log1p()


def of_both_sides(value: Tensor, loss: Tensor) -> Tensor:
    """For what cannot be computed again."""
    is_mostly_true, is_false = loss < value, value == 0
    direct = torch.where(is_false, -torch.inf, torch.where(is_false, 1.0, value).log())
    return torch.where(is_mostly_true, of_loss(torch.where(is_mostly_true, loss, 0.0)), direct)


def is_gentle(node: Node, tensors: Sequence[Tensor], parameters: Sequence[Any]) -> bool:
    """Whether a truth that underflows cannot show in the value, and it may be computed twice."""
    traits = _traits(node)
    if traits.is_steep or node.is_sharded or any(type(p) is not float for p in parameters):
        return False
    may_have_a_learnt_p = any(each.is_floating_point() and not each.dim() for each in tensors)
    has_ordinary_p = all(p >= 1 for p in parameters) and not may_have_a_learnt_p
    return has_ordinary_p or not traits.has_unshifted_mean


class _Traits(NamedTuple):
    is_a_mean: bool
    is_steep: bool  # something's slope has no bound near 0
    has_unshifted_mean: bool  # which is steep if its p is under 1


@caches.memo
def _traits(node: Node) -> _Traits:
    found = [each.label for each in flatten(node)]
    top = next(each for each in found[::-1] if each != labels.NEGATION)
    found += [
        part
        for each in found
        if isinstance(each, labels.Clausal)
        for part in (each.disjunction, each.negation)
    ]
    aggregating = [each for each in found if isinstance(each, (labels.Quantified, labels.Total))]
    unshifted = [e.aggregator.reducer for e in aggregating if e.aggregator and not e.aggregator.eps]
    goguen = labels.Connected(connectives.GOGUEN, (0.0,))
    is_traced = any(isinstance(each, labels.Connected) and each.is_traced for each in found)
    mean = top.aggregator if isinstance(top, labels.Quantified) else None
    return _Traits(
        mean is not None and mean.reducer == POWER_MEAN,
        is_traced or goguen in found or EXP_OF_MEAN in unshifted,
        POWER_MEAN in unshifted,
    )
