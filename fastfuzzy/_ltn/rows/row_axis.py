"""Where a batch's rows lie in a tensor, and how its strides change with their number.

The memory of a batch is a dense array of [blocks, rows, row size]. All the rows and the distinct
ones differ only in the middle number.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class RowAxis(NamedTuple):
    """A dimension of `before * rows * after` entries, as `x.reshape(B * T, F)` has T after."""

    dim: int = 0
    before: int = 1
    after: int = 1

    def split(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        """A view with a dimension for each variable."""
        return tensor.unflatten(self.dim, (self.before, *counts, self.after))

    def split_shape(self, shape: Sequence[int], counts: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.before, *counts, self.after, *shape[self.dim + 1 :])

    def shape_for(self, shape: Sequence[int], rows: int) -> tuple[int, ...]:
        return (*shape[: self.dim], self.before * rows * self.after, *shape[self.dim + 1 :])


FIRST = RowAxis()


def row_size(tensor: Tensor, axis: RowAxis) -> int | None:
    """The distance from one row to the next, or None unless the tensor is dense."""
    shape, strides, dim = tensor.shape, tensor.stride(), axis.dim
    if shape[dim] > 1 and tensor.is_contiguous():
        return strides[dim] * axis.after
    steps = [1]
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1:
            if stride != steps[-1]:
                return None
            steps.append(stride * size)
    # A dimension of one entry may have any stride, and the first is rarely the innermost.
    if shape[dim] == 1 and strides[dim] not in steps[dim == 0 :]:
        return steps[-1]
    return strides[dim] * axis.after


def strides_for(tensor: Tensor, axis: RowAxis, size: int, rows: int, new_rows: int) -> list[int]:
    """The tensor's strides, if its memory held another number of rows of this size."""
    strides = [
        stride // rows * new_rows if stride >= rows * size and length > 1 else stride
        for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
    ]
    strides[axis.dim] = size // axis.after
    return strides


def of_view(view: Tensor, size: int, rows: int) -> RowAxis | None:
    """None unless one dimension runs over all the rows, and no other leaves its row."""
    block, found, reach = rows * size, None, int(view.storage_offset()) % (rows * size)
    if not view.numel():
        return None
    for dim, (length, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
        if length == 1 or stride % block == 0:
            continue
        if found is None and size % stride == 0 and length * stride % block == 0:
            found = RowAxis(dim, length * stride // block, size // stride)
        else:
            reach += (length - 1) * stride
    return found if found is not None and reach < size // found.after else None
