"""Runs the models of a formula's predicates, and puts their results in the atoms' places."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import modes
from fastfuzzy._base.graphs import post_order
from fastfuzzy._formula import bound, demands, relations
from fastfuzzy._formula.bound import Binding, Bound, Part
from fastfuzzy._formula.demands import DemandWriter, Guards
from fastfuzzy._ground import grids, models, plans
from fastfuzzy._ground.grids import Axes
from fastfuzzy._ground.plans import Plan
from fastfuzzy._ground.predicates import SOFTMAX, Predicate, check_classes, table_number
from fastfuzzy._ground.surveys import survey_of
from fastfuzzy._ir.domain import Names
from fastfuzzy._logic import connectives, labels

# A shared subformula may be reached in exponentially many ways. Past this it counts as unguarded.
_MOST_WAYS = 4096
_SIGMOID = labels.Connected(connectives.SIGMOID)
_KEEPING_NAMES = (labels.Connected, labels.OwnConnected, labels.Several, labels.Total)

_Ways = dict[Part, dict[Guards, None]]  # the guards around each part, for each path to it


class Grounded(NamedTuple):
    """A formula whose models have run, so that its truth and its falsity can share their call."""

    with_grad: bool
    formula: Bound


def renewed(kept: Grounded | None, formula: Bound) -> Grounded:
    with_grad = torch.is_grad_enabled()
    if kept is not None and (kept.with_grad or not with_grad):
        return kept
    return Grounded(with_grad, grounded(formula))


def behind(formula: Bound) -> Predicate | None:
    """The predicate, if the formula is just its atom, under any distinct names."""
    node, logits = formula.node, False
    while isinstance(node.label, labels.Renamed) or node.label == _SIGMOID:
        node, logits = node.children[0], logits or node.label == _SIGMOID
    label = node.label
    if not isinstance(label, labels.Predicated) or len(label.names) != len(formula.sizes):
        return None
    if (predicate := formula.bindings[0].value).logits == SOFTMAX:
        return predicate
    if modes.seems_eager() and not (logits or label.in_range):  # a theory would check its range
        return None
    return Predicate(predicate.model, predicate.domains, logits)


def grounded(formula: Bound) -> Bound:
    if not formula.node.has_predicate:
        return formula
    parts = post_order(root := bound.taken_apart(formula), _operands)
    predicates: list[Predicate] = []
    atoms: dict[int, list[Part]] = {}
    for part in parts:
        if isinstance(part.label, labels.Predicated):
            atoms.setdefault(table_number(predicates, part.own[0].value), []).append(part)
    ways = _ways(parts) if formula.node.has_relation and _can_list(formula) else None
    needs = [_needed(own, ways, len(atoms)) for own in atoms.values()]
    rows = [need.rows if isinstance(need, Plan) else need for need in needs]
    titles = [_title(own[0]) for own in atoms.values()]
    results = models.results_of(predicates, rows, titles, formula.device)
    found: dict[Part, Bound] = {}
    for own, need, result in zip(atoms.values(), needs, results, strict=True):
        found.update(zip(own, _read(own, need, result), strict=True))
    try:
        for part in parts:
            if part not in found and _operands(part):
                found[part] = bound.over(part.label, [found[c] for c in part.children], part.own)
            found.setdefault(part, part.bound)
    except bound.ClashError as error:
        raise ValueError(f"{error}, with {', '.join(titles)}") from None
    return found[root]


def _operands(part: Part) -> list[Part]:
    return part.children if part.bound.node.has_predicate else []


def _label(atom: Part) -> labels.Predicated:
    assert isinstance(atom.label, labels.Predicated)
    return atom.label


def _arguments(atom: Part) -> Names:
    """The variables that run over its domains."""
    return _label(atom).names[: len(atom.own[0].value.domains)]


def _title(atom: Part) -> str:
    name = atom.own[0].name
    return (
        f"the predicate {name!r}"
        if name
        else f"the predicate over ({', '.join(_label(atom).names)})"
    )


def _can_list(formula: Bound) -> bool:
    tensors = [each.value for each in formula.bindings if isinstance(each.value, Tensor)]
    return modes.can_read_indices(tensors)


def _ways(parts: Sequence[Part]) -> _Ways:
    ways: _Ways = {parts[-1]: {(): None}}
    for part in parts[::-1]:
        label, inner = part.label, [*ways[part]]
        if isinstance(label, labels.Quantified):
            own = [child.bound for child in part.children[1:]]
            inner = [(*demands.under(guards, label.bound), *own) for guards in inner]
        if not isinstance(label, (labels.Quantified, *_KEEPING_NAMES)) or len(inner) > _MOST_WAYS:
            inner = [()]
        for child in _operands(part):
            ways.setdefault(child, {}).update(dict.fromkeys(inner))
    return ways


def _needed(atoms: list[Part], ways: _Ways | None, tables: int) -> Axes | Plan:
    """Of the atoms of one among so many tables."""
    predicate, device = atoms[0].own[0].value, atoms[0].bound.device
    if ways is None:
        grid = grids.grid_for([grids.Use(_arguments(atom), True) for atom in atoms])
        if grid is not None or not modes.can_read_indices(()):
            return grid or grids.whole(len(predicate.domains))
    writer, uses, asked = DemandWriter(), [], []
    for atom in atoms:
        sized = zip(_arguments(atom), predicate.sizes, strict=True)
        terms = [bound.over(labels.Count(), [relations.extent(*pair, device)]) for pair in sized]
        asked.append(demand := writer.demand(terms, [*ways[atom]] if ways else [()]))
        sparing = [plans.conjuncts_for(demand.variables, way.guards, device) for way in demand.ways]
        uses.append(grids.Use(_arguments(atom), not all(sparing)))
    if (grid := grids.grid_for(uses)) is not None:
        return grid
    survey = survey_of(plans.Demands((*predicate.sizes,), (*asked,)), device)
    return survey.plan([binding.value for binding in writer.numbers], tables)


def _read(atoms: list[Part], need: Axes | Plan, result: Tensor) -> list[Bound]:
    values, found = Binding(result, atoms[0].own[0].name), []
    if any(_label(atom).in_range for atom in atoms):
        _checks.in_unit_range(result, f"the truth values of {_title(atoms[0])}")
    for number, atom in enumerate(atoms):
        names, arguments = _label(atom).names, _arguments(atom)
        further, leading = names[len(arguments) :], 1 if isinstance(need, Plan) else max(need) + 1
        if len(further) != result.dim() - leading:
            shape = (*atom.own[0].value.sizes, *result.shape[leading:])
            raise ValueError(
                f"{_title(atom)} has the shape {shape} and needs one name for each axis, but got "
                f"{len(names)} ({', '.join(names)})"
            )
        if isinstance(need, Plan):
            rows = _table(atom, values, (labels.ROW, *further))
            found.append(_at_its_rows(atom, rows, need.addresses[number], need.tensors[number]))
        else:
            own = [arguments[need.index(axis)] for axis in range(leading)]
            found.append(_table(atom, values, (*own, *further)))
    return found


def _table(atom: Part, values: Binding, names: Names) -> Bound:
    if atom.own[0].value.logits != SOFTMAX:
        return bound.atom(values, names, _label(atom).in_range)
    check_classes(len(_label(atom).names) - len(_arguments(atom)), _title(atom))
    return bound.softmax(values, names, len(names) - 1)


def _at_its_rows(atom: Part, rows: Bound, address: plans.Address, tensor: Tensor) -> Bound:
    if not address.is_relation:
        index = bound.atom(Binding(tensor, "row"), address.variables, True)
        return bound.over(labels.Lookup((None, *[*rows.sizes][1:])), [rows, index])
    sizes = {name: atom.bound.sizes[name] for name in address.variables}
    sizes[labels.ROW] = rows.sizes[labels.ROW]
    extents = [relations.extent(*pair, rows.device) for pair in sizes.items()]
    tuples = bound.over(labels.Relation(), extents, (Binding(tensor),))
    return relations.picked(rows, (labels.ROW,), [tuples])
