"""`patch_ltn`: what must stay as it was, and LTNtorch's faults, which must not."""

import copy
import functools
import importlib.util
import pickle
import weakref

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy import _checks

ltn = pytest.importorskip("ltn")
ops = ltn.fuzzy_ops

# Made before any patch.
Not, And = ltn.Connective(ops.NotStandard()), ltn.Connective(ops.AndProd())
Implies = ltn.Connective(ops.ImpliesReichenbach())
Forall, Exists = ltn.Quantifier(ops.AggregPMeanError(), "f"), ltn.Quantifier(ops.AggregPMean(), "e")


@pytest.fixture(autouse=True)
def _patched(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))
    with ff.patch_ltn():
        yield


def variable(name, count=30):
    return ltn.Variable(name, torch.rand(count, 2))


def truth(*names, count=30):
    """With a grad_fn, as a predicate's result has."""
    return ltn.LTNObject(
        torch.randn([count] * len(names), requires_grad=True).sigmoid(), list(names)
    )


def methods():
    classes = [ltn.Connective, ltn.Quantifier, ltn.Predicate, ltn.Function, *vars(ops).values()]
    return [dict(vars(c)) for c in classes if isinstance(c, type)]


def test_patching_nests_and_is_undone_whole():
    patched = methods()
    with ff.patch_ltn():
        assert methods() == patched
    assert methods() == patched
    ff.unpatch_ltn()
    original = methods()
    assert original != patched
    assert ltn.Connective.__call__.__module__ == "ltn.core"
    with pytest.raises(ZeroDivisionError), ff.patch_ltn():
        _ = 1 / 0
    assert methods() == original


def test_predicates_can_be_left_alone_for_a_block():
    patched = methods()
    with ff.patch_ltn(predicates=False):
        assert ltn.Predicate.forward.__module__ == ltn.Function.forward.__module__ == "ltn.core"
        assert ltn.Connective.__call__.__module__ != "ltn.core"
        x, y = variable("x"), variable("y")
        seen = []
        Forall([x, y], truth("x", "y"), [x, y], lambda a, b: seen.append(a.value) or always(a))
        assert list(map(type, seen)) == [torch.Tensor]
    assert methods() == patched
    with pytest.raises(TypeError, match="predicates must be True or False"):
        ff.patch_ltn(predicates="no")


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "not installed"), ("import tensorflow", "the TensorFlow package")],
)
def test_a_missing_or_wrong_ltn_is_named(monkeypatch, tmp_path, source, message):
    ff.unpatch_ltn()
    (tmp_path / "fuzzy_ops.py").write_text(source or "")
    spec = source and importlib.util.spec_from_file_location("ltn", tmp_path / "__init__.py")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
    with pytest.raises(ImportError, match=message):
        ff.patch_ltn()


@pytest.mark.parametrize("library", [ops, ff.fuzzy_ops])
def test_a_quantifier_fuses_its_whole_body(backend, library):
    a, b = (ltn.LTNObject(backend.tensor(torch.rand(30)), [name]) for name in "xy")
    body = ltn.Connective(library.Equiv(library.AndProd(), library.ImpliesReichenbach()))(a, Not(b))
    forall = ltn.Quantifier(library.AggregPMeanError(), "f")
    found = forall([variable("x"), variable("y")], body, p=2.5).value
    assert not backend.calls["map"]
    expected = ff.pmean_error(ff.equiv_prod(a.value[:, None], 1 - b.value), 2.5)
    torch.testing.assert_close(found, expected)


def test_a_result_is_an_ordinary_ltn_object(monkeypatch):
    a, b = truth("x", "y"), truth("z", "x")
    with monkeypatch.context() as patch:
        patch.delattr("fastfuzzy._ltn.terms.value_of")
        result = And(b, a)
        assert isinstance(result, ltn.LTNObject)
        assert (result.shape(), result.free_vars) == (torch.Size([30] * 3), ["z", "x", "y"])
    assert result.value is result.value
    assert result.value.is_contiguous()
    assert repr(result) == repr(ltn.LTNObject(result.value, result.free_vars))
    result.value = torch.zeros(30, 30, 30)
    assert Not(result).value.eq(1).all()


