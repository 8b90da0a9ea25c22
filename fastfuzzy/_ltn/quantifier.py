"""`ltn.Quantifier.__call__`: stock aggregators fuse the whole body, and others get its grid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ltn
import torch

from fastfuzzy import _checks, _stock
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._base.protocols import Sharded
from fastfuzzy._formula import quantifiers
from fastfuzzy._formula.bound import Bound, ClashError
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._ltn import batching as stacking
from fastfuzzy._ltn import grounding, operators, results, terms
from fastfuzzy._ltn.results import Result
from fastfuzzy._ltn.terms import Term
from fastfuzzy._ltn_source import edits

_IS_UNIVERSAL = {"f": True, "e": False}
# Without gradients a waiting rule is all that holds its atoms, so they must be few.
_MOST_HELD_WITHOUT_GRAD = 2**10


class _Guard(NamedTuple):
    variables: list[Any]
    condition: Callable[..., Any]


def _call_that(may_wait: bool) -> Callable[..., Any]:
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
        guard = None if cond_fn is None else _Guard(_variables(cond_vars, "cond_vars"), cond_fn)
        if guard and not callable(cond_fn):
            raise TypeError(f"'cond_fn' must be callable, not {type(cond_fn)}")

        bound = (*{variable.free_vars[0]: None for variable in variables},)
        result = None
        if modes.is_eager() and bound and (guard is None or _masks_as_stock(self)):
            result = _fused(self, bound, formula, guard, options, may_wait)
        if result is None:
            result = _on_the_grid(self, [*bound], formula, guard, options)
        ltn.core.undiag(*variables)
        return result

    return call


call = _call_that(may_wait=False)
call_rowwise = _call_that(may_wait=True)  # for SatAgg, and with it wait the calls that it needs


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
    guard: _Guard | None,
    options: dict[str, Any],
    may_wait: bool,
) -> Any:
    """The result of one fused quantifier, or None where the aggregator must get the grid."""
    aggregator, is_universal = quantifier.agg_op, _IS_UNIVERSAL.get(quantifier.quantifier)
    stock = _stock.identify(aggregator)
    if is_universal is None or stock is None:
        return None
    family, p = stock.family, stock.exponent(aggregator, options.get("p"))
    if (options and options.keys() - family.parameters) or not operators.is_one_exponent(
        aggregator, p
    ):
        return None
    batching = grounding.batching_of(guard.variables) if guard else None
    names = {*formula.free_vars, *batching.names} if batching else {*formula.free_vars}
    if len(names) > MAX_AXES or not names.issuperset(bound) or (guard and not batching):
        return None
    may_wait = may_wait and not torch_internals.has_saved_tensor_hooks()
    if (body := results.term_of(formula, is_read_at_once=not (guard or may_wait))) is None:
        return None
    mask = _mask(guard, batching) if guard and batching else None
    # An empty guard gives an extreme its own neutral value, whichever quantifier it stands for.
    if mask and family.empty is not None and mask.held_values and all(body.formula.sizes.values()):
        is_universal = bool(family.empty)
    shift = stock.shift(aggregator, options.get("stable"))
    choice = quantifiers.of_family(family, p, shift, body.formula.device)
    try:
        rule = quantifiers.quantified(
            is_universal, bound, choice, body.formula, mask.formula if mask else None
        )
    except ClashError as error:  # torch's own type of error for this
        raise RuntimeError(str(error)) from None
    return _result(rule, body, mask, may_wait)


def _result(rule: Bound, body: Term, mask: Term | None, may_wait: bool) -> Result:
    free, with_grad = [*rule.sizes], torch.is_grad_enabled()
    is_small = body.held_values + (mask.held_values if mask else 0) <= _MOST_HELD_WITHOUT_GRAD
    if may_wait and (with_grad or is_small) and not (mask and free):
        result = Result(Term(rule, [body, mask] if mask else [body]), free)
        result._is_rule = result._is_guarded = mask is not None
        return result
    if body.awaits:
        terms.run_calls([rule])
        terms.fill_in(rule)
    sketch = terms.sketch_of(rule)
    if mask is None:
        # Without gradients its atoms are not copies, and so cannot wait.
        waits = with_grad and stacking.waits_for_others(sketch)
        result = Result(
            Term(rule, [body]) if waits else terms.value_of(rule), free, sketch, body.notes
        )
        result._is_rule = True
    else:  # LTNtorch moves a guard's variables to the front, and returns float64
        value = terms.value_of(rule)
        order = [name for name in dict.fromkeys([*mask.formula.sizes, *free]) if name in free]
        value = value if order == free else value.permute([free.index(name) for name in order])
        result = Result(value.double().contiguous(), order, sketch, body.notes)
    if not (with_grad or is_small or free):
        result.keep_as_a_number()
    return result


def _mask(guard: _Guard, batching: grounding.Batching) -> Term:
    """Calls the condition as LTNtorch does, on every tuple of its own variables."""
    batches = grounding.all_rows(guard.variables, batching)
    mask = guard.condition(*[ltn.LTNObject(batch, [*batching.names]) for batch in batches])
    _checks.bool_mask(mask := torch.reshape(mask, batching.grid))
    # Backward reads it again, and by then the user may have changed their own.
    return terms.atom(mask.clone(), batching.names)


def _on_the_grid(
    quantifier: Any,
    bound: list[str],
    formula: Any,
    guard: _Guard | None,
    options: dict[str, Any],
) -> Any:
    aggregator, body = quantifier.agg_op, formula
    formula = results.stand_in(formula, operators.is_fused(aggregator))
    if guard is not None:
        formula, allowed = quantifier.compute_mask(formula, *guard, bound)
    for name in bound:
        if name not in formula.free_vars:
            raise ValueError(f"cannot quantify over {name!r}: the formula has {formula.free_vars}")
    dims = [formula.free_vars.index(name) for name in bound]
    truths, mask = formula.value, None if guard is None else allowed.value
    if mask is None:
        value = aggregator(truths, dim=tuple(dims), **options)
    else:
        value = aggregator(truths, dims, mask=mask, **options).double()
    vacuous = float(quantifier.quantifier == "f")
    if isinstance(aggregator, Sharded):
        value = torch.where(aggregator._occupied_rows(truths, dims, mask), value, vacuous)
    elif mask is not None or truths.numel() == 0:
        value = torch.where(value.isnan(), vacuous, value)
    free = [name for name in formula.free_vars if name not in bound]
    return results.unfused(value, free, aggregator, (truths, formula.free_vars), [body])
