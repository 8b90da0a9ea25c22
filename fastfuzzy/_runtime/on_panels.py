"""A sparse program as one launch on panels, where the CPU has that to offer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import panels, sparse
from fastfuzzy._ir.program import TOTAL, Program
from fastfuzzy._plan import layout
from fastfuzzy._plan.layout import Layout, Placement

# For each input, a gradient that has been found so far and that nothing else holds, or None.
Totals = Sequence[Tensor | None]


class OnPanels:
    def __init__(self, placement: Placement, work: panels.Panels, start: panels.Start) -> None:
        self._job, self._allocations = placement.job, placement.allocations
        self._work, self._start = work, start

    @staticmethod
    def prepared(
        program: Program, layouts: Sequence[Layout], device: torch.device, kernels: Any
    ) -> "OnPanels | None":
        if not program.outputs or not hasattr(kernels, "prepare_panels"):
            return None
        placement = layout.place(program, layouts, device, gathers=False)
        if placement.copies or (work := panels.of(placement.job)) is None:
            return None
        return OnPanels(placement, work, kernels.prepare_panels(work))

    def run(
        self, tensors: Sequence[Tensor], p: Any, totals: Totals | None
    ) -> list[Tensor | None] | None:
        """None if these tuples are better swept. `Prepared.run_adding` explains the totals."""
        program = self._job.program
        tuples = sparse.checked_tuples(program, tensors, self._job.sizes)
        if not self._work.suits(tuples.count):
            return None
        outputs: list[Tensor] = []
        results: list[Tensor | None] = []
        added: list[int] = []
        by_tensor: dict[int, int] = {}  # the first output that is each one's gradient
        for number, allocation in enumerate(self._allocations):
            shared = None
            if totals is not None and (source := self._summed_input(number)) is not None:
                first, total = by_tensor.setdefault(id(tensors[source]), number), totals[source]
                if first != number and self._lie_alike(first, number):
                    shared = outputs[first]
                elif total is not None and _layout_of(total) == allocation:
                    shared = None if any(total is each for each in outputs) else total
                    added += [] if shared is None else [number]
            outputs.append(_allocated(allocation, tensors[0]) if shared is None else shared)
            results.append(outputs[-1] if shared is None else None)
        if program.reducer.has_state:
            outputs[-1][TOTAL].zero_()
        self._start([*tensors, *outputs], tuples.ordered_by(()), p, added)
        return results

    def _summed_input(self, output: int) -> int | None:
        """The input whose gradient this output is, if the kernel can add it to another."""
        program = self._job.program
        source = program.outputs[output].gradient_of
        is_plain = source is not None and not program.inputs[source].is_state
        return source if is_plain and self._work.can_add_to(output) else None

    def _lie_alike(self, one: int, other: int) -> bool:
        """Then `owner_of` in csrc/cpu/panels.h gives both outputs one slab."""
        tables, (_mask, *strides) = self._work.tables, self._work.dense.strides
        is_same_axis = (tables[one].stride, tables[one].places) == (
            tables[other].stride,
            tables[other].places,
        )
        return is_same_axis and strides[one] == strides[other]


def _layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _allocated(allocation: Layout, beside: Tensor) -> Tensor:
    return beside.new_empty_strided(allocation.shape, allocation.strides, dtype=allocation.dtype)
