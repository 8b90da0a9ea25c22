"""A routine and its gradients as tapes, which serve all sizes near those they were recorded for."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends.cpu import Tape
from fastfuzzy._base.modes import Signature
from fastfuzzy._compile.instructions import Routine
from fastfuzzy._runtime.recorder import Parameter, Recorder, UnrecordableError
from fastfuzzy._runtime.stepwise import Stepwise
from fastfuzzy._runtime.trail import Trail

# Given the inputs and any kept arena, it returns the results, or None if a check fails.
Replay = Callable[[tuple[Tensor, ...], Tensor | None], Any]
# For each result the strides of its gradient, or None if none comes.
Incoming = tuple[tuple[int, ...] | None, ...]


class Backward(NamedTuple):
    tape: Tape
    # Given its results and then a None, it returns a None and each input's gradient.
    arrange: Callable[[Any], Any]


def constants_of(signature: Signature) -> frozenset[int]:
    """The inputs that need no gradient, apart from tuples and extents, which never change."""
    return frozenset(
        [
            number
            for number, (_, strides, dtype, _, needs_grad) in enumerate(signature)
            if not (needs_grad or dtype == torch.int32 or (dtype, strides) == (torch.bool, (0,)))
        ]
    )


class Recording:
    def __init__(
        self,
        routine: Routine,
        recorder: Recorder,
        stepwise: Stepwise,
        signature: Signature,
        needs: Sequence[bool],
        parameters: Sequence[float],
    ) -> None:
        """Raises an UnrecordableError."""
        inputs = [recorder.input(shape, strides, dtype) for shape, strides, dtype, *_ in signature]
        trail = Trail(recorder, stepwise, inputs, needs)
        bindings = [*inputs, *[Parameter(*each) for each in enumerate(parameters)]]
        self._results, self._way = trail.finish(routine.run(trail, bindings))
        self._recorder, self._kept, self.tape = recorder, trail.kept, recorder.tape
        self.results, self.inert = len(self._results), self._way.inert
        self.keeps_arena = len(self.inert) < self.results
        recorder.deliver(self._results, trail.kept)
        read = {value.home for value in trail.kept}
        self.unread = frozenset([n for n in constants_of(signature) if inputs[n].slot not in read])
        self.serves_other_sizes = recorder.serves_other_sizes
        self._backwards: dict[Any, Backward] = {}
        if self.keeps_arena:  # so that a backward that cannot be recorded is known now
            self._backward(tuple([each.stride() for each in self._results]))

    def backward(self, incoming: Incoming) -> Backward | None:
        try:
            return self._backward(incoming)
        except UnrecordableError:
            return None

    def _backward(self, incoming: Incoming) -> Backward:
        key = tuple([strides and tuple(map(int.bit_length, strides)) for strides in incoming])
        if key not in self._backwards:
            forward = self._recorder
            recorder = Recorder(self.tape.sequel(), forward.request, forward.strategy, math.inf)
            given = [
                None if strides is None else recorder.input(result.shape, strides, result.dtype)
                for result, strides in zip(self._results, incoming, strict=True)
            ]
            gradients = self._way.gradients(recorder, self._kept, given)
            found = [number for number, each in enumerate(gradients) if each is not None]
            recorder.deliver([gradients[number] for number in found], ())
            places = {number: place for place, number in enumerate(found)}
            order = tuple([places.get(number, len(found)) for number in range(len(gradients))])
            self._backwards[key] = Backward(recorder.tape, operator.itemgetter(-1, *order))
        return self._backwards[key]
