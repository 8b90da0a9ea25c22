"""A choice of connectives, and how a formula is read again in it."""

from typing import Any

from fastfuzzy import _stock, fuzzy_ops
from fastfuzzy._formula import bound
from fastfuzzy._formula.bound import Binding, Bound, Own
from fastfuzzy._logic import labels
from fastfuzzy._logic.connectives import (
    CONJUNCTION,
    CONNECTIVES,
    DISJUNCTION,
    IMPLICATION,
    NEGATION,
    ROLES,
)
from fastfuzzy._logic.labels import Connected, OwnConnected
from fastfuzzy._traced.operators import is_traced
from fastfuzzy.fuzzy_ops import BinaryConnectiveOperator, UnaryConnectiveOperator

_FIELDS = {
    NEGATION: "not_op",
    CONJUNCTION: "and_op",
    DISJUNCTION: "or_op",
    IMPLICATION: "implies_op",
}
_PARAMETRIC = {
    CONJUNCTION: ("AndYager", "AndHamacher"),
    DISJUNCTION: ("OrYager", "OrHamacher"),
    IMPLICATION: ("ImpliesSigmoidal",),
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
                offered += _PARAMETRIC.get(role, ())
                base = "Unary" if role == NEGATION else "Binary"
                raise TypeError(
                    f"{name} must be an instance of {', '.join(filter(None, offered))}, a "
                    f"`connective` for that role or your own {base}ConnectiveOperator, "
                    f"not {operator!r}"
                )

    def __repr__(self) -> str:
        return f"Logic({', '.join(f'{name}={getattr(self, name)!r}' for name in _FIELDS.values())})"


def _can_play(operator: Any, role: str) -> bool:
    if is_traced(operator):
        return operator._role == role
    if stock := _stock.identify(operator):
        return stock.name in _stock.KINDS and CONNECTIVES[_stock.KINDS[stock.name]].role == role
    return isinstance(
        operator, UnaryConnectiveOperator if role == NEGATION else BinaryConnectiveOperator
    )


_NAMED = {
    "product": Logic(),
    "probability": Logic(
        and_op=fuzzy_ops.AndProd(stable=False),
        or_op=fuzzy_ops.OrProbSum(stable=False),
        implies_op=fuzzy_ops.ImpliesReichenbach(stable=False),
    ),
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


def meanings_of(logic: Logic) -> tuple[tuple[Connected | OwnConnected, ...], list[Any]]:
    """For a call made now, with what they bind: the user's own operators, and parameters."""
    meanings: list[Connected | OwnConnected] = []
    own = []
    for role in ROLES:
        operator = getattr(logic, _FIELDS[role])
        if is_traced(operator):
            meanings.append(operator._meaning(is_settled=True))
            own += operator._values()
        elif stock := _stock.identify(operator):
            meanings.append(stock.meaning(operator, is_settled=True))
        else:
            meanings.append(OwnConnected(role))
            own.append(Own(operator))
    return tuple(meanings), own


def under(formula: Bound, logic: Logic) -> Bound:
    """Each connective is read in this logic, unless an inner `under` has settled it."""
    meanings, own = meanings_of(logic)
    bindings = [Binding(e) if isinstance(e, Own) else bound.scalar(e, formula.device) for e in own]
    return read_in(formula, meanings, tuple(bindings))


def read_in(
    formula: Bound, meanings: tuple[Connected | OwnConnected, ...], own: tuple[Binding, ...]
) -> Bound:
    by_role = dict(zip(ROLES, meanings, strict=True))
    disjunction, negation = by_role[DISJUNCTION], by_role[NEGATION]
    has_fold = isinstance(disjunction, Connected) and (
        disjunction.is_traced or disjunction.connective.fold is not None
    )
    if formula.node.has_open_clauses and not (has_fold and isinstance(negation, Connected)):
        raise TypeError(
            "clauses take only the stock disjunctions and negations and those of `connective`, "
            f"not {_name_of(disjunction)} with {_name_of(negation)}"
        )
    conjunction = by_role[CONJUNCTION]
    can_count = isinstance(conjunction, Connected) and conjunction.kind in labels.COUNTING_KINDS
    if formula.node.has_open_counts and not can_count:
        raise TypeError(
            "counting is defined for AndProd, AndMin and AndLuk, not for this logic's conjunction. "
            "Give the count a logic of its own first, with `under`"
        )
    return bound.over(labels.Under(meanings), [formula], own)


def _name_of(meaning: Connected | OwnConnected) -> str:
    return "your own" if isinstance(meaning, OwnConnected) else meaning.connective.operator or "one"
