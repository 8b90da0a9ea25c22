"""Programs made from others, for sparse domains."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, modes, torch_internals
from fastfuzzy._ir import domain, moments
from fastfuzzy._ir.builder import Builder, pruned
from fastfuzzy._ir.conditions import inputs_of
from fastfuzzy._ir.domain import Domain, Expression
from fastfuzzy._ir.moments import MIN_KERNEL_P, Exponent, Moments
from fastfuzzy._ir.program import (
    EXP_OF_MEAN,
    LOG_SUM,
    MINIMUM,
    NO_PEAK,
    PEAK,
    POWER_MEAN,
    Axes,
    Input,
    Output,
    Program,
    Reducer,
    Step,
    Value,
    widest_dtype,
)
from fastfuzzy._ir.transforms import Part, without_unread_inputs
from fastfuzzy._sparse import algebra

_MOST_COUNTS = 16
Run = Callable[[Program, Sequence[Tensor], Exponent], Sequence[Tensor]]


def needs_no_scale(eps: float, p: float) -> bool:
    """Whether every power of a shifted term is safely within float32's range."""
    return p == 1 or (p > 1 and eps**p > 1e-30)


def _with_outputs(
    program: Program, b: Builder, values: Sequence[Value], reducer: Reducer, dtype: torch.dtype
) -> Program:
    steps, moved = pruned(b.steps, values)
    outputs = tuple([Output(value, program.outputs[0].axes, dtype) for value in moved])
    return dataclasses.replace(
        program, dtype=dtype, inputs=tuple(b.inputs), steps=steps, outputs=outputs, reducer=reducer
    )


@caches.memo
def _peak_pass(program: Program, sign: int, dtype: torch.dtype) -> Program:
    """Finds sign times m."""
    b, term = Builder(program.inputs, program.steps), program.outputs[0].value
    if program.reducer.kind == POWER_MEAN:
        term = b("lo", term, program.reducer.eps)
    return _with_outputs(program, b, [b.scaled(term, sign)], Reducer(PEAK), dtype)


@caches.memo
def _sum_pass(program: Program, is_scaled: bool, dtype: torch.dtype) -> Program:
    """Finds s and n. If it is scaled, m is one more input."""
    b, (output,), reducer = Builder(program.inputs, program.steps), program.outputs, program.reducer
    value, one = output.value, b("constant", 1)
    m = b.load(b.add_input(Input(output.axes, dtype))) if is_scaled else one
    if reducer.kind == POWER_MEAN:
        sums = [b("power", one, value, m, b("p"), reducer.eps, 0), one]
    elif reducer.kind == EXP_OF_MEAN:
        sums = [value, one]
    elif reducer.kind == LOG_SUM:
        sums = [b("ratio", value, m), one]
    else:
        rivals = (m, value) if reducer.kind == MINIMUM else (value, m)
        sums = [b("gate", w, *rivals, 1.0, 1) for w in (b("add", value, b.scaled(m, -1)), one)]
    return _with_outputs(program, b, sums, Reducer(), dtype)


@caches.memo
def _excess_pass(program: Program, dtype: torch.dtype) -> Program:
    """Finds s - n, given m as one more input, with the digits that s loses for a p near 0."""
    b, (output,), eps = Builder(program.inputs, program.steps), program.outputs, program.reducer.eps
    one, m = b("constant", 1), b.load(b.add_input(Input(output.axes, dtype)))
    power = b("power", one, output.value, m, b("p"), eps, 0)
    logarithm = b("multiply", b("p"), b("log_ratio", output.value, m, eps))
    # Kahan's expm1: the power's rounding cancels between its excess and its own logarithm.
    rounded = b("add", power, b("constant", -1))
    correction = b("divide", logarithm, b("log", power, 0.0))
    excess = b("select", rounded, b("multiply", rounded, correction), logarithm)
    return _with_outputs(program, b, [b("select", power, excess, rounded)], Reducer(), dtype)


