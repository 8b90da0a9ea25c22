"""A whole training step of an LTNtorch program of the usual size, in each of its versions."""

import pytest

from benchmarks.harness import Measure, Setting
from benchmarks.test_programs import Case, race

pytestmark = pytest.mark.training_step

CASES = {
    "∀x P(x) and ∀y ¬P(y), batch of 64": Case("ordinary.binary", 64, 64, (1.2, 1.3, 1.5)),
    "four labels and six rules, batch of 64": Case("ordinary.labels", 64, 64, (1.3, 2.2, 3)),
    "smokers and friends, 14 people": Case("ordinary.smokers", 14, 5, (1.5, 5, 10)),
    "clustering, 200 points": Case("programs.clustering", 200, 40, (2.5, 4, 5)),
    "MNIST addition, batch of 32": Case("ordinary.addition", 32, 2, (1, 3.5, 4)),
    "MNIST addition, batch of 256": Case("ordinary.addition", 256, 3, (1, 8, 9)),
    "an LSTM, 32 texts by 10 labels": Case("repetitive.topics", 32, 2, (1, 5)),
}
# The nine minutes of `make gpu-bench` have no room for these.
CPU_CASES = {
    "regression, batch of 64": Case("ordinary.regression", 64, 8, (1.05, 1.1, 1.2)),
    "three classes, batch of 64": Case("ordinary.classes", 64, 64, (1.2, 1.6, 2)),
    "a timetable, 650 calls of lambdas": Case("repetitive.timetable", 32, 2, (2.2, 3)),
    "a taxonomy, 1,500 calls of one row": Case("repetitive.taxonomy", 100, 5, (1.2, 6)),
    "subsets by label, batch of 64": Case("repetitive.faults", 64, 64, (1.1, 2)),
    "similar points, batch of 512": Case("ordinary.similar_points", 512, 16, (3, 3)),
    "two-digit addition, batch of 32": Case("ordinary.long_addition", 32, 2, (1, 3)),
    "two-digit addition, batch of 256": Case("ordinary.long_addition", 256, 3, (1, 6)),
}


@pytest.mark.parametrize(
    "name", [*CASES, *[pytest.param(name, marks=pytest.mark.only_on("cpu")) for name in CPU_CASES]]
)
def test_ordinary_program(name: str, setting: Setting, measure: Measure) -> None:
    race(name, (CASES | CPU_CASES)[name], setting, measure)
