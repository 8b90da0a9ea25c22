"""A device with no kernels and no float64, such as MPS. Torch's lazy device stands in for it."""

import warnings

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import blocks
from tests.support.backends import forget_choices


@pytest.fixture(scope="module")
def device():
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy", 0)


class Watcher(torch.overrides.TorchFunctionMode):
    """Sees the tensors that are made, without changing the route as a dispatch mode would."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.largest, self.launches = set(), 0, set()

    def watching(self, launch):
        def watched(*arguments):
            self.launches.add(launch.__name__)
            with self:
                launch(*arguments)

        return watched

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and result.device.type == "lazy":
            self.dtypes.add(result.dtype)
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    "p", [2, 0.05, float("inf"), torch.tensor(2.5, requires_grad=True)], ids=str
)
def test_blocks_one_warning_and_no_float64(device, p, monkeypatch):
    monkeypatch.setattr(blocks, "_DEVICE_VALUES", 1)
    forget_choices()
    seen = Watcher()

    for name in ("_reduce", "_sum"):  # autograd switches the mode off around backward
        monkeypatch.setattr(blocks, name, seen.watching(getattr(blocks, name)))

    def outcome(a, b):
        inputs = a.requires_grad_(), b.requires_grad_()
        first, second = ff.atom(a, "x"), ff.atom(b, "y")
        value = ff.forall("x y", first.implies(second) & second.implies(first), p).value
        return [t.cpu() for t in (value, *torch.autograd.grad(value + ff.pmean(a, p), inputs))]

    a, b = torch.rand(100), torch.rand(90)
    with warnings.catch_warnings(record=True) as caught, seen:
        warnings.simplefilter("always")
        found = outcome(a.to(device), b.to(device))
    (warning,) = caught
    assert "slower reference back end on lazy:0" in str(warning.message)
    assert seen.launches == {"_reduce", "_sum"}
    assert seen.dtypes <= {torch.float32, torch.bool, torch.int64}
    assert 100 < seen.largest < 100 * 90 / 2
    torch.testing.assert_close(found, outcome(a, b), rtol=1e-4, atol=1e-6)
    forget_choices()
