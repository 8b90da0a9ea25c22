"""A connective's result waits to be fused. No program may be the worse for that."""

import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastfuzzy as ff
from tests.support.both_ways import assert_same, both_ways
from tests.support.memory import needs_resident_memory, peak_mebibytes

ltn = pytest.importorskip("ltn")
ops = ltn.fuzzy_ops

Not, And = ltn.Connective(ops.NotStandard()), ltn.Connective(ops.AndProd())
Or, Implies = ltn.Connective(ops.OrProbSum()), ltn.Connective(ops.ImpliesReichenbach())
Forall, Exists = ltn.Quantifier(ops.AggregPMeanError(), "f"), ltn.Quantifier(ops.AggregPMean(), "e")
Sat = ops.SatAgg()


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))


def variable(name="x", count=6):
    return ltn.Variable(name, torch.randn(count))


def atom(x):
    """A predicate's result, and its weight."""
    weight = torch.randn((), requires_grad=True)
    return ltn.Predicate(func=lambda v: (weight * v).sigmoid())(x), weight


def reusable(formula):
    """Unpatched, a connective reshapes its operands in place."""
    is_plain = type(formula) is ltn.LTNObject
    return ltn.LTNObject(formula.value, list(formula.free_vars)) if is_plain else formula


def steps_run(backend):
    return sum(len(program.steps) for program in backend.programs)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("other", ["x", "y"], ids=["one variable", "a grid"])
@pytest.mark.parametrize("length", [30, 100])
def test_a_long_subformula_that_many_rules_share_is_computed_once(backend, other, length):
    def program():
        x, y = variable("x", 300), variable(other, 300 if other == "x" else 200)
        atoms, weights = zip(*[atom([x, y][i % 2]) for i in range(length)], strict=True)
        shared = functools.reduce(Implies, atoms)
        truth = Sat(*[Forall([x, y], Implies(reusable(shared), atom(x)[0])) for _ in range(40)])
        return truth, torch.autograd.grad(truth, weights)

    # A gradient is a product along the chain, to which each gate adds a few roundings.
    assert_same(program, share=4 * length * 2**-24)
    assert (
        steps_run(backend) < 60 * length + 1000
    )  # computing it in each rule takes 360 times the length


@needs_resident_memory
def test_rules_without_gradients_keep_nothing():
    x = variable(count=16384)

    def program():
        atoms = [atom(x)[0] for _ in range(20)]
        rules = [Forall(x, Implies(atoms[i % 20], atoms[i % 19])) for i in range(1000)]
        label = variable("label", 2)
        chain = functools.reduce(And, (Not(atoms[i % 20]) for i in range(1000)), atom(label)[0])
        return Sat(*rules, Forall([x, label], chain))

    with ff.patch_ltn(), torch.no_grad():
        assert peak_mebibytes(program) < 20  # a copy of each atom would take 190


MANY_RULES = """
import ltn, torch, fastfuzzy
from benchmarks.harness import peak_extra_bytes
ops, ltn.device = ltn.fuzzy_ops, torch.device("cpu")
implies, forall = ltn.Connective(ops.ImpliesReichenbach()), ltn.Quantifier(ops.AggregMean(), "f")
x, layer = ltn.Variable("x", torch.randn(16000, 4)), torch.nn.Linear(4, 1)
holds = ltn.Predicate(func=lambda rows: layer(rows).sigmoid())
def program():
    atom = holds(x)
    bodies = [implies(atom, atom) for _ in range(500)]
    rules = [forall(x, implies(holds(x), holds(x))) for _ in range(1000)]
    return ops.SatAgg()(*rules, *[forall(x, body) for body in bodies])
with fastfuzzy.patch_ltn(), torch.no_grad():
    print(peak_extra_bytes(program, ltn.device) / 2**20)
"""


