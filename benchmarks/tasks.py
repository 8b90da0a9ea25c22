"""What a program trains, and on what data.

Its versions in LTNtorch, as a theory and by hand all start from here, and so from the same numbers.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import ltn
import torch
from torch import Tensor, nn

from benchmarks.networks import Probability, TextReader, lenet, mlp

Batches = Iterator[tuple[Tensor, ...]]
Program = tuple[nn.Module, Callable[[], Tensor]]  # what it trains, and a step's satisfaction

_BATCHES = 8
PERIODS, SUBJECTS, TOPICS = 12, 6, 10
SPORT = 5
FOLLOWERS = {0: (1, 2), 3: (4, SPORT)}  # a subject, and the two that may come next
NORMAL, MINOR, MAJOR = GRADES = range(3)


def batches(make: Callable[[], tuple[Tensor, ...]]) -> Batches:
    return itertools.cycle([make() for _ in range(_BATCHES)])


def embeddings(count: int, width: int) -> nn.ParameterList:
    """A parameter for each individual, as LTNtorch's trainable constants have."""
    return nn.ParameterList([torch.rand(width).to(ltn.device) for _ in range(count)])


def binary(batch: int) -> tuple[Probability, Batches]:
    return Probability(2, 16, 16), batches(lambda: (torch.randn(batch, 2),))


def classes(batch: int) -> tuple[nn.Module, Batches]:
    return mlp(4, 16, 16, 8, 3), batches(lambda: (torch.randn(batch, 4),))


def labels(batch: int) -> tuple[nn.Module, Batches]:
    return mlp(5, 16, 16, 8, 4), batches(lambda: (torch.randn(batch, 5),))


def tags_of(points: Tensor) -> Tensor:
    """Which of the four labels each point has."""
    features = points[:, :2]
    return torch.stack([features > 0, features < 0], 2).flatten(1)


def regression(batch: int) -> tuple[nn.Module, Batches]:
    return mlp(6, 8, 8, 1), batches(lambda: (x := torch.randn(batch, 6), x[:, 0] - x[:, 1]))


class SmokersFacts(NamedTuple):
    """Whether each holds, for the people of whom that is known."""

    friends: dict[tuple[int, int], bool]
    smokes: dict[int, bool]
    ill: dict[int, bool]


def smokers(people: int) -> tuple[nn.ModuleList, SmokersFacts]:
    """Friends, Smokes, Ill and the people. Within each of two groups, all friendships are known."""
    everyone = embeddings(people, 5)
    trained = nn.ModuleList([*[Probability(width, 16, 16) for width in (10, 5, 5)], everyone])
    first, second = range(people * 4 // 7), range(people * 4 // 7, people)
    pairs = [pair for group in (first, second) for pair in itertools.combinations(group, 2)]
    return trained, SmokersFacts(
        friends={(a, b): (a + b) % 3 == 0 for pair in pairs for a, b in (pair, pair[::-1])},
        smokes={person: person % 2 == 0 for person in range(people)},
        ill={person: person % 4 == 0 for person in first},
    )


def tables_of(facts: SmokersFacts, people: int) -> tuple[list[Tensor], list[Tensor]]:
    """For each of the three predicates, where it is known and where it holds."""
    shapes = (people, people), (people,), (people,)
    known, holding = ([torch.zeros(shape, dtype=torch.bool) for shape in shapes] for _ in range(2))
    for stated, is_known, holds in zip(facts, known, holding, strict=True):
        for who, truth in stated.items():
            is_known[who], holds[who] = True, truth
    return [each.to(ltn.device) for each in known], [each.to(ltn.device) for each in holding]


def distances(points: Tensor) -> Tensor:
    """By differences, as the LTNtorch programs take them: a matrix product would round more."""
    return torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")


def clustering(points: int) -> tuple[nn.Module, Tensor]:
    centres = torch.tensor([[0.5, 0.5], [0.5, -0.5], [-0.5, 0.5], [-0.5, -0.5]])
    data = centres[torch.arange(points) % 4] + 0.15 * torch.randn(points, 2)
    return mlp(2, 16, 16, 4), data


def addition(batch: int, digits: int = 1) -> tuple[nn.Module, Batches]:
    """Two numbers of so many digits, as MNIST-sized noise, and their sum."""
    return lenet(), batches(
        lambda: (
            torch.rand(batch, 2 * digits, 1, 28, 28),
            torch.randint(2 * 10**digits - 1, (batch,)),
        )
    )


def timetable(batch: int) -> tuple[nn.Module, Batches]:
    """From a school class's needs to how likely each subject is in each period."""
    layers = mlp(16, 64, PERIODS * SUBJECTS), nn.Sigmoid(), nn.Unflatten(1, (PERIODS, SUBJECTS))
    return nn.Sequential(*layers), batches(lambda: (torch.randn(batch, 16),))


class Species(NamedTuple):
    """Each field is the number of a concept."""

    itself: int
    sibling: int
    genus: int
    family: int
    trait: int
    absent_trait: int
    trait_of_genus: int


def taxonomy(species: int) -> tuple[nn.ModuleList, list[Species]]:
    """IsA, Disjoint, Has and the concepts. Five species make a genus, and five genera a family."""
    genera, families, traits = -(-species // 5), -(-species // 25), 12
    first_family, first_trait = species + genera, species + genera + families
    entries = [
        Species(
            itself=number,
            sibling=(number // 5 * 5 + (number + 1) % 5) % species,
            genus=species + number // 5,
            family=first_family + number // 25,
            trait=first_trait + number % 4,
            absent_trait=first_trait + 4 + number % 3,
            trait_of_genus=first_trait + 7 + number // 5 % 5,
        )
        for number in range(species)
    ]
    networks = [Probability(16, 32, 16) for _ in range(3)]
    return nn.ModuleList([*networks, embeddings(first_trait + traits, 8)]), entries


def topics(batch: int) -> tuple[nn.Module, Batches]:
    """Texts of 20 words, and which topics each has."""
    return TextReader(1000, TOPICS), batches(
        lambda: (torch.randint(1000, (batch, 20)), (torch.rand(batch, TOPICS) < 0.3).float())
    )


def faults(batch: int) -> tuple[nn.ModuleList, Batches]:
    """Faulty and Urgent, and graded readings. Each batch is drawn anew, so none comes again."""
    readings = torch.randn(4096, 8)
    grades = torch.bucketize(readings[:, 0].contiguous(), torch.tensor([-0.2, 0.6]))
    sampler = torch.Generator().manual_seed(0)
    draws = (torch.randint(len(readings), (batch,), generator=sampler) for _ in itertools.count())
    trained = nn.ModuleList([Probability(8, 32, 32) for _ in range(2)])
    return trained, ((readings[rows], grades[rows]) for rows in draws)
