"""The one autograd Function of eager calls, which runs a whole executable."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fastfuzzy._base import modes, torch_internals
from fastfuzzy._base.torch_internals import (
    has_saved_tensor_hooks,
    has_tangents,
    is_eager,
    is_plain,
    version_of,
)
from fastfuzzy._compile.instructions import OutOfRangeError
from fastfuzzy._runtime import prepared, recomputation, rules
from fastfuzzy._runtime.executables import Application, BoundBackward, Executable
from fastfuzzy._runtime.trail import Trail

_UNCHANGED = contextlib.nullcontext()
_IS_GIVEN = functools.partial(operator.is_not, type(None))
_Tensors = tuple[Tensor, ...]


class _Routine(torch.autograd.Function):
    """`forward(ctx, ...)` costs the least, but cannot serve `torch.func`."""

    @staticmethod
    def forward(ctx: Any, found: Executable, *tensors: Tensor) -> _Tensors:
        ctx.executable, ctx.unread = found, None
        # A hook may round what it is given, which a state cannot bear: n alone overflows float16.
        ctx.exact = _exact_ones(found, tensors) if has_saved_tensor_hooks() else None
        recording = found.template.recording
        inert: Collection[int]
        unread: Collection[int]
        if found.launch is not None:
            made, outputs = (
                found.launch.run(tensors, *found.parameters),
                len(found.launch.program.outputs),
            )
            results, kept, inert, unread = (*made[:outputs],), (*made[outputs:],), (), ()
        elif recording is None or found.replay is None:
            results, kept = _trailed(ctx, found, tensors)
            inert, unread = ctx.way.inert, found.template.constants
        elif (made := found.replay(tensors, None)) is None:
            raise OutOfRangeError
        else:
            results, kept = made[: recording.results], made[recording.results :]
            inert, unread = recording.inert, recording.unread

        if ctx.exact is not None:
            ctx.save_for_backward(*tensors)
        elif unread and len(inert) < len(results):
            # The user may change these, unless a higher derivative is going to need them.
            ctx.unread = {n: (tensors[n], version_of(tensors[n])) for n in unread}
            ctx.save_for_backward(
                *[None if n in unread else t for n, t in enumerate(tensors)], *kept
            )
        else:
            ctx.save_for_backward(*tensors, *kept)
        if inert:
            ctx.mark_non_differentiable(*[results[number] for number in inert])
        if len(results) > 1:
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.executable
        is_traced = is_dynamo_compiling()
        saved, unread = ctx.saved_tensors, ctx.unread
        inputs, kept = saved[: len(found.signature)], saved[len(found.signature) :]
        if unread:
            inputs = tuple([unread[n][0] if n in unread else t for n, t in enumerate(inputs)])
            if not (is_traced or torch_internals.keeps_the_graph()):
                ctx.unread = None
        if ctx.exact is None and not (is_traced or is_grad_enabled() or has_tangents()):
            kinds = tuple(map(type, incoming))
            given = tuple(itertools.compress(incoming, map(_IS_GIVEN, kinds)))
            tensors, bound = inputs + given, found.latest_backward
            if bound is None or bound.kinds != kinds or not bound.fits(*tensors, *kept):
                is_usual = is_eager() and all(map(is_plain, given))
                if is_usual and found.replay is None:
                    return None, *_untaped_gradients(ctx, inputs, kept, incoming)
                bound = _bound_backward(found, tensors, kept[0], incoming) if is_usual else None
            if bound is not None:
                return bound.arrange((*bound.replay(tensors, *kept), None))
        if is_traced:
            return None, *recomputation.traced_gradients(
                found, _restored(found, ctx.exact, inputs), incoming
            )
        if any(version_of(tensor) != version for tensor, version in (unread or {}).values()):
            raise RuntimeError(
                "a tensor was changed in place after the formula was evaluated, and this kind of "
                "backward needs it. Use a clone"
            )
        return None, *recomputation.gradients(found, _restored(found, ctx.exact, inputs), incoming)


run_as_one_node = torch_internals.direct_apply(_Routine)


def _trailed(ctx: Any, found: Executable, tensors: _Tensors) -> tuple[_Tensors, _Tensors]:
    """The results, and what backward needs."""
    template, needs = found.template, found.needs
    trail = Trail(template.engine, template.stepwise, tensors, needs)
    # The hooks are for what the Function saves, and not for a graph apart.
    with _UNCHANGED if ctx.exact is None else torch_internals.without_saved_tensor_hooks():
        results = template.routine.run(trail, [*tensors, *found.parameters])
    results, ctx.way = trail.finish(results)
    return tuple(results), tuple(trail.kept)


def _untaped_gradients(
    ctx: Any, inputs: _Tensors, kept: _Tensors, incoming: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    found, engine = ctx.executable, ctx.executable.template.engine
    _check_unchanged(found, inputs)
    if found.launch is None:
        return ctx.way.gradients(engine, kept, incoming)
    program, (p,), wanted = found.launch.program, found.parameters, [False, *found.needs]
    incoming = (*incoming, *[None] * len(kept))  # for the state
    launch = functools.partial(prepared.launch_adding, [None] * len(inputs))
    _, *gradients = rules.differentiate(
        launch, program, inputs + kept, p, engine.request, wanted, incoming
    )
    return gradients


def _bound_backward(
    found: Executable, tensors: _Tensors, arena: Tensor, incoming: Sequence[Tensor | None]
) -> BoundBackward | None:
    """For the inputs and the gradients that have come. None if no tape can serve."""
    layouts, recording = modes.signature(tensors), found.template.recording
    assert recording is not None
    if not (arena.dtype == torch.uint8 and arena.is_cpu and arena.is_contiguous()):  # by a hook
        return None
    kinds = tuple(map(type, incoming))
    if bound := found.backwards.get((layouts, kinds)):  # only layouts that come again get a test
        bound.fits = bound.fits or torch_internals.layout_test((*tensors, arena))
        found.latest_backward = bound
        return bound
    _check_unchanged(found, tensors[: len(found.signature)])
    backward = recording.backward(tuple([None if g is None else g.stride() for g in incoming]))
    replay = backward and backward.tape.bind(layouts, found.parameters, False)
    if backward is None or replay is None:
        return None
    bound = found.backwards[layouts, kinds] = BoundBackward(replay, backward.arrange, kinds)
    return bound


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
