"""The skeleton for a sparse domain. It gathers its inputs, and sums them or finds their peak.

An *item* is one tuple at one point of the reduced dense axes, and a *piece* is a stretch of one
segment's items. A row is a piece at one point of the kept dense axes. Its columns are the items.

An operand is (pointer, its first element's offset, the columns that index it, their strides, its
kept strides, its reduced strides), with the numbers disguised as in access.py.
"""

import triton
import triton.language as tl

from fastfuzzy._backends.triton import access, kernels

POINTER, FIRST, COLUMNS, GATHERED, KEPT, REDUCED = map(tl.constexpr, range(6))
NO_PEAK = tl.constexpr(-(2.0**127))


@triton.jit
def _offsets(number, sizes, strides, AXES: tl.constexpr):
    offsets = number * 0
    for axis in tl.static_range(AXES - 1, -1, -1):
        size = access.revealed(sizes[axis], 1, number.dtype)
        digit = number % size if axis > 0 else number
        offsets += digit * access.revealed(strides[axis], 1, number.dtype)
        number //= size
    return offsets


@triton.jit
def _looked_up(table, length, places, inside, columns, strides, COUNT: tl.constexpr):
    offsets = places * 0
    for i in tl.static_range(COUNT):
        column = table + access.revealed(columns[i], 1, tl.int64) * length
        index = tl.load(column + places, inside, other=0).to(places.dtype)
        offsets += index * access.revealed(strides[i], 1, places.dtype)
    return offsets


@triton.jit
def _combined(totals, terms, inside, PEAK: tl.constexpr):
    updated = ()
    for i in tl.static_range(len(totals)):
        both = tl.maximum(totals[i], terms[i]) if PEAK else totals[i] + terms[i]
        updated += (tl.where(inside, both, totals[i]),)
    return updated


@triton.jit(do_not_specialize=["tuple_count", "piece_count", "kept_count", "per_tuple"])
def sweep_kernel(
    inputs, outputs, kept_sizes, reduced_sizes, kept_count, per_tuple,
    tuples, tuple_count, keys, bounds, piece_count,
    p_pointer, p: tl.float64, eps: tl.float64,
    BODY: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr, PEAK: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """`bounds` are the pieces' first items, and `keys` their columns, which place the outputs.

    With no body the results are the inputs: an earlier launch's pieces, which this one merges.
    """
    p, eps = kernels.exponent_of(p_pointer, p), tl.full((), eps, tl.float64)
    ALONG: tl.constexpr = 0 if ACROSS else 1
    NEUTRAL: tl.constexpr = NO_PEAK if PEAK else 0.0
    rows = tl.expand_dims(tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS), ALONG)
    piece, kept = rows // kept_count, rows % kept_count
    is_row = piece < piece_count
    first = tl.load(bounds + piece, is_row, other=0).to(INDEX)
    end = tl.load(bounds + piece + 1, is_row, other=0).to(INDEX)
    longest, done = tl.max(end - first), tl.zeros((), INDEX)
    places = first + tl.expand_dims(tl.arange(0, COLS), 1 - ALONG)

    totals = kernels.each(len(outputs), tl.full(rows.shape, NEUTRAL, tl.float64))
    while done < longest:
        sums = kernels.each(len(outputs), tl.full(places.shape, NEUTRAL, DTYPE))
        chain_end = tl.minimum(done + kernels.CHAIN * COLS, longest)
        while done < chain_end:
            items = places + done
            inside = items < end
            number = items // per_tuple if len(reduced_sizes) > 0 else items
            tiles = ()
            for i in tl.static_range(len(inputs)):
                at = inputs[i][POINTER] + (
                    access.revealed(inputs[i][FIRST], 1, INDEX) - access.BIAS
                )
                if len(inputs[i][COLUMNS]) + len(inputs[i][KEPT]) + len(inputs[i][REDUCED]) == 0:
                    tile = tl.broadcast_to(tl.load(at), (1, 1))
                else:
                    at += _looked_up(
                        tuples, tuple_count, number, inside,
                        inputs[i][COLUMNS], inputs[i][GATHERED], len(inputs[i][COLUMNS]),
                    )  # fmt: skip
                    at += _offsets(kept, kept_sizes, inputs[i][KEPT], len(inputs[i][KEPT]))
                    at += _offsets(
                        items - number * per_tuple,
                        reduced_sizes,
                        inputs[i][REDUCED],
                        len(inputs[i][REDUCED]),
                    )
                    tile = tl.load(at, inside, other=0)
                tiles += (access.converted(tile, DTYPE),)
            terms = tiles if BODY is None else BODY((inside,) + tiles, p, eps, DTYPE)  # noqa: RUF005
            sums = _combined(sums, terms, inside, PEAK)
            done += COLS
        folded = ()
        for i in tl.static_range(len(outputs)):
            if PEAK:
                folded += (tl.max(sums[i], ALONG, keep_dims=True).to(tl.float64),)
            else:
                folded += (tl.sum(sums[i], ALONG, keep_dims=True).to(tl.float64),)
        totals = _combined(totals, folded, is_row, PEAK)

    for i in tl.static_range(len(outputs)):
        to = outputs[i][POINTER] + (access.revealed(outputs[i][FIRST], 1, INDEX) - access.BIAS)
        to += _looked_up(
            keys,
            piece_count,
            piece,
            is_row,
            outputs[i][COLUMNS],
            outputs[i][GATHERED],
            len(outputs[i][COLUMNS]),
        )
        to += _offsets(kept, kept_sizes, outputs[i][KEPT], len(outputs[i][KEPT]))
        tl.store(to, totals[i].to(DTYPE), is_row)
