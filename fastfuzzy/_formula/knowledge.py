"""Named, weighted rules, and their truth as a whole."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import modes
from fastfuzzy._formula import bound, evaluate, logarithm, predicates, quantifiers, tables
from fastfuzzy._formula.api import Formula, Kept, bound_of
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._formula.weights import Weights
from fastfuzzy._logic import labels
from fastfuzzy._runtime.machines import constant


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
            if not isinstance(rule, Formula) or rule._bound.sizes:
                free = ", ".join(bound_of(rule, f"the rule {key!r}").sizes)
                raise ValueError(f"the rule {key!r} is open: ({free}) are free in {rule}")
        self._root = bound.over(labels.Several(), [rule._bound for rule in self._rules.values()])
        self._weights = None if weights is None else Weights(weights, [*self._rules])
        self._p = p
        self._kept: Kept | None = None
        self._kept_loss: Kept | None = None
        self._kept_logarithm: Kept | None = None
        self._grounded: predicates.Grounded | None = None
        _checks.exponent_for(p, self._root.device)

    @property
    def value(self) -> Tensor:
        """The weighted pMeanError of the rules. It is computed at the first read and kept."""
        return self._results()[0]

    @property
    def loss(self) -> Tensor:
        """1 - `value`, but accurate where that rounds to 0. It is computed apart, and kept too."""
        if not modes.seems_eager():
            return self._computed_loss()[0]
        self._kept_loss = Kept.renewed(self._kept_loss, self._root, self._computed_loss)
        return self._kept_loss.for_now()[0]

    @property
    def log_value(self) -> Tensor:
        """The logarithm of `value`, with its digits where that underflows. It is kept too."""
        if not modes.seems_eager():
            return self._computed_logarithm()[0]
        kept = Kept.renewed(self._kept_logarithm, self._root, self._computed_logarithm)
        self._kept_logarithm = kept
        return kept.for_now()[0]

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

    def _with_results(self) -> Bound:
        """Of the models of any predicates, which all the rules share."""
        if not self._root.node.has_predicate:
            return self._root
        self._grounded = predicates.renewed(self._grounded, self._root)
        return self._grounded.formula

    def _computed(self) -> list[Tensor]:
        groups, routine = evaluate.results_of(self._with_results())
        assert routine.rules is not None
        found = [
            truth for group in groups for truth in (group.unbind() if group.dim() else [group])
        ]
        truths = [found[position] for position in routine.rules.positions]
        stacked = bound.atom(Binding(torch.stack(truths)), (labels.RULE,), False)
        weights = self._weights_now()
        return [self._total(stacked, weights)[0], weights, *truths]

    def _computed_loss(self) -> list[Tensor]:
        return [self._total(self._with_results(), self._weights_now())[1]]

    def _computed_logarithm(self) -> list[Tensor]:
        rules = self._with_results()
        choice = quantifiers.of_exponent(True, self._p, rules.device)
        total = quantifiers.total(rules, choice, None, [])
        if (
            found := logarithm.if_plain_will_do(total, lambda: self._computed_loss()[0])
        ) is not None:
            return [found]
        weights = None if self._weights is None else Binding(self._weights_now())
        return [evaluate.value_of(logarithm.of_rules(rules, choice, weights))]

    def _weights_now(self) -> Tensor:
        if self._weights is None:
            return constant(1.0, torch.float32, self._root.device).expand(len(self._rules))
        if self._weights.numbers is None:
            self._weights.check()
        return self._weights.on(self._root.device)

    def _total(self, rules: Bound, vector: Tensor) -> Sequence[Tensor]:
        """The truth, and then the falsity."""
        choice, weights = quantifiers.of_exponent(True, self._p, rules.device), self._weights
        given: Any = weights and weights.numbers
        if weights is not None and not (given and quantifiers.takes_numbers(choice)):
            given = Binding(vector)
        return evaluate.results_of(quantifiers.total(rules, choice, given, []))[0]

    def __float__(self) -> float:
        return float(self.value.detach())

    def __getstate__(self) -> dict[str, Any]:
        weights = None if self._weights is None else self._weights.in_order
        return {"rules": self._rules, "weights": weights, "p": self._p}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KnowledgeBase.__init__(self, **state)

    def __repr__(self) -> str:
        _, weights, *truths = self._results()
        numbers = torch.stack(truths).tolist(), weights.tolist()
        return tables.of_rules(self._rules, *numbers, self._rules.values(), float(self))
