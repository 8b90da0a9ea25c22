"""Evaluates the body inside the reduction, forward and again backward, so no grid is stored."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastfuzzy import _layout
from fastfuzzy._autograd import (
    Reduction,
    direct_apply,
    gradients_by_reference,
    kernel_can_differentiate,
)
from fastfuzzy._backends import reference
from fastfuzzy._backends.interface import FormulaKernels
from fastfuzzy._formula import unfused
from fastfuzzy._formula.lowering import Problem, Shape

# An operand this many times smaller than the grid is cheaper to copy than to gather from.
_SMALL = 4
# Values alive at once in a block of the reference.
_BLOCK_VALUES = 2**22


@functools.lru_cache(maxsize=4096)
def _arrange(
    shape: Shape, on_cpu: bool, *layouts: _layout.Layout
) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """An order of the axes whose fastest one is long, and which operands to copy into it."""
    operands = tuple([_layout.broadcast(layout, len(shape)) for layout in layouts])
    order = _layout.memory_order(shape, operands)
    small = [_layout.reuse(shape, strides) >= _SMALL for strides in operands]
    # A large operand is read where it lies. The CPU can gather from it; a GPU needs its order.
    long_enough = min(max(shape), 256 if all(small) else 32 if on_cpu else 2)
    fastest = next(dim for dim in reversed(order) if shape[dim] >= long_enough)
    order = (*[dim for dim in order if dim != fastest], fastest)
    return order, tuple([s and own[fastest] > 1 for s, own in zip(small, operands, strict=True)])


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    strides = _layout.dense_strides(tensor.shape, order)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _laid_out(
    shape: Shape, tensors: Sequence[Any]
) -> tuple[tuple[int, ...], Sequence[Any], list[_layout.Layout]]:
    layouts = [*map(_layout.layout_of, tensors)]
    order, copies = _arrange(shape, tensors[-1].is_cpu, *layouts)
    if True in copies:
        tensors = [_in_order(t, order) if c else t for t, c in zip(tensors, copies, strict=True)]
        layouts = [*map(_layout.layout_of, tensors)]
    return order, tensors, layouts


class FusedQuantifier(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[FormulaKernels, Problem, Reduction],
        guard: Tensor | None,
        *atoms: Tensor,
    ) -> Tensor:
        kernels, problem, reduction = call
        order, (mask, *inputs), layouts = _laid_out(problem.shape, (guard, *atoms))
        state, result = reduction.allocate(atoms[0])
        grid = _layout.pmean_grid(problem.shape, order, problem.dims, result.stride(), *layouts)
        kernels.formula_forward(grid, problem.mean, problem.body, (mask, state, result, *inputs))
        ctx.save_for_backward(state, guard, *atoms)
        ctx.call = call
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        state, guard, *atoms = ctx.saved_tensors
        kernels, problem, reduction = ctx.call
        wanted = ctx.needs_input_grad[2:]
        if not kernel_can_differentiate(gradient):
            on_the_grid = functools.partial(unfused.by_reference, problem, reduction, guard)
            return None, None, *gradients_by_reference(on_the_grid, atoms, wanted, gradient)

        order, (mask, *inputs), layouts = _laid_out(problem.shape, (guard, *atoms))
        results = [torch.empty_like(t) if w else None for t, w in zip(inputs, wanted, strict=True)]
        layouts += map(_layout.layout_of, results)
        grid = _layout.pmean_grid(problem.shape, order, problem.dims, gradient.stride(), *layouts)
        # A saved-tensor hook may have changed the state's strides.
        operands = (mask, state.contiguous(), gradient, *inputs, *results)
        kernels.formula_backward(grid, problem.mean, problem.body, operands)
        return None, None, *results


by_kernels = direct_apply(FusedQuantifier)


def by_blocks(problem: Problem, guard: Tensor | None, atoms: Sequence[Tensor]) -> Tensor:
    """Streaming in plain PyTorch, for any device and any p. Keeps the reduced axes."""
    block = max(2**12, _BLOCK_VALUES // len(problem.body.nodes))

    def of_block(shape: Shape, guard: Tensor | None, *atoms: Tensor) -> tuple[Tensor, ...]:
        values = unfused.body_by_reference(problem, guard, atoms).expand(shape)
        return tuple(reference.moments(values, guard, problem.dims, problem.mean))

    def moments(shape: Shape, tensors: Sequence[Any]) -> reference.Moments:
        if math.prod(shape) <= block:
            parts = checkpoint(
                of_block, shape, *tensors, use_reentrant=False, preserve_rng_state=False
            )
            return reference.Moments(*parts)
        dim = shape.index(max(shape))
        sizes = [shape[dim] // 2, shape[dim] - shape[dim] // 2]
        pieces = [
            (t, t) if t is None or t.shape[dim] == 1 else t.split(sizes, dim) for t in tensors
        ]
        halves = [
            moments((*shape[:dim], size, *shape[dim + 1 :]), half)
            for size, half in zip(sizes, zip(*pieces, strict=True), strict=True)
        ]
        planes = zip(*halves, strict=True)
        if dim in problem.dims:
            return reference.merge(reference.Moments(*map(torch.stack, planes)), problem.mean.p)
        return reference.Moments(*[torch.cat(plane, dim) for plane in planes])

    return reference.finish(moments(problem.shape, (guard, *atoms)), problem.mean)
