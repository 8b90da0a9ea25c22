"""A whole training step of a large LTNtorch program, with and without `patch_ltn`."""

import pkgutil
from typing import NamedTuple

import pytest
import torch

import fastfuzzy as ff
from benchmarks import harness
from benchmarks.harness import LTNTORCH, OURS, Contender, Measure, Setting, Step


class Case(NamedTuple):
    program: str  # a module of this package, and its function
    size: int
    quick_size: int
    target: float


CASES = {
    "clustering, 2,000 points": Case("programs.clustering", 2000, 40, 8),
    "friends, 300 people": Case("programs.friends", 300, 12, 10),
    "200 rules, batch of 4,096": Case("programs.rules", 4096, 16, 2.5),
    "multi-label, batch of 65,536": Case("programs.multilabel", 65536, 64, 1),
}


def training_step(program: str, size: int) -> Step:
    make = pkgutil.resolve_name(f"benchmarks.{program}")
    torch.manual_seed(0)
    model, satisfaction = make(size)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)

    def step() -> None:
        optimizer.zero_grad()
        (1 - satisfaction()).backward()
        optimizer.step()

    return step


def race(name: str, case: Case, setting: Setting, measure: Measure) -> None:
    if not harness.ltn_on(setting.device):
        pytest.skip("LTNtorch is not installed")
    size = setting.size(case.size, case.quick_size)
    ours, theirs = [training_step(case.program, size) for _ in range(2)]
    rival = Contender(theirs, case.target)
    measure(name, {OURS: Contender(ours, context=ff.patch_ltn), LTNTORCH: rival})


@pytest.mark.parametrize("name", CASES)
def test_program(name: str, setting: Setting, measure: Measure) -> None:
    race(name, CASES[name], setting, measure)
