"""The tuples at which guards let an atom be read, and the values of terms at them.

Whatever cannot be listed is left out, so there may be more tuples than the guards let through.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base.graphs import post_order
from fastfuzzy._ir.conditions import CRISP_OPS
from fastfuzzy._logic import labels, windows
from fastfuzzy._logic.connectives import CONJUNCTION, DISJUNCTION, NEGATION
from fastfuzzy._logic.form import Form, Subformula
from fastfuzzy._sparse import algebra
from fastfuzzy._sparse.algebra import NamedTuples
from fastfuzzy._sparse.tuples import distinct

_BOOLEAN_OPS = {NEGATION: "~", CONJUNCTION: "&", DISJUNCTION: "|"}
_POINTWISE = (labels.Connected, labels.Comparison, labels.Arithmetic)
_VALUE = "term's value"  # a space keeps it apart from the user's variables


class Part(NamedTuple):
    """A subformula of a guard or of a term."""

    form: Form
    place: int

    @property
    def top(self) -> Subformula:
        return self.form[self.place]

    @property
    def children(self) -> list["Part"]:
        return [Part(self.form, child) for child in self.top.children]

    def chain(self, role: str) -> list["Part"]:
        """The operands of a chain of conjunctions or of disjunctions."""

        def operands(place: int) -> tuple[int, ...]:
            label, children, _, _ = self.form[place]
            return children if labels.role_of(label) == role else ()

        return [Part(self.form, p) for p in post_order(self.place, operands) if not operands(p)]


def root_of(form: Form) -> Part:
    return Part(form, len(form) - 1)


def is_sparse(part: Part) -> bool:
    """Whether a relation names all the tuples at which it holds."""
    label = part.top.label
    if isinstance(label, (labels.Sliced, labels.Lookup)):
        return isinstance(part.children[0].top.label, labels.Relation)
    if (role := labels.role_of(label)) in (CONJUNCTION, DISJUNCTION):
        return (any if role == CONJUNCTION else all)(map(is_sparse, part.chain(str(role))))
    return isinstance(label, labels.Relation)


def connected_to(variables: Collection[str], conjuncts: Sequence[Part]) -> list[Part]:
    """The sparse conjuncts that bear on the variables. Each shares one with those before it."""
    reached, waiting, found = set(variables), [*filter(is_sparse, conjuncts)], []
    while near := [part for part in waiting if not reached.isdisjoint(part.top.variables)]:
        waiting = [part for part in waiting if part is not near[0]]
        found.append(near[0])
        reached.update(near[0].top.variables)
    return found


class Lister:
    def __init__(
        self, tensors: Sequence[Tensor], sizes: Mapping[str, int], device: torch.device
    ) -> None:
        """The forms' bindings count among these tensors, and their variables have these sizes."""
        self._tensors, self._sizes, self._device = tensors, sizes, device

    def tuples(self, variables: Sequence[str], conjuncts: Sequence[Part]) -> NamedTuples:
        """Distinct ones, of these variables."""
        sparse = connected_to(variables, conjuncts)
        tests = [part for part in conjuncts if not is_sparse(part)]
        table = NamedTuples((), torch.empty((0, 1), dtype=torch.int32, device=self._device))
        while sparse:
            closest = max(sparse, key=lambda part: len({*part.top.variables} & {*table.names}))
            sparse = [part for part in sparse if part is not closest]
            later = {*variables, *[name for part in sparse for name in part.top.variables]}
            tested = {name for part in tests for name in part.top.variables}
            listed, tests = self._passing(self._listed(closest), tests)
            listed = _projected(listed, {*later, *tested, *table.names})
            table, tests = self._passing(algebra.join(table, listed), tests)
            table = _projected(table, later | tested)
        for name in variables:
            if name not in table.names:
                table, tests = self._passing(algebra.join(table, self._grid([name])), tests)
        return _projected(table, variables)

    def _passing(self, table: NamedTuples, tests: list[Part]) -> tuple[NamedTuples, list[Part]]:
        """The tuples that pass the tests whose variables they have, and the other tests."""
        others = []
        for test in tests:
            if {*test.top.variables} <= {*table.names}:
                table = table.where(self.at(test, table))
            elif (solved := self._solved(test, table)) is not None:
                table = solved
            else:
                others.append(test)
        return table, others

    def _solved(self, test: Part, table: NamedTuples) -> NamedTuples | None:
        """For an equation of a variable that the table has, and a term of others."""
        if test.top.label != labels.Comparison("=="):
            return None
        for variable, term in (test.children, test.children[::-1]):
            is_known = {*variable.top.variables} <= {*table.names}
            if isinstance(variable.top.label, labels.Count) and is_known:
                (name,) = variable.top.variables
                return self._where_equal(table, name, term)
        return None

    def _where_equal(self, table: NamedTuples, name: str, term: Part) -> NamedTuples:
        """It gains the term's variables, and this column is the term's value."""
        if {*term.top.variables} <= {*table.names}:
            return table.where(self.at(term, table) == table.pick([name])[0])
        if name in term.top.variables:
            missing = [each for each in term.top.variables if each not in table.names]
            return self._where_equal(algebra.join(table, self._grid(missing)), name, term)
        grid = self._grid(term.top.variables)
        values = self.at(term, grid)
        graph = NamedTuples((*grid.names, name), torch.cat([grid.columns, values.int()[None]]))
        return algebra.join(table, graph.where((values >= 0) & (values < 2**31)))

    def _grid(self, variables: Sequence[str]) -> NamedTuples:
        sizes = [self._sizes[name] for name in variables]
        what = f"the grid over ({', '.join(variables)}) at which a predicate is read"
        algebra.check_fits(what, 4 * len(sizes) * math.prod(sizes), self._device)
        ranges = [torch.arange(size, dtype=torch.int32, device=self._device) for size in sizes]
        columns = torch.stack(torch.meshgrid(ranges, indexing="ij")).flatten(1)
        return NamedTuples(tuple(variables), columns)

    def _listed(self, part: Part) -> NamedTuples:
        """Over the variables of a sparse part."""
        label, variables = part.top.label, part.top.variables
        if isinstance(label, labels.Relation):
            return self._relation(part)
        if isinstance(label, (labels.Sliced, labels.Lookup)):
            return _projected(self._indexed(part), variables)
        if labels.role_of(label) == CONJUNCTION:
            return self.tuples(variables, part.chain(CONJUNCTION))
        tables = [self.tuples(variables, [each]) for each in part.chain(DISJUNCTION)]
        columns = torch.cat([torch.stack(table.pick(variables)) for table in tables], 1)
        return NamedTuples(variables, distinct(columns))

    def _relation(self, part: Part) -> NamedTuples:
        names = tuple([extent.top.variables[0] for extent in part.children])
        columns = algebra.relation_tuples(self._tensors[part.top.bindings[0]]).columns
        return _on_diagonals(NamedTuples(names, columns))

    def _indexed(self, part: Part) -> NamedTuples:
        label, (relation, *terms) = part.top.label, part.children
        columns = self._relation(relation).columns
        if isinstance(label, labels.Lookup):
            names = [name or f"{_VALUE} {axis}" for axis, name in enumerate(label.names)]
            table = _on_diagonals(NamedTuples(tuple(names), columns))
            unnamed = [name for name in names if name.startswith(_VALUE)]
            for name, term in zip(unnamed, terms, strict=True):
                table = self._where_equal(table, name, term)
            return table
        assert isinstance(label, labels.Sliced)
        names, rows, is_seen = [], [], torch.ones_like(columns[0], dtype=torch.bool)
        for (target, first, step, _), column in zip(label.window, columns.long(), strict=True):
            length = 1 if target is None else self._sizes[label.names[target]]
            index = (column - first) // (step or 1)
            is_seen &= (column == first + step * index) & (index >= 0) & (index < length)
            if target is not None:
                names.append(label.names[target])
                rows.append(index.int())
        seen = NamedTuples(tuple(names), torch.stack(rows) if rows else columns[:0]).where(is_seen)
        return _on_diagonals(seen)

    def at(self, part: Part, table: NamedTuples) -> Tensor:
        """The value of a term or of a crisp formula, at each of the tuples."""
        count = table.columns.shape[1]
        return self._at(part, dict(zip(table.names, table.columns.long(), strict=True)), count)

    def _at(self, part: Part, columns: Mapping[str, Tensor], count: int) -> Tensor:
        def operands(place: int) -> tuple[int, ...]:
            label, children, _, _ = part.form[place]
            return children if isinstance(label, _POINTWISE) else ()

        values: dict[int, Tensor] = {}
        for place in post_order(part.place, operands):
            label, arguments = part.form[place].label, [values[each] for each in operands(place)]
            if isinstance(label, labels.Connected):
                values[place] = CRISP_OPS[_BOOLEAN_OPS[str(label.connective.role)]].value(
                    *arguments
                )
            elif isinstance(label, (labels.Comparison, labels.Arithmetic)):
                values[place] = CRISP_OPS[label.operator].value(*arguments)
            else:
                values[place] = self._leaf(Part(part.form, place), columns, count).expand(count)
        return values[part.place]

    def _leaf(self, part: Part, columns: Mapping[str, Tensor], count: int) -> Tensor:
        """A term that leaves its axis is reported by the rule itself, so any value will do."""
        label, _, bindings, variables = part.top
        constant = functools.partial(torch.full, (count,), device=self._device)
        if isinstance(label, labels.Integer):
            return constant(label.number)
        if isinstance(label, labels.Count):
            return columns[variables[0]]
        if isinstance(label, labels.Atom):
            tensor = self._tensors[bindings[0]]
            pairs = zip(label.names, tensor.shape, strict=True)
            indices = tuple([columns[name].clamp(0, size - 1) for name, size in pairs])
            found = tensor[indices] if tensor.numel() else tensor.new_zeros(count)
            return found if found.dtype == torch.bool else found.long()
        if isinstance(label, labels.Relation):
            asked = torch.stack([columns[name].clamp(0, 2**31 - 1) for name in variables])
            return algebra.are_among(NamedTuples(variables, asked), self._relation(part))
        table, *terms = part.children
        if isinstance(label, labels.Sliced):
            inner = [_cut(cut, label, columns, constant(cut.first)) for cut in label.window]
        else:
            assert isinstance(label, labels.Lookup)
            computed = iter([self._at(term, columns, count) for term in terms])
            inner = [next(computed) if name is None else columns[name] for name in label.names]
        return self._at(table, dict(zip(table.top.variables, inner, strict=True)), count)


def _cut(
    cut: windows.Cut, label: labels.Sliced, columns: Mapping[str, Tensor], first: Tensor
) -> Tensor:
    return first if cut.target is None else first + cut.step * columns[label.names[cut.target]]


def _on_diagonals(table: NamedTuples) -> NamedTuples:
    names = tuple(dict.fromkeys(table.names))
    if names == table.names:
        return table
    table = table.where((torch.stack(table.pick(table.names)) == table.columns).all(0))
    return NamedTuples(names, torch.stack(table.pick(names)))


def _projected(table: NamedTuples, kept: Collection[str]) -> NamedTuples:
    names = tuple([name for name in table.names if name in kept])
    if names == table.names:
        return table
    return NamedTuples(
        names, distinct(torch.stack(table.pick(names))) if names else table.columns[:0, :1]
    )
