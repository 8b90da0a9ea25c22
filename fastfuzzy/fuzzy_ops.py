"""LTNtorch's operator classes, with the same signatures, attributes and reprs, on fused kernels.

Pickles name these classes and their attributes, so neither may move or be renamed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks, _functional
from fastfuzzy._base.protocols import HasValue
from fastfuzzy._checks import Dim
from fastfuzzy._functional import Truth
from fastfuzzy._ir.program import arithmetic_dtype
from fastfuzzy._logic import connectives
from fastfuzzy._logic.aggregators import FAMILIES, NO_P, Family
from fastfuzzy._logic.connectives import DOWN, UP, Trace
from fastfuzzy._logic.labels import Connected
from fastfuzzy._operator_bases import (
    AggregationOperator,
    BinaryConnectiveOperator,
    ConnectiveOperator,
    LTNObject,
    UnaryConnectiveOperator,
)
from fastfuzzy._traced import families
from fastfuzzy._traced.operators import Binary
from fastfuzzy._traced.operators import connective as _connective

__all__ = [
    "AggregGeometricMean",
    "AggregMax",
    "AggregMean",
    "AggregMin",
    "AggregPMean",
    "AggregPMeanError",
    "AggregProbSum",
    "AggregProd",
    "AggregSum",
    "AggregationOperator",
    "AndHamacher",
    "AndLuk",
    "AndMin",
    "AndProd",
    "AndYager",
    "BinaryConnectiveOperator",
    "ConnectiveOperator",
    "Equiv",
    "ImpliesGodel",
    "ImpliesGoguen",
    "ImpliesKleeneDienes",
    "ImpliesLuk",
    "ImpliesReichenbach",
    "ImpliesSigmoidal",
    "LTNObject",
    "NotGodel",
    "NotStandard",
    "OrHamacher",
    "OrLuk",
    "OrMax",
    "OrProbSum",
    "OrYager",
    "SatAgg",
    "UnaryConnectiveOperator",
    "check_mask",
    "check_values",
    "eps",
    "pi_0",
    "pi_1",
]

# The stable operators read this at each call.
eps = 1e-4


def pi_0(x: Tensor) -> Tensor:
    """Moves truth values off 0."""
    return (1 - eps) * x + eps


def pi_1(x: Tensor) -> Tensor:
    """Moves truth values off 1."""
    return (1 - eps) * x


def check_values(*values: Tensor) -> None:
    """Raises a ValueError unless every value lies in [0, 1]."""
    for tensor in values:
        _checks.in_unit_range(_checks.truth_tensor(tensor, "each argument"), "truth values")


def check_mask(mask: Tensor, xs: Tensor) -> None:
    """Raises a ValueError unless `mask` is a bool tensor with the shape of `xs`."""
    _checks.bool_mask(mask)
    if mask.shape != _checks.truth_tensor(xs, "xs").shape:
        raise ValueError(f"mask has shape {tuple(mask.shape)} but xs has shape {tuple(xs.shape)}")


class _Described:
    """A repr with the constructor's arguments. A user's subclass prints as the class it extends."""

    _shown: tuple[str, ...] = ()

    def __repr__(self) -> str:
        name = next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("fastfuzzy."))
        return f"{name}({', '.join(f'{field}={getattr(self, field)!s}' for field in self._shown)})"


class _Negation(_Described, UnaryConnectiveOperator):
    def __call__(self, x: Truth) -> Tensor:
        return self._formula(_checks.checked_operands(x, x)[0])

    def _formula(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class NotStandard(_Negation):
    """1 - x"""

    def _formula(self, x: Tensor) -> Tensor:
        return 1 - x


class NotGodel(_Negation):
    """1 where x is 0, and 0 elsewhere."""

    def _formula(self, x: Tensor) -> Tensor:
        return torch.where(x.isnan(), x.detach(), x == 0)


class _PlainConnective(_Described, BinaryConnectiveOperator):
    def __call__(self, x: Truth, y: Truth) -> Tensor:
        left, right = _checks.checked_operands(x, y)
        dtype = arithmetic_dtype(left.dtype)
        return self._formula(left.to(dtype), right.to(dtype)).to(left.dtype)

    def _formula(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError


class AndMin(_PlainConnective):
    """The Gödel t-norm: min(x, y)."""

    def _formula(self, x: Tensor, y: Tensor) -> Tensor:
        return x.minimum(y)


class OrMax(_PlainConnective):
    """The Gödel t-conorm: max(x, y)."""

    def _formula(self, x: Tensor, y: Tensor) -> Tensor:
        return x.maximum(y)


class ImpliesKleeneDienes(_PlainConnective):
    """max(1 - x, y)"""

    def _formula(self, x: Tensor, y: Tensor) -> Tensor:
        return y.maximum(1 - x)


class ImpliesGodel(_PlainConnective):
    """1 where x <= y, and y elsewhere."""

    def _formula(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.where(x.isnan(), x.detach(), torch.where(x <= y, 1.0, y))


# These three use maximum and minimum, not clamp, for LTNtorch's half gradient at the kink.
class AndLuk(_PlainConnective):
    """The Łukasiewicz t-norm: max(x + y - 1, 0)."""

    def _formula(self, x: Tensor, y: Tensor) -> Tensor:
        return (x + y - 1).maximum(x.new_zeros(()))


class OrLuk(_PlainConnective):
    """The Łukasiewicz t-conorm: min(x + y, 1)."""

    def _formula(self, x: Tensor, y: Tensor) -> Tensor:
        return (x + y).minimum(x.new_ones(()))


class ImpliesLuk(_PlainConnective):
    """min(1 - x + y, 1)"""

    def _formula(self, x: Tensor, y: Tensor) -> Tensor:
        return (1 - x + y).minimum(x.new_ones(()))


class _ProductConnective(_Described, BinaryConnectiveOperator):
    _shown = ("stable",)
    _fused: Callable[..., Tensor]

    def __init__(self, stable: bool = True) -> None:
        self.stable = stable

    def __call__(self, x: Truth, y: Truth, stable: bool | None = None) -> Tensor:
        return self._fused(x, y, stable=self.stable if stable is None else stable, eps=eps)


class AndProd(_ProductConnective):
    """The product t-norm: see `fastfuzzy.and_prod`."""

    _fused = staticmethod(_functional.and_prod)


class OrProbSum(_ProductConnective):
    """The product t-conorm: see `fastfuzzy.or_prob_sum`."""

    _fused = staticmethod(_functional.or_prob_sum)


class ImpliesReichenbach(_ProductConnective):
    """See `fastfuzzy.implies_reichenbach`."""

    _fused = staticmethod(_functional.implies_reichenbach)


class ImpliesGoguen(_ProductConnective):
    """See `fastfuzzy.implies_goguen`."""

    _fused = staticmethod(_functional.implies_goguen)


class _Parametric(_Described, Binary):
    """What `fastfuzzy.connective` makes of a function, after a shift of each operand."""

    _shifts: tuple[str, ...]
    stable: bool

    def __init_subclass__(cls, **traced: Any) -> None:
        if traced:  # a user's subclass inherits these
            cls._shifts = traced.pop("shifts")
            made = _connective(**traced)
            cls._role, cls._parameters, cls._trace = made._role, made._parameters, made._trace
            cls._title, cls._shown = cls.__name__, (*made._parameters, "stable")

    def _meaning(self, stable: bool | None = None, is_settled: bool = False) -> Connected:
        scalars, steps, *_ = self._trace
        shift = _checks.fixed_shift(self.stable if stable is None else stable, eps)
        fields = (*Trace(scalars, steps, self._shifts, shift),)
        return Connected(connectives.traced(self._role), fields, is_settled)


class _Yager(_Parametric):
    _range = 0.05, 1e6

    def __init__(self, p: float | Tensor = 2, stable: bool = True) -> None:
        self.p, self.stable = self._checked("p", p), stable


class AndYager(_Yager, function=families.and_yager, role="and", p=2, shifts=(DOWN, DOWN)):
    """max(0, 1 - ((1 - x)^p + (1 - y)^p)^(1/p)), of hi(x) and hi(y)."""


class OrYager(_Yager, function=families.or_yager, role="or", p=2, shifts=(UP, UP)):
    """min(1, (x^p + y^p)^(1/p)), of lo(x) and lo(y)."""


class _Hamacher(_Parametric):
    _range = 0, 1e6

    def __init__(self, gamma: float | Tensor = 0, stable: bool = True) -> None:
        self.gamma, self.stable = self._checked("gamma", gamma), stable


class AndHamacher(_Hamacher, function=families.and_hamacher, role="and", gamma=0, shifts=(UP, UP)):
    """xy / (gamma + (1 - gamma)(x + y - xy)), of lo(x) and lo(y)."""


class OrHamacher(_Hamacher, function=families.or_hamacher, role="or", gamma=0, shifts=(DOWN, DOWN)):
    """1 - the Hamacher t-norm of 1 - hi(x) and 1 - hi(y)."""


class ImpliesSigmoidal(
    _Parametric,
    function=families.implies_sigmoidal,
    role="implies",
    s=9,
    shifts=(UP, DOWN),
):
    """A sigmoid of Reichenbach's implication with the slope s, which still runs from 0 to 1."""

    _range = 1e-6, 1e6

    def __init__(self, s: float | Tensor = 9, stable: bool = True) -> None:
        self.s, self.stable = self._checked("s", s), stable


