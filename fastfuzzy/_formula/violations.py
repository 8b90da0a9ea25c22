"""The least true groundings of a rule.

The k least lie under the k values of a variable whose own minima are least. So the variables are
fixed one at a time, each by a fused minimum over those that are left.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import torch_internals
from fastfuzzy._formula import bound, evaluate, predicates, relations
from fastfuzzy._formula.api import Formula, bound_of
from fastfuzzy._formula.bound import Bound
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.form import flatten

_MOST_AT_ONCE = 2**22  # minima


@dataclasses.dataclass(frozen=True, repr=False)
class Violations:
    truths: Tensor  # lowest first
    groundings: dict[str, Tensor]

    def __repr__(self) -> str:
        columns = [[name, *map(str, index.tolist())] for name, index in self.groundings.items()]
        columns.append(["truth", *[f"{truth:.4f}" for truth in self.truths.tolist()]])
        padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


def violations(formula: Formula, k: int = 10) -> Violations:
    """The k least true groundings of a closed `forall` that its guard lets through."""
    rule = bound.taken_apart(predicates.grounded(bound_of(formula, "violations' argument")))
    is_universal = isinstance(rule.label, labels.Quantified) and rule.label.is_universal
    if not is_universal or rule.bound.sizes:
        raise ValueError(f"violations takes a closed `forall`, not {formula}")
    if not _checks.is_whole_number(k) or k < 0:
        raise ValueError(f"k must be a whole number of 0 or more, not {k!r}")
    body, *guards = [child.bound for child in rule.children]
    grid = {name: size for part in (body, *guards) for name, size in part.sizes.items()}
    return _search(_Rule(body, guards, grid), k)


class _Rule(NamedTuple):
    body: Bound
    guards: list[Bound]  # one or none
    grid: dict[str, int]


class _Candidates(NamedTuple):
    """Values for some of the variables, each with the least truth under it."""

    truths: Tensor
    groundings: dict[str, Tensor]


@torch_internals.never_compiled  # type: ignore[untyped-decorator]
@torch.no_grad()
def _search(rule: _Rule, k: int) -> Violations:
    body, guards = rule.body, rule.guards
    found = _Candidates(torch.zeros(1, device=body.device), {})
    if guards and any(isinstance(each.label, labels.RELATIONS) for each in flatten(guards[0].node)):
        found = _lowest(_minima(body, guards, ()), k)
    for name in [name for name in rule.grid if name not in found.groundings]:
        found = _extended(rule, found, name, k)
    dtype = torch.get_default_dtype() if body.node.dtype == torch.bool else body.node.dtype
    return Violations(found.truths.to(dtype), {name: found.groundings[name] for name in rule.grid})


def _extended(rule: _Rule, fixed: _Candidates, name: str, k: int) -> _Candidates:
    """The k least among these with one more variable, a block of them at a time."""
    body, guards = rule.body, rule.guards
    if not fixed.groundings:
        return _lowest(_minima(body, guards, (name,)), k)
    names, block = tuple(fixed.groundings), max(1, _MOST_AT_ONCE // max(1, rule.grid[name]))
    best = None
    for indices in torch.stack([*fixed.groundings.values()]).split(block, dim=1):
        among = relations.of_indices(indices, names, [rule.grid[each] for each in names])
        guard = (
            bound.over(labels.Connected(connectives.AND, (0.0,)), [among, *guards])
            if guards
            else among
        )
        lowest = _lowest(_minima(body, [guard], (name,)), k)
        best = lowest if best is None else _lowest(_joined([best, lowest]), k)
    assert best is not None
    return best


def _minima(body: Bound, guards: list[Bound], kept: tuple[str, ...]) -> _Candidates:
    """At each of the guard's tuples and each value of a kept variable. The indices broadcast."""
    (minima, *listed), _ = evaluate.results_of(bound.over(labels.Least(kept), [body, *guards]))
    columns = listed[0] if listed else {}
    indices = {name: column[:, None] if kept else column for name, column in columns.items()}
    indices.update({name: torch.arange(minima.shape[-1], device=minima.device) for name in kept})
    return _Candidates(minima, indices)


def _lowest(candidates: _Candidates, k: int) -> _Candidates:
    """A NaN comes first."""
    truths = torch.atleast_1d(candidates.truths)
    ranks, places = (
        truths.flatten().nan_to_num(-torch.inf).topk(min(k, truths.numel()), largest=False)
    )
    index = (
        torch.unravel_index(places[ranks != connectives.NO_GROUNDING], truths.shape)
        if truths.numel()
        else (places,) * truths.dim()
    )
    groundings = {
        name: each.expand_as(truths)[index].long() for name, each in candidates.groundings.items()
    }
    return _Candidates(truths[index], groundings)


def _joined(parts: list[_Candidates]) -> _Candidates:
    groundings = {
        name: torch.cat([part.groundings[name] for part in parts]) for name in parts[0].groundings
    }
    return _Candidates(torch.cat([part.truths for part in parts]), groundings)
