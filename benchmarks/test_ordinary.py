"""A whole training step of an LTNtorch program of the usual size, with and without `patch_ltn`."""

import pytest

from benchmarks.harness import Measure, Setting
from benchmarks.test_programs import Case, race

CASES = {
    "∀x P(x) and ∀y ¬P(y), batch of 64": Case("ordinary.binary", 64, 64, 1.15),
    "three classes, batch of 64": Case("ordinary.classes", 64, 64, 1.15),
    "four labels and six rules, batch of 64": Case("ordinary.labels", 64, 64, 1.15),
    "regression, batch of 64": Case("ordinary.regression", 64, 8, 1),
    "smokers and friends, 14 people": Case("ordinary.smokers", 14, 5, 1.3),
    "clustering, 200 points": Case("programs.clustering", 200, 40, 3),
    "similar points, batch of 512": Case("ordinary.similar_points", 512, 16, 3),
    "MNIST addition, batch of 32": Case("ordinary.addition", 32, 2, 3),
    "MNIST addition, batch of 256": Case("ordinary.addition", 256, 3, 6),
    "two-digit addition, batch of 32": Case("ordinary.long_addition", 32, 2, 3),
    "two-digit addition, batch of 256": Case("ordinary.long_addition", 256, 3, 6),
}


@pytest.mark.parametrize("name", CASES)
def test_ordinary_program(name: str, setting: Setting, measure: Measure) -> None:
    race(name, CASES[name], setting, measure)
