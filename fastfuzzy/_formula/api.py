"""The public face of formulas."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastfuzzy import _checks, _modes
from fastfuzzy._backends.interface import Kind
from fastfuzzy._formula import evaluate, planner, tree

_EPS = 1e-4
Names = str | Sequence[str]


class Formula:
    """A formula under stable product semantics. `atom`, `forall` and `exists` make one."""

    def __init__(self, term: tree.Term) -> None:
        self._term = term
        self._cached: tuple[tuple[bool, bool], Tensor] | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        """The free variables, in order of first appearance: the axes of `value`."""
        return tuple(self._term.node.sizes)

    @property
    def value(self) -> Tensor:
        """The truth values. They are computed at the first read and kept."""
        if not _modes.is_eager():
            return evaluate.value_of(self._term)
        with_grad = torch.is_grad_enabled()
        autocast = _modes.aggregate_dtype(torch.float16, self._term.node.device) != torch.float16
        if self._cached is not None:
            (had_grad, had_autocast), value = self._cached
            # A value that was first read without gradients must not stand in for one with them.
            if had_autocast == autocast and (had_grad or not with_grad):
                return value if with_grad else value.detach()
        self._cached = (with_grad, autocast), evaluate.value_of(self._term)
        return self._cached[1]

    def _connect(self, kind: Kind, other: "Formula") -> "Formula":
        return Formula(tree.connect(kind, self._term, _term_of(other, "each operand"), _EPS))

    def __invert__(self) -> "Formula":
        return Formula(tree.negate(self._term))

    def __and__(self, other: "Formula") -> "Formula":
        return self._connect(Kind.AND, other)

    def __or__(self, other: "Formula") -> "Formula":
        return self._connect(Kind.OR, other)

    def implies(self, other: "Formula") -> "Formula":
        """The Reichenbach implication."""
        return self._connect(Kind.REICHENBACH, other)

    def iff(self, other: "Formula") -> "Formula":
        """The product equivalence."""
        return self._connect(Kind.EQUIV, other)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a formula is not True or False. Write &, | and ~ in place of `and`, `or` and `not`, "
            "and read its truth from `.value`"
        )

    def __getstate__(self) -> tuple[Any, ...]:
        # With every node met after its children, pickle and deepcopy never recurse far.
        nodes = tree.post_order(self._term.node)
        has_history = self._cached is not None and self._cached[1].requires_grad
        return nodes, self._term, None if has_history else self._cached

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self._term, self._cached = state

    def __repr__(self) -> str:
        return f"Formula({_listed(self._term.node.sizes)})"


def _term_of(formula: Any, role: str) -> tree.Term:
    if not isinstance(formula, Formula):
        found = type(formula).__name__
        raise TypeError(f"{role} must be a formula, not {found}. `atom` makes one from a tensor")
    return formula._term


def _split(names: Names) -> list[str]:
    if isinstance(names, str):
        return names.replace(",", " ").split()
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f'variables must be a string like "x y" or a list of strings, not {names!r}'
        )
    return list(names)


def atom(tensor: Tensor, variables: Names = "", *, check: bool = True) -> Formula:
    """Truth values with one variable for each axis. A repeated name takes the diagonal.

    The values must lie in [0, 1]. Checking that stalls a GPU; `check=False` skips it.
    """
    if not (isinstance(tensor, Tensor) and tensor.dtype == torch.bool and not tensor.is_sparse):
        _checks.truth_tensor(tensor, "an atom")
    names = _split(variables)
    if len(names) != tensor.dim():
        raise ValueError(
            f"an atom needs one name for each axis, but got {len(names)} ({', '.join(names)}) "
            f"for the shape {tuple(tensor.shape)}"
        )
    for name in dict.fromkeys(names):
        while names.count(name) > 1:
            first = names.index(name)
            second = names.index(name, first + 1)
            if tensor.shape[first] != tensor.shape[second]:
                sizes = f"{tensor.shape[first]} and {tensor.shape[second]}"
                raise ValueError(f"variable {name!r} has two sizes: {sizes}")
            with torch.enable_grad():  # the mode that counts is the one in which it is read
                tensor = tensor.diagonal(0, first, second).movedim(-1, first)
            names = names[:second] + names[second + 1 :]

    checked = tensor.dtype == torch.bool or (
        check and _checks.in_unit_range(tensor, "an atom's truth values")
    )
    version = None
    if _modes.is_eager():
        if tensor.is_inference():
            tensor = tensor.clone()  # it has no version counter to show a change
        else:
            version = tensor._version
    return Formula(tree.Term(tree.Atom(tensor, names, checked, version)))


def _quantified(
    universal: bool, variables: Names, formula: Formula, p: float | Tensor, where: Formula | None
) -> Formula:
    names = _split(variables)
    if not names or len(set(names)) != len(names):
        raise ValueError(f"a quantifier needs one or more distinct variables, not {variables!r}")
    guard = None
    if where is not None:
        node, negated = _term_of(where, "where")
        if negated or not isinstance(node, tree.Atom):
            raise ValueError("where must be a single atom over a bool tensor: combine the tensors")
        guard = node
        if guard.tensor.dtype != torch.bool:
            raise ValueError(f"where must be an atom over a bool tensor, not {guard.tensor.dtype}")
    body = _term_of(formula, "a quantifier's body")
    if isinstance(p, Tensor):
        with torch.enable_grad():  # a copy, since a schedule may move p before the formula is read
            p = _checks.exponent(p.clone())
    else:
        p = _checks.exponent(p)
    return Formula(tree.quantify(universal, names, body, guard, p, _EPS))


def forall(
    variables: Names, formula: Formula, p: float | Tensor = 2, where: Formula | None = None
) -> Formula:
    """pMeanError over the groundings that `where` lets through, or 1 if there are none."""
    return _quantified(True, variables, formula, p, where)


def exists(
    variables: Names, formula: Formula, p: float | Tensor = 2, where: Formula | None = None
) -> Formula:
    """pMean over the groundings that `where` lets through, or 0 if there are none."""
    return _quantified(False, variables, formula, p, where)


def explain(formula: Formula) -> str:
    """How each quantifier would be evaluated and why, innermost first. Nothing is computed."""
    root = _term_of(formula, "explain's argument")
    lines = []
    for node, problem, _, plan, backend, _ in evaluate.stages(root):
        guarded = "" if node.guard is None else f", guarded over ({', '.join(node.guard.sizes)})"
        p = "a tensor p" if isinstance(node.p, Tensor) else f"p = {node.p:g}"
        lines += [
            f"Quantifier over {', '.join(node.bound)} with {p}{guarded}",
            f"  grid: {_listed(node.grid)}; groundings: {problem.groundings:,}",
        ]
        if plan is None:
            lines.append("  plan: the reference on the full grid, since the tensors are not plain")
            continue
        where = f" ({backend})" if plan.strategy == planner.STREAMING else ""
        cost = f"about {planner.milliseconds(plan.seconds)} forward and backward"
        lines += [f"  plan: {plan.strategy}{where}, {cost}", f"  why:  {plan.reason}"]
    if not isinstance(root.node, tree.Exists):
        count = math.prod(root.node.sizes.values())
        lines.append(
            f"Outside any quantifier: {planner.OPERATORS}; values in the result: {count:,}"
        )
    return "\n".join(lines)


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
