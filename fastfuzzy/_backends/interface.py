"""What a kernel back end provides. csrc/launch.h mirrors these types."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastfuzzy._backends.program import Body

# The CUDA kernels take their geometry as a fixed-size argument.
MAX_AXES = 16
# Below this, raising a float32 mean to 1/p magnifies its rounding too much.
MIN_KERNEL_P = 0.1

Operands = Sequence[Tensor | None]


class Grid(NamedTuple):
    """An index space: `kept` axes that number the rows, then the axes that run along a row.

    There is at least one of each kind, and within a kind the slowest axis comes first.
    """

    sizes: tuple[int, ...]
    kept: int
    strides: tuple[tuple[int, ...], ...]  # [operand][axis], in elements
    fastest_first: tuple[int, ...]  # the axes in memory order

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[: self.kept])

    @property
    def row_length(self) -> int:
        return math.prod(self.sizes[self.kept :])


class PMean(NamedTuple):
    """R = mean(lo(u)^p)^(1/p). With both flips this is pMeanError."""

    p: float | Tensor
    eps: float
    flip_input: bool  # aggregate 1 - u
    flip_output: bool  # return 1 - R
    empty: float  # the result of a row with no elements

    @property
    def suits_kernels(self) -> bool:
        return not isinstance(self.p, Tensor) and MIN_KERNEL_P <= self.p < math.inf


class Kind(enum.IntEnum):
    AND = 0
    OR = 1
    REICHENBACH = 2
    GOGUEN = 3
    EQUIV = 4


class Connective(NamedTuple):
    kind: Kind
    eps: float


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Kernels(Protocol):
    """Each method fills the outputs among its operands, which the caller has allocated densely.

    The grid is never empty. `state` holds three planes of one value a row: m, s and n.
    """

    def pmean_forward(self, grid: Grid, mean: PMean, operands: Operands) -> None:
        """Operands: mask or None, state, result, x."""

    def pmean_backward(self, grid: Grid, mean: PMean, operands: Operands) -> None:
        """Operands: mask or None, state, the result's gradient, x, x's gradient."""

    def connective_forward(self, grid: Grid, connective: Connective, operands: Operands) -> None:
        """Operands: x, y, result."""

    def connective_backward(self, grid: Grid, connective: Connective, operands: Operands) -> None:
        """Operands: x, y, the result's gradient, x's gradient or None, y's gradient or None."""

    def connective_backward_sum(
        self, grid: Grid, connective: Connective, operands: Operands
    ) -> None:
        """As connective_backward, for one gradient, which is summed along each row."""


class FormulaKernels(Protocol):
    """The p-mean of a formula's body. Atoms are float32 or float64, all alike."""

    max_formula_nodes: float

    def formula_forward(self, grid: Grid, mean: PMean, body: Body, operands: Operands) -> None:
        """Operands: guard or None, state, result, the atoms."""

    def formula_backward(self, grid: Grid, mean: PMean, body: Body, operands: Operands) -> None:
        """Operands: as forward with the result's gradient, then each atom's gradient or None."""
