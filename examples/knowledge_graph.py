"""Predicts the missing links of a knowledge graph, with and without rules of inheritance.

The triples are the UMLS Semantic Network (US National Library of Medicine), in the split that
PyKEEN ships. In that network a kind inherits its ancestors' links, and the rules say just that.
They help when few links are known. With all the training links they lower the MRR a little.
"""

import argparse
import importlib.util
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastfuzzy as ff

RULE_WEIGHT = 0.3
HITS = 1, 3, 10
FACTS = {
    "facts": "forall x, r, y where known(x, r, y): Link(x, r, y)",
    "corruptions": "forall x, r, y where drawn(x, r, y) & ~known(x, r, y): ~Link(x, r, y)",
}
INHERITANCE = {
    "subjects": """forall kind, x, r, y where is_a(kind, x) & known(x, r, y):
                       Link(x, r, y) -> Link(kind, r, y)""",
    "objects": """forall kind, x, r, y where is_a(kind, y) & known(x, r, y) & r != IS_A:
                      Link(x, r, y) -> Link(x, r, kind)""",
}


class Experiment(NamedTuple):
    share: float  # of the training links, beside the hierarchy
    with_rules: bool
    width: int
    weight_decay: float


# Each has the width and decay with its best MRR on the validation split, from a grid that was
# the same with the rules and without.
EXPERIMENTS = {
    "A fifth of the links, no rules": Experiment(0.2, False, width=32, weight_decay=3),
    "A fifth of the links, rules": Experiment(0.2, True, width=32, weight_decay=2.5),
    "All the links, no rules": Experiment(1, False, width=64, weight_decay=1.5),
    "All the links, rules": Experiment(1, True, width=32, weight_decay=1),
}


class Graph(NamedTuple):
    splits: dict[str, Tensor]  # each has a column of subject, relation and object for each triple
    sizes: tuple[int, int, int]
    is_a: int  # the number of that relation


def read_umls(device: torch.device) -> Graph:
    # Importing PyKEEN would take seconds, and only its files are needed.
    if (package := importlib.util.find_spec("pykeen")) is None:
        raise SystemExit("The triples come with PyKEEN: pip install pykeen")
    folder = Path(package.origin).parent / "datasets" / "umls"
    entities, relations, splits = {}, {}, {}
    for split in ("train", "valid", "test"):
        triples = [
            [
                names.setdefault(name, len(names))
                for names, name in zip((entities, relations, entities), line.split(), strict=True)
            ]
            for line in (folder / f"{split}.txt").read_text().splitlines()
        ]
        splits[split] = torch.tensor(triples, device=device).T
    return Graph(splits, (len(entities), len(relations), len(entities)), relations["isa"])


class ComplEx(nn.Module):
    """The logit of a link, from embeddings that are complex vectors (Trouillon et al.)."""

    def __init__(self, entities: int, relations: int, width: int) -> None:
        super().__init__()
        self.entities = nn.Parameter(0.1 * torch.randn(entities, width, 2))
        self.relations = nn.Parameter(0.1 * torch.randn(relations, width, 2))

    def forward(self, subjects: Tensor, relations: Tensor, objects: Tensor) -> Tensor:
        x, r = self.entities.index_select(0, subjects), self.relations.index_select(0, relations)
        moved = torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(r))
        return (moved * self.entities.index_select(0, objects)).sum((1, 2))


def corrupted(triples: Tensor, entities: int) -> Tensor:
    """Each triple with a random subject, and again with a random object."""
    copies = triples.repeat(1, 2)
    first, second = copies.chunk(2, dim=1)
    first[0].random_(entities)
    second[2].random_(entities)
    return copies


def training_triples(graph: Graph, share: float) -> Tensor:
    """The whole hierarchy of the training split, and that share of its other links."""
    triples = graph.splits["train"]
    is_kept = torch.rand(triples.shape[1]).to(triples.device) < share
    return triples[:, is_kept | (triples[1] == graph.is_a)]


def train(graph: Graph, experiment: Experiment, steps: int) -> ComplEx:
    triples, sizes = training_triples(graph, experiment.share), graph.sizes
    model = ComplEx(*sizes[:2], experiment.width).to(triples.device)
    symbols = {"known": ff.relation(triples, "x r y", sizes)}
    rules, weights = FACTS, {}
    if experiment.with_rules:
        is_a = ff.relation(triples[::2, triples[1] == graph.is_a], "x y", sizes[0])
        symbols |= {"is_a": is_a, "IS_A": graph.is_a}
        rules, weights = FACTS | INHERITANCE, dict.fromkeys(INHERITANCE, RULE_WEIGHT)
    forall = ff.fuzzy_ops.AggregGeometricMean()
    theory = ff.Theory(rules, weights, p=1, symbols=symbols, forall=forall)
    # Each step scores only the triples that the guards lead to, and each of those once.
    link = ff.predicate(model, *sizes, logits=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=experiment.weight_decay)
    for _ in range(steps):
        optimizer.zero_grad()
        drawn = ff.relation(corrupted(triples, sizes[0]), "x r y", sizes)
        theory(Link=link, drawn=drawn).loss.backward()
        optimizer.step()
    return model


def filtered_ranks(scores: Tensor, is_true: Tensor, triples: Tensor) -> Tensor:
    """Of each triple's subject and of its object, among those that make no true triple.

    A tie counts half, so that a model that scores all alike gains nothing.
    """
    x, r, y = triples
    own = scores[x, r, y].repeat(2)[:, None]
    rivals = scores.masked_fill(is_true, -torch.inf)
    rivals = torch.cat([rivals[:, r, y].T, rivals[x, r]])
    return 1 + (rivals > own).sum(1) + (rivals == own).sum(1) / 2


@torch.no_grad()
def metrics(model: ComplEx, graph: Graph, split: str) -> Tensor:
    """The mean reciprocal rank, and then the share of hits for each k."""
    triples = graph.splits[split]
    entities, relations = (torch.arange(size, device=triples.device) for size in graph.sizes[:2])
    rows = [model(*torch.cartesian_prod(x, relations, entities).T) for x in entities.split(1)]
    is_true = torch.zeros(graph.sizes, dtype=torch.bool, device=triples.device)
    is_true[tuple(torch.cat([*graph.splits.values()], dim=1))] = True
    ranks = filtered_ranks(torch.stack(rows).view(graph.sizes), is_true, triples)
    return torch.stack([(1 / ranks).mean(), *[(ranks <= k).float().mean() for k in HITS]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()
    graph = read_umls(options.device)

    print(f"Filtered ranks on the {options.split} split: the mean of the seeds, and their range.")
    for title, experiment in EXPERIMENTS.items():
        runs = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            runs.append(metrics(train(graph, experiment, options.steps), graph, options.split))
        names = "MRR", *[f"Hits@{k}" for k in HITS]
        cells = [
            f"{name} {values.mean():.3f} ({values.min():.3f}-{values.max():.3f})"
            for name, values in zip(names, torch.stack(runs).T, strict=True)
        ]
        print(f"{title + ':':<31}", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
