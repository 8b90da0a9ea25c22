"""The three skeletons that every operator and formula runs in: map, sum and p-mean.

A *body* takes the tile of each input operand, p and eps, and returns a tile for each output.

A block works on tiles of ROWS rows by COLS places along them. Both numbers are flat indices
over any number of axes. An operand is (pointer, row strides, column strides); strides are ()
where it does not vary, which shrinks its tile, and the whole operand is () where it is absent.

Triton 3.6 cannot compile a None inside a tuple, and its interpreter cannot run `for` over a
run-time bound with NumPy 2.4. Hence the empty tuples, and the `while` loops.
"""

import triton
import triton.language as tl

from fastfuzzy._backends.triton import maths


@triton.jit
def _offsets(index, sizes, strides):
    offsets = tl.zeros(index.shape, tl.int64)
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offsets += (index % sizes[axis]).to(tl.int64) * strides[axis]
        index //= sizes[axis]
    return offsets + index.to(tl.int64) * strides[0]


@triton.jit
def _locate(operand, rows, cols, ROW_AXES: tl.constexpr, COL_AXES: tl.constexpr):
    """An operand's pointers and which are in bounds. A side is (index, in bounds, sizes).

    Triton 3.6 tells a function's instances apart by their flattened arguments alone. Without the
    axis counts, (pointer, (stride,), ()) would silently get the code of (pointer, (), (stride,)).
    """
    pointers, inside = operand[0] + tl.zeros((1, 1), tl.int64), tl.full((1, 1), True, tl.int1)
    if ROW_AXES > 0:
        pointers += _offsets(rows[0], rows[2], operand[1])[:, None]
        inside &= rows[1][:, None]
    if COL_AXES > 0:
        pointers += _offsets(cols[0], cols[2], operand[2])[None, :]
        inside &= cols[1][None, :]
    return pointers, inside


@triton.jit
def _load(inputs, NUMBER: tl.constexpr, rows, cols, DTYPE: tl.constexpr):
    pointers, inside = _locate(
        inputs[NUMBER], rows, cols, len(inputs[NUMBER][1]), len(inputs[NUMBER][2])
    )
    tile = tl.load(pointers, inside, other=0)
    if tile.dtype.is_floating():
        return tile.to(DTYPE)
    else:
        return tile != 0


@triton.jit
def _load_all(inputs, rows, cols, DTYPE: tl.constexpr):
    tiles = ()
    for i in tl.static_range(len(inputs)):
        if len(inputs[i]) == 0:
            tiles += (tl.full((1, 1), True, tl.int1),)
        else:
            tiles += (_load(inputs, i, rows, cols, DTYPE),)
    return tiles


@triton.jit
def _store(outputs, NUMBER: tl.constexpr, rows, cols, tile):
    pointers, inside = _locate(
        outputs[NUMBER], rows, cols, len(outputs[NUMBER][1]), len(outputs[NUMBER][2])
    )
    pointers, tile = tl.broadcast(pointers, tile)
    tl.store(pointers, tile, inside)


@triton.jit
def _side(tile_number, count, sizes, LENGTH: tl.constexpr):
    index = tile_number * LENGTH + tl.arange(0, LENGTH)
    return index, index < count, sizes


@triton.jit
def _place(row_tiles, splits, ACROSS: tl.constexpr, INDEX: tl.constexpr):
    """This block's row tile and split. Neighbouring blocks get neighbouring memory."""
    block = tl.program_id(0).to(INDEX)
    if ACROSS:
        return block % row_tiles, block // row_tiles
    else:
        return block // splits, block % splits


@triton.jit
def _exponent(pointer, p):
    """p within float32's range. One that the host has not read may be 0, which gives NaN."""
    p = tl.full((), p, tl.float64) if pointer is None else tl.load(pointer).to(tl.float64)
    size = tl.abs(p)
    size = tl.where(size > 1e30, 1e30, tl.where(size < 1e-20, 1e-20, size))
    return tl.where(p == 0, float("nan"), tl.where(p < 0, -size, size))


_SCHEDULE = ["row_tiles", "splits", "tiles_per_split"]


