"""Worlds whose guards are relations, each with the dense mask that it means."""

import torch

import fastfuzzy as ff
from tests.support.logics import MixedWorld


class SparseWorld(MixedWorld):
    """With an `rng`, a guard may be a Boolean mix of relations and masks."""

    rng = None

    def relation(self, names, density=0.3):
        mask = torch.rand([self.sizes[name] for name in names]) < density
        indices = mask.nonzero().T
        repeated = torch.cat([indices, indices[:, ::3]], 1)
        shuffled = repeated[:, torch.randperm(repeated.shape[1])].to(self.device)
        return ff.relation(shuffled, list(names), mask.shape), self.spread(mask, names)

    def guard(self, names, density=0.3):
        guard, mask = self.relation(names, density)
        while self.rng and self.rng.random() < 0.5:
            others = self.rng.choice([names[::-1], self.rng.sample(list(self.sizes), 2), names[:1]])
            make = self.relation if self.rng.random() < 0.7 else super().guard
            other, other_mask = make(others, 0.5)
            if self.rng.random() < 0.3:
                other, other_mask = ~other, ~other_mask
            if self.rng.random() < 0.6:
                guard, mask = guard & other, mask & other_mask
            else:
                guard, mask = guard | other, mask | other_mask
        return guard, mask


def assert_ran_on_tuples(backend):
    sparse = [program for program in backend.programs if program.domain is not None]
    assert backend.name == "reference" or {p.derivation is None for p in sparse} == {True, False}


def random_edges(nodes, count, device="cpu"):
    return torch.randint(nodes, (2, count), device=device)


def dense(edges, nodes):
    mask = torch.zeros(nodes, nodes, dtype=torch.bool, device=edges.device)
    return mask.index_put(tuple(edges), mask.new_ones(()))