class Equiv(_Described, BinaryConnectiveOperator):
    """and_op(implies_op(x, y), implies_op(y, x)): one kernel for AndProd and ImpliesReichenbach."""

    _shown = ("and_op", "implies_op")

    def __init__(self, and_op: Callable[..., Tensor], implies_op: Callable[..., Tensor]) -> None:
        self.and_op = and_op
        self.implies_op = implies_op

    def __call__(self, x: Truth, y: Truth) -> Tensor:
        both, implies = self.and_op, self.implies_op
        product = type(both) is AndProd and type(implies) is ImpliesReichenbach
        if product and both.stable == implies.stable:  # type: ignore[attr-defined]
            return _functional.equiv_prod(x, y, stable=both.stable, eps=eps)  # type: ignore[attr-defined]
        return both(implies(x, y), implies(y, x))


class _PlainAggregator(_Described, AggregationOperator):
    _family: Family

    def __call__(
        self, xs: Tensor, dim: Dim = None, keepdim: bool = False, mask: Tensor | None = None
    ) -> Tensor:
        return _without_p(self._family, xs, dim, keepdim, mask, stable=False)


def _without_p(
    family: Family, xs: Tensor, dim: Dim, keepdim: bool, mask: Tensor | None, stable: bool
) -> Tensor:
    xs = _checks.truth_tensor(xs, "xs")
    if mask is not None:
        check_mask(mask, xs)
    return _functional.aggregate(family, xs, NO_P, dim, keepdim, mask, stable, eps)


