"""Rules as text, forward plus backward, from their tables to the gradients. Ranges are checked."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness, plain
from benchmarks.harness import COMPILED, LTNTORCH, OURS, PLAIN, Contender, Measure, Setting
from benchmarks.rules import SMOKERS
from benchmarks.test_sparse import as_module, by_logarithms, like_road_r, on_the_cpu

CLAUSES, WARM, WITH_A_MASK = "Clauses", "a known size", "with a stored mask"
Loss = Callable[..., Tensor]


def race(
    measure: Measure,
    case: str,
    losses: dict[str, Loss],
    tensors: list[Tensor],
    targets: dict[str, float],
) -> None:
    """The plain one is also compiled."""
    values = {name: loss(*tensors).item() for name, loss in losses.items()}
    assert values == pytest.approx(dict.fromkeys(values, values[OURS]), abs=1e-4)
    if PLAIN in losses:
        losses = {**losses, COMPILED: harness.compiled(losses[PLAIN])}
    steps = {name: harness.forward_backward(loss, *tensors) for name, loss in losses.items()}
    measure(case, {name: Contender(step, targets.get(name)) for name, step in steps.items()})


# Each is also written with a library's operators.
SMALL_RULES = {
    "forall x: A(x) -> B(x)": lambda ops: lambda a, b: ops.implies(a, b),
    "forall x: ~(A(x) & B(x))": lambda ops: lambda a, b: 1 - ops.both(a, b),
    "forall x, y: A(x) -> B(y)": lambda ops: lambda a, b: ops.implies(a[:, None], b),
}


class Operators:
    def __init__(self, library: Any) -> None:
        self.both, self.implies = library.AndProd(), library.ImpliesReichenbach()
        self.forall, self.exists = library.AggregPMeanError, library.AggregPMean


@pytest.mark.parametrize(
    ("text", "size", "target"),
    [
        ("forall x: A(x) -> B(x)", 64, 2.2),
        pytest.param("forall x: ~(A(x) & B(x))", 1000, None, marks=on_the_cpu),
        pytest.param("forall x, y: A(x) -> B(y)", 30, None, marks=on_the_cpu),
    ],
)
def test_one_rule(
    text: str, size: int, target: float | None, setting: Setting, measure: Measure
) -> None:
    """LTNtorch's bare operators make no objects and no checks, and leave out the mean of rules."""
    ltn, theory = harness.ltn_on(setting.device), ff.Theory([text])

    def with_operators(ops: Operators) -> Loss:
        body, forall = SMALL_RULES[text](ops), ops.forall()
        return lambda a, b: forall(body(a, b))

    losses = {OURS: lambda a, b: theory(A=a, B=b).value, PLAIN: with_operators(Operators(plain))}
    if ltn:
        losses[LTNTORCH] = with_operators(Operators(ltn.fuzzy_ops))
    tensors = [torch.rand(size, device=setting.device) for _ in range(2)]
    race(measure, f"{text}, {size:,}", losses, tensors, {LTNTORCH: target} if target else {})


def smokers_facts(people: int, device: torch.device) -> dict[str, Tensor]:
    """Those of `ordinary.smokers`."""
    x = torch.arange(people, device=device)
    is_first = x < people * 4 // 7
    return {
        "known": (is_first[:, None] == is_first) & (x[:, None] != x),
        "befriended": (x[:, None] + x) % 3 == 0,
        "smoker": x % 2 == 0,
        "examined": is_first,
        "sick": x % 4 == 0,
    }


def plain_smokers(facts: dict[str, Tensor]) -> Loss:
    ops = Operators(plain)
    iff, implies, forall = plain.Equiv(ops.both, ops.implies), ops.implies, ops.forall
    befriended, smoker, sick = (facts[name].float() for name in ("befriended", "smoker", "sick"))

    def value(friends: Tensor, smokes: Tensor, ill: Tensor) -> Tensor:
        truths = [
            forall()(iff(friends, befriended), mask=facts["known"]),
            forall()(iff(smokes, smoker)),
            forall()(iff(ill, sick), mask=facts["examined"]),
            forall(5)(1 - friends.diagonal()),
            forall(5)(implies(friends, friends.T)),
            forall()(ops.exists(6)(friends, 1)),
            forall()(implies(ops.both(friends, smokes[:, None]), smokes)),
            forall()(implies(smokes, ill)),
            forall()(implies(1 - ill, 1 - smokes)),
        ]
        return forall()(torch.stack(truths))

    return value


@pytest.mark.parametrize("people", [14, pytest.param(100, marks=on_the_cpu)])
def test_smokers(people: int, setting: Setting, measure: Measure) -> None:
    facts = smokers_facts(people, setting.device)
    theory = ff.Theory(SMOKERS, symbols=facts)

    def ours(friends: Tensor, smokes: Tensor, ill: Tensor) -> Tensor:
        return theory(Friends=friends, Smokes=smokes, Ill=ill).value

    shapes = (people, people), (people,), (people,)
    tables = [torch.rand(shape, device=setting.device) for shape in shapes]
    targets = {PLAIN: 4, COMPILED: 1} if people == 14 else {}
    case = f"the nine rules of smokers and friends, {people} people"
    race(measure, case, {OURS: ours, PLAIN: plain_smokers(facts)}, tables, targets)


