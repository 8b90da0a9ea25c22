"""Sparse programs whose tables are short along the sparse axes and long along the dense ones.

A *panel* is a stretch of the dense axes. The CPU holds all of each table's places for one panel in
the cache, so one pass serves every output, and no table is copied to another layout.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fastfuzzy._backends.grid import Grid
from fastfuzzy._backends.interface import Job, Operand
from fastfuzzy._base import caches
from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.conditions import inlined
from fastfuzzy._ir.program import MAXIMUM, MINIMUM, PEAK, SUM, Output, Program, Reducer, Step
from fastfuzzy._sparse import programs
from fastfuzzy._sparse.tuples import Ordering

# Given a launch's tensors, the tuples, p, and the numbers of the outputs that are added to.
Start = Callable[[list[Tensor], Ordering, float, Sequence[int]], None]

FOLDS = {SUM: 0, PEAK: 1, MAXIMUM: 2, MINIMUM: 2}  # as in Panels::Fold
_LINE_BYTES = (256, 128, 64, 32, 16)
_WHOLE_VECTOR = 64  # bytes, below which a line is narrowed only to fit a short axis
_CACHED_BYTES, _MOST_BYTES = 2**19, 2**21  # for all the slabs of a thread
# Threads take whole panels. With fewer of these, only a short launch is not better swept.
_ENOUGH_PANELS, _FEW_PANELS, _SHORT_LAUNCH = 16, 4, 2**20


class Table(NamedTuple):
    """An operand along its one sparse axis."""

    column: int  # of the tuples, or -1 for an operand that has one place
    stride: int
    places: int
    side: int = 0  # if not 0, the program reads the sigmoid of this times each value


class Panels(NamedTuple):
    program: Program  # whose outputs are the values at each point, with no mask
    reducer: Reducer
    operands: list[Operand]  # the outputs, and then what each load reads
    state: Operand | None
    dense: Grid  # its first operand is an absent mask, and lines go along its last axis
    tables: list[Table]
    width: int  # of a line

    def suits(self, tuples: int) -> bool:
        is_short = tuples * math.prod(self.dense.sizes) <= _SHORT_LAUNCH
        return tuples > 0 and (is_short or _count(self.dense, self.width) >= _FEW_PANELS)

    def can_add_to(self, output: int) -> bool:
        return self.reducer.kind == SUM and any(self.dense.strides[1 + output])


def _count(dense: Grid, width: int) -> int:
    return dense.rows * -(-dense.row_length // width)


def of(job: Job) -> Panels | None:
    """None where only sweeps can serve."""
    whole, domain = job.program, job.program.domain
    assert domain is not None
    if whole.conditions or whole.reducer.kind not in FOLDS or not math.prod(job.sizes):
        return None
    program = _terms_and_counts(whole) if whole.reducer.has_state else programs.unmasked(whole)
    program, sides = _with_sigmoids_ahead(program)
    job = job._replace(inputs=(*job.inputs, *[job.inputs[number] for number, _ in sides]))
    job = job._replace(program=program)
    outputs = [*job.outputs] * (len(program.outputs) // len(job.outputs))
    operands, columns = [*outputs, *job.loads(inlined(program).steps)], domain.columns
    sizes = tuple([1 if axis in columns else size for axis, size in enumerate(job.sizes)])
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    for output in outputs:  # each has all the dense axes, or a sum has none of them
        kept = [axis for axis in long_axes if output.strides[axis]]
        if kept != long_axes and (kept or job.state is not None):
            return None
    tables = []
    numbers = [int(each.parameters[0]) for each in inlined(program).steps if each.op == "load"]
    side_of = {len(whole.inputs) + n: side for n, (_, side) in enumerate(sides)}
    for operand, number in zip(operands, [*[None] * len(outputs), *numbers], strict=True):
        own = [
            Table(column, operand.strides[axis], job.sizes[axis])
            for axis, column in columns.items()
            if operand.strides[axis]
        ]
        if len(own) > 1:
            return None
        (table,) = own or [Table(-1, 0, 1)]
        tables.append(table._replace(side=side_of.get(number, 0)))  # type: ignore[arg-type]
    dense = job._replace(sizes=sizes).grid([None, *operands], None)
    places = sum(table.places for table in tables) + (job.state is not None) * tables[0].places
    width = _width(dense, places, whole.dtype.itemsize) if long_axes else None
    if width is None:
        return None
    return Panels(program, whole.reducer, operands, job.state, dense, tables, width)


def _width(dense: Grid, places: int, itemsize: int) -> int | None:
    """The widest that the axis fills, that stays in the cache and that leaves enough panels."""
    for line in _LINE_BYTES:
        width = line // itemsize
        if line > _LINE_BYTES[-1] and dense.row_length <= width // 2:
            continue
        if line <= _WHOLE_VECTOR:
            return width if places * line <= _MOST_BYTES else None
        if places * line <= _CACHED_BYTES and _count(dense, width) >= _ENOUGH_PANELS:
            return width
    return None


@caches.memo
def _with_sigmoids_ahead(program: Program) -> tuple[Program, list[tuple[int, int]]]:
    """Each logit's is found once for its place. They become more inputs: an input's, and a side."""
    steps, inputs, sides = [*program.steps], [*program.inputs], []
    for value, (op, arguments, parameters) in enumerate(program.steps):
        if op == "sigmoid" and (source := program.steps[arguments[0]]).op == "load":
            number, plane = map(int, source.parameters)
            steps[value] = Step("load", (), (len(inputs), plane))
            inputs.append(inputs[number])
            sides.append((number, int(parameters[0])))
    return dataclasses.replace(program, steps=tuple(steps), inputs=tuple(inputs)), sides


@caches.memo
def _terms_and_counts(program: Program) -> Program:
    """For an extreme: the terms, whose largest is sought, and any mask."""
    b, (output,) = Builder(program.inputs, program.steps), program.outputs
    values = [b.scaled(output.value, -1 if program.reducer.kind == MINIMUM else 1)]
    values += [] if program.mask is None else [b.load(program.mask)]
    outputs = tuple([Output(value, output.axes, output.dtype) for value in values])
    return dataclasses.replace(
        program, steps=tuple(b.steps), outputs=outputs, reducer=Reducer(), mask=None
    )