class AggregMin(_PlainAggregator):
    """The minimum. Ties share the gradient evenly, and a row whose mask is empty gives 1."""

    _family = FAMILIES["AggregMin"]


class AggregMax(_PlainAggregator):
    """The maximum. Ties share the gradient evenly, and a row whose mask is empty gives 0."""

    _family = FAMILIES["AggregMax"]


class AggregMean(_PlainAggregator):
    """The arithmetic mean."""

    _family = FAMILIES["AggregMean"]


class _Probability(_Described, AggregationOperator):
    _family: Family

    def __call__(
        self, xs: Tensor, dim: Dim = None, keepdim: bool = False, mask: Tensor | None = None
    ) -> Tensor:
        xs = _checks.truth_tensor(xs, "xs")
        if mask is not None:
            check_mask(mask, xs)
        return _functional.aggregate_as_a_formula(self._family, xs, dim, keepdim, mask)


class AggregSum(_Probability):
    """The sum, for alternatives that exclude each other. It is not cut off at 1."""

    _family = FAMILIES["AggregSum"]


class AggregProd(_Probability):
    """The product, for independent events that must all hold. That of none is 1."""

    _family = FAMILIES["AggregProd"]


class AggregProbSum(_Probability):
    """The noisy-or, 1 - prod(1 - x), for independent events of which any may hold."""

    _family = FAMILIES["AggregProbSum"]


