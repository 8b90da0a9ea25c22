"""The autograd Functions around the kernels.

They use `forward(ctx, ...)`, which costs the least per call. It cannot serve `torch.func` or a
compiler, and need not: `_modes` sends those to the reference before a Function is reached.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _layout, _modes
from fastfuzzy._backends import reference
from fastfuzzy._backends.interface import Connective, Kernels, PMean, arithmetic_dtype


class Reduction(NamedTuple):
    mean: PMean
    dims: tuple[int, ...]
    result_shape: tuple[int, ...]
    result_dtype: torch.dtype

    def allocate(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The (m, s, n) state and the result."""
        shape, dtype = self.result_shape, self.result_dtype
        if like.dtype is dtype and dtype.itemsize > 2:  # the usual case, and quicker to parse
            return like.new_empty((3, *shape)), like.new_empty(shape)
        state = like.new_empty((3, *shape), dtype=arithmetic_dtype(like.dtype))
        return state, like.new_empty(shape, dtype=dtype)

    def shaped(self, result: Tensor) -> Tensor:
        return result.reshape(self.result_shape).to(self.result_dtype)

    def by_reference(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.shaped(reference.pmean(x, mask, self.dims, self.mean))


def kernel_can_differentiate(gradient: Tensor) -> bool:
    """False for double backward, batched gradients and traced backward passes."""
    return _modes.is_eager() and not torch.is_grad_enabled() and _modes.is_plain(gradient)


def gradients_by_reference(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    gradient: Tensor,
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the inputs apart even if one is, or derives from, another.
        views = [tensor.view_as(tensor) for tensor in inputs]
        output = function(*views)
    targets = [view for view, needed in zip(views, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(output, targets, gradient, create_graph=create_graph))
    return [next(found) if needed else None for needed in wanted]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`apply` without its Python wrapper, which only prepares for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def pmean_state(
    kernels: Kernels, reduction: Reduction, x: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    state, result = reduction.allocate(x)
    shape = x.shape
    grid = _layout.pmean_grid(
        shape, None, reduction.dims, result.stride(), _layout.layout_of(mask), (shape, x.stride())
    )
    kernels.pmean_forward(grid, reduction.mean, (mask, state, result, x))
    return state, result


def pmean_gradient(
    kernels: Kernels,
    reduction: Reduction,
    x: Tensor,
    mask: Tensor | None,
    state: Tensor,
    incoming: Tensor,
) -> Tensor:
    shape, gradient = x.shape, torch.empty_like(x)
    layouts = _layout.layout_of(mask), (shape, x.stride()), (shape, gradient.stride())
    grid = _layout.pmean_grid(shape, None, reduction.dims, incoming.stride(), *layouts)
    # A saved-tensor hook may have changed the state's strides.
    kernels.pmean_backward(grid, reduction.mean, (mask, state.contiguous(), incoming, x, gradient))
    return gradient


class FusedPMean(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, call: tuple[Kernels, Reduction]
    ) -> Tensor:
        state, result = pmean_state(*call, x, mask)
        ctx.save_for_backward(x, mask, state)
        ctx.call = call
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, state = ctx.saved_tensors
        kernels, reduction = ctx.call
        if kernel_can_differentiate(gradient):
            return pmean_gradient(kernels, reduction, x, mask, state, gradient), None, None
        found = gradients_by_reference(
            lambda x: reduction.by_reference(x, mask), [x], [True], gradient
        )
        return found[0], None, None


class FusedConnective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, kernels: Kernels, spec: Connective, shape: tuple[int, ...]
    ) -> Tensor:
        strides = _layout.strides_of(x, len(shape)), _layout.strides_of(y, len(shape))
        order = _layout.memory_order(shape, strides)
        result = x.new_empty_strided(shape, _layout.dense_strides(shape, order))
        grid = _layout.make_grid(shape, order, None, (*strides, result.stride()))
        kernels.connective_forward(grid, spec, (x, y, result))
        ctx.save_for_backward(x, y)
        ctx.call = kernels, spec, order
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        kernels, spec, order = ctx.call
        wanted = ctx.needs_input_grad[:2]
        if not kernel_can_differentiate(gradient):
            found = gradients_by_reference(
                lambda x, y: reference.connective(x, y, spec), [x, y], wanted, gradient
            )
            return *found, None, None, None

        shape, rank = gradient.shape, gradient.dim()

        def launch(kernel: Any, dims: tuple[int, ...] | None, outputs: list[Tensor | None]) -> None:
            operands = (x, y, gradient, *outputs)
            strides = tuple([_layout.strides_of(operand, rank) for operand in operands])
            kernel(_layout.make_grid(shape, order, dims, strides), spec, operands)

        results = [torch.empty_like(x) if wanted[0] else None]
        results.append(torch.empty_like(y) if wanted[1] else None)
        whole = list(results)
        for side, result in enumerate(results):
            if result is not None and result.numel() != gradient.numel():
                whole[side] = None
                strides = _layout.strides_of(result, rank)
                lacking = tuple([dim for dim in range(rank) if not strides[dim]])
                outputs: list[Tensor | None] = [None, result] if side else [result, None]
                launch(kernels.connective_backward_sum, lacking, outputs)
        if whole[0] is not None or whole[1] is not None:
            launch(kernels.connective_backward, None, whole)
        return *results, None, None, None
