"""The distinct tuples that a table is needed at, and where each atom finds its own among them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._ground.guards import Lister, Part, connected_to, root_of
from fastfuzzy._ir.domain import Names
from fastfuzzy._logic import labels
from fastfuzzy._logic.connectives import CONJUNCTION
from fastfuzzy._logic.form import Form
from fastfuzzy._sparse.algebra import NamedTuples
from fastfuzzy._sparse.tuples import distinct, keys_of

# An atom's rows are kept for the whole grid of its variables if that is small, or well filled.
# They are then gathered at once, which is quicker than a launch on tuples.
_SMALL_GRID, _SPARSEST = 2**14, 4


class Guarded(NamedTuple):
    """One way in which an atom is reached."""

    guards: tuple[Form, ...]  # all of them hold
    sizes: tuple[tuple[str, int], ...]  # of their variables and of the atom's


class Demand(NamedTuple):
    """An atom of a predicate. The forms' bindings count among the plan's tensors."""

    terms: tuple[Form, ...]  # one for each domain
    ways: tuple[Guarded, ...]

    @property
    def variables(self) -> Names:
        return tuple(dict.fromkeys([name for term in self.terms for name in term[-1].variables]))


class Demands(NamedTuple):
    """All that is asked of one table."""

    sizes: tuple[int, ...]  # of its domains
    atoms: tuple[Demand, ...]


class Address(NamedTuple):
    """Where an atom's truths lie among the rows. All but a ground fact's come with a tensor."""

    variables: Names = ()
    # The tensor is a relation of the variables and the row. Otherwise it has an axis for each.
    is_relation: bool = False
    row: int | None = None  # of a ground fact


class Plan(NamedTuple):
    rows: Tensor  # [domains, rows]
    addresses: tuple[Address, ...]  # of each atom
    tensors: list[Tensor]  # of the addresses that have one


def conjuncts_for(variables: Names, guards: Sequence[Form], device: torch.device) -> list[Part]:
    """Those that spare the model rows: none but beside a relation that bears on the variables."""
    conjuncts = [part for form in guards for part in root_of(form).chain(CONJUNCTION)]
    if not (sparse := connected_to(variables, conjuncts)):
        return []
    reached = {*variables, *[name for part in sparse for name in part.top.variables]}
    near = [part for part in conjuncts if reached.issuperset(part.top.variables)]
    # A mask may be new at each step, and to list by it waits for a GPU.
    return [part for part in near if device.type == "cpu" or not _is_a_mask(part)]


def _is_a_mask(part: Part) -> bool:
    while part.top.label == labels.NEGATION or isinstance(part.top.label, labels.INDEXING):
        part = part.children[0]
    return isinstance(part.top.label, labels.Atom)


def plan_for(demands: Demands, tensors: Sequence[Tensor], device: torch.device) -> Plan:
    """Ground facts take the first rows, so that theirs stay the same when the others change."""
    facts: dict[tuple[int, ...], int] = {}
    addresses, listed, needed = [], [], []
    for atom in demands.atoms:
        if (fact := _fact(atom, demands.sizes)) is not None:
            addresses.append(Address(row=facts.setdefault(fact, len(facts))))
            continue
        tuples, arguments = _listed(atom, demands.sizes, tensors, device)
        shape = [dict(atom.ways[0].sizes)[name] for name in tuples.names]
        is_relation = math.prod(shape) > max(_SMALL_GRID, _SPARSEST * tuples.columns.shape[1])
        addresses.append(Address(tuples.names, bool(shape) and is_relation))
        listed.append((addresses[-1], tuples.columns, shape))
        needed.append(arguments)
    first = torch.tensor([*facts], dtype=torch.int64, device=device)
    rows, (_, *numbers) = _distinct([first.view(-1, len(demands.sizes)).T, *needed])
    found = [_address(*each, own) for each, own in zip(listed, numbers, strict=True)]
    return Plan(rows, tuple(addresses), found)


def _fact(atom: Demand, sizes: Sequence[int]) -> tuple[int, ...] | None:
    tops = [term[-1].label for term in atom.terms]
    numbers = [top.number if isinstance(top, labels.Integer) else -1 for top in tops]
    is_fact = all(0 <= number < size for number, size in zip(numbers, sizes, strict=True))
    return tuple(numbers) if is_fact else None


def _listed(
    atom: Demand, sizes: Sequence[int], tensors: Sequence[Tensor], device: torch.device
) -> tuple[NamedTuples, Tensor]:
    """The tuples of its variables, and its arguments there. None of those leaves its domain."""
    variables, parts = atom.variables, []
    for guards, own_sizes in atom.ways:
        lister = Lister(tensors, dict(own_sizes), device)
        found = lister.tuples(variables, conjuncts_for(variables, guards, device))
        parts.append(torch.stack(found.pick(variables)) if variables else found.columns)
    is_union = len(parts) > 1 and variables
    tuples = NamedTuples(variables, distinct(torch.cat(parts, 1)) if is_union else parts[0])
    arguments = torch.stack([lister.at(root_of(term), tuples) for term in atom.terms])
    is_inside = ((arguments >= 0) & (arguments < arguments.new_tensor(sizes)[:, None])).all(0)
    return tuples.where(is_inside), arguments[:, is_inside]


def _distinct(parts: list[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    """The distinct columns, with those of the first part leading. And each column's number."""
    columns, leading = torch.cat(parts, 1), parts[0].shape[1]
    keys, numbers = keys_of(columns.unbind()).unique(return_inverse=True)
    if leading:
        ranks = torch.arange(leading, leading + len(keys), device=keys.device)
        ranks[numbers[:leading]] = torch.arange(leading, device=keys.device)
        numbers = ranks.argsort().argsort()[numbers]
    rows = columns.new_empty((len(columns), len(keys)))
    rows[:, numbers] = columns
    return rows, numbers.split([part.shape[1] for part in parts])


def _address(address: Address, tuples: Tensor, shape: list[int], rows: Tensor) -> Tensor:
    if address.is_relation:
        return torch.cat([tuples, rows.int()[None]])
    if not shape:
        return rows.sum()
    # The guards hide all the other points, so those may read any row.
    return rows.new_zeros(shape).index_put_(tuple(tuples.long()), rows)
