"""By default a model runs once for each call, on ordinary tensors with all the rows."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastfuzzy as ff
from tests.support import model_parts
from tests.support.both_ways import assert_alike, assert_same, both_ways
from tests.support.model_parts import part, through

ltn = pytest.importorskip("ltn")

# So many that sparing rows would pay.
INDIVIDUALS = 2000


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(3, 64), []
        self.register_buffer("last", torch.zeros(1))

    def forward(self, x, label):
        self.seen.append((type(x), len(x)))
        self.kept = self.layer(x).sigmoid()
        self.touch(self.kept)
        return self.kept.gather(1, label)

    def touch(self, h):
        pass


class Clamping(Base):
    def touch(self, h):
        h.data.clamp_(0.4, 0.6)


class Storing(Base):
    def touch(self, h):
        self.last.data = h


class Failing(Base):
    def touch(self, h):
        raise ZeroDivisionError("the model's own")


def truths_of(model):
    x, d = ltn.Variable("x", torch.randn(INDIVIDUALS, 3)), ltn.Variable("d", torch.arange(4))
    return ltn.Predicate(model)(x, d).value


@pytest.mark.parametrize("kind", [Clamping, Storing])
def test_a_subclass_may_use_data(kind):
    def program():
        value = truths_of(model := kind())
        assert model.seen == [(torch.Tensor, 4 * INDIVIDUALS)]
        return value, torch.autograd.grad(value.mean(), model.layer.weight), model.last + 0

    assert_same(program)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_an_encoder_with_padding(mode):
    def program():
        x = ltn.Variable("x", model_parts.padded_texts().repeat(20, 1))
        predicate = ltn.Predicate(model_parts.PooledEncoder().eval())
        with mode():
            return predicate(x, ltn.Variable("d", torch.arange(4))).value

    assert_same(program)


def test_a_model_that_raises_runs_once():
    model = Failing()
    with ff.patch_ltn(), pytest.raises(ZeroDivisionError, match="the model's own"):
        truths_of(model)
    assert model.seen == [(torch.Tensor, 4 * INDIVIDUALS)]


def test_a_kept_activation_is_an_ordinary_tensor():
    model = Base()
    with ff.patch_ltn():
        truths_of(model)
    assert type(nn.Parameter(model.kept)) is nn.Parameter
    assert model.kept.shape == (4 * INDIVIDUALS, 64)


@pytest.mark.parametrize(
    "make_part",
    [nn.Dropout, part(model_parts.with_a_late_hook), part(model_parts.with_its_derivative)],
)
def test_each_row_has_its_own_mask_and_gradient(make_part):
    assert_same(through(make_part, INDIVIDUALS))


@pytest.mark.parametrize("kind", [ltn.Predicate, ltn.Function])
@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (lambda x, y: x[:, 0] + 1, "xy"),
        (lambda x, y: x[:, 0] * torch.nan, "xy"),
        (lambda x, y: x, "xy"),
        (lambda x, y: x[:3, 0], "xy"),
        (lambda x, y: x @ y, "xy"),
        (lambda x, y: x[:, 0] > y[:, 1], "xy"),
        (lambda x, y: (x * y).double().mean(1), "xc"),
        (lambda x, y: (x * y).mean(1), "cc"),
        (lambda x, y: (x * y).mean(1), "xe"),
        (lambda x, y: (x * y).mean(1), "xo"),
        (lambda x, y: (x * y).mean(1), "xt"),
        (lambda x, y: x[:, 0] * y, "xs"),
        (lambda x, y: x[:, 0] * y, "xv"),
        (lambda: torch.tensor(0.5), ""),
    ],
)
def test_odd_calls_end_as_in_ltntorch(kind, model, arguments):
    def program():
        terms = {
            "x": ltn.Variable("x", torch.rand(4, 2)),
            "y": ltn.Variable("y", torch.rand(5, 2)),
            "c": ltn.Constant(torch.rand(2)),
            "s": ltn.Constant(torch.tensor(0.5)),
            "v": ltn.Variable("v", torch.rand(3), add_batch_dim=False),
            "e": ltn.Variable("empty", torch.rand(0, 2)),
            "o": ltn.Variable("x", torch.rand(1, 2)),  # the same name, with another size
            "t": torch.rand(4, 2),
        }
        try:
            result = kind(func=model)(*[terms[name] for name in arguments])
        except Exception as error:
            return type(error), torch.zeros(())
        return result.free_vars, result.value

    (plain_ending, plain), (ending, patched) = both_ways(program)
    assert ending == plain_ending
    assert_alike(patched, plain, equal_nan=True)


@pytest.mark.parametrize("second", ["one individual", "two individuals", "a constant", "nothing"])
@pytest.mark.parametrize("first", ["a variable", "a constant"])
def test_arguments_have_ltntorchs_strides(first, second):
    def program():
        data, seen = torch.rand(4, 3, 5).permute(2, 1, 0), []
        x = ltn.Variable("x", data) if first == "a variable" else ltn.Constant(data)
        others = {
            "one individual": [ltn.Variable("y", torch.rand(1, 2))],
            "two individuals": [ltn.Variable("y", torch.rand(2, 2))],
            "a constant": [ltn.Constant(torch.rand(2))],
            "nothing": [],
        }
        ltn.Function(func=lambda v, *_: seen.append(v) or v)(x, *others[second])
        return functional.dropout(seen[0]), seen[0].is_contiguous()

    assert_same(program)
