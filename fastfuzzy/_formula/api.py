"""The public face of formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _checks, fuzzy_ops
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._base.protocols import HasValue
from fastfuzzy._checks import default_eps
from fastfuzzy._formula import (
    bound,
    closures,
    evaluate,
    explanation,
    logarithm,
    logics,
    migration,
    predicates,
    printing,
    quantifiers,
    relations,
    storage,
    valued,
)
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._formula.logics import Logic
from fastfuzzy._formula.names import Names, split_names
from fastfuzzy._ground.predicates import SOFTMAX, Predicate
from fastfuzzy._logic import connectives, labels

_SIGMOID, _EXP = labels.Connected(connectives.SIGMOID), labels.Connected(connectives.EXP)


class Kept(NamedTuple):
    """Values that have been read, and the modes that they were computed in."""

    with_grad: bool
    autocast: bool
    values: Sequence[Tensor]

    @staticmethod
    def renewed(kept: "Kept | None", formula: Bound, compute: Callable[[], list[Tensor]]) -> "Kept":
        with_grad, dtype = torch.is_grad_enabled(), formula.node.dtype
        autocast = modes.aggregate_dtype(dtype, formula.device) != dtype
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


class Formula(HasValue):
    """`atom`, `forall` and `exists` make one. Its logic is the stable product, until `under`."""

    def __init__(self, formula: Bound) -> None:
        self._bound = formula
        self._cached: Kept | None = None
        self._cached_loss: Kept | None = None
        self._cached_logarithm: Kept | None = None
        self._grounded: predicates.Grounded | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        """The free variables, in order of first appearance: the axes of `value`."""
        return tuple(self._bound.sizes)

    @property
    def value(self) -> Tensor:
        """The truth values. They are computed at the first read and kept."""
        if not modes.seems_eager():
            return evaluate.value_of(self._bound)
        self._cached = Kept.renewed(self._cached, self._bound, self._computed)
        return self._cached.for_now()[0]

    def _computed(self) -> list[Tensor]:
        return [evaluate.value_of(self._with_results())]

    def _computed_loss(self) -> list[Tensor]:
        return [evaluate.value_of(bound.negation(self._with_results()))]

    def _with_results(self) -> Bound:
        """Of the models of any predicates."""
        if not self._bound.node.has_predicate:
            return self._bound
        self._grounded = predicates.renewed(self._grounded, self._bound)
        return self._grounded.formula

    @property
    def loss(self) -> Tensor:
        """The falsities: 1 - `value`, but accurate where that rounds to 0. They are kept too."""
        if not modes.seems_eager():
            return evaluate.value_of(bound.negation(self._bound))
        self._cached_loss = Kept.renewed(self._cached_loss, self._bound, self._computed_loss)
        return self._cached_loss.for_now()[0]

    @property
    def log_value(self) -> Tensor:
        """The logarithm of `value`, with its digits and its gradient where that underflows."""
        if not modes.seems_eager():
            return logarithm.of(self._bound)
        kept = Kept.renewed(self._cached_logarithm, self._bound, self._computed_logarithm)
        self._cached_logarithm = kept
        return kept.for_now()[0]

    def _computed_logarithm(self) -> list[Tensor]:
        return [logarithm.of(self._with_results())]

    def table(self, variables: Names) -> Tensor:
        """`value`, with its axes in the order of these variables."""
        names, free = split_names(variables), self.variables
        if len(names) != len(free) or set(names) != set(free):
            raise ValueError(
                f"a table needs each of the free variables ({', '.join(free)}) once, but got "
                f"({', '.join(names)})"
            )
        return self.value.permute([free.index(name) for name in names])

    def _connect(self, kind: str, other: "Formula") -> "Formula":
        label = labels.Connected(kind, (default_eps(),))
        return Formula(bound.connected(label, self._bound, bound_of(other, "each operand")))

    def negated(self) -> "Formula":
        """`~formula`, in a spelling that `torch.compile` can trace."""
        return Formula(bound.negation(self._bound))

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

        The names are "product", "probability", "lukasiewicz" and "godel".
        """
        return Formula(logics.under(self._bound, logics.checked(logic)))

    def __call__(self, variables: Names) -> "Formula":
        """The same formula with these names for its free variables, in order."""
        names = split_names(variables)
        if len(names) != len(self._bound.sizes):
            raise ValueError(
                f"renaming needs one name for each of the free variables "
                f"({', '.join(self.variables)}), but got {len(names)} ({', '.join(names)})"
            )
        return Formula(bound.renamed(self._bound, names))

    def __float__(self) -> float:
        if self._bound.sizes:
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
        twin = Formula(self._bound)
        twin._cached = self._cached
        return twin

    def __getstate__(self) -> dict[str, Any]:
        kept = self._cached
        cached = (
            None if kept is None or kept.values[0].requires_grad else (kept[:2], kept.values[0])
        )
        return {"format": 4, "formula": storage.record_of(self._bound), "cached": cached}

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):
            nodes, root, cached = state
            self._bound = migration.from_format_1(nodes, root)
        elif state["format"] in (2, 3):
            self._bound, cached = migration.from_records(state["records"]), state["cached"]
        elif state["format"] == 4:
            self._bound, cached = storage.from_record(state["formula"]), state["cached"]
        else:
            raise ValueError(f"this formula is in format {state['format']}. Update fastfuzzy")
        self._cached = self._cached_loss = self._cached_logarithm = self._grounded = None
        if cached is not None:
            (with_grad, autocast), value = cached
            self._cached = Kept(with_grad, autocast, [value])

    def __str__(self) -> str:
        return printing.text_of(self._bound)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec[-1:] in (*"efg%",) else format(str(self), spec)

    def __repr__(self) -> str:
        return f"Formula({explanation.listed(self._bound.sizes)})"


