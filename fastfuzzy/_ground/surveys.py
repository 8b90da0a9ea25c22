"""Keeps plans for as long as the relations, masks and functions that they follow from stay put."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, modes
from fastfuzzy._base.graphs import post_order
from fastfuzzy._base.torch_internals import making_constants, version_of
from fastfuzzy._ground import plans
from fastfuzzy._ground.guards import Part, root_of
from fastfuzzy._ground.plans import Demands, Plan
from fastfuzzy._logic import labels

_BUDGET, _OVERHEAD = 2**23, 2**12  # of the cache and of each plan in it, where an index weighs 1


class _Seen(NamedTuple):
    """A tensor that the user may change, as it was when the plan was made."""

    copy: Tensor
    original: weakref.ref[Tensor]
    version: int | None


class _Kept(NamedTuple):
    plan: Plan
    seen: list[_Seen]


# A plan goes with its relations, which may be new at each step.
_plans: caches.OwnedTable[_Kept] = caches.OwnedTable(_BUDGET)


class Survey:
    """The demands on one table, and which tensors its plan depends on."""

    def __init__(self, demands: Demands, device: torch.device) -> None:
        self.demands, self.device = demands, device
        self._relations: dict[int, None] = {}
        self._changeable: dict[int, None] = {}
        for atom in demands.atoms:
            parts = [root_of(term) for term in atom.terms]
            for way in atom.ways:
                parts += plans.conjuncts_for(atom.variables, way.guards, device)
            for part in parts:
                self._note_the_tensors_of(part)

    def _note_the_tensors_of(self, part: Part) -> None:
        def operands(place: int) -> list[int]:
            label, children, _, _ = part.form[place]
            return [each for each in children if each not in labels.extents_of(label, children)]

        for label, _, bindings, _ in [part.form[each] for each in post_order(part.place, operands)]:
            noted = self._relations if isinstance(label, labels.Relation) else self._changeable
            noted.update(dict.fromkeys(bindings))

    def plan(self, tensors: Sequence[Tensor], tables: int) -> Plan:
        """The evaluation has so many tables. However large, their plans must all stay cached."""
        relations = [torch.func.debug_unwrap(tensors[n]).untyped_storage() for n in self._relations]
        changeable = [torch.func.debug_unwrap(tensors[number]) for number in self._changeable]
        key = self, *map(id, relations)
        kept = _plans.get(key)
        is_captured = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_captured and changeable:
            raise RuntimeError(
                "a CUDA graph cannot hold this predicate, since its tuples depend on the values of "
                "a tensor that a replay may change. Make a relation of them, or index its domain"
            )
        if kept is None or (changeable and not _are_unchanged(kept.seen, changeable)):
            with making_constants():
                plain = [torch.func.debug_unwrap(each) for each in tensors]
                plan = plans.plan_for(self.demands, plain, self.device)
                kept = _Kept(plan, [_seen(each, each.clone()) for each in changeable])
            weight = _OVERHEAD + sum([t.numel() for t in (plan.rows, *plan.tensors, *changeable)])
            _plans.keep_for(relations, key, kept, min(weight, _BUDGET // (2 * tables)))
        if is_captured:
            for tensor in (kept.plan.rows, *kept.plan.tensors):
                modes.keep_if_captured(tensor)
        return kept.plan


def _seen(tensor: Tensor, copy: Tensor) -> _Seen:
    return _Seen(copy, weakref.ref(tensor), version_of(tensor))


def _are_unchanged(seen: list[_Seen], tensors: Sequence[Tensor]) -> bool:
    """To compare values waits for a GPU, so there torch's count of writes is believed."""
    for number, ((copy, original, version), now) in enumerate(zip(seen, tensors, strict=True)):
        if now.is_cpu:
            if not torch.equal(copy, now):
                return False
        elif original() is not now or version is None or version_of(now) != version:
            if not torch.equal(copy, now):
                return False
            seen[number] = _seen(now, copy)
    return True


_surveys: caches.Table[Survey] = caches.Table(2**16)


def survey_of(demands: Demands, device: torch.device) -> Survey:
    """Equal demands get the same one, and so share its plans."""
    found = _surveys.get((demands, device))
    return found or _surveys.keep(
        (demands, device), Survey(demands, device), 8 + len(demands.atoms)
    )
