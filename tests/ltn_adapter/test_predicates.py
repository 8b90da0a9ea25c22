"""A patched predicate computes repeated rows once, and nothing but the time can tell."""

import copy
import ctypes
import functools
import io
import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fastfuzzy as ff
from tests.support.both_ways import assert_alike, assert_same, both_ways, by_layer

ltn = pytest.importorskip("ltn")
from fastfuzzy._ltn import repeated, rowwise, sparing  # noqa: E402

ops = ltn.fuzzy_ops
WIDTH = 8


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))
    sparing._break_even.clear()


@pytest.fixture
def _at_any_size(monkeypatch):
    """And as if all the model's code were out of sight, so that no fault can hide behind that."""
    monkeypatch.setattr(sparing, "CALL_COST", 0)
    monkeypatch.setattr(sparing, "FUNCTION_COST", 0)
    monkeypatch.setattr(sparing.inspection, "needs_all_rows", lambda model: False)


def rows_seen(operator, program):
    """By each call of one of torch's operators, in a patched program."""
    with ff.patch_ltn(), torch.profiler.profile(record_shapes=True) as profile:
        program()
    calls = [event for event in profile.events() if event.name == f"aten::{operator}"]
    return [call.input_shapes[0][0] for call in calls]


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Exponential(torch.autograd.Function):
    """It is made of row-wise functions, saves its result, and has a gradient of its own."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.clamp(max=1).exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient.square() * ctx.saved_tensors[0]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


class Part(nn.Module):
    """A function of a batch and of a linear layer."""

    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.function(x, self.layer)


def write_through_a_view(x, layer):
    y = layer(x)
    half = y[:, :4]
    y.view(-1, 2, 4)[1::2, 0].mul_(3)
    return y + torch.cat([half, half], 1)


def write_by_index(x, layer):
    y = layer(x)
    flat = y.flatten(1)
    y[0] = 1
    return flat.tanh()


def write_through_numpy(x, layer):
    y = layer(x)
    y.detach().numpy()[-1] = 0
    return y.sin()


def write_after_idle_dropout(x, layer):
    y = layer(x)
    functional.dropout1d(y, training=False).mul_(3)
    return y


def residual(x, layer):
    y = layer(x)
    y += x
    return y


def with_a_hook(x, layer):
    y = layer(x)
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient.clamp(min=0))
    return y.tanh()


def with_a_late_hook(x, layer):
    y = layer(x)
    z = y.tanh()
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient.clamp(min=0))
    return z


def with_its_derivative(x, layer):
    if not x.requires_grad:
        return x
    y = layer(x).tanh()
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def from_raw_memory(x, _):
    """As an extension's kernel would."""
    dense = x.contiguous()
    copied = torch.empty(dense.shape, dtype=dense.dtype)
    ctypes.memmove(copied.data_ptr(), dense.data_ptr(), dense.nbytes)
    return x * copied.cos()


def hooked_layer():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.register_forward_hook(lambda module, inputs, output: output - output[0])
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(0))
    return layer


def convolution():
    return nn.Sequential(
        nn.Unflatten(1, (2, 2, 2)),
        nn.Conv2d(2, 2, 3, padding=2),
        nn.BatchNorm2d(2, momentum=None),
        nn.MaxPool2d(2),
        nn.Flatten(),
    )


def plain_script(x):
    return x.roll(1, 0) * x


