"""The operator classes on their own, and their pickles."""

import copy
import math
import pickle

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy import fuzzy_ops as ops
from tests.support.oracle import assert_gradient, assert_value, random_mask, uniform, wide

PLAIN = [
    (ops.AndMin(), [0.25, 0.25, 0.5]),
    (ops.OrMax(), [0.5, 0.875, 0.5]),
    (ops.AndLuk(), [0, 0.125, 0]),
    (ops.OrLuk(), [0.75, 1, 1]),
    (ops.ImpliesKleeneDienes(), [0.75, 0.25, 0.5]),
    (ops.ImpliesGodel(), [1, 0.25, 1]),
    (ops.ImpliesLuk(), [1, 0.375, 1]),
    (ops.Equiv(ops.AndMin(), ops.ImpliesLuk()), [0.75, 0.375, 1]),
]
PRODUCT = [
    (ops.AndProd, ff.and_prod),
    (ops.OrProbSum, ff.or_prob_sum),
    (ops.ImpliesReichenbach, ff.implies_reichenbach),
    (ops.ImpliesGoguen, ff.implies_goguen),
]
INSTANCES = [
    *[op for op, _ in PLAIN],
    *[cls(stable=False) for cls, _ in PRODUCT],
    ops.NotStandard(),
    ops.NotGodel(),
    ops.AggregMin(),
    ops.AggregMax(),
    ops.AggregMean(),
    ops.AggregPMean(p=2.5, stable=False),
    ops.AggregPMeanError(p=torch.tensor(3.0)),
    ops.SatAgg(ops.AggregPMean(4)),
]
# Written by version 0.1.0. It must load for ever, so never regenerate it.
STORED_PICKLE = (
    b"\x80\x02]q\x00(cfastfuzzy.fuzzy_ops\nSatAgg\nq\x01"
    b")\x81q\x02}q\x03X\x06\x00\x00\x00agg_opq\x04cfastfuzzy.fuzzy"
    b"_ops\nAggregPMeanError\nq\x05)\x81q\x06}q\x07(X\x01\x00\x00"
    b"\x00pq\x08K\x04X\x06\x00\x00\x00stableq\t\x89ubsbcfastfuzzy.f"
    b"uzzy_ops\nEquiv\nq\n)\x81q\x0b}q\x0c(X\x06\x00\x00\x00and_op"
    b"q\rcfastfuzzy.fuzzy_ops\nAndProd\nq\x0e)\x81q"
    b"\x0f}q\x10h\t\x88sbX\n\x00\x00\x00implies_opq\x11cfastfuzzy"
    b".fuzzy_ops\nImpliesGoguen\nq\x12)\x81q\x13}q\x14h\t"
    b"\x89sbubcfastfuzzy.fuzzy_ops\nAggregMax\n"
    b"q\x15)\x81q\x16e."
)


def call(op):
    x, y = torch.tensor([0.25, 0.75]), torch.tensor([0.5, 0.125])
    if isinstance(op, ops.SatAgg):
        return op(*x)
    return op(x, y) if isinstance(op, ops.BinaryConnectiveOperator) else op(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("op", "expected"), PLAIN, ids=repr)
def test_goedel_and_lukasiewicz_connectives(op, expected, dtype):
    x = torch.tensor([0.25, 0.875, 0.5, math.nan, 0.5], dtype=dtype)
    y = torch.tensor([0.5, 0.25, 0.5, 0.5, math.nan], dtype=dtype)
    result = op(x, y)
    assert (result.dtype, result[:3].tolist()) == (dtype, expected)
    assert result[3:].isnan().all()


def test_half_types_are_added_in_float32():
    x, y = torch.tensor([1, 2**-10], dtype=torch.bfloat16)
    assert ops.AndLuk()(x, y) == 2**-10


