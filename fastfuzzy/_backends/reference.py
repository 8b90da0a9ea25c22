"""Any program in plain PyTorch, on the whole grid at once.

Tracers and tensor subclasses see every operation, and autograd can differentiate them, which
checks the kernels and the hand-written partials.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import products, sparse
from fastfuzzy._ir import conditions, domain, moments, tallies
from fastfuzzy._ir.builder import pruned
from fastfuzzy._ir.moments import Exponent, Moments
from fastfuzzy._ir.ops import OPS, lo
from fastfuzzy._ir.program import (
    NO_PEAK,
    PEAK,
    PLANES,
    POWER_MEAN,
    TALLY,
    Axes,
    Input,
    Output,
    Program,
    Shape,
    Tally,
    widest_dtype,
)
from fastfuzzy._sparse import programs

# A constant or p stays a number for these ops, and becomes a tensor for any other.
_TAKING_NUMBERS = ("add", "multiply", "divide", "select", "gate", "power", "weight", "not")


def aligned(tensor: Tensor, axes: Axes, rank: int) -> Tensor:
    """A view with the grid's axes, and size 1 along those that the tensor lacks."""
    if len(axes) == rank and all(axis in (None, dim) for dim, axis in enumerate(axes)):
        return tensor
    own = [axis for axis in axes if axis is not None]
    if len(own) < len(axes):
        tensor = tensor[tuple([0 if axis is None else slice(None) for axis in axes])]
    if own != sorted(own):
        tensor = tensor.permute([own.index(axis) for axis in sorted(own)])
    if len(own) == rank:
        return tensor
    return tensor[tuple([slice(None) if axis in own else None for axis in range(rank)])]


def unaligned(tensor: Tensor, axes: Axes) -> Tensor:
    """The inverse of `aligned`."""
    own = [axis for axis in axes if axis is not None]
    if own != sorted(own):
        others = [axis for axis in range(tensor.dim()) if axis not in own]
        return unaligned(tensor.permute(own + others), _in_order(axes))
    if axes == tuple(range(tensor.dim())):
        return tensor
    return tensor.reshape([1 if axis is None else tensor.shape[axis] for axis in axes])


def _in_order(axes: Axes) -> Axes:
    own = [axis for axis in axes if axis is not None]
    return tuple([None if axis is None else own.index(axis) for axis in axes])


