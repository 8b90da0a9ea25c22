"""Programs that are matrix products, which BLAS runs. Their gradients are such programs too."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends.interface import Job, Launch
from fastfuzzy._ir.program import Axes, Program, Value

# BLAS adds term after term, and equal terms all round the same way: each may cost 2e-8. So a
# float32 product is cut into pieces. A value may err by 1e-6 times p, and a gradient by 1e-5.
_TERMS_PER_P, _GRADIENT_TERMS, _MOST_PIECES = 32, 256, 8
# A small result may have any number of pieces. So many of their values are held at once.
_SMALL_RESULT, _VALUES_AT_ONCE = 2**17, 2**19

_Term = tuple[int, int]  # two inputs


class _Roles(NamedTuple):
    """The axes of a batched product, by the part that they play."""

    batch: list[int | None]
    rows: list[int | None]
    inner: list[int | None]
    cols: list[int | None]


def piece_for(p: float | Tensor) -> int:
    """How many terms of a value's float32 product are summed at once."""
    return max(int(p), 1) * _TERMS_PER_P


def keeps_float32(p: int, length: int, results: int) -> bool:
    """Whether a product with sums of this length is taken in float32, and not in float64."""
    return length <= piece_for(p) * _MOST_PIECES or results <= _SMALL_RESULT


def terms_of(program: Program) -> list[list[_Term]]:
    """Each output as a sum of matrix products. Empty if one is anything else."""
    if program.reducer.has_state or program.is_guarded or program.domain is not None:
        return []
    if any(step.op not in ("load", "multiply", "add") for step in program.steps):
        return []
    found = [_terms(program, output.value, output.axes) for output in program.outputs]
    return found if all(found) else []


def _terms(program: Program, value: Value, kept: Axes) -> list[_Term]:
    op, arguments, _ = program.steps[value]
    if op == "add":
        first, second = (_terms(program, argument, kept) for argument in arguments)
        return first + second if first and second else []
    if op != "multiply" or any(program.steps[each].op != "load" for each in arguments):
        return []
    a, b = (int(program.steps[each].parameters[0]) for each in arguments)
    left, right = set(program.inputs[a].axes), set(program.inputs[b].axes)
    grid = {axis for spec in program.inputs for axis in spec.axes}
    is_product = left - right and right - left and left ^ right <= set(kept) < left | right
    return [(a, b)] if is_product and left | right == grid else []


class Mirror(NamedTuple):
    """If a product's two factors are one tensor, one product gives the sum of their gradients."""

    factors: tuple[int, ...]  # the inputs
    incoming: int  # the input that is to be added to its own mirror image
    image: list[int]  # its dimensions, with the factors' own axes swapped
    first: Program  # which has only the first factor's gradient


def mirror_of(gradient: Program) -> Mirror | None:
    """For the gradient of one product by both its factors."""
    terms, factors = terms_of(gradient), [output.gradient_of for output in gradient.outputs]
    if [len(each) for each in terms] != [1, 1] or None in factors:
        return None
    one, other = [number for number in factors if number is not None]
    incoming = max(terms[0][0])  # it follows the product's own inputs
    if [{*each[0]} for each in terms] != [{incoming, other}, {incoming, one}]:
        return None
    left, right, axes = (gradient.inputs[number].axes for number in (one, other, incoming))
    pairs = [(a, b) for a, b in zip(left, right, strict=False) if a != b]
    if len(left) != len(right) or any(a in right or b in left for a, b in pairs):
        return None
    swapped = {**dict(pairs), **{b: a for a, b in pairs}}
    first = dataclasses.replace(gradient, outputs=gradient.outputs[:1])
    return Mirror((one, other), incoming, [axes.index(swapped.get(a, a)) for a in axes], first)


def run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """For autograd and tracers to see. It is in float64, which autocast and TF32 leave alone."""
    sizes: dict[int | None, int] = dict(enumerate(program.sizes([t.shape for t in tensors])))

    def product(term: _Term, kept: Axes) -> Tensor:
        first, second, roles = _factors(program, tensors, term, kept)
        axes = roles.batch + roles.rows + roles.cols
        result = torch.bmm(first.double(), second.double()).view([sizes[a] for a in axes])
        return result.permute([axes.index(axis) for axis in kept])

    return [
        functools.reduce(torch.add, [product(term, axes) for term in terms]).to(dtype)
        for terms, (_, axes, dtype, _) in zip(terms_of(program), program.outputs, strict=True)
    ]


