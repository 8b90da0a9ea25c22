"""A node with its bindings: the tensors, exponents and operators in its slots."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy import _checks
from fastfuzzy._base import torch_internals
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._logic import labels, windows
from fastfuzzy._logic.form import flatten
from fastfuzzy._logic.labels import RULE, Label
from fastfuzzy._logic.nodes import Node, Placing, interned

MAX_VARIABLES = 1024  # that are free at once
UNKNOWN_SIZE = -1  # of an axis of a model's result, before the model has run


class ClashError(ValueError):
    """Two parts of a formula differ in a variable's size, or in their device."""


class TooWideError(ValueError):
    """Too many variables are free at once."""


class Own:
    """An operator of the user's own. The operator itself may not be hashable."""

    def __init__(self, operator: Callable[..., Tensor]) -> None:
        self.operator = operator


class Binding:
    __slots__ = ("layout", "name", "names", "source", "value", "version")

    def __init__(self, value: Any, name: str | None = None) -> None:
        self.value, self.name = value, name  # the name is to print
        self.source: Tensor | None = None  # a tensor p or scalar copies this, which may move
        self.layout: tuple[Any, ...] | None = None  # if the user holds the tensor

    def watch(self, names: Names, version: int | None) -> None:
        """For an atom over these variables, whose tensor the user may change."""
        tensor, self.names, self.version = self.value, names, version
        self.layout = tensor.shape, tensor.dtype, tensor.device

    def change(self) -> str | None:
        """What has happened to the tensor since the atom was made, if anything."""
        if self.layout is None:
            return None
        tensor = self.value
        if self.version is not None and torch_internals.version_of(tensor) != self.version:
            return "was changed in place"
        if (tensor.shape, tensor.dtype, tensor.device) != self.layout:
            now = f"{tuple(tensor.shape)}, {tensor.dtype} on {tensor.device}"
            return f"was changed through `.data`, to {now},"
        return None


class Bound:
    __slots__ = ("bindings", "device", "node", "sizes")

    def __init__(
        self, node: Node, bindings: tuple[Binding, ...], sizes: dict[str, int], device: torch.device
    ) -> None:
        self.node, self.bindings, self.device = node, bindings, device
        self.sizes = sizes  # of the free variables, in order of first appearance


def atom(binding: Binding, names: Names, in_range: bool) -> Bound:
    tensor = binding.value
    sizes = dict(zip(names, tensor.shape, strict=True))
    if len(sizes) < len(names):
        sizes = _joined({}, zip(names, tensor.shape, strict=True))
    if len(sizes) > MAX_AXES:
        raise TooWideError(f"an atom has at most {MAX_AXES} variables, but this has {len(sizes)}")
    node = interned(labels.Atom(names, tensor.dtype, in_range), (), (), 1, 1)
    return Bound(node, (binding,), sizes, tensor.device)


def axis_names(count: int) -> Names:
    """A space keeps them apart from the user's variables."""
    return tuple([f"axis {number}" for number in range(count)])


def softmax(binding: Binding, names: Names, dim: int) -> Bound:
    """A window gives it its names, so that the atoms of one tensor share their softmax."""
    logits = atom(binding, axis_names(len(names)), False)
    distinct = tuple(dict.fromkeys(names))
    window = tuple([windows.Cut(distinct.index(name)) for name in names])
    return over(labels.Sliced(distinct, window), [over(labels.Softmax(dim), [logits])])


def scalar(value: Any, device: torch.device) -> Binding:
    """Of a connective's parameter, as it is now."""
    with torch.enable_grad():  # the mode that counts is the one in which it is read
        binding = Binding(_checks.scalar_for(value, device))
    binding.source = value if isinstance(value, Tensor) else None
    return binding


def predicated(binding: Binding, names: Names, in_range: bool) -> Bound:
    predicate = binding.value
    sizes = [*predicate.sizes, *[UNKNOWN_SIZE] * (len(names) - len(predicate.domains))]
    node = interned(labels.Predicated(names, in_range), (), (), 1, 1)
    return Bound(node, (binding,), _joined({}, zip(names, sizes, strict=True)), predicate.device)


def integer(number: int, device: torch.device) -> Bound:
    return Bound(interned(labels.Integer(number), (), (), 0, 0), (), {}, device)


def negation(operand: Bound) -> Bound:
    node = interned(labels.NEGATION, (operand.node,), (0,), 0, operand.node.width)
    return Bound(node, operand.bindings, operand.sizes, operand.device)


def connected(label: Label, left: Bound, right: Bound) -> Bound:
    """`over`, written out for what most of a formula is."""
    first, second, sizes = left.bindings, right.bindings, left.sizes
    if left.device != right.device or is_dynamo_compiling() or not set(first).isdisjoint(second):
        return over(label, (left, right))
    if right.sizes != sizes:
        sizes = _joined(dict(sizes), right.sizes.items())
    node = interned(label, (left.node, right.node), (0, len(first)), 0, len(first) + len(second))
    return Bound(node, first + second, sizes, left.device)


