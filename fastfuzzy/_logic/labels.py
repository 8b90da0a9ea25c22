"""What a node is, apart from its children and its bindings.

Pickles hold the names of these classes and of their fields. The tags keep labels of different
classes from being equal, as tuples would be.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastfuzzy._base.protocols import Ranks
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.program import LOG_SUM, PEAK, SUM
from fastfuzzy._logic import connectives
from fastfuzzy._logic.aggregators import Aggregator
from fastfuzzy._logic.windows import Window

RULE = "rule's number"  # a space keeps it apart from the user's variables
ROW = "row's number"  # of a tuple, among those that have truths of their own


class Atom(NamedTuple):
    """It binds a tensor."""

    names: Names  # of its axes
    dtype: torch.dtype
    in_range: bool  # it is known to lie in [0, 1]
    tag: str = "atom"


class Predicated(NamedTuple):
    """An atom that binds a predicate. Its model's result takes its place before it is lowered."""

    names: Names
    in_range: bool  # the result will be checked
    tag: str = "predicated"


class Relation(NamedTuple):
    """It binds its tuples. Its children are *extents*: an atom for each row, to give its size."""

    tag: str = "relation"


class Graph(NamedTuple):
    """The relation of a term's variables and its value. Its children are extents, then the term."""

    tag: str = "graph"


class Connected(NamedTuple):
    """An atom of logits is a sigmoid, with the tensor's own atom below it.

    A traced one binds a scalar for each parameter of its function. Its own parameters are the
    fields of a `Trace`.
    """

    kind: str
    parameters: tuple[Any, ...] = ()
    is_settled: bool = False  # no logic above reads it anew
    tag: str = "connected"

    @property
    def connective(self) -> connectives.Connective:
        return connectives.CONNECTIVES[self.kind]

    @property
    def is_traced(self) -> bool:
        return self.kind in connectives.TRACED


class OwnConnected(NamedTuple):
    """It binds an operator of the user's own."""

    role: str
    tag: str = "own connected"


AT_LEAST, AT_MOST, EXACTLY = COMPARISONS_OF_COUNTS = "at_least", "at_most", "exactly"
MAX_NUMBER = 1000  # that a count is compared with
# Of the logics that can count.
COUNTING_KINDS = (connectives.AND, connectives.AND_MIN, connectives.AND_LUK)


class Counting(NamedTuple):
    comparison: str
    number: int
    conjunction: str = connectives.AND  # the kind that tells its logic
    is_settled: bool = False
    # For a body that is the logarithms of both sides: 0 gives the truth's, and 1 the falsity's.
    logarithm: int | None = None


class Quantified(NamedTuple):
    """Its children are the body and perhaps a guard. It binds p, or the user's own aggregator."""

    is_universal: bool  # which says only what no groundings give
    bound: Names
    aggregator: Aggregator | None
    ranks: Ranks | None = None  # if its variables are sharded across those
    counting: Counting | None = None
    tag: str = "quantified"


class Clausal(NamedTuple):
    """Its children are a table of labels, and the relation (clause, label, negated, literal).

    It binds the parameters of its disjunction and then of its negation, if those are traced.
    """

    disjunction: Connected
    negation: Connected
    tag: str = "clausal"


class Renamed(NamedTuple):
    """Its child with other names for the free variables."""

    names: Names
    tag: str = "renamed"


class Under(NamedTuple):
    """Its child in a logic. It binds what each of the logic's meanings does."""

    meanings: tuple[Connected | OwnConnected, ...]
    tag: str = "under"


class Softmax(NamedTuple):
    """Of its child, an atom of logits, along one of its dimensions."""

    dim: int
    tag: str = "softmax"


class Logarithm(NamedTuple):
    """Of its child's truth. Only a whole formula has one."""

    dtype: torch.dtype  # of the truths, which the weights of rules must not widen
    tag: str = "logarithm"


class Sliced(NamedTuple):
    """A window on its first child. The others are the extents of the shortened dimensions."""

    names: Names  # of the window's dimensions
    window: Window
    tag: str = "sliced"


class Lookup(NamedTuple):
    """Its first child, read at terms. The other children are those of the axes with no name."""

    names: tuple[str | None, ...]
    tag: str = "lookup"


class Outside(NamedTuple):
    """Whether its second child, a term, leaves the first, an extent."""

    tag: str = "outside"


class Count(NamedTuple):
    """A variable as a term. Its child is its extent."""

    tag: str = "count"


class Integer(NamedTuple):
    number: int
    tag: str = "integer"


