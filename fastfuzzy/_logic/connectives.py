"""Each connective in ops. `Builder.complement` derives its falsity, and ops.py its gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.program import Input, Output, Program, Reducer, Value, arithmetic_dtype
from fastfuzzy._logic import clauses

# Pickles hold the names of the kinds, which are the keys of the table.
NOT, AND, OR, REICHENBACH, GOGUEN, EQUIV = "not", "and", "or", "reichenbach", "goguen", "equiv"
SIGMOID, UNLESS, WEIGHTED, UNSOUND = "sigmoid", "unless", "weighted", "unsound"
EXP, SOFTMAX = "exp", "softmax"
AND_MIN, AND_LUK = "and min", "and luk"
# Only rewrites write these.
ONE_OF, IN_ORDER, ONE, PARAMETER = "one of", "in order", "one", "parameter"
NOISY_OR, NOISY_OR_TERM = "noisy or", "noisy or's term"
NO_GROUNDING = 2.0**127  # the least truth where none counts
NEGATION, CONJUNCTION, DISJUNCTION, IMPLICATION, EQUIVALENCE = "¬", "∧", "∨", "→", "↔"


class Connective(NamedTuple):
    """All that is known of one. No list elsewhere names it."""

    role: str | None  # None if it is the same in every logic
    operator: str | None  # its class in `fuzzy_ops`
    write: Callable[..., Value]  # given a builder, the operands and the parameters
    # "eps" is the shift, or 0 for `stable=False`. Any other is an attribute of the operator.
    parameters: tuple[str, ...] = ()
    fold: clauses.Fold | None = None  # for a disjunction that clauses can use


UP, DOWN = "lo", "hi"


class Trace(NamedTuple):
    """A function in ops. A step reads by place: the operands, the scalars, earlier steps."""

    scalars: int  # how many
    steps: tuple[tuple[Any, ...], ...]
    shifts: tuple[str, ...] = ()  # of each operand
    eps: float = 0


def _reichenbach(b: Builder, u: Value, v: Value, eps: float) -> Value:
    return b("or", b.complement(u), v, eps)  # since hi(1 - u) = 1 - lo(u)


def _equivalence(b: Builder, u: Value, v: Value, eps: float) -> Value:
    return b("and", _reichenbach(b, u, v, eps), _reichenbach(b, v, u, eps), eps)


def _ranks(b: Builder, u: Value, v: Value) -> tuple[Value, Value]:
    """Two values in the order of these truths. Confident logits differ only in their odds."""
    if not b.has_logits:
        return u, v
    return b("multiply", u, b.complement(v)), b("multiply", v, b.complement(u))


def _minimum(b: Builder, u: Value, v: Value) -> Value:
    return b("minimum", u, v, *_ranks(b, u, v)[::-1])


def _maximum(b: Builder, u: Value, v: Value) -> Value:
    return b("maximum", u, v, *_ranks(b, u, v))


def _sigmoid(b: Builder, z: Value) -> Value:
    b.has_logits = True
    return b("sigmoid", z, 1)


def _exp(b: Builder, logarithm: Value) -> Value:
    b.has_logits = True
    return b("exp", logarithm)


def _softmax(b: Builder, logarithm: Value, leads: Value, of_the_others: Value) -> Value:
    """The falsity of the class that leads is the sum of the others."""
    truth = _exp(b, logarithm)
    falsity = b("select", leads, b("exp", of_the_others), b.complement(truth))
    return b.with_complement(truth, falsity)


def _noisy_or_term(b: Builder, truth: Value, which: int) -> Value:
    return clauses.PRODUCT.reductions(b, truth, False, 0.0)[which][0]


def _traced(b: Builder, *given: Any) -> Value:
    """Given its operands, its scalars, and then the fields of a `Trace`."""
    *loaded, _, steps, shifts, eps = given
    values = [*loaded]  # to torch 2.11's compiler, that is a tuple
    for number, shift in enumerate(shifts if eps else ()):  # as ops that know their complements
        op, neutral = (AND, 1) if shift == UP else (OR, 0)
        values[number] = b(op, values[number], b("constant", neutral), eps)
    for op, arguments, parameters in steps:
        operands = [values[argument] for argument in arguments]
        values.append(b.complement(*operands) if op == NOT else b(op, *operands, *parameters))
    return values[-1]


def traced(role: str) -> str:
    """The kind of a function that has been traced into ops. It binds the function's parameters."""
    return f"traced {role}"


def _not_godel(b: Builder, u: Value) -> Value:
    return b("residuum", u, b("constant", 0), b("constant", 0), 1)


def _unless(b: Builder, u: Value, fault: Value) -> Value:
    """NaN where there is a fault."""
    is_sound = b("not", fault)
    return b("select", fault, b("divide", is_sound, is_sound), u)


