"""The one place that chooses a call's route, and the one autograd Function of eager calls."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fastfuzzy._backends import reference, selection
from fastfuzzy._backends.selection import requested
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, has_tangents, is_eager, is_plain
from fastfuzzy._compile import guards, routines
from fastfuzzy._compile.instructions import OutOfRangeError, Routine
from fastfuzzy._compile.routines import Subject
from fastfuzzy._ir.program import Program
from fastfuzzy._runtime import executables, latest, operators, rules, transformed
from fastfuzzy._runtime.executables import Application, BoundBackward, Executable, signature_of
from fastfuzzy._runtime.stepwise import Stepwise
from fastfuzzy._runtime.trail import Trail

_UNCHANGED = contextlib.nullcontext()


def apply(
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor = 1.0,
    request: str | None = None,
    with_state: bool = False,
    arguments: tuple[Any, ...] | None = None,
) -> Sequence[Tensor]:
    """The outputs, and then the state if it is asked for. `request` names the back end.

    `arguments` are constants from which the program and p follow, for `latest` to know it by.
    """
    bindings: Sequence[Any] = tensors if type(p) is float else (*tensors, p)
    if is_eager() and all(map(is_plain, bindings)):
        parameters = (p,) if bindings is tensors else ()
        request = requested() if request is None else request
        key = (program, with_state), signature_of(bindings), parameters, request
        if (found := executables.known(key)) is None:
            found = executable(Application(program, with_state), *key[1:])
        elif arguments and found.comes_again():
            latest.remember(arguments, tensors, found, found)
        if not found.is_stepwise or has_saved_tensor_hooks():
            return run_as_one_node(found, *bindings)
    # Inductor fuses connectives with their neighbours, which an opaque operator would prevent.
    elif modes.suits_the_operator(bindings) and _is_opaque(program):
        return operators.apply(program, tensors, p, request or selection.in_use())
    elif modes.suits_torch_func(bindings):
        return transformed.apply(program, tensors, p, requested() if request is None else request)
    elif is_eager():  # a back end that was asked for in vain raises all the same
        selection.resolve(requested(), tensors[0].device)
    return reference.run(program, tensors, p, with_state)


def _is_opaque(program: Program) -> bool:
    is_fused = bool(program.reducer.has_state or program.derivation or program.domain)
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
    routine = routines.routine_for(subject, listing_for(tensors, device), None)
    stepwise = Stepwise(device, apply, None, subject.strategy)
    return routine.run(stepwise, [*tensors, *parameters]), routine


def listing_for(tensors: Sequence[Tensor], device: torch.device) -> guards.Listing:
    """Where tuples cannot be listed, a relation becomes its dense mask."""
    if not modes.suits_the_operator(tensors):
        if not modes.can_plan(tensors):
            return guards.NOTHING
        indices = [tensor for tensor in tensors if not tensor.is_floating_point()]
        if any(torch.func.debug_unwrap(each).dim() != each.dim() for each in indices):  # by vmap
            return guards.NOTHING
    return guards.listing_on(device)


class _Routine(torch.autograd.Function):
    """`forward(ctx, ...)` costs the least, but cannot serve `torch.func`."""

    @staticmethod
    def forward(ctx: Any, found: Executable, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.executable = found
        # A hook may round what it is given, which a state cannot bear: n alone overflows float16.
        ctx.exact = exact = _exact_ones(found, tensors) if has_saved_tensor_hooks() else None
        if found.replay is None:
            results, kept, inert = _trailed(ctx, found, tensors)
        elif (made := found.replay(tensors, None)) is None:
            raise OutOfRangeError
        else:
            recording: Any = found.template.recording
            results, kept, inert = (
                made[: recording.results],
                made[recording.results :],
                recording.inert,
            )
        ctx.save_for_backward(*(tensors + kept if exact is None else tensors))
        if inert:
            ctx.mark_non_differentiable(*[results[number] for number in inert])
        if len(results) > 1:
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        found, saved = ctx.executable, ctx.saved_tensors
        inputs, kept = saved[: len(found.signature)], saved[len(found.signature) :]
        if ctx.exact is None and not (is_grad_enabled() or is_dynamo_compiling() or has_tangents()):
            kinds = tuple(map(type, incoming))
            given = tuple(itertools.compress(incoming, map(_IS_GIVEN, kinds)))
            tensors, bound = inputs + given, found.latest_backward
            if bound is not None and bound.kinds == kinds and bound.fits(*tensors):
                return bound.arrange((*bound.replay(tensors, *kept), None))
            if is_eager() and all(map(is_plain, given)):
                if found.replay is None:
                    _check_unchanged(found, inputs)
                    return None, *ctx.way.gradients(found.template.engine, kept, incoming)
                if bound := _bound_backward(found, tensors, incoming):
                    return bound.arrange((*bound.replay(tensors, *kept), None))
        if is_dynamo_compiling() and isinstance(found.template.work, Subject):
            return _backward_between_graphs(ctx, *incoming)  # compiled autograd cannot trace it
        return None, *_differentiate_again(found, _restored(found, ctx.exact, inputs), incoming)


run_as_one_node = torch_internals.direct_apply(_Routine)
_backward_between_graphs = torch_internals.never_compiled(_Routine.backward)
_IS_GIVEN = functools.partial(operator.is_not, type(None))


def _trailed(
    ctx: Any, found: Executable, tensors: Sequence[Tensor]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Sequence[int]]:
    """The results, what backward needs, and which results have no gradient."""
    template, needs = found.template, [each[-1] for each in found.signature]
    trail = Trail(template.engine, template.stepwise, tensors, needs)
    # The hooks are for what the Function saves, and not for a graph apart.
    with _UNCHANGED if ctx.exact is None else torch_internals.without_saved_tensor_hooks():
        results = template.routine.run(trail, [*tensors, *found.parameters])
    results, ctx.way = trail.finish(results)
    return tuple(results), tuple(trail.kept), ctx.way.inert


def _bound_backward(
    found: Executable, tensors: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> BoundBackward | None:
    """For the inputs and the gradients that have come. None if no tape can serve."""
    layouts, recording = modes.signature(tensors), found.template.recording
    assert recording is not None
    key = layouts, tuple(map(type, incoming))
    if bound := found.backwards.get(key):  # a test is made only for layouts that come again
        bound.fits = bound.fits or torch_internals.layout_test(tensors)
        found.latest_backward = bound
        return bound
    if any(now != then[:-1] for now, then in zip(layouts, found.signature, strict=False)):
        _check_unchanged(found, tensors[: len(found.signature)])
    backward = recording.backward(tuple([None if g is None else g.stride() for g in incoming]))
    replay = backward and backward.tape.bind(layouts, found.parameters, False)
    if backward is None or replay is None:
        return None
    found.backwards[key] = BoundBackward(replay, backward.arrange, key[1])
    return found.backwards[key]


def _exact_ones(found: Executable, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """States, indices and p, which no hook may round."""
    work = found.template.work
    if isinstance(work, Application):
        specs = work.program.inputs
        rounded = {n for n, spec in enumerate(specs) if not (spec.is_state or spec.is_index)}
    else:
        rounded = {n for n, each in enumerate(tensors) if each.is_floating_point() and each.dim()}
    return {number: each for number, each in enumerate(tensors) if number not in rounded}


def _restored(
    found: Executable, exact: dict[int, Tensor] | None, inputs: Sequence[Tensor]
) -> list[Tensor]:
    if exact is not None:
        dtypes = [dtype for _, _, dtype, _, _ in found.signature]
        with torch.enable_grad():
            inputs = [exact.get(n, each).to(dtypes[n]) for n, each in enumerate(inputs)]
    _check_unchanged(found, inputs)
    return list(inputs)


def _check_unchanged(found: Executable, inputs: Sequence[Tensor]) -> None:
    for (shape, _, dtype, device, _), now in zip(found.signature, inputs, strict=True):
        if (shape, dtype, device) != (now.shape, now.dtype, now.device):
            raise RuntimeError(
                "a tensor was changed through `.data` between forward and backward: it was "
                f"{tuple(shape)}, {dtype} on {device}, and is now "
                f"{tuple(now.shape)}, {now.dtype} on {now.device}"
            )


def _differentiate_again(
    found: Executable, inputs: list[Tensor], incoming: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """By the route that suits backward: for a higher derivative, hooks, a batch or a trace."""
    template, needs = found.template, [each[-1] for each in found.signature]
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
    gradients = iter(
        torch.autograd.grad(outputs, learnt, given, create_graph=is_recorded, allow_unused=True)
    )
    return [next(gradients) if need else None for need in needs]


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
        if is_eager() and all(map(is_plain, present)):
            return apply(program, tensors, p, request, True)
        if modes.suits_the_operator(present) and _is_opaque(program):
            return operators.apply(program, tensors, p, request)
        if modes.suits_torch_func(present):
            return transformed.apply(program, tensors, p, request)
        return reference.run(program, tensors, p, with_state=True)

    if program.reducer.has_state:  # the saved state has no history
        tensors.append(route(program, tensors, p, request)[-1])
        if len(incoming) == 1:  # the state was not among the outputs
            incoming = (*incoming, None)
    by_p, *by_input = rules.differentiate(
        route, program, tensors, p, request, [p_wanted, *wanted], incoming
    )
    return by_input if found.parameters else [*by_input, by_p]
