"""The public face of formulas."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _checks, _stock, fuzzy_ops
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._checks import default_eps
from fastfuzzy._formula import (
    evaluate,
    explanation,
    logics,
    printing,
    relations,
    renaming,
    scopes,
    storage,
    tree,
)
from fastfuzzy._formula.logics import Logic
from fastfuzzy._formula.names import Names, split_names
from fastfuzzy._logic import aggregators, connectives


class Kept(NamedTuple):
    """Values that have been read, and the modes that they were computed in."""

    with_grad: bool
    autocast: bool
    values: Sequence[Tensor]

    @staticmethod
    def renewed(
        kept: "Kept | None", node: tree.Node, compute: Callable[[], list[Tensor]]
    ) -> "Kept":
        with_grad = torch.is_grad_enabled()
        autocast = modes.aggregate_dtype(node.dtype, node.device) != node.dtype
        # A value that was first read without gradients must not stand in for one with them.
        if kept is not None and kept.autocast == autocast and (kept.with_grad or not with_grad):
            return kept
        return Kept(with_grad, autocast, compute())

    def for_now(self) -> Sequence[Tensor]:
        return (
            self.values
            if torch.is_grad_enabled() or not self.with_grad
            else [each.detach() for each in self.values]
        )


class Formula:
    """`atom`, `forall` and `exists` make one. Its logic is the stable product, until `under`."""

    def __init__(self, node: tree.Node) -> None:
        self._node = node
        self._cached: Kept | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        """The free variables, in order of first appearance: the axes of `value`."""
        return tuple(self._node.sizes)

    @property
    def value(self) -> Tensor:
        """The truth values. They are computed at the first read and kept."""
        if not modes.seems_eager():
            return evaluate.value_of(self._node)
        self._cached = Kept.renewed(self._cached, self._node, self._computed)
        return self._cached.for_now()[0]

    def _computed(self) -> list[Tensor]:
        return [evaluate.value_of(self._node)]

    def _connect(self, kind: str, other: "Formula") -> "Formula":
        return Formula(
            tree.Connected(kind, default_eps(), self._node, node_of(other, "each operand"))
        )

    def negated(self) -> "Formula":
        """`~formula`, in a spelling that `torch.compile` can trace."""
        return Formula(tree.negation(self._node))

    def __invert__(self) -> "Formula":
        return self.negated()

    def __and__(self, other: "Formula") -> "Formula":
        return self._connect(connectives.AND, other)

    def __or__(self, other: "Formula") -> "Formula":
        return self._connect(connectives.OR, other)

    def implies(self, other: "Formula") -> "Formula":
        """The implication: Reichenbach's, in the product logic."""
        return self._connect(connectives.REICHENBACH, other)

    def iff(self, other: "Formula") -> "Formula":
        """The conjunction of both implications."""
        return self._connect(connectives.EQUIV, other)

    def under(self, logic: Logic | str) -> "Formula":
        """The same formula with its connectives read in a logic. An inner `under` wins.

        The names are "product", "lukasiewicz" and "godel".
        """
        return Formula(logics.under(self._node, logics.checked(logic)))

    def __call__(self, variables: Names) -> "Formula":
        """The same formula with these names for its free variables, in order."""
        names = split_names(variables)
        if len(names) != len(self._node.sizes):
            raise ValueError(
                f"renaming needs one name for each of the free variables "
                f"({', '.join(self.variables)}), but got {len(names)} ({', '.join(names)})"
            )
        return Formula(renaming.renamed(self._node, names))

    def __float__(self) -> float:
        if self._node.sizes:
            raise ValueError(
                f"only a closed formula is a number, but ({', '.join(self.variables)}) are free in "
                f"{self}. Quantify them, or read `.value`"
            )
        return float(self.value.detach())

    def __bool__(self) -> bool:
        if torch_internals.is_asked_by_dynamo():
            return True
        raise TypeError(
            "a formula is not True or False. Write &, | and ~ in place of `and`, `or` and `not`, "
            "and read its truth from `.value`"
        )

    def __copy__(self) -> "Formula":
        twin = Formula(self._node)
        twin._cached = self._cached
        return twin

    def __getstate__(self) -> dict[str, Any]:
        kept = self._cached
        cached = (
            None if kept is None or kept.values[0].requires_grad else (kept[:2], kept.values[0])
        )
        return {"format": 3, "records": storage.records(self._node), "cached": cached}

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):
            nodes, root, cached = state
            self._node = storage.from_format_1(nodes, root)
        elif state["format"] in (2, 3):
            self._node, cached = storage.from_records(state["records"]), state["cached"]
        else:
            raise ValueError(f"this formula is in format {state['format']}. Update fastfuzzy")
        self._cached = None
        if cached is not None:
            (with_grad, autocast), value = cached
            self._cached = Kept(with_grad, autocast, [value])

    def __str__(self) -> str:
        return printing.text_of(self._node)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec[-1:] in (*"efg%",) else format(str(self), spec)

    def __repr__(self) -> str:
        return f"Formula({explanation.listed(self._node.sizes)})"


def node_of(formula: Any, role: str) -> tree.Node:
    if not isinstance(formula, Formula):
        found = type(formula).__name__
        raise TypeError(f"{role} must be a formula, not {found}. `atom` makes one from a tensor")
    return formula._node


