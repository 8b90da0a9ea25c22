"""The one place that chooses a call's route, and the autograd Functions at the ends of two."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import reference, selection
from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._base.modes import Signature, is_eager, signature
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, is_plain
from fastfuzzy._ir.gradient import gradient, usually_given
from fastfuzzy._ir.program import Derivation, Program
from fastfuzzy._plan import planner
from fastfuzzy._runtime import operators, rules, strategies
from fastfuzzy._runtime.prepared import Prepared, exponent_kind, on_the_host, prepare
from fastfuzzy._sparse import algebra, programs


class Call(NamedTuple):
    """An eager call, apart from its tensors."""

    prepared: Prepared
    p: float | Tensor  # as the launch takes it
    with_state: bool


def apply(
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor = 1.0,
    request: str | None = None,
    with_state: bool = False,
) -> Sequence[Tensor]:
    """The outputs, and then the state if it is asked for. `request` names the back end."""
    everything: Sequence[Any] = tensors if type(p) is float else (*tensors, p)
    if is_eager() and all(map(is_plain, everything)):
        value = p if type(p) is float else on_the_host(p)
        request = selection.requested() if request is None else request
        prepared = prepare(program, signature(tensors), exponent_kind(value), request)
        if prepared.is_fused or has_saved_tensor_hooks():
            return apply_directly(Call(prepared, value, with_state), p, *tensors)
        return reference.run(program, tensors, p, with_state)
    route = _indirect_route(program, everything)
    if route is not _by_reference:
        return route(program, tensors, p, request)
    if is_eager():  # a back end that was asked for in vain raises all the same
        selection.resolve(selection.requested(), tensors[0].device)
    return reference.run(program, tensors, p, with_state)


def _indirect_route(program: Program, tensors: Sequence[Any]) -> Any:
    # Inductor fuses connectives with their neighbours, which an opaque operator would prevent.
    if modes.suits_the_operator(tensors) and (
        program.reducer.has_state or program.derivation or program.domain
    ):
        return _by_reference if isinstance(program.reducer.eps, Tensor) else _by_operator
    return _transformed if modes.suits_torch_func(tensors) else _by_reference


def _by_operator(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str | None
) -> Sequence[Tensor]:
    return operators.apply(program, tensors, p, request or selection.in_use())


def _transformed(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str | None
) -> Sequence[Tensor]:
    request = selection.requested() if request is None else request
    return _Transformed.apply(program, request, p, *tensors)


def _by_reference(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str | None
) -> Sequence[Tensor]:
    return reference.run(program, tensors, p, with_state=True)


def evaluate(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, forced: str | None = None
) -> Tensor:
    """A quantifier's result, by the strategy that suits its sizes. Tests force each one."""
    everything: Sequence[Any] = tensors if type(p) is float else (*tensors, p)
    if can_plan(everything):
        shapes, request = tuple([tensor.shape for tensor in tensors]), selection.requested()
        whole_p = planner.whole_exponent(p)
        plan = planner.plan(program, shapes, whole_p, request, tensors[0].device, forced)
        if (
            program.mask is not None
            and not forced
            and is_eager()
            and planner.on_its_mask(plan, program, tensors)
        ):
            listed = algebra.snapshot(tensors[program.mask])
            return apply(programs.on_its_mask(program), [*tensors, listed], p)[0]
        return strategies.follow(plan, apply, program, tensors, p, request)
    if modes.suits_the_operator(everything):
        is_hooked = (
            program.reads_p and not isinstance(p, Tensor) and modes.was_compiled_under_hooks()
        )
        # A tensor p keeps a contraction's sums inside the operator, where no hook can round them.
        p = torch.tensor(p, dtype=torch.float64, device="cpu") if is_hooked else p
        return operators.evaluate(program, tensors, p, selection.in_use())
    return reference.run(program, tensors, p)[0]


def direct_call(program: Program, tensors: Sequence[Tensor], p: float, request: str) -> Call | None:
    """For a caller that keeps it. None if an eager call would not go straight to one launch."""
    if program.reducer.has_state:
        shapes = tuple([tensor.shape for tensor in tensors])
        plan = planner.plan(
            program, shapes, planner.whole_exponent(p), request, tensors[0].device, None
        )
        if plan.contraction or plan.parts or planner.may_list_its_mask(plan, program):
            return None
    prepared = prepare(program, signature(tensors), exponent_kind(p), request)
    return Call(prepared, p, False) if prepared.is_fused else None


def can_plan(tensors: Sequence[Any]) -> bool:
    """Whether the sizes are plain numbers, and nothing has to see the operations on the grid."""
    return (is_eager() and all(map(is_plain, tensors))) or modes.suits_torch_func(tensors)


