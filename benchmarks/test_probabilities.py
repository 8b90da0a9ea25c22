"""Exact probabilities, logarithms, counts and traced connectives, forward plus backward."""

import functools
import math
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness
from benchmarks.harness import COMPILED, OURS, PLAIN, Contender, Measure, Setting
from benchmarks.plain import hi, lo
from examples.long_sums import addition, totals_of

ops = ff.fuzzy_ops
NESTED, VALUE, BY_COLUMNS = "nested by hand", "its value", "eager, a column at a time"
Rule = Callable[..., Tensor]


def first_on_any_device(first: tuple[object, ...], *others: tuple[object, ...]) -> list[object]:
    """A GPU's nine minutes have room for the first case only."""
    return [first, *[pytest.param(*case, marks=pytest.mark.only_on("cpu")) for case in others]]


def contenders_of(
    rules: dict[str, Rule], targets: dict[str, float], *inputs: Tensor
) -> dict[str, Contender]:
    steps = {name: harness.forward_backward(rule, *inputs) for name, rule in rules.items()}
    return {name: Contender(step, targets.get(name)) for name, step in steps.items()}


def nested_addition(digits: int) -> str:
    text = ""
    for k in range(digits):
        carry, declared, earlier = (f"c{k}", f", c{k} < 2", f" & ({text})") if k else ("0", "", "")
        handed_on = f"c{k + 1}" if k + 1 < digits else f"total(i, {digits})"
        text = (
            f"exists[sum] a, b{declared} "
            f"where a + b + {carry} == total(i, {k}) + 10 * {handed_on}: "
            f"Digit(i, 0, {k}, a) & Digit(i, 1, {k}, b){earlier}"
        )
    return f"forall[prod] i: {text}"


@pytest.mark.parametrize(
    ("digits", "batch"), first_on_any_device((15, 32), (4, 32), (15, 512), (50, 32)), ids=str
)
def test_carry_chain(digits: int, batch: int, setting: Setting, measure: Measure) -> None:
    """The rival finds all the columns at once, and rescales the carry in place of logarithms."""
    digits = setting.size(digits, 2)
    total = totals_of(torch.randint(10, (batch, 2, digits))).to(setting.device)
    pair_sums = (torch.arange(10)[:, None] + torch.arange(10)).flatten().to(setting.device)
    by_sum = torch.nn.functional.one_hot(pair_sums + 1, 21).float()  # from -1 to 19
    needed = torch.tensor([1, 11, 0, 10], device=setting.device)  # for each carry in and out

    def by_hand(logits: Tensor) -> Tensor:
        first, second = logits.softmax(-1).unbind(1)
        sums = (first[..., None] * second[..., None, :]).flatten(-2) @ by_sum
        units, *others = (
            sums.gather(-1, total[:, :-1, None] + needed).unflatten(-1, (2, 2)).unbind(1)
        )
        carry, scales = units[:, 0], []
        for column in others:
            scales.append(carry.detach().sum(-1, keepdim=True))
            carry = ((carry / scales[-1])[..., None] * column).sum(1)
        return torch.cat([*scales, carry.gather(1, total[:, -1:])]).log().sum()

    def by_columns(logits: Tensor) -> Tensor:
        """The rule's own order of work, as one would first write it."""
        first, second = logits.softmax(-1).unbind(1)
        carry, scales = torch.eye(2, device=setting.device)[:1], []
        for k in range(digits):
            sums = (first[:, k, :, None] * second[:, k, None, :]).flatten(1) @ by_sum
            column = sums.gather(1, total[:, k, None] + needed).unflatten(1, (2, 2))
            carry = (carry[..., None] * column).sum(1)
            scales.append(carry.detach().sum(-1, keepdim=True))
            carry = carry / scales[-1]
        return torch.cat([*scales, carry.gather(1, total[:, -1:])]).log().sum()

    def as_a_theory(text: str) -> Rule:
        theory = ff.Theory([text], logic="probability", aggregator=ops.AggregProd())
        return lambda z: theory(Digit=ff.atom(z, "i n k d", logits="d"), total=total).log_value

    rules = {
        OURS: as_a_theory(addition(digits)),
        PLAIN: by_hand,
        COMPILED: harness.compiled(by_hand),
    }
    rules[BY_COLUMNS], rules[NESTED] = by_columns, as_a_theory(nested_addition(digits))
    logits = torch.randn(batch, 2, digits, 10, device=setting.device)
    for rival in (by_hand, by_columns):
        assert rules[OURS](logits).item() == pytest.approx(rival(logits).item(), rel=1e-5)
    contenders = contenders_of(rules, {PLAIN: 3, BY_COLUMNS: 3, COMPILED: 1}, logits)
    measure(f"the carry chain of {digits} digits, batch of {batch}", contenders)


