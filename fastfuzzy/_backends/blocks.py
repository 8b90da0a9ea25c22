"""The reference as a back end: it takes a program one block of the grid at a time.

That serves any device and any p, slowly, in a few megabytes.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._backends.interface import Job, Launch
from fastfuzzy._ir import moments
from fastfuzzy._ir.moments import Exponent, Moments
from fastfuzzy._ir.program import PLANES, TALLY, Program, Shape, widest_dtype

# Values alive at once. The CPU gains from its cache, and other devices from fewer launches.
_CPU_VALUES, _DEVICE_VALUES = 2**20, 2**24
_FEWEST_POINTS = 2**12

_Block = tuple[range, ...]


def points_per_block(program: Program, device: torch.device) -> int:
    values = _CPU_VALUES if device.type == "cpu" else _DEVICE_VALUES
    return max(_FEWEST_POINTS, values // max(1, len(program.steps) + program.crisp_work))


def prepare(job: Job) -> Launch:
    """The grid may be empty."""
    if job.program.reducer.kind == TALLY:
        return functools.partial(_at_once, job)
    if job.program.domain is not None:
        return functools.partial(_scatter, job, job.program.domain.axes)
    return functools.partial(_reduce if job.program.reducer.has_state else _sum, job)


def _blocks(job: Job) -> Iterator[_Block]:
    lengths, most = list(job.sizes), points_per_block(job.program, job.device)
    while math.prod(lengths) > most:
        longest = max(job.order, key=lengths.__getitem__)
        lengths[longest] = -(-lengths[longest] // 2)
    if 0 in job.sizes:
        return iter([tuple(map(range, job.sizes))])
    cuts = [
        [range(start, min(start + length, size)) for start in range(0, size, length)]
        for size, length in zip(job.sizes, lengths, strict=True)
    ]
    return itertools.product(*cuts)


def _within(tensor: Tensor, block: _Block) -> Tensor:
    for dim, stretch in enumerate(block):
        if tensor.shape[dim] > len(stretch) and tensor.shape[dim] != 1:
            tensor = tensor.narrow(dim, stretch.start, len(stretch))
    return tensor


def _evaluated(
    job: Job, tensors: Sequence[Tensor], p: Exponent
) -> Iterator[tuple[_Block, Shape, list[Tensor], Tensor | None]]:
    """Each block, its sizes, the outputs' values at its points, and its mask."""
    inputs = reference.on_the_grid(job.program, tensors[: len(job.inputs)])
    for block in _blocks(job):
        parts = [[_within(plane, block) for plane in planes] for planes in inputs]
        values, mask = reference.results_at_each_point(job.program, parts, p, job.device)
        yield block, tuple(map(len, block)), values, mask


@torch.no_grad()
def _reduce(job: Job, tensors: Sequence[Tensor], p: Exponent) -> None:
    program, p = job.program, moments.bounded(p)
    *_, result, state = tensors
    rows = reference.aligned(result, program.outputs[0].axes, program.rank).shape
    total = Moments(*[state.new_zeros(rows, dtype=_summing_dtype(job)) for _ in PLANES])
    for block, sizes, (value,), mask in _evaluated(job, tensors, p):
        so_far = [_within(plane, block) for plane in total]
        part = reference.moments_of(program, value, mask, sizes, p)
        both = Moments(*[torch.stack(pair) for pair in zip(so_far, part, strict=True)])
        merged = moments.merge(both, program.reducer, p, program.dtype)
        for plane, update in zip(so_far, merged, strict=True):
            plane.copy_(update)
    found = reference.result_and_state(program, total, p, with_state=True)
    for target, values in zip((result, state), found, strict=True):
        target.copy_(values)


@torch.no_grad()
def _sum(job: Job, tensors: Sequence[Tensor], p: Exponent) -> None:
    targets, totals = [], []
    for spec, output in zip(job.program.outputs, job.outputs, strict=True):
        targets.append(reference.aligned(tensors[output.tensor], spec.axes, job.program.rank))
        is_summed = bool(job.summed_over(output))
        totals.append(targets[-1].to(_summing_dtype(job) if is_summed else spec.dtype).zero_())
    for block, sizes, values, mask in _evaluated(job, tensors, moments.bounded(p)):
        for value, total in zip(values, totals, strict=True):
            part = _within(total, block)
            part.add_(reference.summed(value, mask, sizes, part.shape))
    for target, total in zip(targets, totals, strict=True):
        target.copy_(total)


@torch.no_grad()
def _scatter(job: Job, sparse: tuple[int, ...], tensors: Sequence[Tensor], p: Exponent) -> None:
    per_tuple = math.prod([size for axis, size in enumerate(job.sizes) if axis not in sparse])
    block = max(1, points_per_block(job.program, job.device) // max(1, per_tuple))
    found = reference.Scatter(job.program, tensors[: len(job.inputs)]).outputs(p, block)
    for output, values in zip(job.outputs, found, strict=True):
        tensors[output.tensor].copy_(values)


@torch.no_grad()
def _at_once(job: Job, tensors: Sequence[Tensor], p: Exponent) -> None:
    """A tally's tables are as large as its grid, so blocks would save nothing."""
    found = reference.run(job.program, tensors[: len(job.inputs)], p)
    for output, values in zip(job.outputs, found, strict=True):
        tensors[output.tensor].copy_(values)


def _summing_dtype(job: Job) -> torch.dtype:
    return torch.promote_types(job.program.dtype, widest_dtype(job.device))
