"""Evaluates a formula's stages from the inside out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._formula import lowering
from fastfuzzy._formula.lowering import Conversion, Diagonal, Flattened, Instruction, OwnCall, Stage
from fastfuzzy._formula.tree import Atom, Node
from fastfuzzy._runtime import modes, routing


def instructions_for(root: Node, flat: Flattened) -> tuple[Instruction, ...]:
    dtype = torch.get_default_dtype() if root.dtype == torch.bool else root.dtype
    if root.quantified:
        dtype = modes.aggregate_dtype(dtype, root.device)
    return lowering.lower(flat.form, dtype, root.device)


def carry_out(
    instructions: Sequence[Instruction],
    tensors: Sequence[Tensor],
    run: Callable[[Stage | OwnCall, list[Tensor]], Tensor],
) -> Tensor:
    values = list(tensors)
    for instruction in instructions:
        if isinstance(instruction, Conversion):
            values.append(values[instruction.source].to(instruction.dtype))
        elif isinstance(instruction, Diagonal):
            values.append(values[instruction.source].diagonal(0, *instruction.dims))
        else:
            values.append(run(instruction, [values[i] for i in instruction.sources]))
    return values[-1]


def value_of(root: Node, strategy: str | None = None) -> Tensor:
    """Tests force each strategy."""
    flat = lowering.flatten(root)
    if type(root) is Atom and root.dtype != torch.bool and len(root.sizes) == len(root.shape):
        return root.tensor
    return value_with(root, flat, strategy)


def value_with(root: Node, flat: Flattened, strategy: str | None = None) -> Tensor:
    """Its tensors may be stand-ins for the formula's own."""

    def run(work: Stage | OwnCall, operands: list[Tensor]) -> Tensor:
        if isinstance(work, OwnCall):
            return _call_own(work, flat.parameters[work.operator].operator, operands)
        if work.exponent is None:
            return routing.apply(work.program, operands)[0]
        return routing.evaluate(work.program, operands, flat.parameters[work.exponent], strategy)

    return carry_out(instructions_for(root, flat), flat.tensors, run)


def _call_own(call: OwnCall, operator: Callable[..., Tensor], operands: list[Tensor]) -> Tensor:
    pairs, rank = zip(operands, call.axes, strict=True), len(call.variables)
    grids = torch.broadcast_tensors(*[reference.aligned(*pair, rank) for pair in pairs])
    truths, *others = [grid.contiguous() for grid in grids]
    shape = [size for axis, size in enumerate(truths.shape) if axis not in call.reduced]
    if not call.reduced:
        result = operator(truths, *others)
    elif truths.numel() == 0:
        result = truths.sum(call.reduced) + call.empty
    else:
        result = operator(truths, dim=call.reduced, **({"mask": others[0]} if others else {}))
    if not isinstance(result, Tensor) or list(result.shape) != shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{operator!r} must return a tensor of shape {tuple(shape)}, not {found}")
    if call.reduced and others:
        result = torch.where(others[0].any(call.reduced), result, call.empty)
    return result.to(call.dtype)


def as_one_call(root: Node, request: str) -> tuple[routing.Call, tuple[int, ...]] | None:
    """The one launch that gives the value, and its tensors' places among the formula's.

    It serves any plain tensors of the same layouts, in eager mode. None if there is no such launch.
    """
    flat = lowering.flatten(root)
    (stage, *others), (p, *_) = instructions_for(root, flat), flat.parameters or [1.0]
    depends_on_autocast = root.dtype.itemsize <= 2
    if others or depends_on_autocast or not isinstance(stage, Stage) or isinstance(p, Tensor):
        return None
    tensors = [flat.tensors[place] for place in stage.sources]
    call = routing.direct_call(stage.program, tensors, p, request)
    return None if call is None else (call, stage.sources)
