"""Lays a program out: the order of the grid's axes, inputs worth copying, and outputs' strides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastfuzzy._backends import products
from fastfuzzy._backends.grid import Strides
from fastfuzzy._backends.interface import Job, Operand
from fastfuzzy._ir.domain import DISTINCT
from fastfuzzy._ir.program import PLANES, Axes, Program, Shape

# An operand this many times smaller than the grid is cheaper to copy than to gather from.
_SMALL = 4
_SHORTEST_GATHER, _LONG_RUN = 8, 256


class Layout(NamedTuple):
    shape: Shape
    strides: Strides
    dtype: torch.dtype


class Placement(NamedTuple):
    job: Job
    copies: dict[int, Layout]  # the inputs that the job expects in another layout
    allocations: list[Layout]  # the outputs, and then the state


def place(
    program: Program, layouts: Sequence[Layout], device: torch.device, gathers: bool = True
) -> Placement:
    """Only a kernel that `gathers` from the tensors themselves gains by a copy."""
    shapes = [layout.shape for layout in layouts]
    sizes = program.sizes(shapes)

    def operand(number: int, layout: Layout, axes: Axes, is_state: bool = False) -> Operand:
        first = 1 if is_state else 0
        strides = [0] * program.rank
        for axis, size, stride in zip(
            axes, layout.shape[first:], layout.strides[first:], strict=True
        ):
            if axis is not None and size > 1:
                strides[axis] = stride
        return Operand(number, layout.dtype, tuple(strides), layout.strides[0] if is_state else 0)

    def operands_of(layouts: Sequence[Layout]) -> list[Operand]:
        pairs = enumerate(zip(layouts, program.inputs, strict=True))
        return [
            operand(
                i, Layout((), (), lay.dtype) if spec.is_index else lay, spec.axes, spec.is_state
            )
            for i, (lay, spec) in pairs
        ]

    given = operands_of(layouts)
    order, fastest = _axis_order(program, sizes, given, device)
    copies = {}
    for number, (layout, spec) in enumerate(zip(layouts, program.inputs, strict=True)):
        if spec.is_state:  # the CUDA kernels take its planes to be dense
            if layout != (dense := _dense(layout.shape, layout.dtype, range(len(layout.shape)))):
                copies[number] = dense
        elif not gathers or _is_mostly_unread(program, shapes, number):
            continue
        elif _is_worth_copying(layout, given[number].strides, sizes, fastest):
            copies[number] = _dense(layout.shape, layout.dtype, _ranks(spec.axes, order, fastest))
    layouts = [copies.get(number, layout) for number, layout in enumerate(layouts)]

    allocations = []
    for output in program.outputs:
        shape, source = program.shape_of(output, sizes, shapes), output.gradient_of
        if program.reducer.has_state:
            ranks = list(range(len(shape)))
        elif source is None or program.inputs[source].is_state or 0 in layouts[source].strides:
            ranks = _ranks(output.axes, order)
        else:  # autograd copies a gradient that does not lie as its tensor does
            ranks = [-stride for stride in layouts[source].strides]
        allocations.append(_dense(shape, output.dtype, ranks))
    outputs = [
        operand(len(layouts) + number, allocations[number], output.axes)
        for number, output in enumerate(program.outputs)
    ]
    state = None
    if program.reducer.has_state:
        shape = (len(PLANES), *allocations[0].shape)
        allocations.append(_dense(shape, program.dtype, range(len(shape))))
        state = operand(len(layouts) + 1, allocations[-1], program.outputs[0].axes, True)
    inputs = operands_of(layouts) if copies else given
    job = Job(program, device, sizes, order, tuple(inputs), tuple(outputs), state)
    return Placement(job, copies, allocations)


def _axis_order(
    program: Program, sizes: Shape, inputs: Sequence[Operand], device: torch.device
) -> tuple[tuple[int, ...], int | None]:
    """The axes, slowest first, and the one along which the kernels' vectors will run."""
    order = _memory_order(sizes, [operand.strides for operand in inputs])
    if not order or not math.prod(sizes):
        return order, None
    if program.domain is not None:
        return _sparse_order(order, sizes, program.domain.axes)
    if products.terms_of(program):  # BLAS takes the batch first, and a matrix either way round
        is_batch = [all(operand.strides[axis] for operand in inputs) for axis in range(len(sizes))]
        return tuple(sorted(order, key=lambda axis: not is_batch[axis])), None
    large = [operand for operand in inputs if _reuse(sizes, operand.strides) < _SMALL]
    # A large operand is read where it lies. The CPU can gather from it; a GPU needs its order.
    long_enough = min(max(sizes), _LONG_RUN if not large else 32 if device.type == "cpu" else 2)
    fastest = next(axis for axis in reversed(order) if sizes[axis] >= long_enough)
    stores_the_grid = any(not program.lacking(output.axes) for output in program.outputs)
    if stores_the_grid or any(operand.dtype != torch.bool for operand in large):
        return order, fastest  # in memory order, short axes can still merge into a long one
    run = [fastest] if large else _long_run(program, sizes, inputs, order, fastest)
    return (*[axis for axis in order if axis not in run], *run), fastest


