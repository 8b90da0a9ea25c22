"""The table of ops: each one's value in plain PyTorch, and its hand-written partial derivatives.

A partial is written in ops of this same table, so a gradient is a program, to any order. Autograd
differentiates the values without looking at the partials, which lets each check the other.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._ir.program import Value

if TYPE_CHECKING:
    from fastfuzzy._ir.builder import Builder


class Op(NamedTuple):
    """`value` is given the arguments and then the parameters.

    There is a partial for each argument, or None where no gradient flows. It is given a builder,
    the gradient g of the op's result, that result, the arguments and the parameters, and returns g
    times the derivative.
    """

    value: Callable[..., Any] | None  # None for a source, which the caller supplies
    partials: tuple[Callable[..., Value] | None, ...] = ()
    parameters: tuple[str, ...] = ()
    dual: str | None = None  # 1 - op(u, v) = dual(1 - u, 1 - v)
    reads_complements: bool = False  # `value` is also given 1 - each argument


def lo(u: Tensor, eps: float) -> Tensor:
    return (1 - eps) * u + eps


def divisor(m: Any) -> Any:
    """A row's scale m is taken as 1 while every term is 0."""
    return torch.where(m == 0, 1.0, m) if isinstance(m, Tensor) else m or 1.0


def _disjunction(u: Tensor, v: Tensor, not_u: Tensor, not_v: Tensor, eps: float) -> Tensor:
    high_u, high_v = (1 - eps) * u.detach(), (1 - eps) * v.detach()
    # Autograd would get each derivative as 1 - hi(other), which cancels near 1.
    falsity = lo(not_u, eps) * lo(not_v, eps)
    return high_u + (1 - high_u) * high_v + (falsity.detach() - falsity)


def _select(condition: Tensor | float, chosen: Any, otherwise: Any) -> Any:
    if isinstance(condition, Tensor):
        return torch.where(condition != 0, chosen, otherwise)
    taken, other = (chosen, otherwise) if condition else (otherwise, chosen)
    is_only_a_number = isinstance(other, Tensor) and not isinstance(taken, Tensor)
    return torch.full_like(other, taken) if is_only_a_number else taken


def _log_ratio(u: Tensor, m: Tensor, eps: float) -> Tensor:
    t = lo(u, eps)
    return torch.where(t == 0, 1.0, t / divisor(m)).log()


def _log_ratio_by_u(b: "Builder", g: Value, _: Value, u: Value, m: Value, eps: float) -> Value:
    t = b("lo", u, eps)
    return b.unless_zero(t, b("divide", b.scaled(g, 1 - eps), b.divisor(t)))


def _power_by_u(
    b: "Builder", g: Value, _: Value, w: Value, u: Value, m: Value, p: Value, eps: float, order: int
) -> Value:
    exponent = b("add", p, b("constant", -order))
    factor = b("divide", b("multiply", w, b.scaled(exponent, 1 - eps)), b.divisor(m))
    # The power 0 is flat even at 0, where the power -1 is infinite.
    return b.unless_zero(exponent, b("power", b("multiply", g, factor), u, m, p, eps, order + 1))


def _power_by_p(
    b: "Builder", g: Value, power: Value, w: Value, u: Value, m: Value, p: Value, eps: float, _: int
) -> Value:
    return b("multiply", b("multiply", g, power), b("log_ratio", u, m, eps))


def _weight_by_s(
    b: "Builder", g: Value, weight: Value, w: Value, s: Value, n: Value, p: Value, *_: float
) -> Value:
    exponent = b("add", b("divide", b("constant", 1), p), b("constant", -1))
    return b("multiply", g, b("divide", b("multiply", weight, exponent), b.divisor(s)))


def _weight_by_p(
    b: "Builder", g: Value, weight: Value, w: Value, s: Value, n: Value, p: Value, *_: float
) -> Value:
    log_root = b("divide", b("log_ratio", s, n, 0.0), p)
    return b("multiply", g, b.negative(b("divide", b("multiply", weight, log_root), p)))


OPS = {
    "load": Op(None, parameters=("input", "plane")),
    "constant": Op(None, parameters=("number",)),
    "p": Op(None),
    # Truth values
    "not": Op(lambda u: 1 - u, (lambda b, g, *_: b.negative(g),)),
    "lo": Op(lo, (lambda b, g, _, u, eps: b.scaled(g, 1 - eps),), ("eps",)),
    "and": Op(
        lambda u, v, eps: lo(u, eps) * lo(v, eps),
        (
            lambda b, g, _, u, v, eps: b("pull", g, v, eps, 1),
            lambda b, g, _, u, v, eps: b("pull", g, u, eps, 1),
        ),
        ("eps",),
        dual="or",
    ),
    "or": Op(
        _disjunction,
        (
            lambda b, g, _, u, v, eps: b("pull", g, b.complement(v), eps, 1),
            lambda b, g, _, u, v, eps: b("pull", g, b.complement(u), eps, 1),
        ),
        ("eps",),
        dual="and",
        reads_complements=True,
    ),
    # The gradient w, pulled back through an `and` whose other argument is u.
    "pull": Op(
        lambda w, u, eps, sign: w * (sign * (1 - eps) * lo(u, eps)),
        (
            lambda b, g, _, w, u, eps, sign: b("pull", g, u, eps, sign),
            lambda b, g, _, w, u, eps, sign: b.scaled(b("multiply", g, w), sign * (1 - eps) ** 2),
        ),
        ("eps", "sign"),
    ),
    # A power mean's derivative is a `weight` for the row, times a `power` of the term.
    "weight": Op(
        lambda w, s, n, p, eps, sign: w * (sign * (1 - eps)) * (s / n) ** (1 / p - 1) / n,
        (lambda b, g, _, w, *rest: b("weight", g, *rest), _weight_by_s, None, _weight_by_p),
        ("eps", "sign"),
    ),
    "power": Op(
        lambda w, u, m, p, eps, order: w * (lo(u, eps) / divisor(m)) ** (p - order),
        (lambda b, g, _, w, *rest: b("power", g, *rest), _power_by_u, None, _power_by_p),
        ("eps", "order"),
    ),
    # log(lo(u) / m), and 0 where lo(u) is 0.
    "log_ratio": Op(_log_ratio, (_log_ratio_by_u, None), ("eps",)),
    # Arithmetic
    "add": Op(lambda x, y: x + y, (lambda b, g, *_: g, lambda b, g, *_: g)),
    "multiply": Op(
        lambda x, y: x * y,
        (lambda b, g, _, x, y: b("multiply", g, y), lambda b, g, _, x, y: b("multiply", g, x)),
    ),
    "divide": Op(
        lambda x, y: x / y,
        (
            lambda b, g, _, x, y: b("divide", g, y),
            lambda b, g, quotient, x, y: b.negative(b("multiply", b("divide", g, y), quotient)),
        ),
    ),
    # 0 where x <= y, and 1 elsewhere: at a NaN too.
    "exceeds": Op(lambda x, y: (~(x <= y)).to(x.dtype), (None, None)),
    "select": Op(
        _select,
        (
            None,
            lambda b, g, _, condition, x, y: b("select", condition, g, b("constant", 0)),
            lambda b, g, _, condition, x, y: b("select", condition, b("constant", 0), g),
        ),
    ),
}
