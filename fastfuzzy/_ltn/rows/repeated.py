"""Runs a row-wise call on the distinct rows of its hollow tensors alone.

All of it runs where `__torch_function__` is switched off.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastfuzzy._base import modes, torch_internals
from fastfuzzy._ltn.rows import row_axis
from fastfuzzy._ltn.rows.hollow import Hollow, Scope, Tiling, repeating, replaced
from fastfuzzy._ltn.rows.row_axis import RowAxis
from fastfuzzy._ltn.rows.row_rules import Batch, Call, Kind, Rule

_NUMBERS = (int, float, bool)  # `isinstance(number, Tensor)` is slow to fail


def can_spare_rows() -> bool:
    """A checkpoint must save the same tensors both times, though they may be filled in between."""
    return modes.is_eager() and not torch_internals.has_saved_tensor_hooks()


def on_distinct_rows(func: Any, rules: Sequence[Rule], args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's result, or None if it needs all the rows."""
    tensors, hollows = _tensors_in(args, kwargs)
    if not args or kwargs.get("out") is not None or not hollows or not can_spare_rows():
        return None
    first = hollows[0]
    for hollow in hollows:
        if not hollow._is_intact() or not _has_the_rows_of(hollow, first):
            return None
    # A reentrant checkpoint runs without gradients, and must draw the same masks again in backward.
    may_share_masks = torch.is_grad_enabled() or not first._memory.scope.has_gradients
    call = Call(args, kwargs, tensors, first.dim(), first._axis.dim, may_share_masks)
    for rule in rules:
        if (batch := rule.batch_of(call)) is not None and _fits(batch, hollows):
            return _run(func, rule, call, batch, hollows)
    return None


def _tensors_in(args: Any, kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Hollow]]:
    """All of them, and the hollow ones."""
    tensors: list[Tensor] = []
    hollows: list[Hollow] = []
    for argument in (*args, *kwargs.values()):
        for item in argument if type(argument) in (tuple, list) else (argument,):
            if type(item) is Hollow:
                hollows.append(item)
                tensors.append(item)
            elif type(item) not in _NUMBERS and isinstance(item, Tensor):
                tensors.append(item)
    return tensors, hollows


def _has_the_rows_of(hollow: Hollow, other: Hollow) -> bool:
    return hollow is other or (
        hollow._memory.tiling.grid == other._memory.tiling.grid
        and hollow._axis[1:] == other._axis[1:]
    )


def _fits(batch: Batch, hollows: list[Hollow]) -> bool:
    """Whether each hollow tensor has its rows just where the call takes them."""
    found = 0
    for tensor, dim in batch.inputs:
        found += type(tensor) is Hollow and tensor._axis.dim == dim
    return found == len(hollows)


def _run(func: Any, rule: Rule, call: Call, batch: Batch, hollows: list[Hollow]) -> Any:
    first, (_, *rest), kwargs = hollows[0], call.args, call.kwargs
    if rule.kind is Kind.FACTORY:
        return func(first._distinct, *rest, **kwargs)
    if rule.kind is Kind.VIEW or (rule.kind is Kind.RESHAPE and first.is_contiguous()):
        return first._viewed(lambda tensor: func(tensor, *rest, **kwargs))
    if rule.kind is Kind.RESHAPE:
        return _reshaped(first, func, rest, kwargs)
    if rule.kind is Kind.CONTIGUOUS:
        result = first if first.is_contiguous() else _contiguous_copy(first)
    elif rule.is_in_place or kwargs.get("inplace"):
        result = _in_place(func, call, batch, hollows)
    elif rule.kind is not Kind.LAYER and _is_one_permuted_row(first):
        return None
    elif rule.kind is Kind.BATCH_NORM:
        result = _batch_norm(first, *rest, **kwargs)
    elif len(batch.inputs) == 1 and call.args[0] is first:
        found = func(first._distinct, *rest, **kwargs)
        is_unchanged = found is first._distinct
        result = first if is_unchanged else _whole(found, batch.result, first._memory.tiling, first)
    else:
        result = _joined(func, rule.kind, call, batch, hollows)
    for hollow in hollows:
        hollow._is_bypassed |= result is not None and result is not hollow
    return result


def _is_one_permuted_row(hollow: Hollow) -> bool:
    """A result keeps its operand's order in memory, on which `view` relies. One row hides that."""
    if hollow._distinct.size(hollow._axis.dim) > 1 or hollow.is_contiguous():
        return False
    return hollow._axis.dim > 0 or hollow.stride(0) < max(hollow.stride())


def _whole(result: Any, dims: int | tuple[int, ...], tiling: Tiling, like: Hollow) -> Any:
    """What a call would give on all the rows, from what it gave on the distinct ones."""
    if isinstance(result, Tensor):
        assert isinstance(dims, int)
        axis = like._axis if like._axis.dim == dims else like._axis._replace(dim=dims)
        return repeating(result, tiling, axis, like._memory.scope)
    if not isinstance(result, tuple):
        return result
    each = dims if isinstance(dims, tuple) else [dims] * len(result)
    parts = zip(result, each, strict=True)
    return type(result)([_whole(part, dim, tiling, like) for part, dim in parts])


def _contiguous_copy(hollow: Hollow) -> Any:
    distinct = hollow._distinct.clone(memory_format=torch.contiguous_format)
    return repeating(distinct, hollow._memory.tiling, hollow._axis, hollow._memory.scope)


