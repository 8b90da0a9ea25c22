"""The device code of counts.py. A tile has a row for each row, and a column for each count.

An operand is (pointer, strides), or () if it is absent. The inputs are the mask, the truths, the
falsities, and the gradients that come in for the two results.
"""

import triton
import triton.language as tl

from fastfuzzy._backends.triton import access, maths

_SIZES = ["row_count", "events", "number", "holds"]


@triton.jit
def _never(LOGS: tl.constexpr):
    return float("-inf") if LOGS else 0.0


@triton.jit
def _always(LOGS: tl.constexpr):
    return 0.0 if LOGS else 1.0


@triton.jit
def _both(a, b, LOGS: tl.constexpr):
    return a + b if LOGS else a * b


@triton.jit
def _moved(tile, counts, BY: tl.constexpr, filling):
    """Each count has what the one BY below it had."""
    source = counts - BY
    is_inside = (source >= 0) & (source < tile.shape[1])
    places = tl.broadcast_to(tl.where(is_inside, source, 0), tile.shape)
    return tl.where(is_inside, tl.gather(tile, places, 1), filling)


@triton.jit
def _offset(index, sizes, strides, FIRST: tl.constexpr, END: tl.constexpr):
    """Of a flat index over these axes."""
    offset = index * 0
    for axis in tl.static_range(END - 1, FIRST, -1):
        size = access.revealed(sizes[axis], 1, tl.int64)
        offset += index % size * access.revealed(strides[axis], 1, tl.int64)
        index //= size
    return offset + index * access.revealed(strides[FIRST], 1, tl.int64)


@triton.jit
def _at(operand, sizes, rows, event, KEPT: tl.constexpr):
    pointer, strides = operand
    of_rows = _offset(rows, sizes, strides, 0, KEPT)
    return pointer + of_rows + _offset(event, sizes, strides, KEPT, len(sizes))


@triton.jit
def _event(inputs, sizes, rows, event, is_live, KEPT, LOGS: tl.constexpr, DTYPE: tl.constexpr):
    """Its truth and its falsity, and whether it counts. One that does not never holds."""
    if len(inputs[0]) > 0:
        is_live &= tl.load(_at(inputs[0], sizes, rows, event, KEPT), is_live, other=0) != 0
    truth = tl.load(_at(inputs[1], sizes, rows, event, KEPT), is_live, other=_never(LOGS))
    if len(inputs[2]) > 0:
        falsity = tl.load(_at(inputs[2], sizes, rows, event, KEPT), is_live, other=_always(LOGS))
    else:
        falsity = 1 - truth.to(DTYPE)
    return truth.to(DTYPE), falsity.to(DTYPE), is_live


@triton.jit
def _ways(tally, truth, falsity, counts, number, LOGS: tl.constexpr):
    """To each count: staying, and rising from the one below. And the tally that they add up to."""
    stays = tl.where(counts <= number, _both(tally, falsity, LOGS), tally)
    rises = _both(_moved(tally, counts, 1, _never(LOGS)), truth, LOGS)
    rises = tl.where(counts <= number + 1, rises, _never(LOGS))
    return stays, rises, maths.log_add(stays, rises) if LOGS else stays + rises


@triton.jit
def _total(tally, is_taken, LOGS: tl.constexpr):
    taken = tl.where(is_taken, tally, _never(LOGS))
    if LOGS:
        top = tl.max(taken, 1, keep_dims=True)
        return top + tl.log(tl.sum(maths.lesser_share(taken, top), 1, keep_dims=True))
    else:
        return tl.sum(taken, 1, keep_dims=True)


@triton.jit
def _start(tile, number, holds, LOGS, DTYPE, ROWS, PLACES):
    """The rows, the counts, those that make it true, and the tally of no events."""
    counts = tl.arange(0, PLACES)[None, :]
    bit = (counts >= number).to(tl.int32) + (counts > number).to(tl.int32)
    tally = tl.zeros((ROWS, PLACES), DTYPE) + tl.where(counts == 0, _always(LOGS), _never(LOGS))
    return tile * ROWS + tl.arange(0, ROWS)[:, None], counts, (holds >> bit) & 1 != 0, tally


