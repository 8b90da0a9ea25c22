"""Holds the estimates of `explain` against the time and the memory that rules take on the CPU."""

import statistics
import timeit
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness, results
from benchmarks.test_hierarchies import class_tree, like_an_ontology
from benchmarks.test_sparse import like_road_r
from benchmarks.test_spellings import OF_CLAUSES, UNSHIFTED
from fastfuzzy._formula import explanation

ops = ff.fuzzy_ops
Case = tuple[str, Tensor, Callable[[Tensor], ff.Formula]]
_LEAST_BYTES = 2**22  # resident memory shows nothing finer


def text(
    rule: str, logic: ff.Logic | str = "product", **others: object
) -> Callable[..., ff.Formula]:
    return lambda table: ff.rule(rule, T=table, **others).under(logic)


def of_clauses() -> Iterator[Case]:
    module, valid = ff.Clauses(like_road_r()), ff.atom(torch.rand(65_536) < 0.9, "x")
    for name, form in OF_CLAUSES.items():
        rule = lambda table, form=form: form(module(ff.atom(table, "x label"), "label"), valid)  # noqa: E731
        yield f"clauses, {name}", torch.rand(65_536, 41), rule


def of_hierarchies() -> Iterator[Case]:
    child, parent = edges = class_tree((4, 20, 124))
    siblings = child[((parent[:, None] == parent) & (child[:, None] < child)).nonzero().T]
    is_a, sibling = (ff.relation(pairs, "a b", 148) for pairs in (edges, siblings))
    logits = torch.randn(2, 148, 128, 128).to(torch.bfloat16, memory_format=torch.channels_last)
    for name, rule, relation in (
        ("child implies parent", "a, b where R(a, b): T(n, a, h, w) -> T(n, b, h, w)", is_a),
        ("siblings exclude", "a, b where R(a, b): ~(T(n, a, h, w) & T(n, b, h, w))", sibling),
        (
            "parent implies a child",
            "b < 24: T(n, b, h, w) -> exists[max] a where R(a, b): T(n, a, h, w)",
            is_a,
        ),
    ):
        whole = text(f"forall n, h, w, {rule}", R=relation)
        yield name, logits, lambda z, whole=whole: whole(ff.atom(z, "n a h w", logits=True))
    descends = ff.closure(ff.relation(like_an_ontology(4126), "d c", 4126), reflexive=True)
    for batch in (4, 256):
        rule = text("exists[max] d where descends(d, c): T(x, d)", descends=descends)
        yield f"the maximum over descendants, batch of {batch}", torch.rand(batch, 4126), rule


def of_dense_rules() -> Iterator[Case]:
    triples = torch.stack(torch.unravel_index(torch.randperm(25**3)[:200], (25,) * 3))
    chain, body = ff.relation(triples, "a b c", 25), "T(a, x, y) & T(b, y, z) -> T(c, x, z)"
    for bound in ("a, b, c, x, y, z", "x, y, z"):
        rule = text(f"forall {bound} where chain(a, b, c): {body}", chain=chain)
        yield f"chain rules over {bound}", torch.rand(25, 104, 104), rule
    yield "a maximum", torch.rand(256, 256), text("exists[max] x, y: T(w, x) & T(x, y) & T(y, z)")

    def pairs(table: Tensor) -> ff.Formula:
        score, mean = ff.atom(table, "x c"), ops.AggregPMean(5, stable=False)
        return ff.exists("x", score & score("x d"), aggregator=mean).under(UNSHIFTED)

    yield "pairs of classes", torch.rand(65_536, 124), pairs
    valid = torch.rand(65_536) < 0.9
    shifted = text("exists[p=5] x where valid(x): T(x, c) & T(x, d)", valid=valid)
    logits = torch.randn(65_536, 124)
    yield "pairs of classes, shifted", logits, lambda z: shifted(ff.atom(z, "x c", logits=True))
    body, differ = "T(x, y) & T(y, z) -> T(x, z)", ~torch.eye(800, dtype=torch.bool)
    for p in (2, 2.5):
        rule = text(f"forall[p={p}] x, y, z where d(x, y) & d(y, z) & d(x, z): {body}", d=differ)
        yield f"three masks, p = {p}", torch.rand(800, 800), rule
    yield "A(x) → B(x)", torch.rand(2, 2**22), text("forall x: T(0, x) -> T(1, x)")
    yield "rows of 17", torch.rand(2**24 // 17, 17), text("forall y: T(x, y)")
    yield "Łukasiewicz", torch.rand(256, 256), text(f"forall x, y, z: {body}", "lukasiewicz")


def main() -> None:
    lines = [["Case", "ms", "Estimate", "Ratio", "MiB", "Estimate", "Ratio"]]
    for name, table, rule in (*of_clauses(), *of_hierarchies(), *of_dense_rules()):
        step = harness.forward_backward(lambda given, rule=rule: rule(given).value, table)
        step()
        peak = max(harness.peak_extra_bytes(step, table.device), _LEAST_BYTES)
        seconds = statistics.median(timeit.repeat(step, number=1, repeat=5))
        cost = explanation.cost_of(rule(table)._bound)
        pairs = (
            (seconds * 1e3, cost.seconds * 1e3),
            (peak / 2**20, max(cost.bytes, _LEAST_BYTES) / 2**20),
        )
        cells = [f"{each:.3g}" for real, said in pairs for each in (real, said, said / real)]
        lines.append([name, *cells])
    print(results.markdown(lines))


if __name__ == "__main__":
    main()
