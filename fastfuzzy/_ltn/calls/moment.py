"""A model as it was when a call was made, and torch's modes at that time."""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_anomaly_enabled, is_grad_enabled, is_inference_mode_enabled, nn

from fastfuzzy._ltn.calls.imprint import Imprint
from fastfuzzy._ltn.calls.reach import Change, Reach, Unwatched, undone

_ATTRIBUTE = "_fastfuzzy_moment"
# Computed calls that a moment keeps for reuse, whoever else does, hold at most so many values.
_MOST_KEPT = 2**22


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


def mode_now(device: torch.device) -> Mode:
    kind = device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    fields = device, is_inference_mode_enabled(), is_grad_enabled(), autocast, is_anomaly_enabled()
    return tuple.__new__(Mode, fields)


class Moment(Unwatched):
    """It lasts until a weight or a setting changes. Only calls of one moment are reused or merged."""

    def __init__(self, model: nn.Module, reach: Reach) -> None:
        self.model = model
        self.calls: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._kept: collections.deque[tuple[Any, int]] = collections.deque()
        self._load = 0
        self._take(reach)

    def _take(self, reach: Reach) -> None:
        self.reach, devices = reach, {tensor.device for tensor in reach.tensors}
        self.can_wait = not (reach.is_opaque or reach.uses_batch_statistics or len(devices) > 1)
        self.device = next(iter(devices), None)
        self.weights = Imprint(reach.tensors if self.can_wait else (), is_sampled=True)
        self._are_learnt = _are_learnt(self.weights)
        self.learns = any(self._are_learnt)

    def is_now(self) -> bool:
        weights = self.weights
        return (
            self.reach.holds()
            and not weights.is_spent
            and weights.holds()
            and _are_learnt(weights) == self._are_learnt
        )

    def follow_the_model(self) -> None:
        """After a run that began at this moment, whose own changes, as to a counter, don't end it."""
        if not self.reach.holds() or not self.weights.holds():
            could_wait, was_spent = self.can_wait, self.weights.is_spent
            if not (reach := Reach(self.model)).is_opaque and could_wait:
                self._take(reach)
                self.weights.is_spent = was_spent

    def changes(self) -> "Changes":
        pairs = zip(self.weights.tensors, self._are_learnt, strict=True)
        toggled = [tensor for tensor, is_learnt in pairs if tensor.requires_grad != is_learnt]
        return Changes(self.reach.changes(), toggled)

    def keep(self, calls: list[Any], weight: int) -> None:
        self._kept.append((calls, weight))
        self._load += weight
        while self._load > _MOST_KEPT:
            self._load -= self._kept.popleft()[1]

    def end(self) -> None:
        self._kept.clear()
        self._load = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # so a predicate's copy or pickle holds None


def _are_learnt(weights: Imprint) -> list[bool]:
    return [tensor.requires_grad for tensor in weights.tensors]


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


# By the model's id, for predicates that share one.
_latest: weakref.WeakValueDictionary[int, Moment] = weakref.WeakValueDictionary()


def moment_of(symbol: nn.Module, model: nn.Module) -> Moment:
    """The predicate or function holds it, so that it keeps no model alive."""
    attributes = vars(symbol)
    held = attributes.get(_ATTRIBUTE)
    if held is not None and held.model is model and held.is_now():
        return held
    attributes[_ATTRIBUTE] = latest = _latest.get(id(model))
    if latest is None or latest is held or not latest.is_now():
        reach = latest.reach if latest is not None and latest.reach.holds() else Reach(model)
        if latest is not None:
            latest.end()
        attributes[_ATTRIBUTE] = latest = _latest[id(model)] = Moment(model, reach)
    return latest
