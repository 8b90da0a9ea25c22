"""`ltn.Connective.__call__`: stock connectives build a formula, and the rest run at once."""

import inspect
from typing import Any, NamedTuple

import ltn
import torch
from torch import Tensor

from fastfuzzy import _stock
from fastfuzzy._base import modes
from fastfuzzy._formula import bound
from fastfuzzy._formula.bound import Bound
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._logic import connectives
from fastfuzzy._logic.labels import NEGATION, Connected
from fastfuzzy._ltn import operators, results, terms
from fastfuzzy._runtime.machines import constant
from fastfuzzy._traced.operators import is_traced

_HOST = torch.device("cpu")  # where a scalar may lie for any device


class _Equivalence(NamedTuple):
    conjunction: "_Meaning"
    implication: "_Meaning"


class _Traced(NamedTuple):
    label: Connected
    values: list[Any]  # of its parameters


_Meaning = Connected | _Traced | _Equivalence


def call(self: Any, *operands: Any, **options: Any) -> Any:
    operator = self.connective_op
    if len(operands) != 2 and isinstance(operator, ltn.fuzzy_ops.BinaryConnectiveOperator):
        raise ValueError(f"{operator!r} takes two operands, but got {len(operands)}")
    if len(operands) != 1 and isinstance(operator, ltn.fuzzy_ops.UnaryConnectiveOperator):
        raise ValueError(f"{operator!r} takes one operand, but got {len(operands)}")
    for operand in operands:
        if not isinstance(operand, ltn.LTNObject):
            raise TypeError(f"a connective's operands must be LTNObjects, not {type(operand)}")
    for operand in operands:
        results.check_range(operand)

    meaning = _meaning(operator, options.get("stable")) if modes.is_eager() else None
    is_negation = meaning == NEGATION
    if is_negation and not operands[0].free_vars and not results.awaits(operands[0]):
        # On a ground fact the copy for a formula would cost as much as this does.
        truth = results.tensor_of(operands[0])
        if not truth.dim() and truth.is_floating_point():
            return results.Result(torch.sub(constant(1.0, truth.dtype, _HOST), truth), [])
    if is_negation and (negated := results.term_of(operands[0])):
        formula = bound.negation(negated.formula)
        return results.Result(terms.Term(formula, (negated,)), [*formula.sizes])
    if meaning is not None and not is_negation:
        found = [term for operand in operands if (term := results.term_of(operand))]
        names = {name for term in found for name in term.formula.sizes}
        try:
            if len(found) == len(operands) and len(names) <= MAX_AXES:
                formula = _connected(meaning, [term.formula for term in found])
                term = terms.Term(formula, found)
                if formula.node.has_parameters:
                    term.needs_grad |= any(
                        each.source is not None and each.value.requires_grad
                        for each in formula.bindings
                    )
                return results.Result(term, [*formula.sizes])
        except ValueError:
            pass  # clashing sizes or devices: below they fail, or work, as in LTNtorch

    stand_ins = [results.stand_in(operand, operators.is_fused(operator)) for operand in operands]
    flat, variables, sizes = ltn.core.process_ltn_objects(stand_ins)
    result = _apply(operator, [operand.value for operand in flat], options)
    result = result.reshape(sizes)
    return results.unfused(result, variables, operator, (result, variables), operands)


def _meaning(operator: Any, stable: bool | None) -> _Meaning | None:
    if is_traced(operator):
        return _Traced(operator._meaning(stable), operator._values())
    stock = _stock.identify(operator)
    if stock is None:
        return None
    if stock.name in _stock.KINDS:
        return stock.meaning(operator, stable)
    if stock.name == "Equiv":
        both, implies = _meaning(operator.and_op, stable), _meaning(operator.implies_op, stable)
        if both and implies and _is_binary(both) and _is_binary(implies):
            return _Equivalence(both, implies)
    return None


def _is_binary(meaning: _Meaning) -> bool:
    label = meaning.label if isinstance(meaning, _Traced) else meaning
    return isinstance(label, _Equivalence) or label.connective.role != connectives.NEGATION


def _connected(meaning: _Meaning, operands: list[Bound]) -> Bound:
    if isinstance(meaning, Connected):
        is_binary = len(operands) == 2
        return bound.connected(meaning, *operands) if is_binary else bound.over(meaning, operands)
    if isinstance(meaning, _Traced):
        scalars = tuple([bound.scalar(value, operands[0].device) for value in meaning.values])
        return bound.over(meaning.label, operands, scalars)
    both_ways = [_connected(meaning.implication, pair) for pair in (operands, operands[::-1])]
    return _connected(meaning.conjunction, both_ways)


def _apply(operator: Any, values: list[Tensor], options: dict[str, Any]) -> Tensor:
    """LTNtorch ignores every option, so one that the operator does not take must not fail."""
    if not options:
        return operator(*values)
    if operators.stock_name(operator) == "Equiv":
        directions = [_apply(operator.implies_op, pair, options) for pair in (values, values[::-1])]
        return _apply(operator.and_op, directions, options)
    try:
        parameters = inspect.signature(operator).parameters
    except ValueError:  # a builtin
        return operator(*values)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        options = {name: value for name, value in options.items() if name in parameters}
    return operator(*values, **options)
