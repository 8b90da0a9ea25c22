"""Reads the formulas that earlier releases stored.

Formats 2 and 3 are a list of records, children first. A field that is read with a default is one
that format 2 lacks. Format 1 holds the nodes of its day: atoms, t-norms and pMeans, each perhaps
negated.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfuzzy._formula import bound, quantifiers, storage, tree
from fastfuzzy._formula.bound import Binding, Bound, Own
from fastfuzzy._formula.quantifiers import Choice
from fastfuzzy._ir.program import EXP_OF_MEAN
from fastfuzzy._logic import aggregators, connectives, labels


def from_records(records: Sequence[storage.Record]) -> Bound:
    found: list[Bound] = []
    for record in records:
        found.append(_read(record, [found[number] for number in record["children"]]))
    return found[-1]


def _read(record: storage.Record, children: list[Bound]) -> Bound:
    kind, is_settled = record["kind"], record.get("settled", False)
    if kind == "atom":
        atom = tree._copied_atom(*[record[f] for f in ("tensor", "names", "in_range", "changed")])
        atom.bindings[0].name = record.get("name")
        return atom
    if kind == "relation":
        return bound.over(labels.Relation(), children, (Binding(record["tensor"], record["name"]),))
    if kind == "clauses":
        parts = [_connective(record[role], record["eps"], is_settled) for role in ("or", "not")]
        return bound.over(labels.Clausal(*parts), children)  # type: ignore[arg-type]
    if kind == "own":
        operator = Binding(Own(record["operator"]))
        return bound.over(labels.OwnConnected(record["role"]), children, (operator,))
    if kind not in ("forall", "exists"):
        return bound.over(_connective(kind, record["eps"], is_settled), children)
    if "operator" in record:
        choice = Choice(None, Binding(Own(record["operator"])))
    else:
        of_errors = record.get("of_errors", kind == "forall")
        choice = _mean(
            storage.exponent_from(record["p"], record["p_source"]), of_errors, record["eps"]
        )
    return quantifiers.quantified(kind == "forall", record["bound"], choice, *children)


def _connective(kind: str, eps: float, is_settled: bool) -> labels.Connected:
    is_shifted = bool(connectives.CONNECTIVES[kind].parameters)
    return labels.Connected(kind, (eps,) if is_shifted else (), is_settled)


def _mean(p: Binding, of_errors: bool, eps: float) -> Choice:
    if isinstance(p.value, float) and p.value == 0:  # which stood for the geometric mean
        return Choice(
            aggregators.Aggregator(EXP_OF_MEAN, of_errors, eps), Binding(aggregators.NO_P)
        )
    family = aggregators.PMEAN_ERROR if of_errors else aggregators.PMEAN
    return Choice(family.member(p.value, eps), p)


def from_format_1(stored: Sequence[Any], root: tree.Term) -> Bound:
    found: dict[Any, Bound] = {}

    def read(term: tree.Term) -> Bound:
        return bound.negation(found[term.node]) if term.negated else found[term.node]

    for old in stored:
        if isinstance(old, Bound):
            found[old] = old
            continue
        fields, children = old.fields, [read(term) for term in old.fields["children"]]
        if isinstance(old, tree.And):
            found[old] = bound.over(labels.Connected(connectives.AND, (fields["eps"],)), children)
            continue
        (body,), p = children, Binding(fields["p"])
        p.source = p.value if isinstance(p.value, Tensor) else None
        choice, names = _mean(p, False, fields["eps"]), tuple(fields["bound"])
        found[old] = quantifiers.quantified(False, names, choice, body, fields["guard"])
    return read(root)
