"""Runs a function once on stand-ins, and writes the operations that it makes as steps of ops."""

import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

from fastfuzzy._ir.ops import OPS
from fastfuzzy._logic.connectives import Trace

MAX_STEPS = 128
_ADVICE = "A connective is elementwise torch arithmetic on its operands and its parameters"


class _Value(int):
    """The place of an operand, a parameter or a step, as against a number of the user's."""


class _Steps:
    def __init__(self, inputs: int) -> None:
        self.steps: list[tuple[Any, ...]] = []
        self._inputs = inputs

    def __call__(self, op: str, *operands: Any) -> _Value:
        """The op's arguments, which may be numbers, and then its parameters."""
        arity = len(OPS[op].partials)
        arguments = tuple([int(self.value(each)) for each in operands[:arity]])
        self.steps.append((op, arguments, operands[arity:]))
        return _Value(self._inputs + len(self.steps) - 1)

    def value(self, given: Any) -> _Value:
        if isinstance(given, _Value):
            return given
        if not isinstance(given, (int, float)) or not math.isfinite(given):
            raise TypeError(f"a connective cannot compute with {given!r}. Its numbers are finite")
        return self("constant", float(given))

    def less(self, x: Any, y: Any) -> _Value:
        if type(x) is not _Value and x == 1:  # a falsity then keeps its digits
            return self("not", y)
        return self("add", x, self("multiply", y, -1))

    def is_above(self, x: Any, y: Any, tie: float = 0.0) -> _Value:
        return self("gate", 1, x, y, tie, 1)

    def clamped(self, x: Any, low: Any, high: Any) -> _Value:
        x = x if low is None else self("select", self.is_above(x, low, 1.0), x, low)
        return x if high is None else self("select", self.is_above(high, x, 1.0), x, high)


def _log1p(s: _Steps, x: Any) -> _Value:
    return s("log_of_pair", s("add", x, 1), s("multiply", x, -1), 0.0)


def _equal(s: _Steps, x: Any, y: Any) -> _Value:
    return s("multiply", s.is_above(x, y, 1.0), s.is_above(y, x, 1.0))


# By the names of torch's functions and methods, and of Python's operators. Keywords are torch's.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda s, x, other: s("add", x, other),
    "sub subtract": lambda s, x, other: s.less(x, other),
    "mul multiply and_ logical_and": lambda s, x, other: s("multiply", x, other),
    "truediv div divide true_divide": lambda s, x, other: s("divide", x, other),
    "neg negative": lambda s, x: s("multiply", x, -1),
    "reciprocal": lambda s, x: s("divide", 1, x),
    "pow": lambda s, x, exponent: s("pow", x, exponent, 0),
    "square": lambda s, x: s("multiply", x, x),
    "sqrt": lambda s, x: s("pow", x, 0.5, 0),
    "rsqrt": lambda s, x: s("pow", x, -0.5, 0),
    "exp": lambda s, x: s("exp", x),
    "expm1": lambda s, x: s("multiply", s("not_exp", x), -1),
    "log": lambda s, x: s("log", x, 0.0),
    "log1p": _log1p,
    "sigmoid expit": lambda s, x: s("sigmoid", x, 1),
    "log_sigmoid": lambda s, x: s("log_sigmoid", x, 1),
    "softplus": lambda s, x: s("multiply", s("log_sigmoid", x, -1), -1),
    "tanh": lambda s, x: s("add", s("multiply", s("sigmoid", s("multiply", x, 2), 1), 2), -1),
    "abs": lambda s, x: s("multiply", x, s.less(s.is_above(x, 0), s.is_above(0, x))),
    "relu": lambda s, x, inplace=False: s("select", s.is_above(x, 0), x, 0),
    "minimum min": lambda s, x, other: s("minimum", x, other, other, x),
    "maximum max": lambda s, x, other: s("maximum", x, other, x, other),
    "clamp clip": lambda s, x, min=None, max=None: s.clamped(x, min, max),
    "clamp_min": lambda s, x, min: s.clamped(x, min, None),
    "clamp_max": lambda s, x, max: s.clamped(x, None, max),
    "where": lambda s, condition, input, other: s("select", condition, input, other),
    "gt": lambda s, x, other: s.is_above(x, other),
    "ge": lambda s, x, other: s.is_above(x, other, 1.0),
    "lt": lambda s, x, other: s.is_above(other, x),
    "le": lambda s, x, other: s.is_above(other, x, 1.0),
    "eq": _equal,
    "ne": lambda s, x, other: s("not", _equal(s, x, other)),
    "or_ logical_or": lambda s, x, other: s("select", x, 1, other),
    "invert logical_not": lambda s, x: s("not", x),
    "zeros_like": lambda s, x: s.value(0),
    "ones_like": lambda s, x: s.value(1),
    "full_like": lambda s, x, fill_value: s.value(fill_value),
    "detach": lambda s, x: s("detach", x),
    "float double clone": lambda s, x: x,
    "type_as": lambda s, x, other: x,
}
_BY_NAME = {name: write for names, write in _OPERATIONS.items() for name in names.split()}


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"{what} cannot be traced. {_ADVICE}")


