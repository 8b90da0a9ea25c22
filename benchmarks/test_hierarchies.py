"""Rules over class trees and ontologies, forward plus backward, against tuned PyTorch."""

import pytest
import torch
from torch import Tensor

import fastfuzzy as ff
from benchmarks import harness
from benchmarks.harness import COMPILED, OURS, Contender, Measure, Setting
from benchmarks.plain import hi, lo
from benchmarks.results import BY_HAND

pytestmark = pytest.mark.only_on("cpu")
SCATTER, CLASSES_LAST = "scatter_reduce", "torch.compile, classes last"


def class_tree(levels: tuple[int, ...]) -> Tensor:
    """Its (child, parent) edges. The classes are numbered level by level, from the top."""
    starts = torch.tensor([0, *levels]).cumsum(0)
    edges = [
        torch.stack([first + torch.arange(count), above + torch.arange(count) * parents // count])
        for above, parents, first, count in zip(
            starts, levels, starts[1:], levels[1:], strict=False
        )
    ]
    return torch.cat(edges, 1)


@pytest.mark.parametrize(
    ("levels", "side", "layout", "dtype"),
    [
        ((4, 20, 124), 128, torch.channels_last, torch.bfloat16),
        ((4, 20, 124), 128, torch.contiguous_format, torch.float32),
        ((6, 19), 64, torch.channels_last, torch.bfloat16),
    ],
    ids=str,
)
def test_segmentation(
    levels: tuple[int, ...],
    side: int,
    layout: torch.memory_format,
    dtype: torch.dtype,
    setting: Setting,
    measure: Measure,
) -> None:
    """Child implies parent, parent implies a child, and siblings exclude each other."""
    (child, parent), classes = (edges := class_tree(levels)), sum(levels)
    are_siblings = (parent[:, None] == parent) & (child[:, None] < child)
    one, other = child[are_siblings.nonzero().T]
    inner = classes - levels[-1]
    is_a, siblings = ff.relation(edges, "a b", classes), torch.stack([one, other])
    has_children = ff.relation(torch.arange(inner), "b", classes)
    sibling = ff.relation(siblings, "a b", classes)
    greatest = ff.fuzzy_ops.AggregMax()

    def ours(logits: Tensor) -> Tensor:
        a = ff.atom(logits, "n a h w", logits=True)
        b = a("n b h w")
        some_child = ff.exists("a", a, where=is_a, aggregator=greatest)
        rules = [
            ff.forall("n h w a b", a.implies(b), where=is_a),
            ff.forall("n h w b", b.implies(some_child), where=has_children),
            ff.forall("n h w a b", ~(a & b), where=sibling),
        ]
        return ff.KnowledgeBase(rules).loss.float()

    pairs = torch.zeros(classes, classes).index_put((one, other), torch.tensor(1.0))
    # Each family has as many places as the largest. A smaller one repeats its children.
    families = [child[parent == each] for each in range(inner)]
    most = max(map(len, families))
    children = torch.stack([family[torch.arange(most) % len(family)] for family in families])

    def loss_of(truths: Tensor) -> Tensor:
        """Of [classes, pixels]. The siblings are a matrix product."""
        shifted, failing = lo(truths), 1 - hi(truths)
        upward = lo(shifted[levels[0] :] * failing.index_select(0, parent)).square().mean()
        best = truths.index_select(0, children.flatten()).unflatten(0, children.shape).amax(1)
        downward = lo(shifted[:inner] * (1 - hi(best))).square().mean()
        squares = shifted.square()
        apart = ((pairs @ squares) * squares).sum() / (len(one) * truths.shape[1])
        return lo(torch.stack([upward, downward, apart]).sqrt()).square().mean().sqrt()

    def by_hand(logits: Tensor) -> Tensor:
        return loss_of(logits.movedim(1, 0).reshape(classes, -1).float().contiguous().sigmoid())

    def classes_last(logits: Tensor) -> Tensor:
        truths = logits.float().sigmoid().movedim(1, -1).reshape(-1, classes)
        return loss_of(truths.T)

    shape = 2, classes, *[setting.size(side, 2)] * 2
    logits = torch.randn(shape).to(dtype, memory_format=layout)
    assert ours(logits).item() == pytest.approx(by_hand(logits).item(), abs=4e-3)
    rules = {OURS: ours, BY_HAND: by_hand, COMPILED: harness.compiled(by_hand)}
    rules[CLASSES_LAST] = harness.compiled(classes_last)
    contenders = {
        name: Contender(
            harness.forward_backward(rule, logits), None if name in (OURS, BY_HAND) else 1.2
        )
        for name, rule in rules.items()
    }
    kind = f"{dtype}, {layout}".replace("torch.", "")
    measure(
        f"three rules of segmentation, logits [2, {classes}, {side}, {side}], {kind}", contenders
    )


def like_an_ontology(classes: int) -> Tensor:
    """(child, parent) edges. Over 4,126 classes its closure is about the Gene Ontology's."""
    draws = torch.Generator().manual_seed(0)
    children = torch.arange(1, classes)
    parents = (torch.rand(classes - 1, generator=draws) * children).long()
    # A second parent is near the first, and so shares most of its ancestors.
    twice = torch.rand(classes - 1, generator=draws) < 0.41
    above = torch.cat([torch.zeros(1, dtype=torch.long), parents])[parents]
    near = (above[:, None] == parents) & (children < children[:, None])
    seconds = (near * torch.rand(near.shape, generator=draws)).argmax(1) + 1
    twice &= near.any(1)
    return torch.stack(
        [torch.cat([children, children[twice]]), torch.cat([parents, seconds[twice]])]
    )


@pytest.mark.parametrize(
    ("classes", "batch", "target"), [(4126, 4, 3), (4126, 256, 6), (500, 32, None)]
)
def test_maximum_over_descendants(
    classes: int, batch: int, target: float | None, setting: Setting, measure: Measure
) -> None:
    size = setting.size(classes, 12)
    is_a = ff.closure(ff.relation(like_an_ontology(size), "d c", size), reflexive=True)
    below, above = is_a.value.nonzero().T
    greatest = ff.fuzzy_ops.AggregMax()

    def ours(scores: Tensor) -> Tensor:
        return ff.exists("d", ff.atom(scores, "x d"), where=is_a, aggregator=greatest).value

    def scattered(scores: Tensor) -> Tensor:
        places, gathered = above.expand(len(scores), -1), scores.index_select(1, below)
        return torch.zeros_like(scores).scatter_reduce(1, places, gathered, "amax")

    scores = torch.rand(setting.size(batch, 3), size)
    torch.testing.assert_close(ours(scores), scattered(scores))
    rules = {OURS: ours, SCATTER: scattered, COMPILED: harness.compiled(scattered)}
    contenders = {
        name: Contender(harness.forward_backward(rule, scores), target if name == SCATTER else None)
        for name, rule in rules.items()
    }
    pairs = f"{classes:,} classes and {len(below):,} pairs" if not setting.quick else classes
    measure(f"the maximum over descendants, {pairs}, batch of {batch}", contenders)
