"""The fused operators as functions.

With `stable=True`, lo(u) = (1 - eps) u + eps moves a truth value off 0 and hi(u) = (1 - eps) u
moves it off 1, which keeps gradients finite and alive. With `stable=False` both are the identity.
"""

from torch import Tensor

from fastfuzzy import _checks, _dispatch
from fastfuzzy._backends.interface import Connective, Kind
from fastfuzzy._checks import Dim

Truth = Tensor | float


def pmean(
    x: Tensor,
    p: float | Tensor = 2,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    mask: Tensor | None = None,
    stable: bool = True,
    eps: float = 1e-4,
) -> Tensor:
    """The smooth maximum for "exists": mean(lo(x)^p)^(1/p) over `dim`.

    Only places where the bool `mask` is True count; it may broadcast. A row with none gives NaN.
    """
    return _dispatch.public_pmean(False, x, p, dim, keepdim, mask, stable, eps)


def pmean_error(
    x: Tensor,
    p: float | Tensor = 2,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    mask: Tensor | None = None,
    stable: bool = True,
    eps: float = 1e-4,
) -> Tensor:
    """The smooth minimum for "for all": 1 - mean((1 - hi(x))^p)^(1/p). Arguments as in `pmean`."""
    return _dispatch.public_pmean(True, x, p, dim, keepdim, mask, stable, eps)


def _connective(kind: Kind, x: Truth, y: Truth, stable: bool, eps: float) -> Tensor:
    left, right = _checks.checked_operands(x, y)
    return _dispatch.connective(left, right, Connective(kind, _checks.shift(stable, eps)))


def and_prod(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The product t-norm: lo(x) lo(y)."""
    return _connective(Kind.AND, x, y, stable, eps)


def or_prob_sum(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The product t-conorm: hi(x) + hi(y) - hi(x) hi(y)."""
    return _connective(Kind.OR, x, y, stable, eps)


def implies_reichenbach(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The Reichenbach implication: 1 - lo(x) + lo(x) hi(y)."""
    return _connective(Kind.REICHENBACH, x, y, stable, eps)


def implies_goguen(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The Goguen implication: 1 where lo(x) <= y, and y / lo(x) elsewhere."""
    return _connective(Kind.GOGUEN, x, y, stable, eps)


def equiv_prod(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The product t-norm of the Reichenbach implications in both directions."""
    return _connective(Kind.EQUIV, x, y, stable, eps)


def backend_for(x: Tensor) -> str:
    """The name of the back end that would serve this tensor here and now."""
    return _dispatch.choose(_checks.truth_tensor(x, "x"))[0]
