"""The probability that so many of a row's independent events hold, and its plain PyTorch form.

A row's *tally* is the probability of each count from 0 to the number, and then of any more. Each
event moves it on by one step, so a row of n takes n times the number.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastfuzzy._ir.logarithms import log_add


class CountJob(NamedTuple):
    """Its tables are contiguous, of shape [outer, events, inner]. A row lacks the middle axis."""

    number: int
    holds: tuple[bool, ...]  # for a count below the number, at it and above it
    in_logs: bool  # the tables and the results


class Tables(NamedTuple):
    truths: Tensor
    falsities: Tensor | None  # unless those are 1 - the truths
    mask: Tensor | None  # of the events that count


class CountKernels(Protocol):
    def count_events(self, job: CountJob, tables: Tables) -> Tensor:
        """The truths and the falsities, of shape [2, outer, inner]."""

    def count_gradients(self, job: CountJob, tables: Tables, incoming: Tensor) -> list[Tensor]:
        """Of the truths and any falsities."""


def reference(job: CountJob, tables: Tables) -> Tensor:
    """Autograd can differentiate it."""
    never, always = (-math.inf, 0.0) if job.in_logs else (0.0, 1.0)
    both, either = (torch.add, log_add) if job.in_logs else (torch.mul, torch.add)
    truths, falsities, mask = tables
    falsities = 1 - truths if falsities is None else falsities
    if mask is not None:
        truths, falsities = torch.where(mask, truths, never), torch.where(mask, falsities, always)
    nothing = (truths.sum(1) + falsities.sum(1))[None] if not truths.shape[1] else None
    impossible = truths.new_full((1, truths.shape[0], truths.shape[2]), never)
    certain = torch.full_like(impossible, always) if nothing is None else nothing + always
    tally, more = torch.cat([certain, impossible.expand(job.number, -1, -1)]), impossible
    for truth, falsity in zip(truths.unbind(1), falsities.unbind(1), strict=True):
        risen = both(tally, truth)
        more = either(more, risen[-1:])
        tally = either(both(tally, falsity), torch.cat([impossible, risen[:-1]]))
    sides = [impossible[0], impossible[0]]
    for holds, places in zip(job.holds, (tally[:-1], tally[-1:], more), strict=True):
        for place in places:
            sides[not holds] = either(sides[not holds], place)
    found = torch.stack(sides)
    return found - (found.detach() - always).clamp_min(0).nan_to_num()  # rounding's excess
