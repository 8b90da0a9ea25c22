"""The values of the ops on logarithms, where minus infinity is a truth of 0.

Such a 0 passes no gradient. A `where` stands before each operation that is singular on the branch
not taken, because autograd would multiply that infinite derivative by zero and get NaN.
"""

import torch
from torch import Tensor


def not_exp(x: Tensor) -> Tensor:
    # Autograd would get the derivative of expm1 from 1 + its result, which cancels far below 0.
    return torch.where(x < -1, 1 - x.exp(), 0 - x.expm1())


def _sorted(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The larger, the lesser number over the larger, and where the larger is infinite."""
    is_infinite = x.maximum(y).isinf()
    x, y = torch.where(is_infinite, -1.0, x), torch.where(is_infinite, -1.0, y)
    larger, lesser = torch.where(x > y, x, y), torch.where(x > y, y, x)
    return larger, (lesser - larger).exp(), is_infinite


def log_add(x: Tensor, y: Tensor) -> Tensor:
    larger, share, is_infinite = _sorted(x, y)
    return torch.where(is_infinite, x.maximum(y).detach(), larger + share.log1p())


def log_or(x: Tensor, y: Tensor) -> Tensor:
    larger, share, is_infinite = _sorted(x, y)
    falsity = not_exp(x) * not_exp(y)
    is_mostly_true = falsity < 0.5
    excess = torch.where(is_mostly_true, -falsity, share * not_exp(larger))
    found = torch.where(is_mostly_true, 0.0, larger) + excess.log1p()
    return torch.where(is_infinite, x.maximum(y).detach(), found)


def log_not(x: Tensor) -> Tensor:
    is_mostly_false, is_true = x < -0.7, x >= 0
    near_one = (-torch.where(is_mostly_false, x, -1.0).exp()).log1p()
    near_zero = (-torch.where(is_mostly_false | is_true, -1.0, x).expm1()).log()
    return torch.where(is_mostly_false, near_one, torch.where(is_true, -torch.inf, near_zero))


def ratio(x: Tensor, y: Tensor) -> Tensor:
    gap = torch.where(y.isinf(), -torch.inf, x - y)
    return gap.clamp_max(700 if gap.dtype == torch.float64 else 80).exp()


def scale(x: Tensor, factor: Tensor) -> Tensor:
    return torch.where(x.isinf(), x * factor.detach(), torch.where(x.isinf(), 0.0, x) * factor)
