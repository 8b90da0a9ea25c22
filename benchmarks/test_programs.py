"""A whole training step of an LTNtorch program, with and without `patch_ltn`."""

import contextlib
from collections.abc import Callable

import pytest
import torch

import fastfuzzy as ff
from benchmarks import harness
from benchmarks.harness import LTNTORCH, OURS, Setting

# The function in programs.py, its size, its size for --quick, and the target.
CASES = {
    "clustering, 2,000 points": ("clustering", 2000, 40, 8),
    "friends, 300 people": ("friends", 300, 12, 10),
    "200 rules, batch of 4,096": ("rules", 4096, 16, 2.5),
    "MNIST-style addition": ("addition", 32, 2, 1),
    "the same, network run once an image": ("addition_once", 32, 2, ""),
    "multi-label, batch of 65,536": ("multilabel", 65536, 64, 1),
}


@pytest.mark.parametrize("contender", [OURS, LTNTORCH])
@pytest.mark.parametrize("case", CASES)
def test_program(case: str, contender: str, setting: Setting, measure: Callable) -> None:
    harness.require_ltn(setting.device)
    from benchmarks import programs

    name, full, quick, target = CASES[case]
    model, satisfaction = getattr(programs, name)(setting.size(full, quick))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)

    def step() -> None:
        optimizer.zero_grad()
        (1 - satisfaction()).backward()
        optimizer.step()

    with ff.patch_ltn() if contender == OURS else contextlib.nullcontext():
        measure(case, contender, step, "" if contender == OURS else str(target))
