"""A formula in the notation of logic."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._logic import labels
from fastfuzzy._logic.connectives import (
    CONJUNCTION,
    DISJUNCTION,
    EQUIVALENCE,
    IMPLICATION,
    NEGATION,
)
from fastfuzzy._logic.form import Subformula, flatten
from fastfuzzy._logic.windows import Cut, is_turning

_LONGEST = 160
_TABLES = (labels.Atom, labels.Predicated, labels.Relation)
_SIGNS = {labels.AT_LEAST: "≥", labels.AT_MOST: "≤", labels.EXACTLY: "="}
# Higher binds tighter. Atoms, negations and quantifiers bind tightest.
_PRECEDENCE = {EQUIVALENCE: 0, IMPLICATION: 1, DISJUNCTION: 2, CONJUNCTION: 3}
_COMPARISON, _SUM, _PRODUCT, _TIGHTEST = 4, 5, 6, 7


class _Nested(NamedTuple):
    place: int
    needed: int = 0  # the precedence below which it needs brackets


_Piece = str | _Nested


def text_of(formula: Bound) -> str:
    """Only as much is written as is shown, since sharing can make a formula exponentially long."""
    text = ""
    for word in _Printer(formula).words():
        text += word
        if len(text) > _LONGEST:
            return text[: _LONGEST - 1].rstrip() + "…"
    return text


class _Printer:
    def __init__(self, formula: Bound) -> None:
        self._form, self._bindings = flatten(formula.node), formula.bindings
        taken = {binding.name for binding in formula.bindings}
        self._fresh = (name for n in itertools.count(1) if (name := f"P{n}") not in taken)
        self._unnamed: dict[Tensor, str] = {}

    def words(self) -> Iterator[str]:
        pending: list[_Piece] = [_Nested(len(self._form) - 1)]
        while pending:
            if isinstance(piece := pending.pop(), str):
                yield piece
            else:
                pending += reversed(self._pieces(self._form[piece.place], piece.needed))

    def _name(self, binding: Binding) -> str:
        if not binding.name and binding.value not in self._unnamed:
            self._unnamed[binding.value] = next(self._fresh)
        return binding.name or self._unnamed[binding.value]

    def _pieces(self, part: Subformula, needed: int) -> list[_Piece]:
        label, children = part.label, part.children
        if isinstance(label, (*_TABLES, *labels.INDEXING)):
            return self._applied(part)
        if labels.is_picking(label):
            return self._picking(part)
        if isinstance(label, labels.Quantified):
            body, *guard = children
            condition: list[_Piece] = [":[", _Nested(guard[0]), "]"] if guard else []
            heading = ("∀" if label.is_universal else "∃") + ",".join(label.bound)
            if label.counting is not None:
                comparison, number, *_ = label.counting
                heading = f"∃{_SIGNS[comparison]}{number} {','.join(label.bound)}"
            if self._form[body].label == labels.WEIGHTED:
                body, weights = self._form[body].children
                condition += ["[weights=", _Nested(weights), "]"]
            return [heading, *condition, " ", _Nested(body, _TIGHTEST)]
        if isinstance(label, labels.Clausal):
            table, literals = children
            clause, of_labels, *_ = self._form[literals].variables
            return [f"⋁{of_labels}∈{clause} ±", _Nested(table, _TIGHTEST)]
        if isinstance(label, (labels.Count, labels.Integer)):
            return [str(label.number) if isinstance(label, labels.Integer) else part.variables[0]]
        if isinstance(label, labels.Comparison):
            return _infix(f" {label.operator} ", _COMPARISON, False, children, needed)
        if isinstance(label, labels.Arithmetic):
            precedence = _SUM if label.operator in "+-" else _PRODUCT
            return _infix(label.operator, precedence, True, children, needed)
        if (role := labels.role_of(label)) is None:
            return [_Nested(children[0], needed)]
        if role == NEGATION:
            return [role, _Nested(children[0], _TIGHTEST)]
        if role == CONJUNCTION and _are_converses(*[self._form[child] for child in children]):
            role, children = EQUIVALENCE, self._form[children[0]].children
        chains = role in (CONJUNCTION, DISJUNCTION)
        return _infix(f" {role} ", _PRECEDENCE[role], chains, children, needed)

    def _picking(self, part: Subformula) -> list[_Piece]:
        values = self._form[part.children[0]]
        while not values.bindings:
            values = self._form[values.children[0]]
        return [self._name(self._bindings[values.bindings[0]]), f"({','.join(part.variables)})"]

    def _logits_of(self, table: Subformula) -> Subformula | None:
        """The atom behind a softmax, or behind all of its window."""
        if isinstance(table.label, labels.Sliced) and is_turning(table.label.window):
            table = self._form[table.children[0]]
        return self._form[table.children[0]] if isinstance(table.label, labels.Softmax) else None

    def _applied(self, part: Subformula) -> list[_Piece]:
        label, table = part.label, part
        arguments: Sequence[_Piece] = [
            self._form[extent].variables[0]
            for extent in part.children
            if isinstance(label, labels.Relation)
        ]
        if isinstance(label, (labels.Atom, labels.Predicated)):
            arguments = label.names
        elif isinstance(label, labels.Sliced):
            table, arguments = (
                self._form[part.children[0]],
                [_index(c, label) for c in label.window],
            )
        elif isinstance(label, labels.Lookup):
            table, terms = self._form[part.children[0]], iter(part.children[1:])
            arguments = [name or _Nested(next(terms)) for name in label.names]
        head: list[_Piece]
        table = self._logits_of(table) or table
        if isinstance(table.label, _TABLES):
            head = [self._name(self._bindings[table.bindings[0]])]
        else:
            head = [f"[λ{','.join(table.variables)} ", _Nested(part.children[0]), "]"]
        listed = [piece for argument in arguments for piece in (",", argument)][1:]
        return [*head, "(", *listed, ")"] if listed else head


def _index(cut: Cut, label: labels.Sliced) -> str:
    if cut.target is None:
        return str(cut.first)
    factor = f"{cut.step}*" if cut.step != 1 else ""
    return factor + label.names[cut.target] + (f"+{cut.first}" if cut.first else "")


def _infix(
    sign: str, precedence: int, chains: bool, operands: Sequence[int], needed: int
) -> list[_Piece]:
    left, right = operands
    pieces: list[_Piece] = [
        _Nested(left, precedence + (not chains)),
        sign,
        _Nested(right, precedence + 1),
    ]
    return ["(", *pieces, ")"] if precedence < needed else pieces


def _are_converses(a: Subformula, b: Subformula) -> bool:
    are_implications = labels.role_of(a.label) == labels.role_of(b.label) == IMPLICATION
    return are_implications and a.children == b.children[::-1]
