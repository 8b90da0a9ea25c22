"""Ground formulas, and SatAggs of them, computed as vectors: one launch for each form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._formula import bound, evaluate, quantifiers
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._formula.quantifiers import Choice
from fastfuzzy._logic.labels import RULE
from fastfuzzy._logic.nodes import Node
from fastfuzzy._ltn.calls.call import Call, Run
from fastfuzzy._runtime.machines import constant

_MEMBER = "member"


class Group:
    """A SatAgg of facts that has not been computed."""

    __slots__ = ("choice", "depth", "device", "members")

    def __init__(self, choice: Choice, members: Sequence["Fact"]) -> None:
        self.choice, self.members = choice, members
        self.device: torch.device = members[0].device
        self.depth: int = 1 + max([each.depth if type(each) is Group else 0 for each in members])


Fact = Bound | Group


def is_ground(formula: Bound) -> bool:
    """For a closed one."""
    node = formula.node
    return not (node.is_quantified or node.has_parameters) and node.dtype == torch.float32


def taken_apart(facts: Sequence[Fact]) -> tuple[list[Bound], list[Group]]:
    """All the formulas and groups among and below these, each once."""
    formulas: dict[Bound, None] = {}
    groups: dict[Group, None] = {}
    ahead = [*reversed(facts)]
    while ahead:
        if isinstance(fact := ahead.pop(), Bound):
            formulas[fact] = None
        elif fact not in groups:
            groups[fact] = None
            ahead += reversed(fact.members)
    return [*formulas], [*groups]


def computed(formulas: list[Bound], groups: list[Group]) -> "Pool":
    """For what `taken_apart` gave. They lie on one device, and their calls have run."""
    pool = Pool(formulas[0].device)
    pool.add_atoms(formulas)
    forms: dict[Node, list[Bound]] = {}
    for formula in formulas:
        if formula.node.children:
            forms.setdefault(formula.node, []).append(formula)
        else:
            pool.places[formula] = pool.places[formula.bindings[0]]
    _add_connected(pool, [*forms.values()])
    levels: dict[int, dict[Any, list[Group]]] = {}
    for group in groups:
        kind = group.choice.aggregator, group.choice.binding.value, len(group.members)
        levels.setdefault(group.depth, {}).setdefault(kind, []).append(group)
    for depth in sorted(levels):
        _add_aggregated(pool, [*levels[depth].values()])
    return pool


class Pool:
    """One vector of all the truths so far."""

    def __init__(self, device: torch.device) -> None:
        self.places: dict[Any, int] = {}  # of a binding, a formula or a group
        self._pieces: dict[int, Tensor] = {}  # by their first place
        self._size, self._device = 0, device

    def add(self, owners: Sequence[Any], truths: Tensor) -> int:
        start = self._size
        self.places.update(zip(owners, range(start, start + len(owners)), strict=True))
        self._pieces[start] = truths
        self._size += truths.shape[0]
        return start

    def add_atoms(self, formulas: Sequence[Bound]) -> None:
        starts: dict[Run, int] = {}
        scalars: dict[Binding, Tensor] = {}
        for formula in formulas:
            for binding in formula.bindings:
                if type(call := binding.value) is not Call:
                    scalars[binding] = call
                    continue
                if (start := starts.get(run := call.finished())) is None:
                    start = starts[run] = self.add((), run.ground)
                self.places[binding] = start + call.place
        if scalars:
            self.add([*scalars], torch.stack([*scalars.values()]).float())

    def vector(self, owners: Sequence[Any]) -> Tensor:
        return self.read([owners])[0]

    def scalars(self, owners: Sequence[Any]) -> Sequence[Tensor]:
        pieces = [self._pieces.get(self.places[owner]) for owner in owners]
        alone = [piece.view(()) for piece in pieces if piece is not None and piece.numel() == 1]
        return alone if len(alone) == len(owners) else self.vector(owners).unbind()

    def read(self, lists: Sequence[Sequence[Any]]) -> Sequence[Tensor]:
        """A vector for each list of owners, all from one gather."""
        places = [self.places[owner] for owners in lists for owner in owners]
        lowest = min(places)
        first = max([start for start in self._pieces if start <= lowest])
        pieces = [piece for start, piece in self._pieces.items() if start >= first]
        truths = torch.cat(pieces) if pieces[1:] else pieces[0]
        index = tuple([place - first for place in places])
        if index != tuple(range(self._size - first)):
            truths = truths.index_select(0, constant(index, torch.int64, self._device))
        return truths.split_with_sizes([*map(len, lists)]) if lists[1:] else [truths]


def _add_connected(pool: Pool, forms: Sequence[Sequence[Bound]]) -> None:
    """Each form is given as the formulas that have it."""
    slots = [slot for alike in forms for slot in zip(*[f.bindings for f in alike], strict=True)]
    atoms = iter(pool.read(slots) if slots else ())
    for alike in forms:
        node, bindings = alike[0].node, tuple([Binding(next(atoms)) for _ in alike[0].bindings])
        template = Bound(node, bindings, {}, alike[0].device)
        pool.add(alike, evaluate.value_of(bound.taken_apart(template, leading=(RULE,)).bound))


def _add_aggregated(pool: Pool, kinds: Sequence[Sequence[Group]]) -> None:
    """Groups of one kind have the same aggregator, and as many members."""
    members = [[member for group in alike for member in group.members] for alike in kinds]
    for alike, truths in zip(kinds, pool.read(members), strict=True):
        body = bound.atom(Binding(truths.view(len(alike), -1)), (RULE, _MEMBER), True)
        means = quantifiers.quantified(True, (_MEMBER,), alike[0].choice, body)
        pool.add(alike, evaluate.value_of(means))
