"""Many disjunctions over one table of labels."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base import modes
from fastfuzzy._base.torch_internals import making_constants
from fastfuzzy._checks import default_eps
from fastfuzzy._formula import bound, literals, predicates, relations
from fastfuzzy._formula.api import Formula, bound_of
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._logic import connectives, labels
from fastfuzzy._sparse.tuples import MAX_INDEX

# A space keeps them apart from the user's variables.
_NEGATED, _LITERAL = "literal's sign", "literal's number"


# Pickles and state dicts name this class and its buffers.
class Clauses(torch.nn.Module):
    """Clauses in the numbers of DIMACS: k is label k - 1, and -k is its negation."""

    literals: Tensor  # of all the clauses, end to end
    lengths: Tensor
    _latest: Bound | None = None

    def __init__(self, clauses: Iterable[Iterable[int]]) -> None:
        super().__init__()
        listed = [_literals_of(clause, number) for number, clause in enumerate(clauses)]
        joined = [literal for clause in listed for literal in clause]
        with making_constants():  # so that torch counts their changes
            self.register_buffer("literals", torch.tensor(joined, dtype=torch.int64))
            self.register_buffer("lengths", torch.tensor([*map(len, listed)], dtype=torch.int64))

    def _apply(self, *arguments: Any, **options: Any) -> "Clauses":
        """`.to()` and its kin end here."""
        self._latest = None
        with making_constants():
            return super()._apply(*arguments, **options)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        """Torch takes one buffer after the other, so whatever is refused must be refused first."""
        own = {prefix + name: buffer for name, buffer in self.named_buffers()}
        given = {key: state_dict[key] for key in own if key in state_dict}
        if given and all(isinstance(each, Tensor) for each in given.values()):
            loaded = list({**own, **given}.values())
            literals.check(*[each.to(next(iter(given.values())).device) for each in loaded])
        misfits = {
            key: each
            for key, each in given.items()
            if not isinstance(each, Tensor) or each.shape != own[key].shape
        }
        # Torch reports the misfits. `assign=True` would keep a dtype that `.half()` could round.
        taken = {key: own[key] if misfits else each.long() for key, each in given.items()}
        super()._load_from_state_dict({**state_dict, **taken, **misfits}, prefix, *arguments)

    def forward(self, table: Formula, label: str) -> Formula:
        """Each clause's truth. The variable `clause` takes the place of `label`."""
        truths = bound_of(table, "the clauses' table")
        if label not in truths.sizes or "clause" in truths.sizes:
            raise ValueError(
                f"the clauses' table must have the variable {label!r} and not 'clause', but it has "
                f"({', '.join(truths.sizes)})"
            )
        if truths.sizes[label] == bound.UNKNOWN_SIZE:
            truths = predicates.grounded(truths)
        relation = self._relation(label, truths.sizes[label])
        if modes.is_eager() and relation.device.type == "cuda":
            for binding in relation.bindings:
                modes.keep_if_captured(binding.value)
        either = labels.Connected(connectives.OR, (default_eps(),))
        return Formula(bound.over(labels.Clausal(either, labels.NEGATION), [truths, relation]))

    def _relation(self, label: str, count: int) -> Bound:
        """The latest is kept, since on a small batch making it takes as long as the kernel."""
        tuples = literals.tuples_of(self.literals, self.lengths, count)
        is_kept = modes.is_eager() and not torch.is_inference_mode_enabled()
        latest = self._latest if is_kept else None
        if latest and latest.bindings[-1].value is tuples and latest.sizes.get(label) == count:
            return latest
        extents = [
            relations.extent("clause", self.lengths.shape[0], tuples.device),
            relations.extent(label, count, tuples.device),
            bound.atom(Binding(torch.arange(2, device=tuples.device).bool()), (_NEGATED,), True),
            relations.extent(_LITERAL, tuples.shape[1], tuples.device),
        ]
        relation = bound.over(labels.Relation(), extents, (Binding(tuples),))
        if is_kept:
            self._latest = relation
        return relation

    def __getstate__(self) -> dict[str, Any]:
        """Only the buffers are stored. `to_empty` leaves anything in them, so use checks them."""
        return {name: item for name, item in super().__getstate__().items() if name != "_latest"}

    def extra_repr(self) -> str:
        return f"{len(self.lengths)} clauses, {len(self.literals)} literals"


def _index_again(*_: Any) -> None:
    """Earlier pickles name this hook, which has nothing left to do."""


def _whole(literal: Any) -> int:
    if isinstance(literal, bool):
        raise TypeError
    return operator.index(literal)


def _literals_of(clause: Any, number: int) -> list[int]:
    try:
        numbers = [_whole(literal) for literal in clause]
    except TypeError:
        raise TypeError(f"clause {number} must be a list of integers, not {clause!r}") from None
    if not numbers:
        raise ValueError(f"clause {number} is empty, and so could never hold")
    if not all(0 < abs(literal) <= MAX_INDEX for literal in numbers):
        raise ValueError(f"clause {number} has the literal 0, or one out of range: {numbers}")
    return numbers