@triton.jit(do_not_specialize=_SIZES)
def forward(
    inputs, outputs, sizes, row_count, events, number, holds, p_pointer, p: tl.float64,
    KEPT: tl.constexpr, LOGS: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr,
    PLACES: tl.constexpr,
):  # fmt: skip
    tile, event = tl.program_id(0).to(tl.int64), tl.zeros((), tl.int64)
    rows, counts, is_true, tally = _start(tile, number, holds, LOGS, DTYPE, ROWS, PLACES)
    is_live = rows < row_count
    while event < events:
        truth, falsity, _counts = _event(inputs, sizes, rows, event, is_live, KEPT, LOGS, DTYPE)
        _stays, _rises, tally = _ways(tally, truth, falsity, counts, number, LOGS)
        event += 1
    for side in tl.static_range(2):
        total = _total(tally, is_true != (side == 1), LOGS)
        total = tl.where(total > _always(LOGS), _always(LOGS), total)
        tl.store(_at(outputs[side], sizes, rows, event, KEPT), total, is_live)


@triton.jit(do_not_specialize=_SIZES)
def backward(
    inputs, outputs, sizes, row_count, events, number, holds, p_pointer, p: tl.float64,
    KEPT: tl.constexpr, LOGS: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr,
    PLACES: tl.constexpr,
):  # fmt: skip
    """The last output is a history, where a block keeps the tally before each event of its tile."""
    tile = tl.program_id(0).to(tl.int64)
    history = outputs[2][0] + tile * events * (ROWS * PLACES)
    history += tl.arange(0, ROWS)[:, None] * PLACES + tl.arange(0, PLACES)[None, :]
    while tile * ROWS < row_count:
        rows, counts, is_true, tally = _start(tile, number, holds, LOGS, DTYPE, ROWS, PLACES)
        is_live, event = rows < row_count, tl.zeros((), tl.int64)
        while event < events:
            tl.store(history + event * (ROWS * PLACES), tally)
            truth, falsity, _counts = _event(inputs, sizes, rows, event, is_live, KEPT, LOGS, DTYPE)
            _stays, _rises, tally = _ways(tally, truth, falsity, counts, number, LOGS)
            event += 1
        tl.debug_barrier()  # another thread may read what this one stored
        pulled = tl.zeros((ROWS, PLACES), DTYPE)
        for side in tl.static_range(2):
            if len(inputs[3 + side]) > 0:
                share = tl.load(_at(inputs[3 + side], sizes, rows, event, KEPT), is_live, other=0)
                is_taken = is_true != (side == 1)
                gain = maths.ratio(tally, _total(tally, is_taken, LOGS)) if LOGS else 1
                pulled += tl.where(is_taken, share.to(DTYPE) * gain, 0)
        while event > 0:
            event -= 1
            before = tl.load(history + event * (ROWS * PLACES))
            truth, falsity, counted = _event(inputs, sizes, rows, event, is_live, KEPT, LOGS, DTYPE)
            if LOGS:
                stays, rises, after = _ways(before, truth, falsity, counts, number, LOGS)
                of_staying = pulled * maths.ratio(stays, after)
                of_rising = _moved(pulled * maths.ratio(rises, after), counts, -1, 0.0)
                pulled = of_staying + of_rising
            else:
                above = tl.where(counts <= number, _moved(pulled, counts, -1, 0.0), 0)
                of_staying, of_rising = pulled * before, above * before
                pulled = tl.where(counts <= number, pulled * falsity + above * truth, pulled)
            by_truth = tl.where(counted, tl.sum(of_rising, 1, keep_dims=True), 0)
            by_falsity = tl.sum(tl.where(counts <= number, of_staying, 0), 1, keep_dims=True)
            by_falsity = tl.where(counted, by_falsity, 0)
            if len(inputs[2]) > 0:
                tl.store(_at(outputs[1], sizes, rows, event, KEPT), by_falsity, is_live)
            else:
                by_truth -= by_falsity
            tl.store(_at(outputs[0], sizes, rows, event, KEPT), by_truth, is_live)
        tl.debug_barrier()
        tile += tl.num_programs(0)
