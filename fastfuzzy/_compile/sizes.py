"""As much of the tensors' sizes as lowering may depend on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastfuzzy._logic import labels, windows
from fastfuzzy._logic.form import Form
from fastfuzzy._logic.nodes import Node

_USUAL_SIZE = 8  # of any variable, where a compiler has made symbols of the sizes


class Size(NamedTuple):
    kind: int  # the same for equal sizes
    at_least: int  # a power of two, or 0. In a wide formula it is the size itself


class Shapes(NamedTuple):
    of_tensors: tuple[tuple[Size, ...], ...]
    on_the_cpu: bool


def rough(node: Node, shapes: Sequence[Sequence[int]], device: torch.device) -> Shapes | None:
    """None where the sizes do not matter."""
    if not (node.has_rules or node.may_eliminate):
        return None
    kinds: dict[int, int] = {}

    def size(exact: int) -> Size:
        at_least = exact if node.is_wide else (1 << exact.bit_length()) // 2
        return Size(kinds.setdefault(exact, len(kinds)), at_least)

    return Shapes(tuple([tuple(map(size, shape)) for shape in shapes]), device.type == "cpu")


class VariableSizes:
    """Of the subformulas of a form, which may still grow."""

    def __init__(self, form: Form, shapes: Shapes | None) -> None:
        self._form, self._shapes = form, shapes
        self._found: list[dict[str, int]] = []
        self.are_known = shapes is not None

    def of(self, places: Sequence[int]) -> dict[str, int]:
        if self._shapes is None:
            return {name: _USUAL_SIZE for p in places for name in self._form[p].variables}
        while len(self._found) <= max(places):
            place = len(self._found)
            own = self._own(place, self._shapes)
            self._found.append({name: own.get(name, 1) for name in self._form[place].variables})
        return {name: size for place in places for name, size in self._found[place].items()}

    def _own(self, place: int, shapes: Shapes) -> dict[str, int]:
        label, children, bindings, _ = self._form[place]
        below = [self._found[child] for child in children]
        names: Sequence[str | None] = ()
        sizes: Sequence[int] = ()
        if isinstance(label, labels.Atom):
            names, sizes = label.names, [size.at_least for size in shapes.of_tensors[bindings[0]]]
        elif isinstance(label, labels.Picked):
            shape = enumerate(shapes.of_tensors[label.rows[0][0]])
            kept = [size.at_least for dim, size in shape if dim not in label.fixed_dims]
            names, sizes = label.names, [len(label.rows), *kept]
        elif isinstance(label, labels.Lookup):
            names, sizes, below = label.names, [*below[0].values()], below[1:]
        elif isinstance(label, labels.Sliced):
            targets = [cut.target if cut.is_whole else None for cut in label.window]
            targets += windows.shortened(label.window)
            names = [None if target is None else label.names[target] for target in targets]
            sizes, below = [size for each in below for size in each.values()], []
        found = {name: size for each in below for name, size in each.items()}
        return {**found, **{n: size for n, size in zip(names, sizes, strict=True) if n is not None}}
