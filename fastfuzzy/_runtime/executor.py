"""The one place that chooses a call's route."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import reference, selection
from fastfuzzy._backends.selection import requested
from fastfuzzy._base import modes
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, is_eager, is_plain
from fastfuzzy._compile import guards, routines, sizes
from fastfuzzy._compile.instructions import Routine
from fastfuzzy._compile.routines import Subject
from fastfuzzy._ir.program import Program
from fastfuzzy._runtime import executables, latest, operators, transformed
from fastfuzzy._runtime.executables import Application, Executable, signature_of
from fastfuzzy._runtime.function import run_as_one_node
from fastfuzzy._runtime.stepwise import Stepwise


def apply(
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor = 1.0,
    request: str | None = None,
    with_state: bool = False,
    beside: Sequence[Tensor] = (),
    arguments: tuple[Any, ...] | None = None,
) -> Sequence[Tensor]:
    """The outputs, and then the state if it is asked for. `request` names the back end.

    The route also suits the tensors `beside` these. `arguments` are constants from which the
    program and p follow, for `latest` to know the call by.
    """
    bindings: Sequence[Any] = tensors if type(p) is float else (*tensors, p)
    present = (*bindings, *beside) if beside else bindings
    if is_eager() and all(map(is_plain, present)):
        parameters = (p,) if bindings is tensors else ()
        request = requested() if request is None else request
        key = (program, with_state), signature_of(bindings), parameters, request
        if (found := executables.known(key)) is None:
            found = executable(Application(program, with_state), *key[1:])
        elif arguments:
            latest.remember(arguments, tensors, found)
        if not found.is_stepwise or has_saved_tensor_hooks():
            return run_as_one_node(found, *bindings)
    # Inductor fuses connectives with their neighbours, which an opaque operator would prevent.
    elif modes.suits_the_operator(present) and _is_opaque(program):
        return operators.apply(program, tensors, p, request or selection.in_use())
    elif modes.suits_torch_func(present):
        return transformed.apply(program, tensors, p, requested() if request is None else request)
    elif is_eager():  # a back end that was asked for in vain raises all the same
        selection.resolve(requested(), tensors[0].device)
    return reference.run(program, tensors, p, with_state)


def _is_opaque(program: Program) -> bool:
    is_a_sum = any(program.lacking(output.axes) for output in program.outputs)
    is_fused = bool(program.reducer.has_state or program.derivation or program.domain or is_a_sum)
    return is_fused and not isinstance(program.reducer.eps, Tensor)


def executable(work: Any, signature: Any, parameters: tuple[Any, ...], request: str) -> Executable:
    """For plain tensors in eager mode."""
    found = executables.known((work, signature, parameters, request))
    return found or executables.executable_for(work, signature, parameters, request, apply)


def run(found: Executable, *tensors: Tensor) -> Sequence[Any]:
    if found.is_stepwise:
        return found.template.routine.run(found.template.stepwise, [*tensors, *found.parameters])
    return run_as_one_node(found, *tensors)


def evaluate(
    subject: Subject, tensors: Sequence[Tensor], parameters: tuple[Any, ...], device: torch.device
) -> tuple[Sequence[Any], Routine]:
    """The results, and the routine that gave them."""
    if is_eager() and all(map(is_plain, tensors)):
        found = executable(subject, signature_of(tensors), parameters, requested())
        return run(found, *tensors), found.template.routine
    routine = routine_for(subject, tensors, device)
    stepwise = Stepwise(device, apply, None, subject.strategy)
    return routine.run(stepwise, [*tensors, *parameters]), routine


def routine_for(subject: Subject, tensors: Sequence[Tensor], device: torch.device) -> Routine:
    """For a route on which each launch stands alone, and so no rules are stacked."""
    node, shapes = subject.node, None
    if node.may_eliminate and not node.has_rules and modes.can_plan(tensors):
        shapes = sizes.rough(node, [tensor.shape for tensor in tensors], device)
    return routines.routine_for(subject, _listing_for(tensors, device), shapes)


def _listing_for(tensors: Sequence[Tensor], device: torch.device) -> guards.Listing:
    """Where tuples cannot be listed, a relation becomes its dense mask."""
    if not modes.suits_the_operator(tensors):
        if not modes.can_plan(tensors):
            return guards.NOTHING
        indices = [tensor for tensor in tensors if not tensor.is_floating_point()]
        if any(torch.func.debug_unwrap(each).dim() != each.dim() for each in indices):  # by vmap
            return guards.NOTHING
    return guards.listing_on(device)
