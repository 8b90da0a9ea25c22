"""Clauses under a traced disjunction, one launch for each literal of the longest.

With the longest clauses first, those that have one more literal are always the first rows. So the
work is that of the literals, however unequal the clauses are.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._compile.instructions import ClauseFold


class _Columns(NamedTuple):
    rows: Tensor  # of the labels and then their negations: each clause's first, then its second, …
    lengths: list[int]  # how many clauses have a first literal, a second, …
    places: Tensor  # of each clause, among them by length


_columns: caches.OwnedTable[_Columns] = caches.OwnedTable(2**24)


def run(
    work: ClauseFold, operands: Sequence[Tensor], apply: Callable[..., Sequence[Tensor]]
) -> Tensor:
    tuples, truths, negations, *scalars = operands
    table = torch.cat([truths.movedim(work.dim, 0), negations.movedim(work.dim, 0)])
    columns = _columns_of(tuples, truths.shape[work.dim])
    if not columns.lengths:
        return table[:0].movedim(0, work.dim)
    so_far, *others = table[columns.rows].split(columns.lengths)
    finished = []
    for literals in others:
        so_far, ended = so_far.split([len(literals), len(so_far) - len(literals)])
        finished.append(ended)
        (so_far,) = apply(work.program, [so_far, literals, *scalars])
    return torch.cat([so_far, *finished[::-1]])[columns.places].movedim(0, work.dim)


@torch_internals.never_compiled  # type: ignore[untyped-decorator]
def _columns_of(tuples: Tensor, labels: int) -> _Columns:
    if (kept := _columns.get(key := (id(tuples), labels))) is None:
        with torch_internals.making_constants():
            clause, label, is_negated, literal = tuples.long()[:, tuples[-1].argsort()]
            lengths = clause.bincount()
            places = lengths.argsort(descending=True, stable=True).argsort()
            column = literal - (lengths.cumsum(0) - lengths)[clause]
            order = (column * len(lengths) + places[clause]).argsort()
            kept = _Columns(
                (label + labels * is_negated)[order], column.bincount().tolist(), places
            )
        _columns.keep_for([tuples], key, kept, tuples.numel())
    modes.keep_if_captured(kept.rows)
    modes.keep_if_captured(kept.places)
    return kept
