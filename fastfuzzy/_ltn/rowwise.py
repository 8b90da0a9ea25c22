"""The torch functions that treat each row of a batch alone, and the calls in which they do.

A function that is not listed here gets all the rows, so leaving one out costs only time.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Kind(enum.Enum):
    LAYOUT = enum.auto()  # reads no values
    VIEW = enum.auto()  # reads no values, and shares its first argument's memory
    BROADCASTING = enum.auto()  # element by element, over all its tensors
    JOINING = enum.auto()  # all its tensors have the rows
    MAPPING = enum.auto()  # only its first argument has the rows
    BATCH_NORM = enum.auto()  # its statistics are the same if every row repeats equally often


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def rank(self) -> int:
        first = self.args[0]
        return (first if isinstance(first, Tensor) else first[0]).dim()


Condition = Callable[[Call], bool]


class Rule(NamedTuple):
    kind: Kind
    holds: Condition
    is_in_place: bool = False


def _always(_: Call) -> bool:
    return True


def _is_past_the_rows(dim: Any, rank: int) -> bool:
    dims = dim if isinstance(dim, (tuple, list)) and dim else [dim]
    return all(type(each) is int and each not in (0, -rank) for each in dims)


def _along(position: int, default: int | None = None, added_dims: int = 0) -> Condition:
    """The call's `dim` is not that of the rows."""
    return lambda call: _is_past_the_rows(
        call.argument(position, "dim", default), call.rank + added_dims
    )


def _of_rank(least: int) -> Condition:
    return lambda call: call.rank >= least


def _is_contiguous(call: Call) -> bool:
    """Then a change of shape copies nothing."""
    return call.args[0].is_contiguous() and "memory_format" not in call.kwargs


def _is_basic_index(call: Call) -> bool:
    _, index = call.args
    parts = index if type(index) is tuple else (index,)
    return all(part is None or part is ... or type(part) in (int, slice) for part in parts)


def _is_by_a_matrix(call: Call) -> bool:
    other = call.argument(1, "other")
    return call.rank >= 2 and isinstance(other, Tensor) and other.dim() <= 2


def _is_switched_off(call: Call) -> bool:
    return not (call.argument(2, "training") and call.argument(1, "p"))


def _drops_no_channel(rank: int) -> Condition:
    """At any other rank it returns a view."""
    return lambda call: call.rank == rank and _is_switched_off(call)


def _is_plain_embedding(call: Call) -> bool:
    options = ("max_norm", "scale_grad_by_freq", "sparse")
    return not any(call.kwargs.get(option) for option in options)


_ELEMENTWISE = """
    abs neg negative sign exp expm1 log log1p log2 log10 sqrt rsqrt square reciprocal
    sin cos tan atan atan2 erf floor ceil round clamp clip clamp_min clamp_max nan_to_num isnan
    add sub subtract mul multiply div divide true_divide floor_divide remainder fmod pow lerp
    maximum minimum masked_fill eq ne lt le gt ge isclose
    logical_and logical_or logical_not logical_xor bitwise_and bitwise_or bitwise_not bitwise_xor
    sigmoid tanh relu relu6 elu selu celu gelu silu mish leaky_relu softplus softsign logsigmoid
    hardtanh hardsigmoid hardswish
"""
_OPERATORS = """
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __floordiv__ __mod__
    __pow__ __rpow__ __neg__ __abs__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    __and__ __or__ __xor__ __invert__
"""
_POOLS = "max_pool{0}d avg_pool{0}d adaptive_avg_pool{0}d adaptive_max_pool{0}d"
_EVERYWHERE, _METHODS, _LAYERS = (torch, Tensor, functional), (Tensor,), (functional,)

RULES: dict[Any, Rule] = {}


def _add(places: tuple[Any, ...], names: str, kind: Kind, holds: Condition = _always) -> None:
    for name in names.split():
        for place in places:
            if hasattr(place, name):
                RULES[getattr(place, name)] = Rule(kind, holds)
            if kind is Kind.BROADCASTING and hasattr(place, name + "_"):
                RULES[getattr(place, name + "_")] = Rule(kind, holds, is_in_place=True)


for _name in (
    "shape",
    "ndim",
    "dtype",
    "device",
    "layout",
    "requires_grad",
    "is_cuda",
    "is_nested",
):
    RULES[getattr(Tensor, _name).__get__] = Rule(Kind.LAYOUT, _always)
_add(_METHODS, "size dim __len__ stride is_contiguous", Kind.LAYOUT)
_add(_EVERYWHERE, "numel is_floating_point is_complex", Kind.LAYOUT)

_add(_EVERYWHERE, "squeeze unsqueeze unflatten transpose permute select narrow", Kind.VIEW)
_add(_EVERYWHERE, "reshape flatten contiguous", Kind.VIEW, _is_contiguous)
_add(_METHODS, "view", Kind.VIEW, lambda call: type(call.argument(1, "dtype")) is not torch.dtype)
_add(_METHODS, "__getitem__", Kind.VIEW, _is_basic_index)

_add(_EVERYWHERE, _ELEMENTWISE, Kind.BROADCASTING)
_add(_METHODS, _OPERATORS, Kind.BROADCASTING)
_add(_EVERYWHERE, "where", Kind.BROADCASTING, lambda call: len(call.args) == 3)

_add(_EVERYWHERE, "gather", Kind.JOINING, _along(1))
_add((torch,), "cat concat", Kind.JOINING, _along(1))
_add((torch,), "stack", Kind.JOINING, _along(1, added_dims=1))

_add(_METHODS, "to type_as float double half bfloat16 long int bool clone", Kind.MAPPING)
_add(_EVERYWHERE, "softmax log_softmax logsumexp cumsum", Kind.MAPPING, _along(1))
_add(_EVERYWHERE, "sum mean prod std var any all", Kind.MAPPING, _along(1))
_add(_EVERYWHERE, "amax amin argmax argmin", Kind.MAPPING, _along(1))
_add((torch, Tensor, torch.linalg), "norm vector_norm", Kind.MAPPING, _along(2))
_add(_LAYERS, "normalize", Kind.MAPPING, _along(2, default=1))
_add(_LAYERS, "one_hot group_norm prelu interpolate", Kind.MAPPING)
_add(_LAYERS, "pad", Kind.MAPPING, lambda call: len(call.argument(1, "pad")) < 2 * call.rank)
_add(
    _LAYERS,
    "layer_norm rms_norm",
    Kind.MAPPING,
    lambda call: len(call.argument(1, "normalized_shape")) < call.rank,
)
_add(_LAYERS, "dropout alpha_dropout", Kind.MAPPING, _is_switched_off)

_add(_LAYERS, "linear", Kind.MAPPING, _of_rank(2))
_add(_LAYERS, "embedding", Kind.MAPPING, _is_plain_embedding)
_add((torch, Tensor), "matmul mm __matmul__", Kind.MAPPING, _is_by_a_matrix)
_add(_LAYERS, "batch_norm", Kind.BATCH_NORM, _of_rank(2))
for _dims in (1, 2, 3):
    # With one dimension fewer there is no batch, and the rows would be the channels.
    _add(_LAYERS, f"conv{_dims}d conv_transpose{_dims}d", Kind.MAPPING, _of_rank(_dims + 2))
    _add(_LAYERS, _POOLS.format(_dims), Kind.MAPPING, _of_rank(_dims + 2))
    _add(_LAYERS, f"dropout{_dims}d", Kind.MAPPING, _drops_no_channel(_dims + 2))
