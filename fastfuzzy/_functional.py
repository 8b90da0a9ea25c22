"""The fused operators as functions.

With `stable=True`, lo(u) = (1 - eps) u + eps moves a truth value off 0 and hi(u) = (1 - eps) u
moves it off 1, which keeps gradients finite and alive. With `stable=False` both are the identity.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, is_anomaly_enabled
from torch.compiler import is_dynamo_compiling

from fastfuzzy import _checks
from fastfuzzy._backends import selection
from fastfuzzy._backends.selection import requested
from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._base.torch_internals import is_eager, is_plain
from fastfuzzy._checks import Dim
from fastfuzzy._compile.routines import Subject
from fastfuzzy._ir.program import MAX_AXES, MAXIMUM, MINIMUM, Program, arithmetic_dtype
from fastfuzzy._logic import aggregators, connectives, labels
from fastfuzzy._logic.aggregators import PMEAN, PMEAN_ERROR, Family
from fastfuzzy._logic.nodes import interned
from fastfuzzy._runtime import executor, latest
from fastfuzzy._runtime.function import run_as_one_node

Truth = Tensor | float
# On so few values, by whether they are on the CPU, one torch operation outruns our launch.
_FEW = {True: 2**13, False: 2**20}
_EXTREMES: dict[str, Any] = {MINIMUM: torch.amin, MAXIMUM: torch.amax}

_aggregator_program = caches.traceable_memo(aggregators.aggregator_program)
_connective_program = caches.traceable_memo(connectives.connective_program)


def checked_aggregation(
    family: Family, x: Any, p: Any, dim: Dim, keepdim: bool, mask: Any, stable: bool, eps: Any
) -> tuple[Program, tuple[Tensor, ...], float | Tensor]:
    """An aggregator's program, its inputs and its p."""
    x = _checks.truth_tensor(x, "x")
    tensors = (x,) if mask is None else (x, _checks.aligned_mask(mask, x))
    empty = family.empty if mask is not None and x.numel() > 0 else None
    p, eps, rank = _checks.exponent_for(p, x.device), _checks.shift(stable, eps), x.dim()
    _checks.range_if_debugging(*tensors)
    rows = rank, _checks.reduced_dims(dim, rank), bool(keepdim), mask is not None
    types = x.dtype, modes.aggregate_dtype(x.dtype, x.device)
    return _aggregator_program(family.member(p, eps), *rows, empty, *types), tensors, p


def aggregate(
    family: Family, x: Any, p: Any, dim: Any, keepdim: bool, mask: Any, stable: bool, eps: Any
) -> Tensor:
    if family.reducer in _EXTREMES and mask is None and _is_left_to_torch(x, dim):
        dims = () if dim is None else _checks.reduced_dims(dim, x.dim())
        return _EXTREMES[family.reducer](x, dims, bool(keepdim))
    given = (x,) if mask is None else (x, mask)
    kinds = type(p), *(map(type, dim) if type(dim) is tuple else [type(dim)])  # as True equals 1
    arguments = family.operator, p, dim, keepdim, stable, eps, kinds
    if found := latest.recall(arguments, given):
        return run_as_one_node(found, *given)[0]
    program, tensors, p = checked_aggregation(family, x, p, dim, keepdim, mask, stable, eps)
    return _applied(program, tensors, p, arguments, given)


def aggregate_as_a_formula(family: Family, x: Tensor, dim: Dim, keepdim: bool, mask: Any) -> Tensor:
    """For the aggregators that are no single program. The mask has the shape of x."""
    tensors = [x] if mask is None else [x, _checks.aligned_mask(mask, x)]
    _checks.range_if_debugging(*tensors)
    dims, names = _checks.reduced_dims(dim, x.dim()), tuple([f"i{n}" for n in range(x.dim())])
    atoms = tuple([interned(labels.Atom(names, t.dtype, False), (), (), 1, 1) for t in tensors])
    bound = tuple([names[each] for each in dims])
    label = labels.Quantified(False, bound, family.member(aggregators.NO_P, 0.0))
    slots = len(tensors) + 1
    node = interned(label, atoms, tuple(range(len(atoms))), 1, slots)
    subject = Subject(node, tuple(range(slots)), slots, modes.aggregate_dtype(x.dtype, x.device))
    (result,), _ = executor.evaluate(subject, tensors, (aggregators.NO_P,), x.device)
    return (
        result.reshape([1 if n in dims else s for n, s in enumerate(x.shape)])
        if keepdim
        else result
    )


