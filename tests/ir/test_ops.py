"""Each row of the op table, alone in a program, on each back end that takes any program."""

import dataclasses

import pytest
import torch

from fastfuzzy._backends import reference
from fastfuzzy._ir.builder import Builder
from fastfuzzy._ir.gradient import gradient
from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.program import Derivation, Input, Output, Program, Reducer, Step
from fastfuzzy._runtime import executor
from tests.support.backends import CPU_NAMES
from tests.support.oracle import uniform

PARAMETERS = {"eps": 0.125, "sign": -1, "order": 1, "tie": 0.5, "held": 1, "side": -1}
COMPUTED = [
    (name, flag)
    for name, op in OPS.items()
    if op.value is not None
    for flag in ((0, 1) if "is_falsity" in op.parameters else (0,))
]
on_each_general_backend = pytest.mark.parametrize("backend", [*CPU_NAMES, "triton"], indirect=True)


def alone(name, flag):
    """Its arguments are inputs, but for p. The first is a row, so that its gradient is a sum."""
    b, arity = Builder(), len(OPS[name].partials)
    takes_p = name in ("weight", "power")
    layouts = [(1,), (0, 1), (0, 1), (0, 1)][: arity - takes_p] if arity > 1 else [(0, 1)]
    arguments = [b.load(b.add_input(Input(axes, torch.float64))) for axes in layouts]
    if takes_p:
        arguments.append(b("p"))
    parameters = [
        flag if parameter == "is_falsity" else PARAMETERS[parameter]
        for parameter in OPS[name].parameters
    ]
    output = Output(b(name, *arguments, *parameters), (0, 1), torch.float64)
    return Program(2, torch.float64, tuple(b.inputs), tuple(b.steps), (output,), Reducer())


def derivatives(run, tensors, p, varied):
    """The value, the gradient, and the gradient of the gradient's square."""
    (value,) = run(tensors, p)
    found = [value]
    target = (value * value.new_tensor([1, 2, 3, 4, 5])).square().sum()
    for _ in range(2 if varied else 0):
        gradients = torch.autograd.grad(target, varied, create_graph=True)
        found += gradients
        target = sum(gradient.square().sum() for gradient in gradients)
    return found


@on_each_general_backend
@pytest.mark.parametrize(("name", "flag"), COMPUTED)
def test_device_maths_and_partials_agree_with_autograd(backend, name, flag):
    program = alone(name, flag)
    tensors = [
        uniform(backend, *(3, 5)[-len(spec.axes) :], dtype=torch.float64, low=0.1)
        for spec in program.inputs
    ]
    if name in ("log_or", "log_not"):
        for tensor in tensors:
            tensor.detach().log_()
    if name == "select":
        tensors[0].detach()[::2] = 0
    if len(tensors) > 1 and name != "log_or":  # a tie, and a sum of 1
        tensors[-2].detach()[..., :2] = 0.25
        tensors[-1].detach()[0, :2] = backend.tensor([0.25, 0.75], requires_grad=False)
    p = backend.tensor(2.5, torch.float64)
    pairs = zip([*tensors, p], OPS[name].partials, strict=False)
    varied = [tensor for tensor, partial in pairs if partial is not None]
    tensors = [t if any(t is other for other in varied) else t.detach() for t in tensors]
    found = derivatives(lambda *given: executor.apply(program, *given), tensors, p, varied)
    expected = derivatives(lambda *given: reference.run(program, *given), tensors, p, varied)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("name", "flag"), [row for row in COMPUTED if OPS[row[0]].complement])
def test_a_complement_is_one_minus_the_value(name, flag):
    program = alone(name, flag)
    b, (output,) = Builder(program.inputs, program.steps), program.outputs
    falsity = output._replace(value=b.complement(output.value))
    assert b.steps[falsity.value].op != "not"
    assert b.complement(falsity.value) == output.value
    both = dataclasses.replace(program, steps=tuple(b.steps), outputs=(output, falsity))
    tensors = [torch.rand((3, 5)[-len(spec.axes) :], dtype=torch.float64) for spec in b.inputs]
    torch.testing.assert_close(sum(reference.run(both, tensors, 1.0)), torch.ones(3, 5).double())


def with_an_unknown_op():
    steps = (Step("load", (), (0, 0)), Step("xor", (0, 0)))
    inputs, outputs = (Input((0,), torch.float32),), (Output(1, (0,), torch.float32),)
    return Program(1, torch.float32, inputs, steps, outputs, Reducer())


@pytest.mark.may_fall_back
def test_an_unknown_op_is_an_error(backend):
    with pytest.raises((NotImplementedError, KeyError), match="xor"):
        executor.apply(with_an_unknown_op(), [uniform(backend, 4)])
    with pytest.raises(KeyError, match="xor"):
        gradient(Derivation(with_an_unknown_op(), (True,), False, (True,)))
