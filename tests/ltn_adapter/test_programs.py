"""Whole LTNtorch programs give the same results with and without the patch."""

import contextlib
import pkgutil
import random

import pytest
import torch

import fastfuzzy as ff

ltn = pytest.importorskip("ltn")
ops = ltn.fuzzy_ops


class Average(ops.BinaryConnectiveOperator):
    def __call__(self, x, y):
        return torch.stack([x, y], 1).mean(1)  # relies on LTNtorch's flat, equal operands


class SquaredAnd(ops.AndProd):
    def __call__(self, x, y, stable=None):
        return super().__call__(x, y, stable) ** 2


class RenamedOr(ops.OrProbSum):
    pass


class HalvedError(ops.AggregPMeanError):
    def __call__(self, xs, *arguments, **options):
        return super().__call__(xs / 2, *arguments, **options)


PRODUCT = [
    *(
        kind(stable)
        for kind in (ops.AndProd, RenamedOr, ops.ImpliesReichenbach)
        for stable in (True, False)
    ),
    ops.Equiv(ops.AndProd(), ops.ImpliesReichenbach()),
    ops.Equiv(ops.AndProd(False), ops.ImpliesReichenbach()),
]
OTHERS = [Average(), SquaredAnd(), ops.AndMin(), ops.OrMax(), ops.ImpliesLuk(), ops.ImpliesGoguen()]
QUANTIFIERS = [(ops.AggregPMeanError(), "f"), (ops.AggregPMean(3), "e")] * 3 + [
    (ops.AggregPMean(), "f"),
    (HalvedError(), "f"),
    (ops.AggregMin(), "f"),
    (ops.AggregMean(), "e"),
]


def random_program(seed):
    """A result, and the tensors to differentiate it by."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = {"x": 9, "w": 9, "y": rng.choice([1, 4, 33]), "z": 5}
    variables = [ltn.Variable(name, torch.randn(size, 2)) for name, size in sizes.items()]
    diagonal = rng.random() < 0.3
    leaves, made = [], []

    def atom():
        arguments = rng.sample(variables, rng.randint(1, 2))
        weights = torch.randn(2 * len(arguments), device=ltn.device, requires_grad=True)
        leaves.append(weights)
        return ltn.Predicate(func=lambda *v: (torch.cat(v, 1) @ weights / 2).sigmoid())(*arguments)

    def quantified(body):
        free = [v for v in variables if v.free_vars[0] in body.free_vars]
        if not free:
            return body
        aggregator, kind = rng.choice(QUANTIFIERS)
        options = {}
        if hasattr(aggregator, "p") and rng.random() < 0.6:
            options.update(p=rng.choice([1, 2.5, 4]), stable=rng.choice([None, True]))
        if rng.random() < 0.4:
            options["cond_vars"] = rng.sample(variables, rng.randint(1, 2))
            options["cond_fn"] = lambda *v: sum(each.value[:, 0] for each in v) > -0.8
        result = ltn.Quantifier(aggregator, kind)(
            rng.sample(free, rng.randint(1, len(free))), body, **options
        )
        if diagonal:
            ltn.diag(*variables[:2])
        return result

    def grow(depth):
        roll = rng.random()
        if made and roll < 0.1:
            # Unpatched, an object that is used twice gets damaged, so hand out its parts.
            value, names = rng.choice(made)
            return ltn.LTNObject(value, list(names))
        if depth == 0:
            result = atom()
        elif roll < 0.3:
            result = quantified(grow(depth - 1))
        elif roll < 0.45:
            result = ltn.Connective(ops.NotStandard())(grow(depth - 1))
        else:
            operator = rng.choice(PRODUCT if rng.random() < 0.8 else OTHERS)
            result = ltn.Connective(operator)(grow(depth - 1), grow(rng.randrange(depth)))
        if rng.random() < 0.2:
            made.append((result.value, list(result.free_vars)))
        return result

    if diagonal:
        ltn.diag(*variables[:2])
    return quantified(grow(rng.randint(1, 4))), leaves


def outcome(seed):
    result, leaves = random_program(seed)
    weights = torch.rand(result.shape()).to(result.value)
    gradients = torch.autograd.grad(result.value, leaves, weights, materialize_grads=True)
    return result.free_vars, result.value, torch.cat(gradients)


@pytest.mark.parametrize("seed", range(150))
def test_random_programs(seed):
    names, value, gradient = outcome(seed)
    with ff.patch_ltn():
        patched_names, patched_value, patched_gradient = outcome(seed)
    assert patched_names == names
    torch.testing.assert_close(patched_value, value, atol=2e-6, rtol=0)
    assert patched_gradient.isfinite().all()
    # LTNtorch's own gradient is NaN behind some empty guards, and is only float32 elsewhere.
    sound = gradient.isfinite()
    torch.testing.assert_close(patched_gradient[sound], gradient[sound], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("programs.clustering", [80]),
        ("programs.friends", [24]),
        ("programs.rules", [128, 20]),
        ("programs.multilabel", [256]),
        ("ordinary.binary", []),
        ("ordinary.classes", []),
        ("ordinary.labels", []),
        ("ordinary.regression", []),
        ("ordinary.smokers", [5]),
        ("ordinary.similar_points", [64]),
        ("ordinary.addition", [4]),
    ],
)
def test_training_curves_agree(name, sizes):
    make = pkgutil.resolve_name(f"benchmarks.{name}")
    # The last batch is the first. Batch norm over four images soon magnifies any rounding.
    steps, rate = (17, 0.001) if "addition" in name else (41, 0.01)
    curves = []
    for patch in (contextlib.nullcontext, ff.patch_ltn):
        torch.manual_seed(1)
        model, satisfaction = make(*sizes)
        optimizer = torch.optim.Adam(model.parameters(), lr=rate)
        curves.append([])
        with patch():
            for _ in range(steps):
                optimizer.zero_grad()
                truth = satisfaction()
                (1 - truth).backward()
                optimizer.step()
                curves[-1].append(truth.item())
    assert curves[1] == pytest.approx(curves[0], abs=1e-4)
    assert curves[1][-1] > curves[1][0] + 0.02