def test_results_copy_and_pickle():
    with torch.no_grad():
        result = And(truth("x"), truth("y"))
    result.label = "rule"
    for clone in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert type(clone) is ltn.LTNObject
        assert torch.equal(clone.value, result.value)
        assert vars(clone).keys() == {"value", "free_vars", "label"}
        assert clone.label == "rule"


def test_a_result_that_was_detached_for_logging_drops_its_graph():
    result = Forall(variable("x"), truth("x"))
    attached = weakref.ref(result.value)
    result.value = result.value.detach()
    assert attached() is None
    assert b"fastfuzzy" not in pickle.dumps(result)
    assert Not(copy.deepcopy(result)).value == 1 - result.value


def test_a_double_negation_has_a_value_of_its_own():
    negation = Not(ltn.LTNObject(torch.full((2,), 0.25), ["x"]))
    Not(negation).value.zero_()
    assert negation.value.tolist() == [0.75, 0.75]


def test_a_trainable_constant_that_leaves_the_range_is_caught():
    a = ltn.Constant(torch.tensor(0.9), trainable=True)
    And(a, a)
    a.value.data += 0.5
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        And(a, a)


@pytest.mark.parametrize("in_formula", [16, 18])
def test_more_variables_than_a_formula_takes(in_formula):
    variables = [variable(f"v{i}", 1) for i in range(18)]
    atoms = [truth(f"v{i}", count=1) for i in range(in_formula)]
    found = Exists(
        variables, functools.reduce(Implies, atoms), variables[16:], lambda *v: always(v[0])
    )
    body = functools.reduce(ff.implies_reichenbach, [atom.value for atom in atoms])
    torch.testing.assert_close(found.value, ff.pmean(body).double())


def test_renamed_variables_and_hooks_are_honoured():
    result = And(truth("x"), truth("y"))
    result.free_vars[0] = "w"
    assert Forall(variable("w"), result).free_vars == ["y"]
    result.value.retain_grad()
    Forall([variable("w"), variable("y")], result).value.backward()
    assert result.value.grad.gt(0).all()


def test_the_mode_of_the_call_applies():
    a, b = truth("x"), truth("x")
    tracked = And(a, b)
    with torch.no_grad():
        untracked, negated = And(a, b), Not(tracked)
        assert tracked.value.requires_grad
    with torch.inference_mode():
        inferred = And(a, b)
    for constant in (untracked, negated, inferred):
        assert not Forall(variable("x"), Not(constant)).value.requires_grad
        assert not constant.value.requires_grad
    half = ltn.LTNObject(a.value.bfloat16(), ["x"])
    outside = And(half, half)
    with torch.autocast("cpu"):
        assert outside.value.dtype == torch.bfloat16
        assert Forall(variable("x"), And(half, half)).value.dtype == torch.float32


def test_eps_is_read_at_the_call(monkeypatch):
    zero = ltn.LTNObject(torch.zeros(()), [])
    monkeypatch.setattr(ops, "eps", 0.5)
    result = And(zero, zero)
    monkeypatch.setattr(ops, "eps", 0.1)
    assert result.value.item() == 0.25


def test_an_operand_may_change_before_the_result_is_read():
    a = ltn.Constant(torch.tensor(0.5), trainable=True)
    result = And(a, a)
    a.value.data.fill_(1)
    assert result.value.item() == pytest.approx(0.50005**2)


def test_a_predicates_result_is_checked_once_until_it_is_read(monkeypatch):
    checks, check = [], _checks.in_unit_range_now
    monkeypatch.setattr(_checks, "in_unit_range_now", lambda *given: checks.append(check(*given)))
    x, y, first = variable("x"), variable("y"), ltn.Predicate(func=lambda v: v[:, 0])
    a, b = first(x), first(y)
    rule = Forall(x, Not(Exists(y, Implies(And(a, b), Not(And(b, a))))))
    ops.SatAgg()(rule, Not(rule), Forall(y, b))
    assert len(checks) == 2
    a.value.data.add_(1)
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        And(a, b)


def test_a_guard_sees_only_its_own_variables():
    seen = []
    x, y, z = variable("x"), variable("y"), variable("z")

    def guard(a, b):
        seen.append((a.shape(), b.free_vars))
        return a.value[:, 0] < b.value[:, 0]

    Forall([x, y, z], And(truth("x", "z"), truth("y")), [x, y], guard)
    assert seen == [((900, 2), ["x", "y"])]


