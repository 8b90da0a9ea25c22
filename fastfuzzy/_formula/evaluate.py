"""Evaluates a formula's stages from the inside out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._base import modes
from fastfuzzy._formula import clause_mean, lowering
from fastfuzzy._formula.form import Flattened, flatten
from fastfuzzy._formula.instructions import ClauseMean, Instruction, OwnCall, Stage, carry_out
from fastfuzzy._formula.scopes import ALL, NOTHING, RELATIONS
from fastfuzzy._formula.tree import Atom, Node
from fastfuzzy._runtime import routing
from fastfuzzy.distributed import _ShardedPowerMean


def instructions_for(root: Node, flat: Flattened) -> tuple[Instruction, ...]:
    dtype = torch.get_default_dtype() if root.dtype == torch.bool else root.dtype
    if root.quantified:
        dtype = modes.aggregate_dtype(dtype, root.device)
    if not (flat.has_relations and _can_list_tuples(flat.tensors)):
        return lowering.lower(flat.form, dtype, NOTHING)
    return lowering.lower(flat.form, dtype, RELATIONS if root.device.type == "cuda" else ALL)


def _can_list_tuples(tensors: list[Tensor]) -> bool:
    """Otherwise a relation becomes its dense mask."""
    if modes.suits_the_operator(tensors):
        return True
    if not routing.can_plan(tensors):
        return False
    indices = [tensor for tensor in tensors if not tensor.is_floating_point()]
    return all(torch.func.debug_unwrap(index).dim() == index.dim() for index in indices)  # no vmap


def value_of(root: Node, strategy: str | None = None) -> Any:
    """Tests force each strategy."""
    flat = flatten(root)
    if type(root) is Atom and root.dtype != torch.bool and len(root.sizes) == len(root.shape):
        return root.tensor
    return value_with(root, flat, strategy)


def value_with(root: Node, flat: Flattened, strategy: str | None = None) -> Any:
    """The root gives only the dtype and the device, so the form and tensors may be others."""

    def run(work: Instruction, operands: list[Tensor]) -> Any:
        if isinstance(work, Stage):
            if work.exponent is None:
                return routing.apply(work.program, operands)[0]
            return routing.evaluate(
                work.program, operands, flat.parameters[work.exponent], strategy
            )
        if isinstance(work, ClauseMean):
            assert work.mean.exponent is not None
            return clause_mean.run(work, operands, flat.parameters[work.mean.exponent])
        if isinstance(work, OwnCall):
            return _call_own(work, flat.parameters[work.operator].operator, operands)
        return work.run(*operands)

    return carry_out(instructions_for(root, flat), flat.tensors, run)


def _call_own(call: OwnCall, operator: Callable[..., Tensor], operands: list[Tensor]) -> Tensor:
    pairs, rank = zip(operands, call.axes, strict=True), len(call.variables)
    grids = torch.broadcast_tensors(*[reference.aligned(*pair, rank) for pair in pairs])
    truths, *others = [grid.contiguous() for grid in grids]
    shape = [size for axis, size in enumerate(truths.shape) if axis not in call.reduced]
    if not call.reduced:
        result = operator(truths, *others)
    # An empty shard must still join the other ranks' exchange.
    elif truths.numel() == 0 and not isinstance(operator, _ShardedPowerMean):
        result = truths.sum(call.reduced) + call.empty
    else:
        result = operator(truths, dim=call.reduced, **({"mask": others[0]} if others else {}))
    if not isinstance(result, Tensor) or list(result.shape) != shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{operator!r} must return a tensor of shape {tuple(shape)}, not {found}")
    if call.reduced and isinstance(operator, _ShardedPowerMean):
        occupied = operator._occupied_rows(truths, call.reduced, others[0] if others else None)
        result = torch.where(occupied, result, call.empty)
    elif call.reduced and others:
        result = torch.where(others[0].any(call.reduced), result, call.empty)
    return result.to(call.dtype)


def as_one_call(root: Node, request: str) -> tuple[routing.Call, tuple[int, ...]] | None:
    """The one launch that gives the value, and its tensors' places among the formula's.

    It serves any plain tensors of the same layouts, in eager mode. None if there is no such launch.
    """
    flat = flatten(root)
    (stage, *others), (p, *_) = instructions_for(root, flat), flat.parameters or [1.0]
    depends_on_autocast = root.dtype.itemsize <= 2
    if others or depends_on_autocast or not isinstance(stage, Stage) or isinstance(p, Tensor):
        return None
    tensors = [flat.tensors[place] for place in stage.sources]
    call = routing.direct_call(stage.program, tensors, p, request)
    return None if call is None else (call, stage.sources)