ROW_WISE = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH, momentum=0.5).eval(),
    lambda: nn.BatchNorm1d(WIDTH, track_running_stats=False),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.Dropout().eval(),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ELU(inplace=True)),
    nn.GELU,
    nn.PReLU,
    lambda: nn.Softmax(-1),
    convolution,
    *[
        functools.partial(Part, function)
        for function in (
            residual,
            lambda x, layer: x @ layer.weight - x.mean(1, keepdim=True),
            lambda x, layer: torch.where(x > 0, x, layer(x)),
            lambda x, layer: torch.stack([x[:, 0], x[..., 3]] * 4, dim=1) * layer.bias,
            lambda x, layer: x.view(len(x), 2, 4).transpose(1, 2).cumsum(1).reshape(-1, WIDTH),
        )
    ],
]
OTHERS = [
    nn.Dropout,
    nn.RReLU,
    lambda: nn.Softmax(0),
    hooked_layer,
    lambda: torch.jit.trace(nn.Linear(WIDTH, WIDTH), torch.ones(1, WIDTH)),
    *[
        functools.partial(Part, function)
        for function in (
            write_through_a_view,
            write_by_index,
            write_after_idle_dropout,
            write_through_numpy,
            with_a_hook,
            with_a_late_hook,
            with_its_derivative,
            from_raw_memory,
            lambda x, layer: x + torch.randn_like(x),
            lambda x, layer: functional.dropout(x.unflatten(1, (2, 4)).transpose(1, 2) * 2).flatten(
                1
            ),
            lambda x, layer: x - x.mean(0),
            lambda x, layer: x / (1 + x.norm()),
            lambda x, layer: x.cumsum(-2) / len(x),
            lambda x, layer: x[torch.randperm(len(x))],
            lambda x, layer: x.reshape(WIDTH, -1).softmax(1).view(-1, WIDTH),
            lambda x, layer: x * torch.linspace(0, 1, len(x))[:, None],
            lambda x, layer: (x @ x.T).softmax(1) @ x,
            lambda x, layer: x + layer(x.detach()),
            lambda x, layer: x + torch.no_grad()(layer)(x),
            lambda x, layer: x * x.tolist()[-1][0],
            lambda x, layer: Reversal.apply(x).tanh(),
            lambda x, layer: layer(Exponential.apply(x)),
            lambda x, layer: Doubling.apply(layer(x)).tanh(),
            lambda x, layer: checkpoint(layer, x, use_reentrant=False) + x.flip(0),
            lambda x, layer: checkpoint(lambda y: layer(y).tanh(), layer(x), use_reentrant=False),
            lambda x, layer: checkpoint(lambda y: layer(y).tanh(), layer(x), use_reentrant=True),
            lambda x, layer: torch.jit.script(plain_script)(x),
            lambda x, layer: torch.func.vmap(layer)(x),
        )
    ],
]


class Network(nn.Module):
    """A stack of parts for each argument, and one for what they give together."""

    def __init__(self, rng, arguments, parts):
        super().__init__()
        stacks = [
            nn.Sequential(
                nn.Linear(3, WIDTH), *[rng.choice(parts)() for _ in range(rng.randrange(4))]
            )
            for _ in range(arguments)
        ]
        self.stacks = nn.ModuleList(stacks)
        self.head = nn.Sequential(*[rng.choice(parts)() for _ in range(rng.randrange(3))])
        self.join = rng.choice(
            [sum, lambda xs: functools.reduce(torch.mul, xs), lambda xs: torch.cat(xs, 1)[:, -8:]]
        )
        self.changes_its_arguments = rng.random() < 0.2
        self.double()

    def forward(self, *arguments):
        if self.changes_its_arguments:
            arguments = [x.mul_(0.5) for x in arguments]
        features = [stack(x.double()) for stack, x in zip(self.stacks, arguments, strict=True)]
        return self.head(self.join(features)).mean(1).sigmoid()


def outcome(seed, parts):
    """Two steps' values, gradients and statistics, the arguments, and the next random number."""
    rng = random.Random(seed)
    sizes = {"x": 5, "w": 5, "y": rng.choice([1, 4]), "z": 3}
    data = {name: torch.randn(size, 3, requires_grad=True) for name, size in sizes.items()}
    constant = ltn.Constant(torch.randn(3), trainable=True)
    names = [rng.choice("xz"), *rng.choices("xwyzcf", k=rng.randint(1, 2))]
    rng.shuffle(names)
    predicate = ltn.Predicate(Network(rng, len(names), parts))
    function = ltn.Function(func=lambda a, b: a * b.sin())
    found = []
    for _ in range(2):
        terms = {name: ltn.Variable(name, values) for name, values in data.items()}
        if rng.random() < 0.3:
            ltn.diag(terms["x"], terms["w"])
        arguments = [
            function(terms["z"], terms["x"]) if name == "f" else terms.get(name, constant)
            for name in names
        ]
        result = predicate(*arguments)
        (result.value * torch.rand(result.shape())).sum().backward()
        found += [result.value, torch.tensor([ord(name[0]) for name in result.free_vars])]
    leaves = [*data.values(), constant.value, *predicate.parameters()]
    gradients = [torch.zeros(()) if leaf.grad is None else leaf.grad for leaf in leaves]
    return found, gradients, leaves, [*predicate.buffers()], torch.rand(1)


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("seed", range(200))
def test_random_networks(seed):
    plain, patched = both_ways(lambda: outcome(seed, ROW_WISE + OTHERS), seed)
    # Where a normalisation removes a leaf's effect, its gradient is terms near 1 that cancel.
    assert_alike(patched, plain, terms=1, rtol=1e-4, atol=1e-5)


