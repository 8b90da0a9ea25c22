"""Each connective in ops. `Builder.complement` derives its falsity, and ops.py its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.program import Input, Output, Program, Reducer, Value, arithmetic_dtype

# Pickles hold the names of the kinds, which are the keys of the table.
NOT, AND, OR, REICHENBACH, GOGUEN, EQUIV = "not", "and", "or", "reichenbach", "goguen", "equiv"
SIGMOID = "sigmoid"
NEGATION, CONJUNCTION, DISJUNCTION, IMPLICATION, EQUIVALENCE = "¬", "∧", "∨", "→", "↔"


class Connective(NamedTuple):
    role: str | None
    operator: str | None  # its class in `fuzzy_ops`
    write: Callable[..., Value]  # given a builder, the operands and eps


def _reichenbach(b: Builder, u: Value, v: Value, eps: float) -> Value:
    return b("or", b.complement(u), v, eps)  # since hi(1 - u) = 1 - lo(u)


def _equivalence(b: Builder, u: Value, v: Value, eps: float) -> Value:
    return b("and", _reichenbach(b, u, v, eps), _reichenbach(b, v, u, eps), eps)


def _ranks(b: Builder, u: Value, v: Value) -> tuple[Value, Value]:
    """Two values in the order of these truths. Confident logits differ only in their odds."""
    if not b.has_logits:
        return u, v
    return b("multiply", u, b.complement(v)), b("multiply", v, b.complement(u))


def _minimum(b: Builder, u: Value, v: Value, _: float) -> Value:
    return b("minimum", u, v, *_ranks(b, u, v)[::-1])


def _maximum(b: Builder, u: Value, v: Value, _: float) -> Value:
    return b("maximum", u, v, *_ranks(b, u, v))


def _sigmoid(b: Builder, z: Value, _: float) -> Value:
    b.has_logits = True
    return b("sigmoid", z, 1)


def _not_godel(b: Builder, u: Value, _: float) -> Value:
    return b("residuum", u, b("constant", 0), b("constant", 0), 1)


CONNECTIVES = {
    NOT: Connective(NEGATION, "NotStandard", lambda b, u, _: b.complement(u)),
    "not godel": Connective(NEGATION, "NotGodel", _not_godel),
    AND: Connective(CONJUNCTION, "AndProd", lambda b, u, v, eps: b("and", u, v, eps)),
    "and min": Connective(CONJUNCTION, "AndMin", _minimum),
    "and luk": Connective(CONJUNCTION, "AndLuk", lambda b, u, v, _: b("and_luk", u, v)),
    OR: Connective(DISJUNCTION, "OrProbSum", lambda b, u, v, eps: b("or", u, v, eps)),
    "or max": Connective(DISJUNCTION, "OrMax", _maximum),
    "or luk": Connective(DISJUNCTION, "OrLuk", lambda b, u, v, _: b("or_luk", u, v)),
    REICHENBACH: Connective(IMPLICATION, "ImpliesReichenbach", _reichenbach),
    GOGUEN: Connective(
        IMPLICATION, "ImpliesGoguen", lambda b, u, v, eps: b("goguen", u, v, eps, 0)
    ),
    "kleene dienes": Connective(
        IMPLICATION, "ImpliesKleeneDienes", lambda b, u, v, _: _maximum(b, b.complement(u), v, 0)
    ),
    "implies godel": Connective(
        IMPLICATION, "ImpliesGodel", lambda b, u, v, _: b("residuum", u, v, v, 1)
    ),
    "implies luk": Connective(
        IMPLICATION, "ImpliesLuk", lambda b, u, v, _: b("or_luk", b("not", u), v)
    ),
    EQUIV: Connective(EQUIVALENCE, None, _equivalence),
    SIGMOID: Connective(None, None, _sigmoid),
}


def connective_program(kind: str, eps: float, dtype: torch.dtype, *ranks: int) -> Program:
    """One connective of tensors of these ranks, which broadcast as in torch."""
    rank, b = max(ranks), Builder()
    inputs = [b.add_input(Input(tuple(range(rank - own, rank)), dtype)) for own in ranks]
    result = CONNECTIVES[kind].write(b, *[b.load(number) for number in inputs], eps)
    steps, (value,) = pruned(b.steps, [result])
    output = Output(value, tuple(range(rank)), dtype)
    return Program(rank, arithmetic_dtype(dtype), tuple(b.inputs), steps, (output,), Reducer())
