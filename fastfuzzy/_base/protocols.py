"""What a lower layer must know of a class that a higher one defines."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class HasValue:
    """A formula."""

    @property
    def value(self) -> Tensor:
        raise NotImplementedError


class Ranks:
    """A process group. It is hashable, so that a node can hold it."""

    def merged(self, state: Tensor, reducer: Any, p: float | Tensor) -> Tensor:
        """The reducer's result over all the ranks, given this one's state."""
        raise NotImplementedError


class Sharded:
    """An aggregator over the shards of all the ranks."""

    def _in_parts(self) -> tuple[Any, Ranks] | None:
        """The stock aggregator of one shard, and the ranks. None if a subclass computes anew."""
        raise NotImplementedError

    def _occupied_rows(self, truths: Tensor, dims: Sequence[int], mask: Tensor | None) -> Tensor:
        raise NotImplementedError
