"""A program with a sparse domain in plain PyTorch: it gathers, computes and scatters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastfuzzy._backends import blocks, moments, reference, sparse
from fastfuzzy._backends.interface import Job, Launch
from fastfuzzy._backends.moments import Exponent
from fastfuzzy._ir import domain
from fastfuzzy._ir.program import NO_PEAK, PEAK, Output, Program, Shape, widest_dtype
from fastfuzzy._sparse import programs


def run(program: Program, tensors: Sequence[Tensor], p: Exponent) -> list[Tensor]:
    """On all the tuples at once, for autograd and tracers to see. The state comes last."""
    if program.reducer.has_state:
        return programs.reduce_in_passes(run, program, tensors, p, is_recorded=True)
    return _Scatter(program, tensors).outputs(p, None)


def prepare(job: Job) -> Launch:
    """A block of tuples at a time."""
    program = job.program
    assert program.domain is not None
    dense = [size for axis, size in enumerate(job.sizes) if axis not in program.domain.axes]
    block = max(1, blocks.points_per_block(program, job.device) // max(1, math.prod(dense)))

    @torch.no_grad()
    def launch(tensors: list[Tensor], p: Exponent) -> None:
        found = _Scatter(program, tensors[: len(job.inputs)]).outputs(p, block)
        for output, values in zip(job.outputs, found, strict=True):
            tensors[output.tensor].copy_(values)

    return launch


class _Scatter:
    """Its tensors have the tuples as their first dimension, and then the dense axes."""

    def __init__(self, program: Program, tensors: Sequence[Tensor]) -> None:
        assert program.domain is not None
        self.program, self.sizes = program, program.sizes([tensor.shape for tensor in tensors])
        self.columns, expression = program.domain.columns, program.domain.expression
        self.order = [*self.columns, *[a for a in range(program.rank) if a not in self.columns]]
        self.planes = reference.on_the_grid(program, tensors)
        if expression.kind == domain.DISTINCT:  # a tracer can follow this
            self.tuples = tensors[expression.source]
        else:
            self.tuples = sparse.checked_tuples(program, tensors, self.sizes).columns

    def outputs(self, p: Exponent, block: int | None) -> list[Tensor]:
        program, is_peak = self.program, self.program.reducer.kind == PEAK
        shapes, device = [self._shape(output) for output in program.outputs], self.tuples.device
        sparse_rank, wide = len(self.columns), widest_dtype(device)
        totals = [
            torch.full(
                (math.prod(shape[:sparse_rank]), *shape[sparse_rank:]),
                NO_PEAK if is_peak else 0.0,
                dtype=torch.promote_types(program.dtype, wide),
                device=device,
            )
            for shape in shapes
        ]
        for tuples in [self.tuples] if block is None else self.tuples.split(block, dim=1):
            inputs = [[self._gathered(plane, tuples) for plane in each] for each in self.planes]
            sizes = (tuples.shape[1], *[self.sizes[axis] for axis in self.order[sparse_rank:]])
            values, mask = reference.results_at_each_point(
                program, inputs, moments.bounded(p), device
            )
            for number, (value, shape) in enumerate(zip(values, shapes, strict=True)):
                total, places = totals[number], self._places(shape, tuples)
                value = torch.as_tensor(value, device=device).to(total.dtype)
                if is_peak:
                    _raise_peaks(total, places, value.detach(), mask, sizes)
                else:
                    summed = reference.summed(value, mask, sizes, (sizes[0], *total.shape[1:]))
                    add = total.index_put if block is None else total.index_put_
                    totals[number] = add((places,), summed, accumulate=True)
        restored = [self.order.index(axis) for axis in range(program.rank)]
        return [
            reference.unaligned(total.reshape(shape).permute(restored), output.axes).to(
                output.dtype
            )
            for total, shape, output in zip(totals, shapes, program.outputs, strict=True)
        ]

    def _shape(self, output: Output) -> Shape:
        return tuple([self.sizes[axis] if axis in output.axes else 1 for axis in self.order])

    def _gathered(self, plane: Tensor, tuples: Tensor) -> Tensor:
        if not self.columns:
            return plane[None]
        index = [
            tuples[column] if plane.shape[axis] != 1 else tuples.new_zeros(1)
            for axis, column in self.columns.items()
        ]
        return plane.permute(self.order)[tuple(index)]

    def _places(self, shape: Shape, tuples: Tensor) -> Tensor:
        places = tuples.new_zeros(tuples.shape[1], dtype=torch.int64)
        for size, column in zip(shape, self.columns.values(), strict=False):
            places = places * size + tuples[column] if size != 1 else places
        return places


def _raise_peaks(
    peaks: Tensor, places: Tensor, value: Tensor, mask: Tensor | None, sizes: Shape
) -> None:
    counted = (value if mask is None else torch.where(mask, value, NO_PEAK)).expand(sizes)
    if counted.numel():
        dims = [dim for dim in range(1, len(sizes)) if peaks.shape[dim] != sizes[dim]]
        counted = counted.amax(dims, keepdim=True) if dims else counted
        index = places.reshape(-1, *[1] * (len(sizes) - 1)).expand_as(counted)
        peaks.scatter_reduce_(0, index, counted, "amax")
