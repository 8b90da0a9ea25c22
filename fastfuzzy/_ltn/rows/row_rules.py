"""The torch functions that treat each row of a batch alone, and the calls in which they do.

A function that is not listed here gets all the rows, so leaving one out costs only time.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Kind(enum.Enum):
    LAYOUT = enum.auto()  # reads no values
    FACTORY = enum.auto()  # reads only its first argument's dtype and device
    VIEW = enum.auto()  # reads no values, and shares its first argument's memory
    RESHAPE = enum.auto()  # a view if the strides allow it, and else a copy
    CONTIGUOUS = enum.auto()  # its argument, or a copy
    ELEMENTWISE = enum.auto()
    COMPUTING = enum.auto()
    LAYER = enum.auto()  # costly enough to be worth a wait for a GPU
    BATCH_NORM = enum.auto()  # its statistics are the same if every row repeats equally often


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    rank: int  # of the first hollow tensor
    dim: int  # where that one has the rows
    may_share_masks: bool

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class Batch(NamedTuple):
    """Along which dimension a call takes the rows in each tensor, and gives them in its result."""

    inputs: Sequence[tuple[Any, int]]
    result: int | tuple[int, ...]  # one for all its tensors, or one for each part of a tuple
    broadcasts: bool = False


Condition = Callable[[Call], bool]
Locator = Callable[[Call], Batch | None]


class Rule(NamedTuple):
    kind: Kind
    batch_of: Locator
    is_in_place: bool = False


def _of_first(call: Call) -> Batch:
    return Batch([(call.args[0], call.dim)], call.dim)


def _when(holds: Condition, batch_of: Locator = _of_first) -> Locator:
    return lambda call: batch_of(call) if holds(call) else None


def _other_dims(dim: Any, rank: int, rows: int) -> list[int] | None:
    """The dimensions that a `dim` argument names, or None if it takes in the rows."""
    dims = dim if isinstance(dim, (tuple, list)) and dim else [dim]
    others = [each % rank for each in dims if type(each) is int and each % rank != rows]
    return others if len(others) == len(dims) else None


def _is_along(position: int, default: int | None = None) -> Condition:
    """The call's `dim` is not that of the rows."""
    return lambda call: bool(
        _other_dims(call.argument(position, "dim", default), call.rank, call.dim)
    )


def _reduction(position: int, keepdim_position: int) -> Locator:
    def batch_of(call: Call) -> Batch | None:
        dims = _other_dims(call.argument(position, "dim"), call.rank, call.dim)
        if dims is None or "keepdims" in call.kwargs:
            return None
        is_kept = call.argument(keepdim_position, "keepdim")
        lost = 0 if is_kept else sum([dim < call.dim for dim in dims])
        return Batch([(call.args[0], call.dim)], call.dim - lost)

    return batch_of


def _of_all(call: Call) -> Batch:
    return Batch([(tensor, call.dim) for tensor in call.tensors], call.dim)


def _stacked(call: Call) -> Batch | None:
    dim = call.argument(1, "dim", 0)
    if type(dim) is not int or "axis" in call.kwargs:
        return None
    return _of_all(call)._replace(result=call.dim + (dim % (call.rank + 1) <= call.dim))


def _broadcast(call: Call) -> Batch:
    tensors, from_the_end = call.tensors, call.rank - call.dim
    if len(tensors) == 1:
        return Batch([(tensors[0], call.dim)], call.dim)
    inputs = [(tensor, dim) for tensor in tensors if (dim := tensor.dim() - from_the_end) >= 0]
    return Batch(inputs, max([dim for _, dim in inputs]), broadcasts=True)


def _of_matrices(call: Call) -> Batch | None:
    """The rows must lie in front of every operand's matrices."""
    are_matrices = call.dim < call.rank - 2 and all(each.dim() >= 2 for each in call.tensors)
    return _broadcast(call) if are_matrices else None


def _product(call: Call) -> Batch | None:
    other = call.argument(1, "other")
    if isinstance(other, Tensor) and other.dim() <= 2 and _leaves_the_last(call):
        return _of_first(call)
    return _of_matrices(call)


def _einsum(call: Call) -> Batch | None:
    equation, tensors = call.args[0], call.tensors
    if type(equation) is not str or "->" not in equation or "." in equation:
        return None
    given, result = equation.replace(" ", "").split("->", 1)
    terms = given.split(",")
    # The first operand is taken to have the rows. If it has not, the batch will not fit.
    if len(terms) != len(tensors) or len(terms[0]) != call.rank:
        return None
    letter = terms[0][call.dim]
    if letter not in result or any(term.count(letter) > 1 for term in terms):
        return None
    pairs = zip(tensors, terms, strict=True)
    inputs = [(tensor, term.index(letter)) for tensor, term in pairs if letter in term]
    return Batch(inputs, result.index(letter), broadcasts=True)


def _looked_up(call: Call) -> Batch | None:
    """`table[numbers]`"""
    _, index = call.args
    are_numbers = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    return Batch([(index, call.dim)], call.dim) if are_numbers else None


def _leaves_the_last(call: Call) -> bool:
    return call.dim < call.rank - 1


def _is_batch(least_rank: int) -> Condition:
    return lambda call: call.dim == 0 and call.rank >= least_rank


def _is_basic_index(call: Call) -> bool:
    _, index = call.args
    parts = index if type(index) is tuple else (index,)
    is_basic = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
    return is_basic and len(call.tensors) == 1


def _may_drop(call: Call) -> bool:
    return call.may_share_masks or not (call.argument(2, "training") and call.argument(1, "p"))


