"""Transitivity in the other logics and under the other quantifiers, forward plus backward."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness, plain, rules
from benchmarks.harness import COMPILED, LTNTORCH, OURS, PLAIN, Contender, Measure, Setting

STREAMED, CLAMPED = "streamed p-mean", "compiled with clamp"
LOGICS = {
    "Łukasiewicz": ("AndLuk", "ImpliesLuk"),
    "Gödel": ("AndMin", "ImpliesGodel"),
    "Goguen": ("AndProd", "ImpliesGoguen"),
}
AGGREGATORS = {"minimum": "AggregMin", "geometric": "AggregGeometricMean"}
on_the_cpu = pytest.mark.only_on("cpu")


def race(
    case: str,
    size: int,
    functions: dict[str, Callable[..., Tensor]],
    targets: dict[str, float],
    setting: Setting,
    measure: Measure,
) -> None:
    small = torch.rand(12, 12, device=setting.device)
    values = {name: run(small).item() for name, run in functions.items() if name != STREAMED}
    assert values == pytest.approx(dict.fromkeys(values, values[OURS]), abs=1e-5)

    relation = torch.rand([setting.size(size, 12)] * 2, device=setting.device)
    compiled = [name for name in (COMPILED, CLAMPED) if name in functions]
    timed = {**functions, **{name: harness.compiled(functions[name]) for name in compiled}}
    steps = {name: harness.forward_backward(run, relation) for name, run in timed.items()}
    measure(case, {name: Contender(step, targets.get(name)) for name, step in steps.items()})


def functions_of(shape: rules.Shape, ltn: Any) -> dict[str, Callable[..., Tensor]]:
    found = {OURS: rules.as_formula(shape, 2)}
    if ltn and (not shape.aggregator or hasattr(ltn.fuzzy_ops, shape.aggregator)):
        found[LTNTORCH] = rules.in_ltntorch(shape, 2, ltn)
    elif not ltn:
        found[PLAIN] = rules.on_the_grid(shape, 2, plain)
    return {**found, COMPILED: rules.on_the_grid(shape, 2, plain)}


@pytest.mark.parametrize("size", [256, pytest.param(700, marks=on_the_cpu)])
@pytest.mark.parametrize(
    "logic", ["Łukasiewicz", "Gödel", pytest.param("Goguen", marks=on_the_cpu)]
)
def test_logic(logic: str, size: int, setting: Setting, measure: Measure) -> None:
    shape = dataclasses.replace(rules.TRANSITIVE, logic=LOGICS[logic])
    functions = functions_of(shape, harness.ltn_on(setting.device))
    if logic == "Łukasiewicz":
        clamped = dataclasses.replace(shape, logic=("AndClamped", "ImpliesClamped"))
        functions[CLAMPED] = rules.on_the_grid(clamped, 2, plain)
    targets = {COMPILED: 2, CLAMPED: 2, LTNTORCH: 15} if size == 256 else {}
    race(f"{logic}, {size}", size, functions, targets, setting, measure)


@pytest.mark.parametrize("logic", [pytest.param("Łukasiewicz", marks=on_the_cpu), "product"])
@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_quantifier(aggregator: str, logic: str, setting: Setting, measure: Measure) -> None:
    """The p-mean has the same body and p = 2, or 2.5 where 2 would be contracted."""
    mean = dataclasses.replace(rules.TRANSITIVE, logic=LOGICS.get(logic, rules.PRODUCT))
    shape = dataclasses.replace(mean, aggregator=AGGREGATORS[aggregator])
    functions = functions_of(shape, harness.ltn_on(setting.device))
    functions[STREAMED] = rules.as_formula(mean, 2.5 if logic == "product" else 2)
    race(f"{logic}, 256, {aggregator} ∀", 256, functions, {STREAMED: 0.667}, setting, measure)


@on_the_cpu
@pytest.mark.parametrize(("name", "size"), [("2^24", 2**24), ("64", 64)])
@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_alone(aggregator: str, name: str, size: int, setting: Setting, measure: Measure) -> None:
    ours, eager = (getattr(ops, AGGREGATORS[aggregator])() for ops in (ff.fuzzy_ops, plain))
    x = torch.rand(setting.size(size, 12), device=setting.device)
    functions = {OURS: ours, PLAIN: eager, COMPILED: harness.compiled(eager)}
    steps = {who: Contender(harness.forward_backward(run, x)) for who, run in functions.items()}
    measure(f"the {aggregator} aggregator alone, {name}", steps)
