"""Makes tensors name the pretend card, be made on it, and move to and from it."""

import functools

import torch
from torch import Tensor
from torch._C import TensorBase

from fastfuzzy._base import torch_internals
from tests.support.pretend_gpu import card
from tests.support.pretend_gpu.card import GPU, HOST

FROM_NOTHING = "empty empty_strided zeros ones full arange linspace logspace eye".split()  # noqa: SIM905
RANDOM = ["rand", "randn", "randint", "randperm"]
FROM_HOST_DATA = ["tensor", "as_tensor", "from_numpy", "frombuffer"]
LIKE_ANOTHER = [f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")]


def _place_named(device):
    """None for any other device, such as meta."""
    return {"cuda": GPU, "cpu": HOST}.get(torch.device(device).type)


def _placing(name, make):
    @functools.wraps(make)
    def factory(*arguments, **options):
        device, first = options.get("device"), arguments[0] if arguments else None
        if name == "as_tensor" and isinstance(first, Tensor):
            dtype = options.get("dtype") or (*arguments[1:], first.dtype)[0]
            return first.to(device or first.device, dtype)
        place = _place_named(device or HOST)
        if place is None or (device is None and name in LIKE_ANOTHER):
            return make(*arguments, **options)
        if place == GPU:
            options["device"] = HOST
        if card.is_hidden:
            return make(*arguments, **options)
        if place == HOST or name in FROM_HOST_DATA:
            if place == GPU:
                card.wait("a copy from the host")
            with card.hidden():
                return card.placed(make(*arguments, **options), place)
        return card.placed(make(*arguments, **options), place)

    return factory


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(tensor, place):
        card.wait("a copy between the host and the GPU")
        with card.hidden():
            return card.placed(tensor.clone(), place)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.origin = inputs[0].device

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.origin), None


def _to(tensor, *arguments, copy=False, **options):
    if arguments and isinstance(arguments[0], Tensor):
        arguments = arguments[0].device, arguments[0].dtype
    device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **options)
    options = {"dtype": dtype, "copy": copy, "memory_format": layout or torch.preserve_format}
    place = device and _place_named(device)
    if place and not card.is_hidden and not tensor.is_meta and place != tensor.device:
        tensor = _Moved.apply(tensor, place)
    return TensorBase.to(tensor, device=None if place else device, **options)


def _tolist(tensor):
    if card.holds(tensor):
        card.wait("tolist")
    with card.hidden():
        return TensorBase.tolist(tensor)


def _numpy(tensor, **options):
    if card.holds(tensor):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return TensorBase.numpy(tensor, **options)


def _new_tensor(tensor, data, dtype=None):
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=tensor.device)


def _without_memory(*arguments, device, make=torch_internals._make_wrapper, **options):
    return card.placed(make(*arguments, device=HOST, **options), _place_named(device))


def install():
    for name in (*FROM_NOTHING, *RANDOM, *FROM_HOST_DATA, *LIKE_ANOTHER):
        setattr(torch, name, _placing(name, getattr(torch, name)))
    Tensor.device = property(lambda self: GPU if card.holds(self) else card.real_device(self))
    Tensor.is_cuda = property(card.holds)
    Tensor.is_cpu = property(lambda self: self.device == HOST)
    Tensor.to, Tensor.tolist, Tensor.numpy, Tensor.new_tensor = _to, _tolist, _numpy, _new_tensor
    Tensor.cpu = lambda self: self.to(HOST)
    Tensor.cuda = lambda self: self.to(GPU)
    Tensor.__repr__ = card.hidden()(Tensor.__repr__)
    torch_internals._make_wrapper = _without_memory
