"""A whole training step of an LTNtorch program, with and without `patch_ltn`."""

import pytest
import torch

import fastfuzzy as ff
from benchmarks import harness
from benchmarks.harness import LTNTORCH, OURS, Contender, Measure, Setting, Step

# The function in programs.py, its size, its size for --quick, and the target.
CASES = {
    "clustering, 2,000 points": ("clustering", 2000, 40, 8),
    "friends, 300 people": ("friends", 300, 12, 10),
    "200 rules, batch of 4,096": ("rules", 4096, 16, 2.5),
    "MNIST-style addition": ("addition", 32, 2, 1),
    "the same, network run once an image": ("addition_once", 32, 2, None),
    "multi-label, batch of 65,536": ("multilabel", 65536, 64, 1),
}


def training_step(name: str, size: int) -> Step:
    from benchmarks import programs

    torch.manual_seed(0)
    model, satisfaction = getattr(programs, name)(size)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)

    def step() -> None:
        optimizer.zero_grad()
        (1 - satisfaction()).backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("case", CASES)
def test_program(case: str, setting: Setting, measure: Measure) -> None:
    if not harness.ltn_on(setting.device):
        pytest.skip("LTNtorch is not installed")
    name, full, quick, target = CASES[case]
    ours, theirs = [training_step(name, setting.size(full, quick)) for _ in range(2)]
    measure(
        case, {OURS: Contender(ours, context=ff.patch_ltn), LTNTORCH: Contender(theirs, target)}
    )