def always(v):
    return v.value[:, 0] >= 0


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: And(truth("x")),
        lambda x: Not(truth("x"), truth("x")),
        lambda x: And(truth("x"), torch.rand(30)),
        lambda x: And(truth("x"), truth("x", count=4)),
        lambda x: Not(ltn.LTNObject(torch.tensor(1.5), [])),
        lambda x: Forall(x, ltn.LTNObject(-torch.rand(30), ["x"])),
        lambda x: Forall(x, truth("y")),
        lambda x: Forall("x", truth("x")),
        lambda x: Forall((x,), truth("x")),
        lambda x: Forall(x, torch.rand(30)),
        lambda x: Forall(x, truth("x"), cond_vars=[x]),
        lambda x: Forall(x, truth("x"), cond_fn=always),
        lambda x: Forall(x, truth("x"), ["x"], always),
        lambda x: Forall(x, truth("x"), x, 3),
        lambda x: Forall(x, truth("x"), x, lambda v: v.value[:, 0]),
        lambda x: Forall(x, truth("x"), q=3),
        lambda x: ops.SatAgg()(0.5),
        lambda x: ops.SatAgg()(truth("x")),
    ],
)
def test_errors_come_at_the_call_with_ltntorchs_type(mistake):
    raised = []
    for _ in ("patched", "unpatched"):
        with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
            mistake(variable("x"))
        raised.append(caught.type)
        ff.unpatch_ltn()
    assert raised[0] is raised[1]


@pytest.mark.parametrize("operator", [ops.AndProd(), ops.AndMin()])
def test_connectives_leave_their_operands_alone(operator):
    connective, square, line = ltn.Connective(operator), truth("x", "y"), truth("x")
    torch.testing.assert_close(
        connective(square, square).value, operator(square.value, square.value)
    )
    connective(line, square)
    assert (line.free_vars, line.shape(), square.shape()) == (["x"], (30,), (30, 30))


@pytest.mark.parametrize("aggregator", [ops.AggregPMeanError(), ops.AggregMin()])
def test_guards_leave_the_formula_alone(aggregator):
    formula, y = truth("x", "y"), variable("y")
    before = formula.value
    ltn.Quantifier(aggregator, "f")(y, formula, y, functools.partial(always))
    assert formula.value is before
    assert formula.free_vars == ["x", "y"]


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (ops.AndProd(), 0),
        (ops.ImpliesGoguen(), 1),
        (ops.Equiv(ops.AndProd(), ops.ImpliesReichenbach()), 1),
        (ops.Equiv(ops.AndProd(), ops.ImpliesGoguen()), 1),
        (ops.AndMin(), 0),
    ],
)
def test_connectives_pass_stable_on(operator, expected):
    zero = ltn.LTNObject(torch.zeros(()), [])
    assert ltn.Connective(operator)(zero, zero, stable=False).value.item() == expected


@pytest.mark.parametrize("name", ["AggregPMeanError", "AggregPMean", "AggregMean", "AggregMin"])
@pytest.mark.parametrize(("kind", "neutral"), [("f", 1), ("e", 0)])
def test_an_empty_variable_gives_one_or_zero(name, kind, neutral):
    quantifier = ltn.Quantifier(getattr(ops, name)(), kind)
    result = quantifier(variable("x", 0), And(truth("x", count=0), truth("y")))
    assert result.value.tolist() == [neutral] * 30


@pytest.mark.parametrize("name", ["AggregPMeanError", "AggregPMean", "AggregMean"])
def test_an_empty_guard_passes_anomaly_detection(name):
    x, a = variable("x"), truth("x")
    with torch.autograd.set_detect_anomaly(True):
        result = ltn.Quantifier(getattr(ops, name)(), "f")(x, Not(a), x, lambda v: ~always(v))
        (gradient,) = torch.autograd.grad(result.value, a.value)
    assert (result.value.item(), result.value.dtype) == (1, torch.float64)
    assert not gradient.any()


def test_a_satisfied_formula_has_a_finite_gradient_at_large_p():
    ones = torch.ones(8, requires_grad=True)
    Forall(variable("x", 8), ltn.LTNObject(ones, ["x"]), p=12).value.backward()
    torch.testing.assert_close(ones.grad, torch.full((8,), 0.1249875))
