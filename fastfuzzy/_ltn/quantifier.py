"""`ltn.Quantifier.__call__`: stock aggregators fuse the whole body, and others get its grid."""

from collections.abc import Callable
from typing import Any

import ltn
import torch

from fastfuzzy import _checks, _stock
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._base.protocols import Sharded
from fastfuzzy._formula import quantifiers
from fastfuzzy._formula.bound import ClashError
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._ltn import batching as stacking
from fastfuzzy._ltn import grounding, operators, results, terms
from fastfuzzy._ltn_source import edits

_IS_UNIVERSAL = {"f": True, "e": False}
# Without gradients a waiting rule is all that holds its atoms, so they must be few.
_MOST_HELD_WITHOUT_GRAD = 2**10


def call(self: Any, *arguments: Any, **options: Any) -> Any:
    return _call(self, False, *arguments, **options)


def call_rowwise(self: Any, *arguments: Any, **options: Any) -> Any:
    """The result waits for SatAgg, and with it the calls that it needs."""
    return _call(self, True, *arguments, **options)


def _call(
    self: Any,
    may_wait: bool,
    /,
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

    bound = tuple(dict.fromkeys([variable.free_vars[0] for variable in variables]))
    result = None
    if modes.is_eager() and bound and (cond_fn is None or _masks_as_stock(self)):
        result = _fused(self, bound, formula, guard_variables, cond_fn, options, may_wait)
    if result is None:
        result = _on_the_grid(self, [*bound], formula, guard_variables, cond_fn, options)
    ltn.core.undiag(*variables)
    return result


def _masks_as_stock(quantifier: Any) -> bool:
    return edits.is_stock("core.Quantifier.compute_mask", quantifier.compute_mask)


def _variables(given: Any, name: str) -> list[Any]:
    variables = given if isinstance(given, list) else [given]
    for variable in variables:
        if not isinstance(variable, ltn.Variable):
            raise TypeError(f"'{name}' must be a Variable or a list of them, not {type(variable)}")
    return variables


def _fused(
    quantifier: Any,
    bound: tuple[str, ...],
    formula: Any,
    guard_variables: list[Any],
    condition: Callable[..., Any] | None,
    options: dict[str, Any],
    may_wait: bool,
) -> Any:
    """The result of one fused quantifier, or None where the aggregator must get the grid."""
    aggregator, is_universal = quantifier.agg_op, _IS_UNIVERSAL.get(quantifier.quantifier)
    stock = _stock.identify(aggregator)
    if is_universal is None or stock is None or options.keys() - stock.family.parameters:
        return None
    p = stock.exponent(aggregator, options.get("p"))
    if not operators.is_one_exponent(aggregator, p):
        return None
    names = {*formula.free_vars, *[variable.free_vars[0] for variable in guard_variables]}
    if len(names) > MAX_AXES or not names.issuperset(bound):
        return None
    batching = grounding.batching_of(guard_variables) if guard_variables else None
    may_wait = may_wait and not torch_internals.has_saved_tensor_hooks()
    body = results.term_of(formula, is_read_at_once=condition is None and not may_wait)
    if body is None or (condition is not None and batching is None):
        return None
    operands = [body] if batching is None else [body, _guard(guard_variables, batching, condition)]
    family, device = stock.family, body.formula.device
    # An empty guard gives an extreme its own neutral value, whichever quantifier it stands for.
    if (
        batching
        and family.empty is not None
        and 0 not in (*batching.grid, *body.formula.sizes.values())
    ):
        is_universal = bool(family.empty)
    choice = quantifiers.of_family(
        family, p, stock.shift(aggregator, options.get("stable")), device
    )
    try:
        rule = quantifiers.quantified(is_universal, bound, choice, *[t.formula for t in operands])
    except ClashError as error:  # torch's own type of error for this
        raise RuntimeError(str(error)) from None
    free = [*rule.sizes]
    if may_wait and (batching is None or not free):
        term = terms.Term(rule, operands)
        if torch.is_grad_enabled() or term.held_values <= _MOST_HELD_WITHOUT_GRAD:
            result = results.Result(term, free)
            result._is_rule = result._is_guarded = batching is not None
            return result
    if body.awaits:
        terms.run_calls([rule], with_others=True)
        terms.fill_in(rule)
    sketch = terms.sketch_of(rule)
    if batching is None:
        # Without gradients its atoms are not copies, and so cannot wait.
        waits = stacking.waits_for_others(sketch) and torch.is_grad_enabled()
        truths = terms.Term(rule, operands) if waits else terms.value_of(rule)
        result = results.Result(truths, free, sketch, body.notes)
        result._is_rule = True
    else:  # LTNtorch moves a guard's variables to the front, and returns float64
        value = terms.value_of(rule)
        order = [name for name in dict.fromkeys([*batching.names, *free]) if name in free]
        value = value if order == free else value.permute([free.index(name) for name in order])
        result = results.Result(value.double().contiguous(), order, sketch, body.notes)
    if body.held_values > _MOST_HELD_WITHOUT_GRAD and not (free or torch.is_grad_enabled()):
        result.keep_as_a_number()
    return result


def _guard(variables: list[Any], batching: grounding.Batching, condition: Any) -> terms.Term:
    """Calls the condition as LTNtorch does, on every tuple of its own variables."""
    batches = grounding.all_rows(variables, batching)
    mask = condition(*[ltn.LTNObject(batch, [*batching.names]) for batch in batches])
    _checks.bool_mask(mask := torch.reshape(mask, batching.grid))
    # Backward reads it again, and by then the user may have changed their own.
    return terms.atom(mask.clone(), batching.names)


def _on_the_grid(
    quantifier: Any,
    bound: list[str],
    formula: Any,
    guard_variables: list[Any],
    condition: Callable[..., Any] | None,
    options: dict[str, Any],
) -> Any:
    aggregator, body = quantifier.agg_op, formula
    formula = results.stand_in(formula, operators.is_fused(aggregator))
    if condition is not None:
        formula, mask = quantifier.compute_mask(formula, guard_variables, condition, bound)
    for name in bound:
        if name not in formula.free_vars:
            raise ValueError(f"cannot quantify over {name!r}: the formula has {formula.free_vars}")
    dims = [formula.free_vars.index(name) for name in bound]
    truths, guard = formula.value, None if condition is None else mask.value
    if guard is None:
        value = aggregator(truths, dim=tuple(dims), **options)
    else:
        value = aggregator(truths, dims, mask=guard, **options).double()
    vacuous = float(quantifier.quantifier == "f")
    if isinstance(aggregator, Sharded):
        value = torch.where(aggregator._occupied_rows(truths, dims, guard), value, vacuous)
    elif guard is not None or truths.numel() == 0:
        value = torch.where(value.isnan(), vacuous, value)
    free = [name for name in formula.free_vars if name not in bound]
    return results.unfused(value, free, aggregator, (truths, formula.free_vars), [body])
