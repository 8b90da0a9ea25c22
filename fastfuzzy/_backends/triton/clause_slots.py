"""Lists the literals by the table's column that their gradients go to."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends.clauses import CLAUSE, LABEL, NEGATED, ClauseJob
from fastfuzzy._base import torch_internals
from fastfuzzy._sparse.tuples import Ordering


class Slots(NamedTuple):
    """Each column's literals fill its *slots*.

    Those of long clauses come first, so that the places of a tile finish at about the same time.
    """

    literals: Tensor  # the numbers of all, in the order of the next two
    columns: Tensor
    slots: Tensor
    most: int  # slots of one column
    steps: int  # for one row, both ways, if every place of a tile waits for the longest clause


def _slots(clauses: Ordering, to_falsities: int, width: int) -> Slots:
    fields, clause_lengths = clauses.columns.long(), clauses.starts.diff()
    columns = fields[LABEL] + (1 - fields[NEGATED]) * to_falsities
    lengths, longest = clause_lengths[fields[CLAUSE]], int(clause_lengths.max())
    literals = (columns * longest + (longest - lengths)).argsort(stable=True)
    columns, lengths = columns[literals], lengths[literals]
    slots = torch.arange(len(columns), device=columns.device) - torch.searchsorted(columns, columns)
    most = int(slots.max()) + 1
    longest_in_slots = lengths.new_zeros(most).scatter_reduce(0, slots, lengths, "amax")
    steps = len(clause_lengths) * longest + width * int(longest_in_slots.sum())
    return Slots(literals, columns, slots, most, steps)


def slots_of(job: ClauseJob, width: int) -> Slots:
    """For a table of this many columns. Only the first call waits for the device."""
    clauses, key = job.literals.ordered_by((CLAUSE,)), ("slots", job.has_falsities, width)
    if key not in clauses.extras:
        with torch_internals.making_constants():
            clauses.extras[key] = _slots(clauses, width // 2 * job.has_falsities, width)
    return clauses.extras[key]


class Lists(NamedTuple):
    """What the kernels read of the clauses."""

    literals: Tensor
    starts: Tensor
    ends: Tensor
    in_slots: Tensor  # [slots, columns]: a literal's number plus 1, or 0
    true: Tensor  # stands in for a mask


def lists_of(job: ClauseJob, width: int) -> Lists:
    clauses, key = job.literals.ordered_by((CLAUSE,)), ("lists", job.has_falsities, width)
    if key not in clauses.extras:
        slots, starts = slots_of(job, width), clauses.starts
        with torch_internals.making_constants():
            in_slots = starts.new_zeros(slots.most, width)
            in_slots[slots.slots, slots.columns] = slots.literals + 1
            true = starts.new_ones(1, dtype=torch.bool)
            clauses.extras[key] = Lists(clauses.columns, starts, starts[1:].clone(), in_slots, true)
    return clauses.extras[key]