def bound_of(formula: Any, role: str) -> Bound:
    if not isinstance(formula, Formula):
        found = type(formula).__name__
        raise TypeError(f"{role} must be a formula, not {found}. `atom` makes one from a tensor")
    return formula._bound


def watched(tensor: Tensor, names: tuple[str, ...], name: str | None) -> Binding:
    """The binding of a tensor that the user may change before the formula is read."""
    binding, version = Binding(tensor, name), None
    if modes.seems_eager() and (version := torch_internals.version_of(tensor)) is None:
        # Nothing would show a change. The grad mode that counts is the one in which it is read.
        with torch.enable_grad():
            binding.value = tensor.clone()
    binding.watch(names, version)
    return binding


def atom(
    tensor: Tensor | Predicate,
    variables: Names = "",
    *,
    check: bool = True,
    logits: bool | str = False,
    name: str | None = None,
    log: bool = False,
) -> Formula:
    """Truth values with one variable for each axis. A repeated name takes the diagonal.

    The values must lie in [0, 1]. Checking that stalls a GPU; `check=False` skips it. With
    `logits=True` the truth is their sigmoid, and with a variable's name their softmax along it.
    With `log=True` they are the truths' logarithms. `name` is what the atom prints as. A
    predicate's model runs when a formula is first read, on the tuples that this formula needs.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"an atom's name must be a string, not {type(name).__name__}")
    if logits and not isinstance(logits, str) and logits != 1:
        raise TypeError(f"logits must be True, False or the softmax's variable, not {logits!r}")
    if log and (logits or (isinstance(tensor, Predicate) and tensor.logits)):
        raise ValueError("an atom holds either logits or logarithms, but both were asked for")
    if isinstance(tensor, Predicate):
        found = _atom_of_a_predicate(
            tensor, split_names(variables), check and not log, logits, name
        )
        return Formula(bound.over(_EXP, [found]) if log else found)
    is_crisp = isinstance(tensor, Tensor) and tensor.dtype == torch.bool
    if not is_crisp:
        _checks.truth_tensor(tensor, "an atom")
    elif logits or log:
        raise TypeError(
            f"{'logarithms' if log else 'logits'} must be numbers, but this tensor is bool"
        )
    names, check = split_names(variables), check and not logits
    if len(names) != tensor.dim():
        raise ValueError(
            f"an atom needs one name for each axis, but got {len(names)} ({', '.join(names)}) "
            f"for the shape {tuple(tensor.shape)}"
        )
    if is_crisp and tensor.layout != torch.strided:
        return Formula(relations.of_sparse_tensor(tensor, names, name))
    binding, is_eager = watched(tensor, names, name), modes.seems_eager()
    if isinstance(logits, str):
        return Formula(bound.softmax(binding, names, _softmax_axis(names, logits)))
    # A CUDA graph's capture cannot read the values. It trusts them, to keep the warm-up's plan.
    found = bound.atom(binding, names, is_crisp or (bool(check) and is_eager and not log))
    if is_eager and check and not is_crisp:
        used = tensor if len(found.sizes) == len(names) else evaluate.value_of(found).detach()
        if log:
            _checks.logarithms_now(used, "an atom's logarithms")
        else:
            _checks.in_unit_range_now(used, "an atom's truth values")
    return Formula(bound.over(_EXP if log else _SIGMOID, [found]) if logits or log else found)


def _softmax_axis(names: tuple[str, ...], classes: str) -> int:
    if names.count(classes.strip()) != 1:
        raise ValueError(
            f"logits={classes!r} must name the one axis that the softmax goes along, but the "
            f"atom's are ({', '.join(names)})"
        )
    return names.index(classes.strip())


def _atom_of_a_predicate(
    predicate: Predicate, names: tuple[str, ...], check: bool, logits: bool | str, name: str | None
) -> Bound:
    if len(names) < len(predicate.domains):
        raise ValueError(
            f"an atom needs one name for each axis, but got {len(names)} ({', '.join(names)}) "
            f"for {predicate}"
        )
    if isinstance(logits, str):
        if _softmax_axis(names, logits) != len(names) - 1:
            raise ValueError(f"a predicate's softmax goes along its last axis, not {logits!r}")
        logits = SOFTMAX
    if logits and predicate.logits and (logits == SOFTMAX) != (predicate.logits == SOFTMAX):
        raise ValueError(f"the atom and {predicate} differ in what they make of the logits")
    if (logits := logits or predicate.logits) == SOFTMAX:
        predicate = Predicate(predicate.model, predicate.domains, SOFTMAX)
    in_range = bool(check) and not logits and modes.seems_eager()
    found = bound.predicated(Binding(predicate, name), names, in_range)
    return bound.over(_SIGMOID, [found]) if logits and logits != SOFTMAX else found


def relation(
    indices: Tensor, variables: Names, sizes: int | Sequence[int], *, values: Tensor | None = None
) -> Formula:
    """A sparse guard, which is true at the columns of `indices`, an [arity, tuples] tensor.

    `sizes` has one for each variable, or is one for all. Make it once: it keeps its sorted orders.
    With `values` it is a fuzzy atom, which has those truths at its tuples and is 0 elsewhere.
    """
    names = split_names(variables)
    if values is None:
        return Formula(relations.of_indices(indices, names, sizes))
    values = _checks.truth_tensor(values, "a relation's values")
    found = valued.relation(indices, names, sizes, watched(values, names, None))
    _checks.in_unit_range(values, "a relation's values")
    return Formula(found)


def closure(edges: Formula, *, reflexive: bool = False) -> Formula:
    """The relation that holds wherever a path of one or more edges leads. Cycles are fine.

    `edges` is a relation, or any other guard, over two variables of one size. With `reflexive`
    each individual is also related to itself. Make it once, as any relation.
    """
    pairs = _guard(bound_of(edges, "a closure's edges"), "closure")
    return Formula(closures.of(pairs, bool(reflexive)))


def quantifier_parts(
    variables: Names, formula: Formula, where: Formula | None
) -> tuple[tuple[str, ...], Bound, Bound | None]:
    """Its variables, its body and its guard."""
    names = split_names(variables)
    if not names or len(set(names)) != len(names):
        raise ValueError(f"a quantifier needs one or more distinct variables, not {variables!r}")
    guard = None if where is None else _guard(bound_of(where, "where"), "where")
    return names, bound_of(formula, "a quantifier's body"), guard


def _quantified(
    is_universal: bool,
    variables: Names,
    formula: Formula,
    p: Any,
    where: Formula | None,
    aggregator: Any,
    weights: Formula | None,
) -> Formula:
    names, body, guard = quantifier_parts(variables, formula, where)
    if aggregator is None:
        choice = quantifiers.of_exponent(is_universal, p, body.device)
    else:
        quantifiers.check_aggregator(aggregator, p)
        choice = quantifiers.of_operator(aggregator, body.device)
    if weights is not None:
        body = quantifiers.weighted(body, given := bound_of(weights, "weights"), choice)
        if guard is None:  # which may hide anything
            _check_weights(given)
    return Formula(quantifiers.quantified(is_universal, names, choice, body, guard))


def _check_weights(weights: Bound) -> None:
    """Wherever that takes no wait. Elsewhere unsound weights give NaN."""
    label, tensor = weights.node.label, weights.bindings[0].value
    if not isinstance(label, labels.Atom) or label.in_range or label.names != (*weights.sizes,):
        return
    if modes.seems_eager() and tensor.is_cpu and modes.holds_values(tensor) and tensor.numel():
        for extreme in torch.stack(tensor.detach().aminmax()).tolist():
            if not 0 <= extreme < math.inf:
                raise ValueError(
                    f"weights must be finite numbers from 0 up, but one is {extreme:g}"
                )


def _guard(guard: Bound, role: str) -> Bound:
    if (guard := valued.as_guard(guard)).node.is_crisp:
        return guard
    for binding in guard.bindings:
        if binding.layout is not None and binding.value.dtype != torch.bool:
            raise ValueError(
                f"{role} must have atoms over a bool tensor, not {binding.value.dtype}"
            )
    raise ValueError(
        f"{role} takes relations and bool atoms, joined by &, | and ~, but it is {Formula(guard)}"
    )


def forall(
    variables: Names,
    formula: Formula,
    p: float | Tensor = 2,
    where: Formula | None = None,
    *,
    aggregator: fuzzy_ops.AggregationOperator | None = None,
    weights: Formula | None = None,
) -> Formula:
    """pMeanError, or the aggregator, over the groundings that `where` lets through. None give 1.

    Each grounding counts by its `weights`, which are numbers from 0 up.
    """
    return _quantified(True, variables, formula, p, where, aggregator, weights)


def exists(
    variables: Names,
    formula: Formula,
    p: float | Tensor = 2,
    where: Formula | None = None,
    *,
    aggregator: fuzzy_ops.AggregationOperator | None = None,
    weights: Formula | None = None,
) -> Formula:
    """pMean, or the aggregator, over the groundings that `where` lets through. None give 0.

    Each grounding counts by its `weights`, which are numbers from 0 up.
    """
    return _quantified(False, variables, formula, p, where, aggregator, weights)


def explain(formula: Formula | fuzzy_ops.LTNObject) -> str:
    """How each quantifier would be evaluated and why, innermost first. Nothing is computed.

    The models of predicates do run, since their results give sizes.
    It also takes what a connective or a quantifier returns under `patch_ltn`.
    """
    if isinstance(formula, explanation.Explicable):
        return formula._explanation()
    return explanation.of(bound_of(formula, "explain's argument"))
