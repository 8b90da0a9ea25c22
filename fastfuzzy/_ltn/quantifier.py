"""`ltn.Quantifier.__call__`: p-means fuse the whole body, and other aggregators get its grid."""

from collections.abc import Callable
from typing import Any

import ltn
import torch

from fastfuzzy import _checks, fuzzy_ops
from fastfuzzy._formula import tree
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._ltn import grounding, operators, predicate, results
from fastfuzzy._runtime import modes

_FUSED = {"f": "AggregPMeanError", "e": "AggregPMean"}
_STOCK_COMPUTE_MASK = ltn.Quantifier.compute_mask


def call(
    self: Any,
    vars: Any,
    formula: Any,
    cond_vars: Any = None,
    cond_fn: Callable[..., Any] | None = None,
    **options: Any,
) -> Any:
    if (cond_vars is None) != (cond_fn is None):
        raise ValueError("a guard needs both 'cond_vars' and 'cond_fn', but only one was given")
    variables = _variables(vars, "vars")
    if not isinstance(formula, ltn.LTNObject):
        raise TypeError(f"'formula' must be an LTNObject, not {type(formula)}")
    results.check_range(formula)
    guard_variables = [] if cond_vars is None else _variables(cond_vars, "cond_vars")
    if cond_fn is not None and not callable(cond_fn):
        raise TypeError(f"'cond_fn' must be callable, not {type(cond_fn)}")

    bound = _labels(variables)
    grid = {*formula.free_vars, *_labels(guard_variables)}
    for name in bound:
        if name not in grid:
            raise ValueError(f"cannot quantify over {name!r}: the formula has {formula.free_vars}")

    fusable = (
        operators.stock_name(self.agg_op) == _FUSED.get(self.quantifier, "")
        and self.compute_mask is _STOCK_COMPUTE_MASK
        and options.keys() <= {"p", "stable"}
        and operators.is_one_exponent(self.agg_op, options.get("p"))
        and len(grid) <= MAX_AXES
        and modes.is_eager()
    )
    body = results.term_of(formula, is_read_at_once=True) if fusable and bound else None
    guard_sizes = grounding.grid_of(guard_variables) if guard_variables else None
    if body is None or (cond_fn is not None and guard_sizes is None):
        result = _on_the_grid(self, bound, formula, guard_variables, cond_fn, options)
    else:
        guard = None if guard_sizes is None else _guard(guard_variables, guard_sizes, cond_fn)
        result = _fused(self, bound, body.node, guard, **options)
    ltn.undiag(*variables)
    return result


def _variables(given: Any, name: str) -> list[Any]:
    variables = given if isinstance(given, list) else [given]
    for variable in variables:
        if not isinstance(variable, ltn.Variable):
            raise TypeError(f"'{name}' must be a Variable or a list of them, not {type(variable)}")
    return variables


def _labels(variables: list[Any]) -> list[str]:
    return list(dict.fromkeys([variable.free_vars[0] for variable in variables]))


def _guard(variables: list[Any], sizes: dict[str, int], condition: Any) -> tree.Atom:
    """Calls the condition as LTNtorch does, on every tuple of its own variables."""

    def run(batches: list[torch.Tensor]) -> Any:
        return condition(*[ltn.LTNObject(batch, list(sizes)) for batch in batches])

    spares_rows = ltn.Predicate.forward is predicate.predicate
    mask = grounding.call(run, condition, variables, sizes, spares_rows)
    _checks.bool_mask(mask := torch.reshape(mask, tuple(sizes.values())))
    # Backward reads it again, and by then the user may have changed their own.
    return tree.Atom(mask.clone(), tuple(sizes), True)


def _fused(
    quantifier: Any,
    bound: list[str],
    body: tree.Node,
    guard: tree.Atom | None,
    p: Any = None,
    stable: bool | None = None,
) -> Any:
    aggregator = quantifier.agg_op
    p = _checks.exponent_for(aggregator.p if p is None else p, body.device)
    eps = operators.shift_of(aggregator, stable)
    try:
        kind = tree.FORALL if quantifier.quantifier == "f" else tree.EXISTS
        rule = tree.Quantified(kind, tuple(bound), eps, p, body, guard)
    except ValueError as error:  # torch's own error for clashing sizes or devices
        raise RuntimeError(str(error)) from None
    value, names = results.value_of(rule), list(rule.sizes)
    if guard is not None:
        # LTNtorch moves a guard's variables to the front, and returns float64.
        order = [name for name in {**guard.sizes, **rule.sizes} if name not in bound]
        value, names = value.permute([names.index(name) for name in order]), order
        value = value.double().contiguous()
    return results.Result(value, names)


def _on_the_grid(
    quantifier: Any,
    bound: list[str],
    formula: Any,
    guard_variables: list[Any],
    condition: Callable[..., Any] | None,
    options: dict[str, Any],
) -> Any:
    formula, aggregator = results.stand_in(formula), quantifier.agg_op
    if condition is not None:
        formula, mask = quantifier.compute_mask(formula, guard_variables, condition, bound)
    dims = [formula.free_vars.index(name) for name in bound]
    empty = formula.value.numel() == 0
    if empty and operators.stock_name(aggregator) == "AggregMin":
        aggregator = fuzzy_ops.AggregMin()  # LTNtorch's raises
    if condition is None:
        value = aggregator(formula.value, dim=tuple(dims), **options)
    else:
        value = aggregator(formula.value, dims, mask=mask.value, **options).double()
    if empty or condition is not None:
        value = torch.where(value.isnan(), float(quantifier.quantifier == "f"), value)
    return ltn.LTNObject(value, [name for name in formula.free_vars if name not in bound])
