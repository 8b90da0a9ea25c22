"""Counting, as `_backends/counts.py` defines it. A block holds the tallies of a tile of rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfuzzy._backends.counts import CountJob, Tables
from fastfuzzy._backends.triton import count_kernel

_AREA = 512  # of a block's tallies
_MOST_HISTORY = 2**26  # values that backward holds at once, unless one block needs more


def _arguments(job: CountJob, tables: Tables) -> dict[str, Any]:
    outer, events, inner = tables.truths.shape
    places = triton.next_power_of_2(job.number + 2)
    return {
        **tables._asdict(),
        **{"row_count": outer * inner, "events": events, "inner": inner, "number": job.number},
        "holds": sum([flag << bit for bit, flag in enumerate(job.holds)]),
        "LOGS": job.in_logs,
        "DTYPE": tl.float64 if tables.truths.dtype == torch.float64 else tl.float32,
        "ROWS": max(1, _AREA // places),
        "PLACES": places,
    }


def count(job: CountJob, tables: Tables) -> Tensor:
    named, (outer, _, inner) = _arguments(job, tables), tables.truths.shape
    results = tables.truths.new_empty(2, outer, inner)
    blocks = triton.cdiv(named["row_count"], named["ROWS"])
    count_kernel.forward[(blocks,)](results=results, **named)
    return results


def gradients(job: CountJob, tables: Tables, incoming: Tensor) -> list[Tensor]:
    named = _arguments(job, tables)
    found = [None if side is None else torch.empty_like(side) for side in tables[:2]]
    tiles = triton.cdiv(named["row_count"], named["ROWS"])
    per_block = named["events"] * named["ROWS"] * named["PLACES"]
    blocks = max(1, min(tiles, _MOST_HISTORY // per_block))
    history = tables.truths.new_empty(blocks * per_block)
    count_kernel.backward[(blocks,)](incoming, history, *found, **named)
    return [each for each in found if each is not None]
