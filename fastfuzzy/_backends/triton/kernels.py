"""The three skeletons that every operator and formula runs in: map, sum and p-mean.

A program works on tiles of ROWS rows by COLS places along them. Both numbers are flat indices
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
    """This program's row tile and split. Neighbouring programs get neighbouring memory."""
    program = tl.program_id(0).to(INDEX)
    if ACROSS:
        return program % row_tiles, program // row_tiles
    else:
        return program // splits, program % splits


_SCHEDULE = ["row_tiles", "splits", "tiles_per_split"]


@triton.jit(do_not_specialize=_SCHEDULE)
def map_kernel(
    inputs, outputs, row_sizes, col_sizes, row_count, col_count, row_tiles, splits, tiles_per_split,
    p: tl.float64, eps: tl.float64, input_sign: tl.float32, output_sign: tl.float32,
    BODY: tl.constexpr, VARIANT: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """Stores each of the body's results. A split is one tile."""
    constants = maths.make_constants(p, eps, input_sign, output_sign, DTYPE)
    row_tile, col_tile = _place(row_tiles, splits, ACROSS, INDEX)
    rows = _side(row_tile, row_count, row_sizes, ROWS)
    cols = _side(col_tile, col_count, col_sizes, COLS)
    results = BODY(_load_all(inputs, rows, cols, DTYPE), constants, VARIANT)
    for i in tl.static_range(len(outputs)):
        if len(outputs[i]) > 0:
            _store(outputs, i, rows, cols, results[i])


@triton.jit(do_not_specialize=_SCHEDULE)
def sum_kernel(
    inputs, outputs, row_sizes, col_sizes, row_count, col_count, row_tiles, splits, tiles_per_split,
    p: tl.float64, eps: tl.float64, input_sign: tl.float32, output_sign: tl.float32,
    BODY: tl.constexpr, VARIANT: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """Sums each of the body's results along the rows. The outputs' columns are the splits."""
    constants = maths.make_constants(p, eps, input_sign, output_sign, DTYPE)
    row_tile, split = _place(row_tiles, splits, ACROSS, INDEX)
    rows = _side(row_tile, row_count, row_sizes, ROWS)
    totals = ()
    for _ in tl.static_range(len(outputs)):
        totals += (tl.zeros((ROWS, 1), tl.float64),)

    col_tile = split * tiles_per_split
    end = tl.minimum(col_tile + tiles_per_split, tl.cdiv(col_count, COLS))
    while col_tile < end:
        cols = _side(col_tile, col_count, col_sizes, COLS)
        results = BODY(_load_all(inputs, rows, cols, DTYPE), constants, VARIANT)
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


@triton.jit(do_not_specialize=_SCHEDULE)
def pmean_kernel(
    inputs, outputs, row_sizes, col_sizes, row_count, col_count, row_tiles, splits, tiles_per_split,
    p: tl.float64, eps: tl.float64, input_sign: tl.float32, output_sign: tl.float32,
    empty: tl.float32,
    BODY: tl.constexpr, VARIANT: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """Stores m, s and n of each split of each row, and the result if there is a fourth output.

    The inputs are a mask and what the body reads. With no body they are the m, s and n of an
    earlier launch's splits, which this one merges.
    """
    constants = maths.make_constants(p, eps, input_sign, output_sign, DTYPE)
    row_tile, split = _place(row_tiles, splits, ACROSS, INDEX)
    rows = _side(row_tile, row_count, row_sizes, ROWS)
    FIXED: tl.constexpr = VARIANT if VARIANT else -1
    m = tl.zeros((ROWS, 1), DTYPE)
    s = tl.zeros((ROWS, 1), tl.float64)
    n = tl.zeros((ROWS, 1), tl.float64)

    col_tile = split * tiles_per_split
    end = tl.minimum(col_tile + tiles_per_split, tl.cdiv(col_count, COLS))
    while col_tile < end:
        cols = _side(col_tile, col_count, col_sizes, COLS)
        tiles = _load_all(inputs, rows, cols, DTYPE)
        if BODY is None:
            t = tiles[0]
            n += tl.sum(tiles[2].to(tl.float64), 1, keep_dims=True)
        else:
            counted = tiles[0] & cols[1][None, :]
            t = tl.where(counted, maths.term(BODY(tiles), constants), 0)
            if len(inputs[0]) == 0:
                n += tl.minimum(col_count - col_tile * COLS, COLS)
            else:
                n += tl.sum(counted.to(tl.int32), 1, keep_dims=True)
        # A compiled max drops NaN. The sum does not, so the result is NaN all the same.
        new_m = tl.maximum(m, tl.max(tl.abs(t), 1, keep_dims=True))
        powers = maths.power(t, new_m, constants[maths.P], FIXED)
        if BODY is None:
            powers *= tiles[1]
        s *= tl.where(m == new_m, 1, maths.power(m, new_m, constants[maths.P], FIXED))
        s += tl.sum(powers, 1, keep_dims=True)
        m = new_m
        col_tile += 1

    place = _side(split, splits, (splits,), 1)
    total, count = s.to(DTYPE), n.to(DTYPE)
    _store(outputs, 0, rows, place, m)
    _store(outputs, 1, rows, place, total)
    _store(outputs, 2, rows, place, count)
    if len(outputs) == 4:
        value = m * maths.root(total, count, constants, VARIANT)
        result = tl.where(count == 0, empty, maths.signed(value, constants[maths.OUTPUT_SIGN]))
        if outputs[3][0].dtype.element_ty != tl.float64:
            result = result.to(tl.float32)  # the interpreter turns float64 into bfloat16 as 0
        _store(outputs, 3, rows, place, result)