class _Direct(torch.autograd.Function):
    """For eager calls. `forward(ctx, ...)` costs the least, but cannot serve `torch.func`."""

    @staticmethod
    def forward(ctx: Any, call: Call, p: float | Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        prepared, value, with_state = call
        outputs = prepared.run(tensors, value)
        # A hook may round what it is given, which the state cannot bear: n alone overflows float16.
        is_hooked = has_saved_tensor_hooks()
        ctx.setting = prepared, value, p, is_hooked
        if is_hooked:
            specs = enumerate(prepared.program.inputs)
            ctx.exact = {n: tensors[n] for n, spec in specs if spec.is_state or spec.is_index}
        if prepared.has_state:
            state = outputs[-1] if with_state else outputs.pop()
            ctx.save_for_backward(*tensors, None if is_hooked else state)
        else:
            ctx.save_for_backward(*tensors)
        if prepared.inert and prepared.inert.issuperset(_needing_gradients(ctx)):
            ctx.mark_non_differentiable(*outputs)
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        prepared, value, _, is_hooked = ctx.setting
        saved = ctx.saved_tensors
        is_usual = len(incoming) == 1 and not (is_hooked or torch.is_grad_enabled())
        if is_usual and is_eager() and is_plain(incoming[0]):
            tensors = saved + incoming
            derived, arrange = _prepare_gradient(prepared, ctx.needs_input_grad, signature(tensors))
            return None, *arrange(derived.run(tensors, value))
        return None, *_differentiate_again(ctx, saved, incoming)


def _needing_gradients(ctx: Any) -> list[int | None]:
    """The inputs' numbers, and None for p."""
    _, p_wanted, *wanted = ctx.needs_input_grad
    return [*[None] * p_wanted, *[number for number, needs in enumerate(wanted) if needs]]


apply_directly = torch_internals.direct_apply(_Direct)


@caches.memo
def _prepare_gradient(
    forward: Prepared, needs: tuple[bool, ...], found: Signature
) -> tuple[Prepared, rules.Arrangement]:
    _check_unchanged(forward, found)
    _, p_wanted, *wanted = needs
    given = usually_given(forward.program)
    program = gradient(Derivation(forward.program, tuple(wanted), p_wanted, given))
    return Prepared(program, found, forward.p_kind, forward.request), rules.arrangement(program)


def _differentiate_again(
    ctx: Any, saved: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """By the route that suits backward: for a higher derivative, hooks, a batch or a trace."""
    forward, _, p, is_hooked = ctx.setting
    program = forward.program
    tensors = list(saved[: len(program.inputs)])
    if is_hooked:
        tensors = [ctx.exact.get(i, t).to(program.inputs[i].dtype) for i, t in enumerate(tensors)]
    _check_unchanged(
        forward, [(tensor.shape, None, tensor.dtype, tensor.device) for tensor in tensors]
    )
    present = [tensor for tensor in (*tensors, *incoming, p) if isinstance(tensor, Tensor)]
    is_direct = is_eager() and all(map(is_plain, present))
    route = _with_state if is_direct else _indirect_route(program, present)
    if program.reducer.has_state:
        # The saved state has no history, and another route's arithmetic may round differently.
        tensors.append(route(program, tensors, p, forward.request)[-1])
        if len(incoming) == 1:  # the state was not among the outputs
            incoming = (*incoming, None)
    wanted = ctx.needs_input_grad[1:]
    return rules.differentiate(route, program, tensors, p, forward.request, wanted, incoming)


def _check_unchanged(forward: Prepared, found: Sequence[tuple[Any, ...]]) -> None:
    for (shape, _, *kind), (new_shape, _, *new_kind) in zip(forward.signature, found, strict=False):
        if (shape, kind) != (new_shape, new_kind):
            raise RuntimeError(
                "a tensor was changed through `.data` between forward and backward: it was "
                f"{tuple(shape)}, {kind[0]} on {kind[1]}, and is now "
                f"{tuple(new_shape)}, {new_kind[0]} on {new_kind[1]}"
            )


_with_state = functools.partial(apply, with_state=True)


class _Transformed(torch.autograd.Function):
    """For `torch.func.grad` and `vmap`, which cannot use a registered operator's autograd rule."""

    @staticmethod
    def forward(program: Program, request: str, p: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        value = on_the_host(p)
        prepared = prepare(program, signature(tensors), exponent_kind(value), request)
        return tuple(prepared.run(tensors, value))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.program, ctx.request, p, *tensors = inputs
        ctx.fixed_p, changing_p = (None, p) if isinstance(p, Tensor) else (p, None)
        ctx.save_for_backward(changing_p, *tensors, *output[len(ctx.program.outputs) :])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        changing_p, *tensors = ctx.saved_tensors
        p, wanted = ctx.fixed_p if changing_p is None else changing_p, ctx.needs_input_grad[2:]
        found = rules.differentiate(
            _with_state, ctx.program, tensors, p, ctx.request, wanted, incoming
        )
        return None, None, *found

    @staticmethod
    def vmap(
        info: Any,
        in_dims: tuple[Any, ...],
        program: Program,
        request: str,
        p: Any,
        *tensors: Tensor,
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        size, dims = info.batch_size, in_dims[2:]
        results, result_dims = rules.batch(_with_state, program, tensors, p, request, size, dims)
        return tuple(results), tuple(result_dims)
