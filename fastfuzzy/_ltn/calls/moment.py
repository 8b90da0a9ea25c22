"""A model as it was when a call was made, and torch's modes at that time."""

import collections
import contextlib
import operator
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_anomaly_enabled, is_grad_enabled, is_inference_mode_enabled, nn

from fastfuzzy._base import caches
from fastfuzzy._ltn.calls.imprint import Weights
from fastfuzzy._ltn.calls.reach import Change, Reach, undone

_DEVICE, _REQUIRES_GRAD = operator.attrgetter("device"), operator.attrgetter("requires_grad")
# Computed calls that a moment keeps for reuse, whoever else does, hold at most so many bytes.
_MOST_KEPT = 2**24
_BYTES_OF_A_RUN = 2**14  # at least
_BYTES_OF_A_GRAPH = _MOST_KEPT // 4  # a guess, as its activations cannot be counted
LONE_RUNS, _PAUSE = 16, 127  # so many calls run at once, and then one tries again
_NO_WEIGHTS = Weights(())
_FIRST_ROOM = 2**10  # for calls, before the dead ones are cleared out


class Mode(NamedTuple):
    device: torch.device
    is_inference: bool
    with_grad: bool
    autocast: torch.dtype | None
    finds_anomalies: bool

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.with_grad),
            torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None),
        ):
            yield


def flags_now(device: torch.device) -> tuple[Any, ...]:
    """The fields of the present mode."""
    kind = _kind_of(device)
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return device, is_inference_mode_enabled(), is_grad_enabled(), autocast, is_anomaly_enabled()


_kind_of = caches.memo(operator.attrgetter("type"))  # which makes a new string each time


class Habit:
    """Putting a call off costs time, so a model whose calls keep running alone takes a pause."""

    def __init__(self) -> None:
        self.lone_runs = self.pause = 0

    def note_run(self, calls: int) -> None:
        self.lone_runs = self.lone_runs + 1 if calls == 1 else 0
        self.pause = _PAUSE if self.lone_runs >= LONE_RUNS else 0


class Moment:
    """It lasts until a weight or a setting changes. Only its own calls are reused and merged."""

    def __init__(self, model: nn.Module, reach: Reach, step: int, earlier: "Moment | None") -> None:
        self.model, self.step = model, step  # the number of the optimisers' steps before it
        self.is_over = False  # it has let go of what a run would need
        # Without gradients, and with them.
        self.habits: tuple[Habit, Habit] = earlier.habits if earlier else (Habit(), Habit())
        self.calls: dict[Any, weakref.ref[Any]] = {}
        self._kept: collections.deque[tuple[Any, int]] = collections.deque()
        self._load, self._room = 0, _FIRST_ROOM
        self._take(reach, earlier)

    def _take(self, reach: Reach, earlier: "Moment | None") -> None:
        self.reach = reach
        devices = {*map(_DEVICE, reach.tensors)}
        self.can_wait: bool = not (
            reach.is_opaque or reach.uses_batch_statistics or len(devices) > 1
        )
        self.device = devices.pop() if devices else None
        if self.can_wait and earlier is not None and earlier.weights.tensors is reach.tensors:
            self.weights: Weights = earlier.weights.taken_anew()
        else:
            self.weights = Weights(reach.tensors if self.can_wait else ())
        self._are_learnt = [*map(_REQUIRES_GRAD, self.weights.tensors)]
        self.learns = True in self._are_learnt

    def is_now(self, step: int) -> bool:
        weights = self.weights
        return (
            step == self.step
            and (weights.is_exact or (not weights.is_spent and self._has_waiting_calls()))
            and weights.holds()
            and [*map(_REQUIRES_GRAD, weights.tensors)] == self._are_learnt
            and self.reach.holds()
        )

    def _has_waiting_calls(self) -> bool:
        calls = (known() for known in reversed(self.calls.values()))
        return any(call is not None and call.waits for call in calls)

    def follow_the_model(self) -> None:
        """After a run that began at this moment. What it changed, such as a counter, ends none."""
        if not self.reach.holds() or not self.weights.holds():
            was_spent = self.weights.is_spent
            if not (reach := Reach(self.model)).is_opaque:
                self._take(reach, None)
                self.weights.is_spent = was_spent

    def changes(self) -> "Changes | None":
        if self.reach.holds() and [*map(_REQUIRES_GRAD, self.weights.tensors)] == self._are_learnt:
            return None
        pairs = zip(self.weights.tensors, self._are_learnt, strict=True)
        toggled = [tensor for tensor, is_learnt in pairs if tensor.requires_grad != is_learnt]
        return Changes(self.reach.changes(), toggled)

    def remember(self, key: Any, call: weakref.ref[Any]) -> None:
        if len(self.calls) > self._room:
            self.calls = {key: known for key, known in [*self.calls.items()] if known()}
            self._room = 2 * len(self.calls) + _FIRST_ROOM
        self.calls[key] = call

    def keep(self, calls: list[Any], held_bytes: int, has_a_graph: bool) -> None:
        if not self.weights.is_exact:
            return
        cost = max(held_bytes, _BYTES_OF_A_RUN) + _BYTES_OF_A_GRAPH * has_a_graph
        self._kept.append((calls, cost))
        self._load += cost
        while self._load > _MOST_KEPT:
            self._load -= self._kept.popleft()[1]

    def end(self) -> None:
        """Results may outlive it by far, and must not hold a copy of the weights each."""
        self._kept.clear()
        self._load = 0
        if not (self._has_waiting_calls() and self.weights.holds()):
            self.is_over, self.weights, self._are_learnt = True, _NO_WEIGHTS, []
            for call in filter(None, [known() for known in self.calls.values()]):
                call.forget_arguments()


class Changes(NamedTuple):
    """Since a moment. Unlike a change of a weight's values, these can be undone for a run."""

    settings: list[Change]
    toggled: list[Tensor]  # whose `requires_grad` has changed

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        self._toggle()
        try:
            with undone(self.settings):
                yield
        finally:
            self._toggle()

    def _toggle(self) -> None:
        for tensor in self.toggled:
            tensor.requires_grad_(not tensor.requires_grad)