def _may_drop_channels(rank: int) -> Condition:
    """At any other rank it returns a view."""
    return lambda call: call.dim == 0 and call.rank == rank and _may_drop(call)


def _may_attend(call: Call) -> bool:
    """With grouped queries, the dimension in front of the matrices does not broadcast."""
    if call.kwargs.get("enable_gqa") and call.dim == call.rank - 3:
        return False
    return call.may_share_masks or not call.argument(4, "dropout_p")


def _is_plain_embedding(call: Call) -> bool:
    options = ("max_norm", "scale_grad_by_freq", "sparse")
    return not any(call.kwargs.get(option) for option in options)


_PROPERTIES = "shape ndim dtype device layout requires_grad is_cuda is_cpu is_nested is_sparse"
_VIEWS = """
    squeeze unsqueeze unflatten transpose t swapaxes permute movedim select narrow expand
    chunk split unbind
"""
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

# These read only the layout of their second argument.
RESPELLED: dict[Any, Callable[[Tensor, Tensor], tuple[Any, tuple[Any, ...]]]] = {
    Tensor.expand_as: lambda tensor, other: (Tensor.expand, (tensor, other.shape)),
    Tensor.type_as: lambda tensor, other: (Tensor.to, (tensor, other.device, other.dtype)),
}
RULES: dict[Any, list[Rule]] = {}  # the first that fits a call counts


def _add(
    places: tuple[Any, ...], names: str, batch_of: Locator = _of_first, kind: Kind = Kind.COMPUTING
) -> None:
    for name in names.split():
        for func in {getattr(place, name) for place in places if hasattr(place, name)}:
            func = func if callable(func) else func.__get__
            RULES.setdefault(func, []).append(Rule(kind, batch_of))
        for place in places:
            if kind is Kind.ELEMENTWISE and hasattr(place, name + "_"):
                RULES[getattr(place, name + "_")] = [Rule(kind, batch_of, is_in_place=True)]


_add(_METHODS, _PROPERTIES + " size dim __len__ stride is_contiguous", kind=Kind.LAYOUT)
_add(_EVERYWHERE, "numel is_floating_point is_complex", kind=Kind.LAYOUT)
_add(_METHODS, "new_zeros new_ones new_full new_empty", kind=Kind.FACTORY)

_add(_EVERYWHERE, _VIEWS, kind=Kind.VIEW)
_add(_METHODS, "T mT", kind=Kind.VIEW)
_add(_EVERYWHERE, "reshape flatten", kind=Kind.RESHAPE)
_add(
    _METHODS,
    "view",
    _when(lambda call: type(call.argument(1, "dtype")) is not torch.dtype),
    Kind.VIEW,
)
_add(_METHODS, "__getitem__", _when(_is_basic_index), Kind.VIEW)
_add(_METHODS, "__getitem__", _looked_up)

_add(_EVERYWHERE, _ELEMENTWISE, _broadcast, Kind.ELEMENTWISE)
_add(_METHODS, _OPERATORS, _broadcast, Kind.ELEMENTWISE)
_add(_EVERYWHERE, "where", _when(lambda call: len(call.args) == 3, _broadcast), Kind.ELEMENTWISE)

_add(_EVERYWHERE, "gather", _when(_is_along(1), _of_all))
_add((torch,), "cat concat", _when(_is_along(1), _of_all))
_add((torch,), "stack", _stacked)

_add(_METHODS, "to float double half bfloat16 long int bool clone")
_add(_METHODS, "contiguous", _when(lambda call: not call.kwargs), Kind.CONTIGUOUS)
_add((torch,), "zeros_like ones_like", _when(lambda call: "requires_grad" not in call.kwargs))
_add(_EVERYWHERE, "softmax log_softmax cumsum", _when(_is_along(1)))
_add(_EVERYWHERE, "sum mean prod any all logsumexp", _reduction(1, 2))
_add(_EVERYWHERE, "max min amax amin argmax argmin", _reduction(1, 2))
_add(_EVERYWHERE, "std var", _reduction(1, 3))
_add((torch, Tensor, torch.linalg), "norm vector_norm", _reduction(2, 3))
_add(_LAYERS, "normalize", _when(_is_along(2, default=1)))
_add(_LAYERS, "one_hot")
_add(_LAYERS, "group_norm prelu interpolate", _when(_is_batch(1)))
_add(_LAYERS, "pad", _when(lambda call: len(call.argument(1, "pad")) < 2 * (call.rank - call.dim)))
_add(
    _LAYERS,
    "layer_norm rms_norm",
    _when(lambda call: len(call.argument(1, "normalized_shape")) < call.rank - call.dim),
)
_add(_LAYERS, "dropout alpha_dropout", _when(_may_drop))

_add(_LAYERS, "linear", _when(_leaves_the_last))
_add(_LAYERS, "embedding", _when(_is_plain_embedding))
_add((torch, Tensor), "matmul mm __matmul__", _product)
_add((torch, Tensor), "bmm", _when(_is_batch(3), _of_all))
_add((torch,), "einsum", _einsum)
_add(_LAYERS, "scaled_dot_product_attention", _when(_may_attend, _of_matrices), Kind.LAYER)
_add(_LAYERS, "batch_norm", _when(_is_batch(2)), Kind.BATCH_NORM)
for _dims in (1, 2, 3):
    # With one dimension fewer there is no batch, and the rows would be the channels.
    _add(_LAYERS, f"conv{_dims}d conv_transpose{_dims}d", _when(_is_batch(_dims + 2)))
    _add(_LAYERS, _POOLS.format(_dims), _when(_is_batch(_dims + 2)))
    _add(_LAYERS, f"dropout{_dims}d", _when(_may_drop_channels(_dims + 2)))
