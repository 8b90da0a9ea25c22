"""Each connective in ops. `Builder.complement` derives its falsity, and ops.py its gradient."""

from collections.abc import Callable

import torch

from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.program import Input, Output, Program, Reducer, Value, arithmetic_dtype

NOT, AND, OR, REICHENBACH, GOGUEN, EQUIV = "not", "and", "or", "reichenbach", "goguen", "equiv"


def _reichenbach(b: Builder, u: Value, v: Value, eps: float) -> Value:
    return b("or", b.complement(u), v, eps)  # since hi(1 - u) = 1 - lo(u)


def _goguen(b: Builder, u: Value, v: Value, eps: float) -> Value:
    premise, one = b("lo", u, eps), b("constant", 1)
    fails = b("exceeds", premise, v)
    # The quotient that is not taken must stay finite, or its zero gradient would turn to NaN.
    return b("select", fails, b("divide", v, b("select", fails, premise, one)), one)


def _equivalence(b: Builder, u: Value, v: Value, eps: float) -> Value:
    return b("and", _reichenbach(b, u, v, eps), _reichenbach(b, v, u, eps), eps)


CONNECTIVES: dict[str, Callable[..., Value]] = {
    NOT: lambda b, u, eps: b.complement(u),
    AND: lambda b, u, v, eps: b("and", u, v, eps),
    OR: lambda b, u, v, eps: b("or", u, v, eps),
    REICHENBACH: _reichenbach,
    GOGUEN: _goguen,
    EQUIV: _equivalence,
}


def connective_program(kind: str, eps: float, dtype: torch.dtype, *ranks: int) -> Program:
    """One connective of tensors of these ranks, which broadcast as in torch."""
    rank, b = max(ranks), Builder()
    inputs = [b.add_input(Input(tuple(range(rank - own, rank)), dtype)) for own in ranks]
    result = CONNECTIVES[kind](b, *[b.load(number) for number in inputs], eps)
    steps, (value,) = pruned(b.steps, [result])
    output = Output(value, tuple(range(rank)), dtype)
    return Program(rank, arithmetic_dtype(dtype), tuple(b.inputs), steps, (output,), Reducer())
