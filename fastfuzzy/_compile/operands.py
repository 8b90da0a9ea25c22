"""Writes a routine's instructions, and makes operands of a form's atoms, terms and masks."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile import instructions, plumbing
from fastfuzzy._compile.grids import Grid, Operand
from fastfuzzy._compile.guards import BOOLEANS, Guards
from fastfuzzy._compile.instructions import Computed, Constant, Conversion, Instruction, View
from fastfuzzy._ir import domain
from fastfuzzy._ir.domain import Expression, Names
from fastfuzzy._ir.program import Step
from fastfuzzy._logic import labels, windows
from fastfuzzy._logic.form import Form

_HALVES = (torch.float16, torch.bfloat16)
_BOOLEAN_OPS = {domain.NOT: "~", domain.AND: "&", domain.OR: "|"}


class Operands:
    def __init__(self, form: Form, guards: Guards, bindings: int, arithmetic: torch.dtype) -> None:
        self.form, self._guards, self.arithmetic = form, guards, arithmetic
        self.instructions: list[Instruction] = []
        self.made: list[range] = []  # by each
        self.next_source = bindings
        self._sources: dict[tuple[type, Instruction], int] = {}
        self._uses = Counter([number for each in form for number in each.bindings])
        self._ahead: dict[int, Operand] = {}  # parts of deep guards
        self._picked: dict[int, int] = {}

    def add(self, instruction: Instruction, values: int = 1) -> int:
        """The source of the first value that it makes. Equal instructions are written once."""
        key = type(instruction), instruction
        if key not in self._sources:
            self.instructions.append(instruction)
            self._sources[key] = self.next_source
            self.made.append(range(self.next_source, self.next_source + values))
            self.next_source += values
        return self._sources[key]

    def constant(self, numbers: Any, dtype: torch.dtype) -> int:
        return self.add(Constant((), numbers, dtype))

    def scalar(self, binding: int) -> Operand:
        """A parameter of a traced connective."""
        return Operand(self.add(Conversion((binding,), self.arithmetic)), (), self.arithmetic)

    def covering(self, tensors: Sequence[int]) -> list[int]:
        """Sources that hold all of these, and are fewer where they have been joined already."""
        found = {tensor: tensor for tensor in tensors}
        for (kind, instruction), source in self._sources.items():
            if kind is instructions.Join and found.keys() >= set(instruction.sources):
                found.update(dict.fromkeys(instruction.sources, source))
        return [*dict.fromkeys(found.values())]

    def truths(self, place: int) -> Operand:
        label, _, bindings, _ = self.form[place]
        # Kernels read half types as they are, but several gradients would each be rounded.
        is_half = isinstance(label, labels.Atom) and label.dtype in _HALVES
        if is_half and self.arithmetic == torch.float32 and self._uses[bindings[0]] == 1:
            return self.leaf(place, label.dtype)  # type: ignore[union-attr]
        return self.leaf(place, self.arithmetic)

    def leaf(self, place: int, dtype: torch.dtype) -> Operand:
        """A relation becomes its dense mask."""
        label, children, bindings, variables = self.form[place]
        if isinstance(label, (labels.Sliced, labels.Lookup)):
            return self.indexed(place, self.leaf(children[0], dtype))
        if isinstance(label, labels.Atom):
            found = Operand(bindings[0], label.names, label.dtype, label.in_range)
        elif isinstance(label, labels.Picked):
            found = Operand(self._rows_of(place), label.names, self._pooled(label), label.in_range)
        elif isinstance(label, labels.RELATIONS):
            extents = labels.extents_of(label, children)
            names = tuple([self.form[extent].variables[0] for extent in extents])
            found = self._mask_of(self.index(place).source, names, extents)
        elif isinstance(label, labels.Count):
            count = instructions.Count((self.leaf(children[0], torch.bool).source,))
            found = Operand(self.add(count), variables, torch.int64)
        elif isinstance(label, labels.Integer):
            found = Operand(self.constant(label.number, torch.int64), (), torch.int64)
        else:
            assert isinstance(label, labels.Arithmetic)
            terms = [self.leaf(child, torch.int64) for child in children]
            source = self._on_one_grid(plumbing.arithmetic, [label.operator], terms, variables)
            found = Operand(source, variables, torch.int64)
        source = found.source
        if dtype != found.dtype:
            source = self.add(Conversion((source,), dtype))
        return self._on_its_diagonals(Operand(source, found.names, dtype, found.in_range))

    def indexed(self, place: int, table: Operand) -> Operand:
        """A window or a look-up, given its table."""
        label, (_, *others), _, _ = self.form[place]
        if isinstance(label, labels.Sliced):
            extents = [self.leaf(extent, torch.bool).source for extent in others]
            source, names = self.add(View((table.source, *extents), label.window)), label.names
        else:
            assert isinstance(label, labels.Lookup)
            source, names = self._gathered(table, label, others)
        found = Operand(source, names, table.dtype, table.in_range, table.is_falsity)
        return self._on_its_diagonals(found)

    def _gathered(
        self, table: Operand, label: labels.Lookup, places: Sequence[int]
    ) -> tuple[int, Names]:
        order = sorted(range(len(label.names)), key=lambda dim: label.names[dim] is not None)
        turned = self._turned(table.source, order)
        terms = [self.leaf(place, torch.int64) for place in places]
        variables = tuple(dict.fromkeys([name for term in terms for name in term.names]))
        first = self._on_one_grid(plumbing.clamped, [], terms, variables, turned)
        taken = self.add(instructions.Take((turned, *range(first, first + len(terms)))))
        return taken, (*variables, *[name for name in label.names if name is not None])

    def _turned(self, source: int, order: list[int]) -> int:
        return (
            source if order == sorted(order) else self.add(View((source,), windows.turning(order)))
        )

    def _on_one_grid(
        self,
        function: Callable[..., Any],
        details: list[Any],
        operands: Sequence[Operand],
        variables: Names,
        table: int | None = None,
    ) -> int:
        """With a table, the function makes a value for each operand."""
        axes = tuple([tuple([variables.index(name) for name in o.names]) for o in operands])
        sources = (*([] if table is None else [table]), *[each.source for each in operands])
        work = Computed(sources, function, (*details, axes, len(variables)))
        return self.add(work, 1 if table is None else len(operands))

    def _on_its_diagonals(self, operand: Operand) -> Operand:
        source, names, *rest = operand
        distinct = tuple(dict.fromkeys(names))
        if distinct == names:
            return operand
        window = tuple([windows.Cut(distinct.index(name)) for name in names])
        return Operand(self.add(View((source,), window)), distinct, *rest)  # type: ignore[arg-type]

    def _pooled(self, label: labels.Picked) -> torch.dtype:
        """A row's gradients are added up, and half types would round each."""
        return self.arithmetic if label.dtype.is_floating_point else label.dtype

    def _rows_of(self, place: int) -> int:
        """All that is picked from one pool is gathered at once, and then split."""
        if place in self._picked:
            return self._picked[place]
        label: Any = self.form[place].label
        sharers: dict[int, Any] = {
            other: each.label
            for other, each in enumerate(self.form)
            if isinstance(each.label, labels.Picked) and each.label.pool == label.pool
        }
        picks = list(dict.fromkeys([each.rows for each in sharers.values()]))
        source = self._gathered_rows(label, [row for rows in picks for row in rows])
        if len(picks) > 1:
            lengths = tuple([len(rows) for rows in picks])
            source = self.add(instructions.Split((source,), lengths), len(picks))
        for other, each in sharers.items():
            self._picked[other] = source + picks.index(each.rows)
        return self._picked[place]

    def _gathered_rows(self, label: labels.Picked, rows: list[tuple[int, tuple[int, ...]]]) -> int:
        tensors = {number: None for number, _ in rows}
        if label.fixed_dims:
            rank = len(label.fixed_dims) + len(label.names) - 1
            others = [dim for dim in range(rank) if dim not in label.fixed_dims]
            table = self._turned(next(iter(tensors)), [*label.fixed_dims, *others])
            columns = list(zip(*[indices for _, indices in rows], strict=True))
        else:
            table = self.add(instructions.Join(tuple(tensors), len(label.names)))
            positions = {number: position for position, number in enumerate(tensors)}
            columns = [tuple([positions[n] for n, _ in rows])] if len(tensors) < len(rows) else []
        if self._pooled(label) != label.dtype:
            table = self.add(Conversion((table,), self._pooled(label)))
        indices = [self.constant(column, torch.int64) for column in columns]
        return self.add(instructions.Take((table, *indices))) if indices else table

    def condition(
        self, grid: Grid, places: Sequence[int], *masks: Operand, joined: Expression | None = None
    ) -> int:
        """The number of the grid's condition that all these subformulas and masks hold."""
        steps: dict[Step, int] = {}

        def write(op: str, arguments: Sequence[int] = (), *parameters: int) -> int:
            return steps.setdefault(Step(op, tuple(arguments), parameters), len(steps))

        def operands_of(place: int) -> tuple[int, ...]:
            label, children, _, _ = self.form[place]
            is_computed = isinstance(
                label, (labels.Connected, labels.Comparison, labels.Arithmetic)
            )
            if isinstance(label, labels.Outside):
                return children[1:]
            return children if is_computed else ()

        def join(part: Expression) -> int:
            if not part.spans_a_grid:
                return write("load", (), grid.number_of(self.mask(part)))
            first, *others = [join(each) for each in part.parts]
            for other in others:
                first = write(_BOOLEAN_OPS[part.kind], [first, other])
            return write("~", [first]) if part.kind == domain.NOT else first

        values: dict[int, int] = {}
        for place in [below for top in places for below in post_order(top, operands_of)]:
            label, arguments = self.form[place].label, [values[each] for each in operands_of(place)]
            if isinstance(label, labels.Connected):
                values[place] = write(_BOOLEAN_OPS[BOOLEANS[str(label.connective.role)]], arguments)
            elif isinstance(label, (labels.Comparison, labels.Arithmetic)):
                values[place] = write(label.operator, arguments)
            elif isinstance(label, labels.Outside):
                length = write(
                    "load", (), grid.number_of(self._length(self.form[place].children[0]))
                )
                ends = (
                    write("<", [*arguments, write("integer", (), 0)]),
                    write(">=", [*arguments, length]),
                )
                values[place] = write("|", ends)
            elif isinstance(label, labels.Integer):
                values[place] = write("integer", (), label.number)
            else:
                operand = self.leaf(place, torch.bool if self._is_crisp(place) else torch.int64)
                values[place] = write("load", (), grid.number_of(operand))
        loads = [write("load", (), grid.number_of(mask)) for mask in masks]
        loads += [] if joined is None else [join(joined)]
        result, *others = [*[values[place] for place in places], *loads]
        for other in others:
            result = write("&", [result, other])
        return grid.add_condition(tuple(steps)[: result + 1])

    def _length(self, extent: int) -> Operand:
        work = Computed((self.leaf(extent, torch.bool).source,), plumbing.length)
        return Operand(self.add(work), (), torch.int64)

    def _is_crisp(self, leaf: int) -> bool:
        label, children, _, _ = self.form[leaf]
        if isinstance(label, (labels.Sliced, labels.Lookup)):
            return self._is_crisp(children[0])
        if isinstance(label, (labels.Atom, labels.Picked)):
            return label.dtype == torch.bool
        return not isinstance(label, labels.Count)

    def work_out_deep_guards(self) -> None:
        """From the bottom up, so that nothing recurses."""
        for place, whole in sorted(self._guards.parts_ahead.items()):
            leaf = self._guards.expression(place)
            if leaf is not None and leaf.kind == domain.RELATION:
                source = self.on_tuples(plumbing.listed, whole)
                self._ahead[place] = Operand(source, whole.variables, torch.int32)
            else:
                self._ahead[place] = self.mask(whole)

    def mask(self, guard: Expression) -> Operand:
        if guard.parts:
            masks = [self.mask(part) for part in guard.parts]
            source = self._on_one_grid(plumbing.boolean, [guard.kind], masks, guard.variables)
            return Operand(source, guard.variables, torch.bool)
        if guard.source not in self._ahead:
            return self.leaf(guard.source, torch.bool)
        ahead = self._ahead[guard.source]
        if ahead.dtype == torch.bool:
            return ahead
        extents = [self.extent_below(guard.source, name) for name in ahead.names]
        return self._mask_of(ahead.source, ahead.names, extents)

    def _mask_of(self, tuples: int, names: Names, extents: Sequence[int]) -> Operand:
        sources = [self.leaf(extent, torch.bool).source for extent in extents]
        return Operand(self.add(instructions.Mask((tuples, *sources))), names, torch.bool)

    def extent_below(self, guard: int, name: str) -> int:
        """The place of a relation's extent for this variable."""
        below = [self.form[p] for p in post_order(guard, lambda place: self.form[place].children)]
        extents = [
            c for each in below if isinstance(each.label, labels.RELATIONS) for c in each.children
        ]
        return next(extent for extent in extents if self.form[extent].variables == (name,))

    def index(self, place: int) -> Operand:
        """A relation's tuples, or a mask that selects some."""
        label, children, bindings, _ = self.form[place]
        if isinstance(label, labels.Relation):
            return Operand(bindings[0], (), torch.int32)
        if isinstance(label, labels.Graph):
            *extents, values, term = children
            found = self.leaf(term, torch.int64)
            axes = tuple([found.names.index(self.form[each].variables[0]) for each in extents])
            sources = self.leaf(values, torch.bool).source, found.source
            return Operand(
                self.add(Computed(sources, plumbing.graph, (place, axes))), (), torch.int32
            )
        found = self._ahead[place] if place in self._ahead else self.leaf(place, torch.bool)
        if found.dtype != torch.bool:
            return found
        return Operand(self.add(Computed((found.source,), plumbing.snapshot)), (), torch.bool)

    def on_tuples(self, function: Callable[..., Any], tuples: Expression) -> int:
        sources = tuple([self.index(leaf).source for leaf in tuples.sources])
        return self.add(Computed(sources, function, (tuples.with_sources(tuples.sources.index),)))

    def extent(self, context: Expression) -> Operand:
        return Operand(self.on_tuples(plumbing.extent, context.parts[0]), context.names, torch.bool)
