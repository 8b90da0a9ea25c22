"""What the kernels for a quantifier over clauses are given, and what they provide."""

from typing import NamedTuple, Protocol

from torch import Tensor

from fastfuzzy._ir.program import Reducer
from fastfuzzy._sparse.tuples import Tuples

CLAUSE, LABEL, NEGATED = 0, 1, 2  # columns of the literals


class ClauseJob(NamedTuple):
    """A reduction of every clause's term on every row of a table.

    The table is contiguous [rows, columns], in the arithmetic's dtype. Its columns are the labels'
    truths, and perhaps their falsities after those. A mask is a contiguous bool
    [clauses or 1, rows or 1]. A row that it hides from all clauses may hold anything.
    """

    literals: Tuples  # each clause has one or more
    logic: int  # a Fold's `kernel`
    literal_eps: float
    has_falsities: bool
    of_truths: bool  # otherwise the terms are the clauses' falsities
    reducer: Reducer  # the exp of a mean takes log(lo(term)), with this one's eps
    p: float  # from 1 up
    groups: int  # so many equal runs of rows have a result each
    keeps_clauses: bool  # each clause has a result instead, and there is one group

    @property
    def clauses(self) -> int:
        return self.literals.limits[CLAUSE]

    @property
    def results(self) -> int:
        return self.clauses if self.keeps_clauses else self.groups


class ClauseKernels(Protocol):
    def takes_clauses(self, job: ClauseJob, rows: int, columns: int, itemsize: int) -> bool:
        """False where storing each clause's value for each row is the better way."""

    def reduce_clauses(
        self, job: ClauseJob, table: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The [results], and the reducer's state as [planes, results]."""

    def clause_gradient(
        self, job: ClauseJob, table: Tensor, mask: Tensor | None, state: Tensor, incoming: Tensor
    ) -> Tensor:
        """The table's, given a contiguous one for the results."""
