"""Chooses tile shapes and splits.

Each shape costs a compilation. A small grid takes less time than its launch in any shape, so all
small grids share one, and only large ones get a shape that suits their sizes.
"""

from typing import NamedTuple

from fastfuzzy._backends.grid import Grid

THREADS = 128
# After this many tiles the sums move to float64, because equal terms all round the same way.
CHAIN = 32
MOST_REGISTERS = 255  # left to choose, ptxas spills in float64, around gates and around gathers
# A grid is small if the plain shape covers it in so many places, idle ones included.
_SMALL_GRID = 2**23
_PLAIN_AREA = 512
# Several waves on the largest GPUs. It is not read from the device, so results are the same on all.
_WANTED_BLOCKS = 8192
# Each split of a row costs a partial result, which is worth it for this many elements.
_MIN_SPLIT_LENGTH = 256
# So many tiles repay a block's work before and after its loop.
_MIN_TILES_PER_SPLIT = 5
# Wide enough for whole cache lines, and leaves room for the other side of the tile.
_TWO_SIDED_WIDTH, _WIDEST = 64, 256
# Loads may take a row in small pieces, since the cache keeps the rest. Stores should fill sectors.
_NARROWEST_STORE = 16
_LARGEST_PACK = 8
# Half types move few bytes for each register, so loads in flight are what limits them.
# A *lean* kernel leaves room for 1,024 threads on a multiprocessor, each with 16 bytes in flight.
LEAN_REGISTERS, _LEAN_AREA = 64, 1024
# Across the rows each place of a pack has a row's whole state, so a thread takes two short packs.
_LEAN_PACK_ACROSS = 4


class Shape(NamedTuple):
    rows: int
    cols: int
    across: bool  # memory runs across the rows, not along them
    pack: int = 1  # access.py says what it promises
    fold: int = 1  # so many places of a row lie in one thread, and share a p-mean's sums


class Tiles(NamedTuple):
    shape: Shape
    row_tiles: int
    col_tiles: int
    splits: int
    tiles_per_split: int
    is_lean: bool


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _power_of_two_within(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def _oriented(slow: int, fast: int, across: bool, pack: int = 1) -> Shape:
    return Shape(fast, slow, across, pack) if across else Shape(slow, fast, across, pack)


def _plain_shape(grid: Grid, area: int, across: bool) -> Shape:
    area = min(area, _PLAIN_AREA)
    if (grid.row_length if across else grid.rows) == 1:
        return _oriented(1, area, across)
    return _oriented(area // _TWO_SIDED_WIDTH, _TWO_SIDED_WIDTH, across)


def _pack(grid: Grid, across: bool) -> int:
    """The most elements that every operand which varies along the fastest axis can move at once."""
    fastest = grid.kept - 1 if across else len(grid.sizes) - 1
    distances = [
        stride
        for strides in grid.strides
        for axis, stride in enumerate(strides)
        if strides[fastest] and axis != fastest
    ]
    pack = _LARGEST_PACK
    while any(distance % pack for distance in (grid.sizes[fastest], *distances)):
        pack //= 2
    return pack


def _fitted_shape(grid: Grid, area: int, across: bool, reduces: bool) -> Shape:
    slow_count, fast_count = (
        (grid.row_length, grid.rows) if across else (grid.rows, grid.row_length)
    )
    pack, whole = _pack(grid, across), _power_of_two_from(fast_count)
    two_sided = [s for s in grid.strides if s[grid.kept - 1] and s[-1]]
    if any(strides[-1 if across else grid.kept - 1] == 1 for strides in two_sided):  # transposed
        fast = min(whole, _TWO_SIDED_WIDTH)
    elif across:
        fast = min(whole, _WIDEST)
    else:
        # Narrow tiles leave few lanes idle at a row's end, and few to share its fixed work.
        fast = min(_power_of_two_within(fast_count // _MIN_TILES_PER_SPLIT), _WIDEST)
        fast = max(fast, pack if reduces else min(whole, _NARROWEST_STORE))
    slow = min(max(area // fast, 1), _power_of_two_from(slow_count))
    return _oriented(slow, area // slow, across, pack)


def _is_bound_by_loads(grid: Grid, across: bool) -> bool:
    """Short rows and narrow loads are bound by their instructions, which small tiles add to."""
    return grid.row_length >= _TWO_SIDED_WIDTH and _pack(grid, across) >= _LEAN_PACK_ACROSS


def _lean(shape: Shape) -> Shape:
    rows, cols, across, pack, _ = shape
    if not across:
        return shape._replace(fold=min(pack, cols))
    pack = min(pack, _LEAN_PACK_ACROSS)
    area, rows = rows * cols, min(rows, _WIDEST * _LEAN_PACK_ACROSS // _LARGEST_PACK)
    packs_per_thread = max(area // (THREADS * pack), 1)
    return Shape(rows, area // rows, across, pack, min(packs_per_thread, area // rows))


def _covering(grid: Grid, shape: Shape) -> tuple[int, int]:
    return _ceil_div(grid.rows, shape.rows), _ceil_div(grid.row_length, shape.cols)


def choose(
    grid: Grid, area: int, reduces: bool, of_halves: bool = False, may_split: bool = True
) -> Tiles:
    """`area` is the most elements that a tile can hold. `of_halves` marks their lone p-mean."""
    across = grid.fastest_first[0] < grid.kept
    shape = _plain_shape(grid, area, across)
    row_tiles, col_tiles = _covering(grid, shape)
    is_large = row_tiles * shape.rows * col_tiles * shape.cols > _SMALL_GRID
    is_lean = of_halves and is_large and _is_bound_by_loads(grid, across)
    if is_large:
        shape = _fitted_shape(grid, min(area, _LEAN_AREA) if is_lean else area, across, reduces)
        shape = _lean(shape) if is_lean else shape
        row_tiles, col_tiles = _covering(grid, shape)
    fewest = max(_MIN_TILES_PER_SPLIT, _MIN_SPLIT_LENGTH // shape.cols) if may_split else col_tiles
    splits = max(1, min(_ceil_div(_WANTED_BLOCKS, row_tiles), col_tiles // fewest))
    tiles_per_split = _ceil_div(col_tiles, splits)
    tiles_per_split = min(tiles_per_split, CHAIN) if is_lean else tiles_per_split
    splits = _ceil_div(col_tiles, tiles_per_split)
    return Tiles(shape, row_tiles, col_tiles, splits, tiles_per_split, is_lean)