class AggregGeometricMean(_Described, AggregationOperator):
    """exp(mean(log(lo(x)))). Minus its logarithm is the log-product "for all"."""

    _shown = ("stable",)

    def __init__(self, stable: bool = True) -> None:
        self.stable = stable

    def __call__(
        self,
        xs: Tensor,
        dim: Dim = None,
        keepdim: bool = False,
        mask: Tensor | None = None,
        stable: bool | None = None,
    ) -> Tensor:
        stable = self.stable if stable is None else stable
        return _without_p(FAMILIES["AggregGeometricMean"], xs, dim, keepdim, mask, stable)


class _PowerMean(_Described, AggregationOperator):
    _shown: tuple[str, ...] = ("p", "stable")
    _fused: Callable[..., Tensor]

    def __init__(self, p: float | Tensor = 2, stable: bool = True) -> None:
        self.p = p
        self.stable = stable

    def __call__(
        self,
        xs: Tensor,
        dim: Dim = None,
        keepdim: bool = False,
        mask: Tensor | None = None,
        p: float | Tensor | None = None,
        stable: bool | None = None,
    ) -> Tensor:
        if mask is not None:
            check_mask(mask, xs)
        p = self.p if p is None else p
        stable = self.stable if stable is None else stable
        return self._fused(xs, p, dim, keepdim, mask=mask, stable=stable, eps=eps)


class AggregPMean(_PowerMean):
    """The smooth maximum for "exists": see `fastfuzzy.pmean`."""

    _fused = staticmethod(_functional.pmean)


class AggregPMeanError(_PowerMean):
    """The smooth minimum for "for all": see `fastfuzzy.pmean_error`."""

    _fused = staticmethod(_functional.pmean_error)


def _stacked_truths(closed_formulas: Sequence[Tensor | LTNObject | HasValue]) -> Tensor:
    values = [f.value if isinstance(f, (LTNObject, HasValue)) else f for f in closed_formulas]
    if not all(isinstance(value, Tensor) for value in values):
        found = [type(formula).__name__ for formula in closed_formulas]
        raise TypeError(f"SatAgg takes formulas, tensors and LTNObjects, but got {found}")
    if not values or any(value.dim() for value in values):
        shapes = [tuple(value.shape) for value in values]
        raise ValueError(f"SatAgg takes one or more scalars, but got the shapes {shapes}")
    return torch.stack(values)


class SatAgg(_Described):
    """Aggregates closed formulas, scalar tensors or LTNObjects into one truth value."""

    _shown = ("agg_op",)

    def __init__(self, agg_op: AggregationOperator = AggregPMeanError(p=2)) -> None:  # noqa: B008
        if not isinstance(agg_op, AggregationOperator):
            raise TypeError(f"agg_op must be an AggregationOperator, not {type(agg_op).__name__}")
        self.agg_op = agg_op

    def __call__(self, *closed_formulas: Tensor | LTNObject | HasValue) -> Tensor:
        stacked = _stacked_truths(closed_formulas)
        check_values(stacked)
        return self.agg_op(stacked, dim=0)
