"""Fused fuzzy-logic operators and formulas for training Logic Tensor Networks in PyTorch."""

from fastfuzzy import fuzzy_ops
from fastfuzzy._backends.selection import use_backend
from fastfuzzy._functional import (
    and_prod,
    backend_for,
    equiv_prod,
    implies_goguen,
    implies_reichenbach,
    or_prob_sum,
    pmean,
    pmean_error,
)

__all__ = [
    "and_prod",
    "backend_for",
    "equiv_prod",
    "fuzzy_ops",
    "implies_goguen",
    "implies_reichenbach",
    "or_prob_sum",
    "pmean",
    "pmean_error",
    "use_backend",
]
