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
# Computed calls that a moment keeps for reuse, whoever else does, hold at most so many values.
_MOST_KEPT = 2**22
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


class Moment:
    """It lasts until a weight or a setting changes. Only its own calls are reused and merged."""

    def __init__(self, model: nn.Module, reach: Reach, earlier: "Moment | None") -> None:
        self.model = model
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

    def is_now(self) -> bool:
        weights = self.weights
        return (
            not weights.is_spent
            and weights.holds()
            and [*map(_REQUIRES_GRAD, weights.tensors)] == self._are_learnt
            and self.reach.holds()
        )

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

    def keep(self, calls: list[Any], weight: int) -> None:
        self._kept.append((calls, weight))
        self._load += weight
        while self._load > _MOST_KEPT:
            self._load -= self._kept.popleft()[1]

    def end(self) -> None:
        self._kept.clear()
        self._load = 0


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
