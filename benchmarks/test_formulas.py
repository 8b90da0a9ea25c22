"""Whole formulas, forward plus backward, from the atoms' truth values to their gradients.

LTNtorch runs its own Connective and Quantifier. torch.compile gets plain operators on broadcast
views, with no range checks or copies to break its graph. Our atoms do check their range.
"""

import dataclasses
import importlib.util
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness, plain, rules
from benchmarks.harness import COMPILED, LTNTORCH, OURS, PLAIN, Contender, Measure, Setting
from benchmarks.rules import CHAINS, CLUSTERS, DIGITS, PAIRS, POINTWISE, TRANSITIVE

SINGLE, ALGEBRA, KEOPS = "single operators", "algebra by hand", "PyKeOps"
on_the_cpu = pytest.mark.only_on("cpu")


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shape: rules.Shape
    size: int  # of x, y and z
    p: float
    targets: dict[str, float]
    others: int = 0  # the size of each other variable
    check: bool = True  # whether our atoms check their range
    algebra: Callable[..., Tensor] | None = None
    fits_as_a_grid: bool = True


CASES = [
    Case("transitivity, 256, p = 2.5", TRANSITIVE, 256, 2.5, {LTNTORCH: 8}),
    Case(
        "transitivity, 256",
        TRANSITIVE,
        256,
        2,
        {LTNTORCH: 100},
        algebra=plain.transitivity_by_algebra,
    ),
    Case("transitivity, 1,024, p = 2.5", TRANSITIVE, 1024, 2.5, {}),
    Case(
        "transitivity, 2,048",
        TRANSITIVE,
        2048,
        2,
        {},
        algebra=plain.transitivity_by_algebra,
        fits_as_a_grid=False,
    ),
    Case(
        "200 chain rules over 104",
        CHAINS,
        104,
        2,
        {ALGEBRA: 1},
        200,
        algebra=plain.chains_by_algebra,
    ),
    Case(
        "A(x) → B(y), 4,096",
        PAIRS,
        4096,
        2,
        {LTNTORCH: 200, COMPILED: 3},
        algebra=plain.pairs_by_algebra,
    ),
    Case("A(x) → B(y), 4,096, p = 2.5", PAIRS, 4096, 2.5, {LTNTORCH: 10, COMPILED: 2.5}),
    Case(
        "guarded C(x,c) ↔ C(y,c), 2,000 by 4, p = 4",
        CLUSTERS,
        2000,
        4,
        {LTNTORCH: 15},
        4,
        algebra=plain.clusters_by_algebra(4),
    ),
    Case(
        "guarded C(x,c) ↔ C(y,c), 2,708 by 7",
        CLUSTERS,
        2708,
        2,
        {},
        7,
        algebra=plain.clusters_by_algebra(2),
    ),
    Case("A(x) → B(x), 2^22", POINTWISE, 2**22, 2, {COMPILED: 1.1, SINGLE: 1}),
    Case("A(x) → B(x), 2^22, check=False", POINTWISE, 2**22, 2, {COMPILED: 1.1}, check=False),
    Case("digit sums, 16,384 pairs", DIGITS, 16384, 2, {SINGLE: 1}, 10),
]


def inputs_of(case: Case, setting: Setting) -> list[Tensor]:
    def sizes(names: str) -> list[int]:
        return [setting.size(case.size, 12) if name in "xyz" else case.others for name in names]

    tensors = [torch.rand(sizes(names)) for names in dict(case.shape.atoms).values()]
    if case.shape.guard:
        tensors.append(torch.rand(sizes(case.shape.guard)) < 0.1)
        tensors[-1].flatten(1)[:, 0] = True
    return [tensor.to(setting.device) for tensor in tensors]


def functions_of(case: Case, device: torch.device) -> dict[str, Callable[..., Tensor]]:
    shape, p = case.shape, case.p
    found = {OURS: rules.as_formula(shape, p, case.check)}
    if case.fits_as_a_grid:
        if ltn := harness.ltn_on(device):
            found[LTNTORCH] = rules.in_ltntorch(shape, p, ltn)
        else:
            found[PLAIN] = rules.on_the_grid(shape, p, plain)
        found[COMPILED] = rules.on_the_grid(shape, p, plain)
        found[SINGLE] = rules.on_the_grid(shape, p, ff.fuzzy_ops)
    if case.algebra:
        found[ALGEBRA] = case.algebra
    if shape is PAIRS and importlib.util.find_spec("pykeops"):
        found[KEOPS] = rules.in_keops(shape, p)
    return found


# A card is hired by the minute, and other cases tell much the same there.
_ON_THE_CPU = ("1,024", "200 chain", "2,708", "check=False", "digit sums")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[on_the_cpu] * any(map(case.name.count, _ON_THE_CPU)))
        for case in CASES
    ],
    ids=lambda case: case.name,
)
def test_formula(case: Case, setting: Setting, measure: Measure) -> None:
    functions = functions_of(case, setting.device)
    small = inputs_of(case, dataclasses.replace(setting, quick=True))
    values = {name: function(*small).item() for name, function in functions.items()}
    assert values == pytest.approx(dict.fromkeys(values, values[OURS]), abs=1e-5)

    inputs, contenders = inputs_of(case, setting), {}
    for name, function in functions.items():
        timed = harness.compiled(function) if name == COMPILED else function
        contenders[name] = Contender(
            harness.forward_backward(timed, *inputs), case.targets.get(name)
        )
    measure(case.name, contenders)


@on_the_cpu
def test_small_rule(setting: Setting, measure: Measure) -> None:
    """Ours is built anew at each call. LTNtorch's bare operators make no objects and no checks."""
    ltn = harness.ltn_on(setting.device)
    ops = ltn.fuzzy_ops if ltn else plain
    forall, implies = ops.AggregPMeanError(), ops.ImpliesReichenbach()

    def as_formula(a: Tensor, b: Tensor) -> Tensor:
        return ff.forall("x", ff.atom(a, "x").implies(ff.atom(b, "x"))).value

    inputs = [torch.rand(64, device=setting.device) for _ in range(2)]
    ours = Contender(harness.forward_backward(as_formula, *inputs))
    theirs = Contender(harness.forward_backward(lambda a, b: forall(implies(a, b)), *inputs), 1.3)
    case = "A(x) → B(x), 64, against the bare operators"
    measure(case, {OURS: ours, LTNTORCH if ltn else PLAIN: theirs})
