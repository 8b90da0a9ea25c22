"""A formula as plain data, for pickle and deepcopy.

Format 3 is a flat list of records, children first, so that nothing recurses and no class of ours
is named. A field that is read with a default is one that format 2 lacks.

Format 1 holds the nodes of its day: atoms, t-norms and pMeans, each perhaps negated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._formula import tree
from fastfuzzy._formula.tree import ATOM, EXISTS, FORALL, Atom, Connected, Node, Quantified
from fastfuzzy._logic import connectives

Record = dict[str, Any]


def records(root: Node) -> list[Record]:
    nodes = tree.post_order(root)
    numbers = {node: number for number, node in enumerate(nodes)}
    leaves: dict[Tensor, Tensor] = {}

    def leaf(tensor: Tensor) -> Tensor:
        """Torch pickles a computed tensor without its history, and refuses to deep-copy it."""
        if tensor.is_leaf:
            return tensor
        return leaves.setdefault(tensor, tensor.detach().requires_grad_())

    def details(node: Node) -> Record:
        if isinstance(node, Atom):
            _, names, _, in_range = node.label
            change = node.change()
            # Whatever it holds by now is never read, but must still fit the variables.
            tensor = (
                node.tensor
                if change is None
                else torch.zeros((), device=node.device).expand(node.shape)
            )
            return {
                "tensor": leaf(tensor),
                "names": names,
                "in_range": in_range,
                "changed": bool(change),
                "name": node.name,
            }
        if isinstance(node, tree.Relation):
            return {"tensor": node.tensor, "name": node.name}
        if isinstance(node, tree.Clausal):
            _, _, disjunction, eps, negation = node.label
            return {"or": disjunction, "eps": eps, "not": negation, "settled": node.is_settled}
        if isinstance(node, tree.OwnConnective):
            return {"role": node.label[1], "operator": node.own.operator, "settled": True}
        if isinstance(node, Connected):
            return {"eps": node.label[1], "settled": node.is_settled}
        assert isinstance(node, Quantified)
        _, bound, eps, _, of_errors = node.label
        common = {"bound": bound, "eps": eps, "of_errors": of_errors}
        if isinstance(node.p, tree.Own):
            return {**common, "p": None, "p_source": None, "operator": node.p.operator}
        p = node.p.detach() if isinstance(node.p, Tensor) else node.p
        source = None if node.p_source is None else leaf(node.p_source)
        return {**common, "p": p, "p_source": source}

    return [
        {"kind": node.label[0], "children": [numbers[c] for c in node.children], **details(node)}
        for node in nodes
    ]


def from_records(stored: Sequence[Record]) -> Node:
    nodes: list[Any] = []
    for record in stored:
        kind, children = record["kind"], [nodes[number] for number in record["children"]]
        if kind == ATOM:
            fields = [record[name] for name in ("tensor", "names", "in_range", "changed")]
            nodes.append(atom := tree._copied_atom(*fields))
            atom.name = record.get("name")
        elif kind == tree.RELATION:
            nodes.append(tree.Relation(record["tensor"], children, record["name"]))
        elif kind == tree.CLAUSES:
            nodes.append(
                clausal := tree.Clausal(record["or"], record["eps"], record["not"], *children)
            )
            clausal.is_settled = record["settled"]
        elif kind in (FORALL, EXISTS):
            source, bound, eps = record["p_source"], record["bound"], record["eps"]
            p = (
                tree.Own(record["operator"])
                if "operator" in record
                else _linked(record["p"], source)
            )
            of_errors = record.get("of_errors", kind == FORALL)
            body, guard = children if len(children) == 2 else (children[0], None)
            nodes.append(Quantified(kind, bound, eps, p, of_errors, body, guard, source))
        else:
            connected = (
                tree.OwnConnective(record["role"], tree.Own(record["operator"]), *children)
                if kind == tree.OWN
                else Connected(kind, record["eps"], *children)
            )
            connected.is_settled = record.get("settled", False)
            nodes.append(connected)
    return nodes[-1]


def _linked(p: float | Tensor, source: Tensor | None) -> float | Tensor:
    """The value that p had when the formula was made, with a gradient that reaches its source."""
    if source is None or not isinstance(p, Tensor):
        return p
    with torch.inference_mode(False), torch.enable_grad():
        linked = source.reshape(()).to(p.device, p.dtype, copy=True)
    linked.detach().copy_(p)
    return linked


def from_format_1(stored: Sequence[Any], root: tree.Term) -> Node:
    nodes: dict[Any, Node] = {}

    def node_of(term: tree.Term) -> Node:
        return tree.negation(nodes[term.node]) if term.negated else nodes[term.node]

    for old in stored:
        if isinstance(old, Atom):
            nodes[old] = old
            continue
        fields, children = old.fields, [node_of(term) for term in old.fields["children"]]
        if isinstance(old, tree.And):
            nodes[old] = Connected(connectives.AND, fields["eps"], *children)
            continue
        (body,), p = children, fields["p"]
        source = p if isinstance(p, Tensor) else None
        bound, eps, guard = tuple(fields["bound"]), fields["eps"], fields["guard"]
        nodes[old] = Quantified(EXISTS, bound, eps, p, False, body, guard, source)
    return node_of(root)