def quantified(label: labels.Quantified, body: Bound, aggregator: Binding) -> Bound:
    """Likewise, with no guard."""
    node = interned(label, (body.node,), (0,), 1, len(body.bindings) + 1)
    return Bound(node, (*body.bindings, aggregator), _without(body.sizes, label.bound), body.device)


def over(label: Label, children: Sequence[Bound], own: tuple[Binding, ...] = ()) -> Bound:
    first = children[0]
    for child in children:
        if child.device != first.device:
            raise ClashError(
                f"a formula cannot mix devices, but has atoms on {first.device} and {child.device}"
            )
    bindings, placings = _merged(children)
    nodes = tuple([child.node for child in children])
    node = interned(label, nodes, placings, len(own), len(bindings) + len(own))
    return Bound(node, bindings + own, _sizes(node, children), first.device)


def _merged(children: Sequence[Bound]) -> tuple[tuple[Binding, ...], tuple[Placing, ...]]:
    """Each binding once, or a formula that uses a part twice would double."""
    first = children[0].bindings
    if len(children) == 1:
        return first, (0,)
    if len(children) == 2 and set(first).isdisjoint(set(children[1].bindings)):
        return first + children[1].bindings, (0, len(first))
    merged, slots = [*first], {binding: slot for slot, binding in enumerate(first)}
    placings: list[Placing] = [0]
    for child in children[1:]:
        for binding in child.bindings:
            if slots.setdefault(binding, len(merged)) == len(merged):
                merged.append(binding)
        placings.append(tuple([slots[binding] for binding in child.bindings]))
    return tuple(merged), tuple(placings)


def _sizes(node: Node, children: Sequence[Bound]) -> dict[str, int]:
    label, first, *others = node.label, *children
    if isinstance(label, labels.Several):
        return {RULE: len(children)}
    if isinstance(label, labels.Renamed):
        return _joined({}, zip(label.names, first.sizes.values(), strict=True))
    sizes = _seen_through(label, first) if isinstance(label, labels.INDEXING) else dict(first.sizes)
    if isinstance(label, labels.Sliced):
        shortened = [label.names[target] for target in windows.shortened(label.window)]
        sizes.update(zip(shortened, [n for e in others for n in e.sizes.values()], strict=True))
    else:
        for child in others:
            _joined(sizes, child.sizes.items())
    if isinstance(label, (labels.Connected, labels.Under)):
        return sizes
    if isinstance(label, labels.Quantified) and not labels.is_picking(label):
        return _without(sizes, label.bound)
    return {name: sizes[name] for name in node.variables}


def _without(sizes: dict[str, int], bound: Names) -> dict[str, int]:
    free = dict(sizes)
    for name in bound:
        if free.pop(name, None) is None:
            raise ValueError(
                f"cannot quantify over {name!r}: it is unbound, as the free variables here are "
                f"({', '.join(sizes)})"
            )
    return free


def _seen_through(label: Label, table: Bound) -> dict[str, int]:
    names: Sequence[str | None] = [None] * len(table.sizes)
    if isinstance(label, labels.Lookup):
        names = label.names
    elif isinstance(label, labels.Sliced):
        whole = [cut.target if cut.is_whole else None for cut in label.window]
        names = [None if target is None else label.names[target] for target in whole]
    pairs = zip(names, table.sizes.values(), strict=True)
    return _joined({}, [(name, size) for name, size in pairs if name is not None])


def _joined(sizes: dict[str, int], more: Iterable[tuple[str, int]]) -> dict[str, int]:
    for name, size in more:
        if sizes.setdefault(name, size) != size:
            if UNKNOWN_SIZE not in (size, sizes[name]):
                raise ClashError(f"variable {name!r} has two sizes: {sizes[name]} and {size}")
            sizes[name] = max(size, sizes[name])
    if len(sizes) > MAX_VARIABLES:
        raise TooWideError(
            f"at most {MAX_VARIABLES:,} variables can be free at once, but {len(sizes)} are"
        )
    return sizes


def renamed(formula: Bound, names: Names) -> Bound:
    return formula if names == formula.node.variables else over(labels.Renamed(names), [formula])


class Part:
    """A subformula, with any renaming and logic carried out."""

    def __init__(self, bound: Bound, children: list["Part"], own: tuple[Binding, ...]) -> None:
        self.bound, self.label, self.children, self.own = bound, bound.node.label, children, own


def taken_apart(formula: Bound, leading: Names = ()) -> Part:
    """The tensors of its atoms may have these variables before their own."""
    parts: list[Part] = []
    for label, places, slots, _ in flatten(formula.node, marks_settled=True):
        children, own = [parts[p] for p in places], tuple([formula.bindings[s] for s in slots])
        if isinstance(label, labels.Atom):
            bound = atom(own[0], (*leading, *label.names), label.in_range)
        elif isinstance(label, labels.Predicated):
            bound = predicated(own[0], label.names, label.in_range)
        elif isinstance(label, labels.Integer):
            bound = integer(label.number, formula.device)
        else:
            bound = over(label, [child.bound for child in children], own)
        parts.append(Part(bound, children, own))
    return parts[-1]
