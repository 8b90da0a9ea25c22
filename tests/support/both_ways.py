"""Runs an LTNtorch program without the patch and with it."""

import contextlib

import torch

import fastfuzzy as ff


def both_ways(program, seed=0):
    """Plain LTNtorch's outcome, and then ours."""
    outcomes = []
    for patch in (contextlib.nullcontext, ff.patch_ltn):
        torch.manual_seed(seed)
        with patch():
            outcomes.append(program())
    return outcomes


def assert_same(program, **tolerances):
    plain, patched = both_ways(program)
    torch.testing.assert_close(patched, plain, **tolerances)
