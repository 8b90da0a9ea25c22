"""Operators such as users write. The pickles of format 3 name this module and its classes."""

import torch

from fastfuzzy import fuzzy_ops as ops


class Sugeno(ops.UnaryConnectiveOperator):
    def __init__(self, bend):
        self.bend = bend

    def __call__(self, x):
        return (1 - x) / (1 + self.bend * x)


class Einstein(ops.BinaryConnectiveOperator):
    def __call__(self, x, y):
        return x * y / (1 + (1 - x) * (1 - y))


class Lopsided(ops.BinaryConnectiveOperator):
    """It tells its operands apart."""

    def __call__(self, x, y):
        return 1 - x * (1 - y) ** 2


class MeanSquare(ops.AggregationOperator):
    def __call__(self, xs, dim=None, keepdim=False, mask=None):
        mask = torch.ones_like(xs, dtype=torch.bool) if mask is None else mask.expand_as(xs)
        return (xs.square() * mask).sum(dim, keepdim) / mask.sum(dim, keepdim).clamp_min(1)