@needs_resident_memory
def test_rules_without_gradients_leave_no_holes_in_a_new_heap():
    command, root = [sys.executable, "-c", MANY_RULES], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    assert float(done.stdout) < 30  # a block for each rule would take 90


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_large_rule_without_gradients_is_a_tensor_of_its_mode(mode):
    def program():
        x, (truths, _) = (x := variable(count=2000)), atom(x)
        with mode():
            rules = Forall(x, reusable(truths)), Exists(x, truths, [x], lambda v: v.value > 0)
        values = [rule.value for rule in rules]
        assert rules[0].value is values[0]
        return values, [value.is_inference() for value in values], Not(rules[1]).value

    assert_same(program)


@pytest.mark.parametrize("change", [lambda t: t.data, torch.Tensor.detach], ids=["data", "detach"])
@pytest.mark.parametrize("source", ["a predicate", "a connective", "a quantifier", "by hand"])
def test_each_use_sees_the_values_of_its_own_time(source, change):
    def program():
        x, y = variable("x"), variable("y")
        b = {
            "a predicate": lambda: atom(x)[0],
            "a connective": lambda: Not(atom(x)[0]),
            "a quantifier": lambda: Exists(y, And(atom(x)[0], atom(y)[0])),
            "by hand": lambda: ltn.LTNObject(torch.rand(6, requires_grad=True) * 1, ["x"]),
        }[source]()
        before = Not(b), Forall(x, b)
        change(b.value).clamp_(min=0.9)
        after = Not(b), Forall(x, b)
        change(b.value).add_(1)
        with pytest.raises(ValueError, match=r"\[0\.?, 1\.?\]"):
            Not(b)
        return [result.value for result in (*before, *after)]

    assert_same(program)


def test_a_model_that_changes_its_output_afterwards():
    def program():
        table = torch.rand(6, requires_grad=True) * 1
        b = ltn.Predicate(func=lambda _: table)(variable())
        before = Not(b)
        table.data.clamp_(min=0.9)
        after = Not(b)
        table.data.add_(1)
        with pytest.raises(ValueError, match=r"\[0\.?, 1\.?\]"):
            Not(b)
        return before.value, after.value

    assert_same(program)


def test_each_rule_lies_in_the_graph_of_satagg():
    def program():
        x = variable()
        rules = [Forall(x, Implies(atom(x)[0], atom(x)[0])) for _ in range(3)]
        rules += [Not(Exists(x, atom(x)[0])), atom(ltn.Constant(torch.randn(1)))[0]]
        truth = Sat(Sat(*rules[:2]), *rules)
        return torch.autograd.grad(truth, [rule.value for rule in rules])

    assert_same(program)


def test_rules_have_graphs_of_their_own():
    def program():
        x = variable()
        (a, by_a), (b, by_b) = atom(x), atom(x)
        first, second = Forall(x, Not(a)), Forall(x, Not(b))
        Sat(first, second)
        first.value.backward()
        assert by_b.grad is None
        second.value.backward()
        return by_a.grad, by_b.grad

    assert_same(program)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("use", ["read", "quantified", "connected"])
@pytest.mark.parametrize("logged", ["never", "before backward", "in the first pass"])
@pytest.mark.parametrize("made", ["outside", "inside"])
def test_checkpoints(made, logged, use, reentrant):
    def program():
        x, scale, kept = variable(), torch.ones((), requires_grad=True), []
        weight = torch.randn((), requires_grad=True)
        predicate = ltn.Predicate(func=lambda v: (weight * v).sigmoid())

        def make():
            return And(predicate(x), Not(predicate(x)))

        outside = make()

        def segment(scale):
            kept.append(body := outside if made == "outside" else make())
            if logged == "in the first pass" and len(kept) == 1:
                repr(body)
            uses = {"read": lambda b: b, "quantified": lambda b: Forall(x, b), "connected": Not}
            return (uses[use](reusable(body)).value * scale).square().sum()

        loss = checkpoint(segment, scale, use_reentrant=reentrant)
        if logged == "before backward":
            repr(kept[0])
        loss.backward()
        return loss, weight.grad, scale.grad

    assert_same(program)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(f)(torch.ones(())),
        lambda f: torch.func.vmap(f)(torch.ones(2)),
        lambda f: torch.func.jvp(f, (torch.ones(()),), (torch.ones(()),)),
        lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)(torch.ones(())),
    ],
    ids=["grad", "vmap", "jvp", "compile"],
)
def test_a_result_that_is_first_read_inside_a_transform(transform):
    def program():
        x = variable()
        (a, weight), (b, _) = atom(x), atom(x)
        body = And(a, b)
        inside = transform(lambda scale: (body.value * scale).sum())
        return inside, torch.autograd.grad(body.value.sum(), weight)

    assert_same(program)


