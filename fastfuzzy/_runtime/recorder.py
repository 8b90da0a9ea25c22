"""The engine that writes onto a tape of csrc/cpu/tape.h, which the native module then replays.

It is given one example of the sizes, which only its choices of layout depend on. It refuses
whatever a tape cannot hold, or would do more slowly than torch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fastfuzzy._backends.cpu import Tape
from fastfuzzy._backends.native import DTYPE_CODES
from fastfuzzy._base.modes import signature
from fastfuzzy._compile import plumbing
from fastfuzzy._compile.instructions import ClauseQuantifier, Lengths, Values
from fastfuzzy._ir.program import MAX_AXES, PLANES, Axes, Program
from fastfuzzy._logic.windows import Cut, Window
from fastfuzzy._plan import planner
from fastfuzzy._runtime import machines
from fastfuzzy._runtime.prepared import Prepared, exponent_kind, prepare

_CPU = torch.device("cpu")
_MOVABLE = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)
# A tape copies on one thread, and frees nothing before the end of backward.
_MOST_MOVED, _MOST_SCRATCH = 2**19, 2**21
# On a larger grid the planner may choose otherwise for sizes that are nearly the same.
_ALWAYS_STREAMED = 2**14


class UnrecordableError(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise UnrecordableError


class Size(NamedTuple):
    """That of a value's dimension, or a fixed one."""

    slot: int | None
    dim: int
    example: int


def _fixed(size: int) -> Size:
    return Size(None, size, size)


class Parameter(NamedTuple):
    number: int
    example: float


