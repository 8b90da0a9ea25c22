"""Runs row-wise functions on the distinct rows of hollow tensors alone."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastfuzzy._base import modes, torch_internals
from fastfuzzy._ltn.hollow import Hollow, Tiling, replaced
from fastfuzzy._ltn.rowwise import RULES, Call, Kind, Rule

_NUMBERS = (int, float, bool)  # `isinstance(number, Tensor)` is slow to fail


@dataclasses.dataclass(slots=True)
class Tally:
    functions: int = 0
    spared: int = 0  # in activations


_tally: contextvars.ContextVar[Tally | None] = contextvars.ContextVar("tally", default=None)


@contextlib.contextmanager
def following() -> Iterator[Tally]:
    """Outside this, any function of a hollow tensor fills it."""
    token = _tally.set(tally := Tally())
    try:
        yield tally
    finally:
        _tally.reset(token)


class Repeated(Hollow):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule, call, tally = RULES.get(func), Call(args, kwargs or {}), _tally.get()
        if tally is not None and torch_internals.is_inside_compiled_code():
            raise RuntimeError("compiled code needs all the rows")
        with torch_internals.without_torch_function():
            if rule is not None and rule.kind is Kind.LAYOUT:
                return func(*args, **call.kwargs)
            if tally is not None:
                tally.functions += 1
                if rule is not None and {cls, Tensor}.issuperset(types) and can_spare_rows():
                    result = _on_distinct_rows(func, rule, call)
                    if result is not None:
                        tally.spared += _spared(rule, call, result)
                        return result
            return cls._call_on_all_rows(func, *call)


def _spared(rule: Rule, call: Call, result: Tensor) -> int:
    if type(result) is not Repeated or rule.kind is Kind.VIEW:
        return 0
    tiling, per_row = result._memory.tiling, math.prod(result.shape[1:])
    if rule.kind is Kind.MAPPING:  # as if it were a linear layer, or a reduction
        read = call.args[0].numel() // tiling.rows
        per_row = max(per_row, read) + per_row * read
    return tiling.repeats * per_row


def can_spare_rows() -> bool:
    """A checkpoint must save the same tensors both times, though they may be filled in between."""
    return modes.is_eager() and not torch_internals.has_saved_tensor_hooks()


def repeating(distinct: Tensor, tiling: Tiling) -> Tensor:
    """All the rows, hollow unless none repeats."""
    return Repeated.repeating(distinct, tiling) if tiling.repeats else distinct


def written_out(output: Any) -> Any:
    """A model's output as an ordinary tensor."""
    if type(output) is not Repeated:
        return output
    with torch_internals.without_torch_function():
        if not output._is_intact():
            return output._plain()
        output._memory.is_bypassed = True
        return output._memory.tiling.tiled(output._distinct)


def _on_distinct_rows(func: Any, rule: Rule, call: Call) -> Tensor | None:
    """None if this call needs all the rows."""
    tensors, hollows = _tensors_in(call)
    if not call.args or "out" in call.kwargs or not hollows or not rule.holds(call):
        return None
    tiling = hollows[0]._memory.tiling
    for hollow in hollows:
        if not hollow._is_intact() or hollow._memory.tiling.grid != tiling.grid:
            return None
    if rule.is_in_place or (rule.kind is Kind.BROADCASTING and call.kwargs.get("inplace")):
        result = _in_place(func, call, tensors)
    elif rule.kind is Kind.BROADCASTING and (len(tensors) > 1 or call.args[0] is not hollows[0]):
        result = _broadcast(func, call, tensors, hollows)
    elif rule.kind is Kind.JOINING:
        result = _joined(func, call, tensors, hollows)
    elif len(hollows) == 1 and call.args[0] is hollows[0]:
        result = _mapped(func, rule.kind, call, hollows[0])
    else:
        return None
    for hollow in hollows:
        hollow._memory.is_bypassed |= result is not None and result is not hollow
    return result


def _tensors_in(call: Call) -> tuple[list[Any], list[Repeated]]:
    """All of them, and the hollow ones."""
    tensors: list[Tensor] = []
    hollows: list[Repeated] = []
    for argument in (*call.args, *call.kwargs.values()):
        for item in argument if type(argument) in (tuple, list) else (argument,):
            if type(item) is Repeated:
                hollows.append(item)
                tensors.append(item)
            elif type(item) not in _NUMBERS and isinstance(item, Tensor):
                tensors.append(item)
    return tensors, hollows


