"""The weights of a knowledge base's rules, which cost a warm step at most one wait for a GPU."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import modes
from fastfuzzy._base.torch_internals import version_of
from fastfuzzy._ir.program import widest_dtype
from fastfuzzy._runtime.machines import constant


class Weights:
    def __init__(self, given: Any, keys: list[Hashable], is_checked_later: bool = False) -> None:
        self.in_order, self._keys = _in_order(given, keys), keys
        # The tensors fill `_places`, and the numbers have a 1 in each of those.
        self._numbers: tuple[float, ...] = (1.0,) * len(keys)
        if isinstance(self.in_order, Tensor):
            self._tensors, self._places = [self.in_order], tuple(range(len(keys)))
        else:
            self._tensors = [each for each in self.in_order if isinstance(each, Tensor)]
            self._places = tuple(
                [place for place, each in enumerate(self.in_order) if isinstance(each, Tensor)]
            )
            self._numbers = tuple([1.0 if isinstance(w, Tensor) else w for w in self.in_order])
        self._checked_versions: list[int | None] | None = None
        self.numbers = None if self._tensors else self._numbers  # unless any is a tensor
        if not is_checked_later:
            self.check()

    def on(self, device: torch.device) -> Tensor:
        """A vector of them all, which later changes to the user's tensors leave alone."""
        dtype = widest_dtype(device)
        if len(self._places) == len(self._keys):
            return self._joined().to(device, dtype)
        numbers = constant(self._numbers, dtype, device)
        if not self._tensors:
            return numbers
        places = constant(self._places, torch.int64, device)
        return numbers.index_copy(0, places, self._joined().to(device, dtype))

    def _joined(self) -> Tensor:
        """The tensors' values. They stay on the host if they all lie there."""
        devices = [tensor.device for tensor in self._tensors]
        home = next((device for device in devices if device.type != "cpu"), devices[0])
        return torch.cat([each.to(home, widest_dtype(home)).reshape(-1) for each in self._tensors])

    def check(self) -> None:
        weights, versions = [*self._numbers], None
        if self._tensors and modes.seems_eager():
            present = [version_of(tensor) for tensor in self._tensors]
            is_free_to_read = all(tensor.is_cpu for tensor in self._tensors)
            if present == self._checked_versions and not is_free_to_read:
                return
            if modes.holds_values(values := self._joined()):
                versions = present
                for place, value in zip(self._places, values.tolist(), strict=True):
                    weights[place] = value
        check_weights(self._keys, weights)
        self._checked_versions = versions


def _in_order(weights: Any, keys: list[Hashable]) -> Any:
    """A vector, or a list of numbers and scalars."""
    if hasattr(weights, "keys"):  # a ParameterDict is no Mapping
        known = set(keys)
        if unknown := [key for key in weights if key not in known]:
            raise ValueError(f"there is a weight for the unknown rule {unknown[0]!r}")
        weights = [weights.get(key, 1.0) for key in keys]
    if isinstance(weights, Tensor):
        if weights.shape != (len(keys),):
            raise ValueError(f"{len(keys)} rules need as many weights, not {tuple(weights.shape)}")
        return weights
    if isinstance(weights, str) or not hasattr(weights, "__len__"):
        raise TypeError(f"weights must be a dict, a list or a tensor, not {type(weights).__name__}")
    if len(weights) != len(keys):
        raise ValueError(f"{len(keys)} rules need as many weights, not {len(weights)}")
    for key, weight in zip(keys, weights, strict=True):
        is_number = isinstance(weight, (int, float)) or hasattr(weight, "__float__")
        if not (weight.numel() == 1 if isinstance(weight, Tensor) else is_number):
            raise TypeError(f"the weight of the rule {key!r} must be one number, not {weight!r}")
    return [weight if isinstance(weight, (Tensor, float)) else float(weight) for weight in weights]


def check_weights(keys: Sequence[Hashable], weights: Sequence[float]) -> None:
    for key, weight in zip(keys, weights, strict=True):
        if not 0 <= weight < math.inf:
            raise ValueError(f"a weight must be finite and not negative, but {key!r} has {weight}")
    if not sum(weights) > 0:
        raise ValueError("at least one weight must be more than 0")
