"""Named, weighted rules, and their truth as a whole."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks, _functional
from fastfuzzy._backends import moments
from fastfuzzy._base import modes
from fastfuzzy._formula import rule_sets, tree
from fastfuzzy._formula.api import Formula, Kept, node_of
from fastfuzzy._formula.weights import Weights
from fastfuzzy._ir.ops import lo

_MOST_LINES = 40


# Pickles name this class.
class KnowledgeBase:
    """Closed formulas, by name or in a list. `weights` come likewise, and may be learnt."""

    def __init__(
        self,
        rules: Mapping[Any, Formula] | Sequence[Formula],
        weights: Mapping[Any, float | Tensor] | Sequence[float | Tensor] | Tensor | None = None,
        p: float | Tensor = 2,
    ) -> None:
        if not isinstance(rules, (Mapping, list, tuple)):
            raise TypeError(
                f"rules must be a dict or a list of formulas, not {type(rules).__name__}"
            )
        self._rules = dict(rules) if isinstance(rules, Mapping) else dict(enumerate(rules))
        if not self._rules:
            raise ValueError("a knowledge base needs at least one rule")
        for key, rule in self._rules.items():
            if not isinstance(rule, Formula) or rule._node.sizes:
                free = ", ".join(node_of(rule, f"the rule {key!r}").sizes)
                raise ValueError(f"the rule {key!r} is open: ({free}) are free in {rule}")
        self._root = tree.Root((tree.SEVERAL,), [rule._node for rule in self._rules.values()])
        self._weights = None if weights is None else Weights(weights, [*self._rules])
        self._p = p
        self._kept: Kept | None = None
        _checks.exponent_for(p, self._root.device)

    @property
    def value(self) -> Tensor:
        """The weighted pMeanError of the rules. It is computed at the first read and kept."""
        return self._results()[0]

    @property
    def truths(self) -> dict[Any, Tensor]:
        """Each rule's truth: the very tensors that `value` is computed from."""
        return dict(zip(self._rules, self._results()[2:], strict=True))

    def _results(self) -> Sequence[Tensor]:
        """The value, the weights that it was computed with, and each rule's truth."""
        if not modes.seems_eager():
            return self._computed()
        self._kept = Kept.renewed(self._kept, self._root, self._computed)
        return self._kept.for_now()

    def _computed(self) -> list[Tensor]:
        truths = rule_sets.values_of(self._root)
        stacked = torch.stack(truths)
        if self._weights is None:
            return [_functional.pmean_error(stacked, self._p), torch.ones_like(stacked), *truths]
        weights = self._weights.on(self._root.device)
        p = _checks.exponent_for(self._p, self._root.device)
        return [_weighted(stacked, weights, p), weights, *truths]

    def __float__(self) -> float:
        return float(self.value.detach())

    def __getstate__(self) -> dict[str, Any]:
        weights = None if self._weights is None else self._weights.in_order
        return {"rules": self._rules, "weights": weights, "p": self._p}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KnowledgeBase.__init__(self, **state)

    def __repr__(self) -> str:
        value, weights, *truths = [each.tolist() for each in self._results()]
        rows = [
            (str(key), f"{truth:.4f}", f"{weight:.3g}", rule)
            for (key, rule), truth, weight in zip(self._rules.items(), truths, weights, strict=True)
        ]
        ending = [("all", f"{value:.4f}", "", "")]
        if len(rows) > _MOST_LINES:
            ending.insert(0, ("…", "", "", f"and {len(rows) - _MOST_LINES:,} truer rules"))
            rows = sorted(rows, key=lambda row: row[1])[:_MOST_LINES]
        table = [("rule", "truth", "weight", "formula"), *rows, *ending]
        width = max(len(key) for key, *_ in table)
        lines = [
            f"{key:<{width}}  {truth:>6}  {weight:>6}  {text}" for key, truth, weight, text in table
        ]
        return "\n".join(line.rstrip() for line in lines)


def _weighted(truths: Tensor, weights: Tensor, p: float | Tensor) -> Tensor:
    counts = weights > 0
    if not isinstance(p, Tensor) and abs(p) > moments.LARGEST_P:
        return _functional.pmean_error(truths, p, mask=counts)
    p = moments.bounded(p)
    logs = p * lo(1 - truths.to(weights.dtype), _checks.default_eps()).log()
    top = torch.where(counts, logs.detach(), -math.inf).max()
    # A rule of weight 0 may lie far above the top, or be NaN, and must not spoil the value.
    below, shares = (
        torch.where(counts | (logs - top < 80), logs - top, 0.0),
        weights / weights.sum(),
    )
    # The first form keeps its digits for p near 0, and the second where the worst rule is light.
    excess = (shares * below.expm1()).sum()
    log_mean = torch.where(
        excess > -0.5, excess.clamp_min(-0.5).log1p(), (shares * below.exp()).sum().log()
    )
    # Where nothing can raise an error, as in a compiled graph, a negative weight gives NaN.
    root = torch.where((weights >= 0).all(), ((top + log_mean) / p).exp(), math.nan)
    return (1 - root).to(modes.aggregate_dtype(truths.dtype, truths.device))