class Arithmetic(NamedTuple):
    operator: str
    tag: str = "arithmetic"


class Comparison(NamedTuple):
    operator: str
    tag: str = "comparison"


class Several(NamedTuple):
    """Closed rules, along the variable RULE."""

    positions: tuple[int, ...] = ()  # of each rule among the children's, if stacking has moved any
    tag: str = "several"


class Total(NamedTuple):
    """An aggregator over the variable RULE of its first child. Any others are faults to report.

    It binds p or the user's own aggregator, and then perhaps a tensor of weights.
    """

    aggregator: Aggregator | None
    weights: tuple[float, ...] | None = None  # for a p-mean whose p is a number from 1 up
    binds_weights: bool = False
    tag: str = "total"


class Least(NamedTuple):
    """The least truths of a body under a guard, at its tuples and these variables."""

    kept: Names
    tag: str = "least"


class Picked(NamedTuple):
    """A row for each rule: a whole tensor, or what is left of one at fixed indices."""

    names: Names
    dtype: torch.dtype
    in_range: bool
    pool: tuple[object, ...]  # the same for all whose rows can lie in one table
    fixed_dims: tuple[int, ...]
    rows: tuple[tuple[int, tuple[int, ...]], ...]  # the number of a tensor, and the indices
    tag: str = "picked"


Label = (
    Atom
    | Predicated
    | Relation
    | Graph
    | Connected
    | OwnConnected
    | Quantified
    | Clausal
    | Renamed
    | Under
    | Softmax
    | Logarithm
    | Sliced
    | Lookup
    | Outside
    | Count
    | Integer
    | Arithmetic
    | Comparison
    | Several
    | Total
    | Least
    | Picked
)
# The variables of their first child are its own affair.
INDEXING = (Sliced, Lookup, Outside)
RELATIONS = (Relation, Graph)
NEGATION = Connected(connectives.NOT)
WEIGHTED = Connected(connectives.WEIGHTED)


def role_of(label: Label) -> str | None:
    if isinstance(label, Connected):
        return label.connective.role
    return label.role if isinstance(label, OwnConnected) else None


def slots_of(meaning: Connected | OwnConnected) -> int:
    """How many bindings it has."""
    if isinstance(meaning, OwnConnected):
        return 1
    return connectives.Trace(*meaning.parameters).scalars if meaning.is_traced else 0


def is_picking(label: Label) -> bool:
    """Whether it is a quantifier that only picks each tuple's truth from a list."""
    return isinstance(label, Quantified) and ROW in label.bound


def is_pass(label: Label) -> bool:
    """Whether it is a sum or a peak that a rewrite has made, as a part of a quantifier."""
    aggregator = label.aggregator if isinstance(label, Quantified) else None
    return aggregator is not None and aggregator.reducer in (SUM, PEAK, LOG_SUM)


def extents_of(label: Label, children: Sequence[int]) -> Sequence[int]:
    """Those of its children that only give a size."""
    if isinstance(label, (Relation, Count)):
        return children
    if isinstance(label, (Graph, Outside)):
        return children[:-1]
    return children[1:] if isinstance(label, Sliced) else ()


def bound_by(label: Label, children: Sequence[Names]) -> Names:
    """Given the variables of each child."""
    if isinstance(label, Clausal):
        _, (_clause, *others) = children
        return tuple(others)
    if isinstance(label, Total):
        return (RULE,)
    return label.bound if isinstance(label, Quantified) else ()


def variables_of(label: Label, children: Sequence[Names]) -> Names:
    """The free ones in order of first appearance, given those of each child."""
    found: Sequence[Sequence[str]] = children
    if isinstance(label, (Atom, Predicated, Renamed, Sliced, Picked)):
        found = [label.names]
    elif isinstance(label, Connected) and label.kind == connectives.IN_ORDER:
        found = [label.parameters]
    elif is_picking(label):
        found = children[::-1]
    elif isinstance(label, Lookup):
        terms = iter(children[1:])
        found = [next(terms) if name is None else [name] for name in label.names]
    elif isinstance(label, Outside):
        found = children[1:]
    elif isinstance(label, Clausal):
        table, (clause, of_labels, *_) = children
        found = [[clause if name == of_labels else name for name in table]]
    elif isinstance(label, (Several, Total)):
        found = [[RULE]] if isinstance(label, Several) else []
    bound = label.bound if isinstance(label, Quantified) else ()
    return tuple(dict.fromkeys([name for names in found for name in names if name not in bound]))
