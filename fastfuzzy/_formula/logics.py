"""A choice of connectives, and how a formula is read again in it."""

from typing import Any

from fastfuzzy import _stock, fuzzy_ops
from fastfuzzy._formula import tree
from fastfuzzy._formula.tree import Node
from fastfuzzy._logic import connectives
from fastfuzzy._logic.connectives import (
    CONJUNCTION,
    CONNECTIVES,
    DISJUNCTION,
    EQUIVALENCE,
    IMPLICATION,
    NEGATION,
)
from fastfuzzy.fuzzy_ops import BinaryConnectiveOperator, UnaryConnectiveOperator

_FIELDS = {
    NEGATION: "not_op",
    CONJUNCTION: "and_op",
    DISJUNCTION: "or_op",
    IMPLICATION: "implies_op",
}


# Pickles name this class and its fields.
class Logic:
    """The connectives for `Formula.under`. Those left out are the stable product's."""

    def __init__(
        self,
        *,
        not_op: UnaryConnectiveOperator | None = None,
        and_op: BinaryConnectiveOperator | None = None,
        or_op: BinaryConnectiveOperator | None = None,
        implies_op: BinaryConnectiveOperator | None = None,
    ) -> None:
        self.not_op = fuzzy_ops.NotStandard() if not_op is None else not_op
        self.and_op = fuzzy_ops.AndProd() if and_op is None else and_op
        self.or_op = fuzzy_ops.OrProbSum() if or_op is None else or_op
        self.implies_op = fuzzy_ops.ImpliesReichenbach() if implies_op is None else implies_op
        for role, name in _FIELDS.items():
            operator = getattr(self, name)
            if not _can_play(operator, role):
                offered = [c.operator for c in CONNECTIVES.values() if c.role == role]
                base = "Unary" if role == NEGATION else "Binary"
                raise TypeError(
                    f"{name} must be an instance of {', '.join(map(str, offered))} or your own "
                    f"{base}ConnectiveOperator, not {operator!r}"
                )

    def __repr__(self) -> str:
        return f"Logic({', '.join(f'{name}={getattr(self, name)!r}' for name in _FIELDS.values())})"


def _can_play(operator: Any, role: str) -> bool:
    if stock := _stock.identify(operator):
        return stock.name in _stock.KINDS and CONNECTIVES[_stock.KINDS[stock.name]].role == role
    return isinstance(
        operator, UnaryConnectiveOperator if role == NEGATION else BinaryConnectiveOperator
    )


_NAMED = {
    "product": Logic(),
    "lukasiewicz": Logic(
        and_op=fuzzy_ops.AndLuk(), or_op=fuzzy_ops.OrLuk(), implies_op=fuzzy_ops.ImpliesLuk()
    ),
    "godel": Logic(
        and_op=fuzzy_ops.AndMin(), or_op=fuzzy_ops.OrMax(), implies_op=fuzzy_ops.ImpliesGodel()
    ),
}


def checked(logic: Any) -> Logic:
    if isinstance(logic, Logic):
        return logic
    if not isinstance(logic, str):
        raise TypeError(f"a logic must be a Logic or the name of one, not {logic!r}")
    if logic not in _NAMED:
        raise ValueError(f"there is no logic {logic!r}. The names are {', '.join(_NAMED)}")
    return _NAMED[logic]


def _connected(logic: Logic, role: str, *operands: Node) -> Node:
    if role == EQUIVALENCE:
        directions = [_connected(logic, IMPLICATION, *pair) for pair in (operands, operands[::-1])]
        return _connected(logic, CONJUNCTION, *directions)
    operator = getattr(logic, _FIELDS[role])
    node: tree.Connected
    if stock := _stock.identify(operator):
        node = tree.Connected(_stock.KINDS[stock.name], stock.shift(operator), *operands)
    else:
        node = tree.OwnConnective(role, tree.Own(operator), *operands)
    node.is_settled = True
    return node


def _clausal(logic: Logic, *children: Any) -> Node:
    disjunction, negation = _stock.identify(logic.or_op), _stock.identify(logic.not_op)
    if disjunction is None or negation is None:
        raise TypeError(f"clauses take only the stock disjunctions and negations, not {logic!r}")
    kind, eps = _stock.KINDS[disjunction.name], disjunction.shift(logic.or_op)
    node = tree.Clausal(kind, eps, _stock.KINDS[negation.name], *children)
    node.is_settled = True
    return node


def under(root: Node, logic: Logic) -> Node:
    """A copy with each connective read in this logic, unless an inner `under` has settled it."""
    copies: dict[Node, Node] = {}
    for node in tree.post_order(root, _open_children):
        children = [copies.get(child, child) for child in node.children]
        if not _open_children(node):
            copies[node] = node
        elif isinstance(node, tree.Clausal):
            copies[node] = _clausal(logic, *children)
        elif isinstance(node, tree.Quantified):
            copies[node] = node.over(*children)
        else:
            copies[node] = _connected(logic, str(CONNECTIVES[node.label[0]].role), *children)
    return copies[root]


def _open_children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, tree.Connected):
        return () if node.is_settled or node.label[0] == connectives.SIGMOID else node.children
    if isinstance(node, tree.Relation) or (isinstance(node, tree.Clausal) and node.is_settled):
        return ()
    return node.children[:1]  # a guard is Boolean in any logic
