"""One program under `torch.func.grad` and `vmap`, which cannot use an operator's autograd rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._base import modes
from fastfuzzy._ir.program import Program
from fastfuzzy._runtime import prepared, rules


def apply(
    program: Program, tensors: Sequence[Tensor], p: float | Tensor, request: str
) -> Sequence[Tensor]:
    """The outputs, and then the state. Any other mode gets the reference."""
    if modes.suits_torch_func([*tensors, p] if isinstance(p, Tensor) else tensors):
        return _Transformed.apply(program, request, p, *tensors)
    return reference.run(program, tensors, p, with_state=True)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(program: Program, request: str, p: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(prepared.launch(program, tensors, p, request))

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
        found = rules.differentiate(apply, ctx.program, tensors, p, ctx.request, wanted, incoming)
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
        results, result_dims = rules.batch(apply, program, tensors, p, request, size, dims)
        return tuple(results), tuple(result_dims)
