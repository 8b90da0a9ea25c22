"""`ltn.Connective.__call__`: product connectives build a formula, and the rest run at once."""

import inspect
from collections.abc import Callable
from typing import Any

import ltn
from torch import Tensor

from fastfuzzy._formula import tree
from fastfuzzy._logic import connectives
from fastfuzzy._ltn import operators, results
from fastfuzzy._runtime import modes

_KINDS = {
    "AndProd": connectives.AND,
    "OrProbSum": connectives.OR,
    "ImpliesReichenbach": connectives.REICHENBACH,
}


def call(self: Any, *operands: Any, **options: Any) -> Any:
    operator = self.connective_op
    unary = isinstance(operator, ltn.fuzzy_ops.UnaryConnectiveOperator)
    binary = isinstance(operator, ltn.fuzzy_ops.BinaryConnectiveOperator)
    if (unary and len(operands) != 1) or (binary and len(operands) != 2):
        needed = "one operand" if unary else "two operands"
        raise ValueError(f"{operator!r} takes {needed}, but got {len(operands)}")
    for operand in operands:
        if not isinstance(operand, ltn.LTNObject):
            raise TypeError(f"a connective's operands must be LTNObjects, not {type(operand)}")
    for operand in operands:
        results.check_range(operand)

    build = _builder(operator, options.get("stable")) if modes.is_eager() else None
    if build is not None:
        try:
            terms = [term for operand in operands if (term := results.term_of(operand))]
            if len(terms) == len(operands):
                node = build(*[term.node for term in terms])
                return results.Result(results.Term.over(node, terms), list(node.sizes))
        except ValueError:
            pass  # clashing sizes or devices: below they fail, or work, as in LTNtorch

    flat, names, sizes = ltn.process_ltn_objects([results.stand_in(o) for o in operands])
    result = _apply(operator, [operand.value for operand in flat], options)
    return ltn.LTNObject(result.reshape(sizes), names)


def _builder(operator: Any, stable: bool | None) -> Callable[..., tree.Node] | None:
    name = operators.stock_name(operator)
    if name == "NotStandard":
        return tree.negation
    if name in _KINDS:
        kind, eps = _KINDS[name], operators.shift_of(operator, stable)
        return lambda a, b: tree.Connected(kind, eps, a, b)
    if name == "Equiv":
        both, implies = _builder(operator.and_op, stable), _builder(operator.implies_op, stable)
        if both is not None and implies is not None:
            return lambda a, b: both(implies(a, b), implies(b, a))
    return None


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
