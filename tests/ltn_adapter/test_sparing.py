"""With `rowwise=True` a model's layers see each distinct row once, and give LTNtorch's numbers."""

import contextlib
import copy
import functools
import io
import random
import threading

import pytest
import torch
from torch import nn

import fastfuzzy as ff
from tests.support import model_parts
from tests.support.both_ways import assert_alike, by_layer
from tests.support.model_parts import SPARED, UNSPARED, WIDTH, convolution, part, through

ltn = pytest.importorskip("ltn")
from fastfuzzy._ltn.rows import hollow, row_rules, sparing  # noqa: E402
from fastfuzzy._ltn.rows.hollow import Tiling  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*nested tensors")
LEAST_WORK = sparing._LEAST_WORK


@pytest.fixture(autouse=True)
def _on_the_cpu_at_any_size(monkeypatch):
    monkeypatch.setattr(ltn, "device", torch.device("cpu"))
    monkeypatch.setattr(sparing, "_LEAST_WORK", 1)


@contextlib.contextmanager
def rowwise():
    with ff.patch_ltn(rowwise=False), ff.patch_ltn(rowwise=True):
        yield


@contextlib.contextmanager
def noting_rows():
    """The number of rows that each linear layer's kernel gets."""
    rows = []
    with torch.profiler.profile(record_shapes=True) as profile:
        yield rows
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    rows += [event.input_shapes[0][0] for event in events if event.name == "aten::linear"]


@pytest.fixture
def fills(monkeypatch):
    """The tilings of the tensors whose repeated rows were written out."""
    found, fill = [], hollow.Memory.fill
    monkeypatch.setattr(hollow.Memory, "fill", lambda self: found.append(self.tiling) or fill(self))
    return found


def assert_same(program, seed=0, **tolerances):
    torch.manual_seed(seed)
    plain = program()
    torch.manual_seed(seed)
    with rowwise():
        assert_alike(program(), plain, **tolerances)


def assert_spared(program, rows=5, **tolerances):
    """Its last linear layer sees the distinct rows, so nothing before it wrote them all out."""
    assert_same(program, **tolerances)
    with rowwise(), noting_rows() as seen:
        program()
    assert seen[-1] == rows


@pytest.mark.parametrize("name", SPARED)
def test_row_wise_parts_run_on_the_distinct_rows(name, fills):
    assert_spared(through(SPARED[name]), terms=1)
    assert not fills


@pytest.mark.parametrize("name", [name for name in SPARED if name != "lazy batch norm"])
def test_a_single_individual_stands_for_all_the_rows(name):
    assert_same(through(SPARED[name], individuals=1), terms=1)


@pytest.mark.parametrize("name", UNSPARED)
def test_other_parts_get_all_the_rows(name):
    assert_same(through(UNSPARED[name]), terms=1)
    with rowwise(), noting_rows() as seen:
        through(UNSPARED[name])()
    assert 5 in seen  # the layer in front of it


@pytest.mark.parametrize(("individuals", "rows"), [(5, 20), (4000, 4000)])
def test_rows_are_spared_only_where_it_pays(monkeypatch, individuals, rows):
    monkeypatch.setattr(sparing, "_LEAST_WORK", LEAST_WORK)
    network = nn.Sequential(nn.Linear(3, 32), nn.Linear(32, 4))
    predicate = ltn.Predicate(func=lambda x, d: network(x).softmax(1).gather(1, d))
    predicate.model.network = network
    x, d = ltn.Variable("x", torch.rand(individuals, 3)), ltn.Variable("d", torch.arange(4))
    with rowwise(), noting_rows() as seen:
        assert predicate(x, d).value.shape == (individuals, 4)
    assert seen == [rows, rows]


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
    leaves = [*data.values(), constant.value]
    gradients = [torch.zeros(()) if leaf.grad is None else leaf.grad for leaf in leaves]
    of_layers = by_layer(predicate, [weight.grad for weight in predicate.parameters()])
    return found, gradients, of_layers, leaves, [*predicate.buffers()], torch.rand(1)


