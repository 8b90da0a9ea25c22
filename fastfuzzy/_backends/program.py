"""A formula's body as a circuit, and that circuit as a straight-line program.

Since hi(u) = 1 - lo(1 - u), every product connective is the shifted t-norm with some of its inputs
and its output negated, so one kind of gate is enough. The program pushes negations down to the
atoms. A falsity is then built from falsities, never as 1 - truth, which would cancel on a nearly
satisfied formula.
"""

import enum
import functools
from collections.abc import Iterable
from typing import NamedTuple

# Twice a node's number for its truth, plus one for its falsity; `literal ^ 1` negates.
Literal = int


class Gate(NamedTuple):
    """lo(left) * lo(right)"""

    left: Literal
    right: Literal
    eps: float


class Body(NamedTuple):
    nodes: tuple[Gate | int, ...]  # inputs before their gates; an int is an atom's number
    root: Literal  # of the last node, and never the falsity of a bare atom


class Code(enum.IntEnum):
    LOAD = 0  # atom number a
    NOT = 1  # 1 - a
    AND = 2  # lo(a) lo(b)
    OR = 3  # hi(a) + hi(b) - hi(a) hi(b)
    SEED = 4  # the gradient of the quantifier's result with respect to a
    PULL = 5  # a (1 - eps) lo(b): the gradient a, passed through a gate whose other input is b
    PULL_NEGATED = 6
    ADD = 7  # a + b
    EMIT = 8  # a is this grounding's share of the gradient of atom number b


class Step(NamedTuple):
    """`a` and `b` are the numbers of earlier steps, unless Code says otherwise."""

    code: Code
    a: int
    b: int = 0
    eps: float = 0.0


class Program:
    def __init__(self, body: Body) -> None:
        self.nodes = body.nodes
        self.steps: list[Step] = []
        self.step_of: dict[Literal, int] = {}

    def append(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def compute(self, literals: Iterable[Literal]) -> None:
        """Appends the steps that these literals still need."""
        pending, needed = list(literals), set()
        while pending:
            literal = pending.pop()
            if literal in needed or literal in self.step_of:
                continue
            needed.add(literal)
            node, negated = self.nodes[literal >> 1], literal & 1
            if isinstance(node, Gate):
                pending += [node.left ^ negated, node.right ^ negated]
            elif negated:
                pending.append(literal ^ 1)
        for literal in sorted(needed):
            self.step_of[literal] = self.append(self._step_for(literal))

    def _step_for(self, literal: Literal) -> Step:
        node, negated = self.nodes[literal >> 1], literal & 1
        if not isinstance(node, Gate):
            return Step(Code.NOT, self.step_of[literal ^ 1]) if negated else Step(Code.LOAD, node)
        left, right = self.step_of[node.left ^ negated], self.step_of[node.right ^ negated]
        return Step(Code.OR if negated else Code.AND, left, right, node.eps)


@functools.lru_cache(maxsize=1024)
def forward_steps(body: Body) -> tuple[Step, ...]:
    """The last step is the body's value."""
    program = Program(body)
    program.compute([body.root])
    return tuple(program.steps)


@functools.lru_cache(maxsize=1024)
def backward_steps(body: Body, wanted: tuple[bool, ...]) -> tuple[Step, ...]:
    """The forward steps, a SEED, and the reverse sweep to each wanted atom."""
    matters: list[bool] = []
    siblings = []
    for node in body.nodes:
        if isinstance(node, Gate):
            matters.append(matters[node.left >> 1] or matters[node.right >> 1])
            siblings += [other for own, other in _inputs(node) if matters[own >> 1]]
        else:
            matters.append(wanted[node])

    program = Program(body)
    program.compute([body.root])
    root = body.root >> 1
    # Gradients are with respect to a node's truth, but for the seed of a negated root.
    gradient_of = {root: program.append(Step(Code.SEED, program.step_of[body.root]))}
    program.compute(siblings)
    for number in range(root, -1, -1):
        if not matters[number]:
            continue
        node, gradient = body.nodes[number], gradient_of[number]
        if not isinstance(node, Gate):
            program.append(Step(Code.EMIT, gradient, node))
            continue
        for own, other in _inputs(node):
            if matters[own >> 1]:
                negated = (own ^ (body.root if number == root else 0)) & 1
                code = Code.PULL_NEGATED if negated else Code.PULL
                share = program.append(Step(code, gradient, program.step_of[other], node.eps))
                if own >> 1 in gradient_of:
                    share = program.append(Step(Code.ADD, gradient_of[own >> 1], share))
                gradient_of[own >> 1] = share
    return tuple(program.steps)


def _inputs(gate: Gate) -> tuple[tuple[Literal, Literal], ...]:
    return (gate.left, gate.right), (gate.right, gate.left)
