"""Whole formulas, forward plus backward, from the atoms' truth values to their gradients.

LTNtorch runs its own Connective and Quantifier. torch.compile gets the same operators on broadcast
views, with no range checks or copies to break its graph. Our atoms do check their range.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness
from benchmarks.harness import COMPILED, LTNTORCH, OURS, Setting

SINGLE, KEOPS = "single operators", "PyKeOps"


@dataclasses.dataclass(frozen=True)
class Shape:
    """A formula apart from any library: `body` is given the connectives, then the atoms."""

    atoms: tuple[tuple[int, str], ...]  # a tensor's number, and one letter for each variable
    body: Callable[..., Any]
    guard: str = ""
    exists: str = ""  # "for all" takes the other variables

    @property
    def variables(self) -> str:
        return "".join(dict.fromkeys("".join(names for _, names in self.atoms)))


PAIRS = Shape(((0, "x"), (1, "y")), lambda c, a, b: c["implies"](a, b))
POINTWISE = Shape(((0, "x"), (1, "x")), PAIRS.body)
TRANSITIVE = Shape(
    ((0, "xy"), (0, "yz"), (0, "xz")), lambda c, a, b, ab: c["implies"](c["and"](a, b), ab)
)
CLUSTERS = Shape(((0, "xc"), (0, "yc")), lambda c, a, b: c["iff"](a, b), guard="xy")
DIGITS = Shape(((0, "xc"), (1, "xd")), lambda c, a, b: c["and"](a, b), guard="xcd", exists="cd")


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    size: int  # of x, y and z
    p: float
    targets: dict[str, float]
    classes: int = 0  # the size of c and d
    check: bool = True  # whether our atoms check their range


CASES = [
    Case("A(x) → B(y), 4,096", PAIRS, 4096, 2, {LTNTORCH: 200, COMPILED: 3}),
    Case("A(x) → B(y), 4,096, p = 2.5", PAIRS, 4096, 2.5, {LTNTORCH: 10, COMPILED: 2.5}),
    Case("transitivity, 256", TRANSITIVE, 256, 2, {LTNTORCH: 100}),
    Case("transitivity, 256, p = 2.5", TRANSITIVE, 256, 2.5, {LTNTORCH: 8}),
    Case("transitivity, 2,048", TRANSITIVE, 2048, 2, {}),
    Case("transitivity, 1,024, p = 2.5", TRANSITIVE, 1024, 2.5, {}),
    Case("guarded C(x,c) ↔ C(y,c), 2,000 by 4, p = 4", CLUSTERS, 2000, 4, {LTNTORCH: 15}, 4),
    Case("A(x) → B(x), 2^22", POINTWISE, 2**22, 2, {SINGLE: 1}),
    Case("A(x) → B(x), 2^22, check=False", POINTWISE, 2**22, 2, {SINGLE: 1}, check=False),
    Case("digit sums, 16,384 pairs", DIGITS, 16384, 2, {SINGLE: 1}, 10),
]


def inputs_of(case: Case, setting: Setting) -> list[Tensor]:
    def sizes(names: str) -> list[int]:
        return [setting.size(case.size, 12) if name in "xyz" else case.classes for name in names]

    tensors = [torch.rand(sizes(names)) for names in dict(case.shape.atoms).values()]
    if case.shape.guard:
        tensors.append(torch.rand(sizes(case.shape.guard)) < 0.1)
        tensors[-1].flatten(1)[:, 0] = True
    return [tensor.to(setting.device) for tensor in tensors]


def connectives_of(ops: Any) -> dict[str, Any]:
    both, implies = ops.AndProd(), ops.ImpliesReichenbach()
    return {"and": both, "implies": implies, "iff": ops.Equiv(both, implies)}


def as_formula(shape: Shape, p: float, check: bool = True) -> Callable[..., Tensor]:
    connectives = {"and": ff.Formula.__and__, "implies": ff.Formula.implies, "iff": ff.Formula.iff}

    def value(*tensors: Tensor) -> Tensor:
        atoms = [ff.atom(tensors[i], [*names], check=check) for i, names in shape.atoms]
        body = shape.body(connectives, *atoms)
        guard = ff.atom(tensors[-1], [*shape.guard]) if shape.guard else None
        if shape.exists:
            body, guard = ff.exists([*shape.exists], body, p, where=guard), None
        return ff.forall(body.variables, body, p, where=guard).value

    return value


def spread(tensor: Tensor, names: str, variables: str) -> Tensor:
    ordered = tensor.permute([names.index(name) for name in variables if name in names])
    return ordered[tuple([slice(None) if name in names else None for name in variables])]


def on_the_grid(shape: Shape, p: float, ops: Any) -> Callable[..., Tensor]:
    connectives, forall, exists = connectives_of(ops), ops.AggregPMeanError(p), ops.AggregPMean(p)
    variables = shape.variables
    inner = [variables.index(name) for name in shape.exists]

    def value(*tensors: Tensor) -> Tensor:
        atoms = [spread(tensors[i], names, variables) for i, names in shape.atoms]
        grid = shape.body(connectives, *atoms)
        mask = spread(tensors[-1], shape.guard, variables).expand_as(grid) if shape.guard else None
        return forall(exists(grid, inner, mask=mask)) if inner else forall(grid, mask=mask)

    return value


def in_ltntorch(shape: Shape, p: float, ltn: Any) -> Callable[..., Tensor]:
    ops = ltn.fuzzy_ops
    connectives = {name: ltn.Connective(op) for name, op in connectives_of(ops).items()}
    forall, exists = (
        ltn.Quantifier(ops.AggregPMeanError(p), "f"),
        ltn.Quantifier(ops.AggregPMean(p), "e"),
    )

    def value(*tensors: Tensor) -> Tensor:
        atoms = [ltn.LTNObject(tensors[i], [*names]) for i, names in shape.atoms]
        body = shape.body(connectives, *atoms)
        # The guard is handed over ready-made, as it is to the others.
        sizes = dict(zip(body.free_vars, body.shape(), strict=True))
        variables = {name: ltn.Variable(name, torch.empty(size)) for name, size in sizes.items()}
        guard = (
            ([variables[name] for name in shape.guard], lambda *_: tensors[-1])
            if shape.guard
            else ()
        )
        if shape.exists:
            body, guard = exists([variables[name] for name in shape.exists], body, *guard), ()
        return forall([variables[name] for name in body.free_vars], body, *guard).value

    return value


def in_keops(shape: Shape, p: float) -> Callable[..., Tensor]:
    """KeOps has two symbolic axes and no operand may vary along both, which leaves PAIRS."""
    lazy = pytest.importorskip("pykeops.torch").LazyTensor
    eps, variables = 1e-4, shape.variables

    def lo(u: Any) -> Any:
        return (1 - eps) * u + eps

    connectives = {"implies": lambda a, b: 1 - lo(a) * lo(1 - b)}

    def value(*tensors: Tensor) -> Tensor:
        atoms = [spread(tensors[i], names, variables)[..., None] for i, names in shape.atoms]
        term = lo(1 - shape.body(connectives, *map(lazy, atoms))) ** p
        return 1 - (term.sum(1).mean() / len(tensors[1])) ** (1 / p)

    return value


ROWS = [
    pytest.param(case, contender, id=f"{case.name}-{contender}")
    for case in CASES
    for contender in (OURS, LTNTORCH, COMPILED, SINGLE, KEOPS)
    if contender != KEOPS or case.shape is PAIRS
]


@pytest.mark.parametrize(("case", "contender"), ROWS)
def test_formula(case: Case, contender: str, setting: Setting, measure: Callable) -> None:
    shape, p = case.shape, case.p
    if contender == OURS:
        function = as_formula(shape, p, case.check)
    elif contender == SINGLE:
        function = on_the_grid(shape, p, ff.fuzzy_ops)
    elif contender == KEOPS:
        function = in_keops(shape, p)
    elif contender == LTNTORCH:
        function = in_ltntorch(shape, p, harness.require_ltn(setting.device))
    else:
        function = on_the_grid(shape, p, harness.require_ltn(setting.device).fuzzy_ops)

    small = inputs_of(case, dataclasses.replace(setting, quick=True))
    assert function(*small).item() == pytest.approx(as_formula(shape, p)(*small).item(), abs=1e-5)
    function = harness.compiled(function) if contender == COMPILED else function
    step = harness.forward_backward(function, *inputs_of(case, setting))
    measure(case.name, contender, step, str(case.targets.get(contender, "")))


@pytest.mark.parametrize("contender", [OURS, LTNTORCH])
def test_small_rule(contender: str, setting: Setting, measure: Callable) -> None:
    """Ours is built anew at each call. LTNtorch's bare operators make no objects and no checks."""

    def ours(a: Tensor, b: Tensor) -> Tensor:
        return ff.forall("x", ff.atom(a, "x").implies(ff.atom(b, "x"))).value

    def theirs(a: Tensor, b: Tensor) -> Tensor:
        return forall(implies(a, b))

    if contender == LTNTORCH:
        ops = harness.require_ltn(setting.device).fuzzy_ops
        forall, implies = ops.AggregPMeanError(), ops.ImpliesReichenbach()
    inputs = [torch.rand(64, device=setting.device) for _ in range(2)]
    step = harness.forward_backward(ours if contender == OURS else theirs, *inputs)
    case = "A(x) → B(x), 64, against the bare operators"
    measure(case, contender, step, "1.3" if contender == LTNTORCH else "")
