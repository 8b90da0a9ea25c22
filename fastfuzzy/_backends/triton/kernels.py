"""The skeletons that every operator and formula runs in: map, sum, p-mean and fold.

A *body* takes the tile of each input operand, p and eps, and returns a tile for each output. A
block takes one tile of rows, and steps through one *split* of the tiles along them. access.py
describes operands and tiles.

Reductions add tile to tile, element by element, so that no thread waits for another in the loop.

The interpreter cannot run `for` over a run-time bound with NumPy 2.4, hence the `while` loops.
"""

import triton
import triton.language as tl

from fastfuzzy._backends.triton import access, maths, tiling

CHAIN = tl.constexpr(tiling.CHAIN)
_SCHEDULE = ["row_count", "col_count", "row_tiles", "col_tiles", "splits", "tiles_per_split"]


@triton.jit
def _share(
    row_tiles, col_tiles, splits, tiles_per_split, ACROSS: tl.constexpr, INDEX: tl.constexpr
):
    """This block's row tile, its split and that split's tiles. Neighbours get adjacent memory."""
    block = tl.program_id(0).to(INDEX)
    if ACROSS:
        row_tile, split = block % row_tiles, block // row_tiles
    else:
        row_tile, split = block // splits, block % splits
    first = split * tiles_per_split
    return row_tile, split, first, tl.minimum(first + tiles_per_split, col_tiles)


@triton.jit
def exponent_of(pointer, p):
    """As `moments.bounded`, which the host has applied to any p that it has read."""
    if pointer is None:
        return tl.full((), p, tl.float64)
    else:
        unread = tl.load(pointer).to(tl.float64)
        size = tl.abs(unread)
        size = tl.where(size > 1e30, 1e30, tl.where(size < 1e-20, 1e-20, size))
        return tl.where(unread == 0, float("nan"), tl.where(unread < 0, -size, size))


@triton.jit
def each(COUNT: tl.constexpr, value):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def _store_rows(outputs, NUMBER: tl.constexpr, rows, split, values, ACROSS: tl.constexpr):
    """One value for each row. The output's columns are the splits."""
    place = access.side(split, split + 1, (), 1, not ACROSS, 1)
    access.store(outputs, NUMBER, rows, place, values, ACROSS, 1)


