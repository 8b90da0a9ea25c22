"""A node's *form*: its distinct subformulas in a list, with renamings and logics carried out."""

from collections.abc import Sequence
from typing import NamedTuple

from fastfuzzy._base.graphs import post_order
from fastfuzzy._ir.domain import Names
from fastfuzzy._logic import labels
from fastfuzzy._logic.connectives import (
    CONJUNCTION,
    DISJUNCTION,
    EQUIVALENCE,
    IMPLICATION,
    NEGATION,
    ROLES,
)
from fastfuzzy._logic.labels import Label
from fastfuzzy._logic.nodes import Node


class Subformula(NamedTuple):
    label: Label
    children: tuple[int, ...]  # their places in the form
    bindings: tuple[int, ...]  # the numbers of its own
    variables: Names  # the free ones


Form = Sequence[Subformula]  # children come first, and so the whole formula last


class FormWriter:
    """Equal subformulas get one place."""

    def __init__(self, form: Form, marks_settled: bool = False) -> None:
        self.form, self._marks_settled = list(form), marks_settled
        self._places = {(s.label, s.children, s.bindings): n for n, s in enumerate(form)}

    def add(self, label: Label, children: Sequence[int], bindings: tuple[int, ...] = ()) -> int:
        if isinstance(label, labels.Connected) and not self._marks_settled:
            label = labels.Connected(label.kind, label.parameters)
        key = label, tuple(children), bindings
        if key not in self._places:
            variables = labels.variables_of(label, [self.form[c].variables for c in children])
            self._places[key] = len(self.form)
            self.form.append(Subformula(label, tuple(children), bindings, variables))
        return self._places[key]

    def below(self, top: int) -> Form:
        """With just what this subformula reaches."""
        places = post_order(top, lambda place: self.form[place].children)
        moved = {old: new for new, old in enumerate(places)}
        return [
            Subformula(label, tuple([moved[child] for child in children]), bindings, variables)
            for label, children, bindings, variables in [self.form[place] for place in places]
        ]


class _Meaning(NamedTuple):
    label: labels.Connected | labels.OwnConnected
    bindings: tuple[int, ...]


class _Visit(NamedTuple):
    """A node as one of its readers sees it."""

    node: Node
    numbers: tuple[int, ...]  # of the binding in each slot
    names: Names  # for its free variables
    logic: tuple[_Meaning, ...]  # none for the one that it was written in


def flatten(root: Node, numbers: Sequence[int] | None = None, marks_settled: bool = False) -> Form:
    """Slots that are given one number count as the same binding.

    Only a form that will be built into nodes again needs to say which connectives are settled.
    """
    numbers = range(root.width) if numbers is None else numbers
    start, writer = _Visit(root, tuple(numbers), root.variables, ()), FormWriter((), marks_settled)
    below: dict[_Visit, list[_Visit]] = {}

    def children_of(visit: _Visit) -> list[_Visit]:
        if visit not in below:
            below[visit] = _children(visit)
        return below[visit]

    places: dict[_Visit, int] = {}
    for visit in post_order(start, children_of):
        places[visit] = _write(writer, visit, [places[child] for child in below[visit]])
    return writer.form


def _new_names(visit: _Visit) -> dict[str, str]:
    """A bound variable gets a prime where it would capture a new name."""
    node = visit.node
    changes = dict(zip(node.variables, visit.names, strict=True))
    bound = labels.bound_by(node.label, [child.variables for child in node.children])
    for name in bound:
        fresh = name
        while fresh in changes.values() or (fresh != name and fresh in bound):
            fresh += "'"
        changes[name] = fresh
    return changes


def _own_bindings(visit: _Visit) -> tuple[int, ...]:
    return visit.numbers[visit.node.width - visit.node.own_slots :]


def _children(visit: _Visit) -> list[_Visit]:
    node, label, changes, logic = visit.node, visit.node.label, _new_names(visit), visit.logic
    if isinstance(label, labels.Under):
        unread = iter(_own_bindings(visit))
        logic = tuple(
            [
                _Meaning(each, tuple([next(unread) for _ in range(labels.slots_of(each))]))
                for each in label.meanings
            ]
        )
    found = []
    for position, (child, placing) in enumerate(zip(node.children, node.placings, strict=True)):
        if isinstance(placing, int):
            numbers = visit.numbers[placing : placing + child.width]
        else:
            numbers = tuple([visit.numbers[slot] for slot in placing])
        if position == 0 and isinstance(label, labels.INDEXING):
            names = child.variables
        else:
            own = label.names if isinstance(label, labels.Renamed) else child.variables
            names = tuple([changes[name] for name in own])
        is_guard = position > 0 and isinstance(label, (labels.Quantified, labels.Least))
        found.append(_Visit(child, numbers, names, () if is_guard else logic))
    return found


def _write(writer: FormWriter, visit: _Visit, children: list[int]) -> int:
    label, logic = visit.node.label, dict(zip(ROLES, visit.logic, strict=False))
    if isinstance(label, (labels.Renamed, labels.Under)):
        return children[0]
    if isinstance(label, labels.Connected):
        role = label.connective.role
        if logic and role is not None and not label.is_settled:
            return _connect(writer, logic, role, children)
    elif isinstance(label, labels.Clausal):
        if logic and not label.disjunction.is_settled:
            either, opposite = logic[DISJUNCTION], logic[NEGATION]
            label = labels.Clausal(either.label, opposite.label)  # type: ignore[arg-type]
            return writer.add(label, children, either.bindings + opposite.bindings)
    elif visit.names != visit.node.variables:
        label = _renamed(label, _new_names(visit))
    if logic and isinstance(label, labels.Quantified) and label.counting is not None:
        label = _counting_in(label, logic[CONJUNCTION].label)  # type: ignore[arg-type]
    return writer.add(label, children, _own_bindings(visit))


def _counting_in(label: labels.Quantified, conjunction: labels.Connected) -> labels.Quantified:
    assert label.counting is not None
    if label.counting.is_settled:
        return label
    counting = labels.Counting(*label.counting[:2], conjunction.kind, True)
    return labels.Quantified(label.is_universal, label.bound, label.aggregator, None, counting)


def _connect(writer: FormWriter, logic: dict[str, _Meaning], role: str, operands: list[int]) -> int:
    if role == EQUIVALENCE:
        both_ways = [_connect(writer, logic, IMPLICATION, o) for o in (operands, operands[::-1])]
        return _connect(writer, logic, CONJUNCTION, both_ways)
    return writer.add(logic[role].label, operands, logic[role].bindings)


def _renamed(label: Label, changes: dict[str, str]) -> Label:
    if isinstance(label, labels.Atom):
        return labels.Atom(tuple([changes[n] for n in label.names]), label.dtype, label.in_range)
    if isinstance(label, labels.Predicated):
        return labels.Predicated(tuple([changes[name] for name in label.names]), label.in_range)
    if isinstance(label, labels.Sliced):
        return labels.Sliced(tuple([changes[name] for name in label.names]), label.window)
    if isinstance(label, labels.Lookup):
        return labels.Lookup(tuple([None if n is None else changes[n] for n in label.names]))
    if isinstance(label, labels.Quantified):
        bound = tuple([changes[name] for name in label.bound])
        return labels.Quantified(label.is_universal, bound, *label[2:])
    return label
