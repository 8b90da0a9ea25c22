"""Hands a bound node to the executor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy._base import modes
from fastfuzzy._compile.instructions import Routine
from fastfuzzy._compile.routines import Subject
from fastfuzzy._formula import predicates
from fastfuzzy._formula.bound import Bound
from fastfuzzy._logic import labels
from fastfuzzy._logic.nodes import Node
from fastfuzzy._runtime import executor


class Task(NamedTuple):
    """The executor's arguments."""

    subject: Subject
    tensors: Sequence[Tensor]
    parameters: tuple[Any, ...]  # each is a p that is a number, or an operator of the user's own
    device: torch.device


def result_dtype(node: Node, device: torch.device) -> torch.dtype:
    dtype = torch.get_default_dtype() if node.dtype == torch.bool else node.dtype
    return modes.aggregate_dtype(dtype, device) if node.is_quantified else dtype


def check_unchanged(formula: Bound) -> None:
    for binding in formula.bindings:
        if binding.layout is not None and (change := binding.change()):
            atom = (
                f"the atom over ({', '.join(binding.names)})"
                if binding.names or not binding.name
                else repr(binding.name)
            )
            raise RuntimeError(
                f"the tensor of {atom} {change} before the formula was evaluated. Read `.value` "
                "first, or use a clone"
            )


def task_of(formula: Bound, strategy: str | None = None) -> Task:
    """Equal values count as one binding, however often they occur."""
    if formula.node.has_predicate:
        formula = predicates.grounded(formula)
    check_unchanged(formula)
    # A tensor's own hash is slow, but a compiler cannot follow `id`.
    key_of: Any = (lambda value: value) if is_dynamo_compiling() else id
    tensors: dict[Any, Tensor] = {}
    slots: dict[Any, int] = {}
    others = []  # each with its place among the bindings
    numbers: list[int] = []
    for binding in formula.bindings:
        if type(value := binding.value) is float or not isinstance(value, Tensor):
            others.append((len(numbers), value))
            numbers.append(0)
        else:
            tensors[key := key_of(value)] = value
            numbers.append(slots.setdefault(key, len(slots)))
    parameters: dict[Any, int] = {}
    for place, value in others:
        numbers[place] = parameters.setdefault(value, len(tensors) + len(parameters))
    dtype, count = result_dtype(formula.node, formula.device), len(tensors) + len(parameters)
    subject = Subject(formula.node, tuple(numbers), count, dtype, None, strategy)
    return Task(subject, [*tensors.values()], (*parameters,), formula.device)


def results_of(formula: Bound) -> tuple[Sequence[Any], Routine]:
    return executor.evaluate(*task_of(formula))


def value_of(formula: Bound, strategy: str | None = None) -> Tensor:
    """Tests force each strategy."""
    node = formula.node
    while isinstance(node.label, (labels.Renamed, labels.Under)):
        (node,) = node.children
    label = node.label
    is_table = isinstance(label, labels.Atom) and label.dtype.is_floating_point
    if is_table and len(formula.sizes) == len(label.names):  # type: ignore[union-attr]
        check_unchanged(formula)
        return formula.bindings[0].value
    return executor.evaluate(*task_of(formula, strategy))[0][0]
