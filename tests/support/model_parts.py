"""Parts of models, each from a batch of `WIDTH` features to another, and programs around them."""

import ctypes
import functools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.both_ways import by_layer

WIDTH = 8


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
    """A function of a batch and of a layer."""

    def __init__(self, function, layer=lambda: nn.Linear(WIDTH, WIDTH)):
        super().__init__()
        self.function, self.layer = function, layer()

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


def part(function, *layer):
    return functools.partial(Part, function, *layer)


def steps(x, batch_first=True):
    """Four steps of two features."""
    sequences = x.unflatten(1, (4, 2))
    return sequences if batch_first else sequences.transpose(0, 1)


def rows(sequences, batch_first=True):
    return (sequences if batch_first else sequences.permute(1, 0, 2)).reshape(-1, WIDTH)


def padding_of(x):
    """Each row has a length of its own, from 1 to 4."""
    return torch.arange(4) > (x[:, :3] > 0).sum(1, keepdim=True)


def recurrent(kind, batch_first, first_state):
    def function(x, layer):
        state = first_state(x, layer)
        state = (state, state) if kind is nn.LSTM and state is not None else state
        outputs, last = layer(steps(x, batch_first), state)
        last = last[1] if kind is nn.LSTM else last
        return rows(outputs, batch_first) + torch.cat([last[-1], last[0]] * 2, 1)

    return part(function, lambda: kind(2, 2, num_layers=2, batch_first=batch_first))


FIRST_STATES = {
    "default": lambda x, layer: None,
    "zeros": lambda x, layer: x.new_zeros(2, x.size(0), 2),
    "computed": lambda x, layer: torch.stack([x[:, :2], x[:, 2:4]]).tanh(),
}


def learnt_state(x, layer):
    first = layer.bias_hh_l0[:2].repeat(1, len(x), 1)
    return rows(layer(steps(x), hx=first)[0])


def both_directions(x, layer):
    outputs, (last, _) = layer(steps(x))
    return torch.cat([outputs[:, -1], last.transpose(0, 1).contiguous().view(len(x), -1)], 1)


def unrolled(x, cell):
    state, outputs = None, []
    for step in steps(x).unbind(1):
        state = cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return rows(torch.stack(outputs), batch_first=False)


def attending(x, layer):
    sequences = steps(x, layer.batch_first)
    outputs, weights = layer(sequences, sequences, sequences, key_padding_mask=padding_of(x))
    return rows(outputs, layer.batch_first) * weights[:, :2].flatten(1)


def encoder_layer(batch_first, dropout=0.0):
    """With torch's eps, a norm of two features would magnify rounding 300 times."""
    options = {"layer_norm_eps": 0.5, "batch_first": batch_first, "norm_first": True}
    return nn.TransformerEncoderLayer(2, 2, 4, dropout, **options)


def encoding(batch_first, layers):
    def function(x, layer):
        outputs = layer(steps(x, batch_first), src_key_padding_mask=padding_of(x))
        return rows(outputs, batch_first)

    def stack():
        return nn.TransformerEncoder(encoder_layer(batch_first), 2, enable_nested_tensor=False)

    return part(function, stack if layers > 1 else lambda: encoder_layer(batch_first))


def dot_product_attention(x, layer):
    q, k = (each.view(-1, 4, 2, 1).transpose(1, 2) for each in (x, layer(x)))
    mask = ~padding_of(x)[:, None, None]
    return functional.scaled_dot_product_attention(q, k, q, mask).transpose(1, 2).flatten(1)


def attention_by_hand(x, layer):
    q, k = steps(x), steps(layer(x))
    scores = (q @ k.transpose(-2, -1)).masked_fill(padding_of(x).unsqueeze(1), -1e4)
    return rows(torch.bmm(scores.softmax(-1), q) + torch.einsum("bsf,btf->bsf", q, k) / 4)


def with_a_first_token(x, layer):
    token = layer.bias[:2].expand(len(x), 1, 2)
    return rows(torch.cat([token, steps(x)[:, 1:]], 1))


def masked_mean(x, layer):
    hidden = steps(layer(x))
    mask = (~padding_of(x)).unsqueeze(-1).expand_as(hidden).type_as(hidden)
    return torch.cat([(hidden * mask).sum(1) / mask.sum(1), hidden.max(1).values, x[:, 4:]], 1)


def step_network():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh())


def clamped_unseen(x, layer):
    y = layer(x).sigmoid()
    y.data.clamp_(0.4, 0.6)
    return y