def atom(
    tensor: Tensor,
    variables: Names = "",
    *,
    check: bool = True,
    logits: bool = False,
    name: str | None = None,
) -> Formula:
    """Truth values with one variable for each axis. A repeated name takes the diagonal.

    The values must lie in [0, 1]. Checking that stalls a GPU; `check=False` skips it. With
    `logits=True` the truth is their sigmoid. `name` is what the atom prints as.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"an atom's name must be a string, not {type(name).__name__}")
    is_crisp = isinstance(tensor, Tensor) and tensor.dtype == torch.bool
    if not is_crisp:
        _checks.truth_tensor(tensor, "an atom")
    elif logits:
        raise TypeError("logits must be numbers, but this tensor is bool")
    names, check = split_names(variables), check and not logits
    if len(names) != tensor.dim():
        raise ValueError(
            f"an atom needs one name for each axis, but got {len(names)} ({', '.join(names)}) "
            f"for the shape {tuple(tensor.shape)}"
        )
    if is_crisp and tensor.layout != torch.strided:
        return Formula(relations.of_sparse_tensor(tensor, names, name))
    is_eager = modes.seems_eager()
    # A CUDA graph's capture cannot read the values. It trusts them, to keep the warm-up's plan.
    node = tree.Atom(tensor, names, is_crisp or (bool(check) and is_eager))
    node.name = name
    if is_eager:
        if check and not is_crisp:
            used = tensor if len(node.sizes) == len(names) else evaluate.value_of(node).detach()
            _checks.in_unit_range_now(used, "an atom's truth values")
        node.version = torch_internals.version_of(tensor)
        if node.version is None:  # nothing would show a change
            with torch.enable_grad():  # the mode that counts is the one in which it is read
                node.tensor = tensor.clone()
    return Formula(tree.Connected(connectives.SIGMOID, 0.0, node) if logits else node)


def relation(indices: Tensor, variables: Names, sizes: int | Sequence[int]) -> Formula:
    """A sparse guard, which is true at the columns of `indices`, an [arity, tuples] tensor.

    `sizes` has one for each variable, or is one for all. Make it once: it keeps its sorted orders.
    """
    return Formula(relations.of_indices(indices, split_names(variables), sizes))


def _quantified(
    kind: str, variables: Names, formula: Formula, p: Any, where: Formula | None, aggregator: Any
) -> Formula:
    names = split_names(variables)
    if not names or len(set(names)) != len(names):
        raise ValueError(f"a quantifier needs one or more distinct variables, not {variables!r}")
    guard = None if where is None else _guard(node_of(where, "where"))
    body = node_of(formula, "a quantifier's body")
    eps, of_errors = default_eps(), kind == tree.FORALL
    if aggregator is not None:
        _check_aggregator(aggregator, p)
        stock = _stock.identify(aggregator)
        if stock is None:
            own = tree.Own(aggregator)
            return Formula(tree.Quantified(kind, names, 0.0, own, False, body, guard))
        eps, of_errors, p = stock.shift(aggregator), stock.takes_errors, stock.exponent(aggregator)
    if type(p) in (int, float, aggregators.Limit):
        exponent = _checks.exponent_for(p, body.device)
        return Formula(tree.Quantified(kind, names, eps, exponent, of_errors, body, guard))
    with torch.enable_grad():
        exponent = _checks.exponent_for(p, body.device)
    source = p if isinstance(p, Tensor) and isinstance(exponent, Tensor) else None
    return Formula(tree.Quantified(kind, names, eps, exponent, of_errors, body, guard, source))


def _check_aggregator(aggregator: Any, p: Any) -> None:
    if not isinstance(aggregator, fuzzy_ops.AggregationOperator):
        raise TypeError(
            "aggregator must be an instance of an AggregationOperator, such as "
            f"fuzzy_ops.AggregMin(), not {aggregator!r}"
        )
    if isinstance(p, Tensor) or p != 2:
        raise ValueError(f"the aggregator {aggregator!r} replaces p, but p={p} was given too")


def _guard(root: tree.Node) -> tree.Node:
    for node in [root] if type(root) is tree.Atom else tree.post_order(root):
        if isinstance(node, tree.Atom):
            if node.tensor.dtype != torch.bool:
                raise ValueError(
                    f"where must have atoms over a bool tensor, not {node.tensor.dtype}"
                )
        elif not isinstance(node, tree.Relation):
            connective = connectives.CONNECTIVES.get(node.label[0])
            if connective is None or connective.role not in scopes.BOOLEANS:
                raise ValueError(
                    "where takes relations and bool atoms, joined by &, | and ~, but it is "
                    f"{Formula(root)}"
                )
    return root


def forall(
    variables: Names,
    formula: Formula,
    p: float | Tensor = 2,
    where: Formula | None = None,
    *,
    aggregator: fuzzy_ops.AggregationOperator | None = None,
) -> Formula:
    """pMeanError, or the aggregator, over the groundings that `where` lets through. None give 1."""
    return _quantified(tree.FORALL, variables, formula, p, where, aggregator)


def exists(
    variables: Names,
    formula: Formula,
    p: float | Tensor = 2,
    where: Formula | None = None,
    *,
    aggregator: fuzzy_ops.AggregationOperator | None = None,
) -> Formula:
    """pMean, or the aggregator, over the groundings that `where` lets through. None give 0."""
    return _quantified(tree.EXISTS, variables, formula, p, where, aggregator)


def explain(formula: Formula | fuzzy_ops.LTNObject) -> str:
    """How each quantifier would be evaluated and why, innermost first. Nothing is computed.

    It also takes what a connective or a quantifier returns under `patch_ltn`.
    """
    if isinstance(formula, explanation.Explicable):
        return formula._explanation()
    return explanation.of(node_of(formula, "explain's argument"))