def reduce_in_passes(
    run: Run, program: Program, tensors: Sequence[Tensor], p: Exponent, is_recorded: bool
) -> list[Tensor]:
    """A reducer's result and state, so that sparse kernels need only peaks and sums.

    If autograd records the passes, the state is differentiable.
    """
    reducer, dtype = program.reducer, program.dtype
    is_mean = reducer.kind == POWER_MEAN
    number = float(p.detach() if isinstance(p, Tensor) else p) if is_mean else 1.0
    if (
        is_mean
        and not is_recorded
        and not program.is_guarded
        and needs_no_scale(reducer.eps, number)
    ):
        return _plain_mean(run, program, tensors, number)
    if is_mean and number < 1:  # the root magnifies rounding
        dtype = torch.promote_types(dtype, widest_dtype(tensors[0].device))
    summed_in = dtype if number < MIN_KERNEL_P else program.dtype
    if reducer.kind == EXP_OF_MEAN:
        s, n = run(_sum_pass(program, False, summed_in), tensors, p)
        m = torch.zeros_like(s)
    else:
        sign = -1 if reducer.kind == MINIMUM or number < 0 else 1
        peak = run(_peak_pass(program, sign, summed_in), tensors, 1.0 if is_mean else p)[0].detach()
        m = torch.where(peak > NO_PEAK, sign * peak, 0.0)
        s, n = run(_sum_pass(program, True, summed_in), [*tensors, m], p)
    p, total = moments.bounded(p), Moments(m, s.to(dtype), n.to(dtype))
    if abs(number) < MIN_KERNEL_P:
        (excess,) = run(_excess_pass(program, summed_in), [*tensors, m], p)
        total = moments.recentred(total, excess.detach(), p, program.dtype)
    result = moments.finish(total, reducer, p)
    return [result.to(program.outputs[0].dtype), torch.stack(total).to(program.dtype)]


def _plain_mean(run: Run, program: Program, tensors: Sequence[Tensor], p: float) -> list[Tensor]:
    """The usual case, in one pass. Its state has m = R and s = n."""
    assert program.domain is not None
    reducer, (output,) = program.reducer, program.outputs
    powers, ones = _single_sums(program)
    (root,) = run(powers, tensors, p)
    counts = algebra.tuples_of(program.domain.expression, tensors).counts
    if (key := (program, *[tensor.shape for tensor in tensors])) not in counts:
        with torch_internals.making_constants():
            (n,) = run(ones, tensors, p)
            n = n[
                tuple([slice(None if axis in program.domain.axes else 1) for axis in output.axes])
            ].clone()
            if len(counts) == _MOST_COUNTS:
                counts.clear()
            counts[key] = n, None if n.all() else n == 0
    n, is_empty = counts[key]
    modes.keep_if_captured(n)
    root.div_(n).pow_(1 / p)
    n = n.expand_as(root)
    state = torch.stack([root, n, n])
    result = root.neg_().add_(1) if reducer.complemented else root
    if is_empty is not None:
        modes.keep_if_captured(is_empty)
        result.masked_fill_(is_empty, reducer.empty_result)
    return [result.to(output.dtype), state]


@caches.memo
def _single_sums(program: Program) -> list[Program]:
    both = _sum_pass(program, False, program.dtype)
    b = Builder(both.inputs, both.steps)
    return [_with_outputs(both, b, [each.value], Reducer(), both.dtype) for each in both.outputs]


