"""Gradients by running an executable again, where what its forward kept cannot serve."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fastfuzzy._base import modes
from fastfuzzy._ir.program import Program
from fastfuzzy._runtime import executables, rules
from fastfuzzy._runtime.executables import Application, Executable, signature_of


def gradients(
    found: Executable, inputs: list[Tensor], incoming: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """By the route that suits backward: for a higher derivative, hooks, a batch or a trace."""
    template, needs = found.template, found.needs
    if isinstance(template.work, Application):
        return _differentiate_program(template.work.program, found, inputs, needs, incoming)
    is_recorded = is_grad_enabled()
    with torch.enable_grad():
        # Through views, so that an input that was computed from another counts only once.
        aliases = [
            each.view_as(each) if need else each for each, need in zip(inputs, needs, strict=True)
        ]
        results = template.routine.unverified().run(
            template.stepwise, [*aliases, *found.parameters]
        )
    pairs = [
        (r, g) for r, g in zip(results, incoming, strict=True) if g is not None and r.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    outputs, given = zip(*pairs, strict=True)
    learnt = [*itertools.compress(aliases, needs)]
    remaining = iter(
        torch.autograd.grad(outputs, learnt, given, create_graph=is_recorded, allow_unused=True)
    )
    return [next(remaining) if need else None for need in needs]


def _differentiate_program(
    program: Program,
    found: Executable,
    inputs: list[Tensor],
    needs: list[bool],
    incoming: Sequence[Tensor | None],
) -> Sequence[Tensor | None]:
    bindings: list[Any] = [*inputs, *found.parameters]
    *tensors, p = bindings
    *wanted, p_wanted = needs + [False] * len(found.parameters)
    present = [each for each in (*inputs, *incoming) if each is not None]
    request = found.template.engine.request

    def route(program: Program, tensors: Sequence[Tensor], p: Any, _: str) -> Sequence[Tensor]:
        """One for both passes, since another route's arithmetic may round differently."""
        return found.template.stepwise.apply(program, tensors, p, request, True, present)

    if program.reducer.has_state:  # the saved state has no history
        tensors.append(route(program, tensors, p, request)[-1])
        if len(incoming) == 1:  # the state was not among the outputs
            incoming = (*incoming, None)
    by_p, *by_input = rules.differentiate(
        route, program, tensors, p, request, [p_wanted, *wanted], incoming
    )
    return by_input if found.parameters else [*by_input, by_p]


def traced_gradients(
    found: Executable, inputs: list[Tensor], incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For compiled autograd, which is shown one operator."""
    needs, name = found.needs, found.template.name
    remaining = iter(_gradients(name, inputs, [*found.parameters], needs, [*incoming]))
    return [next(remaining) if need else None for need in needs]


@torch.library.custom_op("fastfuzzy::gradients", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _gradients(
    name: str,
    inputs: list[Tensor],
    parameters: list[float],
    needs: list[bool],
    incoming: list[Tensor | None],
) -> list[Tensor]:
    with torch.inference_mode(False):  # an operator runs below autograd, which this switches on
        leaves = [t.detach().requires_grad_(need) for t, need in zip(inputs, needs, strict=True)]
        found = Executable(executables.by_name[name], signature_of(leaves), tuple(parameters))
        with torch.no_grad():
            wanted = itertools.compress(gradients(found, leaves, incoming), needs)
    pairs = zip(map(torch.empty_like, itertools.compress(inputs, needs)), wanted, strict=True)
    return [like.zero_() if each is None else like.copy_(each) for like, each in pairs]


@_gradients.register_fake
def _promised_gradients(
    _name: str, inputs: list[Tensor], _parameters: list[float], needs: list[bool], *_: Any
) -> list[Tensor]:
    return [*map(torch.empty_like, itertools.compress(inputs, needs))]
