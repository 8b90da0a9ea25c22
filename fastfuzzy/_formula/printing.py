"""A formula in the notation of logic."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from fastfuzzy._formula import tree
from fastfuzzy._formula.tree import Atom, Node, Quantified, Relation
from fastfuzzy._logic import connectives
from fastfuzzy._logic.connectives import (
    CONJUNCTION,
    DISJUNCTION,
    EQUIVALENCE,
    IMPLICATION,
    NEGATION,
)

_LONGEST = 160
_QUANTIFIERS = {tree.FORALL: "∀", tree.EXISTS: "∃"}
# Higher binds tighter. Atoms, negations and quantifiers bind tightest.
_BINDING = {EQUIVALENCE: 0, IMPLICATION: 1, DISJUNCTION: 2, CONJUNCTION: 3}
_TIGHTEST = 4

# Text, or a subformula with the binding below which it needs brackets.
_Piece = str | tuple[Node, int]


def text_of(root: Node) -> str:
    """Only as much is written as is shown, since sharing can make a formula exponentially long."""
    text = ""
    for word in _words(root):
        text += word
        if len(text) > _LONGEST:
            return text[: _LONGEST - 1].rstrip() + "…"
    return text


def _words(root: Node) -> Iterator[str]:
    unnamed: dict[Tensor, str] = {}
    taken = {node.name for node in tree.post_order(root) if isinstance(node, (Atom, Relation))}
    fresh = (name for number in itertools.count(1) if (name := f"P{number}") not in taken)
    pending: list[_Piece] = [(root, 0)]
    while pending:
        piece = pending.pop()
        if isinstance(piece, str):
            yield piece
        elif isinstance(node := piece[0], (Atom, Relation)):
            if not node.name and node.tensor not in unnamed:
                unnamed[node.tensor] = next(fresh)
            name = node.name or unnamed[node.tensor]
            variables = node.names if isinstance(node, Relation) else node.label[1]
            yield f"{name}({','.join(variables)})" if variables else name
        else:
            pending += reversed(_pieces(*piece))


def _pieces(node: Node, needed: int) -> list[_Piece]:
    if isinstance(node, Quantified):
        (kind, bound, *_), (body, *guard) = node.label, node.children
        condition: list[_Piece] = [":[", (guard[0], 0), "]"] if guard else []
        return [_QUANTIFIERS[kind] + ",".join(bound), *condition, " ", (body, _TIGHTEST)]
    if isinstance(node, tree.Clausal):
        table, literals = node.children
        clause, label, *_ = literals.sizes
        return [f"⋁{label}∈{clause} ±", (table, _TIGHTEST)]
    role, operands = _role(node), node.children
    if role is None:
        return [(operands[0], needed)]
    if role == NEGATION:
        return [role, (operands[0], _TIGHTEST)]
    if role == CONJUNCTION and _are_converses(*operands):
        role, operands = EQUIVALENCE, operands[0].children
    binding, (left, right) = _BINDING[role], operands
    chains = role in (CONJUNCTION, DISJUNCTION)
    pieces: list[_Piece] = [(left, binding + (not chains)), f" {role} ", (right, binding + 1)]
    return ["(", *pieces, ")"] if binding < needed else pieces


def _role(node: Node) -> str | None:
    kind, *details = node.label
    if not isinstance(node, tree.Connected):
        return None
    return details[0] if kind == tree.OWN else connectives.CONNECTIVES[kind].role


def _are_converses(a: Node, b: Node) -> bool:
    return _role(a) == _role(b) == IMPLICATION and a.children == b.children[::-1]