@triton.jit(do_not_specialize=_SCHEDULE)
def map_kernel(
    inputs, outputs, row_sizes, col_sizes, row_count, col_count, row_tiles, splits, tiles_per_split,
    p_pointer, p: tl.float64, eps: tl.float64,
    BODY: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """Stores each of the body's results. A split is one tile."""
    p, eps = _exponent(p_pointer, p), tl.full((), eps, tl.float64)
    row_tile, col_tile = _place(row_tiles, splits, ACROSS, INDEX)
    rows = _side(row_tile, row_count, row_sizes, ROWS)
    cols = _side(col_tile, col_count, col_sizes, COLS)
    results = BODY(_load_all(inputs, rows, cols, DTYPE), p, eps, DTYPE)
    for i in tl.static_range(len(outputs)):
        if len(outputs[i]) > 0:
            _store(outputs, i, rows, cols, results[i])


@triton.jit(do_not_specialize=_SCHEDULE)
def sum_kernel(
    inputs, outputs, row_sizes, col_sizes, row_count, col_count, row_tiles, splits, tiles_per_split,
    p_pointer, p: tl.float64, eps: tl.float64,
    BODY: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """Sums each of the body's results along the rows. The outputs' columns are the splits."""
    p, eps = _exponent(p_pointer, p), tl.full((), eps, tl.float64)
    row_tile, split = _place(row_tiles, splits, ACROSS, INDEX)
    rows = _side(row_tile, row_count, row_sizes, ROWS)
    totals = ()
    for _ in tl.static_range(len(outputs)):
        totals += (tl.zeros((ROWS, 1), tl.float64),)

    col_tile = split * tiles_per_split
    end = tl.minimum(col_tile + tiles_per_split, tl.cdiv(col_count, COLS))
    while col_tile < end:
        cols = _side(col_tile, col_count, col_sizes, COLS)
        results = BODY(_load_all(inputs, rows, cols, DTYPE), p, eps, DTYPE)
        totals = _add_rows(totals, results, cols[1][None, :])
        col_tile += 1

    for i in tl.static_range(len(outputs)):
        if len(outputs[i]) > 0:
            _store(outputs, i, rows, _side(split, splits, (splits,), 1), totals[i].to(DTYPE))


@triton.jit
def _add_rows(totals, tiles, inside):
    updated = ()
    for i in tl.static_range(len(totals)):
        updated += (totals[i] + tl.sum(tl.where(inside, tiles[i], 0), 1, keep_dims=True),)
    return updated


@triton.jit(do_not_specialize=[*_SCHEDULE, "complemented"])
def pmean_kernel(
    inputs, outputs, row_sizes, col_sizes, row_count, col_count, row_tiles, splits, tiles_per_split,
    p_pointer, p: tl.float64, eps: tl.float64,
    term_eps: tl.float64, complemented, empty: tl.float32, GENTLE: tl.constexpr,
    BODY: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """Stores m, s and n of each split of each row, and the result if there is a fourth output.

    The inputs are a mask and what the body reads. With no body they are the m, s and n of an
    earlier launch's splits, which this one merges.

    The GENTLE kernel serves p under 1, in float64, since the root magnifies the rounding of the
    sum. For a p that the host has not read both are launched, and one returns at once.
    """
    p, eps = _exponent(p_pointer, p), tl.full((), eps, tl.float64)
    if (p < 1) != GENTLE:
        return
    WIDE: tl.constexpr = tl.float64 if GENTLE else DTYPE
    # Nearer to 0 the mean moves by less than the root would magnify float64's rounding.
    exponent = tl.cast(tl.where(tl.abs(p) < 1e-8, 1e-8, tl.abs(p)), WIDE)
    shift = maths.shift_of(tl.full((), term_eps, tl.float64), DTYPE)
    row_tile, split = _place(row_tiles, splits, ACROSS, INDEX)
    rows = _side(row_tile, row_count, row_sizes, ROWS)
    m = tl.zeros((ROWS, 1), WIDE)
    s = tl.zeros((ROWS, 1), tl.float64)
    n = tl.zeros((ROWS, 1), tl.float64)

    col_tile = split * tiles_per_split
    end = tl.minimum(col_tile + tiles_per_split, tl.cdiv(col_count, COLS))
    while col_tile < end:
        cols = _side(col_tile, col_count, col_sizes, COLS)
        if BODY is None:
            t, part_s, part_n = _load_all(inputs, rows, cols, WIDE)
            n += tl.sum(part_n.to(tl.float64), 1, keep_dims=True)
        else:
            tiles = _load_all(inputs, rows, cols, DTYPE)
            counted = tiles[0] & cols[1][None, :]
            t = maths.lo(BODY(tiles, p, eps, DTYPE)[0], shift).to(WIDE)
            if GENTLE:
                t = _inverted_if_negative(t, p)
            t = tl.where(counted, t, 0)
            if len(inputs[0]) == 0:
                n += tl.minimum(col_count - col_tile * COLS, COLS)
            else:
                n += tl.sum(counted.to(tl.int32), 1, keep_dims=True)
        # A compiled max drops NaN. The sum does not, so the result is NaN all the same.
        new_m = tl.maximum(m, tl.max(tl.abs(t), 1, keep_dims=True))
        powers = maths.power(t, new_m, exponent)
        if BODY is None:
            powers *= part_s
        s *= tl.where(m == new_m, 1, maths.power(m, new_m, exponent))
        s += tl.sum(powers, 1, keep_dims=True)
        m = new_m
        col_tile += 1

    place = _side(split, splits, (splits,), 1)
    total, count = s.to(WIDE), n.to(WIDE)
    if len(outputs) == 4:
        root = m * maths.root(total, count, exponent)
        if GENTLE:
            root, m, total = _gentle_state(root, m, total, count, p, DTYPE)
        result = tl.where(count == 0, empty, tl.where(complemented != 0, 1 - root, root))
        if outputs[3][0].dtype.element_ty != tl.float64:
            result = result.to(tl.float32)  # the interpreter turns float64 into bfloat16 as 0
        _store(outputs, 3, rows, place, result)
    _store(outputs, 0, rows, place, m)
    _store(outputs, 1, rows, place, total)
    _store(outputs, 2, rows, place, count)


@triton.jit
def _inverted_if_negative(t, p):
    """A mean for a negative p is the inverse of the mean of the inverses for -p."""
    return tl.where(p < 0, 1 / tl.where(t == 0, tl.full((), 1e-300, tl.float64), t), t)


@triton.jit
def _gentle_state(root, m, s, n, p, DTYPE: tl.constexpr):
    """R, m and s as moments.py has them: near p = 0, s keeps its digits only if m is R."""
    p += tl.zeros(m.shape, tl.float64)  # the interpreter cannot join a scalar's test to a tile's
    s = tl.where((p < 0) & (m >= tl.full((), 1e299, tl.float64)), float("inf"), s)
    root, m = _inverted_if_negative(root, p), _inverted_if_negative(m, p)
    moves = (tl.abs(p) < 0.1) & (root.to(DTYPE) > 0)
    return root, tl.where(moves, root, m), tl.where(moves, n, s)