def clamped_by_numpy(x, layer):
    y = layer(x).sigmoid()
    values = y.detach().numpy()
    values.clip(0.4, 0.6, out=values)
    return y


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1))

    def forward(self, h):
        self.last.data = h
        return h * self.last


def with_row_wise_hooks():
    network = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    network[0].register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    network[0].register_forward_hook(lambda module, inputs, output: output + inputs[0])
    return network


def with_a_backward_hook():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.register_full_backward_hook(lambda module, inputs, _: (inputs[0].clamp(min=0),))
    return layer


# These run on the distinct rows.
SPARED = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "stretches": lambda: nn.Sequential(
        *(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 2, padding=1), nn.ReLU(True)),
        *(nn.MaxPool2d(2, 1), nn.Flatten(), nn.Linear(16, 6), nn.BatchNorm1d(6)),
        *(nn.ELU(inplace=True), nn.Tanh(), nn.Identity(), nn.Linear(6, WIDTH)),
    ),
    "perceptron": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ELU(inplace=True)),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "batch norm in eval": lambda: nn.BatchNorm1d(WIDTH, momentum=0.5).eval(),
    "batch norm without statistics": lambda: nn.BatchNorm1d(WIDTH, track_running_stats=False),
    "lazy batch norm": nn.LazyBatchNorm1d,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "dropout in eval": lambda: nn.Dropout().eval(),
    "gelu": nn.GELU,
    "prelu": nn.PReLU,
    "softmax": lambda: nn.Softmax(-1),
    "convolution": convolution,
    "forward hooks": with_row_wise_hooks,
    "residual": part(residual),
    "in place": part(lambda x, layer: functional.relu(layer(x), inplace=True)),
    "product": part(lambda x, layer: x @ layer.weight - x.mean(1, keepdim=True)),
    "norms": part(lambda x, layer: functional.normalize(x) + torch.norm(x, dim=1)[:, None]),
    "where": part(lambda x, layer: torch.where(x > 0, x, layer(x))),
    "stack": part(lambda x, layer: torch.stack([x[:, 0], x[..., 3]] * 4, dim=1) * layer.bias),
    "chunks": part(lambda x, layer: torch.cat([*x.chunk(2, 1)][::-1], 1)),
    "table": part(lambda x, layer: x * layer.weight[x.argmax(1)]),
    "detached": part(lambda x, layer: x + layer(x.detach())),
    "frozen": part(lambda x, layer: x + torch.no_grad()(layer)(x)),
    "columns": part(lambda x, layer: (x.T.softmax(0) * layer.bias[:, None]).t()),
    "transposed": part(lambda x, layer: rows(steps(x).transpose(1, 2).cumsum(1))),
    "images": part(
        lambda x, layer: layer(x.view(-1, 1, 2, 4)).view(-1, WIDTH),
        lambda: nn.Conv2d(1, 1, 3, padding=1),
    ),
    "flat steps": part(lambda x, layer: rows(layer(x.reshape(len(x) * 4, 2))), step_network),
    "flat steps, time first": part(
        lambda x, layer: rows(layer(steps(x, False).reshape(-1, 2)).view(4, -1, 2), False),
        step_network,
    ),
    **{
        f"{kind.__name__}, {batch_first=}, {name} state": recurrent(kind, batch_first, state)
        for kind in (nn.LSTM, nn.GRU, nn.RNN)
        for batch_first in (True, False)
        for name, state in FIRST_STATES.items()
    },
    "both directions": part(
        both_directions, lambda: nn.LSTM(2, 2, batch_first=True, bidirectional=True)
    ),
    "viewed time first": part(
        lambda x, layer: rows(layer(steps(x))[0].transpose(0, 1).view(-1, 2).view(4, -1, 2), False),
        lambda: nn.LSTM(2, 2, batch_first=True),
    ),
    "viewed back": part(lambda x, layer: steps(x, False).tanh().transpose(0, 1).view(-1, WIDTH)),
    "learnt state": part(learnt_state, lambda: nn.GRU(2, 2, batch_first=True)),
    "LSTM cell": part(unrolled, lambda: nn.LSTMCell(2, 2)),
    "GRU cell": part(unrolled, lambda: nn.GRUCell(2, 2)),
    "attention": part(attending, lambda: nn.MultiheadAttention(2, 2, batch_first=True)),
    "attention, time first": part(attending, lambda: nn.MultiheadAttention(2, 1)),
    **{
        f"encoder, {batch_first=}, {layers=}": encoding(batch_first, layers)
        for batch_first in (True, False)
        for layers in (1, 2)
    },
    "dot product attention": part(dot_product_attention),
    "attention by hand": part(attention_by_hand),
    "first token": part(with_a_first_token),
    "masked mean": part(masked_mean),
}

