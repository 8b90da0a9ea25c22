import math

import pytest
import torch

import fastfuzzy as ff

ops = ff.fuzzy_ops
S = [1, 1, 1, 0.5, 0.3, 0.2, 0.2, 0.1]
BATCH = torch.rand(2, 500, 20, generator=torch.Generator().manual_seed(0))
SPARSE = torch.arange(10_000).view(500, 20) % 200 == 0


def flags(report):
    return [name for name in ("vanishing", "single_passing", "exploding") if getattr(report, name)]


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        (ops.AndLuk(), (0.3, 0.5), ["vanishing"]),
        (ops.AggregMin(), (S,), ["single_passing"]),
        (ops.AggregPMeanError(p=20, stable=False), (S,), ["single_passing"]),
        (ops.AggregPMeanError(p=4, stable=False), ([1, 1, 1],), ["exploding"]),
        (ops.AggregPMeanError(p=4), ([1, 1, 1],), []),
        (ops.AggregPMeanError(p=4, stable=False), (S,), []),
        (ops.AndProd(stable=False), (0.4, 0.7), []),
        (ops.AndLuk(), (0.4, 0.7), []),
        (ops.AndMin(), (0.4, 0.7), ["single_passing"]),
        (ops.NotStandard(), (S,), []),
        (ops.NotGodel(), (S,), ["vanishing"]),
        (ops.ImpliesGoguen(), (1e-5, 0.0), ["single_passing", "exploding"]),
        # Half of these inputs get no gradient in both cases, but for different reasons.
        (ops.AndLuk(), BATCH, ["vanishing"]),
        (ops.AndMin(), BATCH, ["single_passing"]),
        (ops.ImpliesReichenbach(), BATCH, []),
        (ops.AndProd(), (BATCH[0], 0.5), []),
        (ops.OrMax(), (BATCH[0, :, :1], BATCH[1, 0]), ["single_passing"]),
        (lambda x: x.amin(1), BATCH[:1], ["single_passing"]),
        (lambda x: x.prod(), BATCH[:1], ["vanishing"]),
        (lambda x, mask: ff.pmean_error(x, 2, 1, mask=mask), (BATCH[0], BATCH[1] > 0.3), []),
        (lambda x: ff.forall("y", ff.atom(x, "x y"), p=500), BATCH[:1], ["single_passing"]),
        # Inputs that a guard or a diagonal leaves out are no pitfall, and hide none.
        (lambda x, mask: ff.pmean_error(x, mask=mask), (BATCH[0], SPARSE), []),
        (lambda x: ff.pmean(x, 2, 1, mask=SPARSE), BATCH[:1], []),
        (lambda x: ff.forall("x", ff.atom(x.view(100, 100), "x x")), BATCH[:1], []),
        (lambda x: ff.pmean_error(x, 500, mask=SPARSE), BATCH[:1], ["single_passing"]),
        (lambda x: ops.AggregMin()(x, mask=SPARSE), BATCH[:1], ["single_passing"]),
        (lambda x: x.view(20, 500).min(1).values.mean(), BATCH[:1], ["single_passing"]),
        (lambda x: x.max(0).values, (S,), ["single_passing"]),
    ],
)
def test_each_pitfall_is_flagged_and_no_other(op, inputs, expected):
    report = ff.diagnose(op, *inputs)
    assert flags(report) == expected
    assert len(report.advice.splitlines()) == max(1, len(expected))


def test_the_figures():
    gradient = torch.tensor([0.0483, 0.1325, 0.1977, 0.1977, 0.2815])
    report = ff.diagnose(ops.AggregPMeanError(p=4, stable=False), S)
    assert report.no_gradient_share == 3 / 8
    assert report.largest_gradient == pytest.approx(0.2815, abs=1e-4)
    expected = gradient.sum() ** 2 / gradient.square().sum()
    assert report.effective_individuals == pytest.approx(expected.item(), abs=2e-3)
    assert all(part in str(report) for part in ("38%", "4.15", "0.282", "No pitfall"))
    assert math.isnan(ff.diagnose(ops.AggregPMeanError(stable=False), [1, 1]).largest_gradient)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_inputs_parameters_and_the_random_state_are_left_alone(mode):
    x, layer = torch.rand(5, 3, requires_grad=True), torch.nn.Linear(3, 1)
    before, state = x.detach().clone(), torch.get_rng_state()
    with mode():
        report = ff.diagnose(lambda x: layer(x.mul_(0.5)).sigmoid(), x)
    assert report.largest_gradient > 0
    assert (x.grad, layer.weight.grad) == (None, None)
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_anomaly_detection_is_neither_tripped_nor_switched_off():
    with torch.autograd.set_detect_anomaly(True):
        assert ff.diagnose(ops.AggregPMeanError(stable=False), [1, 1]).exploding
        assert torch.is_anomaly_enabled()


def test_an_operator_without_double_backward():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    assert flags(ff.diagnose(lambda x: Square.apply(x).amin(1), BATCH[0])) == ["single_passing"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3, S), TypeError, "callable"),
        ((ops.AggregPMean, S), TypeError, "must return a tensor"),
        ((ops.AggregMin(), ops.LTNObject(BATCH[0], ["x", "y"])), TypeError, "pass its `.value`"),
        ((ops.AggregMin(),), ValueError, "at least one"),
        ((ops.AggregMin(), [2.0]), ValueError, r"\[0, 1\]"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ff.diagnose(*arguments)


def test_a_formula_is_differentiated_by_the_atoms_that_are_learnt():
    a, b = (0.45 * torch.rand(200)).requires_grad_(), 0.45 * torch.rand(200)
    both = ff.atom(a.logit(), "x", logits=True) & ff.atom(b, "x")
    healthy = ff.diagnose(ff.forall("x", both))
    assert (healthy.advice, healthy.no_gradient_share) == ("No pitfall found.", 0)
    assert ff.diagnose(ff.forall("x", both).under("lukasiewicz")).vanishing
    assert ff.diagnose(ff.forall("x", both, aggregator=ff.fuzzy_ops.AggregMin())).single_passing
    assert a.grad is None
    with pytest.raises(TypeError, match="takes no inputs"):
        ff.diagnose(both, a)


def test_a_formula_may_be_an_input():
    truths = torch.rand(50)
    assert ff.diagnose(ff.pmean, ff.atom(truths, "x")) == ff.diagnose(ff.pmean, truths)
