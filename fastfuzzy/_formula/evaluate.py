"""Evaluates a formula's stages from the inside out."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from fastfuzzy._formula import lowering
from fastfuzzy._formula.lowering import Conversion, Flattened, Instruction, Stage
from fastfuzzy._formula.tree import Atom, Node
from fastfuzzy._ir import transforms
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
    return _value(root, flat, False, strategy)


def values_of(rules: Sequence[Node]) -> list[Tensor]:
    """Rules of one form and size run as one batch, and so share the cost of a call."""
    groups: dict[Hashable, dict[int, Flattened]] = {}
    for number, rule in enumerate(rules):
        flat = lowering.flatten(rule)
        key = flat.form, rule.device, *flat.exponents, *[tensor.shape for tensor in flat.tensors]
        groups.setdefault(key, {})[number] = flat
    values: dict[int, Tensor] = {}
    for members in groups.values():
        first = min(members)
        if len(members) == 1:
            values[first] = _value(rules[first], members[first], False)
            continue
        alike = zip(*[member.tensors for member in members.values()], strict=True)
        stacked = members[first]._replace(tensors=[torch.stack(tensors) for tensors in alike])
        values.update(zip(members, _value(rules[first], stacked, True).unbind(), strict=True))
    return [values[number] for number in range(len(rules))]


def _value(root: Node, flat: Flattened, is_batch: bool, strategy: str | None = None) -> Tensor:
    def run_stage(stage: Stage, operands: list[Tensor]) -> Tensor:
        program = transforms.batched(stage.program) if is_batch else stage.program
        if stage.exponent is None:
            return routing.apply(program, operands)[0]
        return routing.evaluate(program, operands, flat.exponents[stage.exponent], strategy)

    return carry_out(instructions_for(root, flat), flat.tensors, run_stage)
