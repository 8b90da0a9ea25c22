"""Each refusal has the right type, and a message that names the cause."""

import math
import re
from fractions import Fraction

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy import fuzzy_ops as ops
from tests.support.oracle import CONNECTIVES, MEANS, label

X = torch.full((2, 3), 0.5)
MASK = X > 0
HALF = torch.tensor(0.5)

REFUSALS = {
    TypeError: [
        (lambda: ff.pmean([0.5]), "x must be a tensor of truth values, not list"),
        (lambda: ff.backend_for(0.5), "x must be a tensor of truth values, not float"),
        (lambda: ff.and_prod(X, "0.5"), "y must be a tensor of truth values, not str"),
        (lambda: ops.NotStandard()(None), "x must be a tensor of truth values, not NoneType"),
        (lambda: ops.AggregMin()([0.5]), "xs must be a tensor of truth values, not list"),
        (lambda: ops.check_values(0.5), "each argument must be a tensor of truth values"),
        (lambda: ff.pmean(X.to_sparse()), "x must be a dense tensor"),
        (lambda: ff.pmean(X.cfloat()), "float16 or bfloat16, not torch.complex64"),
        (lambda: ff.and_prod(X, X.to(torch.float8_e5m2)), "bfloat16, not torch.float8_e5m2"),
        (lambda: ff.pmean(X, "2"), "p must be a number or a tensor, not str"),
        (lambda: ff.pmean(X, None), "p must be a number or a tensor, not NoneType"),
        (lambda: ff.pmean(X, True), "p must be a number or a tensor, not bool"),
        (lambda: ff.pmean(X, eps=HALF), "eps must be a number, not Tensor"),
        (lambda: ff.pmean(X, dim=1.0), "dim must be None, an int, or a tuple or list of ints"),
        (lambda: ff.pmean(X, dim=(0, True)), "tuple or list of ints, not (0, True)"),
        (lambda: ops.SatAgg(ff.pmean), "agg_op must be an AggregationOperator, not function"),
        (lambda: ops.SatAgg()(HALF, 0.5), "tensors and LTNObjects, but got ['Tensor', 'float']"),
    ],
    ValueError: [
        (lambda: ff.pmean(X, X[0]), "p must be one real number, not torch.float32 of shape (3,)"),
        (lambda: ff.pmean(X, torch.tensor(2j)), "p must be one real number, not torch.complex64"),
        (lambda: ff.pmean(X, eps=1), "eps must lie in [0, 1), but it is 1"),
        (lambda: ff.and_prod(X, X, eps=-0.1), "eps must lie in [0, 1), but it is -0.1"),
        (lambda: ff.and_prod(X, X, eps=math.nan), "eps must lie in [0, 1), but it is nan"),
        (lambda: ff.and_prod(X, X.to("meta")), "x is on cpu but y is on meta"),
        (lambda: ff.pmean(X, mask=X), "mask must be a dense bool tensor, not torch.float32"),
        (lambda: ff.pmean(X, mask=[True]), "mask must be a dense bool tensor, not list"),
        (lambda: ff.pmean(X, mask=MASK.to_sparse()), "not torch.bool, torch.sparse_coo"),
        (lambda: ff.pmean(X, mask=MASK.T), "a mask of shape (3, 2) does not broadcast to (2, 3)"),
        (lambda: ff.pmean(X, mask=MASK[None]), "shape (1, 2, 3) does not broadcast to (2, 3)"),
        (lambda: ff.pmean(X[:1], mask=MASK), "shape (2, 3) does not broadcast to (1, 3)"),
        (lambda: ff.pmean(X, mask=MASK.to("meta")), "mask is on meta but the truth values are on"),
        (lambda: ops.SatAgg()(), "SatAgg takes one or more scalars, but got the shapes []"),
        (lambda: ops.SatAgg()(HALF, HALF * 3), "must lie in [0, 1], but they run from 0.5 to 1.5"),
        (lambda: ops.check_values(X, X * math.nan), "must lie in [0, 1], but there is a NaN"),
    ],
    IndexError: [
        (lambda: ff.pmean(X, dim=2), "dim 2 is out of range: expected -2 to 1"),
        (lambda: ff.pmean(HALF, dim=1), "dim 1 is out of range: expected -1 to 0"),
    ],
    RuntimeError: [
        (lambda: ff.pmean(X, dim=(1, -1)), "dim 1 appears multiple times"),
        (lambda: ff.and_prod(X, X.T), "shapes (2, 3) and (3, 2) do not broadcast"),
    ],
}


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [pytest.param(error, *row, id=row[1]) for error, rows in REFUSALS.items() for row in rows],
)
def test_refusal(error, call, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize("name", ["Min", "Max", "Mean", "PMean", "PMeanError"])
def test_classes_want_a_bool_mask_of_the_inputs_shape(name):
    op = getattr(ops, f"Aggreg{name}")()
    with pytest.raises(ValueError, match=re.escape("mask has shape (3,) but xs has shape (2, 3)")):
        op(X, mask=MASK[0])
    with pytest.raises(ValueError, match="mask must be a dense bool tensor"):
        op(X, mask=MASK.byte())
    assert op(X.to("meta"), 1, mask=MASK.to("meta")).shape == (2,)


@pytest.mark.parametrize("bad", [-0.5, 1.5, math.nan])
@pytest.mark.parametrize(
    "op", [*MEANS, *CONNECTIVES, ops.NotStandard(), ops.AndLuk(), ops.AggregMin()], ids=label
)
def test_range_is_checked_only_under_anomaly_detection(op, bad):
    good, x = torch.tensor([0.0, 1.0]), torch.tensor([0.5, bad])
    binary = op in CONNECTIVES or isinstance(op, ops.BinaryConnectiveOperator)
    for arguments in [(x, good), (good, x)] if binary else [(x,)]:
        op(*arguments)
        with torch.autograd.set_detect_anomaly(True):
            op(*[good] * len(arguments))
            with pytest.raises(ValueError, match=re.escape("truth values must lie in [0, 1]")):
                op(*arguments)


def test_other_kinds_of_number_are_accepted():
    numpy = pytest.importorskip("numpy")
    x = torch.rand(2, 3)
    for p in (numpy.float32(2.5), numpy.float64(2.5), Fraction(5, 2)):
        assert torch.equal(ff.pmean(x, p, numpy.int64(1)), ff.pmean(x, 2.5, 1))