def test_two_threads_that_read_one_result_get_one_tensor(monkeypatch):
    from fastfuzzy._ltn import terms

    both_inside, value_of = threading.Barrier(2, timeout=60), terms.value_of

    def slowly(term):
        both_inside.wait()
        return value_of(term)

    with ff.patch_ltn():
        a = atom(variable())[0]
        result = Not(a)
    monkeypatch.setattr(terms, "value_of", slowly)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: result.value, range(2))
    assert first is second is result.value
    torch.testing.assert_close(first, 1 - a.value)


@pytest.mark.parametrize("changed", ["mask", "truths", "individuals"])
def test_changes_in_place_before_backward(changed):
    def program():
        weight, mask = torch.rand(1, requires_grad=True), torch.rand(6) < 0.5
        x = ltn.Variable("x", torch.rand(6))
        truths = ltn.Predicate(func=lambda v: weight * v)(x)
        on_the_grid = [ltn.Quantifier(op, "f") for op in (ops.AggregMean(), ops.AggregPMean())]
        truth = Sat(
            Forall(x, truths),
            Forall(
                x, ltn.Connective(ops.ImpliesGoguen())(truths, ltn.LTNObject(torch.rand(6), ["x"]))
            ),
            ops.AggregPMeanError()(weight * torch.rand(6), mask=mask),
            *[quantifier(x, truths, x, lambda _: mask) for quantifier in (Exists, *on_the_grid)],
        )
        {"mask": mask, "truths": truths.value.detach(), "individuals": x.value}[changed].zero_()
        return torch.autograd.grad(truth, weight)

    assert_same(program)


@pytest.mark.parametrize("aggregator", [ops.AggregPMean, ops.AggregPMeanError])
def test_one_p_for_each_column(aggregator):
    def program():
        truths, p = torch.rand(6, 2, requires_grad=True), torch.tensor([1.5, 4], requires_grad=True)
        x, formula = variable(), ltn.LTNObject(truths, ["x", "y"])
        values = [
            aggregator()(truths, dim=0, p=p),
            aggregator(p)(truths, 0, mask=truths > 0.2),
            ltn.Quantifier(aggregator(), "f")(x, Not(formula), p=p).value,
            ltn.Quantifier(aggregator(p), "e")(x, formula).value,
        ]
        return values, torch.autograd.grad(sum(values).sum(), (truths, p))

    assert_same(program)


def test_a_step_reads_values_less_often_than_ltntorch(monkeypatch):
    """On a GPU each of these reads would wait for it."""
    from benchmarks import ordinary
    from fastfuzzy._backends import selection

    monkeypatch.setattr(selection, "range_check", lambda: lambda _: False)
    reads = []
    for name in ("__bool__", "__float__", "item", "tolist"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, read=read: reads.append(t) or read(t))

    def program():
        _, satisfaction = ordinary.labels()
        reads.clear()
        satisfaction().backward()
        return len(reads)

    plain, patched = both_ways(program)
    assert (patched, plain) == (8, 21)  # ours is one for each predicate


def test_a_view_of_a_parameter_follows_the_optimiser():
    def program():
        table = torch.rand(6, 2, requires_grad=True)
        b = ltn.Predicate(func=lambda _: table[:, 0])(variable())
        before = Not(b)
        table.data.mul_(0.5)  # as a fused optimiser does
        return before.value, Not(b).value

    assert_same(program)


def test_one_pattern_with_equal_and_with_different_atoms():
    def program():
        x = variable(count=11)
        (a, by_a), (b, by_b) = atom(x), atom(x)
        rules = [Forall(x, And(*pair)) for pair in [(a, a), (a, b), (b, b)]]
        return [rule.value for rule in rules], torch.autograd.grad(Sat(*rules), (by_a, by_b))

    assert_same(program)