def on_the_grid(program: Program, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """For each input its aligned planes. A tensor that is no state has one."""

    def planes(tensor: Tensor, spec: Input) -> list[Tensor]:
        if spec.is_index:
            return []
        own = [tensor[plane] for plane in PLANES] if spec.is_state else [tensor]
        return [aligned(plane, spec.axes, program.rank) for plane in own]

    return [planes(tensor, spec) for tensor, spec in zip(tensors, program.inputs, strict=True)]


def results_at_each_point(
    program: Program, inputs: Sequence[Sequence[Tensor]], p: Exponent, device: torch.device
) -> tuple[list[Tensor], Tensor | None]:
    """Each output's value before it is reduced, and the mask or the guard's truths."""
    steps, p = program.steps, p.to(program.dtype) if isinstance(p, Tensor) else p
    rank = 1 + program.rank - len(program.domain.axes) if program.domain else program.rank
    truths = [conditions.truths(each, inputs, rank, device) for each in program.conditions]
    mask = None if program.mask is None else inputs[program.mask][0]
    mask = mask if program.guard is None else truths[program.guard]
    values: list[Any] = []
    # A NaN that the mask hides would reach the other inputs' gradients, as NaN times zero. The
    # stand-in can make one too, as a logarithm, so all the inputs are hidden if one is.
    is_safe = all(spec.in_range for spec in program.inputs if spec.dtype.is_floating_point)

    def load(number: int, plane: int) -> Tensor:
        loaded = inputs[number][plane].to(program.dtype)
        return loaded if mask is None or is_safe else torch.where(mask, loaded, 0.5)

    sources: dict[str, Callable[..., Any]] = {
        "load": load,
        "constant": lambda number: number,
        "p": lambda: p,
        "holds": lambda number: truths[number].to(program.dtype),
    }

    def as_tensor(value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return torch.full([1] * rank, value, dtype=program.dtype, device=device)

    def complement(value: int) -> Tensor:
        return values[steps[value].arguments[0]] if steps[value].op == "not" else 1 - values[value]

    for op, arguments, parameters in steps:
        function = sources[op] if op in sources else OPS[op].value
        assert function is not None
        operands = [values[argument] for argument in arguments]
        if OPS[op].reads_complements:
            operands += [complement(argument) for argument in arguments]
        if op not in _TAKING_NUMBERS:
            operands = [as_tensor(each) for each in operands]
        values.append(function(*operands, *parameters))
    return [as_tensor(values[output.value]) for output in program.outputs], mask


def moments_of(
    program: Program, value: Tensor, mask: Tensor | None, sizes: Shape, p: Exponent
) -> Moments:
    (output,), eps = program.outputs, program.reducer.eps
    is_power_mean = program.reducer.kind == POWER_MEAN
    t = lo(value, eps) if is_power_mean else value
    # The root magnifies rounding when p is under 1. And autograd multiplies by m before it divides
    # by m, which underflows if terms can be tiny; 1 - u never is.
    is_ordinary = not isinstance(p, Tensor) and p >= 1
    has_floor = not isinstance(eps, Tensor) and eps > 1e-12
    is_safe = is_ordinary and (has_floor or p == 1 or program.steps[output.value].op == "not")
    if is_power_mean and not is_safe:
        t = t.to(torch.promote_types(t.dtype, widest_dtype(t.device)))
    dims = program.lacking(output.axes)
    if not dims:  # torch would read no dims as all of them
        mask = None if mask is None else mask[None]
        planes = moments.of_terms(
            t.expand(sizes)[None], mask, (0,), program.reducer, p, program.dtype
        )
        return Moments(*[plane[0] for plane in planes])
    return moments.of_terms(t.expand(sizes), mask, dims, program.reducer, p, program.dtype)


def summed(value: Tensor, mask: Tensor | None, sizes: Shape, target: Sequence[int]) -> Tensor:
    """Sums the points that count down to an aligned shape."""
    counted = (value if mask is None else torch.where(mask, value, 0.0)).expand(sizes)
    dims = [dim for dim, size in enumerate(target) if size == 1 and sizes[dim] != 1]
    return counted.sum(dims, keepdim=True) if dims else counted


def result_and_state(
    program: Program, total: Moments, p: Exponent, with_state: bool
) -> list[Tensor]:
    (output,) = program.outputs
    result = unaligned(moments.finish(total, program.reducer, p), output.axes).to(output.dtype)
    if not with_state:
        return [result]
    return [
        result,
        torch.stack([unaligned(plane, output.axes) for plane in total]).to(program.dtype),
    ]


def run(
    program: Program, tensors: Sequence[Tensor], p: Exponent, with_state: bool = False
) -> list[Tensor]:
    if program.domain is not None and program.reducer.has_state:
        found = programs.reduce_in_passes(run, program, tensors, p, is_recorded=True)
        return found if with_state else found[:1]
    if program.domain is not None:
        return Scatter(program, tensors).outputs(p, None)
    if program.reducer.kind == TALLY:
        return _tally(program, tensors)
    if products.terms_of(program):
        return products.run(program, tensors)
    inputs, p = on_the_grid(program, tensors), moments.bounded(p)
    values, mask = results_at_each_point(program, inputs, p, tensors[0].device)
    shapes = [tensor.shape for tensor in tensors]
    if program.reducer.has_state:
        total = moments_of(program, values[0], mask, program.sizes(shapes), p)
        return result_and_state(program, total, p, with_state)

    def delivered(value: Tensor, output: Output) -> Tensor:
        is_whole = output.axes == _in_order(output.axes) and not program.lacking(output.axes)
        is_plain_store = output.gradient_of is None and is_whole and _fills(program, output)
        # Comparing symbolic sizes would tie a graph to the outcome, so a store does without them.
        if mask is not None or not is_plain_store:
            sizes = program.sizes(shapes)
            target = [1] * program.rank
            for axis, size in zip(
                output.axes, program.shape_of(output, sizes, shapes), strict=True
            ):
                if axis is not None:
                    target[axis] = size
            value = unaligned(summed(value, mask, sizes, target), output.axes)
        is_an_input = program.steps[output.value].op == "load"
        return value.to(output.dtype, copy=is_an_input)

    return [delivered(*pair) for pair in zip(values, program.outputs, strict=True)]


def _fills(program: Program, output: Output) -> bool:
    """Whether its value has all its axes. A traced function may ignore an operand."""
    steps, _ = pruned(program.steps, [output.value])
    tested = [program.conditions[int(s.parameters[0])] for s in steps if s.op == "holds"]
    read = {axis for n in conditions.inputs_of(steps, *tested) for axis in program.inputs[n].axes}
    return all(axis in read for axis in output.axes if axis is not None)


def _tally(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    if program.derivation is not None:
        return _pulled_back(program, tensors)
    sizes, axes = program.sizes([tensor.shape for tensor in tensors]), program.outputs[0].axes
    over, kept = program.lacking(axes), [axis for axis in axes if axis is not None]
    shape = [math.prod([sizes[axis] for axis in over]), *[sizes[axis] for axis in kept]]
    grids = [planes[0].expand(sizes) for planes in on_the_grid(program, tensors)]
    tables = [grid.permute(*over, *kept).reshape(shape) for grid in grids]
    mask = None if program.mask is None else tables.pop(program.mask)
    if shape[0] > tallies.MOST_IN_FLOAT32:
        tables = [t.to(torch.promote_types(t.dtype, widest_dtype(t.device))) for t in tables]
    truths, falsities = tables if len(tables) > 1 else (tables[0], 1 - tables[0])
    found = tallies.sides(Tally(*program.reducer.tally), truths, falsities, mask)
    return [side.to(program.dtype) for side in found]


def _pulled_back(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A gradient that has no steps of its own."""
    assert program.derivation is not None
    source, _, _, given = program.derivation
    inputs, incoming = [*tensors[: len(source.inputs)]], [*tensors[len(source.inputs) :]]
    numbers = [out.gradient_of for out in program.outputs if out.gradient_of is not None]

    def results(*varied: Tensor) -> list[Tensor]:
        operands = {**dict(enumerate(inputs)), **dict(zip(numbers, varied, strict=True))}
        found = run(source, [*operands.values()], 1.0)
        return [each for each, comes in zip(found, given, strict=True) if comes]

    return [*torch.func.vjp(results, *[inputs[n] for n in numbers])[1](incoming)]


class Scatter:
    """The sums or peaks of a program with a sparse domain: it gathers, computes and scatters.

    Its tensors have the tuples as their first dimension, and then the dense axes.
    """

    def __init__(self, program: Program, tensors: Sequence[Tensor]) -> None:
        assert program.domain is not None
        self.program, self.sizes = program, program.sizes([tensor.shape for tensor in tensors])
        self.columns, expression = program.domain.columns, program.domain.expression
        self.order = [*self.columns, *[a for a in range(program.rank) if a not in self.columns]]
        self.planes = on_the_grid(program, tensors)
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
            values, mask = results_at_each_point(program, inputs, moments.bounded(p), device)
            for number, (value, shape) in enumerate(zip(values, shapes, strict=True)):
                total, places = totals[number], self._places(shape, tuples)
                value = value.to(total.dtype)
                if is_peak:
                    _raise_peaks(total, places, value.detach(), mask, sizes)
                else:
                    part = summed(value, mask, sizes, (sizes[0], *total.shape[1:]))
                    add = total.index_put if block is None else total.index_put_
                    totals[number] = add((places,), part, accumulate=True)
        restored = [self.order.index(axis) for axis in range(program.rank)]
        return [
            unaligned(total.reshape(shape).permute(restored), output.axes).to(output.dtype)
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