def through(part):
    """A program that gives each of 5 individuals to the part 4 times."""

    def program():
        network = nn.Sequential(nn.Linear(3, WIDTH), part(), nn.Linear(WIDTH, 4))
        predicate = ltn.Predicate(func=lambda x, d: network(x).softmax(1).gather(1, d))
        x, d = ltn.Variable("x", torch.randn(5, 3)), ltn.Variable("d", torch.arange(4))
        value = predicate(x, d).value
        (value * torch.rand(5, 4)).sum().backward()
        gradients = by_layer(network, [leaf.grad for leaf in network.parameters()])
        return value, gradients, [*network.buffers()], torch.rand(1)

    return program


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("part", ROW_WISE + OTHERS)
def test_each_part(part):
    assert_same(through(part))


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("part", ROW_WISE[:-1])
def test_row_wise_parts_run_on_the_distinct_rows(part):
    assert set(rows_seen("linear", through(part))) == {5}


@pytest.mark.parametrize(
    ("images", "width", "rows"), [(32, 1024, 32), (32, 16, 320), (4, 1024, 40), (3000, 16, 3000)]
)
def test_rows_are_spared_only_where_it_pays(images, width, rows):
    network = nn.Sequential(nn.Linear(2, width), nn.Linear(width, 10))
    digit = ltn.Predicate(func=lambda x, d: network(x).softmax(1).gather(1, d))
    x, d = ltn.Variable("x", torch.rand(images, 2)), ltn.Variable("d", torch.arange(10))
    assert rows_seen("linear", lambda: digit(x, d))[-1] == rows


@pytest.mark.usefixtures("_at_any_size")
def test_a_model_that_joins_its_arguments_at_once_is_followed_only_once():
    kinds = []

    def model(*arguments):
        kinds.append(type(arguments[0]))
        return torch.cat(arguments, 1).mean(1)

    x, y = (ltn.Variable(name, torch.rand(4, 2)) for name in "xy")
    with ff.patch_ltn():
        predicate = ltn.Predicate(func=model)
        assert torch.equal(predicate(x, y).value, predicate(x, y).value)
    assert kinds == [repeated.Repeated, torch.Tensor]


@pytest.mark.usefixtures("_at_any_size")
def test_a_guard_computes_on_the_variables_that_it_has_met():
    a, b, c = (ltn.Variable(name, torch.arange(20)) for name in "abc")
    exists, body = ltn.Quantifier(ops.AggregPMean(), "e"), ltn.LTNObject(torch.rand(20), ["a"])

    def program():
        return exists([a, b], body, [a, b, c], lambda *v: 2 * v[0].value + v[1].value == v[2].value)

    assert rows_seen("mul", program)[0] == 20
    assert_same(lambda: program().value)


