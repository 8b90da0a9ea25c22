"""What the kernels for a sparse domain share.

Without atomics a sum must run along consecutive tuples. So the outputs that have the same axes make
one *sweep*, over the tuples sorted by the sparse ones among those axes.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fastfuzzy._backends.grid import Grid
from fastfuzzy._backends.interface import Job, Launch, Operand, check_groundings
from fastfuzzy._ir.conditions import inlined
from fastfuzzy._ir.program import NO_PEAK, PEAK, Program, Shape
from fastfuzzy._sparse import algebra, programs
from fastfuzzy._sparse.tuples import Ordering, Tuples

Start = Callable[[Sequence[Tensor], Ordering, float | Tensor], None]


class Sweep(NamedTuple):
    program: Program  # with just these outputs, and no mask or guard
    operands: list[Operand]  # the outputs, and then what each load reads
    dense: Grid  # the other axes. Its first operand is an absent mask
    gathers: list[list[tuple[int, int]]]  # for each operand: a column of the tuples, and its stride
    extents: list[int]  # for each operand, from its first element to the end of its last
    key: tuple[int, ...]  # the columns that the outputs have
    places: int  # how many values those columns can take together


def checked_tuples(program: Program, tensors: Sequence[Tensor], sizes: Shape) -> Tuples:
    """The kernels trust the indices."""
    assert program.domain is not None
    tuples = algebra.tuples_of(program.domain.expression, tensors)
    columns = program.domain.columns
    if any(tuples.limits[column] > sizes[axis] for axis, column in columns.items()):
        raise RuntimeError(f"a relation's tuples do not fit the sizes {sizes} of its variables")
    dense = [size for axis, size in enumerate(sizes) if axis not in columns]
    check_groundings(tuples.count * math.prod(dense))
    return tuples


def _sweeps(job: Job) -> list[Sweep]:
    program = programs.unmasked(job.program)
    assert program.domain is not None
    columns = program.domain.columns
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, output in enumerate(job.outputs):
        groups.setdefault(job.summed_over(output), []).append(number)
    dense_sizes = tuple([1 if axis in columns else size for axis, size in enumerate(job.sizes)])

    def sweep(summed: tuple[int, ...], numbers: list[int]) -> Sweep:
        own = dataclasses.replace(program, outputs=tuple([program.outputs[n] for n in numbers]))
        operands = [*[job.outputs[n] for n in numbers], *job.loads(inlined(own).steps)]
        gathers = [
            [(column, each.strides[axis]) for axis, column in columns.items() if each.strides[axis]]
            for each in operands
        ]
        spans = [zip(job.sizes, each.strides, strict=True) for each in operands]
        return Sweep(
            own,
            operands,
            job._replace(sizes=dense_sizes).grid([None, *operands], summed),
            gathers,
            [1 + sum((size - 1) * stride for size, stride in span) for span in spans],
            tuple(sorted([column for column, _ in gathers[0]])),
            math.prod([job.sizes[axis] for axis in columns if operands[0].strides[axis]]),
        )

    return [sweep(*group) for group in groups.items()]


def prepare(job: Job, prepare_sweep: Callable[[Sweep], Start]) -> Launch:
    starts = [(sweep, prepare_sweep(sweep)) for sweep in _sweeps(job)]
    neutral = NO_PEAK if job.program.reducer.kind == PEAK else 0

    def launch(tensors: list[Tensor], p: float | Tensor) -> None:
        tuples = checked_tuples(job.program, tensors, job.sizes)
        for sweep, start in starts:
            ordering = tuples.ordered_by(sweep.key)
            if not tuples.count or ordering.starts.shape[0] - 1 < sweep.places:
                for output in sweep.operands[: len(sweep.program.outputs)]:
                    tensors[output.tensor].fill_(neutral)
            if tuples.count:
                start(tensors, ordering, p)

    return launch
