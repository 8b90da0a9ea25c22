"""The reducer that counts, in plain PyTorch that autograd can differentiate.

A row's *tally* is the probability of each count from 0 to the number, and then of any more. Each
event moves it on by one step, so a row of n takes n times the number.
"""

import math

import torch
from torch import Tensor

from fastfuzzy._ir.logarithms import log_add
from fastfuzzy._ir.program import Tally

MOST_IN_FLOAT32 = 32  # events, each of which rounds the whole tally. csrc/cpu/counts.h has it too


def sides(job: Tally, truths: Tensor, falsities: Tensor, mask: Tensor | None) -> list[Tensor]:
    """The truths and the falsities of the rows. The events lie along the first axis."""
    never, always = (-math.inf, 0.0) if job.in_logs else (0.0, 1.0)
    both, either = (torch.add, log_add) if job.in_logs else (torch.mul, torch.add)
    if mask is not None:
        truths, falsities = torch.where(mask, truths, never), torch.where(mask, falsities, always)
    nothing = (truths[:0] + falsities[:0]).sum(0, keepdim=True)  # zeros, with the events' history
    impossible = torch.full_like(nothing, never)
    tally, more = torch.cat([nothing + always, *[impossible] * job.number]), impossible
    for truth, falsity in zip(truths.unbind(), falsities.unbind(), strict=True):
        risen = both(tally, truth)
        more = either(more, risen[-1:])
        tally = either(both(tally, falsity), torch.cat([impossible, risen[:-1]]))
    found = dict.fromkeys((True, False), nothing[0] + never)
    parts = (job.holds_below, tally[:-1]), (job.holds_at, tally[-1:]), (job.holds_above, more)
    for holds, places in parts:
        for place in places.unbind():
            found[holds] = either(found[holds], place)
    # Rounding may take a sum past 1.
    return [side - (side.detach() - always).clamp_min(0).nan_to_num() for side in found.values()]