@pytest.mark.parametrize("seed", range(60))
def test_random_row_wise_networks(seed):
    # Where a normalisation removes a leaf's effect, its gradient is terms near 1 that cancel.
    assert_same(lambda: outcome(seed, [*SPARED.values()]), seed, terms=1, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_stay_on_the_distinct_rows(seed, fills):
    parts = random.Random(seed).choices([*SPARED.values()], k=4)
    assert_spared(through(lambda: nn.Sequential(*[make() for make in parts])), terms=1)
    assert not fills


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("seed", range(60))
def test_random_networks_with_parts_that_need_all_the_rows(seed):
    parts = [*SPARED.values(), *UNSPARED.values(), *UNSPARED.values()]
    assert_same(lambda: outcome(seed, parts), seed, terms=1, rtol=1e-4, atol=1e-5)


def samples(func):
    """Calls of a function that it may or may not accept, on tensors with 12 rows."""
    tails = [(), (0,), (1,), (-1,), (-2,), (2,), ((1, 2),), ([0, 1],), ((3,),), ((3, 3),)]
    tails += [(2, 0), (2, 1), (1, 2), (0, 1), (12, -1), (-1, 3), (0, True), (torch.float64,)]
    shapes = [(3,), (3, 3), (12, 3), (12, 12), (2, 3, 3), (2, 12, 3)]
    plain = [*map(torch.rand, shapes), torch.ones(12, 3), torch.ones(3, 12, 3)]
    for arguments in (*tails, *[(tensor,) for tensor in plain]):
        yield lambda x, y, rest=arguments: func(x, *rest)
    yield lambda x, y: func(x, y)
    yield lambda x, y: func(x, y, y)
    yield lambda x, y: func(x, y[..., None])
    yield lambda x, y: func(x > 0.5, y > 0.5)
    yield lambda x, y: func(x > 0.5, x, y)
    for dim in (0, 1, -1, -2):
        yield lambda x, y, dim=dim: func([x, y], dim)
        yield lambda x, y, dim=dim: func(x, dim, (3 * y).long())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("rank", "arranged"),
    [
        *[(rank, lambda x: x) for rank in (1, 2, 3)],
        (2, lambda x: x.t()),
        (3, lambda x: x.transpose(0, 1)),
        (3, lambda x: x.flatten(0, 1)),
        (3, lambda x: x.transpose(0, 1).flatten(0, 1)),
    ],
)
def test_every_listed_function_gives_what_it_gives_on_all_the_rows(rank, arranged):
    tilings, compared = [Tiling((2, 3, 2), (2, 1, 1)), Tiling((2, 3, 2), (1, 3, 1))], 0
    for func in row_rules.RULES:
        if any(word in str(func) for word in ("dropout", "new_empty")):  # no numbers to compare
            continue
        for call in samples(func):

            def model(x, y, call=call):
                return call(arranged(x), arranged(y))

            distinct = [torch.rand(count, *[3] * (rank - 1)) for count in (2, 3)]
            try:
                expected = model(*map(Tiling.tiled, tilings, distinct))
            except Exception:
                continue
            found = sparing.call(model, [*zip(distinct, tilings, strict=True)], {})
            if isinstance(expected, torch.Tensor | tuple):
                torch.testing.assert_close(found, expected, equal_nan=True, msg=str(func))
                compared += 1
    assert compared > 1000


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_an_encoder_with_padding(mode, is_hooked):
    def program():
        model = model_parts.PooledEncoder().eval()
        if is_hooked:
            model.encoder.norm = nn.LayerNorm(WIDTH)
            model.encoder.norm.register_forward_hook(lambda module, _, out: out / len(out))
        x, d = ltn.Variable("x", model_parts.padded_texts()), ltn.Variable("d", torch.arange(4))
        with mode():
            return ltn.Predicate(model)(x, d).value

    assert_spared(program, rows=20 if is_hooked else 5)


def test_a_batch_norm_inside_an_encoder_keeps_its_statistics():
    def encoder():
        layer = model_parts.encoder_layer(batch_first=True)
        layer.norm1 = nn.BatchNorm1d(4)
        return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def function(x, layer):
        return model_parts.rows(layer(model_parts.steps(x)))

    assert_spared(through(part(function, encoder)), terms=1)