def transitivity(table: Tensor, p: float = 2) -> ff.Formula:
    r = ff.atom(table, "x y")
    return ff.forall("x y z", (r & r("y z")).implies(r("x z")), p)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(("size", "p"), [(256, 2), (256, 2.5), (32, 2)], ids=str)
def test_log_value(size: int, p: float, setting: Setting, measure: Measure) -> None:
    rules = {
        OURS: lambda t: transitivity(t, p).log_value,
        VALUE: lambda t: transitivity(t, p).value,
    }
    table = torch.rand(size := setting.size(size, 8), size)
    measure(
        f"log_value of transitivity, {size}, p = {p}", contenders_of(rules, {VALUE: 0.5}, table)
    )


@pytest.mark.only_on("cpu")
def test_log_value_of_a_product(setting: Setting, measure: Measure) -> None:
    """Its value underflows, so no plain pass will do."""

    def rule(table: Tensor) -> ff.Formula:
        r = ff.atom(table, "x y")
        body = (r & r("y z")).implies(r("x z"))
        return ff.forall("x y z", body, aggregator=ops.AggregProd()).under("probability")

    rules = {OURS: lambda t: rule(t).log_value, VALUE: lambda t: rule(t).value}
    table = torch.rand(size := setting.size(256, 8), size)
    case = f"log_value of transitivity, {size}, as a product"
    measure(case, contenders_of(rules, {VALUE: 0.5}, table))


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("rows", [64, 16_384])
def test_logltn(rows: int, setting: Setting, measure: Measure) -> None:
    logs = torch.nn.functional.logsigmoid
    mean, geometric = ops.AggregPMean(4, stable=False), ops.AggregGeometricMean(stable=False)

    def ours(a: Tensor, b: Tensor) -> Tensor:
        both = ff.atom(a, "x y", logits=True) & ~ff.atom(b, "x y", logits=True)
        rule = ff.forall("x", ff.exists("y", both, aggregator=mean), aggregator=geometric)
        return rule.under("probability").log_value

    def by_hand(a: Tensor, b: Tensor) -> Tensor:
        return ((4 * (logs(a) + logs(-b))).logsumexp(1).mean() - math.log(a.shape[1])) / 4

    tables = [30 * torch.randn(setting.size(rows, 4), 64) for _ in range(2)]
    assert ours(*tables).item() == pytest.approx(by_hand(*tables).item(), rel=1e-5, abs=1e-5)
    rules = {OURS: ours, PLAIN: by_hand, COMPILED: harness.compiled(by_hand)}
    measure(f"logLTN's ∀x ∃y A ∧ ¬B, {rows:,} by 64 logits", contenders_of(rules, {}, *tables))


def yager(u: Tensor, v: Tensor, p: float) -> Tensor:
    return (1 - ((1 - hi(u)) ** p + (1 - hi(v)) ** p) ** (1 / p)).clamp_min(0)


def hamacher(u: Tensor, v: Tensor, gamma: float) -> Tensor:
    u, v = lo(u), lo(v)
    return u * v / (gamma + (1 - gamma) * (u + v - u * v))


