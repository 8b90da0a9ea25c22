"""The table of ops: each one's value in plain PyTorch, and its hand-written partial derivatives.

A partial is written in ops of this same table, so a gradient is a program, to any order. Autograd
differentiates the values without looking at the partials, which lets each check the other.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastfuzzy._ir import logarithms

Value = int  # the number of the step that computes it


class Writer(Protocol):
    """As much of a `Builder` as the named partials need."""

    def __call__(self, op: str, *operands: Any) -> Value: ...
    def scaled(self, value: Value, factor: float) -> Value: ...
    def negative(self, value: Value) -> Value: ...
    def unless_zero(self, condition: Value, value: Value) -> Value: ...
    def divisor(self, value: Value) -> Value: ...


@dataclasses.dataclass(frozen=True)
class Op:
    """`value` is given the arguments and then the parameters.

    There is a partial for each argument, or None where no gradient flows. It is given a builder,
    the gradient g of the op's result, that result, the arguments and the parameters, and returns g
    times the derivative. `complement` is given the builder, the arguments and the parameters, and
    returns 1 - the result, where that can be had more exactly than by subtraction.
    """

    value: Callable[..., Any] | None  # None for a source, which the caller supplies
    partials: tuple[Callable[..., Value] | None, ...] = ()
    parameters: tuple[str, ...] = ()
    complement: Callable[..., Value] | None = None
    reads_complements: bool = False  # `value` is also given 1 - each argument
    # Whether ties among its arguments matter. Forward and backward must then round them alike.
    compares: bool = dataclasses.field(kw_only=True)


def lo(u: Tensor, eps: float) -> Tensor:
    return (1 - eps) * u + eps


def divisor(m: Any) -> Any:
    """A row's scale m is taken as 1 while every term is 0."""
    return torch.where(m == 0, 1.0, m) if isinstance(m, Tensor) else m or 1.0


def _disjunction(u: Tensor, v: Tensor, not_u: Tensor, not_v: Tensor, eps: float) -> Tensor:
    # Sorted, so that swapped operands tie.
    larger, smaller = (1 - eps) * u.maximum(v).detach(), (1 - eps) * u.minimum(v).detach()
    # Autograd would get each derivative as 1 - hi(other), which cancels near 1.
    falsity = lo(not_u, eps) * lo(not_v, eps)
    return larger + (1 - larger) * smaller + (falsity.detach() - falsity)


def _select(condition: Tensor | float, chosen: Any, otherwise: Any) -> Any:
    if isinstance(condition, Tensor):
        return torch.where(condition != 0, chosen, otherwise)
    taken, other = (chosen, otherwise) if condition else (otherwise, chosen)
    is_only_a_number = isinstance(other, Tensor) and not isinstance(taken, Tensor)
    return torch.full_like(other, taken) if is_only_a_number else taken


def _dual(op: str) -> Callable[..., Value]:
    return lambda b, u, v, eps: b(op, b.complement(u), b.complement(v), eps)


def _extremum(choose: Callable[..., Tensor], dual: str) -> Op:
    """Of x and y. The gradient goes to x where its claim is the larger, and is halved at a tie.

    The claims stay the same where x and y become falsities, which rounding can make tie.
    """

    def value(x: Tensor, y: Tensor, x_claim: Tensor, y_claim: Tensor) -> Tensor:
        winner = torch.where(x_claim > y_claim, x, torch.where(x_claim < y_claim, y, (x + y) / 2))
        winner = torch.where(winner.isinf(), 0.0, winner)
        return choose(x, y).detach() + (winner - winner.detach())

    return Op(
        value,
        (
            lambda b, g, _, x, y, *claims: b("gate", g, *claims, 0.5, 1),
            lambda b, g, _, x, y, *claims: b("gate", g, *claims[::-1], 0.5, 1),
            None,
            None,
        ),
        complement=lambda b, x, y, *claims: b(dual, b.complement(x), b.complement(y), *claims),
        compares=True,
    )


def _gate(w: Any, x: Any, y: Any, tie: float, sign: int) -> Any:
    if not (isinstance(x, Tensor) or isinstance(y, Tensor)):
        return sign * (0.0 if x < y else tie if x == y else 1.0) * w
    return sign * torch.where(x < y, 0.0, torch.where(x == y, tie * w, w))


def _residuum(u: Tensor, v: Tensor | float, otherwise: Tensor | float, held: float) -> Tensor:
    undecided = torch.full_like(u, torch.nan)
    return torch.where(u <= v, held, torch.where(u > v, otherwise, undecided))


def _over_premise(w: Tensor, u: Tensor, v: Tensor, eps: float, held: float) -> Tensor:
    premise = lo(u, eps)
    holds = premise <= v
    # The quotient that is not taken must stay finite, or its zero gradient would turn to NaN.
    return torch.where(holds, held, w / torch.where(holds, 1.0, premise))