def _weighted(b: Builder, u: Value, weight: Value) -> Value:
    """A quantifier's whole body. A rewrite takes it apart, unless the least truths are sought."""
    return b("select", weight, u, b("constant", NO_GROUNDING))


def _unsound(b: Builder, weight: Value) -> Value:
    """1 for a weight that is negative, infinite or NaN."""
    zero, one = b("constant", 0), b("constant", 1)
    is_negative = b("gate", one, zero, weight, 0.0, 1)
    return b("select", b("multiply", b("detach", weight), zero), one, is_negative)


def of_op(name: str) -> str:
    """The kind that is just this op, for a rewrite to compute with."""
    return f"op {name}"


def _op(name: str) -> Callable[..., Value]:
    return lambda b, *operands: b(name, *operands)


_SHIFT = ("eps",)
ROLES = (NEGATION, CONJUNCTION, DISJUNCTION, IMPLICATION)  # in the order of a logic's meanings
TRACED = tuple([traced(role) for role in ROLES])
CONNECTIVES = {
    NOT: Connective(NEGATION, "NotStandard", Builder.complement),
    "not godel": Connective(NEGATION, "NotGodel", _not_godel),
    AND: Connective(CONJUNCTION, "AndProd", _op("and"), _SHIFT),
    AND_MIN: Connective(CONJUNCTION, "AndMin", _minimum),
    AND_LUK: Connective(CONJUNCTION, "AndLuk", _op("and_luk")),
    OR: Connective(DISJUNCTION, "OrProbSum", _op("or"), _SHIFT, clauses.PRODUCT),
    "or max": Connective(DISJUNCTION, "OrMax", _maximum, fold=clauses.GODEL),
    "or luk": Connective(DISJUNCTION, "OrLuk", _op("or_luk"), fold=clauses.LUKASIEWICZ),
    REICHENBACH: Connective(IMPLICATION, "ImpliesReichenbach", _reichenbach, _SHIFT),
    GOGUEN: Connective(
        IMPLICATION, "ImpliesGoguen", lambda b, u, v, eps: b("goguen", u, v, eps, 0), _SHIFT
    ),
    "kleene dienes": Connective(
        IMPLICATION, "ImpliesKleeneDienes", lambda b, u, v: _maximum(b, b.complement(u), v)
    ),
    "implies godel": Connective(
        IMPLICATION, "ImpliesGodel", lambda b, u, v: b("residuum", u, v, v, 1)
    ),
    "implies luk": Connective(
        IMPLICATION, "ImpliesLuk", lambda b, u, v: b("or_luk", b("not", u), v)
    ),
    EQUIV: Connective(EQUIVALENCE, None, _equivalence, _SHIFT),
    SIGMOID: Connective(None, None, _sigmoid),
    UNLESS: Connective(None, None, _unless),
    WEIGHTED: Connective(None, None, _weighted),
    UNSOUND: Connective(None, None, _unsound),
    EXP: Connective(None, None, _exp),
    SOFTMAX: Connective(None, None, _softmax),
    # One of the values that a single pass reduces. Its parameter says which.
    ONE_OF: Connective(None, None, lambda b, *given: given[given[-1]]),
    # Its operand, with the variables in the order of its parameters.
    IN_ORDER: Connective(None, None, lambda b, operand, *_: operand),
    ONE: Connective(None, None, lambda b, _: b("constant", 1)),  # with its operand's variables
    PARAMETER: Connective(None, None, lambda b, loaded: loaded),
    NOISY_OR: Connective(None, None, clauses.PRODUCT.truth),  # given the sums of its three terms
    NOISY_OR_TERM: Connective(None, None, _noisy_or_term),
    **{traced(role): Connective(role, None, _traced) for role in ROLES},
    **{of_op(name): Connective(None, None, _op(name)) for name in OPS},
}


def connective_program(
    kind: str,
    parameters: tuple[Any, ...],
    dtype: torch.dtype,
    ranks: tuple[int, ...],
    scalars: int = 0,
) -> Program:
    """One connective of tensors of these ranks, which broadcast as in torch.

    So many scalars follow those, in the dtype of the arithmetic.
    """
    rank, b = max(ranks), Builder()
    inputs = [b.add_input(Input(tuple(range(rank - own, rank)), dtype)) for own in ranks]
    inputs += [b.add_input(Input((), arithmetic_dtype(dtype))) for _ in range(scalars)]
    result = CONNECTIVES[kind].write(b, *[b.load(number) for number in inputs], *parameters)
    steps, (value,) = pruned(b.steps, [result])
    output = Output(value, tuple(range(rank)), dtype)
    return Program(rank, arithmetic_dtype(dtype), tuple(b.inputs), steps, (output,), Reducer())
