"""Evaluates a formula's stages from the inside out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastfuzzy._formula import lowering
from fastfuzzy._formula.lowering import Conversion, Flattened, Instruction, Stage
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
    run_stage: Callable[[Stage, list[Tensor]], Tensor],
) -> Tensor:
    values = list(tensors)
    for instruction in instructions:
        if isinstance(instruction, Stage):
            values.append(run_stage(instruction, [values[i] for i in instruction.sources]))
        elif isinstance(instruction, Conversion):
            values.append(values[instruction.source].to(instruction.dtype))
        else:
            values.append(values[instruction.source].diagonal(0, *instruction.dims))
    return values[-1]


def value_of(root: Node, strategy: str | None = None) -> Tensor:
    """Tests force each strategy."""
    flat = lowering.flatten(root)
    if type(root) is Atom and root.dtype != torch.bool and len(root.sizes) == len(root.shape):
        return root.tensor

    def run_stage(stage: Stage, operands: list[Tensor]) -> Tensor:
        if stage.exponent is None:
            return routing.apply(stage.program, operands)[0]
        return routing.evaluate(stage.program, operands, flat.exponents[stage.exponent], strategy)

    return carry_out(instructions_for(root, flat), flat.tensors, run_stage)


def as_one_call(root: Node, request: str) -> tuple[routing.Call, tuple[int, ...]] | None:
    """The one launch that gives the value, and its tensors' places among the formula's.

    It serves any plain tensors of the same layouts, in eager mode. None if there is no such launch.
    """
    flat = lowering.flatten(root)
    (stage, *others), (p, *_) = instructions_for(root, flat), flat.exponents or [1.0]
    depends_on_autocast = root.dtype.itemsize <= 2
    if others or depends_on_autocast or not isinstance(stage, Stage) or isinstance(p, Tensor):
        return None
    tensors = [flat.tensors[place] for place in stage.sources]
    call = routing.direct_call(stage.program, tensors, p, request)
    return None if call is None else (call, stage.sources)