def _call_on(func: Any, call: Call, rows_of: Any) -> Any:
    args, kwargs = replaced(tuple(call), rows_of)
    return func(*args, **kwargs)


def _distinct(hollow: Repeated) -> Tensor:
    return hollow._distinct


def _is_same_for_all_rows(tensor: Tensor, rank: int) -> bool:
    return tensor.layout == torch.strided and (tensor.dim() < rank or tensor.size(0) == 1)


def _common_tiling(hollows: list[Repeated]) -> Tiling:
    tilings = [hollow._memory.tiling for hollow in hollows]
    counts = zip(*[tiling.counts for tiling in tilings], strict=True)
    return tilings[0]._replace(counts=tuple(map(max, counts)))


def _in_place(func: Any, call: Call, tensors: list[Any]) -> Tensor | None:
    target = call.args[0]
    if type(target) is not Repeated or target._memory.has_views:
        return None
    for tensor in tensors:
        if type(tensor) is Repeated:
            if tensor._memory.tiling != target._memory.tiling or tensor.dim() != target.dim():
                return None
        elif not _is_same_for_all_rows(tensor, target.dim()):
            return None
    _call_on(func, call, _distinct)
    target._follow_change()
    return target


def _broadcast(func: Any, call: Call, tensors: list[Any], hollows: list[Repeated]) -> Tensor | None:
    rank, tiling = max([tensor.dim() for tensor in tensors]), _common_tiling(hollows)
    for tensor in tensors:
        fits = (
            tensor.dim() == rank
            if type(tensor) is Repeated
            else _is_same_for_all_rows(tensor, rank)
        )
        if not fits:
            return None
    if all(hollow._memory.tiling == tiling for hollow in hollows):
        return _unless_interleaved(_call_on(func, call, _distinct), tiling)
    result = _call_on(func, call, lambda hollow: hollow._memory.tiling.spread(hollow._distinct))
    if result is NotImplemented or not result.is_contiguous():
        return None
    return repeating(result.flatten(0, len(tiling.grid) - 1), tiling)


def _joined(func: Any, call: Call, tensors: list[Any], hollows: list[Repeated]) -> Tensor | None:
    if len(hollows) < len(tensors):
        return None
    tiling = _common_tiling(hollows)

    def on_the_common_rows(hollow: Repeated) -> Tensor:
        own = Tiling(tiling.counts, hollow._memory.tiling.counts)
        return own.tiled(hollow._distinct) if own.repeats else hollow._distinct

    if not all(hollow.is_contiguous() or hollow._memory.tiling == tiling for hollow in hollows):
        return None
    return _unless_interleaved(_call_on(func, call, on_the_common_rows), tiling)


def _mapped(func: Any, kind: Kind, call: Call, hollow: Repeated) -> Tensor | None:
    (_, *rest), tiling, distinct = call.args, hollow._memory.tiling, hollow._distinct
    if kind is Kind.VIEW:
        return hollow._viewed(lambda tensor: func(tensor, *rest, **call.kwargs))
    if kind is Kind.BATCH_NORM:
        return _unless_interleaved(_batch_norm(distinct, tiling, *rest, **call.kwargs), tiling)
    result = func(distinct, *rest, **call.kwargs)
    if result is distinct:
        return hollow
    return _unless_interleaved(result, tiling)


def _unless_interleaved(result: Any, tiling: Tiling) -> Tensor | None:
    """Random numbers are drawn in the order of memory, so the strides must be LTNtorch's too."""
    if not isinstance(result, Tensor) or not result.numel():
        return None
    if result.size(0) > 1 and result.stride(0) != math.prod(result.shape[1:]):
        return None
    return repeating(result, tiling)


def _batch_norm(
    distinct: Tensor,
    tiling: Tiling,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    **options: Any,
) -> Tensor | None:
    """Only the running variance tells that rows repeat: it is unbiased for the number of values."""
    values = distinct.numel() // distinct.size(1)
    if options["training"] and values == 1:
        return None
    if not options["training"] or running_var is None:
        return functional.batch_norm(distinct, running_mean, running_var, **options)
    update = torch.zeros_like(running_var)
    result = functional.batch_norm(distinct, running_mean, update, **options)
    all_values = values // distinct.size(0) * tiling.rows
    correction = (values - 1) / values * all_values / (all_values - 1)
    # Through `.data`, since torch's own update counts as no change for autograd either.
    running_var.data.mul_(1 - options["momentum"]).add_(update, alpha=correction)
    return result
