"""Ground formulas, and SatAggs of them, computed as vectors: one launch for each form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._formula import bound, evaluate, quantifiers
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._formula.quantifiers import Choice
from fastfuzzy._logic.labels import RULE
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
    return not formula.node.is_quantified and formula.node.dtype == torch.float32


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


def truths_of(facts: Sequence[Fact], formulas: list[Bound], groups: list[Group]) -> Tensor:
    """With what `taken_apart` gave. They lie on one device, and their calls have run."""
    pool = _Pool(facts[0].device)
    pool.add_atoms(formulas)
    by_form: dict[Any, list[Bound]] = {}
    for formula in formulas:
        by_form.setdefault(formula.node, []).append(formula)
    for node, alike in by_form.items():
        if node.children:
            pool.add(alike, _connected(pool, alike))
        else:
            pool.places.update({each: pool.places[each.bindings[0]] for each in alike})

    levels: dict[Any, list[Group]] = {}
    for group in sorted(groups, key=lambda group: group.depth):
        aggregator, p = group.choice.aggregator, group.choice.binding.value
        levels.setdefault((group.depth, aggregator, p, len(group.members)), []).append(group)
    for level in levels.values():
        pool.add(level, _aggregated(pool, level))
    return pool.read(facts)


class _Pool:
    """One vector of all the truths so far."""

    def __init__(self, device: torch.device) -> None:
        self.places: dict[Any, int] = {}  # of a binding, a formula or a group
        self._pieces: list[Tensor] = []
        self._size, self._device = 0, device

    def add(self, owners: Sequence[Any], truths: Tensor) -> int:
        start = self._size
        self.places.update(zip(owners, range(start, start + len(owners)), strict=True))
        self._pieces.append(truths)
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

    def read(self, owners: Sequence[Any]) -> Tensor:
        places = tuple(map(self.places.__getitem__, owners))
        if len(self._pieces) > 1:
            self._pieces = [torch.cat(self._pieces)]
        return self._pieces[0].index_select(0, constant(places, torch.int64, self._device))


def _connected(pool: _Pool, alike: Sequence[Bound]) -> Tensor:
    first = alike[0]
    slots = zip(*[formula.bindings for formula in alike], strict=True)
    columns = pool.read([binding for slot in slots for binding in slot])
    atoms = columns.view(-1, len(alike)).unbind() if first.bindings[1:] else [columns]
    template = Bound(first.node, tuple(map(Binding, atoms)), {}, first.device)
    return evaluate.value_of(bound.taken_apart(template, leading=(RULE,)).bound)


def _aggregated(pool: _Pool, level: Sequence[Group]) -> Tensor:
    members = pool.read([member for group in level for member in group.members])
    body = bound.atom(Binding(members.view(len(level), -1)), (RULE, _MEMBER), True)
    return evaluate.value_of(quantifiers.quantified(True, (_MEMBER,), level[0].choice, body))
