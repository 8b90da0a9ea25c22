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
from fastfuzzy._runtime import modes
from fastfuzzy._runtime.torch_internals import making_constants, version_of
from fastfuzzy._sparse.tuples import MAX_INDEX

# A space keeps them apart from the user's variables.
_NEGATED, _LITERAL = "literal's sign", "literal's number"
_DERIVED = ("_tuples", "_signs", "_labels", "_is_sound", "_indexed", "_latest")


# Pickles and state dicts name this class, its buffers and `_index_again`.
class Clauses(torch.nn.Module):
    """Clauses in the numbers of DIMACS: k is label k - 1, and -k is its negation."""

    literals: Tensor  # of all the clauses, end to end
    lengths: Tensor

    def __init__(self, clauses: Iterable[Iterable[int]]) -> None:
        super().__init__()
        listed = [_literals_of(clause, number) for number, clause in enumerate(clauses)]
        literals = [literal for clause in listed for literal in clause]
        self.register_buffer("literals", torch.tensor(literals, dtype=torch.int64))
        self.register_buffer("lengths", torch.tensor([*map(len, listed)], dtype=torch.int64))
        self.register_load_state_dict_post_hook(_index_again)
        self._index()

    def _apply(self, *arguments: Any, **options: Any) -> "Clauses":
        """`.to()` and its kin end here."""
        super()._apply(*arguments, **options)
        self._index()
        return self

    def _is_indexed(self) -> bool:
        """Whether the buffers are still the tensors that were indexed, and unchanged."""
        return all(
            buffer is indexed and version_of(buffer) == version
            for buffer, (indexed, version) in zip(
                (self.literals, self.lengths), self._indexed, strict=True
            )
        )

    def _index(self) -> None:
        """What follows from the buffers is no buffer, so that nothing averages or overwrites it."""
        literals, lengths = self.literals, self.lengths
        with making_constants():
            magnitudes, numbers = (
                literals.abs(),
                torch.arange(len(literals), device=literals.device),
            )
            is_sound = (lengths > 0).all() & (lengths.sum() == len(literals))
            is_sound &= ((magnitudes > 0) & (magnitudes <= MAX_INDEX)).all()
            # `to_empty` leaves anything in them, so this is an error only once they are used.
            self._is_sound = literals.is_meta or bool(is_sound)
            is_read = self._is_sound and not literals.is_meta and len(literals) > 0
            self._labels = int(magnitudes.max()) if is_read else 0
            clauses = torch.repeat_interleave(lengths) if is_read else numbers
            # In the order of Clauses::Column in csrc/cpu/kernels.h.
            tuples = torch.stack([clauses, magnitudes - 1, (literals < 0).long(), numbers]).int()
            # DDP overwrites the buffers at each step, and sorting again would be slow.
            earlier = getattr(self, "_tuples", None)
            if not (
                is_read
                and earlier is not None
                and earlier.device == tuples.device
                and earlier.equal(tuples)
            ):
                self._tuples: Tensor = tuples
            self._signs = numbers.new_tensor([0, 1]).bool()
        self._latest: tree.Relation | None = None
        self._indexed = [(buffer, version_of(buffer)) for buffer in (literals, lengths)]

    def _check(self) -> None:
        if not self._is_sound:
            raise ValueError(
                "the stored clauses have a literal 0, an empty clause or wrong lengths"
            )

    def forward(self, table: Formula, label: str) -> Formula:
        """Each clause's truth. The variable `clause` takes the place of `label`."""
        node = node_of(table, "the clauses' table")
        if modes.is_eager() and not self._is_indexed():
            self._index()
        self._check()
        if label not in node.sizes or "clause" in node.sizes:
            raise ValueError(
                f"the clauses' table must have the variable {label!r} and not 'clause', but it has "
                f"({', '.join(node.sizes)})"
            )
        if node.sizes[label] < self._labels:
            raise ValueError(
                f"the literal {self._labels} is out of range: there are {node.sizes[label]} labels"
            )
        literals = self._relation(label, node.sizes[label])
        return Formula(tree.Clausal(connectives.OR, default_eps(), connectives.NOT, node, literals))

    def _relation(self, label: str, labels: int) -> tree.Relation:
        """The latest is kept, since on a small batch making it takes as long as the kernel."""
        is_kept = modes.is_eager() and not torch.is_inference_mode_enabled()
        if (
            is_kept
            and self._latest is not None
            and self._latest.children[1].sizes == {label: labels}
        ):
            return self._latest
        device, tuples = self._tuples.device, self._tuples
        extents = [
            relations.extent("clause", self.lengths.shape[0], device),
            relations.extent(label, labels, device),
            tree.Atom(self._signs, (_NEGATED,), True),
            relations.extent(_LITERAL, tuples.shape[1], device),
        ]
        relation = tree.Relation(tuples, extents)
        if is_kept:
            self._latest = relation
        return relation

    def __getstate__(self) -> dict[str, Any]:
        """Only the buffers are stored, so that the rest is free to change."""
        return {name: item for name, item in super().__getstate__().items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._index()

    def extra_repr(self) -> str:
        return f"{len(self.lengths)} clauses, {len(self.literals)} literals"


def _index_again(module: Clauses, _: Any) -> None:
    module._index()
    module._check()


def _whole(literal: Any) -> int:
    if isinstance(literal, bool):
        raise TypeError
    return operator.index(literal)


def _literals_of(clause: Any, number: int) -> list[int]:
    try:
        literals = [_whole(literal) for literal in clause]
    except TypeError:
        raise TypeError(f"clause {number} must be a list of integers, not {clause!r}") from None
    if not literals:
        raise ValueError(f"clause {number} is empty, and so could never hold")
    if not all(0 < abs(literal) <= MAX_INDEX for literal in literals):
        raise ValueError(f"clause {number} has the literal 0, or one out of range: {literals}")
    return literals
