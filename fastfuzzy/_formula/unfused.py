"""Evaluates a body on the full grid: by the single operators, or by the reference."""

from collections.abc import Sequence

from torch import Tensor

from fastfuzzy import _dispatch
from fastfuzzy._autograd import Reduction
from fastfuzzy._backends import reference
from fastfuzzy._backends.interface import Connective, Kind
from fastfuzzy._backends.program import Body, Gate, Program
from fastfuzzy._formula.lowering import Problem


def by_operators(body: Body, atoms: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """The value, or its negation if the flag is set. No negation on the way is computed."""
    values: list[tuple[Tensor, bool]] = []

    def value_of(literal: int) -> tuple[Tensor, bool]:
        tensor, negated = values[literal >> 1]
        return tensor, negated != bool(literal & 1)

    for node in body.nodes:
        if not isinstance(node, Gate):
            values.append((atoms[node], False))
            continue
        (a, not_a), (b, not_b) = value_of(node.left), value_of(node.right)
        if not_a == not_b:
            kind = Kind.OR if not_a else Kind.AND
        else:
            kind = Kind.REICHENBACH
            a, b = (b, a) if not_a else (a, b)
        values.append((_dispatch.connective(a, b, Connective(kind, node.eps)), kind != Kind.AND))
    return value_of(body.root)


def literals_by_reference(
    body: Body, atoms: Sequence[Tensor], literals: Sequence[int]
) -> list[Tensor]:
    program = Program(body)
    program.compute(literals)
    values = reference.run_steps(program.steps, atoms)
    return [values[program.step_of[literal]] for literal in literals]


def by_reference(
    problem: Problem, reduction: Reduction, guard: Tensor | None, *atoms: Tensor
) -> Tensor:
    """The quantifier's result."""
    values = body_by_reference(problem, guard, atoms)
    return reduction.by_reference(values.expand(problem.shape), guard)


def body_by_reference(problem: Problem, guard: Tensor | None, atoms: Sequence[Tensor]) -> Tensor:
    body = problem.body
    return literals_by_reference(body, shielded(problem, guard, atoms), [body.root])[0]


def shielded(problem: Problem, guard: Tensor | None, atoms: Sequence[Tensor]) -> Sequence[Tensor]:
    """A NaN outside the guard would reach the other atoms' gradients, as NaN times zero."""
    if guard is None or problem.checked:
        return atoms
    return [atom.where(guard, 0.5) for atom in atoms]