def test_negations():
    x = torch.tensor([0, 0.25, 1, math.nan], dtype=torch.float64)
    for op, expected in [(ops.NotStandard(), [1, 0.75, 0]), (ops.NotGodel(), [1, 0, 0])]:
        assert (op(x).dtype, op(x)[:3].tolist()) == (torch.float64, expected)
        assert op(x)[3].isnan()


@pytest.mark.parametrize(("cls", "function"), PRODUCT, ids=lambda f: f.__name__)
def test_stable_at_the_call_overrides_the_attribute(backend, cls, function):
    x, y = backend.tensor(0.5), backend.tensor(0.25)
    stable, unstable = function(x, y), function(x, y, stable=False)
    assert stable != unstable
    assert cls()(x, y) == cls(stable=False)(x, y, stable=True) == stable
    assert cls(stable=False)(x, y) == cls()(x, y, False) == unstable


def test_classes_read_eps_at_each_call(backend, monkeypatch):
    zero, one = backend.tensor(0), backend.tensor(1)
    conjunction, forall = ops.AndProd(), ops.AggregPMeanError()
    equivalence = ops.Equiv(conjunction, ops.ImpliesReichenbach())
    monkeypatch.setattr(ops, "eps", 0.25)
    assert (ops.pi_0(zero), ops.pi_1(one), conjunction(zero, one)) == (0.25, 0.75, 0.25)
    assert_value(backend, forall(one), 0.75)
    assert equivalence(zero, one) == ff.equiv_prod(zero, one, eps=0.25)
    assert_value(backend, ff.pmean_error(one), 0.9999)


@pytest.mark.parametrize("stable", [(True, True), (False, False), (True, False), (False, True)])
def test_equiv_is_fused_only_when_that_gives_the_same(backend, stable):
    x, y = uniform(backend, 2, 9)
    both, implies = ops.AndProd(stable[0]), ops.ImpliesReichenbach(stable[1])
    result = ops.Equiv(both, implies)(x, y)
    if backend.name != "reference":
        assert backend.calls["map"] == (1 if stable[0] == stable[1] else 3)
    assert_value(backend, result, both(implies(x, y), implies(y, x)))


def test_equiv_calls_a_subclass():
    class Halved(ops.AndProd):
        def __call__(self, x, y):
            return super().__call__(x, y) / 2

    assert ops.Equiv(Halved(False), ops.ImpliesReichenbach(False))(1.0, 1.0) == 0.5


def test_arithmetic_mean(backend):
    x, mask = uniform(backend, 4, 30), random_mask(backend, 4, 30)
    result = ops.AggregMean()(x, 1, True, mask)
    result.sum().backward()
    weights = wide(mask) / wide(mask).sum(1, keepdim=True)
    assert_value(backend, result, (wide(x) * weights).sum(1, keepdim=True))
    assert_gradient(backend, x.grad, weights)


def test_satagg_takes_tensors_and_objects(backend):
    x = backend.tensor([0.25, 0.75])
    result = ops.SatAgg()(x[0], ops.LTNObject(x[1], []))
    result.backward()
    assert_value(backend, result, 0.44094946)
    assert_gradient(backend, x.grad, [0.6707354, 0.2236381])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))])
@pytest.mark.parametrize("op", INSTANCES, ids=repr)
def test_pickle_and_deepcopy(op, clone):
    expected = call(op)
    twin = clone(op)
    assert twin is not op
    assert (type(twin), repr(twin)) == (type(op), repr(op))
    assert torch.equal(call(twin), expected)


def test_stored_pickle_still_loads():
    loaded = pickle.loads(STORED_PICKLE)
    expected = [
        ops.SatAgg(ops.AggregPMeanError(p=4, stable=False)),
        ops.Equiv(ops.AndProd(), ops.ImpliesGoguen(stable=False)),
        ops.AggregMax(),
    ]
    assert repr(loaded) == repr(expected)
    assert all(map(torch.equal, map(call, loaded), map(call, expected)))
