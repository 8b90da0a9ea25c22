"""A model that notes its calls, with the full table that it stands for."""

import itertools

import torch

import fastfuzzy as ff
from fastfuzzy._base import caches
from fastfuzzy._ground import plans


class Scores(torch.nn.Module):
    """A weight for each tuple of indices, so that no two rows can be mistaken for each other."""

    def __init__(self, *shape, domains=None, logits=False, dtype=torch.float64):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(shape, dtype=dtype))
        self.sizes, self.logits, self.calls = shape[:domains], logits, []

    def forward(self, *indices):
        if not torch.compiler.is_compiling():
            self.calls.append(indices)
        scores = self.weights[indices]
        return scores if self.logits else scores.sigmoid()

    def predicate(self):
        return ff.predicate(self, *self.sizes, logits=self.logits)

    def table(self):
        return self.weights.sigmoid()

    def rows(self):
        """Of its one call since the last time, which had no row twice."""
        (indices,), self.calls = self.calls, []
        rows = [*zip(*[each.tolist() for each in indices], strict=True)]
        assert len(set(rows)) == len(rows)
        return set(rows)


def every(*sizes):
    return set(itertools.product(*map(range, sizes)))


def assert_same_with_gradients(found, expected, leaves, retain_graph=False):
    def with_gradients(result):
        if not result.requires_grad:
            return result, *map(torch.zeros_like, leaves)
        weights = torch.arange(1, result.numel() + 1, device=result.device).view(result.shape)
        total = (weights * result).sum()
        return result, *torch.autograd.grad(
            total, leaves, materialize_grads=True, retain_graph=retain_graph
        )

    torch.testing.assert_close(with_gradients(found), with_gradients(expected))


def addressing(way, monkeypatch):
    """For a fixture: small atoms find their rows as those of a huge graph do, or else as usual."""
    if way == "by relation":
        monkeypatch.setattr(plans, "_SMALL_GRID", -1)
        monkeypatch.setattr(plans, "_SPARSEST", -1)
    caches.clear_tables()
    yield
    caches.clear_tables()


WAYS = ["by index", "by relation"]
