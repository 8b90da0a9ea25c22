"""A whole training step of a large LTNtorch program, in each of its versions."""

from typing import NamedTuple

import pytest

from benchmarks import harness
from benchmarks.harness import OURS, Contender, Measure, Setting
from benchmarks.results import AS_A_THEORY, ROWWISE
from benchmarks.versions import versions_of

pytestmark = pytest.mark.training_step


class Case(NamedTuple):
    program: str  # a module of this package, and its function
    size: int
    quick_size: int
    targets: tuple[float, ...]  # over LTNtorch: by default, with rowwise=True, as a theory


CASES = {
    "clustering, 2,000 points": Case("programs.clustering", 2000, 40, (8, 8)),
    "friends, 300 people": Case("programs.friends", 300, 12, (10, 10)),
    "200 rules, batch of 4,096": Case("programs.rules", 4096, 16, (2.5, 2.5)),
    "multi-label, batch of 65,536": Case("programs.multilabel", 65536, 64, (1, 1)),
}


def race(name: str, case: Case, setting: Setting, measure: Measure) -> None:
    if not harness.ltn_on(setting.device):
        pytest.skip("LTNtorch is not installed")
    size = setting.size(case.size, case.quick_size)
    targets = dict(zip((OURS, ROWWISE, AS_A_THEORY), case.targets, strict=False))
    contenders = {
        label: Contender(version.training_step(size), targets.get(label), context=version.context)
        for label, version in versions_of(case.program).items()
    }
    measure(name, contenders)


@pytest.mark.parametrize("name", CASES)
def test_program(name: str, setting: Setting, measure: Measure) -> None:
    race(name, CASES[name], setting, measure)