class _Proxy(fx.Proxy):
    def __bool__(self) -> NoReturn:
        _refuse("`if`, `and`, `or`, `min` or `max` on a truth value (use torch.where and its kin)")

    def __float__(self) -> NoReturn:
        _refuse("turning a value into a Python number, as `float` and `math` do,")

    def __len__(self) -> NoReturn:
        _refuse("`len`")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            _refuse("NumPy")
        return super().__getattr__(name)

    def _in_place(self, _: Any) -> NoReturn:
        _refuse("a write in place (for `w += u`, write `w = w + u`)")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = _in_place


class _Tracer(GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> _Proxy:
        return _Proxy(node, self)

    def create_arg(self, given: Any) -> Any:
        if isinstance(given, Real) and not isinstance(given, int):  # NumPy's too
            return float(given)
        if not isinstance(given, Tensor):
            return super().create_arg(given)
        if given.requires_grad or given.dim():
            _refuse("a tensor that is neither an operand, a parameter nor a constant scalar")
        return given.item()


def trace(function: Callable[..., Any], operands: int, parameters: Sequence[str]) -> Trace:
    """The function is given the operands by position, and the parameters by name."""
    tracer, count = _Tracer(fx.Graph()), operands + len(parameters)
    inputs = [tracer.proxy(tracer.graph.placeholder(f"input{n}")) for n in range(count)]
    result = function(*inputs[:operands], **dict(zip(parameters, inputs[operands:], strict=True)))
    if not isinstance(result, fx.Proxy):
        raise TypeError(
            f"a connective must return what it computes from its operands, not {result!r}"
        )
    steps, values = _Steps(count), {each.node: _Value(n) for n, each in enumerate(inputs)}
    last = result.node  # an attribute gets its node only now
    for node in [*tracer.graph.nodes][count:]:
        arguments, options = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = _written(steps, node, arguments, options)
    if len(steps.steps) > MAX_STEPS:
        raise ValueError(f"a connective may have {MAX_STEPS} steps, not {len(steps.steps)}")
    if values[last] != count + len(steps.steps) - 1:  # the last step is the result
        steps("multiply", values[last], 1)
    return Trace(len(parameters), tuple(steps.steps))


def _written(steps: _Steps, node: fx.Node, arguments: Any, options: Any) -> _Value:
    name = node.target if isinstance(node.target, str) else node.target.__name__
    name = str(arguments[1]) if name == "getattr" else name.removeprefix("special_")
    home = getattr(node.target, "__module__", None) or "torch"
    is_known = name in _BY_NAME and node.target is not getattr
    if not (is_known and home.split(".")[0] in ("torch", "_operator")):
        _refuse(f"the operation {name!r}")
    if node.op == "call_method" and name == "where":  # its condition comes second
        arguments = (*arguments[1:2], arguments[0], *arguments[2:])
    is_a_reduction = name in ("min", "max") and type(arguments[-1]) is int
    if is_a_reduction or options.get("inplace") or not _takes(name, arguments, options):
        _refuse(f"{name!r} with these arguments")
    return _BY_NAME[name](steps, *arguments, **options)


def _takes(name: str, arguments: Any, options: Any) -> bool:
    try:
        inspect.signature(_BY_NAME[name]).bind(None, *arguments, **options)
    except TypeError:
        return False
    return True
