"""Pickles of format 1 name what is here. storage.py reads them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._formula import bound


class Term(NamedTuple):
    node: Any
    negated: bool = False


class _Stored:
    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        _, self.fields = state


class And(_Stored):
    pass


class Exists(_Stored):
    pass


def watched(tensor: Tensor, names: Iterable[str], changed: bool) -> bound.Binding:
    """A copied tensor counts its versions afresh."""
    if tensor.is_inference():
        with torch.inference_mode(False):
            tensor = tensor.clone()
    binding = bound.Binding(tensor)
    binding.watch(tuple(names), -1 if changed else torch_internals.version_of(tensor))
    return binding


def _copied_atom(
    tensor: Tensor, names: Iterable[str], in_range: bool, changed: bool
) -> bound.Bound:
    return bound.atom(watched(tensor, names, changed), tuple(names), in_range)
