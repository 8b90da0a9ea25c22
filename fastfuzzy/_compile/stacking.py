"""Small rules that differ only in their tensors or their fixed indices become one template.

Its atoms have one more variable, RULE, so the rules share their launches.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile.sizes import Shapes
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._logic import labels
from fastfuzzy._logic.form import Form, FormWriter
from fastfuzzy._logic.labels import RULE
from fastfuzzy._logic.windows import Cut

# Copying more values than this for a rule takes longer than the launches that it spares.
MOST_STACKED = 2**15
MOST_STACKED_ON_A_GPU = 2**21
# Backward keeps the copies. So the rules of more than MOST_STACKED values share this many.
MOST_STACKED_IN_ALL = 2**26


class Stacked(NamedTuple):
    form: Form
    groups: list[list[int]]  # for each child of its Several, the numbers of the rules that it holds


class _Template(NamedTuple):
    key: Any  # the same for rules that can be stacked
    values: int  # that stacking the rule would copy


class _Leaf(NamedTuple):
    """A tensor, or a window on one."""

    atom: labels.Atom
    tensor: int
    sliced: labels.Sliced | None
    extents: tuple[int, ...]

    @property
    def fixed_dims(self) -> tuple[int, ...]:
        window = self.sliced.window if self.sliced else ()
        return tuple([dim for dim, cut in enumerate(window) if cut.target is None])

    @property
    def indices(self) -> tuple[int, ...]:
        window = self.sliced.window if self.sliced else ()
        return tuple([cut.first for cut in window if cut.target is None])


def stacked(form: Form, several: int, shapes: Shapes) -> Stacked:
    stacker, rules = _Stacker(form, shapes), form[several].children
    templates = {rule: stacker.template(rule) for rule in dict.fromkeys(rules)}
    alike: dict[Any, list[int]] = {}
    for number, rule in enumerate(rules):
        alike.setdefault(templates[rule].key, []).append(number)
    groups, children = [], []
    for numbers in _within_memory([*alike.values()], [templates[rule].values for rule in rules]):
        members = [rules[number] for number in numbers]
        if len(set(members)) > 1:
            groups.append(numbers)
            children.append(stacker.write(members))
        else:
            groups += [[number] for number in numbers]
            children += members
    moved = {several: stacker.writer.add(labels.Several(positions_in(groups)), children)}
    for place, (label, below, bindings, _) in enumerate(form):
        if any(child in moved for child in below):
            moved[place] = stacker.writer.add(label, [moved.get(c, c) for c in below], bindings)
    return Stacked(stacker.writer.below(moved[len(form) - 1]), groups)


def positions_in(groups: list[list[int]]) -> tuple[int, ...]:
    """Of each rule, when the groups lie end to end."""
    rules = [rule for group in groups for rule in group]
    return tuple(sorted(range(len(rules)), key=lambda position: rules[position]))


def _within_memory(groups: list[list[int]], values: list[int]) -> list[list[int]]:
    """The rules that copy least stay in their groups, and those that find no room stand alone."""
    large = [n for group in groups if len(group) > 1 for n in group if values[n] > MOST_STACKED]
    room, alone = MOST_STACKED_IN_ALL, set()
    for number in sorted(large, key=lambda number: values[number]):
        room -= values[number]
        if room < 0:
            alone.add(number)
    kept = [[number for number in group if number not in alone] for group in groups]
    return [group for group in kept if group] + [[number] for number in sorted(alone)]


class _Stacker:
    def __init__(self, form: Form, shapes: Shapes) -> None:
        self.form, self.shapes, self.writer = form, shapes.of_tensors, FormWriter(form)
        self._most_stacked = MOST_STACKED if shapes.on_the_cpu else MOST_STACKED_ON_A_GPU
        self._readers = Counter([child for each in form for child in each.children])

    def _leaf(self, place: int) -> _Leaf | None:
        label, children, _, _ = self.form[place]
        sliced = label if isinstance(label, labels.Sliced) else None
        atom, _, bindings, variables = self.form[children[0] if sliced else place]
        if not isinstance(atom, labels.Atom) or (sliced and variables != atom.names):
            return None
        return _Leaf(atom, bindings[0], sliced, children[1:])

    def _places(self, rule: int) -> list[int]:
        """Down to the leaves, and to what all the rules of a template must have in common."""
        return post_order(rule, lambda place: self._operands(place, rule))

    def _operands(self, place: int, rule: int) -> tuple[int, ...]:
        label, children, _, _ = self.form[place]
        if isinstance(label, labels.Quantified) and label.aggregator is not None:
            return children if place == rule or self._readers[place] == 1 else ()
        return children if isinstance(label, labels.Connected) else ()

    def template(self, rule: int) -> _Template:
        places, parts, values = self._places(rule), [], {}
        local = {place: number for number, place in enumerate(places)}
        for place in places:
            label, children, bindings, _ = self.form[place]
            if self._operands(place, rule):
                parts.append((label, bindings, *[local[child] for child in children]))
            elif (leaf := self._leaf(place)) is None:
                parts.append((place,))
            else:
                parts.append(self._kind(leaf))
                values[leaf.tensor, leaf.indices] = self._values_in(leaf)
        variables = {name for place in places for name in self.form[place].variables}
        copied = sum(values.values())
        is_small = copied <= self._most_stacked and len(variables) < MAX_AXES
        return _Template(tuple(parts) if is_small else rule, copied)

    def _kind(self, leaf: _Leaf) -> tuple[Any, ...]:
        window = leaf.sliced.window if leaf.sliced else ()
        cuts = [None if cut.target is None else cut for cut in window]
        return leaf.atom, self._pool(leaf), leaf.sliced and leaf.sliced.names, *cuts, leaf.extents

    def _pool(self, leaf: _Leaf) -> tuple[Any, ...]:
        if leaf.fixed_dims:
            return leaf.tensor, leaf.fixed_dims
        return self.shapes[leaf.tensor], leaf.atom.dtype

    def _values_in(self, leaf: _Leaf) -> int:
        sizes = enumerate(self.shapes[leaf.tensor])
        return math.prod([size.at_least for dim, size in sizes if dim not in leaf.fixed_dims])

    def write(self, rules: list[int]) -> int:
        """The place of their template."""
        written: dict[int, int] = {}
        for places in zip(*map(self._places, rules), strict=True):
            label, children, bindings, _ = self.form[first := places[0]]
            if len(set(places)) == 1:
                written[first] = first
            elif self._operands(first, rules[0]):
                written[first] = self.writer.add(label, [written[c] for c in children], bindings)
            else:
                written[first] = self._picked([leaf for leaf in map(self._leaf, places) if leaf])
        return written[rules[0]]

    def _picked(self, leaves: list[_Leaf]) -> int:
        first = leaves[0]
        atom, sliced, fixed_dims = first.atom, first.sliced, first.fixed_dims
        rows = tuple([(leaf.tensor, leaf.indices) for leaf in leaves])
        cuts = [cut for cut in (sliced.window if sliced else ()) if cut.target is not None]
        is_whole = sliced is None or all(cut.is_whole for cut in cuts)
        names = [name for dim, name in enumerate(atom.names) if dim not in fixed_dims]
        if sliced and is_whole:
            names = [sliced.names[cut.target or 0] for cut in cuts]
        pool = self._pool(first)
        label = labels.Picked((RULE, *names), atom.dtype, atom.in_range, pool, fixed_dims, rows)
        picked = self.writer.add(label, [])
        if sliced is None or is_whole:
            return picked
        window = (Cut(0), *[cut._replace(target=(cut.target or 0) + 1) for cut in cuts])
        return self.writer.add(
            labels.Sliced((RULE, *sliced.names), window), [picked, *first.extents]
        )
