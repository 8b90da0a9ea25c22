"""Many disjunctions over one table of labels."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._checks import default_eps
from fastfuzzy._formula import relations, tree
from fastfuzzy._formula.api import Formula, node_of
from fastfuzzy._logic import connectives
from fastfuzzy._sparse.tuples import MAX_INDEX

# A space keeps them apart from the user's variables.
_NEGATED, _LITERAL = "literal's sign", "literal's number"


# Pickles and state dicts name this class and its buffers.
class Clauses(torch.nn.Module):
    """Clauses in the numbers of DIMACS: k is label k - 1, and -k is its negation."""

    literals: Tensor  # of all the clauses, end to end
    lengths: Tensor
    _tuples: Tensor
    _signs: Tensor

    def __init__(self, clauses: Iterable[Iterable[int]]) -> None:
        super().__init__()
        listed = [_literals_of(clause, number) for number, clause in enumerate(clauses)]
        literals = [literal for clause in listed for literal in clause]
        self.register_buffer("literals", torch.tensor(literals, dtype=torch.int64))
        self.register_buffer("lengths", torch.tensor([*map(len, listed)], dtype=torch.int64))
        self.register_load_state_dict_post_hook(_index_again)
        self._index()

    def _index(self) -> None:
        literals, lengths = self.literals, self.lengths
        if literals.is_meta:
            return
        magnitudes = literals.abs()
        is_sound = (lengths > 0).all() and ((magnitudes > 0) & (magnitudes <= MAX_INDEX)).all()
        if not is_sound or lengths.sum() != len(literals):
            raise ValueError(
                "the stored clauses have a literal 0, an empty clause or wrong lengths"
            )
        numbers = torch.arange(len(literals), device=literals.device)
        # In the order of Clauses::Column in csrc/cpu/kernels.h.
        columns = (
            torch.repeat_interleave(lengths),
            literals.abs() - 1,
            (literals < 0).long(),
            numbers,
        )
        self.register_buffer("_tuples", torch.stack(columns).to(torch.int32), persistent=False)
        self.register_buffer("_signs", numbers.new_tensor([0, 1]).bool(), persistent=False)
        self._labels = int(literals.abs().max()) if len(literals) else 0

    def forward(self, table: Formula, label: str) -> Formula:
        """Each clause's truth. The variable `clause` takes the place of `label`."""
        node = node_of(table, "the clauses' table")
        if label not in node.sizes or "clause" in node.sizes:
            raise ValueError(
                f"the clauses' table must have the variable {label!r} and not 'clause', but it has "
                f"({', '.join(node.sizes)})"
            )
        if node.sizes[label] < self._labels:
            raise ValueError(
                f"the literal {self._labels} is out of range: there are {node.sizes[label]} labels"
            )
        device, tuples = self._tuples.device, self._tuples
        extents = [
            relations.extent("clause", self.lengths.shape[0], device),
            relations.extent(label, node.sizes[label], device),
            tree.Atom(self._signs, (_NEGATED,), True),
            relations.extent(_LITERAL, tuples.shape[1], device),
        ]
        literals = tree.Relation(tuples, extents)
        return Formula(tree.Clausal(connectives.OR, default_eps(), connectives.NOT, node, literals))

    def extra_repr(self) -> str:
        return f"{len(self.lengths)} clauses, {len(self.literals)} literals"


def _index_again(module: Clauses, _: Any) -> None:
    module._index()


def _literals_of(clause: Any, number: int) -> list[int]:
    try:
        literals = [operator.index(literal) for literal in clause]
    except TypeError:
        raise TypeError(f"clause {number} must be a list of integers, not {clause!r}") from None
    if not literals:
        raise ValueError(f"clause {number} is empty, and so could never hold")
    if not all(0 < abs(literal) <= MAX_INDEX for literal in literals):
        raise ValueError(f"clause {number} has the literal 0, or one out of range: {literals}")
    return literals
