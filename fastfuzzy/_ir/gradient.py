"""The gradient of a program, as another program on the same grid.

Its inputs are the original's, then the state if there is one, then the incoming gradients. It
computes the original's steps again, so nothing of the grid's size is kept in between.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastfuzzy._base import caches
from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.program import (
    EXP_OF_MEAN,
    LOG_SUM,
    MAXIMUM,
    MINIMUM,
    PLANES,
    POWER_MEAN,
    TALLY,
    TOTAL,
    Derivation,
    Input,
    Output,
    Program,
    Reducer,
    Step,
    Value,
)

# A value, and one share of the gradient with respect to it.
_Share = tuple[Value, Value]


class _Row(NamedTuple):
    """What backward knows of a row: its state, and the gradients of its result and of s."""

    m: Value
    s: Value
    n: Value
    by_result: Value | None
    by_total: Value | None


def _power_mean_shares(b: Builder, reducer: Reducer, u: Value, row: _Row) -> list[_Share]:
    """With t = lo(u): s = sum (t/m)^p and R = m (s/n)^(1/p), where m is a constant."""
    m, s, n, by_result, by_total = row
    p, eps = b("p"), reducer.eps
    # Stepping over a negation here turns its sign once a row, not at every point.
    target, sign = (b.steps[u].arguments[0], -1) if b.steps[u].op == "not" else (u, 1)
    weights, by_p = [], []
    if by_result is not None:
        result_sign = -1 if reducer.complemented else 1
        weights.append(b("weight", by_result, s, n, p, eps, sign * result_sign))
        mean_root = b("multiply", b("weight", by_result, s, n, p, 0.0, result_sign), m)
        by_p.append(_root_by_p(b, b("multiply", mean_root, b("divide", s, n)), u, row, eps))
    if by_total is not None:
        factor = b("divide", b.scaled(p, sign * (1 - eps)), b.divisor(m))
        weights.append(b("multiply", by_total, factor))
        power = b("power", by_total, u, m, p, eps, 0)
        by_p.append(b("multiply", power, b("log_ratio", u, m, eps)))
    weight = weights[0] if len(weights) == 1 else b("add", *weights)
    # Without a shift a row's scale can be 0. Its R is then 0 for any p.
    by_p = by_p if eps else [b.unless_zero(m, share) for share in by_p]
    return [(target, b("power", weight, u, m, p, eps, 1)), *[(p, share) for share in by_p]]


def _root_by_p(b: Builder, root_per_point: Value, u: Value, row: _Row, eps: float) -> Value:
    """A point's share of dR/dp = R / (n p^2) sum x log x, where x = (t/R)^p.

    The x average 1, so 1 - x may be added to each. Then no share is negative and nothing cancels.
    """
    p = b("p")
    x = b("power", b("divide", row.n, b.divisor(row.s)), u, row.m, p, eps, 0)
    share = b("add", b("multiply", x, b("log_ratio", x, b("constant", 1), 0.0)), b("not", x))
    return b("multiply", b("divide", b("divide", root_per_point, p), p), share)


def _extreme_shares(b: Builder, reducer: Reducer, u: Value, row: _Row) -> list[_Share]:
    """R is the shifted m + s/n, where s = sum (u - m) over the n terms that tie for m."""
    weight = _weight_of_total(b, reducer, row, b("constant", 1 - reducer.eps))
    leader, follower = (u, row.m) if reducer.kind == MAXIMUM else (row.m, u)
    return [(u, b("gate", weight, leader, follower, 1.0, 1))]


def _exp_of_mean_shares(b: Builder, reducer: Reducer, u: Value, row: _Row) -> list[_Share]:
    """R = exp(s/n), where s = sum u."""
    # A row with no points passes nothing back, but must not make a NaN on the way.
    result = b("exp", b("divide", row.s, b.divisor(row.n)))
    return [(u, _weight_of_total(b, reducer, row, result))]


def _log_sum_shares(b: Builder, _: Reducer, u: Value, row: _Row) -> list[_Share]:
    """R = m + log(s), where s = sum exp(u - m)."""
    weights = [] if row.by_total is None else [row.by_total]
    if row.by_result is not None:
        weights.append(b("divide", row.by_result, b.divisor(row.s)))
    weight = weights[0] if len(weights) == 1 else b("add", *weights)
    return [(u, b("multiply", weight, b("ratio", u, row.m)))]


def _weight_of_total(b: Builder, reducer: Reducer, row: _Row, slope: Value) -> Value:
    """The whole gradient of s, if R grows by this slope with s/n."""
    weights = [] if row.by_total is None else [row.by_total]
    if row.by_result is not None:
        share = b("divide", b("multiply", row.by_result, slope), b.divisor(row.n))
        weights.append(b.negative(share) if reducer.complemented else share)
    return weights[0] if len(weights) == 1 else b("add", *weights)


_REDUCER_SHARES: dict[str, Callable[[Builder, Reducer, Value, _Row], list[_Share]]] = {
    POWER_MEAN: _power_mean_shares,
    MAXIMUM: _extreme_shares,
    MINIMUM: _extreme_shares,
    EXP_OF_MEAN: _exp_of_mean_shares,
    LOG_SUM: _log_sum_shares,
}


@caches.memo
def inert_inputs(program: Program) -> frozenset[int]:
    """Those that no gradient reaches: a mask, or the premise of Gödel's implication."""
    reached = {output.value for output in program.outputs}
    for value in range(len(program.steps) - 1, -1, -1):
        op, arguments, _ = program.steps[value]
        if value in reached and op in OPS:
            pairs = zip(arguments, OPS[op].partials, strict=True)
            reached.update([argument for argument, partial in pairs if partial is not None])
    loads = [program.steps[value] for value in reached if program.steps[value].op == "load"]
    return frozenset(range(len(program.inputs))) - {load.parameters[0] for load in loads}


