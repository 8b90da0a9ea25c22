"""The modules of `torch.nn` that run whole on ordinary tensors of the distinct rows.

Recurrent layers make a state for each row. Attention layers choose their kernels by the class of
their arguments, and `TransformerEncoder`'s differ at the padding. In each call the module is the
first argument. A *stretch* of a Sequential's layers is only quicker so.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn.rows.row_rules import Batch, Call, Kind, Rule

_ON_THE_FEATURES = frozenset(
    {nn.Linear, nn.Identity, nn.Dropout, nn.Sigmoid, nn.Tanh, nn.Softplus}
    | {nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU}
)
_RANKS = {
    getattr(nn, f"{name}{dims}d"): dims + 2
    for name in ("Conv", "MaxPool", "AvgPool", "AdaptiveAvgPool")
    for dims in (1, 2, 3)
}
_MAY_KEEP_ITS_ARGUMENT = (nn.Identity, nn.Dropout, nn.Flatten)
_IN_ENCODERS = _ON_THE_FEATURES | {
    *(nn.TransformerEncoderLayer, nn.MultiheadAttention, nn.LayerNorm, nn.ModuleList),
    nn.modules.linear.NonDynamicallyQuantizableLinear,
}


def _has_rank(tensor: Any, rank: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.dim() == rank


def _may_run(call: Call) -> bool:
    return call.may_share_masks or not any(part.training for part in call.args[0].modules())


def _states(call: Call, dim: int) -> list[tuple[Any, int]]:
    given = call.argument(2, "hx")
    states = given if type(given) in (tuple, list) else [given]
    return [(state, dim) for state in states if state is not None]


def _recurrent(call: Call) -> Batch | None:
    sequences, dim = call.argument(1, "input"), 0 if call.args[0].batch_first else 1
    if not _has_rank(sequences, 3) or not _may_run(call):
        return None
    return Batch([(sequences, dim), *_states(call, 1)], (dim, 1))


def _cell(call: Call) -> Batch | None:
    inputs = call.argument(1, "input")
    return Batch([(inputs, 0), *_states(call, 0)], 0) if _has_rank(inputs, 2) else None


def _attending(call: Call, sequences: list[Any], dim: int, mask: Any, padding: Any) -> Batch | None:
    """A mask of three dimensions is one for each row and head."""
    if not _has_rank(sequences[0], 3) or _has_rank(mask, 3) or not _may_run(call):
        return None
    inputs = [(sequence, dim) for sequence in sequences]
    return Batch(inputs if padding is None else [*inputs, (padding, 0)], dim)


def _attention(call: Call) -> Batch | None:
    sequences = [call.argument(1, "query"), call.argument(2, "key"), call.argument(3, "value")]
    mask, padding = call.argument(6, "attn_mask"), call.argument(4, "key_padding_mask")
    dim = 0 if call.args[0].batch_first else 1
    batch = _attending(call, sequences, dim, mask, padding)
    return batch and batch._replace(result=(dim, 0))


def _is_stock(part: Any, kinds: frozenset[Any]) -> bool:
    """Other code must see all the rows, since it may hold a batch norm or keep what it is given."""
    return type(part) in kinds and not torch_internals.is_hooked(part)


def _encoder(call: Call) -> Batch | None:
    parts = [*call.args[0].modules()]
    layers: list[Any] = [part for part in parts if isinstance(part, nn.TransformerEncoderLayer)]
    if not layers or not all(_is_stock(part, _IN_ENCODERS) for part in parts[1:]):
        return None
    for activation in [layer.activation for layer in layers]:
        if activation not in (functional.relu, functional.gelu) and activation not in parts:
            return None
    mask = call.argument(2, "mask", call.kwargs.get("src_mask"))
    dim = 0 if layers[0].self_attn.batch_first else 1
    padding = call.argument(3, "src_key_padding_mask")
    return _attending(call, [call.argument(1, "src")], dim, mask, padding)


def stretch_of(parts: Sequence[nn.Module], rank: int, dim: int) -> int:
    """How many of a Sequential's first parts treat the rows apart, which lie along `dim`.

    The first must make a new tensor, or the stretch might change its argument or return it.
    """
    if type(parts[0]) in _MAY_KEEP_ITS_ARGUMENT or vars(parts[0]).get("inplace"):
        return 0
    for number, part in enumerate(parts):
        kind, options = type(part), vars(part)
        if kind is nn.Flatten:
            fits, rank = (
                dim == 0 < rank - 1 and (options["start_dim"], options["end_dim"]) == (1, -1),
                2,
            )
        elif kind in _RANKS:
            fits = dim == 0 and rank == _RANKS[kind] and not options.get("return_indices")
        else:
            fits = kind in _ON_THE_FEATURES and (kind is not nn.Linear or dim < rank - 1)
        if not fits or torch_internals.is_hooked(part):
            return number
    return len(parts)


def in_turn(rows: Tensor, parts: Sequence[nn.Module]) -> Tensor:
    with torch_internals.with_torch_function():  # their weights may be of any class
        for part in parts:
            rows = part(rows)
    return rows


def _stretch(call: Call) -> Batch | None:
    rows, parts = call.args
    may_run = call.may_share_masks or not any(part.training for part in parts)
    return Batch([(rows, call.dim)], call.dim) if may_run else None


STRETCH = Rule(Kind.COMPUTING, _stretch)
RULES: dict[type[nn.Module], Rule] = {
    **dict.fromkeys((nn.RNN, nn.GRU, nn.LSTM), Rule(Kind.LAYER, _recurrent)),
    **dict.fromkeys((nn.RNNCell, nn.GRUCell, nn.LSTMCell), Rule(Kind.LAYER, _cell)),
    nn.MultiheadAttention: Rule(Kind.LAYER, _attention),
    **dict.fromkeys(
        (nn.TransformerEncoder, nn.TransformerEncoderLayer), Rule(Kind.LAYER, _encoder)
    ),
}


def can_take_hollow_tensors(module: nn.Module) -> bool:
    """For a call that its rule does not fit. The attention layers' other kernels are for `eval`."""
    if isinstance(module, nn.TransformerEncoder):
        return all(layer.training for layer in module.layers)
    return isinstance(module, nn.TransformerEncoderLayer) and module.training
