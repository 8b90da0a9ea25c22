"""The device code of counts.py. A tile has a row for each row, and a column for each count."""

import triton
import triton.language as tl

from fastfuzzy._backends.triton import maths

_SIZES = ["row_count", "events", "inner", "number", "holds"]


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
def _event(tables, offsets, is_live, LOGS: tl.constexpr):
    """Its truth and its falsity, and whether it counts. One that does not never holds."""
    truths, falsities, mask = tables
    if mask is not None:
        is_live &= tl.load(mask + offsets, is_live, other=0) != 0
    truth = tl.load(truths + offsets, is_live, other=_never(LOGS))
    if falsities is None:
        return truth, 1 - truth, is_live
    else:
        return truth, tl.load(falsities + offsets, is_live, other=_always(LOGS)), is_live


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
def _start(tile, sizes, LOGS, DTYPE, ROWS, PLACES):
    """The rows, their first events, the counts, those that make it true, and the first tally."""
    events, inner, number, holds = sizes
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    counts = tl.arange(0, PLACES)[None, :]
    bit = (counts >= number).to(tl.int32) + (counts > number).to(tl.int32)
    tally = tl.zeros((ROWS, PLACES), DTYPE) + tl.where(counts == 0, _always(LOGS), _never(LOGS))
    offsets = rows // inner * events * inner + rows % inner
    return rows, offsets, counts, (holds >> bit) & 1 != 0, tally


@triton.jit(do_not_specialize=_SIZES)
def forward(
    results, truths, falsities, mask, row_count, events, inner, number, holds,
    LOGS: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    tile, sizes = tl.program_id(0).to(tl.int64), (events, inner, number, holds)
    rows, offsets, counts, is_true, tally = _start(tile, sizes, LOGS, DTYPE, ROWS, PLACES)
    event = tl.zeros((), tl.int64)
    while event < events:
        truth, falsity, _counts = _event(
            (truths, falsities, mask), offsets + event * inner, rows < row_count, LOGS
        )
        _stays, _rises, tally = _ways(tally, truth, falsity, counts, number, LOGS)
        event += 1
    for side in tl.static_range(2):
        total = _total(tally, is_true != (side == 1), LOGS)
        total = tl.where(total > _always(LOGS), _always(LOGS), total)
        tl.store(results + side * row_count + rows, total, rows < row_count)


@triton.jit(do_not_specialize=_SIZES)
def backward(
    incoming, history, by_truths, by_falsities,
    truths, falsities, mask, row_count, events, inner, number, holds,
    LOGS: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    """A block has its own part of the history, for the tally before each event of a tile."""
    tile, sizes = tl.program_id(0).to(tl.int64), (events, inner, number, holds)
    tables = truths, falsities, mask
    history += tile * events * (ROWS * PLACES)
    history += tl.arange(0, ROWS)[:, None] * PLACES + tl.arange(0, PLACES)[None, :]
    while tile * ROWS < row_count:
        rows, offsets, counts, is_true, tally = _start(tile, sizes, LOGS, DTYPE, ROWS, PLACES)
        is_live, event = rows < row_count, tl.zeros((), tl.int64)
        while event < events:
            tl.store(history + event * (ROWS * PLACES), tally)
            truth, falsity, _counts = _event(tables, offsets + event * inner, is_live, LOGS)
            _stays, _rises, tally = _ways(tally, truth, falsity, counts, number, LOGS)
            event += 1
        tl.debug_barrier()  # another thread may read what this one stored
        of_truth = tl.load(incoming + rows, is_live, other=0)
        pulled = tl.where(is_true, of_truth, tl.load(incoming + row_count + rows, is_live, other=0))
        if LOGS:
            totals = tl.where(is_true, _total(tally, is_true, LOGS), _total(tally, ~is_true, LOGS))
            pulled *= maths.ratio(tally, totals)
        while event > 0:
            event -= 1
            at = offsets + event * inner
            before = tl.load(history + event * (ROWS * PLACES))
            truth, falsity, is_counted = _event(tables, at, is_live, LOGS)
            if LOGS:
                stays, rises, after = _ways(before, truth, falsity, counts, number, LOGS)
                of_staying = pulled * maths.ratio(stays, after)
                of_rising = _moved(pulled * maths.ratio(rises, after), counts, -1, 0.0)
                pulled = of_staying + of_rising
            else:
                above = tl.where(counts <= number, _moved(pulled, counts, -1, 0.0), 0)
                of_staying, of_rising = pulled * before, above * before
                pulled = tl.where(counts <= number, pulled * falsity + above * truth, pulled)
            by_truth = tl.sum(of_rising, 1, keep_dims=True)
            by_falsity = tl.sum(tl.where(counts <= number, of_staying, 0), 1, keep_dims=True)
            if falsities is None:
                by_truth -= by_falsity
            else:
                tl.store(by_falsities + at, tl.where(is_counted, by_falsity, 0), is_live)
            tl.store(by_truths + at, tl.where(is_counted, by_truth, 0), is_live)
        tl.debug_barrier()
        tile += tl.num_programs(0)
