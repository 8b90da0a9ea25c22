"""Runs an LTNtorch program without the patch and with it."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

import fastfuzzy as ff


def both_ways(program, seed=0, rowwise=False):
    """Plain LTNtorch's outcome, and then ours."""
    outcomes = []
    for patch in (contextlib.nullcontext, lambda: ff.patch_ltn(rowwise=rowwise)):
        torch.manual_seed(seed)
        with patch():
            outcomes.append(program())
    return outcomes


def assert_alike(patched, plain, share=1e-5, terms=0, **tolerances):
    """Each tensor is also held to a share of its own largest entry, as atol lets a small one pass.

    One that is what remains of larger `terms` carries their rounding too.
    """
    torch.testing.assert_close(patched, plain, **tolerances)
    share = max(share, tolerances.get("rtol", 0))
    for ours, theirs in zip(tree_leaves(patched), tree_leaves(plain), strict=True):
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point() and theirs.numel():
            rounding = terms * (1e-12 if theirs.dtype == torch.float64 else 1e-6)
            allowed = share * theirs.detach().nan_to_num(0, 0, 0).abs().max().item() + rounding
            torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed, equal_nan=True)


def assert_same(program, rowwise=False, **tolerances):
    plain, patched = both_ways(program, rowwise=rowwise)
    assert_alike(patched, plain, **tolerances)


def by_layer(model, gradients):
    """The gradients of a model's parameters, with each bias's joined to that of its weight.

    A bias is the weight of an input that is always 1, so its gradient sums the same terms. Before a
    normalisation they cancel, and leave it no scale of its own.
    """
    found = {}
    for (name, _), gradient in zip(model.named_parameters(), gradients, strict=True):
        if gradient is not None:
            found.setdefault(name.replace("bias", "weight"), []).append(gradient.flatten())
    return {name: torch.cat(parts) for name, parts in found.items()}