@pytest.mark.parametrize(
    "make_part",
    [
        nn.Dropout,
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()),
        lambda: nn.Sequential(nn.Tanh(), nn.Dropout(inplace=True)),
        part(
            lambda x, layer: model_parts.rows(layer(model_parts.steps(x))[0]),
            lambda: nn.LSTM(2, 2, num_layers=2, dropout=0.5, batch_first=True),
        ),
        part(
            lambda x, layer: model_parts.rows(layer(model_parts.steps(x))),
            lambda: model_parts.encoder_layer(batch_first=True, dropout=0.5),
        ),
    ],
)
def test_equal_rows_share_a_dropout_mask(make_part):
    network, data = make_part(), torch.randn(5, WIDTH)
    function = ltn.Function(func=lambda x, y: network(x))
    x, y = ltn.Variable("x", data), ltn.Variable("y", torch.rand(4, 1))
    torch.manual_seed(1)
    with rowwise():
        value = function(x, y).value
    torch.manual_seed(1)
    torch.testing.assert_close(value, network(data)[:, None].expand(5, 4, WIDTH))


def test_states_that_are_equal_by_chance_keep_their_own_gradients():
    def program():
        layer, states = nn.GRU(2, 2, batch_first=True), torch.zeros(4, 2, requires_grad=True)
        function = ltn.Function(func=lambda x, state: layer(x, state.flip(1)[None])[1][0])
        value = function(ltn.Variable("x", torch.rand(5, 3, 2)), ltn.Variable("s", states)).value
        return torch.autograd.grad((value * torch.rand(5, 4, 2)).sum(), states)

    assert_same(program)


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")],
    ids=["no_grad", "inference_mode", "autocast"],
)
@pytest.mark.parametrize("last", [nn.Identity, nn.RReLU])
def test_modes(mode, last):
    def program():
        network = nn.Sequential(nn.Linear(3, WIDTH), convolution(), nn.ReLU(True), last())
        predicate = ltn.Predicate(func=lambda x, y: (network(x).sum(1) * y[:, 0]).sigmoid())
        x, y = (ltn.Variable(name, torch.randn(5, 3)) for name in "xy")
        with mode():
            return predicate(x, y).value

    assert_spared(program)


def test_second_derivatives():
    def program():
        network = nn.Sequential(nn.Linear(3, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.RReLU())
        predicate = ltn.Predicate(func=lambda x, y: (network(x).sum(1) * y[:, 0]).sigmoid())
        data = torch.randn(5, 3, requires_grad=True)
        value = predicate(ltn.Variable("x", data), ltn.Variable("y", data)).value
        (gradient,) = torch.autograd.grad(value.sum(), data, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [data, network[0].weight])

    assert_spared(program, rtol=1e-4, atol=1e-4)


def test_batched_gradients():
    def program():
        network = nn.Sequential(nn.Linear(3, 2), nn.RReLU())
        predicate = ltn.Predicate(func=lambda x, y: (network(x).sum(1) * y[:, 0]).sigmoid())
        value = predicate(*[ltn.Variable(name, torch.randn(4, 3)) for name in "xy"]).value
        return torch.autograd.grad(
            value, network[0].weight, torch.rand(2, 4, 4), is_grads_batched=True
        )

    assert_spared(program, rows=4)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kind", ["module", "method", "function"])
def test_compiled_parts_run_eagerly_on_the_distinct_rows(kind, fullgraph):
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": fullgraph}

    def make_part():
        torch.compiler.reset()
        if kind == "module":
            return torch.compile(nn.Linear(WIDTH, WIDTH), **options)
        if kind == "function":
            return model_parts.Part(torch.compile(lambda x, layer: layer(x * 2), **options))
        layer = model_parts.Part(lambda x, inner: inner(x))
        layer.compile(**options)
        return layer

    assert_spared(through(make_part))
    assert len(graphs) == 1  # plain LTNtorch's
    torch.compile(lambda x: x + 1, **options)(torch.ones(1))
    assert len(graphs) == 2


def kept_by_a_model():
    """A predicate's value, the model's argument and activation, and its layer."""
    kept, layer = [], nn.Linear(3, 2)

    def model(x, y):
        kept.extend([x, layer(x)])
        return (kept[-1].sum(1) * y[:, 0]).sigmoid()

    x, y = (ltn.Variable(name, torch.randn(5, 3)) for name in "xy")
    value = ltn.Predicate(func=model)(x, y).value
    x.value.zero_()
    return value, *kept, layer


def test_a_tensor_that_the_model_keeps_behaves_as_any_other():
    def program():
        value, inputs, hidden, layer = kept_by_a_model()
        buffer = torch.zeros(1)
        buffer.data = hidden
        torch.save(inputs, file := io.BytesIO())
        file.seek(0)
        copies = torch.load(file), copy.deepcopy(inputs), torch.from_numpy(inputs.numpy())
        assert repr(inputs) == repr(copies[0])
        gradient = torch.autograd.grad(value.sum() + hidden.square().sum(), layer.weight)
        return copies, buffer, gradient

    assert_spared(program)


def test_a_kept_activation_can_become_a_parameter():
    def program():
        module = nn.Module()
        module.weight = nn.Parameter(kept_by_a_model()[2])
        optimiser = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.5)
        for _ in range(2):
            optimiser.zero_grad()
            (module.weight.square() * torch.rand(25, 2)).sum().backward()
            optimiser.step()
        twin = copy.deepcopy(module)
        assert type(twin.weight) is nn.Parameter
        return module.weight + 0, module.weight.grad + 0, twin.weight

    assert_spared(program)


