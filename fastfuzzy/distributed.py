"""p-means over a tensor whose reduced axes are sharded across the ranks of a process group.

Every rank gets the value of the whole batch. In backward each shard gets the gradient of the *sum*
of all ranks' losses, so DistributedDataParallel's averaging gives what one process would compute.
Forward and backward are both collectives: every rank must make the same calls in the same order.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fastfuzzy import _checks, _functional, fuzzy_ops
from fastfuzzy._backends import moments
from fastfuzzy._ir.program import Program, Reducer, widest_dtype
from fastfuzzy._runtime import modes, routing, torch_internals

__all__ = ["AggregPMean", "AggregPMeanError", "pmean", "pmean_error"]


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
    call = _functional.checked_aggregation(False, x, p, dim, keepdim, mask, stable, eps)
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
    call = _functional.checked_aggregation(True, x, p, dim, keepdim, mask, stable, eps)
    return _across_ranks(*call, group)


class _ShardedPowerMean(fuzzy_ops._PowerMean):
    def __init__(
        self, p: float | Tensor = 2, stable: bool = True, group: "dist.ProcessGroup | None" = None
    ) -> None:
        super().__init__(p, stable)
        self.group = group

    def __repr__(self) -> str:
        return f"distributed.{super().__repr__()}"


class AggregPMean(_ShardedPowerMean):
    """`pmean` as an aggregator, for an `ltn.Quantifier` over the sharded variable."""

    def _fused(self, *arguments: Any, **options: Any) -> Tensor:
        return pmean(*arguments, group=self.group, **options)


class AggregPMeanError(_ShardedPowerMean):
    """`pmean_error` as an aggregator, for an `ltn.Quantifier` over the sharded variable."""

    def _fused(self, *arguments: Any, **options: Any) -> Tensor:
        return pmean_error(*arguments, group=self.group, **options)


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _across_ranks(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, group: Any
) -> Tensor:
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the process group")
    own, state = routing.apply(program, tensors, p, with_state=True)
    state, reducer = state.to(widest_dtype(state.device)), program.reducer
    # A rank whose empty shard has no history must still join the others' backward.
    if _agree(reducer, p, state, group) and not state.requires_grad:
        state.requires_grad_()
    m, s, n = _gather(state, group).unbind(1)
    p = moments.bounded(p)
    # The user's saved-tensor hooks may round, and these sums can be far beyond float16.
    is_hooked = modes.is_eager() and torch_internals.has_saved_tensor_hooks()
    with saved_tensors_hooks(Tensor.detach, lambda kept: kept) if is_hooked else nullcontext():
        total = moments.merge(moments.Moments(m.detach(), s, n.detach()), reducer, p, state.dtype)
        return moments.finish(total, reducer, p).to(own.dtype)


def _agree(reducer: Reducer, p: float | Tensor, state: Tensor, group: Any) -> bool:
    """Whether any rank needs a gradient.

    Raises on every rank if their calls differ. A collective would abort the process over unequal
    shapes, and merge unequal p without a word.
    """
    p, shape = p.item() if isinstance(p, Tensor) else p, state.shape[1:]
    fields = {
        "p": p,
        "eps or stable": reducer.eps,
        "the operator": reducer.complemented,
        "the shape of the result": hash(tuple(shape)) % 2**52,
    }
    calls = _gather(state.new_tensor([*fields.values(), state.requires_grad]), group).T.tolist()
    for name, by_rank in zip(fields, calls, strict=False):
        if len(set(by_rank)) > 1:
            raise ValueError(
                f"the ranks disagree on {name}. This one has p={p}, eps={reducer.eps} and a "
                f"result of shape {tuple(shape)}; only the reduced axes may differ in size"
            )
    return any(calls[-1])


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
