"""Graphs and rule sets, forward plus backward, against PyTorch written by hand for each case."""

import importlib.util
import random
from collections.abc import Callable
from functools import reduce
from typing import Any

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness, plain
from benchmarks.harness import COMPILED, LTNTORCH, OURS, Contender, Measure, Setting
from benchmarks.plain import hi, lo
from benchmarks.results import BY_HAND

KLAY, ALL_TRUE = "KLay", "all true"
Rule = Callable[..., Tensor]
on_the_cpu = pytest.mark.only_on("cpu")
GRAPHS = {
    "2 million edges": (100_000, 2_000_000, 16),
    "200,000 edges": (100_000, 200_000, 16),
    "Cora's size": (2708, 10_556, 7),
}
# As many clauses as ROAD-R has, by their positive and negative literals.
ROAD_R_SHAPES = {
    (0, 2): 214, (1, 1): 1, (2, 1): 5, (6, 1): 1, (7, 1): 6,
    (8, 1): 7, (10, 0): 1, (11, 1): 1, (14, 0): 1, (14, 1): 6,
}  # fmt: skip


def race(
    measure: Measure, case: str, rules: dict[str, Rule], x: Tensor, target: float | None
) -> None:
    """The rule by hand is also compiled."""
    values = {name: rule(x).item() for name, rule in rules.items()}
    assert values == pytest.approx(dict.fromkeys(values, values[OURS]), abs=1e-4)
    if BY_HAND in rules:
        rules = {**rules, COMPILED: harness.compiled(rules[BY_HAND])}
    targets = dict.fromkeys([BY_HAND, COMPILED, LTNTORCH], target)
    steps = {name: harness.forward_backward(rule, x) for name, rule in rules.items()}
    measure(case, {name: Contender(step, targets.get(name)) for name, step in steps.items()})


def forall_of_falsities(falsities: Tensor) -> Tensor:
    return 1 - lo(falsities).square().mean().sqrt()


def graph(name: str, setting: Setting) -> tuple[Tensor, Tensor]:
    """Truth values for its nodes, and its edges, sorted as PyG's are."""
    nodes, count, classes = GRAPHS[name]
    nodes = setting.size(nodes, 12)
    edges = torch.randint(nodes, (2, setting.size(count, 40))).unique(dim=1)
    return torch.rand(nodes, classes, device=setting.device), edges.to(setting.device)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[on_the_cpu] * ("200" in n)) for n in GRAPHS]
)
def test_edges(name: str, setting: Setting, measure: Measure) -> None:
    table, edges = graph(name, setting)
    edge = ff.relation(edges, "x y", len(table))

    def ours(table: Tensor) -> Tensor:
        body = ff.atom(table, "x c").implies(ff.atom(table, "y c"))
        return ff.forall("x y c", body, where=edge).value

    def by_hand(table: Tensor) -> Tensor:
        premises, failures = lo(table), 1 - hi(table)
        return forall_of_falsities(
            premises.index_select(0, edges[0]) * failures.index_select(0, edges[1])
        )

    target = None if "200" in name else 1.5
    race(measure, f"C(x,c) → C(y,c), {name}", {OURS: ours, BY_HAND: by_hand}, table, target)


@pytest.mark.parametrize("name", ["2 million edges", pytest.param("Cora's size", marks=on_the_cpu)])
def test_neighbours(name: str, setting: Setting, measure: Measure) -> None:
    table, edges = graph(name, setting)
    edge, degrees = ff.relation(edges, "x y", len(table)), edges[0].bincount(minlength=len(table))
    has_any, divisors = degrees[:, None] > 0, degrees.clamp_min(1)[:, None]

    def ours(table: Tensor) -> Tensor:
        return ff.forall("x c", ff.exists("y", ff.atom(table, "y c"), where=edge)).value

    def by_hand(table: Tensor) -> Tensor:
        powers = lo(table).square().index_select(0, edges[1])
        means = torch.zeros_like(table).index_add(0, edges[0], powers) / divisors
        return forall_of_falsities(1 - means.where(has_any, 1).sqrt().where(has_any, 0))

    race(measure, f"∀x,c ∃y:[edge] C(y,c), {name}", {OURS: ours, BY_HAND: by_hand}, table, 1.5)


