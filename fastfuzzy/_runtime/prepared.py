"""A program made ready for tensors of known layouts, so that a warm call is just a launch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from fastfuzzy._backends import blocks, products, selection
from fastfuzzy._backends.interface import Job, Launch, check_groundings
from fastfuzzy._backends.selection import SERVED_P, UNREAD_P, UNSERVED_P
from fastfuzzy._base import caches, modes
from fastfuzzy._base.exponents import exponent
from fastfuzzy._base.modes import Signature
from fastfuzzy._ir.moments import MIN_KERNEL_P
from fastfuzzy._ir.program import TALLY, Program
from fastfuzzy._plan import layout
from fastfuzzy._plan.layout import Layout
from fastfuzzy._runtime.on_panels import OnPanels, Totals
from fastfuzzy._sparse import programs


def on_the_host(p: float | Tensor) -> float | Tensor:
    """A number, unless reading it would wait for a device."""
    return exponent(p.item()) if isinstance(p, Tensor) and p.is_cpu else p


def exponent_kind(p: float | Tensor) -> str:
    """Of what `on_the_host` returns."""
    if type(p) is not float:
        return UNREAD_P
    return SERVED_P if MIN_KERNEL_P <= p < math.inf else UNSERVED_P


class Prepared:
    def __init__(self, program: Program, signature: Signature, p_kind: str, request: str) -> None:
        self.program, self.request = program, request
        layouts = [Layout(tuple(shape), strides, dtype) for shape, strides, dtype, _ in signature]
        devices = {device for *_, device in signature}
        # The kernels trust what they are told, so nothing that `.data` has changed may get past.
        if len(devices) > 1 or [s.dtype for s in program.inputs] != [t.dtype for t in layouts]:
            found = ", ".join(f"{dtype} on {device}" for _, _, dtype, device in signature)
            raise RuntimeError(f"a tensor's dtype or device has changed: they are now {found}")
        self.job: Job | None = None  # if it is one launch of a back end's kernels
        (device,), self._on_panels = devices, None
        self._weights_ahead = program.domain and programs.with_its_weights_ahead(program)
        self._takes_passes = bool(
            self._weights_ahead or (program.domain and program.reducer.has_state)
        )
        backend = selection.serving(request, device, program, p_kind)
        if program.domain is not None and not self._weights_ahead:
            self._on_panels = OnPanels.prepared(program, layouts, device, backend.kernels)
        self._mirror = products.mirror_of(program)
        if self._takes_passes:
            self.is_fused = True
            return
        job, self.copies, self.allocations = layout.place(program, layouts, device)
        points = math.prod(job.sizes)
        is_product = bool(points and products.terms_of(program))
        if program.domain is None and not is_product and job.device.type != "meta":
            check_groundings(points)
        kernels = backend.kernels if points else None
        if not program.outputs:  # a gradient that reaches no input
            self._launch: Launch = lambda tensors, p: None
        elif is_product:
            self._launch = products.prepare(job)
        elif kernels is not None:
            self.job, self._launch = job, kernels.prepare(job)
        else:
            self._launch = blocks.prepare(job)
        tensors = (*layouts, *self.allocations[: len(program.outputs)])
        stored = max([math.prod(tensor.shape) for tensor in tensors])
        # Where blocks would save no memory, autograd differentiates the reference.
        is_large = points > max(stored, blocks.points_per_block(program, job.device))
        is_large &= program.reducer.kind != TALLY
        self.is_fused = kernels is not None or is_large or program.domain is not None

    def run_adding(
        self, tensors: Sequence[Tensor], p: float | Tensor, totals: Totals
    ) -> Sequence[Tensor | None]:
        """For a gradient that will not be differentiated, and whose shares will only be added up.

        An output may be added to its input's total, or to an earlier output for the same tensor.
        None then stands in its place.
        """
        if self._on_panels is not None and (found := self._on_panels.run(tensors, p, totals)):
            return found
        if self._weights_ahead:
            rest, operands = self._with_weights(tensors, p)
            return launch_adding(totals, rest, operands, p, self.request)
        if self._mirror is not None:
            (one, other), incoming, image, alone = self._mirror
            if tensors[one] is tensors[other]:
                both = tensors[incoming] + tensors[incoming].permute(image)
                operands = [both if n == incoming else each for n, each in enumerate(tensors)]
                return [*launch(alone, operands, p, self.request), None]
        return self.run(tensors, p)

    def run(self, tensors: Sequence[Tensor], p: float | Tensor) -> list[Tensor]:
        """The outputs, and then the state. Autograd sees nothing of it."""
        if self._on_panels is not None and (found := self._on_panels.run(tensors, p, None)):
            return cast(list[Tensor], found)
        if self._takes_passes:
            return self._run_passes(tensors, p)
        first = tensors[0]
        if self.copies:
            tensors = self._with_copies(tensors)
        outputs = []
        for shape, strides, dtype in self.allocations:
            outputs.append(first.new_empty_strided(shape, strides, dtype=dtype))
        self._launch([*tensors, *outputs], p)
        return outputs

    def _with_copies(self, given: Sequence[Tensor]) -> list[Tensor]:
        """One tensor often stands in several atoms, and is copied once."""
        tensors = [*given]
        made: dict[tuple[int, Layout], Tensor] = {}
        for number, target in self.copies.items():
            if (key := (id(source := given[number]), target)) not in made:
                copy = source.new_empty_strided(target.shape, target.strides, dtype=target.dtype)
                made[key] = copy.copy_(source)
            tensors[number] = made[key]
        return tensors

    def _with_weights(
        self, tensors: Sequence[Tensor], p: float | Tensor
    ) -> tuple[Program, list[Tensor]]:
        """What is left of a gradient once each row's weight is known, and its operands."""
        assert self._weights_ahead
        (ahead, numbers), rest = self._weights_ahead
        weights = launch(ahead, [tensors[number] for number in numbers], p, self.request)
        return rest, [*tensors, *weights]

    def _run_passes(self, tensors: Sequence[Tensor], p: float | Tensor) -> list[Tensor]:
        if self._weights_ahead:
            return launch(*self._with_weights(tensors, p), p, self.request)
        p = exponent(p.item()) if isinstance(p, Tensor) else p  # it picks the passes
        run_pass = functools.partial(launch, request=self.request)
        return programs.reduce_in_passes(run_pass, self.program, tensors, p, False)


prepare = caches.memo(Prepared)


def _for(program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str) -> Prepared:
    return prepare(program, modes.signature(tensors), exponent_kind(p), request)


def launch(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str
) -> list[Tensor]:
    p = on_the_host(p)
    return _for(program, tensors, p, request).run(tensors, p)


def launch_adding(
    totals: Totals, program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str
) -> Sequence[Any]:
    p = on_the_host(p)
    return _for(program, tensors, p, request).run_adding(tensors, p, totals)
