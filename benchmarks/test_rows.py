"""pMeanError over 2^24 values in short rows, forward plus backward."""

import pytest

from benchmarks.harness import COMPILED, Measure, Setting
from benchmarks.test_operators import Case, fused_and_compiled, inputs_of


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("length", [2, 3, 4, 6, 8, 10, 16, 17, 24, 32, 50, 100])
def test_rows(length: int, setting: Setting, measure: Measure) -> None:
    case = Case(
        f"rows of {length}",
        (2**24 // length, length),
        {COMPILED: 1.5 if length <= 10 else 1.1},
        dim=1,
    )
    measure(case.name, fused_and_compiled(case, inputs_of(case, setting), setting.device))
