"""The transitive closure of a set of pairs."""

import torch
from torch import Tensor

from fastfuzzy._sparse import algebra
from fastfuzzy._sparse.algebra import NamedTuples
from fastfuzzy._sparse.tuples import distinct

_BYTES_PER_PAIR = 64  # at the peak, while the relation is sorted


def transitive(pairs: Tensor) -> Tensor:
    """Of distinct int32 pairs, as [2, pairs].

    Each round extends the paths that the last one found by an edge, so a cycle ends by itself. The
    work grows with the closure's size, where squaring would grow with its paths' midpoints too.
    """
    edges, newest = NamedTuples(("via", "to"), pairs), pairs
    size = int(pairs.max()) + 1 if pairs.numel() else 0
    # Sorted, and each at least twice as long as the next, so that no round sorts them all.
    known: list[Tensor] = []
    while newest.shape[1]:
        keys = _keys(newest, size).sort().values
        while known and len(known[-1]) < 2 * len(keys):
            keys = torch.cat([known.pop(), keys]).sort().values
        known.append(keys)
        count = sum(map(len, known))
        what = f"the closure, with its {count:,} pairs or more,"
        algebra.check_fits(what, count * _BYTES_PER_PAIR, pairs.device)
        paths = algebra.join(NamedTuples(("from", "via"), newest), edges)
        newest = distinct(torch.stack(paths.pick(("from", "to"))))
        for keys in known:
            wanted = _keys(newest, size)
            places = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
            newest = newest[:, keys[places] != wanted]
    keys = torch.cat(known) if known else pairs.new_zeros(0)
    return torch.stack([keys // max(size, 1), keys % max(size, 1)]).to(torch.int32)


def _keys(pairs: Tensor, size: int) -> Tensor:
    return pairs[0].long() * size + pairs[1]