def usually_given(program: Program) -> tuple[bool, ...]:
    """A gradient comes in for the one output, and none for any state."""
    return (True, False) if program.reducer.has_state else (True,)


def _incoming_shares(b: Builder, program: Program, given: tuple[bool, ...]) -> list[_Share]:
    def incoming(output: Output) -> Value:
        return b.load(b.add_input(Input(output.axes, output.dtype)))

    if not program.reducer.has_state:
        outputs = [output for output, comes in zip(program.outputs, given, strict=True) if comes]
        return [(output.value, incoming(output)) for output in outputs]
    (result,), (result_given, state_given) = program.outputs, given
    like_state = Input(result.axes, program.dtype, is_state=True)
    state = b.add_input(like_state)
    m, s, n = [b.load(state, plane) for plane in PLANES]
    by_result = incoming(result) if result_given else None
    by_total = b.load(b.add_input(like_state), TOTAL) if state_given else None
    row = _Row(m, s, n, by_result, by_total)
    return _REDUCER_SHARES[program.reducer.kind](b, program.reducer, result.value, row)


def _of_a_tally(derivation: Derivation) -> Program:
    """No step can say it, so it is a tally too. It has an output for each input of floats."""
    program = derivation.program
    outputs = [
        output for output, comes in zip(program.outputs, derivation.given, strict=True) if comes
    ]
    inputs = (*program.inputs, *[Input(output.axes, output.dtype) for output in outputs])
    loaded = [number for number in range(len(inputs)) if number != program.mask]
    steps = tuple([Step("load", (), (number, 0)) for number in loaded])
    gradients = [
        Output(value, inputs[number].axes, inputs[number].dtype, number)
        for value, number in enumerate(loaded[: len(program.steps)])
    ]
    fields = inputs, steps, tuple(gradients), program.reducer, program.mask, derivation
    return Program(program.rank, program.dtype, *fields)


@caches.memo
def gradient(derivation: Derivation) -> Program:
    """There is an output for each wanted input that is read, and last one for p if it is."""
    program, wanted, p_wanted, given = derivation
    if program.reducer.kind == TALLY:
        return _of_a_tally(derivation)
    b = Builder(program.inputs, program.steps)
    seeds = _incoming_shares(b, program, given)
    inputs = {
        b.load(number, TOTAL) if spec.is_state else b.load(number): number
        for number, spec in enumerate(program.inputs)
        if wanted[number]
    }
    sources = {*inputs, b("p")} if p_wanted else set(inputs)
    matters = set(sources)
    for value, step in enumerate(b.steps):
        if not matters.isdisjoint(step.arguments):
            matters.add(value)

    gradients: dict[Value, Value] = {}

    def add_share(value: Value, share: Value) -> None:
        gradients[value] = b("add", gradients[value], share) if value in gradients else share

    for value, share in seeds:
        if value in matters:
            add_share(value, share)
    for value in sorted(matters - sources, reverse=True):
        op, arguments, parameters = b.steps[value]
        for argument, partial in zip(arguments, OPS[op].partials, strict=True):
            if value in gradients and argument in matters and partial is not None:
                add_share(argument, partial(b, gradients[value], value, *arguments, *parameters))

    outputs = [
        Output(gradients[value], b.inputs[number].axes, b.inputs[number].dtype, number)
        for value, number in inputs.items()
        if value in gradients
    ]
    if p_wanted and b("p") in gradients:
        outputs.append(Output(gradients[b("p")], (), program.dtype))
    steps, values = pruned(b.steps, [output.value for output in outputs])
    outputs = [output._replace(value=new) for output, new in zip(outputs, values, strict=True)]
    return Program(
        program.rank,
        program.dtype,
        tuple(b.inputs),
        steps,
        tuple(outputs),
        Reducer(),
        program.mask,
        derivation,
        program.domain,
        program.conditions,
        program.guard,
    )
