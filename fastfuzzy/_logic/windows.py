"""A window shows a tensor without a copy: cut short, at fixed indices, on a diagonal or turned."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Cut(NamedTuple):
    """One dimension of a tensor, which is read at `first + step * i`."""

    target: int | None  # the window's dimension that counts i. With None, i is 0
    first: int = 0
    step: int = 1
    is_whole: bool = True  # otherwise the window's length is given with it


Window = tuple[Cut, ...]


def turning(order: Sequence[int]) -> Window:
    """The window whose dimensions are these of the tensor."""
    return tuple([Cut(order.index(dim)) for dim in range(len(order))])


def is_turning(window: Window) -> bool:
    """Whether it shows every element once."""
    targets = {cut.target for cut in window if cut.is_whole and cut.target is not None}
    return len(targets) == len(window)


def shortened(window: Window) -> list[int]:
    """The dimensions whose lengths must be given."""
    return sorted({cut.target for cut in window if cut.target is not None and not cut.is_whole})


def through(window: Window, tensor: Tensor, lengths: Mapping[int, int]) -> Tensor:
    def index(cut: Cut) -> Any:
        if cut.target is None:
            return cut.first
        if cut.is_whole:
            return slice(None)
        return slice(cut.first, cut.first + cut.step * lengths[cut.target], cut.step)

    targets = [cut.target for cut in window if cut.target is not None]
    if len(targets) < len(window) or lengths:
        tensor = tensor[tuple([index(cut) for cut in window])]
    for target in sorted(set(targets)):
        while targets.count(target) > 1:
            one, other, *_ = [dim for dim, each in enumerate(targets) if each == target]
            tensor = tensor.diagonal(0, one, other)
            targets = [*[t for dim, t in enumerate(targets) if dim not in (one, other)], target]
    if targets == sorted(targets):
        return tensor
    return tensor.permute([targets.index(target) for target in sorted(targets)])