def samples(func):
    """Calls of a function that it may or may not accept, on tensors with 12 rows."""
    tails = [(), (0,), (1,), (-1,), (-2,), (2,), ((1, 2),), ([0, 1],), ((3,),), ((3, 3),)]
    tails += [(2, 0), (2, 1), (1, 2), (0, 1), (12, -1), (-1, 3), (0.5, True), (torch.float64,)]
    plain = [
        torch.rand(shape) for shape in [(3,), (3, 3), (12, 3), (12, 12), (2, 3, 3), (2, 12, 3)]
    ]
    for rank in (1, 2, 3):
        for arguments in (*tails, *[(tensor,) for tensor in plain]):
            yield rank, lambda x, y, rest=arguments: func(x, *rest)
        yield rank, lambda x, y: func(x, y)
        yield rank, lambda x, y: func(x, y[..., None])
        yield rank, lambda x, y: func(x > 0.5, y > 0.5)
        yield rank, lambda x, y: func(x > 0.5, x, y)
        for dim in (0, 1, -1, -2):
            yield rank, lambda x, y, dim=dim: func([x, y], dim)
            yield rank, lambda x, y, dim=dim: func(x, dim, (3 * y).long())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("_at_any_size")
def test_every_listed_function_gives_what_it_gives_on_all_the_rows():
    from fastfuzzy._ltn.hollow import Tiling

    tilings, compared = [Tiling((2, 3, 2), (2, 1, 1)), Tiling((2, 3, 2), (1, 3, 1))], 0
    for func in rowwise.RULES:
        for rank, call in samples(func):
            distinct = [torch.rand(count, *[3] * (rank - 1)) for count in (2, 3)]
            try:
                torch.default_generator.manual_seed(0)
                expected = call(*map(Tiling.tiled, tilings, distinct))
            except Exception:
                continue
            torch.default_generator.manual_seed(0)
            with repeated.following():
                found = repeated.written_out(call(*map(repeated.repeating, distinct, tilings)))
            if isinstance(expected, torch.Tensor):
                torch.testing.assert_close(found, expected, equal_nan=True, msg=str(func))
                compared += 1
    assert compared > 3000


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")],
    ids=["no_grad", "inference_mode", "autocast"],
)
@pytest.mark.parametrize("last", [nn.Identity, nn.Dropout])
def test_modes(mode, last):
    def program():
        network = nn.Sequential(nn.Linear(3, WIDTH), convolution(), nn.ReLU(True), last())
        predicate = ltn.Predicate(func=lambda x, y: (network(x).sum(1) * y[:, 0]).sigmoid())
        x, y = (ltn.Variable(name, torch.randn(5, 3)) for name in "xy")
        with mode():
            return predicate(x, y).value

    assert_same(program)


