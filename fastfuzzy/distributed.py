"""p-means over a tensor whose reduced axes are sharded across the ranks of a process group.

Every rank gets the value of the whole batch. In backward each shard gets the gradient of the *sum*
of all ranks' losses, so DistributedDataParallel's averaging gives what one process would compute.
Forward and backward are both collectives: every rank must make the same calls in the same order.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastfuzzy import _autograd, _checks, _dispatch, fuzzy_ops
from fastfuzzy._autograd import Reduction
from fastfuzzy._backends import reference
from fastfuzzy._backends.interface import Kernels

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
    shift = _checks.shift(stable, eps)
    return _across_ranks(*_dispatch.checked_pmean(False, x, p, dim, keepdim, mask, shift), group)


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
    shift = _checks.shift(stable, eps)
    return _across_ranks(*_dispatch.checked_pmean(True, x, p, dim, keepdim, mask, shift), group)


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


def _across_ranks(x: Tensor, mask: Tensor | None, reduction: Reduction, group: Any) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return _dispatch.pmean(x, mask, reduction)
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the process group")

    kernels = _dispatch.choose(x, mask)[1]
    if kernels is None or not reduction.mean.suits_kernels:
        planes = reference.moments(x, mask, reduction.dims, reduction.mean)
    else:
        planes = _FusedMoments.apply(x, mask, kernels, reduction)
    state = torch.stack([plane.reshape(reduction.result_shape).double() for plane in planes])
    # A rank whose empty shard has no history must still join the others' backward.
    if _agree(reduction, state, group) and not state.requires_grad:
        state.requires_grad_()
    m, s, n = _gather(state, group).unbind(1)
    total = reference.merge(reference.Moments(m.detach(), s, n.detach()), reduction.mean.p)
    return reduction.shaped(reference.finish(total, reduction.mean))


def _agree(reduction: Reduction, state: Tensor, group: Any) -> bool:
    """Whether any rank needs a gradient.

    Raises on every rank if their calls differ. A collective would abort the process over unequal
    shapes, and merge unequal p without a word.
    """
    mean, shape = reduction.mean, reduction.result_shape
    p = mean.p.item() if isinstance(mean.p, Tensor) else mean.p
    fields = {
        "p": p,
        "eps or stable": mean.eps,
        "the operator": mean.flip_input,
        "the shape of the result": hash(tuple(shape)) % 2**52,
    }
    calls = _gather(state.new_tensor([*fields.values(), state.requires_grad]), group).T.tolist()
    for name, by_rank in zip(fields, calls, strict=False):
        if len(set(by_rank)) > 1:
            raise ValueError(
                f"the ranks disagree on {name}. This one has p={p}, eps={mean.eps} and a result of "
                f"shape {tuple(shape)}; only the reduced axes may differ in size"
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


class _FusedMoments(torch.autograd.Function):
    """`reference.moments` by the p-mean kernels, in float64."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, kernels: Kernels, reduction: Reduction
    ) -> Tensor:
        reduction = reduction._replace(mean=reduction.mean._replace(flip_output=False))
        state, _ = _autograd.pmean_state(kernels, reduction, x, mask)
        ctx.save_for_backward(x, mask, state[0].clone())
        ctx.call = kernels, reduction
        return state.double()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, m = ctx.saved_tensors
        kernels, reduction = ctx.call
        if not _autograd.kernel_can_differentiate(gradient):

            def sums(x: Tensor) -> Tensor:
                s = reference.moments(x, mask, reduction.dims, reduction.mean).s
                return s.reshape(m.shape).double()

            return (
                *_autograd.gradients_by_reference(sums, [x], [True], gradient[1]),
                None,
                None,
                None,
            )

        # With s = n = 1 the kernel gives (t / m)^(p - 1) dt/du, and ds/du is p / m times that.
        state = torch.stack([m, torch.ones_like(m), torch.ones_like(m)])
        incoming = (gradient[1] * reduction.mean.p / torch.where(m == 0, 1.0, m)).to(m.dtype)
        grad_x = _autograd.pmean_gradient(kernels, reduction, x, mask, state, incoming)
        return grad_x, None, None, None