def _goguen(u: Tensor, v: Tensor, eps: float, is_falsity: int) -> Tensor:
    if is_falsity:
        excess = (u - v) + eps * (1 - u)  # lo(u) - v, which rounding may take below 0
        return _over_premise(excess - excess.detach().clamp_max(0), u, v, eps, 0.0)
    return _over_premise(v, u, v, eps, 1.0)


def _goguen_by_u(
    b: Writer, g: Value, result: Value, u: Value, v: Value, eps: float, is_falsity: int
) -> Value:
    by_v = b("goguen_pull", g, u, v, eps, -1 if is_falsity else 1)
    return b("pull", by_v, b("not", result) if is_falsity else result, 0.0, eps - 1)


def _log(u: Tensor, eps: float) -> Tensor:
    t = lo(u, eps)
    return torch.where(t == 0, -torch.inf, torch.where(t == 0, 1.0, t).log())


def _log_by_u(b: Writer, g: Value, _: Value, u: Value, eps: float) -> Value:
    if eps:
        return b("divide", b.scaled(g, 1 - eps), b("lo", u, eps))
    return b.unless_zero(u, b("divide", g, b.divisor(u)))


def _log_of_pair(u: Tensor, v: Tensor, eps: float) -> Tensor:
    return torch.where(u > v, ((eps - 1) * torch.where(u > v, v, 0.0)).log1p(), _log(u, eps))


def _sigmoid(z: Tensor, side: int) -> Tensor:
    # Autograd would get the derivative from 1 - sigmoid, which is 0 from a logit of 17 on.
    return logsigmoid(side * z).exp()


def _pow(x: Tensor, y: Tensor, order: int) -> Tensor:
    exponent = y - order
    is_steep = (x == 0) & (exponent < 1)
    at_zero = torch.where(exponent == 0, 1.0, (exponent > 0).to(x.dtype).reciprocal() - 1)
    at_zero = torch.where(at_zero.isinf(), 0.0, at_zero) if order else at_zero
    return torch.where(is_steep, at_zero, torch.where(is_steep, 1.0, x) ** exponent)


def _pow_by_x(b: Writer, g: Value, _: Value, x: Value, y: Value, order: int) -> Value:
    exponent = b("add", y, b("constant", -order)) if order else y
    return b("multiply", b("multiply", g, exponent), b("pow", x, y, order + 1))


def _pow_by_y(b: Writer, g: Value, power: Value, x: Value, *_: Any) -> Value:
    return b("multiply", b("multiply", g, power), b("log_ratio", x, b("constant", 1), 0.0))


def _scale_by_factor(b: Writer, g: Value, _: Value, x: Value, _factor: Value) -> Value:
    zero = b("constant", 0)
    is_infinite = b("multiply", b("detach", x), zero)  # NaN there, which is not 0
    return b("multiply", g, b("select", is_infinite, zero, x))


def _by_share(b: Writer, g: Value, part: Value, whole: Value) -> Value:
    return b("multiply", g, b("ratio", part, whole))


def _log_ratio(u: Tensor, m: Tensor, eps: float) -> Tensor:
    t = lo(u, eps)
    return torch.where(t == 0, 1.0, t / divisor(m)).log()


def _log_ratio_by_u(b: Writer, g: Value, _: Value, u: Value, m: Value, eps: float) -> Value:
    t = b("lo", u, eps)
    return b.unless_zero(t, b("divide", b.scaled(g, 1 - eps), b.divisor(t)))


def _power_by_u(
    b: Writer, g: Value, _: Value, w: Value, u: Value, m: Value, p: Value, eps: float, order: int
) -> Value:
    exponent = b("add", p, b("constant", -order))
    factor = b("divide", b("multiply", w, b.scaled(exponent, 1 - eps)), b.divisor(m))
    # The power 0 is flat even at 0, where the power -1 is infinite.
    return b.unless_zero(exponent, b("power", b("multiply", g, factor), u, m, p, eps, order + 1))


def _power_by_p(
    b: Writer, g: Value, power: Value, w: Value, u: Value, m: Value, p: Value, eps: float, _: int
) -> Value:
    return b("multiply", b("multiply", g, power), b("log_ratio", u, m, eps))


def _weight_by_s(
    b: Writer, g: Value, weight: Value, w: Value, s: Value, n: Value, p: Value, *_: float
) -> Value:
    exponent = b("add", b("divide", b("constant", 1), p), b("constant", -1))
    return b("multiply", g, b("divide", b("multiply", weight, exponent), b.divisor(s)))


def _weight_by_p(
    b: Writer, g: Value, weight: Value, w: Value, s: Value, n: Value, p: Value, *_: float
) -> Value:
    log_root = b("divide", b("log_ratio", s, n, 0.0), p)
    return b("multiply", g, b.negative(b("divide", b("multiply", weight, log_root), p)))


