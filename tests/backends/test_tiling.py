"""Triton's tiles and splits, at sizes that no test could launch."""

import random

from fastfuzzy._backends.grid import make_grid
from fastfuzzy._backends.triton import tiling


def test_tiles_cover_any_grid_once_within_a_launchs_limits():
    rng = random.Random(0)
    for _ in range(3000):
        rows, length = (int(2 ** rng.uniform(0, 17)) * rng.choice([1, 8]) for _ in range(2))
        grid = make_grid((rows, length), (0, 1), (rng.randrange(2),), [(length, 1)])
        area = tiling.THREADS << rng.randrange(5)
        shape, row_tiles, col_tiles, splits, per_split, is_lean = tiling.choose(
            grid, area, rng.random() < 0.5, of_halves=rng.random() < 0.5
        )
        assert shape.rows * shape.cols in ([min(area, 1024)] if is_lean else [area, min(area, 512)])
        assert shape.fold > 0 == shape.cols % shape.fold
        assert per_split <= tiling.CHAIN or not is_lean
        assert (row_tiles - 1) * shape.rows < grid.rows <= row_tiles * shape.rows
        assert (col_tiles - 1) * shape.cols < grid.row_length <= col_tiles * shape.cols
        assert (splits - 1) * per_split < col_tiles <= splits * per_split
        assert row_tiles * splits < 2**31
        assert shape.pack == 1 or grid.sizes[grid.fastest_first[0]] % shape.pack == 0