class Value:
    """As much of a tensor as instructions and plans read."""

    device = _CPU

    def __init__(
        self, slot: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> None:
        self.slot, self.shape, self.dtype = slot, torch.Size(shape), dtype
        self._strides = tuple(strides)
        self.is_allocation, self.home = False, slot  # the slot whose memory it lies in

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def dim(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> list[Size]:
        return [Size(self.slot, dim, size) for dim, size in enumerate(self.shape)]


def _dense_strides(shape: Sequence[int], fastest_first: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim], step = step, step * shape[dim]
    return strides


def _fastest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: (strides[dim], -dim))


class Recorder:
    def __init__(
        self, tape: Tape, request: str, strategy: str | None, most_guarded: float = math.inf
    ) -> None:
        """A grid with a guard may have at most so many points."""
        self.tape, self.request, self.strategy = tape, request, strategy
        self.serves_other_sizes = True
        self._most_guarded, self._allocated = most_guarded, []  # type: ignore[var-annotated]

    def input(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Value:
        _require(dtype in DTYPE_CODES and 0 not in shape and len(shape) <= MAX_AXES)
        return Value(self.tape.native.input(DTYPE_CODES[dtype]), shape, strides, dtype)

    def deliver(self, results: Values, kept: Values) -> None:
        """Each result becomes a tensor of its own. All else stays in an arena."""
        slots: list[int] = []
        for each in results:
            is_whole = each.is_allocation and each.slot not in slots
            slots.append(each.slot if is_whole else self.convert(each, each.dtype).slot)
        needed = {*slots, *[each.home for each in kept]}
        scratch = sum(each.shape.numel() for each in self._allocated if each.slot not in needed)
        _require(scratch <= _MOST_SCRATCH)
        self.tape.native.deliver(slots)

    def _allocate(
        self, sizes: Sequence[Size], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> Value:
        """Its dimensions lie in the order of these strides."""
        _require(len(sizes) <= MAX_AXES)
        order = [*range(len(sizes))][::-1] if strides is None else _fastest_first(strides)
        slot = self.tape.native.allocate(DTYPE_CODES[dtype], [size[:2] for size in sizes], order)
        shape = [size.example for size in sizes]
        value = Value(slot, shape, _dense_strides(shape, order), dtype)
        value.is_allocation = True
        self._allocated.append(value)
        return value

    def _move(self, target: Value, source: Value, adds: bool, indices: Values = ()) -> Value:
        _require(target.dtype in _MOVABLE and source.dtype in _MOVABLE)
        _require(max(target.shape.numel(), source.shape.numel()) <= _MOST_MOVED)
        self.tape.native.move(target.slot, source.slot, adds, [index.slot for index in indices])
        return target

    def _view(self, whole: Value, window: Window, sizes: Sequence[Size]) -> Value:
        _require(len(sizes) <= MAX_AXES)
        strides = [0] * len(sizes)
        for cut, stride in zip(window, whole.stride(), strict=True):
            if cut.target is not None:
                strides[cut.target] += cut.step * stride
        slot = self.tape.native.view(whole.slot, window, [size[:2] for size in sizes])
        part = Value(slot, [size.example for size in sizes], strides, whole.dtype)
        part.home = whole.home
        return part

    def view(self, tensor: Value, window: Window, lengths: Lengths) -> Value:
        pairs = zip(window, tensor.sizes, strict=True)
        sizes = {cut.target: size for cut, size in pairs if cut.target is not None}
        sizes.update({target: like.sizes[dim] for target, (like, dim) in lengths.items()})
        return self._view(tensor, window, [sizes[target] for target in sorted(sizes)])

    def constant(self, numbers: Any, dtype: torch.dtype) -> Value:
        tensor = machines.constant(numbers, dtype, _CPU)
        return Value(self.tape.constant(tensor), tensor.shape, tensor.stride(), dtype)

    def count(self, extent: Value) -> Value:
        numbers = self._allocate(extent.sizes, torch.int64)
        self.tape.native.count(numbers.slot)
        return numbers

    def mask(self, tuples: Value, extents: Values) -> Value:
        mask = self._zeros([extent.sizes[0] for extent in extents], torch.bool)
        self.tape.native.mark(mask.slot, tuples.slot)
        return mask

    def convert(self, tensor: Value, dtype: torch.dtype) -> Value:
        return self._move(self._allocate(tensor.sizes, dtype), tensor, False)

    def take(self, table: Value, indices: Values) -> Value:
        rows = self._allocate([*indices[0].sizes, *table.sizes[len(indices) :]], table.dtype)
        return self._move(rows, table, False, indices)

    def join(self, pieces: Values, rank: int) -> Value:
        lengths = [piece.shape[0] if piece.dim() == rank else None for piece in pieces]
        row = pieces[0].sizes[0 if lengths[0] is None else 1 :]
        whole = self._allocate([_fixed(sum(n or 1 for n in lengths)), *row], pieces[0].dtype)
        _require(whole.shape.numel() <= _MOST_MOVED)
        for place, piece in zip(self.unjoin(whole, lengths), pieces, strict=True):
            self._move(place, piece, False)
        return whole

    def unjoin(self, tensor: Value, lengths: Sequence[int | None]) -> Values:
        pieces, first, row = [], 0, tensor.sizes[1:]
        for length in lengths:
            sizes = row if length is None else [_fixed(length), *row]
            kept = [Cut(dim) for dim in range(len(sizes) - len(row), len(sizes))]
            along = Cut(None if length is None else 0, first, is_whole=False)
            pieces.append(self._view(tensor, (along, *kept), sizes))
            first += length or 1
        return pieces

    split = unjoin

    def verify(self, tensors: Values) -> None:
        for each in tensors:
            dense = _dense_strides(each.shape, _fastest_first(each.stride()))
            steps = zip(each.shape, each.stride(), dense, strict=True)
            is_dense = all(size == 1 or stride == needed for size, stride, needed in steps)
            self.tape.native.verify((each if is_dense else self.convert(each, each.dtype)).slot)

    def exponent(self, p: Any) -> float:
        _require(not isinstance(p, Value))
        return p.example if isinstance(p, Parameter) else p

    def prepare(self, program: Program, tensors: Values, p: Any) -> Prepared:
        _require(program.domain is None)
        prepared = prepare(
            program, signature(tensors), exponent_kind(self.exponent(p)), self.request
        )
        _require(prepared.job is not None)
        return prepared

    def launch(
        self, prepared: Prepared, tensors: Values, p: Any, totals: Values | None = None
    ) -> Values:
        job, program, values = prepared.job, prepared.program, [*tensors]
        assert job is not None
        is_guarded = program.mask is not None or program.guard is not None
        _require(not is_guarded or math.prod(job.sizes) <= self._most_guarded)
        for number, layout in prepared.copies.items():
            copy = self._allocate(values[number].sizes, layout.dtype, layout.strides)
            values[number] = self._move(copy, values[number], False)
        grid = [_fixed(1)] * program.rank
        for spec, value in zip(program.inputs, values, strict=True):
            for axis, size in zip(spec.axes, value.sizes[spec.is_state :], strict=True):
                if axis is not None and size.example > 1:
                    grid[axis] = size

        axes: list[Axes] = [spec.axes for spec in program.inputs]
        for output, layout in zip(program.outputs, prepared.allocations, strict=False):
            pairs = zip(output.axes, layout.shape, strict=True)
            sizes = [_fixed(1) if axis is None or size == 1 else grid[axis] for axis, size in pairs]
            values.append(self._allocate(sizes, layout.dtype, layout.strides))
            axes.append(output.axes)
        if program.reducer.has_state:
            values.append(self._allocate([_fixed(len(PLANES)), *values[-1].sizes], program.dtype))
            axes.append(axes[-1])
        tensors_and_axes = [
            (v.slot, own, v.dim() > len(own)) for v, own in zip(values, axes, strict=True)
        ]
        parameter = p.number if isinstance(p, Parameter) else None
        self.tape.launch(job, [size[:2] for size in grid], tensors_and_axes, parameter)
        return values[len(tensors) :]

    def lists_its_mask(self, plan: planner.Plan, program: Program, tensors: Values) -> bool:
        _require(program.domain is None and not planner.may_list_its_mask(plan, program))
        _require(not (plan.parts and program.mask is not None))
        if any(program.lacking(spec.axes) for spec in program.inputs):
            points = math.prod(program.sizes([each.shape for each in tensors]))
            self.serves_other_sizes &= points <= _ALWAYS_STREAMED
        return False

    def clause_kernel(self, work: ClauseQuantifier, operands: Values) -> None:
        raise UnrecordableError

    def compute(self, function: Any, operands: Values) -> Values:
        """A tape has its own way to do what terms need."""
        own: dict[Any, Callable[..., Values]] = {
            plumbing.arithmetic: self._arithmetic,
            plumbing.clamped: self._clamped,
            plumbing.length: self._length,
        }
        _require(isinstance(function, functools.partial) and function.func in own)
        return own[function.func](*function.args, *operands)

    def _spread(self, axes: Sequence[Axes], rank: int, terms: Values) -> list[Value]:
        """Contiguous, and each over the whole grid."""
        pairs = [*zip(terms, axes, strict=True)]
        sizes = {
            axis: size for term, own in pairs for axis, size in zip(own, term.sizes, strict=True)
        }
        grid = [sizes[axis] for axis in range(rank)]
        views = [self._view(term, tuple(map(Cut, own)), grid) for term, own in pairs]
        return [self.convert(view, view.dtype) for view in views]

    def _arithmetic(self, symbol: str, axes: Sequence[Axes], rank: int, *terms: Value) -> Values:
        left, right = self._spread(axes, rank, terms)
        result = self._allocate(left.sizes, torch.int64)
        self.tape.native.arithmetic(result.slot, symbol, left.slot, right.slot)
        return [result]

    def _clamped(self, axes: Sequence[Axes], rank: int, _table: Value, *terms: Value) -> Values:
        return self._spread(axes, rank, terms)  # a move clamps its indices itself

    def _length(self, extent: Value) -> Values:
        length = self._allocate([], torch.int64)
        self.tape.native.length(length.slot, extent.slot)
        return [length]

    def compute_apart(
        self, function: Callable[..., Values], operands: Values, learnt: Values
    ) -> tuple[Values, Values]:
        raise UnrecordableError

    def outline(self, tensor: Value) -> Value:
        return tensor

    def _zeros(self, sizes: Sequence[Size], dtype: torch.dtype) -> Value:
        value = self._allocate(sizes, dtype)
        _require(value.shape.numel() <= _MOST_MOVED)
        self.tape.native.zero(value.slot)
        return value

    def zeros(self, outline: Value) -> Value:
        return self._zeros(outline.sizes, outline.dtype)

    def add_to(self, total: Value, share: Value) -> None:
        self._move(total, share, True)

    def scatter(self, outline: Value, indices: Values, shares: Value) -> Value:
        shares = shares if indices[0].dim() == 1 else self.convert(shares, shares.dtype)
        return self._move(self.zeros(outline), shares, True, indices)
