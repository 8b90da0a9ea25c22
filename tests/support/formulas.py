"""Formulas by the contract's own arithmetic on the full grid, in float64."""

import math

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._formula import evaluate
from fastfuzzy._plan import planner
from tests.support.backends import CPU_NAMES

EPS = 1e-4
# A contraction on a GPU is torch operations. CUDA C++ leaves formulas to Triton.
STREAMING_BACKENDS = ["reference", *CPU_NAMES, "triton"]
on_each_streaming_backend = pytest.mark.parametrize("backend", STREAMING_BACKENDS, indirect=True)
on_each_strategy = pytest.mark.parametrize(
    ("backend", "strategy"),
    [
        *[(name, planner.STREAMING) for name in STREAMING_BACKENDS],
        *[(name, planner.CONTRACTION) for name in ("reference", "cpu")],
        pytest.param("triton", planner.CONTRACTION, marks=pytest.mark.may_fall_back),  # on a GPU
    ],
    indirect=["backend"],
)


def lo(u):
    return (1 - EPS) * u + EPS


def hi(u):
    return (1 - EPS) * u


def implies(u, v):
    return 1 - lo(u) + lo(u) * hi(v)


CONNECTIVES = {
    "__and__": lambda u, v: lo(u) * lo(v),
    "__or__": lambda u, v: hi(u) + hi(v) - hi(u) * hi(v),
    "implies": implies,
    "iff": lambda u, v: lo(implies(u, v)) * lo(implies(v, u)),
}


class World:
    """Builds each formula twice: as a Formula, and as a tensor over all the variables."""

    def __init__(self, sizes, device, dtype=torch.float32):
        self.sizes, self.device, self.dtype = sizes, device, dtype
        self.leaves, self.exact_leaves = [], []

    def spread(self, tensor, names):
        grids = torch.meshgrid(*map(torch.arange, self.sizes.values()), indexing="ij")
        index = dict(zip(self.sizes, grids, strict=True))
        return tensor[tuple(index[name] for name in names)].expand(grids[0].shape)

    def tensor(self, names, low=0.0, high=1.0):
        values = (low + (high - low) * torch.rand([self.sizes[n] for n in names])).to(self.dtype)
        self.leaves.append(values.to(self.device, copy=True).requires_grad_())
        self.exact_leaves.append(values.double().requires_grad_())
        return len(self.leaves) - 1

    def atom(self, names, number=None):
        number = self.tensor(names) if number is None else number
        return ff.atom(self.leaves[number], list(names)), self.spread(
            self.exact_leaves[number], names
        )

    def guard(self, names, density=0.6):
        mask = torch.rand([self.sizes[name] for name in names]) < density
        return ff.atom(mask.to(self.device), list(names)), self.spread(mask, names)

    def connect(self, name, a, b):
        return getattr(a[0], name)(b[0]), CONNECTIVES[name](a[1], b[1])

    def quantify(self, universal, names, body, p, guard=None):
        dims = [list(self.sizes).index(name) for name in names]
        mask = torch.ones_like(body[1], dtype=torch.bool) if guard is None else guard[1]
        terms = 1 - hi(body[1]) if universal else lo(body[1])
        count = mask.sum(dims, keepdim=True)
        if p == math.inf:
            root = (terms * mask).amax(dims, keepdim=True)
        else:
            mean = (terms**p * mask).sum(dims, keepdim=True) / count.clamp_min(1)
            root = torch.where(count > 0, mean, 1) ** (1 / p) * (count > 0)
        quantifier = ff.forall if universal else ff.exists
        formula = quantifier(list(names), body[0], p, where=guard and guard[0])
        return formula, (1 - root if universal else root).expand_as(mask)

    def check(self, pair, strategy, value_tolerance=1e-6, gradient_tolerance=1e-5):
        formula, grid = pair
        free = [name for name in self.sizes if name in formula.variables]
        expected = grid[tuple(slice(None) if name in free else 0 for name in self.sizes)]
        expected = expected.permute([free.index(name) for name in formula.variables])
        value = evaluate.value_of(formula._bound, strategy)
        assert value.dtype == self.dtype
        torch.testing.assert_close(value.cpu().double(), expected, atol=value_tolerance, rtol=0)

        weights = (torch.rand(expected.shape) + 0.5).to(self.dtype)
        options = {"materialize_grads": True, "retain_graph": True}
        found = torch.autograd.grad(value, self.leaves, weights.to(self.device), **options)
        wanted = torch.autograd.grad(expected, self.exact_leaves, weights.double(), **options)
        for ours, exact in zip(found, wanted, strict=True):
            bound = gradient_tolerance * exact.abs().max()
            torch.testing.assert_close(ours.cpu().double(), exact, atol=bound.item(), rtol=0)


def transitivity(r, p, check=True):
    xy, yz, xz = (ff.atom(r, names, check=check) for names in ("x y", "y z", "x z"))
    return ff.forall("x y z", (xy & yz).implies(xz), p)


def exact_transitivity(r, p):
    body = implies(lo(r[:, :, None]) * lo(r[None]), r[:, None])
    return 1 - ((1 - hi(body)) ** p).mean() ** (1 / p)