@pytest.mark.usefixtures("_at_any_size")
def test_second_derivatives():
    def program():
        network = nn.Sequential(nn.Linear(3, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout())
        predicate = ltn.Predicate(func=lambda x, y: (network(x).sum(1) * y[:, 0]).sigmoid())
        data = torch.randn(5, 3, requires_grad=True)
        value = predicate(ltn.Variable("x", data), ltn.Variable("y", data)).value
        (gradient,) = torch.autograd.grad(value.sum(), data, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [data, network[0].weight])

    assert_same(program, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kind", ["module", "method", "function"])
def test_compiled_models_run_their_graphs_on_all_the_rows(kind, fullgraph):
    shapes = []

    def backend(graph, _):
        return lambda *tensors: shapes.extend(t.shape for t in tensors) or graph(*tensors)

    def part():
        torch.compiler.reset()
        layer, options = nn.Linear(WIDTH, WIDTH), {"backend": backend, "fullgraph": fullgraph}
        if kind == "module":
            return torch.compile(layer, **options)
        if kind == "method":
            layer = nn.Sequential(Part(lambda x, inner: inner(x)))
            layer[0].compile(**options)
            return layer
        return Part(torch.compile(lambda x, layer: layer(x.view(-1, WIDTH) * 2), **options))

    assert_same(through(part))
    assert shapes.count((20, WIDTH)) == 2


@pytest.mark.usefixtures("_at_any_size")
def test_a_tensor_that_the_model_keeps_behaves_as_any_other():
    def program():
        kept, layer = [], nn.Linear(3, 2)

        def model(x, y):
            kept.extend([x, layer(x)])
            return (kept[-1].sum(1) * y[:, 0]).sigmoid()

        x, y = (ltn.Variable(name, torch.randn(4, 3)) for name in "xy")
        value = ltn.Predicate(func=model)(x, y).value
        x.value.zero_()
        inputs, hidden = kept
        torch.save(inputs, file := io.BytesIO())
        file.seek(0)
        copies = torch.load(file), copy.deepcopy(inputs), torch.from_numpy(inputs.numpy())
        assert repr(inputs) == repr(copies[0])
        return copies, torch.autograd.grad(value.sum() + hidden.square().sum(), layer.weight)

    assert_same(program)


@pytest.mark.usefixtures("_at_any_size")
def test_asking_later_for_the_gradient_of_each_row_names_the_remedy():
    kept, layer = [], nn.Linear(3, 1)
    predicate = ltn.Predicate(func=lambda x, y: (kept.append(layer(x)) or kept[0]).sigmoid())
    with ff.patch_ltn():
        value = predicate(*[ltn.Variable(name, torch.randn(4, 3)) for name in "xy"]).value
    for ask in (kept[0].retain_grad, lambda: torch.autograd.grad(value.sum(), kept)):
        with pytest.raises(RuntimeError, match="predicates=False"):
            ask()


@pytest.mark.usefixtures("_at_any_size")
def test_a_model_that_needs_all_its_rows_is_tried_without_them_once():
    calls = []

    def program():
        random.seed(0), numpy.random.seed(0), calls.clear()
        parts = {"norm": nn.BatchNorm1d(3), "layer": nn.utils.spectral_norm(nn.Linear(3, 3))}

        def model(x, y):
            calls.append(None)
            z = functional.dropout(parts["norm"](parts["layer"](y)))
            noise = random.random() + numpy.random.rand()
            return (with_its_derivative(x, torch.sin) * z * noise).sum(1).sigmoid()

        x, y = (ltn.Variable(name, torch.randn(4, 3, requires_grad=True)) for name in "xy")
        values = [ltn.Predicate(func=model)(x, y).value for _ in range(3)]
        return values, [part.state_dict() for part in parts.values()]

    assert_same(program)
    assert len(calls) == 4


@pytest.mark.usefixtures("_at_any_size")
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


def clamp_unseen(h):
    h.data.clamp_(0.4, 0.6)
    return h


def hook_the_node(h):
    squared = h.square()
    h.grad_fn.register_prehook(lambda gradients: (3 * gradients[0],))
    return squared


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1))

    def forward(self, h):
        self.remember(h)
        return h * self.last

    def remember(self, h):
        self.last.data = h


@pytest.mark.parametrize(
    "part",
    [
        lambda: Part(lambda x, layer: clamp_unseen(layer(x).sigmoid())),
        lambda: Part(lambda x, layer: hook_the_node(layer(x))),
        Remembering,
        nn.LazyBatchNorm1d,
    ],
)
def test_models_that_are_seen_to_need_all_their_rows(monkeypatch, part):
    monkeypatch.setattr(sparing, "CALL_COST", 0)
    monkeypatch.setattr(sparing, "FUNCTION_COST", 0)
    assert_same(through(part))
    assert set(rows_seen("linear", through(part))) == {20}
    assert set(rows_seen("linear", through(nn.Tanh))) == {5}


def test_many_small_functions_are_followed_only_once():
    cell, kinds = nn.Linear(4, 4), []

    def model(sequence, label):
        kinds.append(type(sequence))
        state = sequence[:, 0]
        for step in range(1, 100):
            state = cell(state + sequence[:, step]).tanh()
        return state.softmax(1).gather(1, label)

    x, d = ltn.Variable("x", torch.rand(160, 100, 4)), ltn.Variable("d", torch.arange(3))
    with ff.patch_ltn():
        torch.testing.assert_close(*[ltn.Predicate(func=model)(x, d).value for _ in range(2)])
    assert kinds == [repeated.Repeated, torch.Tensor]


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


@pytest.mark.usefixtures("_at_any_size")
def test_batched_gradients():
    def program():
        network = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
        predicate = ltn.Predicate(func=lambda x, y: (network(x).sum(1) * y[:, 0]).sigmoid())
        value = predicate(*[ltn.Variable(name, torch.randn(4, 3)) for name in "xy"]).value
        return torch.autograd.grad(
            value, network[0].weight, torch.rand(2, 4, 4), is_grads_batched=True
        )

    assert_same(program)