@triton.jit(do_not_specialize=_SCHEDULE)
def map_kernel(
    inputs, outputs, row_sizes, col_sizes,
    row_count, col_count, row_tiles, col_tiles, splits, tiles_per_split,
    p_pointer, p: tl.float64, eps: tl.float64,
    BODY: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """Stores each of the body's results."""
    p, eps = exponent_of(p_pointer, p), tl.full((), eps, tl.float64)
    row_tile, _split, tile, end = _share(
        row_tiles, col_tiles, splits, tiles_per_split, ACROSS, INDEX
    )
    rows = access.side(row_tile, row_count, row_sizes, ROWS, ACROSS, PACK)
    held = access.hold(inputs, rows, DTYPE, ACROSS, PACK, PACKED)
    while tile < end:
        cols = access.side(tile, col_count, col_sizes, COLS, not ACROSS, PACK)
        tiles = access.load(inputs, held, rows, cols, DTYPE, ACROSS, PACK, PACKED)
        results = BODY(tiles, p, eps, DTYPE)
        for i in tl.static_range(len(outputs)):
            access.store(outputs, i, rows, cols, results[i], ACROSS, PACK)
        tile += 1


@triton.jit(do_not_specialize=_SCHEDULE)
def sum_kernel(
    inputs, outputs, row_sizes, col_sizes,
    row_count, col_count, row_tiles, col_tiles, splits, tiles_per_split,
    p_pointer, p: tl.float64, eps: tl.float64,
    BODY: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """Sums each of the body's results over each split of each row."""
    p, eps = exponent_of(p_pointer, p), tl.full((), eps, tl.float64)
    row_tile, split, tile, end = _share(
        row_tiles, col_tiles, splits, tiles_per_split, ACROSS, INDEX
    )
    rows = access.side(row_tile, row_count, row_sizes, ROWS, ACROSS, PACK)
    held = access.hold(inputs, rows, DTYPE, ACROSS, PACK, PACKED)
    totals = each(len(outputs), tl.zeros(rows[1].shape, tl.float64))
    while tile < end:
        sums = each(len(outputs), tl.zeros((COLS, ROWS) if ACROSS else (ROWS, COLS), DTYPE))
        chain_end = tl.minimum(tile + CHAIN, end)
        while tile < chain_end:
            cols = access.side(tile, col_count, col_sizes, COLS, not ACROSS, PACK)
            tiles = access.load(inputs, held, rows, cols, DTYPE, ACROSS, PACK, PACKED)
            sums = _added(sums, BODY(tiles, p, eps, DTYPE), cols[1])
            tile += 1
        totals = _added_along_rows(totals, sums, ACROSS)
    for i in tl.static_range(len(outputs)):
        _store_rows(outputs, i, rows, split, totals[i].to(DTYPE), ACROSS)


@triton.jit
def _added(sums, terms, inside):
    updated = ()
    for i in tl.static_range(len(sums)):
        updated += (tl.where(inside, sums[i] + terms[i], sums[i]),)
    return updated


@triton.jit
def _added_along_rows(totals, sums, ACROSS: tl.constexpr):
    updated = ()
    for i in tl.static_range(len(totals)):
        updated += (totals[i] + tl.sum(sums[i], 0 if ACROSS else 1, keep_dims=True),)
    return updated


@triton.jit(do_not_specialize=[*_SCHEDULE, "complemented"])
def pmean_kernel(
    inputs, outputs, row_sizes, col_sizes,
    row_count, col_count, row_tiles, col_tiles, splits, tiles_per_split,
    p_pointer, p: tl.float64, eps: tl.float64,
    term_eps: tl.float64, complemented, empty: tl.float32,
    GENTLE: tl.constexpr, FOLD: tl.constexpr, ONE_CHAIN: tl.constexpr, GUARDED: tl.constexpr,
    BODY: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """Stores m, s and n of each split of each row, and the result if there is only one split.

    The inputs are a mask and what the body reads. With no body they are the m, s and n of an
    earlier launch's splits, which this one merges.

    A first sweep finds m and sums the unscaled powers. Only if m shows that these have lost digits
    does a second one sum them again, scaled by m.

    The GENTLE kernel serves p under 1, in float64, since the root magnifies the rounding of the
    sum. For a p that the host has not read both are launched, and one returns at once.
    """
    p, eps = exponent_of(p_pointer, p), tl.full((), eps, tl.float64)
    if (p < 1) != GENTLE:
        return
    WIDE: tl.constexpr = tl.float64 if GENTLE else DTYPE
    ALONG: tl.constexpr = 0 if ACROSS else 1
    IS_COUNTED: tl.constexpr = GUARDED or len(inputs[0]) > 0
    # Nearer to 0 the mean moves by less than the root would magnify float64's rounding.
    exponent = tl.cast(tl.where(tl.abs(p) < 1e-8, 1e-8, tl.abs(p)) if GENTLE else p, WIDE)
    shift = maths.shift_of(tl.full((), term_eps, tl.float64), DTYPE)
    row_tile, split, first, end = _share(
        row_tiles, col_tiles, splits, tiles_per_split, ACROSS, INDEX
    )
    rows = access.side(row_tile, row_count, row_sizes, ROWS, ACROSS, PACK)
    held = access.hold(inputs, rows, DTYPE, ACROSS, PACK, PACKED)
    zeros = tl.zeros((COLS // FOLD, ROWS) if ACROSS else (ROWS, COLS // FOLD), WIDE)

    m = tl.zeros(rows[1].shape, WIDE)
    s, n = m, m
    sweeps_left = tl.full((), 2, tl.int32)
    while sweeps_left > 0:
        scale, peaks, tile = m, zeros, first
        total = tl.zeros(m.shape, tl.float64)
        count = total
        while tile < end:
            powers, counts = zeros, zeros
            chain_end = tl.minimum(tile + CHAIN, end)
            while tile < chain_end:
                cols = access.side(tile, col_count, col_sizes, COLS, not ACROSS, PACK)
                if BODY is None:
                    parts = access.load(inputs, held, rows, cols, WIDE, ACROSS, PACK, PACKED)
                    t, part_s, part_n = parts
                    powers += _folded(maths.power(t, scale, exponent) * part_s, FOLD, ACROSS)
                    counts += _folded(part_n, FOLD, ACROSS)
                else:
                    tiles = access.load(inputs, held, rows, cols, DTYPE, ACROSS, PACK, PACKED)
                    value, counted = BODY(tiles, p, eps, DTYPE)
                    counted &= cols[1]
                    t = maths.lo(value, shift).to(WIDE)
                    if GENTLE:
                        t = _inverted_if_negative(t, p)
                    t = tl.where(counted, t, 0)
                    powers += _folded(maths.power(t, scale, exponent), FOLD, ACROSS)
                    if IS_COUNTED:
                        counts += _folded(counted.to(WIDE), FOLD, ACROSS)
                # A compiled max drops NaN. The sum does not, so the result is NaN all the same.
                peaks = tl.maximum(peaks, _folded(tl.abs(t), FOLD, ACROSS, PEAK=True))
                tile += 1
            total = _carried(total, tl.sum(powers, ALONG, keep_dims=True), ONE_CHAIN)
            if IS_COUNTED:
                count = _carried(count, tl.sum(counts, ALONG, keep_dims=True), ONE_CHAIN)
        m = tl.max(peaks, ALONG, keep_dims=True)
        top = maths.power(tl.where(m == 0, 1, m), scale, exponent)
        s, n = maths.divide(total.to(WIDE), top), count.to(WIDE)
        is_sound = maths.keeps_its_digits(top, exponent) | (rows[1] == 0)
        sweeps_left = tl.where(tl.min(is_sound.to(tl.int32)) == 1, 0, sweeps_left - 1)

    if not IS_COUNTED:
        n += (tl.minimum(end * COLS, col_count) - first * COLS).to(WIDE)
    s = tl.where(s > n, n, s)  # or rounding could take the result out of [0, 1]
    if splits == 1:
        root = m * maths.root(s, n, exponent)
        if GENTLE:
            root, m, s = _gentle_state(root, m, s, n, p, DTYPE)
        result = tl.where(n == 0, empty, tl.where(complemented != 0, 1 - root, root))
        _store_result(outputs, rows, split, result, ACROSS)
    _store_state(outputs, rows, split, m, s, n, ACROSS)


@triton.jit
def _carried(total, chain, ONE_CHAIN: tl.constexpr):
    """Where no split is longer than one chain, the total needs no registers during it."""
    return chain.to(tl.float64) if ONE_CHAIN else total + chain


@triton.jit
def _folded(tile, FOLD: tl.constexpr, ACROSS: tl.constexpr, PEAK: tl.constexpr = False):
    """Sums, or finds the peak of, each FOLD places of a row that lie in one thread's registers."""
    if FOLD == 1:
        return tile
    else:
        if ACROSS:
            groups = tl.reshape(tile, (FOLD, tile.shape[0] // FOLD, tile.shape[1]))
        else:
            groups = tl.reshape(tile, (tile.shape[0], tile.shape[1] // FOLD, FOLD))
        AXIS: tl.constexpr = 0 if ACROSS else 2
        return tl.max(groups, AXIS) if PEAK else tl.sum(groups, AXIS)


@triton.jit
def _store_result(outputs, rows, split, result, ACROSS: tl.constexpr):
    if outputs[3][0].dtype.element_ty != tl.float64:
        result = result.to(tl.float32)  # the interpreter turns float64 into bfloat16 as 0
    _store_rows(outputs, 3, rows, split, result, ACROSS)


@triton.jit
def _store_state(outputs, rows, split, m, s, n, ACROSS: tl.constexpr):
    _store_rows(outputs, 0, rows, split, m, ACROSS)
    _store_rows(outputs, 1, rows, split, s, ACROSS)
    _store_rows(outputs, 2, rows, split, n, ACROSS)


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


@triton.jit(do_not_specialize=[*_SCHEDULE, "complemented"])
def fold_kernel(
    inputs, outputs, row_sizes, col_sizes,
    row_count, col_count, row_tiles, col_tiles, splits, tiles_per_split,
    p_pointer, p: tl.float64, eps: tl.float64,
    term_eps: tl.float64, complemented, empty: tl.float32,
    sign: tl.float32, offset: tl.float64, EXTREME: tl.constexpr, LOGS: tl.constexpr,
    BODY: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr, PACKED: tl.constexpr,
):  # fmt: skip
    """As `pmean_kernel`, for the reducers that take one sweep.

    An EXTREME is the maximum, or for a sign of -1 the minimum, and counts its ties. The log of a
    sum of LOGS is one whose lesser values count too, each by its share. The other is the exp of a
    mean.
    """
    p, eps = exponent_of(p_pointer, p), tl.full((), eps, tl.float64)
    ALONG: tl.constexpr = 0 if ACROSS else 1
    START: tl.constexpr = float("-inf") if EXTREME else 0.0
    row_tile, split, tile, end = _share(
        row_tiles, col_tiles, splits, tiles_per_split, ACROSS, INDEX
    )
    rows = access.side(row_tile, row_count, row_sizes, ROWS, ACROSS, PACK)
    held = access.hold(inputs, rows, DTYPE, ACROSS, PACK, PACKED)
    zeros = tl.zeros((COLS, ROWS) if ACROSS else (ROWS, COLS), DTYPE)
    count = tl.zeros(rows[1].shape, tl.float64)
    total = count + START
    while tile < end:
        values, counts = zeros + START, zeros
        chain_end = tl.minimum(tile + CHAIN, end)
        while tile < chain_end:
            cols = access.side(tile, col_count, col_sizes, COLS, not ACROSS, PACK)
            tiles = access.load(inputs, held, rows, cols, DTYPE, ACROSS, PACK, PACKED)
            if BODY is None:
                part_m, part_s, weight = tiles
                value = part_m if EXTREME else part_s
                weight = part_s if LOGS else weight
            else:
                value, counted = BODY(tiles, p, eps, DTYPE)
                weight = (counted & cols[1]).to(DTYPE)
            value = tl.where(weight == 0, START, value * sign if EXTREME else value)
            values, counts = _merged(values, counts, value, weight, EXTREME, LOGS)
            tile += 1
        if EXTREME:
            nans = tl.sum(tl.where(values != values, values, 0), ALONG, keep_dims=True)
            found = tl.max(values, ALONG, keep_dims=True) + nans
            counts = _counted(values, counts, found, LOGS)
        else:
            found = tl.sum(values, ALONG, keep_dims=True)
        found_count = tl.sum(counts, ALONG, keep_dims=True).to(tl.float64)
        total, count = _merged(total, count, found.to(tl.float64), found_count, EXTREME, LOGS)

    n, nothing = count.to(DTYPE), tl.zeros(count.shape, DTYPE)
    if EXTREME:
        m, s = tl.where(n == 0, 0, total.to(DTYPE) * sign), nothing
    else:
        m, s = nothing, total.to(DTYPE)
    if LOGS:
        s, n = n, nothing
        if splits == 1:
            _store_result(outputs, rows, split, m + tl.log(s), ACROSS)
    elif splits == 1:
        root = m if EXTREME else tl.exp(maths.divide(s, n))
        result = tl.where(complemented != 0, 1 - root, root)
        if EXTREME:
            _, slope = maths.shift_of(tl.full((), term_eps, tl.float64), DTYPE)
            result = slope * result + tl.full((), offset, tl.float64).to(DTYPE)
        _store_result(outputs, rows, split, tl.where(n == 0, empty, result), ACROSS)
    _store_state(outputs, rows, split, m, s, n, ACROSS)


@triton.jit
def _counted(value, count, top, LOGS: tl.constexpr):
    """What is left of a value's count beside the top."""
    return count * maths.lesser_share(value, top) if LOGS else tl.where(value < top, 0, count)


@triton.jit
def _merged(value, count, other, other_count, EXTREME: tl.constexpr, LOGS: tl.constexpr):
    if LOGS:
        leads = value < other
        lesser = tl.where(leads, count, other_count) * maths.lesser_share(value, other)
        return maths.maximum(value, other), tl.where(leads, other_count, count) + lesser
    elif EXTREME:
        top = maths.maximum(value, other)
        return top, _counted(value, count, top, False) + _counted(other, other_count, top, False)
    else:
        return value + other, count + other_count
