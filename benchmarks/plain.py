"""The operators as anyone would write them in PyTorch, on the grid and by algebra.

The classes have LTNtorch's names, and need no LTNtorch.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

EPS = 1e-4
Connective = Callable[[Tensor, Tensor], Tensor]
Dim = int | Sequence[int] | None


def lo(u: Tensor) -> Tensor:
    return (1 - EPS) * u + EPS


def hi(u: Tensor) -> Tensor:
    return (1 - EPS) * u


def power_mean(terms: Tensor, p: float, dim: Dim, mask: Tensor | None) -> Tensor:
    if mask is None:
        return (terms**p).mean(dim) ** (1 / p)
    return (torch.where(mask, terms**p, 0).sum(dim) / mask.sum(dim)) ** (1 / p)


class AndProd:
    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return lo(u) * lo(v)


class ImpliesReichenbach:
    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return 1 - lo(u) * (1 - hi(v))


class AndLuk:
    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return (u + v - 1).maximum(u.new_zeros(()))


class ImpliesLuk:
    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return (1 - u + v).minimum(u.new_ones(()))


class AndClamped:
    """Łukasiewicz's but for the kink, where all of the gradient passes and not half."""

    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return (u + v - 1).clamp_min(0)


class ImpliesClamped:
    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return (1 - u + v).clamp_max(1)


class AndMin:
    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return u.minimum(v)


class ImpliesGodel:
    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return torch.where(u <= v, 1.0, v)


class ImpliesGoguen:
    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return torch.where(lo(u) <= v, 1.0, v / lo(u))


@dataclasses.dataclass
class Equiv:
    both: Connective
    implies: Connective

    def __call__(self, u: Tensor, v: Tensor) -> Tensor:
        return self.both(self.implies(u, v), self.implies(v, u))


@dataclasses.dataclass
class AggregPMean:
    p: float = 2

    def __call__(self, x: Tensor, dim: Dim = None, mask: Tensor | None = None) -> Tensor:
        return power_mean(lo(x), self.p, dim, mask)


@dataclasses.dataclass
class AggregPMeanError:
    p: float = 2

    def __call__(self, x: Tensor, dim: Dim = None, mask: Tensor | None = None) -> Tensor:
        return 1 - power_mean(1 - hi(x), self.p, dim, mask)


class AggregMin:
    def __call__(self, x: Tensor, mask: None = None) -> Tensor:
        return x.amin()


class AggregGeometricMean:
    def __call__(self, x: Tensor, mask: None = None) -> Tensor:
        return lo(x).log().mean().exp()


def _forall_squared(mean: Tensor, mean_square: Tensor) -> Tensor:
    """pMeanError with p = 2, from the first two moments of the falsities."""
    return 1 - ((1 - EPS) ** 2 * mean_square + 2 * EPS * (1 - EPS) * mean + EPS**2).sqrt()


def pairs_by_algebra(a: Tensor, b: Tensor) -> Tensor:
    """∀x,y A(x) → B(y) with p = 2."""
    premise, failure = lo(a), 1 - hi(b)
    mean_square = premise.square().mean() * failure.square().mean()
    return _forall_squared(premise.mean() * failure.mean(), mean_square)


def chains_by_algebra(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """∀x,y,z A(x,y) ∧ B(y,z) → C(x,z) with p = 2, and over any leading axis."""
    first, second, failure, middle = lo(a), lo(b), 1 - hi(c), a.shape[-1]
    both, both_squared = first @ second, first.square() @ second.square()
    premise = both * ((1 - EPS) / middle) + EPS
    premise_squared = both_squared * ((1 - EPS) ** 2 / middle) + (2 * EPS * premise - EPS**2)
    return _forall_squared((premise * failure).mean(), (premise_squared * failure.square()).mean())


def transitivity_by_algebra(r: Tensor) -> Tensor:
    return chains_by_algebra(r, r, r)


def clusters_by_algebra(p: int) -> Callable[[Tensor, Tensor], Tensor]:
    """∀x,y,c:[guard(x,y)] C(x,c) ↔ C(y,c), as a polynomial in both truths.

    Its coefficients alternate in sign, so it needs float64.
    """
    degrees = torch.arange(2 * p + 1)
    nodes = torch.linspace(0, 1, len(degrees), dtype=torch.float64)
    terms = (1 - hi(Equiv(AndProd(), ImpliesReichenbach())(nodes[:, None], nodes))) ** p
    interpolation = torch.linalg.inv(nodes[:, None] ** degrees)
    coefficients = interpolation @ terms @ interpolation.T

    def value(memberships: Tensor, guard: Tensor) -> Tensor:
        powers = torch.linalg.vander(memberships.double().flatten(), N=len(degrees))
        weighted = (powers @ coefficients.to(guard.device)).reshape(len(guard), -1)
        total = (weighted * (guard.double() @ powers.reshape(len(guard), -1))).sum()
        return 1 - (total / (guard.count_nonzero() * memberships.shape[1])).float() ** (1 / p)

    return value