def traced_connective(
    meaning: labels.Connected, operands: Sequence[Tensor], parameters: Sequence[Any]
) -> Tensor:
    dtype, device = operands[0].dtype, operands[0].device
    scalars = [_checks.scalar_for(each, device).to(arithmetic_dtype(dtype)) for each in parameters]
    ranks = tuple([each.dim() for each in operands])
    program = _connective_program(meaning.kind, meaning.parameters, dtype, ranks, len(scalars))
    return executor.apply(program, [*operands, *scalars])[0]


def _applied(
    program: Program, tensors: Sequence[Tensor], p: Any, arguments: Any, given: Sequence[Any]
) -> Tensor:
    """A call can be recalled if its checks left the tensors alone, and all else is constant."""
    if is_dynamo_compiling() or not (all(map(is_, tensors, given)) and _is_constant(arguments)):
        arguments = None
    return executor.apply(program, tensors, p, arguments=arguments)[0]


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str, type)


def _is_left_to_torch(x: Tensor, dim: Any) -> bool:
    is_usual = is_eager() and is_plain(x) and x.dtype.itemsize > 2 and not is_anomaly_enabled()
    is_usual = is_usual and (dim is None or type(dim) is int) and not requested()
    return is_usual and 0 < x.numel() <= _FEW[x.is_cpu]


def pmean(
    x: Tensor,
    p: float | Tensor = 2,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    mask: Tensor | None = None,
    stable: bool = True,
    eps: float = 1e-4,
) -> Tensor:
    """The smooth maximum for "exists": mean(lo(x)^p)^(1/p) over `dim`.

    Only places where the bool `mask` is True count; it may broadcast. A row with none gives NaN.
    """
    return aggregate(PMEAN, x, p, dim, keepdim, mask, stable, eps)


def pmean_error(
    x: Tensor,
    p: float | Tensor = 2,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    mask: Tensor | None = None,
    stable: bool = True,
    eps: float = 1e-4,
) -> Tensor:
    """The smooth minimum for "for all": 1 - mean((1 - hi(x))^p)^(1/p). Arguments as in `pmean`."""
    return aggregate(PMEAN_ERROR, x, p, dim, keepdim, mask, stable, eps)


def _connective(kind: str, x: Truth, y: Truth, stable: bool, eps: float) -> Tensor:
    if found := latest.recall((kind, stable, eps), (x, y)):
        return run_as_one_node(found, x, y)[0]
    left, right = _checks.checked_operands(x, y)
    ranks = left.dim(), right.dim()
    program = _connective_program(kind, (_checks.shift(stable, eps),), left.dtype, ranks)
    return _applied(program, (left, right), 1.0, (kind, stable, eps), (x, y))


def and_prod(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The product t-norm: lo(x) lo(y)."""
    return _connective(connectives.AND, x, y, stable, eps)


def or_prob_sum(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The product t-conorm: hi(x) + hi(y) - hi(x) hi(y)."""
    return _connective(connectives.OR, x, y, stable, eps)


def implies_reichenbach(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The Reichenbach implication: 1 - lo(x) + lo(x) hi(y)."""
    return _connective(connectives.REICHENBACH, x, y, stable, eps)


def implies_goguen(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The Goguen implication: 1 where lo(x) <= y, and y / lo(x) elsewhere."""
    return _connective(connectives.GOGUEN, x, y, stable, eps)


def equiv_prod(x: Truth, y: Truth, *, stable: bool = True, eps: float = 1e-4) -> Tensor:
    """The product t-norm of the Reichenbach implications in both directions."""
    return _connective(connectives.EQUIV, x, y, stable, eps)


def backend_for(x: Tensor) -> str:
    """The name of the back end that would serve this tensor here and now."""
    x = _checks.truth_tensor(x, "x")
    if not (modes.suits_the_operator([x]) or modes.suits_torch_func([x])):
        return "reference"
    name = _backend_name(selection.in_use(), x.device)
    return name if x.numel() and x.dim() <= MAX_AXES else "reference"


@torch_internals.constant_when_compiled
def _backend_name(in_use: str, device: torch.device) -> str:
    return selection.resolve(in_use or requested(), device).name
