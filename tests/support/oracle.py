"""The operators' definitions in float64, sharing no code with the package, and the tolerances."""

import math

import torch

import fastfuzzy as ff

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
MEANS = [ff.pmean, ff.pmean_error]
CONNECTIVES = [
    ff.and_prod,
    ff.or_prob_sum,
    ff.implies_reichenbach,
    ff.implies_goguen,
    ff.equiv_prod,
]


def label(value):
    """A readable test id for a function or a dtype."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return getattr(value, "__name__", None)


def wide(values):
    return torch.as_tensor(values, dtype=torch.float64).detach().cpu()


def exact_mean(op, x, p, dim, mask, eps, incoming):
    """The value, with the reduced axes kept, and the gradient. Works on logarithms."""
    u = wide(x)
    u = 1 - u if op is ff.pmean_error else u
    t = u + eps * (1 - u)
    dims = tuple(range(x.dim())) if dim in (None, (), []) else dim
    counted = (torch.tensor(True) if mask is None else mask.cpu()).expand(x.shape)
    n = counted.sum(dims, keepdim=True).double()
    logs = torch.where(counted, p * t.log(), -math.inf)
    root = ((logs.logsumexp(dims, keepdim=True) - n.log()) / p).exp()
    slopes = (1 - eps) * (t / root) ** (p - 1) / n
    gradient = torch.where(counted, wide(incoming).reshape(root.shape) * slopes, 0.0)
    return 1 - root if op is ff.pmean_error else root, gradient


def exact_connective(op, u, v, eps):
    a, b = (1 - eps) * u + eps, (1 - eps) * v + eps
    c, d = (1 - eps) * u, (1 - eps) * v
    if op is ff.and_prod:
        return a * b
    if op is ff.or_prob_sum:
        return c + d - c * d
    if op is ff.implies_reichenbach:
        return 1 - a + a * d
    if op is ff.implies_goguen:
        return torch.where(a <= v, 1.0, v / torch.where(a <= v, 1.0, a))
    return exact_connective(ff.and_prod, 1 - a + a * d, 1 - b + b * c, eps)


def _assert_within(backend, actual, expected, allowed):
    expected = wide(expected).expand(actual.shape)
    if actual.element_size() == 2:
        info = torch.finfo(actual.dtype)
        # Triton's interpreter truncates to bfloat16, where a GPU rounds.
        truncates = backend.interpreted and backend.name == "triton"
        ulps = 1.0 if truncates and actual.dtype == torch.bfloat16 else 0.5
        binade = expected.abs().clamp_min(info.smallest_normal).log2().floor().exp2()
        allowed = allowed + ulps * info.eps * binade
    actual = wide(actual)
    assert torch.equal(actual.isnan(), expected.isnan()), f"NaNs differ: {actual} vs {expected}"
    wrong = (actual - expected).abs() > allowed
    assert not wrong.any(), f"{actual[wrong][:3].tolist()} for {expected[wrong][:3].tolist()}"


def assert_value(backend, actual, expected):
    _assert_within(backend, actual, expected, 1e-12 if actual.dtype == torch.float64 else 1e-6)


def assert_gradient(backend, actual, expected, p=1):
    share = 1e-10 if actual.dtype == torch.float64 else 1e-5 if abs(p) <= 20 else 2e-4
    largest = wide(expected).abs().max()
    assert largest.isfinite(), "the tolerance would let anything pass"
    _assert_within(backend, actual, expected, share * largest)


def assert_digits(actual, expected, within):
    """For a figure that is known to a few digits only."""
    expected = wide(expected).expand(actual.shape)
    torch.testing.assert_close(wide(actual), expected, rtol=0, atol=within)


def random_like(tensor):
    return (torch.rand(tensor.shape) + 0.5).to(tensor.device, tensor.dtype)


def check_mean(
    backend, op, x, p=2, dim=None, keepdim=False, mask=None, eps=1e-4, incoming=random_like
):
    """Compares the value and the gradient with the definition. `incoming` is given the result."""
    x = x.detach().requires_grad_()
    result = op(x, p, dim, keepdim, mask=mask, stable=eps > 0, eps=eps or 1e-4)
    weights = incoming(result)
    (gradient,) = torch.autograd.grad(result, x, weights)
    value, slopes = exact_mean(op, x, p, dim, mask, eps, weights)
    assert result.shape == torch.empty(x.shape, device="meta").sum(dim, keepdim).shape
    assert (result.dtype, result.device) == (x.dtype, x.device)
    assert_value(backend, result, value.reshape(result.shape))
    assert_gradient(backend, gradient, slopes, p)
    if mask is not None:
        assert not gradient.masked_select(~mask).any()


def check_connective(backend, op, x, y, eps=1e-4, incoming=random_like, wanted=(True, True)):
    inputs = [t.detach().requires_grad_(w) for t, w in zip((x, y), wanted, strict=True)]
    exact = [wide(t).requires_grad_() for t in inputs]
    result = op(*inputs, stable=eps > 0, eps=eps or 1e-4)
    expected = exact_connective(op, *exact, eps)
    assert (result.shape, result.dtype, result.device) == (expected.shape, x.dtype, x.device)
    assert_value(backend, result, expected)
    weights = incoming(result)
    result.backward(weights)
    expected.backward(wide(weights))
    for tensor, twin in zip(inputs, exact, strict=True):
        if tensor.requires_grad:
            assert_gradient(backend, tensor.grad, twin.grad)


def uniform(backend, *shape, dtype=torch.float32, low=0.0, high=1.0):
    return backend.tensor(low + (high - low) * torch.rand(shape, dtype=torch.float64), dtype)


def random_mask(backend, *shape):
    return (torch.rand(shape) < 0.7).to(backend.device)
