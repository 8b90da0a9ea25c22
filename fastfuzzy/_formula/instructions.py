"""What a formula is lowered to. Each instruction makes one more value from its *sources*.

A source counts the formula's tensors first, and then the values that have been made.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._base import modes
from fastfuzzy._base.torch_internals import is_plain
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Expression, Names
from fastfuzzy._ir.program import Axes, Program
from fastfuzzy._sparse import algebra, operators

Sources = tuple[int, ...]


class Stage(NamedTuple):
    sources: Sources
    program: Program
    variables: Names  # the grid's
    exponent: int | None  # its parameter, if it is a quantifier
    bound: Names = ()


class ClauseMean(NamedTuple):
    """A mean of the errors of all the clauses. The CPU has one kernel for both stages."""

    sources: Sources
    clauses: tuple[Stage, ...]  # on one grid. The first input is the table, or the first two are
    mean: Stage
    disjunction: str
    eps: float


class OwnCall(NamedTuple):
    """The user's operator, which gets its operands on the whole grid. A guard comes last."""

    sources: Sources
    operator: int
    axes: tuple[Axes, ...]  # of each source
    variables: Names  # the grid's
    reduced: tuple[int, ...]  # none for a connective
    empty: float
    dtype: torch.dtype


class Conversion(NamedTuple):
    sources: Sources
    dtype: torch.dtype

    def run(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype)


class Diagonal(NamedTuple):
    """Two dimensions, counted from the end, become one more at the end."""

    sources: Sources
    dims: tuple[int, int]

    def run(self, tensor: Tensor) -> Tensor:
        return tensor.diagonal(0, *self.dims)


class Mask(NamedTuple):
    """A relation's dense mask."""

    sources: Sources

    def run(self, tuples: Tensor, *extents: Tensor) -> Tensor:
        sizes = [extent.shape[0] for extent in extents]
        if modes.is_eager() and not tuples.is_meta:
            shape = " by ".join([f"{size:,}" for size in sizes])
            what = f"a relation is used where it is not sparse, and its dense mask of {shape}"
            algebra.check_fits(what, math.prod(sizes), tuples.device)
        mask = tuples.new_zeros(sizes, dtype=torch.bool)
        return mask.index_put(tuples.unbind(), mask.new_ones(()))


class Boolean(NamedTuple):
    sources: Sources
    kind: str
    axes: tuple[Axes, ...]  # of each source
    rank: int

    def run(self, *masks: Tensor) -> Tensor:
        aligned = [
            reference.aligned(*pair, self.rank) for pair in zip(masks, self.axes, strict=True)
        ]
        if self.kind == domain.NOT:
            return ~aligned[0]
        return functools.reduce(
            torch.logical_and if self.kind == domain.AND else torch.logical_or, aligned
        )


class Snapshot(NamedTuple):
    """A mask that selects tuples. It is compared here, and so by none of the launches."""

    sources: Sources

    def run(self, mask: Tensor) -> Tensor:
        return algebra.snapshot(mask) if modes.is_eager() and is_plain(mask) else mask


class Extent(NamedTuple):
    """An axis with a place for each tuple."""

    sources: Sources
    expression: Expression

    def run(self, *tensors: Tensor) -> Tensor:
        return operators.extent_of(self.expression, tensors)


class Columns(NamedTuple):
    """The tuples themselves, by variable."""

    sources: Sources
    expression: Expression

    def run(self, *tensors: Tensor) -> dict[str, Tensor]:
        columns = algebra.tuples_of(self.expression, tensors).columns
        return dict(zip(self.expression.variables, columns, strict=True))


class Results(NamedTuple):
    sources: Sources

    def run(self, *values: Any) -> tuple[Any, ...]:
        return values


Work = Stage | ClauseMean | OwnCall
Plumbing = Conversion | Diagonal | Mask | Boolean | Snapshot | Extent | Columns | Results
Instruction = Work | Plumbing


def carry_out(
    instructions: Sequence[Instruction],
    tensors: Sequence[Tensor],
    run: Callable[[Any, list[Tensor]], Any],
) -> Any:
    values = list(tensors)
    for instruction in instructions:
        values.append(run(instruction, [values[source] for source in instruction.sources]))
    return values[-1]