def like_road_r(copies: int = 1) -> list[list[int]]:
    rng, clauses = random.Random(0), []
    for (positive, negative), count in ROAD_R_SHAPES.items():
        for _ in range(count * copies):
            labels = rng.sample(range(1, 42), positive + negative)
            clauses.append([*labels[:positive], *[-label for label in labels[positive:]]])
    return clauses


def as_module(clauses: list[list[int]], device: torch.device) -> Rule:
    module = ff.Clauses(clauses).to(device)
    return lambda table: ff.forall("x clause", module(ff.atom(table, "x label"), "label")).value


def by_logarithms(clauses: list[list[int]], labels: int, device: torch.device) -> Rule:
    """Each product of falsities is a sum of logarithms, and so all are one matrix product."""
    members = torch.zeros(2 * labels, len(clauses))
    for number, clause in enumerate(clauses):
        members[[k - 1 if k > 0 else labels - k - 1 for k in clause], number] = 1
    members = members.to(device)
    return lambda t: forall_of_falsities((lo(torch.cat([1 - t, t], 1)).log() @ members).exp())


def in_klay(clauses: list[list[int]], device: torch.device) -> Rule:
    import klay

    circuit = klay.Circuit()
    for clause in clauses:
        circuit.set_root(circuit.and_node([circuit.literal_node(-k) for k in clause]))
    module = torch.vmap(circuit.to_torch_module(semiring="real", compile=False).to(device))
    return lambda table: forall_of_falsities(module(lo(table), lo(1 - table)))


@pytest.mark.parametrize(
    ("copies", "batch", "target"),
    [
        pytest.param(1, 256, 3, marks=on_the_cpu),
        (1, 65_536, 5),
        pytest.param(10, 65_536, None, marks=on_the_cpu),
    ],
)
def test_clauses(
    copies: int, batch: int, target: float | None, setting: Setting, measure: Measure
) -> None:
    clauses, device = like_road_r(copies), setting.device
    rules = {OURS: as_module(clauses, device), BY_HAND: by_logarithms(clauses, 41, device)}
    if importlib.util.find_spec("klay") and batch == 256:  # it takes minutes over the large batch
        rules[KLAY] = in_klay(clauses, device)
    table = torch.rand(setting.size(batch, 3), 41, device=device)
    race(
        measure,
        f"{len(clauses):,} clauses over 41 labels, batch of {batch:,}",
        rules,
        table,
        target,
    )


@pytest.mark.parametrize("spelling", ["clauses", pytest.param("a relation", marks=on_the_cpu)])
def test_hierarchy(spelling: str, setting: Setting, measure: Measure) -> None:
    labels, count = setting.size(4100, 12), setting.size(5800, 15)
    children = torch.cat([torch.arange(1, labels), torch.randint(1, labels, (count - labels + 1,))])
    edges = torch.stack([children, (torch.rand(count) * children).long()]).unique(dim=1)
    as_clauses = as_module(
        [[-child - 1, parent + 1] for child, parent in edges.T.tolist()], setting.device
    )
    edges = edges.to(setting.device)
    is_a = ff.relation(edges, "a b", labels)

    def as_relation(table: Tensor) -> Tensor:
        label = ff.atom(table, "x a")
        return ff.forall("x a b", label.implies(label("x b")), where=is_a).value

    def by_hand(table: Tensor) -> Tensor:
        rows = table.T.contiguous()
        return forall_of_falsities(
            lo(rows.index_select(0, edges[0])) * lo(1 - rows.index_select(0, edges[1]))
        )

    rules = {OURS: as_clauses if spelling == "clauses" else as_relation, BY_HAND: by_hand}
    table = torch.rand(setting.size(256, 3), labels, device=setting.device)
    race(measure, f"5,800 edges over 4,100 labels, batch of 256, as {spelling}", rules, table, 2)