OPS = {
    "load": Op(None, parameters=("input", "plane"), compares=False),
    "constant": Op(None, parameters=("number",), compares=False),
    "p": Op(None, compares=False),
    "holds": Op(None, parameters=("condition",), compares=False),  # 1 or 0
    # Truth values
    "not": Op(lambda u: 1 - u, (lambda b, g, *_: b.negative(g),), compares=False),
    "lo": Op(lo, (lambda b, g, _, u, eps: b.scaled(g, 1 - eps),), ("eps",), compares=False),
    "and": Op(
        lambda u, v, eps: lo(u, eps) * lo(v, eps),
        (
            lambda b, g, _, u, v, eps: b("pull", g, v, eps, 1),
            lambda b, g, _, u, v, eps: b("pull", g, u, eps, 1),
        ),
        ("eps",),
        _dual("or"),
        compares=False,
    ),
    "or": Op(
        _disjunction,
        (
            lambda b, g, _, u, v, eps: b("pull", g, b.complement(v), eps, 1),
            lambda b, g, _, u, v, eps: b("pull", g, b.complement(u), eps, 1),
        ),
        ("eps",),
        _dual("and"),
        reads_complements=True,
        compares=False,
    ),
    # The gradient w, pulled back through an `and` whose other argument is u.
    "pull": Op(
        lambda w, u, eps, sign: w * (sign * (1 - eps) * lo(u, eps)),
        (
            lambda b, g, _, w, u, eps, sign: b("pull", g, u, eps, sign),
            lambda b, g, _, w, u, eps, sign: b.scaled(b("multiply", g, w), sign * (1 - eps) ** 2),
        ),
        ("eps", "sign"),
        compares=False,
    ),
    "minimum": _extremum(torch.minimum, "maximum"),
    "maximum": _extremum(torch.maximum, "minimum"),
    # `held` where u <= v, and the third argument where u > v.
    "residuum": Op(
        _residuum,
        (None, None, lambda b, g, _, u, v, *rest: b("gate", g, u, v, 0.0, 1)),
        ("held",),
        lambda b, u, v, otherwise, held: b("residuum", u, v, b.complement(otherwise), 1 - held),
        compares=True,
    ),
    # The gradient w where x > y, the share `tie` of it where they are equal, and else 0.
    "gate": Op(
        _gate,
        (lambda b, g, _, w, *rest: b("gate", g, *rest), None, None),
        ("tie", "sign"),
        compares=True,
    ),
    # These two round exactly as the classes do, and so meet their kinks at the same points.
    "and_luk": Op(
        lambda u, v: (u + v - 1).maximum(u.new_zeros(())),
        (lambda b, g, _, u, v: b("sum_gate", g, u, v, 1, 1),) * 2,
        compares=True,
    ),
    "or_luk": Op(
        lambda u, v: (u + v).minimum(u.new_ones(())),
        (lambda b, g, _, u, v: b("sum_gate", g, u, v, -1, 1),) * 2,
        compares=True,
    ),
    # The gradient w where u + v is on this side of 1, half of it at 1, and else 0.
    "sum_gate": Op(
        lambda w, u, v, side, sign: _gate(w, side * (u + v), side, 0.5, sign),
        (lambda b, g, _, w, *rest: b("sum_gate", g, *rest), None, None),
        ("side", "sign"),
        compares=True,
    ),
    "goguen": Op(
        _goguen,
        (
            _goguen_by_u,
            lambda b, g, _, u, v, eps, flag: b("goguen_pull", g, u, v, eps, -1 if flag else 1),
        ),
        ("eps", "is_falsity"),
        lambda b, u, v, eps, is_falsity: b("goguen", u, v, eps, 1 - is_falsity),
        compares=False,
    ),
    # The gradient w, pulled back to the conclusion v of Goguen's implication.
    "goguen_pull": Op(
        lambda w, u, v, eps, sign: _over_premise(sign * w, u, v, eps, 0.0),
        (
            lambda b, g, _, w, *rest: b("goguen_pull", g, *rest),
            lambda b, g, result, w, u, v, eps, _: b(
                "goguen_pull", b("multiply", g, result), u, v, eps, eps - 1
            ),
            None,
        ),
        ("eps", "sign"),
        compares=False,
    ),
    # Logits. A side of -1 gives the falsity.
    "sigmoid": Op(
        _sigmoid,
        (
            lambda b, g, own, z, side: b(
                "pull", b("multiply", g, own), b.complement(own), 0.0, side
            ),
        ),
        ("side",),
        lambda b, z, side: b("sigmoid", z, -side),
        compares=False,
    ),
    "log_sigmoid": Op(
        lambda z, side: logsigmoid(side * z),
        (lambda b, g, _, z, side: b("pull", g, b("sigmoid", z, -side), 0.0, side),),
        ("side",),
        compares=False,
    ),
    # log(lo(u)). It passes no gradient where that is minus infinity.
    "log": Op(_log, (_log_by_u,), ("eps",), compares=False),
    # The same, given also v = 1 - u. It reads the smaller of the two, which has more digits.
    "log_of_pair": Op(
        _log_of_pair,
        (
            lambda b, g, own, u, v, eps: b("gate", _log_by_u(b, g, own, u, eps), v, u, 1.0, 1),
            lambda b, g, own, u, v, eps: b(
                "gate", _log_by_u(b, g, own, b("not", v), eps), u, v, 0.0, -1
            ),
        ),
        ("eps",),
        compares=False,
    ),
    "exp": Op(
        torch.exp,
        (lambda b, g, result, x: b("multiply", g, result),),
        complement=lambda b, x: b("not_exp", x),
        compares=False,
    ),
    "not_exp": Op(
        logarithms.not_exp,
        (lambda b, g, _, x: b("pull", g, b("exp", x), 0.0, -1),),
        complement=lambda b, x: b("exp", x),
        compares=False,
    ),
    # Logarithms of truths. These are log(u + v), log(u + v - uv) and log(1 - u).
    "log_add": Op(
        logarithms.log_add,
        (
            lambda b, g, own, x, y: _by_share(b, g, x, own),
            lambda b, g, own, x, y: _by_share(b, g, y, own),
        ),
        compares=False,
    ),
    "log_or": Op(
        logarithms.log_or,
        (
            lambda b, g, own, x, y: b("multiply", _by_share(b, g, x, own), b("not_exp", y)),
            lambda b, g, own, x, y: b("multiply", _by_share(b, g, y, own), b("not_exp", x)),
        ),
        compares=False,
    ),
    "log_not": Op(
        logarithms.log_not,
        (lambda b, g, own, x: b.negative(_by_share(b, g, x, own)),),
        compares=False,
    ),
    # exp(x - y). It is 0 where y is infinite, and never overflows.
    "ratio": Op(
        logarithms.ratio,
        (
            lambda b, g, own, x, y: b("multiply", g, own),
            lambda b, g, own, x, y: b.negative(b("multiply", g, own)),
        ),
        compares=False,
    ),
    # A logarithm times a factor, whose gradient leaves out an infinite logarithm.
    "scale": Op(
        logarithms.scale,
        (lambda b, g, _, x, factor: b("multiply", g, factor), _scale_by_factor),
        compares=False,
    ),
    # A power mean's derivative is a `weight` for the row, times a `power` of the term.
    "weight": Op(
        lambda w, s, n, p, eps, sign: w * (sign * (1 - eps)) * (s / n) ** (1 / p - 1) / n,
        (lambda b, g, _, w, *rest: b("weight", g, *rest), _weight_by_s, None, _weight_by_p),
        ("eps", "sign"),
        compares=False,
    ),
    "power": Op(
        lambda w, u, m, p, eps, order: w * (lo(u, eps) / divisor(m)) ** (p - order),
        (lambda b, g, _, w, *rest: b("power", g, *rest), _power_by_u, None, _power_by_p),
        ("eps", "order"),
        compares=False,
    ),
    # log(lo(u) / m), and 0 where lo(u) is 0.
    "log_ratio": Op(_log_ratio, (_log_ratio_by_u, None), ("eps",), compares=False),
    # Arithmetic
    # Kernels see just its argument. Torch 2.11 cannot compile `Tensor.detach` as a field.
    "detach": Op(lambda x: x.detach(), (None,), compares=False),
    "add": Op(lambda x, y: x + y, (lambda b, g, *_: g, lambda b, g, *_: g), compares=False),
    "multiply": Op(
        lambda x, y: x * y,
        (lambda b, g, _, x, y: b("multiply", g, y), lambda b, g, _, x, y: b("multiply", g, x)),
        compares=False,
    ),
    "divide": Op(
        lambda x, y: x / y,
        (
            lambda b, g, _, x, y: b("divide", g, y),
            lambda b, g, quotient, x, y: b.negative(b("multiply", b("divide", g, y), quotient)),
        ),
        compares=False,
    ),
    # x to the power y - order. As a derivative, with an order, it is 0 where it has a pole at 0.
    "pow": Op(_pow, (_pow_by_x, _pow_by_y), ("order",), compares=False),
    "select": Op(
        _select,
        (
            None,
            lambda b, g, _, condition, x, y: b("select", condition, g, b("constant", 0)),
            lambda b, g, _, condition, x, y: b("select", condition, b("constant", 0), g),
        ),
        complement=lambda b, condition, x, y: b(
            "select", condition, b.complement(x), b.complement(y)
        ),
        compares=False,
    ),
}