# These need all the rows. Some are not even row-wise, yet must not give another number.
UNSPARED = {
    "a stretch that pools the rows": lambda: nn.Sequential(
        nn.Tanh(),
        nn.Flatten(0),
        nn.Unflatten(0, (1, -1, WIDTH)),
        nn.Tanh(),
        nn.AvgPool2d(3, 1, 1),
        nn.Flatten(0, 1),
    ),
    "random relu": nn.RReLU,
    "softmax of the rows": lambda: nn.Softmax(0),
    "hooks across the rows": hooked_layer,
    "backward hook": with_a_backward_hook,
    "traced": lambda: torch.jit.trace(nn.Linear(WIDTH, WIDTH), torch.ones(1, WIDTH)),
    "buffer.data = h": Remembering,
    **{
        function.__name__: part(function)
        for function in (
            *(write_through_a_view, write_by_index, write_after_idle_dropout),
            *(clamped_unseen, clamped_by_numpy, with_a_hook, from_raw_memory),
        )
    },
    "noise": part(lambda x, layer: x + torch.randn_like(x)),
    "noisy state": recurrent(nn.GRU, True, lambda x, layer: torch.randn(2, len(x), 2).to(x.dtype)),
    "rows as steps": part(
        lambda x, layer: layer(x[None])[0][0], lambda: nn.RNN(8, 8, 1, "tanh", True, True)
    ),
    "one sequence": part(lambda x, layer: layer(x)[0], lambda: nn.GRU(WIDTH, WIDTH)),
    "centred": part(lambda x, layer: x - x.mean(0)),
    "scaled": part(lambda x, layer: x / (1 + x.norm())),
    "running sum": part(lambda x, layer: x.cumsum(-2) / len(x)),
    "shuffled": part(lambda x, layer: x[torch.randperm(len(x))]),
    "mixed": part(lambda x, layer: x.reshape(WIDTH, -1).softmax(1).view(-1, WIDTH)),
    "by position": part(lambda x, layer: x * torch.linspace(0, 1, len(x))[:, None]),
    "among the rows": part(lambda x, layer: (x @ x.T).softmax(1) @ x),
    "as a list": part(lambda x, layer: x * x.tolist()[-1][0]),
    "reversal": part(lambda x, layer: Reversal.apply(x).tanh()),
    "exponential": part(lambda x, layer: layer(Exponential.apply(x))),
    "doubling": part(lambda x, layer: Doubling.apply(layer(x)).tanh()),
    "checkpoint": part(lambda x, layer: checkpoint(layer, x, use_reentrant=False) + x.flip(0)),
    **{
        f"checkpoint with dropout, {reentrant=}": part(
            lambda x, layer, reentrant=reentrant: checkpoint(layer, x, use_reentrant=reentrant),
            lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()),
        )
        for reentrant in (False, True)
    },
    "scripted": part(lambda x, layer: torch.jit.script(plain_script)(x)),
    "vmap": part(lambda x, layer: torch.func.vmap(layer)(x)),
}


def through(make_part, individuals=5):
    """A program that gives each individual to the part 4 times."""
    import ltn

    def program():
        network = nn.Sequential(nn.Linear(3, WIDTH), make_part(), nn.Linear(WIDTH, 4)).double()
        predicate = ltn.Predicate(func=lambda x, d: network(x.double()).softmax(1).gather(1, d))
        x, d = ltn.Variable("x", torch.randn(individuals, 3)), ltn.Variable("d", torch.arange(4))
        value = predicate(x, d).value
        (value * torch.rand(individuals, 4)).sum().backward()
        gradients = by_layer(network, [leaf.grad for leaf in network.parameters()])
        return value, gradients, [*network.buffers()], torch.rand(1)

    return program


class PooledEncoder(nn.Module):
    """In `eval` and without gradients, torch's own route leaves zeros at the padding."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
        self.words, self.encoder = nn.Embedding(9, WIDTH), nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, texts, label):
        hidden = self.encoder(self.words(texts), src_key_padding_mask=texts == 0)
        return self.head(hidden.mean(1)).sigmoid().gather(1, label)


def padded_texts():
    return torch.randint(1, 9, (5, 6)) * (torch.arange(6) <= torch.arange(5)[:, None])
