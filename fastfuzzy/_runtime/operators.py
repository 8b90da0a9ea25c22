"""The operators that `torch.compile` is shown.

`evaluate` plans while the graph is traced, and dissolves into `run` or into a contraction's own
operations. `run` stays opaque. With symbolic sizes or a changing p it is `run` that plans, at each
call, so one graph serves them all. `run_on_tuples` is its twin for a relation, or a mask that may
be listed. It reads values on the host and keeps what it sorts, so CUDA graphs must leave it out.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._ir import text
from fastfuzzy._ir.gradient import gradient, usually_given
from fastfuzzy._ir.program import PLANES, Derivation, Program, Step
from fastfuzzy._plan import planner
from fastfuzzy._runtime import prepared, rules, strategies, transformed
from fastfuzzy._sparse import algebra, programs

# The programs whose state has gone through a saved-tensor hook, which may have rounded it.
_hooked: set[tuple[Step, ...]] = set()
# The storages of those of their states that have not. Any other is computed again.
_untouched: weakref.WeakSet[Any] = weakref.WeakSet()


def _arguments(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str
) -> tuple[Any, ...]:
    """A float argument is a constant of the graph, so a p that changes comes as a tensor."""
    fixed, changing = (1.0, p) if isinstance(p, Tensor) else (p, None)
    return text.encode(program), list(tensors), fixed, changing, request


def apply(
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor,
    request: str,
    lists_masks: bool = False,
) -> Sequence[Tensor]:
    arguments = _arguments(program, tensors, p, request)
    if program.domain is not None or (lists_masks and program.mask is not None):
        return torch.ops.fastfuzzy.run_on_tuples(*arguments)
    return torch.ops.fastfuzzy.run(*arguments)


def evaluate(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str
) -> Tensor:
    return torch.ops.fastfuzzy.evaluate(*_arguments(program, tensors, p, request))


torch.library.define(
    "fastfuzzy::evaluate",
    "(str program, Tensor[] tensors, float fixed_p, Tensor? p, str request) -> Tensor",
)


@torch.library.impl("fastfuzzy::evaluate", "CompositeImplicitAutograd")
def _evaluate(
    encoded: str, tensors: list[Tensor], fixed_p: float, p: Tensor | None, request: str
) -> Tensor:
    program, exponent = text.decode(encoded), fixed_p if p is None else p
    if p is None and all(type(size) is int for tensor in tensors for size in tensor.shape):
        plan = planner.plan_for(program, tensors, fixed_p, request or selection.requested())
        plan = plan.unchecked
        run = functools.partial(apply, lists_masks=planner.may_list_its_mask(plan, program))
        return strategies.follow(plan, run, program, tensors, fixed_p, request)
    parts = planner.hoisting(program, frozenset(range(program.rank)))
    run = functools.partial(apply, lists_masks=True)
    return strategies.stream(parts, run, program, tensors, exponent, request)


def _run(
    lists_masks: bool,
    program: str,
    tensors: list[Tensor],
    fixed_p: float,
    p: Tensor | None,
    request: str,
) -> list[Tensor]:
    decoded, exponent = text.decode(program), fixed_p if p is None else prepared.on_the_host(p)
    operands, request = list(tensors), request or selection.requested()
    if _hooked and decoded.derivation and (origin := decoded.derivation.program).steps in _hooked:
        inputs = len(origin.inputs)
        if origin.reducer.has_state and tensors[inputs].untyped_storage() not in _untouched:
            _, operands[inputs] = _results(origin, tensors[:inputs], exponent, request, lists_masks)
    results = _results(decoded, operands, exponent, request, lists_masks)
    results = _as_promised(decoded, tensors, results)
    if decoded.reducer.has_state and torch_internals.has_saved_tensor_hooks():
        _hooked.add(decoded.steps)
    elif decoded.reducer.has_state and _hooked:
        _untouched.add(results[-1].untyped_storage())
    return results


def _results(
    program: Program, tensors: list[Tensor], p: float | Tensor, request: str, lists_masks: bool
) -> list[Tensor]:
    origin = program if program.derivation is None else program.derivation.program
    if origin.reducer.has_state and origin.domain is None:
        plan, inputs = planner.plan_for(origin, tensors, p, request), tensors[: len(origin.inputs)]
        if lists_masks and origin.mask is not None and planner.on_its_mask(plan, origin, inputs):
            tensors = [*inputs, algebra.snapshot(tensors[origin.mask]), *tensors[len(inputs) :]]
            program = _on_its_mask(program)
        elif results := _by_contraction(plan, origin, program, tensors, p, request):
            return results
    return prepared.launch(program, tensors, p, request)


def _on_its_mask(program: Program) -> Program:
    if program.derivation is None:
        return programs.on_its_mask(program)
    origin, wanted, p_wanted, given = program.derivation
    return gradient(Derivation(programs.on_its_mask(origin), (*wanted, False), p_wanted, given))


def _by_contraction(
    plan: planner.Plan,
    origin: Program,
    program: Program,
    tensors: list[Tensor],
    p: float | Tensor,
    request: str,
) -> list[Tensor] | None:
    """A quantifier or its first gradient, if that is the plan."""
    if program.derivation is not None:
        _, _, p_wanted, given = program.derivation
        if p_wanted or given != usually_given(origin):
            return None
    if (contraction := plan.unchecked.contraction) is None:
        return None
    assert isinstance(p, float)
    apply_part = prepared.launch if program.derivation is None else transformed.apply
    contract = functools.partial(strategies.contracted, contraction, apply_part, origin, p, request)
    if program.derivation is None:
        return contract(*tensors, with_state=True)
    *inputs, _state, incoming = tensors
    numbers = [output.gradient_of for output in program.outputs if output.gradient_of is not None]

    def result(*varied: Tensor) -> Tensor:
        operands = {**dict(enumerate(inputs)), **dict(zip(numbers, varied, strict=True))}
        return contract(*operands.values())[0]

    return list(torch.func.vjp(result, *[inputs[number] for number in numbers])[1](incoming))


def _empty_results(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    shapes = [tensor.shape for tensor in tensors]
    sizes, results = program.sizes(shapes), []
    for output in program.outputs:
        shape, source = program.shape_of(output, sizes, shapes), output.gradient_of
        if source is None or program.inputs[source].is_state:
            results.append(tensors[0].new_empty(shape, dtype=output.dtype))
        else:
            results.append(torch.empty_like(tensors[source]))
    if program.reducer.has_state:
        results.append(results[0].new_empty((len(PLANES), *results[0].shape), dtype=program.dtype))
    return results


def _as_promised(program: Program, tensors: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """Compiled code relies on the strides that the fake implementation gave."""
    return [
        result if result.stride() == promised.stride() else promised.copy_(result)
        for result, promised in zip(results, _empty_results(program, tensors), strict=True)
    ]


def _fake(program: str, tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return _empty_results(text.decode(program), tensors)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    encoded, tensors, ctx.fixed_p, p, ctx.request = inputs
    ctx.program = text.decode(encoded)
    ctx.save_for_backward(p, *tensors, *output[len(ctx.program.outputs) :])
    ctx.set_materialize_grads(False)


def _backward(run: rules.Apply, ctx: Any, incoming: list[Tensor | None]) -> tuple[Any, ...]:
    p, *tensors = ctx.saved_tensors
    _, inputs_wanted, _, p_wanted, _ = ctx.needs_input_grad
    exponent, wanted = ctx.fixed_p if p is None else p, (bool(p_wanted), *inputs_wanted)
    by_p, *by_input = rules.differentiate(
        run, ctx.program, tensors, exponent, ctx.request, wanted, incoming
    )
    return None, by_input, None, by_p, None


def _vmap(
    info: Any,
    in_dims: tuple[Any, ...],
    program: str,
    tensors: list[Tensor],
    fixed_p: float,
    p: Tensor | None,
    request: str,
) -> tuple[list[Tensor], list[int]]:
    _, dims, _, p_dim, _ = in_dims
    exponent, decoded = fixed_p if p is None else p, text.decode(program)
    return rules.batch(apply, decoded, tensors, exponent, request, info.batch_size, (p_dim, *dims))


def _register(name: str, lists_masks: bool) -> None:
    def run(
        program: str, tensors: list[Tensor], fixed_p: float, p: Tensor | None, request: str
    ) -> list[Tensor]:
        return _run(lists_masks, program, tensors, fixed_p, p, request)

    tags = modes.NOT_FOR_GRAPHS if lists_masks else ()
    operator = torch.library.custom_op(name, run, mutates_args=(), tags=tags)
    backward = functools.partial(_backward, functools.partial(apply, lists_masks=lists_masks))
    operator.register_fake(_fake)
    operator.register_autograd(backward, setup_context=_remember)
    operator.register_vmap(_vmap)


_register("fastfuzzy::run", lists_masks=False)
_register("fastfuzzy::run_on_tuples", lists_masks=True)
