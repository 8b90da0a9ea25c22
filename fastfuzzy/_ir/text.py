"""A program as a string, which is how a compiled graph names it, in this process or a later one."""

import ast
from typing import Any

import torch

from fastfuzzy._base import caches
from fastfuzzy._ir import domain
from fastfuzzy._ir.gradient import gradient
from fastfuzzy._ir.program import Derivation, Input, Output, Program, Reducer, Step
from fastfuzzy._version import __version__


def encode(program: Program) -> str:
    # The version keeps torch's on-disk caches from serving another release's backward graph.
    return f"{(__version__, _fields(program))}"


def _fields(program: Program) -> tuple[Any, ...]:
    if program.derivation is not None:
        origin, *choices = program.derivation
        return "gradient", _fields(origin), *choices
    return (
        "program",
        program.rank,
        str(program.dtype),
        tuple([(axes, str(dtype), *rest) for axes, dtype, *rest in program.inputs]),
        tuple([tuple(step) for step in program.steps]),
        tuple([(value, axes, str(dtype), of) for value, axes, dtype, of in program.outputs]),
        tuple(program.reducer),
        program.mask,
        program.domain and (program.domain.expression.as_data(), *program.domain[1:]),
        tuple([tuple([tuple(step) for step in steps]) for steps in program.conditions]),
        program.guard,
    )


@caches.memo
def decode(text: str) -> Program:
    _, fields = ast.literal_eval(text)
    return _program(*fields)


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def _program(kind: str, *fields: Any) -> Program:
    if kind == "gradient":
        origin, *choices = fields
        return gradient(Derivation(_program(*origin), *choices))
    rank, dtype, inputs, steps, outputs, reducer, mask, sparse, conditions, guard = fields
    return Program(
        rank,
        _dtype(dtype),
        tuple([Input(axes, _dtype(name), *rest) for axes, name, *rest in inputs]),
        tuple([Step(*step) for step in steps]),
        tuple([Output(value, axes, _dtype(name), of) for value, axes, name, of in outputs]),
        Reducer(*reducer),
        mask,
        domain=sparse and domain.Domain(domain.from_data(*sparse[0]), *sparse[1:]),
        conditions=tuple([tuple([Step(*step) for step in steps]) for steps in conditions]),
        guard=guard,
    )
