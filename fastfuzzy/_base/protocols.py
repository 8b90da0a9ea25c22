"""What a lower layer must know of a class that a higher one defines."""

from collections.abc import Sequence

from torch import Tensor


class HasValue:
    """A formula."""

    @property
    def value(self) -> Tensor:
        raise NotImplementedError


class Sharded:
    """An aggregator over the shards of all the ranks."""

    def _occupied_rows(self, truths: Tensor, dims: Sequence[int], mask: Tensor | None) -> Tensor:
        raise NotImplementedError