def test_asking_later_for_the_gradient_of_each_row_names_the_remedy():
    with rowwise():
        value, _, hidden, _ = kept_by_a_model()
    for ask in (hidden.retain_grad, lambda: torch.autograd.grad(value.sum(), hidden)):
        with pytest.raises(RuntimeError, match="without `rowwise=True`"):
            ask()


def hook_the_node(x, layer):
    squared = x.square()
    x.grad_fn.register_prehook(lambda gradients: (3 * gradients[0],))
    return squared


def write_into_one_row(x, layer):
    y = x.sigmoid()
    y.detach().numpy()[-1] = 0
    return y


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (model_parts.with_a_late_hook, "no gradients of their own"),
        (model_parts.with_its_derivative, "no gradients of their own"),
        (hook_the_node, "no gradients of their own"),
        (write_into_one_row, "different values into equal rows"),
        (lambda x, _: torch.from_dlpack(torch.to_dlpack(x.detach())), "reads the memory"),
    ],
)
def test_what_cannot_be_spared_is_an_error_that_names_the_cause(function, cause):
    with rowwise(), pytest.raises(RuntimeError, match=f"{cause}.*without `rowwise=True`"):
        through(part(function))()


def test_a_model_that_raises_runs_once_and_leaves_torch_as_it_was():
    calls, error, forward = [], RuntimeError("the model's own"), nn.LSTM.forward

    def failing(x, layer):
        calls.append(type(x))
        raise error

    with rowwise(), pytest.raises(RuntimeError) as caught:
        through(part(failing))()
    assert caught.value is error
    assert calls == [hollow.Hollow]
    assert nn.LSTM.forward is forward
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_threads_may_overlap():
    layer, forward = nn.LSTM(2, 2, batch_first=True), nn.LSTM.forward
    batches = [(torch.rand(5, 3, 2), Tiling((5, 4), (5, 1)))]
    has_begun, may_go_on, kinds = threading.Event(), threading.Event(), []

    def late(x):
        has_begun.set()
        may_go_on.wait(10)
        kinds.append(type(layer(x)[0]))

    def early(x):
        thread.start()
        has_begun.wait(10)

    thread = threading.Thread(target=sparing.call, args=(late, batches, {}))
    sparing.call(early, batches, {})
    may_go_on.set()
    thread.join()
    assert kinds == [hollow.Hollow]
    assert nn.LSTM.forward is forward
