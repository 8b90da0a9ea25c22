"""p-means over a tensor whose reduced axes are sharded across the ranks of a process group.

Every rank gets the value of the whole batch. In backward each shard gets the gradient of the *sum*
of all ranks' losses, so DistributedDataParallel's averaging gives what one process would compute.
Forward and backward are both collectives: every rank must make the same calls in the same order.
"""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fastfuzzy import _checks, _functional, fuzzy_ops
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._base.protocols import Ranks, Sharded
from fastfuzzy._ir import moments
from fastfuzzy._ir.program import Program, Reducer, widest_dtype
from fastfuzzy._logic.aggregators import PMEAN, PMEAN_ERROR
from fastfuzzy._runtime import executor

__all__ = ["AggregPMean", "AggregPMeanError", "pmean", "pmean_error"]

# The calls on which the ranks have been seen to agree, and which need not wait for a GPU again.
_checked_calls: set[tuple[Any, ...]] = set()
_MOST_CHECKED_CALLS = 4096
_SHAPE = "the shape of the result"
_FIELDS = ["p", "eps or stable", "the operator", _SHAPE]


def pmean(
    x: Tensor,
    p: float | Tensor = 2,
    dim: _checks.Dim = None,
    keepdim: bool = False,
    *,
    group: "dist.ProcessGroup | None" = None,
    mask: Tensor | None = None,
    stable: bool = True,
    eps: float = 1e-4,
) -> Tensor:
    """`fastfuzzy.pmean` over all ranks' shards, or over `x` alone with no process group."""
    if not _has_ranks():
        return _functional.pmean(x, p, dim, keepdim, mask=mask, stable=stable, eps=eps)
    call = _functional.checked_aggregation(PMEAN, x, p, dim, keepdim, mask, stable, eps)
    return _across_ranks(*call, group)


def pmean_error(
    x: Tensor,
    p: float | Tensor = 2,
    dim: _checks.Dim = None,
    keepdim: bool = False,
    *,
    group: "dist.ProcessGroup | None" = None,
    mask: Tensor | None = None,
    stable: bool = True,
    eps: float = 1e-4,
) -> Tensor:
    """`fastfuzzy.pmean_error` over all ranks' shards, or over `x` alone with no process group."""
    if not _has_ranks():
        return _functional.pmean_error(x, p, dim, keepdim, mask=mask, stable=stable, eps=eps)
    call = _functional.checked_aggregation(PMEAN_ERROR, x, p, dim, keepdim, mask, stable, eps)
    return _across_ranks(*call, group)


class _ShardedPowerMean(fuzzy_ops._PowerMean, Sharded):
    def __init__(
        self, p: float | Tensor = 2, stable: bool = True, group: "dist.ProcessGroup | None" = None
    ) -> None:
        super().__init__(p, stable)
        self.group = group

    def __repr__(self) -> str:
        return f"distributed.{super().__repr__()}"

    def _in_parts(self) -> tuple[Any, Ranks] | None:
        kind = type(self)
        for sharded, local in _LOCAL.items():
            if kind._fused is sharded._fused and kind.__call__ is sharded.__call__:
                return local(self.p, self.stable), _Ranks(self.group)
        return None

    def _occupied_rows(self, truths: Tensor, dims: Sequence[int], mask: Tensor | None) -> Tensor:
        """Which rows of the result have a grounding on some rank. This is a collective too.

        A quantifier cannot tell from the result, where a NaN may be a real one.
        """
        if mask is None:
            mask = truths.new_ones((), dtype=torch.bool).expand(truths.shape)
        occupied = mask.any(tuple(dims))
        if not _has_ranks():
            return occupied
        return _SumOverRanks.apply(occupied.to(widest_dtype(truths.device)), self.group) > 0


class AggregPMean(_ShardedPowerMean):
    """`pmean` as an aggregator, for an `ltn.Quantifier` over the sharded variable."""

    def _fused(self, *arguments: Any, **options: Any) -> Tensor:
        return pmean(*arguments, group=self.group, **options)


class AggregPMeanError(_ShardedPowerMean):
    """`pmean_error` as an aggregator, for an `ltn.Quantifier` over the sharded variable."""

    def _fused(self, *arguments: Any, **options: Any) -> Tensor:
        return pmean_error(*arguments, group=self.group, **options)


