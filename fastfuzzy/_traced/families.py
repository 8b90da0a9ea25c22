"""The functions behind the parametric connectives of `fuzzy_ops`.

None overflows for a large parameter, leaves [0, 1], or has an infinite slope at a corner.
"""

import torch
from torch import Tensor


def or_yager(u: Tensor, v: Tensor, p: Tensor) -> Tensor:
    largest = torch.maximum(u, v).detach() + 1e-30  # so that no power underflows
    scale = 1 / largest
    norm = largest * ((u * scale) ** p + (v * scale) ** p) ** (1 / p)
    return torch.minimum(norm, torch.ones_like(norm))


def and_yager(u: Tensor, v: Tensor, p: Tensor) -> Tensor:
    return 1 - or_yager(1 - u, 1 - v, p)


def and_hamacher(u: Tensor, v: Tensor, gamma: Tensor) -> Tensor:
    whole = u + (1 - u) * (v + gamma * (1 - v))
    return u * v / torch.where(whole > 0, whole, 1.0)


def or_hamacher(u: Tensor, v: Tensor, gamma: Tensor) -> Tensor:
    shared = u * (1 - v + gamma * v)
    part, whole = shared + (1 - u) * v, shared + (1 - u)
    return torch.where(whole > 0, part, 1.0) / torch.where(whole > 0, whole, 1.0)


def implies_sigmoidal(u: Tensor, v: Tensor, s: Tensor) -> Tensor:
    def rise(truth: Tensor) -> Tensor:
        """In proportion to how far the sigmoid has risen from its value at 0."""
        return torch.sigmoid(s * (truth - 0.5)) * -torch.expm1(-s * truth)

    rising, remaining = rise((1 - u) + u * v), rise(u * (1 - v))
    return rising / (rising + remaining)