@caches.memo
def with_its_weights_ahead(program: Program) -> tuple[Part, Program] | None:
    """A reducer's gradient, given each row's weight as one more input. That spares gathers."""
    states = [number for number, spec in enumerate(program.inputs) if spec.is_state]
    if not states or not (axes := program.inputs[states[0]].axes):
        return None
    steps, values = pruned(program.steps, [output.value for output in program.outputs])
    of_the_row: list[bool] = []
    for op, arguments, parameters in steps:
        if op == "load":
            number = int(parameters[0])
            of_the_row.append(number >= states[0] and program.inputs[number].axes == axes)
        else:
            of_the_row.append(op != "holds" and all(of_the_row[each] for each in arguments))
    weights = [
        value
        for value, (op, _, _) in enumerate(steps)
        if of_the_row[value] and op in ("weight", "divide") and inputs_of(pruned(steps, [value])[0])
    ]
    if not weights:
        return None
    output = Output(weights[-1], axes, program.dtype)
    ahead = Program(program.rank, program.dtype, program.inputs, steps, (output,), Reducer())
    load = Step("load", (), (len(program.inputs), 0))
    rest = dataclasses.replace(
        program,
        inputs=(*program.inputs, Input(axes, program.dtype)),
        steps=tuple([load if value == output.value else step for value, step in enumerate(steps)]),
        outputs=tuple([o._replace(value=v) for o, v in zip(program.outputs, values, strict=True)]),
    )
    return without_unread_inputs(ahead), rest


@caches.memo
def unmasked(program: Program) -> Program:
    """With the mask or the guard as one more step, since that is all the sparse kernels need."""
    if not program.is_guarded:
        return program
    b = Builder(program.inputs, program.steps)
    neutral = b("constant", NO_PEAK if program.reducer.kind == PEAK else 0)
    counts = b("holds", program.guard) if program.mask is None else b.load(program.mask)
    values = [b("select", counts, each.value, neutral) for each in program.outputs]
    outputs = [each._replace(value=v) for each, v in zip(program.outputs, values, strict=True)]
    return dataclasses.replace(
        program, steps=tuple(b.steps), outputs=tuple(outputs), mask=None, guard=None
    )


@caches.memo
def on_its_mask(program: Program) -> Program:
    """The same on just the points where the mask is true. It takes the mask again, as an index."""
    assert program.mask is not None
    axes = program.inputs[program.mask].axes
    leaf = Expression(domain.MASK, tuple([f"i{axis}" for axis in axes]), (), len(program.inputs))
    names = tuple([f"i{axis}" if axis in axes else None for axis in range(program.rank)])
    inputs = (*program.inputs, Input((), torch.bool, is_index=True))
    return dataclasses.replace(program, inputs=inputs, mask=None, domain=Domain(leaf, names))


class Gathering(NamedTuple):
    """A dense twin, whose inputs have the tuples' numbers in place of the sparse axes."""

    twin: Program
    gathers: tuple[Part | None, ...]  # for each input that needs one


def _gather(program: Program, number: int, axes: Axes) -> Part:
    """It also takes the indices, and the input that gives the numbering its size."""
    assert program.domain is not None
    expression, names, numbering = program.domain
    extent = next(n for n, spec in enumerate(program.inputs) if spec.axes == (numbering,))
    kept = (number, extent, *expression.sources)
    used = (numbering, *program.inputs[number].axes)
    names = tuple([name if axis in used else None for axis, name in enumerate(names)])
    copy = Program(
        program.rank,
        program.dtype,
        tuple([program.inputs[n] for n in kept]),
        (Step("load", (), (0, 0)),),
        (Output(0, axes, program.dtype),),
        Reducer(),
        domain=Domain(expression.with_sources(kept.index), names),
    )
    return Part(copy, kept)


@caches.memo
def gathering(program: Program) -> Gathering:
    assert program.domain is not None
    sparse, numbering = program.domain.axes, program.domain.numbering
    inputs, gathers = [], []
    for number, spec in enumerate(program.inputs):
        needs_gather = any(axis in sparse and axis != numbering for axis in spec.axes)
        axes: Axes = (numbering, *[axis for axis in spec.axes if axis not in sparse])
        inputs.append(spec._replace(axes=axes, dtype=program.dtype) if needs_gather else spec)
        gathers.append(_gather(program, number, axes) if needs_gather else None)
    return Gathering(
        dataclasses.replace(program, inputs=tuple(inputs), domain=None), tuple(gathers)
    )
