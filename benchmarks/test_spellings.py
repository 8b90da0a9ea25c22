"""Rules against their own best spelling, or the best PyTorch, forward plus backward."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness
from benchmarks.harness import COMPILED, OURS, Contender, Measure, Setting
from benchmarks.plain import lo
from benchmarks.results import BY_HAND
from benchmarks.test_sparse import like_road_r

pytestmark = pytest.mark.only_on("cpu")
ops = ff.fuzzy_ops
PLAIN_FORM, NESTED, ONE_MASK = "the plain form", "nested by hand", "one mask"
UNSHIFTED = ff.Logic(and_op=ops.AndProd(stable=False), or_op=ops.OrProbSum(stable=False))
LEVEL = 0.9  # the same time, within the noise
Rule = Callable[..., Tensor]


def race(
    measure: Measure,
    case: str,
    rules: dict[str, Rule],
    inputs: list[Tensor],
    target: float | None,
    agree: bool = True,
) -> None:
    """A rule by hand is also compiled."""
    for rule in rules.values() if agree else ():
        torch.testing.assert_close(rule(*inputs), rules[OURS](*inputs), atol=1e-4, rtol=1e-2)
    if BY_HAND in rules:
        rules = {**rules, COMPILED: harness.compiled(rules[BY_HAND])}
    steps = {name: harness.forward_backward(rule, *inputs) for name, rule in rules.items()}
    measure(case, {n: Contender(step, None if n == OURS else target) for n, step in steps.items()})


OF_CLAUSES: dict[str, Callable[[ff.Formula, ff.Formula], ff.Formula]] = {
    "a guard on the rows": lambda each, valid: ff.forall("x clause", each, where=valid),
    "each clause's own truth": lambda each, _: ff.forall("x", each),
    "each row's own truth": lambda each, _: ff.forall("clause", each),
    "a geometric ∀": lambda each, _: ff.forall(
        "x clause", each, aggregator=ops.AggregGeometricMean()
    ),
    "no shift": lambda each, _: ff.forall(
        "x clause", each, aggregator=ops.AggregPMeanError(stable=False)
    ).under(UNSHIFTED),
    "p = 2.5": lambda each, _: ff.forall("x clause", each, 2.5),
    "p = 20": lambda each, _: ff.forall("x clause", each, 20),
}


@pytest.mark.parametrize("batch", [256, 65_536])
@pytest.mark.parametrize("form", OF_CLAUSES)
def test_clauses(form: str, batch: int, setting: Setting, measure: Measure) -> None:
    module, table = ff.Clauses(like_road_r()), torch.rand(setting.size(batch, 3), 41)
    valid = ff.atom(torch.arange(len(table)) % 10 < 9, "x")

    def each(table: Tensor) -> ff.Formula:
        return module(ff.atom(table, "x label"), "label")

    rules = {
        OURS: lambda table: OF_CLAUSES[form](each(table), valid).value,
        PLAIN_FORM: lambda table: ff.forall("x clause", each(table)).value,
    }
    race(measure, f"243 clauses, batch of {batch:,}, {form}", rules, [table], 0.667, agree=False)


@pytest.mark.parametrize(
    ("bound", "count", "size"),
    [("a b c x y z", 200, 104), ("x y z", 200, 104), ("b c x y z", 30, 256)],
)
def test_template(bound: str, count: int, size: int, setting: Setting, measure: Measure) -> None:
    numbers = torch.randperm(25**3)[: setting.size(count, 3)]
    chain = ff.relation(torch.stack(torch.unravel_index(numbers, (25,) * 3)), "a b c", 25)

    def body(table: Tensor) -> ff.Formula:
        holds = ff.atom(table, "a x y")
        return (holds & holds("b y z")).implies(holds("c x z"))

    rules = {
        OURS: lambda table: ff.forall(bound, body(table), where=chain).value,
        NESTED: lambda t: ff.forall("a b c", ff.forall("x y z", body(t)), where=chain).value,
    }
    table = torch.rand(25, *[setting.size(size, 4)] * 2)
    case = f"{count} chain rules over {size}, one ∀ over {', '.join(bound.split())}"
    race(measure, case, rules, [table], LEVEL, agree=False)


@pytest.mark.parametrize(
    ("spelling", "size"),
    [
        ("A(w,x) ∧ B(x,y) ∧ C(y,z)", 128),
        ("A(w,x) ∧ B(x,y) ∧ C(y,z)", 32),
        ("A(w,x) ∧ (B(x,y) ∧ C(y,z))", 256),
        ("A(w,x) ∧ C(y,z) ∧ B(x,y), no shift", 128),
    ],
)
def test_maximum(spelling: str, size: int, setting: Setting, measure: Measure) -> None:
    logic: Any = UNSHIFTED if "no shift" in spelling else "product"
    texts = {
        OURS: f"exists[max] x, y: {spelling.removesuffix(', no shift')}",
        NESTED: "exists[max] y: (exists[max] x: A(w, x) & B(x, y)) & C(y, z)",
    }
    if "(B" in spelling:
        texts[NESTED] = "exists[max] x: A(w, x) & exists[max] y: B(x, y) & C(y, z)"
    rules: dict[str, Rule] = {
        name: lambda a, b, c, text=text: ff.rule(text, A=a, B=b, C=c).under(logic).value
        for name, text in texts.items()
    }
    tables = [torch.rand([setting.size(size, 4)] * 2) for _ in range(3)]
    race(measure, f"the maximum over x, y of {spelling}, {size}", rules, tables, LEVEL)


@pytest.mark.parametrize(
    ("spelling", "rows", "classes"),
    [
        ("no shift", 65_536, 124),
        ("no shift, logits and a mask", 65_536, 124),
        ("no shift", 4096, 300),
        ("the shift, logits and a mask", 65_536, 124),
    ],
)
def test_pairs_of_classes(
    spelling: str, rows: int, classes: int, setting: Setting, measure: Measure
) -> None:
    """With the shift, the one matrix product only comes near the value."""
    is_masked, is_shifted = "mask" in spelling, "no shift" not in spelling
    table = torch.randn(setting.size(rows, 12), setting.size(classes, 4))
    table, valid = table if is_masked else table.sigmoid(), torch.arange(len(table)) % 10 < 9

    def ours(table: Tensor) -> Tensor:
        score = ff.atom(table, "x c", logits=is_masked)
        where, mean = ff.atom(valid, "x") if is_masked else None, ops.AggregPMean(5, is_shifted)
        both = ff.exists("x", score & score("x d"), where=where, aggregator=mean)
        return (both if is_shifted else both.under(UNSHIFTED)).value

    def by_hand(table: Tensor) -> Tensor:
        scores = table.sigmoid() if is_masked else table
        powers = (lo(scores) if is_shifted else scores) ** 5
        powers = powers * valid[:, None] if is_masked else powers
        return (powers.T @ powers / (valid.sum() if is_masked else len(table))) ** (1 / 5)

    case = f"∃x S(x,c) ∧ S(x,d), p = 5, {rows:,} by {classes}, {spelling}"
    race(measure, case, {OURS: ours, BY_HAND: by_hand}, [table], None if is_shifted else 0.8)


@pytest.mark.parametrize(("p", "size"), [(2, 800), (2.5, 300)])
def test_guard_of_three_masks(p: float, size: int, setting: Setting, measure: Measure) -> None:
    table = torch.rand([setting.size(size, 6)] * 2)
    mask = ~torch.eye(len(table), dtype=torch.bool)

    def rule(table: Tensor, where: ff.Formula) -> Tensor:
        knows = ff.atom(table, "x y")
        return ff.forall("x y z", (knows & knows("y z")).implies(knows("x z")), p, where).value

    differ = ff.atom(mask, "x y")
    rules = {
        OURS: lambda table: rule(table, differ & differ("y z") & differ("x z")),
        ONE_MASK: lambda table: rule(table, differ),
    }
    case = f"transitivity where x, y and z differ, {size}, p = {p}"
    race(measure, case, rules, [table], None, agree=False)