def prepare(job: Job) -> Launch:
    program = job.program
    outputs = [*zip(terms_of(program), program.outputs, job.outputs, strict=True)]

    @torch.no_grad()
    def launch(tensors: Sequence[Tensor], p: float | Tensor) -> None:
        piece = _GRADIENT_TERMS if program.derivation else piece_for(p)
        for terms, spec, output in outputs:
            target = tensors[output.tensor]
            # In memory order, so that the product can usually be written in place.
            dims = sorted(range(target.dim()), key=target.stride, reverse=True)
            order = [spec.axes[dim] for dim in dims]
            for number, term in enumerate(terms):
                first, second, (batch, rows, _, cols) = _factors(program, tensors, term, order)
                result = _matrices(target, spec.axes, batch, rows, cols)
                _multiply(first, second, result, piece, adds=number > 0)
                if result.data_ptr() != target.data_ptr():
                    arranged = target.permute([spec.axes.index(a) for a in batch + rows + cols])
                    arranged.copy_(result.view(arranged.shape))

    return launch


def _factors(
    program: Program, tensors: Sequence[Tensor], term: _Term, kept: Sequence[int | None]
) -> tuple[Tensor, Tensor, _Roles]:
    """Two batches of matrices. The second has the last kept axis, so that this is a column's."""
    a, b = term if kept[-1] in program.inputs[term[1]].axes else reversed(term)
    left, right = program.inputs[a].axes, program.inputs[b].axes
    batch, rows, inner, cols = roles = _roles(left, right, kept)
    first = _matrices(tensors[a], left, batch, rows, inner)
    return first, _matrices(tensors[b], right, batch, inner, cols), roles


def _matrices(tensor: Tensor, axes: Axes, *groups: list[int | None]) -> Tensor:
    """One dimension for each group of axes."""
    sizes = [math.prod([tensor.shape[axes.index(axis)] for axis in group]) for group in groups]
    return tensor.permute([axes.index(axis) for group in groups for axis in group]).reshape(sizes)


def _roles(left: Axes, right: Axes, kept: Sequence[int | None]) -> _Roles:
    return _Roles(
        batch=[axis for axis in kept if axis in left and axis in right],
        rows=[axis for axis in kept if axis not in right],
        inner=[axis for axis in left if axis not in kept],
        cols=[axis for axis in kept if axis not in left],
    )


def _multiply(first: Tensor, second: Tensor, result: Tensor, piece: int, adds: bool) -> None:
    """Autocast leaves calls with `out` alone."""
    pieces = 1 if result.dtype == torch.float64 else -(-first.shape[-1] // piece)
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    is_rounded = precision not in ("none", "ieee")
    if result.dtype != torch.float64 and (pieces > _MOST_PIECES or is_rounded):
        if is_rounded or result.numel() > _SMALL_RESULT or len(result) > pieces:
            exact = first.double() @ second.double()
        else:
            exact = torch.stack(
                [_in_pieces(*pair, piece) for pair in zip(first, second, strict=True)]
            )
        result.copy_(exact + result if adds else exact)
        return
    # BLAS's kernels for thin matrices would add onto the result, making one long sum after all.
    scratch = torch.empty_like(result) if adds or pieces > 1 else result
    for a, b in zip(first.tensor_split(pieces, -1), second.tensor_split(pieces, -2), strict=True):
        if adds:
            result += torch.bmm(a, b, out=scratch)
        else:
            torch.bmm(a, b, out=result)
        adds = True


def _in_pieces(first: Tensor, second: Tensor, piece: int) -> Tensor:
    """The product of two float32 matrices, in float64. Many pieces make one batch."""
    (rows, length), columns = first.shape, second.shape[1]
    whole, at_once = length // piece * piece, max(1, _VALUES_AT_ONCE // (rows * columns))
    total = first[:, whole:].double() @ second[whole:].double()
    lefts = first[:, :whole].unflatten(1, (-1, piece)).transpose(0, 1)
    rights = second[:whole].unflatten(0, (-1, piece))
    scratch = first.new_empty(min(at_once, len(lefts)), rows, columns)
    for left, right in zip(lefts.split(at_once), rights.split(at_once), strict=True):
        total += torch.bmm(left, right, out=scratch[: len(left)]).sum(0)
    return total
