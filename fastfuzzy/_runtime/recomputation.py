"""Gradients by running an executable again, where what its forward kept cannot serve."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fastfuzzy._base import modes, torch_internals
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
    routine = template.routine.unverified()

    def run(tensors: list[Tensor]) -> Sequence[Tensor]:
        return routine.run(template.stepwise, [*tensors, *found.parameters])

    return pulled_back(run, inputs, needs, incoming)


def pulled_back(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    needs: Sequence[bool],
    incoming: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Each input's gradient through the function. They have a graph if grad mode is on."""
    is_recorded = is_grad_enabled()
    with torch.enable_grad():
        # Through views, so that an input that was computed from another counts only once.
        aliases = [
            each.view_as(each) if need else each for each, need in zip(inputs, needs, strict=True)
        ]
        results = function(aliases)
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
    def differentiate(leaves: list[Tensor]) -> Sequence[Tensor | None]:
        with torch.enable_grad():
            signature = signature_of(leaves)
        found = Executable(executables.by_name[name], signature, tuple(parameters))
        return gradients(found, leaves, incoming)

    return within_an_operator(differentiate, inputs, needs)


def within_an_operator(
    differentiate: Callable[[list[Tensor]], Sequence[Tensor | None]],
    inputs: list[Tensor],
    needs: list[bool],
) -> list[Tensor]:
    """The gradients that are needed. Compiled code relies on their strides and their own memory."""
    # An operator runs below autograd, and this mode switches that on again.
    with torch.inference_mode(False), torch_internals.without_saved_tensor_hooks():
        leaves = [t.detach().requires_grad_(need) for t, need in zip(inputs, needs, strict=True)]
        with torch.no_grad():
            wanted = itertools.compress(differentiate(leaves), needs)
    pairs = zip(promised(inputs, needs), wanted, strict=True)
    return [like.zero_() if each is None else like.copy_(each) for like, each in pairs]


def promised(inputs: list[Tensor], needs: list[bool]) -> list[Tensor]:
    return [*map(torch.empty_like, itertools.compress(inputs, needs))]


@_gradients.register_fake
def _promised_gradients(
    _name: str, inputs: list[Tensor], _parameters: list[float], needs: list[bool], *_: Any
) -> list[Tensor]:
    return promised(inputs, needs)