def as_a_disjunction(clause: list[int]) -> str:
    return " | ".join([f"{'~' * (k < 0)}Has(x, {abs(k) - 1})" for k in clause])


def as_an_implication(clause: list[int]) -> str:
    premises = " & ".join([f"Has(x, {-k - 1})" for k in clause if k < 0])
    conclusions = as_a_disjunction([k for k in clause if k > 0])
    if premises and conclusions:
        return f"{premises} -> {conclusions}"
    return conclusions or f"~({premises})"


SPELLINGS = {"disjunctions": as_a_disjunction, "implications": as_an_implication}


@on_the_cpu
@pytest.mark.parametrize(
    ("spelling", "batch"), [("disjunctions", 256), ("implications", 32), ("implications", 4096)]
)
def test_clauses_as_text(spelling: str, batch: int, setting: Setting, measure: Measure) -> None:
    """A chain of `|` shifts at each link, and so differs from a clause by a few eps."""
    clauses, device = like_road_r()[:: setting.size(1, 40)], setting.device
    theory = ff.Theory([f"forall x: {SPELLINGS[spelling](clause)}" for clause in clauses])
    losses = {
        OURS: lambda table: theory(Has=table).value,
        CLAUSES: as_module(clauses, device),
        PLAIN: by_logarithms(clauses, 41, device),
    }
    table = torch.rand(batch, 41, device=device)
    targets = {CLAUSES: 0.5} if batch == 256 else {}
    race(measure, f"243 rules as {spelling}, batch of {batch:,}", losses, [table], targets)


@on_the_cpu
@pytest.mark.parametrize("count", [1, 6])
def test_a_new_batch_size(count: int, setting: Setting, measure: Measure) -> None:
    """No pair of a batch size and a number of labels comes twice. Both contenders slice alike."""
    rules = [f"forall x, c: A(x, c) -> {'~' * (n % 2)}B(x, c)" for n in range(2)]
    rules += ["forall x: exists c: A(x, c)", "forall c: exists[p=4] x: B(x, c)"]
    rules += ["forall x: A(x, 0) | B(x, 1)", "forall x: A(x, 2) | B(x, 0)"]
    theory, whole = ff.Theory(rules[:count]), torch.rand(2, 2**17)
    sizes = [*itertools.product(range(16, 256), range(4, 16), range(16, 64))]
    random.Random(0).shuffle(sizes)

    def step(batch: int, labels: int, stride: int) -> None:
        a, b = (row.as_strided((batch, labels), (stride, 1)).requires_grad_() for row in whole)
        torch.autograd.grad(theory(A=a, B=b).value, [a, b])

    unseen, known = iter(sizes[8:]), itertools.cycle(sizes[:8])
    contenders = {
        OURS: Contender(lambda: step(*next(unseen))),
        WARM: Contender(lambda: step(*next(known)), 0.667),
    }
    for _ in range(1000):  # each order of magnitude is planned once
        contenders[OURS].step()
    measure(f"a size never seen before, {count} rule{'s' * (count > 1)}", contenders)


@on_the_cpu
def test_a_comparison(setting: Setting, measure: Measure) -> None:
    size = setting.size(2048, 12)
    computed, stored = (
        ff.Theory([f"forall[p=2.5] x, y where {guard}: A(x) -> B(y)"])
        for guard in ("x != y", "others(x, y)")
    )
    others = ~torch.eye(size, dtype=torch.bool, device=setting.device)
    ops, tensors = Operators(plain), [torch.rand(size, device=setting.device) for _ in range(2)]
    losses = {
        OURS: lambda a, b: computed(A=a, B=b).value,
        WITH_A_MASK: lambda a, b: stored(A=a, B=b, others=others).value,
        PLAIN: lambda a, b: ops.forall(2.5)(ops.implies(a[:, None], b), mask=others),
    }
    race(measure, "A(x) → B(y) where x != y, 2,048, p = 2.5", losses, tensors, {})


ADDITION = "forall i: exists a, b where a + b == total(i): Digit(left(i), a) & Digit(right(i), b)"


@pytest.mark.parametrize("pairs", [pytest.param(32, marks=on_the_cpu), 16384])
def test_addition(pairs: int, setting: Setting, measure: Measure) -> None:
    count, device = setting.size(pairs, 5), setting.device
    left, right = torch.randint(1400, (2, count), device=device)
    total, digits = torch.randint(19, (count,), device=device), torch.arange(10, device=device)
    theory, ops = ff.Theory([ADDITION]), Operators(plain)

    def by_hand(digit: Tensor) -> Tensor:
        first, second = map(functools.partial(digit.index_select, 0), (left, right))
        adds_up = digits[:, None] + digits == total[:, None, None]
        both = ops.both(first[:, :, None], second[:, None])
        return ops.forall()(ops.exists()(both, (1, 2), adds_up))

    def ours(digit: Tensor) -> Tensor:
        return theory(Digit=digit, left=left, right=right, total=total).value

    table = torch.rand(1400, 10, device=device)
    case = f"digit sums as text, {pairs:,} pairs"
    race(measure, case, {OURS: ours, PLAIN: by_hand}, [table], {})