_LOCAL = {AggregPMean: fuzzy_ops.AggregPMean, AggregPMeanError: fuzzy_ops.AggregPMeanError}


# Pickles name this class.
@dataclasses.dataclass(frozen=True)
class _Ranks(Ranks):
    group: Any

    def merged(self, state: Tensor, reducer: Reducer, p: float | Tensor) -> Tensor:
        state = state.to(widest_dtype(state.device))
        if _has_ranks():
            return _merged(state, reducer, p, self.group)
        m, s, n = state
        return moments.finish(
            moments.Moments(m.detach(), s, n.detach()), reducer, moments.bounded(p)
        )


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _across_ranks(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, group: Any
) -> Tensor:
    own, state = executor.apply(program, tensors, p, with_state=True)
    return _Ranks(group).merged(state, program.reducer, p).to(own.dtype)


def _merged(state: Tensor, reducer: Reducer, p: float | Tensor, group: Any) -> Tensor:
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the process group")
    agreed, needs_gradient = _compare_calls(reducer, p, state, group)
    # A rank whose empty shard has no history must still join the others' backward.
    if torch.is_grad_enabled() and not state.requires_grad and needs_gradient:
        state.requires_grad_()
    call = id(group), reducer, tuple(state.shape[1:]), None if isinstance(p, Tensor) else p
    is_read = call not in _checked_calls or _is_free_to_read(state) or torch.is_anomaly_enabled()
    if is_read:  # a collective would abort the process over unequal shapes
        _check_agreement(agreed, [_SHAPE], reducer, p, state)
    m, s, n = _gather(state, group).unbind(1)
    if is_read:  # only now, so that ranks that have not waited are not left alone in the exchange
        _check_agreement(agreed, _FIELDS, reducer, p, state)
        if len(_checked_calls) == _MOST_CHECKED_CALLS:
            _checked_calls.clear()
        _checked_calls.add(call)
    p = moments.bounded(p)
    # The user's saved-tensor hooks may round, and these sums can be far beyond float16.
    is_hooked = modes.is_eager() and torch_internals.has_saved_tensor_hooks()
    with saved_tensors_hooks(Tensor.detach, lambda kept: kept) if is_hooked else nullcontext():
        total = moments.merge(moments.Moments(m.detach(), s, n.detach()), reducer, p, state.dtype)
        result = moments.finish(total, reducer, p)
        return result * torch.where(agreed.all(), 1.0, math.nan)


def _compare_calls(
    reducer: Reducer, p: float | Tensor, state: Tensor, group: Any
) -> tuple[Tensor, Tensor]:
    """Whether the ranks agree on each of _FIELDS, and whether any needs a gradient."""
    exponent = p.detach() if isinstance(p, Tensor) else p
    is_of_errors = reducer.complemented or reducer.shifts_down
    fields = exponent, reducer.eps, is_of_errors, hash(tuple(state.shape)) % 2**52
    # Filled on the device, since copying numbers there would wait for it.
    own = [state.new_empty(()).fill_(value) for value in (*fields, state.requires_grad)]
    calls, needs_gradient = _gather(torch.stack(own), group).split([len(fields), 1], dim=1)
    return (calls == calls[0]).all(0), needs_gradient.any()


def _check_agreement(
    agreed: Tensor, names: list[str], reducer: Reducer, p: float | Tensor, state: Tensor
) -> None:
    for name, is_agreed in zip(_FIELDS, agreed.tolist(), strict=True):
        if name in names and not is_agreed:
            raise ValueError(
                f"the ranks disagree on {name}. This one has p={p}, eps={reducer.eps} and a "
                f"result of shape {tuple(state.shape[1:])}; only reduced axes may differ in size"
            )


def _is_free_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _gather(tensor: Tensor, group: Any) -> Tensor:
    """A differentiable all-gather, as the sum of stacks that are zero in the others' places."""
    slots = [torch.zeros_like(tensor)] * dist.get_world_size(group)
    slots[dist.get_rank(group)] = tensor
    return _SumOverRanks.apply(torch.stack(slots), group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None
