"""Fused fuzzy-logic operators and formulas for training Logic Tensor Networks in PyTorch."""

from fastfuzzy import distributed, fuzzy_ops
from fastfuzzy._backends.selection import use_backend
from fastfuzzy._diagnose import diagnose
from fastfuzzy._formula.api import Formula, atom, closure, exists, explain, forall, relation
from fastfuzzy._formula.clauses import Clauses
from fastfuzzy._formula.counting import at_least, at_most, exactly
from fastfuzzy._formula.knowledge import KnowledgeBase
from fastfuzzy._formula.logics import Logic
from fastfuzzy._formula.violations import violations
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
from fastfuzzy._ground.predicates import predicate
from fastfuzzy._ltn.patch import patch_ltn, unpatch_ltn
from fastfuzzy._theory.rule import rule
from fastfuzzy._theory.theory import Theory
from fastfuzzy._traced.operators import connective
from fastfuzzy._version import __version__

__all__ = [
    "Clauses",
    "Formula",
    "KnowledgeBase",
    "Logic",
    "Theory",
    "__version__",
    "and_prod",
    "at_least",
    "at_most",
    "atom",
    "backend_for",
    "closure",
    "connective",
    "diagnose",
    "distributed",
    "equiv_prod",
    "exactly",
    "exists",
    "explain",
    "forall",
    "fuzzy_ops",
    "implies_goguen",
    "implies_reichenbach",
    "or_prob_sum",
    "patch_ltn",
    "pmean",
    "pmean_error",
    "predicate",
    "relation",
    "rule",
    "unpatch_ltn",
    "use_backend",
    "violations",
]
