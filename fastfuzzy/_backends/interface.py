"""What a back end is given, and what it provides."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastfuzzy._backends.grid import Grid, Strides, make_grid
from fastfuzzy._ir.program import MAX_STREAMED_GROUNDINGS, TALLY, Program, Shape, Step

# Given the inputs, the outputs and the state in one list, and p. It fills the outputs and state.
# p is a tensor only where it lies on a GPU.
Launch = Callable[[list[Tensor], float | Tensor], None]


def check_groundings(count: int, remark: str = "") -> None:
    if count > MAX_STREAMED_GROUNDINGS:
        raise ValueError(
            f"{count:.3g} groundings are more than the 2^48 that can be streamed{remark}"
        )


class Operand(NamedTuple):
    """How one tensor of a launch lies on the grid. Distances are in elements."""

    tensor: int  # its place in the launch's list
    dtype: torch.dtype
    strides: Strides  # for each axis of the grid
    plane_stride: int = 0
    plane: int | None = None  # the plane of a state that is meant

    @property
    def first(self) -> int:
        return (self.plane or 0) * self.plane_stride


class Job(NamedTuple):
    """A program on tensors of known layouts. The outputs are dense, and the grid is not empty."""

    program: Program
    device: torch.device
    sizes: Shape
    order: tuple[int, ...]  # the axes, slowest first
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    state: Operand | None

    @property
    def mask(self) -> Operand | None:
        return None if self.program.mask is None else self.inputs[self.program.mask]

    def loads(self, steps: Sequence[Step]) -> list[Operand]:
        """What each of the loads among these inlined steps reads."""
        found = []
        for number, plane in [map(int, s.parameters) for s in steps if s.op in ("load", "read")]:
            is_state = self.program.inputs[number].is_state
            found.append(self.inputs[number]._replace(plane=plane if is_state else None))
        return found

    @property
    def along_rows(self) -> tuple[int, ...] | None:
        """The axes over which a state or a tally is, or was, reduced. None if there is neither."""
        program = self.program
        rows = [spec.axes for spec in program.inputs if spec.is_state]
        if program.reducer.kind == TALLY:
            rows.append(program.origin.outputs[0].axes)
        if program.reducer.has_state:
            rows.append(program.outputs[0].axes)
        return program.lacking(rows[0]) if rows else None

    def summed_over(self, output: Operand) -> tuple[int, ...]:
        return tuple([a for a, size in enumerate(self.sizes) if size > 1 and not output.strides[a]])

    def grid(self, operands: Sequence[Operand | None], along_rows: tuple[int, ...] | None) -> Grid:
        absent = (0,) * len(self.sizes)
        strides = [absent if operand is None else operand.strides for operand in operands]
        return make_grid(self.sizes, self.order, along_rows, strides)


class Kernels(Protocol):
    description: str

    def accepts(self, program: Program, p_on_device: bool) -> bool:
        """A p on the host is at least `MIN_KERNEL_P`. One on the device may be anything."""

    def prepare(self, job: Job) -> Launch:
        """Does all that does not depend on the tensors' addresses or on p."""