def _reshaped(hollow: Hollow, func: Any, rest: list[Any], kwargs: dict[str, Any]) -> Any:
    """Of a tensor that is not contiguous. A copy is reshaped first, to learn the new shape."""
    reshaped = _contiguous_copy(hollow)._viewed(lambda tensor: func(tensor, *rest, **kwargs))
    if reshaped is None:
        return None
    try:
        with torch_internals.without_torch_dispatch():
            view = hollow.view(reshaped.shape)
    except RuntimeError:  # torch would copy too
        hollow._is_bypassed = True
        return reshaped
    return hollow._viewed(lambda _: view)


def _common_tiling(hollows: list[Hollow]) -> Tiling:
    tilings = [hollow._memory.tiling for hollow in hollows]
    if len(tilings) == 1:
        return tilings[0]
    counts = zip(*[tiling.counts for tiling in tilings], strict=True)
    return Tiling(tilings[0].grid, tuple(map(max, counts)))


def _call_on(func: Any, call: Call, stand_ins: dict[int, Tensor]) -> Any:
    args, kwargs = replaced(call[:2], lambda tensor: stand_ins.get(id(tensor), tensor), Tensor)
    return func(*args, **kwargs)


def _in_place(func: Any, call: Call, batch: Batch, hollows: list[Hollow]) -> Tensor | None:
    target = call.args[0]
    if type(target) is not Hollow or target._memory.has_views:
        return None
    tiling = target._memory.tiling
    if _common_tiling(hollows) != tiling:
        return None
    if (stand_ins := _on_common_rows(batch, tiling, target, may_wait=False)) is None:
        return None
    _call_on(func, call, stand_ins)
    target._follow_change()
    return target


def _joined(func: Any, kind: Kind, call: Call, batch: Batch, hollows: list[Hollow]) -> Any:
    first, tiling = hollows[0], _common_tiling(hollows)
    if kind is Kind.ELEMENTWISE and _can_broadcast_on_the_grid(batch, tiling, hollows):
        spread = {id(each): each._memory.tiling.spread(each._distinct) for each in hollows}
        result = _call_on(func, call, spread)
        if result is not NotImplemented:
            result = result.flatten(0, len(tiling.grid) - 1)
    elif (stand_ins := _on_common_rows(batch, tiling, first, kind is Kind.LAYER)) is not None:
        result = _call_on(func, call, stand_ins)
    else:
        return None
    return _whole(result, batch.result, tiling, first)


def _can_broadcast_on_the_grid(batch: Batch, tiling: Tiling, hollows: list[Hollow]) -> bool:
    """Then operands of different variables need not be tiled first."""
    return (
        batch.result == 0
        and len(batch.inputs) == len(hollows)
        and hollows[0]._axis == row_axis.FIRST
        and any(hollow._memory.tiling != tiling for hollow in hollows)
    )


def _on_common_rows(
    batch: Batch, tiling: Tiling, like: Hollow, may_wait: bool
) -> dict[int, Tensor] | None:
    """What stands in for each of the batch's tensors, by its id."""
    stand_ins = {}
    for tensor, dim in batch.inputs:
        if type(tensor) is Hollow:
            own, distinct = Tiling(tiling.counts, tensor._memory.tiling.counts), tensor._distinct
            stand_ins[id(tensor)] = own.tiled(distinct, tensor._axis) if own.repeats else distinct
            continue
        if not torch_internals.is_plain(tensor) or tensor.dim() <= dim:
            return None
        if batch.broadcasts and tensor.size(dim) == 1:
            continue
        axis = like._axis._replace(dim=dim)
        if not _has_equal_rows(tensor, axis, tiling, like._memory.scope, may_wait):
            return None
        length = axis.before * math.prod(tiling.counts) * axis.after
        rows = tensor.narrow(dim, 0, length)
        stand_ins[id(tensor)] = rows if batch.broadcasts else rows.contiguous()
    return stand_ins


def _has_equal_rows(
    tensor: Tensor, axis: RowAxis, tiling: Tiling, scope: Scope, may_wait: bool
) -> bool:
    """For an ordinary tensor that the model made to match the batch, such as a first state."""
    if tensor.size(axis.dim) != axis.before * tiling.rows * axis.after:
        return False
    if tensor.stride(axis.dim) == 0:
        return True
    # Rows of different individuals may be equal by chance, yet need their own gradients.
    if tensor.requires_grad and (tensor.is_leaf or scope.has_whole_rows):
        return False
    if not (tensor.is_cpu or (may_wait and modes.holds_values(tensor))):
        return False
    return torch.equal(tensor, tensor.narrow(axis.dim, 0, 1).expand_as(tensor))


def _batch_norm(
    hollow: Hollow, running_mean: Tensor | None, running_var: Tensor | None, **options: Any
) -> Tensor | None:
    """Only the running variance tells that rows repeat: it is unbiased for the number of values."""
    distinct, tiling = hollow._distinct, hollow._memory.tiling
    values, all_values = distinct.numel() // distinct.size(1), hollow.numel() // hollow.size(1)
    if options["training"] and values == 1:
        return None
    if not options["training"] or running_var is None:
        result = functional.batch_norm(distinct, running_mean, running_var, **options)
        return _whole(result, 0, tiling, hollow)
    update = torch.zeros_like(running_var)
    result = functional.batch_norm(distinct, running_mean, update, **options)
    correction = (values - 1) / values * all_values / (all_values - 1)
    # Through `.data`, since torch's own update counts as no change for autograd either.
    running_var.data.mul_(1 - options["momentum"]).add_(update, alpha=correction)
    return _whole(result, 0, tiling, hollow)
