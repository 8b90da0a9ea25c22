"""Chooses tile shapes and splits. Sizes fall into a few classes, which bounds recompilation."""

from typing import NamedTuple

from fastfuzzy._backends.grid import Grid

# Several waves on the largest GPUs. It is not read from the device, so results are the same on all.
_WANTED_BLOCKS = 4096
# Each split of a row costs a partial result, which is worth it for this many elements.
_MIN_SPLIT_LENGTH = 256
_MIN_TILES_PER_SPLIT = 4
# Wide enough for whole cache lines, and leaves room for the other side of the tile.
_TWO_SIDED_WIDTH = 64


class Tiles(NamedTuple):
    rows: int
    cols: int
    across: bool  # memory runs across the rows, not along them
    row_tiles: int
    splits: int
    tiles_per_split: int


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _size_class(count: int, most: int) -> int:
    """The first of 1, 4, 16, 64, ... that holds `count`."""
    return min(most, 4 ** _ceil_div((count - 1).bit_length(), 2))


def choose(grid: Grid, area: int, reduces: bool) -> Tiles:
    across = grid.fastest_first[0] < grid.kept
    fast_count = grid.rows if across else grid.row_length
    slow_count = grid.row_length if across else grid.rows
    transposed = any(strides[grid.kept - 1] == 1 and strides[-1] > 1 for strides in grid.strides)
    fast = _size_class(fast_count, _TWO_SIDED_WIDTH if across or transposed else area)
    slow = _size_class(slow_count, area // fast)
    fast = _size_class(max(fast_count, 256), area // slow)
    rows, cols = (fast, slow) if across else (slow, fast)

    row_tiles, col_tiles = _ceil_div(grid.rows, rows), _ceil_div(grid.row_length, cols)
    tiles_per_split = 1
    if reduces:
        fewest = max(_MIN_TILES_PER_SPLIT, _MIN_SPLIT_LENGTH // cols)
        tiles_per_split = max(fewest, _ceil_div(col_tiles, _ceil_div(_WANTED_BLOCKS, row_tiles)))
    splits = _ceil_div(col_tiles, tiles_per_split)
    return Tiles(rows, cols, across, row_tiles, splits, tiles_per_split)
