"""Lays a count's tables out for its kernels, and differentiates those."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import counts, reference, selection
from fastfuzzy._backends.counts import CountJob, CountKernels, Tables
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._compile.instructions import Counter
from fastfuzzy._ir.program import arithmetic_dtype, widest_dtype
from fastfuzzy._logic import labels

_MOST_IN_FLOAT32 = 32  # events, each of which rounds the whole tally


def run(work: Counter, operands: Sequence[Tensor], request: str | None) -> Sequence[Tensor]:
    """The truths and the falsities."""
    rank, free = len(work.variables), work.free
    pairs = zip(operands, work.axes, strict=True)
    grids = torch.broadcast_tensors(*[reference.aligned(*pair, rank) for pair in pairs])
    sizes, device, dtype = grids[0].shape, grids[0].device, arithmetic_dtype(grids[0].dtype)
    outer, inner = _around_the_events(grids[0], free)
    events = math.prod(sizes[free:])
    shape = math.prod([sizes[a] for a in outer]), events, math.prod([sizes[a] for a in inner])
    wide = torch.promote_types(dtype, widest_dtype(device)) if events > _MOST_IN_FLOAT32 else dtype
    order = [*outer, *range(free, rank), *inner]
    found = [each.permute(order).reshape(shape).contiguous() for each in grids]
    mask = found.pop() if work.has_mask else None
    truths, *falsities = [each.to(wide) for each in found]
    tables = Tables(truths, falsities[0] if falsities else None, mask)
    results = _counted(job_of(work.counting), tables, request).to(dtype)
    results = results.reshape(2, *[sizes[axis] for axis in outer + inner])
    return results.permute(0, *[1 + (outer + inner).index(axis) for axis in range(free)]).unbind()


def job_of(counting: labels.Counting) -> CountJob:
    comparison = counting.comparison
    holds = comparison == labels.AT_MOST, True, comparison == labels.AT_LEAST
    return CountJob(counting.number, holds, counting.logarithm is not None)


def _around_the_events(table: Tensor, free: int) -> tuple[list[int], list[int]]:
    """The free axes that lie outside the bound ones in memory, and inside. That spares a copy."""
    if not modes.is_eager():
        return [*range(free)], []
    strides = table.stride()
    slowest_first = sorted(range(free), key=lambda axis: -strides[axis])
    outer = [axis for axis in slowest_first if strides[axis] > strides[free]]
    return outer, slowest_first[len(outer) :]


def kernels_for(request: str, device: torch.device) -> CountKernels | None:
    backend = selection.resolve(request, device)
    kernels: Any = (selection.load("triton", device) if backend.name == "cuda" else backend).kernels
    return kernels


def _counted(job: CountJob, tables: Tables, request: str | None) -> Tensor:
    given = [each for each in tables if each is not None]
    if modes.suits_the_operator(given):
        return _operator(*tables, job.number, [*job.holds], job.in_logs, selection.in_use())
    if modes.is_eager() and all(map(torch_internals.is_plain, given)):
        return _apply(*tables, job, selection.requested() if request is None else request)
    return counts.reference(job, tables)


def _results(job: CountJob, tables: Tables, request: str) -> Tensor:
    kernels = kernels_for(request, tables.truths.device) if tables.truths.numel() else None
    return counts.reference(job, tables) if kernels is None else kernels.count_events(job, tables)


def _gradients(job: CountJob, tables: Tables, request: str, incoming: Tensor) -> list[Tensor]:
    kernels = kernels_for(request, incoming.device) if tables.truths.numel() else None
    if kernels is None:
        return _by_the_reference(job, tables, incoming)
    return kernels.count_gradients(job, tables, incoming.contiguous())


def _by_the_reference(job: CountJob, tables: Tables, incoming: Tensor) -> list[Tensor]:
    """It can be differentiated again."""

    def results(truths: Tensor, falsities: Tensor | None = None) -> Tensor:
        return counts.reference(job, Tables(truths, falsities, tables.mask))

    return [*torch.func.vjp(results, *[t for t in tables[:2] if t is not None])[1](incoming)]


def _padded(gradients: Sequence[Tensor], arguments: int) -> tuple[Tensor | None, ...]:
    return (*gradients, *[None] * (arguments - len(gradients)))


class _Count(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tables, ctx.job, ctx.request = arguments
        ctx.save_for_backward(*tables)
        ctx.layouts = [each if each is None else (each.shape, each.dtype) for each in tables]
        return _results(ctx.job, Tables(*tables), ctx.request)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        # A saved-tensor hook may have given them another layout.
        pairs = zip(ctx.saved_tensors, ctx.layouts, strict=True)
        tables = Tables(*[own and t.to(own[1]).reshape(own[0]).contiguous() for t, own in pairs])
        if torch.is_grad_enabled() or not (modes.is_eager() and torch_internals.is_plain(incoming)):
            return _padded(_by_the_reference(ctx.job, tables, incoming), 5)
        return _padded(_gradients(ctx.job, tables, ctx.request, incoming), 5)


_apply = torch_internals.direct_apply(_Count)


@torch.library.custom_op("fastfuzzy::count", mutates_args=())
def _operator(
    truths: Tensor,
    falsities: Tensor | None,
    mask: Tensor | None,
    number: int,
    holds: list[bool],
    in_logs: bool,
    request: str,
) -> Tensor:
    job, tables = CountJob(number, (*holds,), in_logs), _dense(truths, falsities, mask)
    return _results(job, tables, request or selection.requested()).contiguous()


@torch.library.custom_op("fastfuzzy::count_gradients", mutates_args=())
def _gradient_operator(
    incoming: Tensor,
    truths: Tensor,
    falsities: Tensor | None,
    mask: Tensor | None,
    number: int,
    holds: list[bool],
    in_logs: bool,
    request: str,
) -> list[Tensor]:
    job, tables = CountJob(number, (*holds,), in_logs), _dense(truths, falsities, mask)
    found = _gradients(job, tables, request or selection.requested(), incoming)
    return [each.contiguous() for each in found]


def _dense(*tables: Any) -> Tables:
    dense: list[Any] = [each if each is None else each.contiguous() for each in tables]
    return Tables(*dense)


@_operator.register_fake
def _fake_results(truths: Tensor, *_: Any) -> Tensor:
    return truths.new_empty(2, truths.shape[0], truths.shape[2])


@_gradient_operator.register_fake
def _fake_gradients(_incoming: Tensor, truths: Tensor, falsities: Tensor | None, *_: Any) -> Any:
    return [each.new_empty(each.shape) for each in (truths, falsities) if each is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.details = inputs[3:]


def _backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    return _padded(_gradient_operator(incoming, *ctx.saved_tensors, *ctx.details), 7)


_operator.register_autograd(_backward, setup_context=_remember)
