"""Carries out a quantifier's plan."""

import functools
from collections.abc import Sequence

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastfuzzy._backends import reference
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._ir.program import Program
from fastfuzzy._ir.transforms import Part
from fastfuzzy._plan import contraction
from fastfuzzy._plan.contraction import Contraction
from fastfuzzy._plan.planner import Plan
from fastfuzzy._runtime.rules import Apply


def follow(
    plan: Plan,
    apply: Apply,
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor,
    request: str,
) -> Tensor:
    if plan.contraction is None:
        return stream(plan.parts, apply, program, tensors, p, request)
    assert isinstance(p, float)
    if plan.gathering is not None:
        program, gathers = plan.gathering
        tensors = [
            tensor
            if part is None
            else apply(part.program, [tensors[n] for n in part.operands], 1.0, request)[0]
            for tensor, part in zip(tensors, gathers, strict=True)
        ]
    contract = functools.partial(contracted, plan.contraction, apply, program, p, request)
    if modes.is_eager() and torch_internals.has_saved_tensor_hooks():
        # A hook may round what it is given, and these sums can be far beyond float16.
        return checkpoint(contract, *tensors, use_reentrant=False, preserve_rng_state=False)[0]
    return contract(*tensors)[0]


def contracted(
    plan: Contraction,
    apply: Apply,
    program: Program,
    p: float,
    request: str,
    *tensors: Tensor,
    with_state: bool = False,
) -> list[Tensor]:
    def apply_part(part: Program, operands: list[Tensor]) -> Sequence[Tensor]:
        # The parts depend on p, and on a GPU each new one would cost a compilation.
        if operands[0].is_cpu and request != "triton":
            return apply(part, operands, p, request)
        return reference.run(part, operands, p)

    return contraction.run(plan, apply_part, program, p, *tensors, with_state=with_state)


def stream(
    parts: Sequence[Part],
    apply: Apply,
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor,
    request: str,
) -> Tensor:
    if not parts:
        return apply(program, tensors, p, request)[0]
    *ahead, rest = parts
    values = list(tensors)
    for part, numbers in ahead:
        operands = [values[number] for number in numbers]
        if part.mask is not None:
            dims = [dim for dim, axis in enumerate(part.inputs[part.mask].axes) if axis is None]
            mask = operands[part.mask]
            operands[part.mask] = mask.any(dims, keepdim=True) if dims else mask
        values += apply(part, operands, 1.0, request)
    return apply(rest.program, [values[number] for number in rest.operands], p, request)[0]
