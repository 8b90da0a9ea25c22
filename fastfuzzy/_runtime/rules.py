"""How to differentiate and to batch a program's application, whichever route applies it."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastfuzzy._base import caches
from fastfuzzy._ir import transforms
from fastfuzzy._ir.gradient import gradient
from fastfuzzy._ir.program import Derivation, Program

# Given a program, its inputs, p and a back end's name, it returns the outputs and then the state.
Apply = Callable[[Program, Sequence[Tensor], float | Tensor, str], Sequence[Tensor]]
Arrangement = Callable[[list[Tensor]], Sequence[Tensor | None]]


def differentiate(
    apply: Apply,
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor,
    request: str,
    wanted: Sequence[bool],
    incoming: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """`tensors` are the inputs and then the state. `wanted` and the result start with p's."""
    p_wanted, *inputs_wanted = wanted
    given = tuple([tensor is not None for tensor in incoming])
    if not any(given):
        return [None] * len(wanted)
    derived = gradient(Derivation(program, tuple(inputs_wanted), p_wanted, given))
    operands = [*tensors, *[tensor for tensor in incoming if tensor is not None]]
    results = list(apply(derived, operands, p, request)) if derived.outputs else []
    by_p, *by_input = arrangement(derived)(results)
    return [
        by_p.to(p.device, p.dtype) if by_p is not None and isinstance(p, Tensor) else None,
        *by_input,
    ]


@caches.memo
def arrangement(derived: Program) -> Arrangement:
    """Puts a gradient program's results in order: p's gradient, and then each input's."""
    assert derived.derivation is not None
    places = {output.gradient_of: place for place, output in enumerate(derived.outputs)}
    sources = [None, *range(len(derived.derivation.wanted))]
    pick = operator.itemgetter(*[places.get(source, len(places)) for source in sources])
    states = [places[n] for n, spec in enumerate(derived.inputs) if spec.is_state and n in places]

    def arrange(results: list[Tensor]) -> Sequence[Tensor | None]:
        for place in states:  # only the plane of s has a gradient
            zero = torch.zeros_like(results[place])
            results[place] = torch.stack([zero, results[place], zero])
        return pick([*results, None])

    return arrange


def batch(
    apply: Apply,
    program: Program,
    tensors: Sequence[Tensor],
    p: float | Tensor,
    request: str,
    size: int,
    batch_dims: Sequence[int | None],
) -> tuple[list[Tensor], list[int]]:
    """The results with their batch dimensions. `batch_dims` starts with p's."""
    p_dim, *dims = batch_dims
    leading = []
    for tensor, dim in zip(tensors, dims, strict=True):
        leading.append(
            tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        )
    if p_dim is not None:  # a launch has one p
        assert isinstance(p, Tensor)
        members = [apply(program, [t[i] for t in leading], p[i], request) for i in range(size)]
        results = [torch.stack(each) for each in zip(*members, strict=True)]
        return results, [0] * len(results)
    pairs = zip(leading, program.inputs, strict=True)
    operands = [tensor.movedim(0, 1) if spec.is_state else tensor for tensor, spec in pairs]
    operands = [t[0] if s.is_index else t for t, s in zip(operands, program.inputs, strict=True)]
    result_dims = [0] * len(program.outputs) + ([1] if program.reducer.has_state else [])
    return list(apply(transforms.batched(program), operands, p, request)), result_dims