def test_template(setting: Setting, measure: Measure) -> None:
    """With the 25 relations and 104 entities of the Kinships data."""
    numbers = torch.randperm(25**3)[: setting.size(200, 3)].sort().values
    triples = torch.stack(torch.unravel_index(numbers, (25,) * 3)).to(setting.device)
    chain = ff.relation(triples, "a b c", 25)

    def ours(table: Tensor) -> Tensor:
        holds = ff.atom(table, "a x y")
        body = (holds & holds("b y z")).implies(holds("c x z"))
        return ff.forall("a b c", ff.forall("x y z", body), where=chain).value

    def by_hand(table: Tensor) -> Tensor:
        return plain.chains_by_algebra(*[table.index_select(0, column) for column in triples])

    table = torch.rand(25, *[setting.size(104, 4)] * 2, device=setting.device)
    race(
        measure,
        "200 chain rules over 104, as one template",
        {OURS: ours, BY_HAND: by_hand},
        table,
        1,
    )


def test_knowledge_base(setting: Setting, measure: Measure) -> None:
    """Each builds its formulas anew at each step, from the same 41 columns."""
    clauses, ltn = like_road_r()[:: setting.size(1, 40)], harness.ltn_on(setting.device)
    if ltn is None:
        pytest.skip("it needs LTNtorch")
    ops = ltn.fuzzy_ops
    negate, either = ltn.Connective(ops.NotStandard()), ltn.Connective(ops.OrProbSum())
    forall, satisfaction = ltn.Quantifier(ops.AggregPMeanError(), "f"), ops.SatAgg()
    table = torch.rand(setting.size(256, 3), 41, device=setting.device)
    x = ltn.Variable("x", table.detach())

    def bodies(atoms: list[Any], negate: Any, either: Any) -> list[Any]:
        literals = {k + 1: atom for k, atom in enumerate(atoms)}
        literals.update({-k - 1: negate(atom) for k, atom in enumerate(atoms)})
        return [reduce(either, [literals[k] for k in clause]) for clause in clauses]

    def ours(table: Tensor) -> Tensor:
        atoms = [ff.atom(column, "x") for column in table.T.contiguous()]
        disjunctions = bodies(atoms, ff.Formula.negated, ff.Formula.__or__)
        return ff.KnowledgeBase([ff.forall("x", body) for body in disjunctions]).value

    def theirs(table: Tensor) -> Tensor:
        atoms = [ltn.LTNObject(column, ["x"]) for column in table.T.contiguous()]
        return satisfaction(*[forall(x, body) for body in bodies(atoms, negate, either)])

    case = "243 clauses as a knowledge base, batch of 256"
    race(measure, case, {OURS: ours, LTNTORCH: theirs}, table, 15)


@pytest.mark.parametrize("p", [pytest.param(2, marks=on_the_cpu), 2.5])
@pytest.mark.parametrize("pattern", ["at random", pytest.param("in a band", marks=on_the_cpu)])
def test_dense_guard(pattern: str, p: float, setting: Setting, measure: Measure) -> None:
    places = torch.arange(nodes := setting.size(2000, 12), device=setting.device)
    rare = torch.rand(nodes, nodes, device=setting.device) < 0.01
    rare = rare if pattern == "at random" else (places - places[:, None]).abs() <= 10
    table = torch.rand(nodes, 16, device=setting.device)

    def under(mask: Tensor) -> harness.Step:
        def rule(table: Tensor) -> Tensor:
            body = ff.atom(table, "x c").iff(ff.atom(table, "y c"))
            return ff.forall("x y c", body, p, where=ff.atom(mask, "x y")).value

        return harness.forward_backward(rule, table)

    steps = {OURS: Contender(under(rare)), ALL_TRUE: Contender(under(torch.ones_like(rare)), 4)}
    measure(f"C(x,c) ↔ C(y,c), 2,000 by 16, p = {p}, a dense guard 1% true {pattern}", steps)


def test_violations(setting: Setting, measure: Measure) -> None:
    """There is no backward."""
    table = torch.rand([setting.size(600, 6)] * 2, device=setting.device)

    def ours() -> Tensor:
        knows = ff.atom(table, "x y")
        return ff.violations(
            ff.forall("x y z", (knows & knows("y z")).implies(knows("x z")))
        ).truths

    def by_hand() -> Tensor:
        grid = plain.ImpliesReichenbach()(plain.AndProd()(table[:, :, None], table), table[:, None])
        return grid.flatten().topk(10, largest=False).values

    torch.testing.assert_close(ours(), by_hand())
    measure("violations of transitivity, 600", {OURS: Contender(ours), BY_HAND: Contender(by_hand)})