def _long_run(
    program: Program, sizes: Shape, inputs: Sequence[Operand], order: Sequence[int], fastest: int
) -> list[int]:
    """A short axis, after the others that the same operands have. Once copied they merge."""

    def holders(axis: int) -> list[bool]:
        in_outputs = [axis in output.axes for output in program.outputs]
        return [*[operand.strides[axis] > 0 for operand in inputs], *in_outputs]

    is_short = sizes[fastest] < _LONG_RUN
    others = [a for a in order if is_short and a != fastest and holders(a) == holders(fastest)]
    return [*others, fastest]


def _sparse_order(
    order: tuple[int, ...], sizes: Shape, sparse: tuple[int, ...]
) -> tuple[tuple[int, ...], int | None]:
    """Vectors run along a dense axis, so that a tuple's values are gathered together."""
    dense = [axis for axis in order if axis not in sparse and sizes[axis] > 1]
    if not dense:
        return order, None
    long_enough = min(max(sizes[axis] for axis in dense), _SHORTEST_GATHER)
    fastest = next(axis for axis in reversed(dense) if sizes[axis] >= long_enough)
    return (*[axis for axis in order if axis != fastest], fastest), fastest


def _is_mostly_unread(program: Program, shapes: Sequence[Shape], number: int) -> bool:
    """Whether the tuples are known to be far fewer than this input's places for them."""
    if program.domain is None or program.domain.expression.kind != DISTINCT:
        return False
    sizes = zip(program.inputs[number].axes, shapes[number], strict=False)
    places = math.prod([size for axis, size in sizes if axis in program.domain.axes])
    return shapes[program.domain.expression.source][-1] * _SMALL < places


def _is_worth_copying(layout: Layout, strides: Strides, sizes: Shape, fastest: int | None) -> bool:
    is_gathered = fastest is not None and strides[fastest] > 1
    return is_gathered and math.prod(layout.shape) * _SMALL <= math.prod(sizes)


def _ranks(axes: Axes, order: tuple[int, ...], fastest: int | None = None) -> list[int]:
    """For each dimension a number that is higher the faster it is."""
    return [0 if a is None else len(order) if a == fastest else order.index(a) for a in axes]


def _dense(shape: Shape, dtype: torch.dtype, ranks: Sequence[int]) -> Layout:
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (ranks[dim], dim), reverse=True):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return Layout(shape, tuple(strides), dtype)


def _reuse(shape: Shape, strides: Strides) -> int:
    """How many points of the grid read each of an operand's elements."""
    return math.prod([size for size, stride in zip(shape, strides, strict=True) if not stride])


def _memory_order(shape: Shape, operands: Sequence[Strides]) -> tuple[int, ...]:
    """The axes, slowest first. Larger operands decide first; ties go to row-major order."""
    ranked = sorted(operands, key=lambda strides: _reuse(shape, strides))

    def slower(a: int, b: int) -> bool | None:
        deciders = (s[a] > s[b] for s in ranked if s[a] and s[b] and s[a] != s[b])
        return next(deciders, None)

    order: list[int] = []
    for dim in range(len(shape)):
        place = len(order)
        for earlier in range(len(order) - 1, -1, -1):
            verdict = slower(dim, order[earlier])
            if verdict is False:
                break
            if verdict:
                place = earlier
        order.insert(place, dim)
    return tuple(order)