T_NORMS = {"Yager": (ops.AndYager, yager), "Hamacher": (ops.AndHamacher, hamacher)}


@pytest.mark.parametrize(
    ("name", "parameter", "size"),
    first_on_any_device(
        ("Yager", 2, 256),
        ("Yager", 2, 700),
        ("Yager", 2.5, 256),
        ("Yager", 2, 32),
        ("Hamacher", 0.5, 256),
    ),
    ids=str,
)
def test_parametric_transitivity(
    name: str, parameter: float, size: int, setting: Setting, measure: Measure
) -> None:
    """The rival's parameter is a constant of its code, and ours is not."""
    kind, t_norm = T_NORMS[name]
    logic = ff.Logic(and_op=kind(parameter))

    def by_hand(table: Tensor) -> Tensor:
        falsities = lo(t_norm(table[..., None], table, parameter)) * (1 - hi(table[:, None]))
        return 1 - lo(falsities).square().mean().sqrt()

    rules = {
        OURS: lambda t: transitivity(t).under(logic).value,
        COMPILED: harness.compiled(by_hand),
    }
    table = torch.rand(size := setting.size(size, 8), size, device=setting.device)
    corner = table[:8, :8]
    assert rules[OURS](corner).item() == pytest.approx(by_hand(corner).item(), abs=1e-5)
    contenders = contenders_of(rules, {COMPILED: 2}, table)
    measure(f"{name}'s transitivity, {size}, parameter {parameter}", contenders)


def exactly_one(truths: Tensor) -> Tensor:
    """Along the last axis, with no division that a truth of 1 would break."""
    none, one = 1 - truths[..., 0], truths[..., 0]
    for truth in truths.unbind(-1)[1:]:
        none, one = none * (1 - truth), one * (1 - truth) + none * truth
    return one


def exactly_one_by_odds(truths: Tensor) -> Tensor:
    falsities = (1 - truths).clamp_min(1e-7)
    return falsities.log().sum(-1).exp() * (truths / falsities).sum(-1)


@pytest.mark.parametrize(
    ("boards", "kinds"), first_on_any_device((256, 1), (256, 4), (16, 4), (4096, 4)), ids=str
)
def test_sudoku(boards: int, kinds: int, setting: Setting, measure: Measure) -> None:
    """A row is (band, r) and a column (stack, c). The kinds are cells, rows, columns and boxes."""
    axes = ["b", "band", "r", "stack", "c", "d"]
    counted = [["d"], ["stack", "c"], ["band", "r"], ["r", "c"]][:kinds]
    texts = [
        f"forall {', '.join(n for n in axes if n not in own)}: "
        f"exactly[1] {', '.join(own)}: Has({', '.join(axes)})"
        for own in counted
    ]
    theory = ff.Theory(texts)

    def by_hand(count: Rule, has: Tensor) -> Tensor:
        errors = []
        for own in counted:
            dims = [axes.index(name) for name in own]
            groups = has.movedim(dims, [*range(-len(dims), 0)]).flatten(-len(dims))
            errors.append(lo(1 - count(groups)).square().mean().sqrt())
        return lo(torch.stack(errors)).square().mean().sqrt()

    rules: dict[str, Rule] = {OURS: lambda has: theory(Has=has).loss}
    for suffix, count in (("", exactly_one), (", by odds", exactly_one_by_odds)):
        rules[PLAIN + suffix] = rival = functools.partial(by_hand, count)
        rules[COMPILED + suffix] = harness.compiled(rival)
    has = torch.randn(setting.size(boards, 2), 3, 3, 3, 3, 9, device=setting.device).softmax(-1)
    assert rules[OURS](has).item() == pytest.approx(rules[PLAIN](has).item(), abs=1e-5)
    what = "cells" if kinds == 1 else "cells, rows, columns and boxes"
    contenders = contenders_of(rules, dict.fromkeys([*rules][1:], 2), has)
    measure(f"exactly one of 9, the {what} of {boards:,} Sudoku boards", contenders)
