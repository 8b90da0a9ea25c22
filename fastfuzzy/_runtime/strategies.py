"""Carries out a quantifier's plan."""

import functools
from collections.abc import Sequence

import torch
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
    state_of: Apply | None = None,
) -> Tensor:
    """The result. Given a way to apply a program with its state, it returns that state instead."""
    if not (modes.is_eager() and all(map(torch_internals.is_plain, tensors))):
        plan = plan.unchecked
    while plan.contraction is not None:
        assert isinstance(p, float)
        try:
            return _by_contraction(plan, apply, program, tensors, p, request, state_of is not None)
        except contraction.UntrustedError:
            assert plan.fallback is not None
            plan = plan.fallback
    return stream(plan.parts, apply, program, tensors, p, request, state_of)


def _by_contraction(
    plan: Plan,
    apply: Apply,
    program: Program,
    tensors: Sequence[Tensor],
    p: float,
    request: str,
    as_state: bool,
) -> Tensor:
    assert plan.contraction is not None
    if plan.gathering is not None:
        program, gathers = plan.gathering
        tensors = [
            tensor
            if part is None
            else apply(part.program, [tensors[n] for n in part.operands], 1.0, request)[0]
            for tensor, part in zip(tensors, gathers, strict=True)
        ]
    finish = _state if as_state else contracted
    contract = functools.partial(finish, plan.contraction, apply, program, p, request)
    if modes.is_eager() and torch_internals.has_saved_tensor_hooks():
        # A hook may round what it is given, and these sums can be far beyond float16. It unpacks
        # each argument anew, so a tensor goes in once, and its roles still share their work.
        distinct = [*dict.fromkeys(tensors)]
        places = [[*map(id, distinct)].index(id(each)) for each in tensors]
        return checkpoint(
            lambda *given: contract(*[given[place] for place in places])[0],
            *distinct,
            use_reentrant=False,
            preserve_rng_state=False,
        )
    return contract(*tensors)[0]


def _apply_part(
    apply: Apply, p: float, request: str, part: Program, operands: list[Tensor]
) -> Sequence[Tensor]:
    # The parts depend on p, and on a GPU each new one would cost a compilation.
    if operands[0].is_cpu and request != "triton":
        return apply(part, operands, p, request)
    return reference.run(part, operands, p)


def contracted(
    plan: Contraction,
    apply: Apply,
    program: Program,
    p: float,
    request: str,
    *tensors: Tensor,
    with_state: bool = False,
) -> list[Tensor]:
    apply_part = functools.partial(_apply_part, apply, p, request)
    return contraction.run(plan, apply_part, program, p, *tensors, with_state=with_state)


def _state(
    plan: Contraction, apply: Apply, program: Program, p: float, request: str, *tensors: Tensor
) -> list[Tensor]:
    apply_part = functools.partial(_apply_part, apply, p, request)
    total = contraction.moments_of(plan, apply_part, program, tensors)
    planes = [plane.expand_as(total.s) for plane in total]
    return [torch.stack([reference.unaligned(each, program.outputs[0].axes) for each in planes])]


def stream(
    parts: Sequence[Part],
    apply: Apply,
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor,
    request: str,
    state_of: Apply | None = None,
) -> Tensor:
    def finish(last: Program, operands: Sequence[Tensor]) -> Tensor:
        if state_of is not None:
            return state_of(last, operands, p, request)[1]
        return apply(last, operands, p, request)[0]

    if not parts:
        return finish(program, tensors)
    *ahead, rest = parts
    values = list(tensors)
    for part, numbers in ahead:
        operands = [values[number] for number in numbers]
        if part.mask is not None:
            dims = [dim for dim, axis in enumerate(part.inputs[part.mask].axes) if axis is None]
            mask = operands[part.mask]
            operands[part.mask] = mask.any(dims, keepdim=True) if dims else mask
        values += apply(part, operands, 1.0, request)
    return finish(rest.program, [values[number] for number in rest.operands])
