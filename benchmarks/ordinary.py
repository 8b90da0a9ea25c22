"""LTNtorch programs of the sizes that people train, written as they write them.

Predicates wrap modules, and the variables are made anew at each step from that step's batch.
"""

import itertools
from collections.abc import Callable, Iterator

import ltn
import torch
from torch import Tensor, nn

from benchmarks.programs import And, Equiv, Exists, Forall, Implies, Not, Program, Sat, mlp

_BATCHES = 8


def batches(size: int, make: Callable[[int], tuple[Tensor, ...]]) -> Iterator[tuple[Tensor, ...]]:
    return itertools.cycle([make(size) for _ in range(_BATCHES)])


class Probability(nn.Module):
    """The truth of a relation among its arguments."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.network = mlp(*widths, 1)

    def forward(self, *arguments: Tensor) -> Tensor:
        features = arguments[0] if len(arguments) == 1 else torch.cat(arguments, dim=1)
        return torch.sigmoid(self.network(features))


class HasLabel(nn.Module):
    """The probability of a label, which is given one-hot or by its number."""

    def __init__(self, network: nn.Module, squash: nn.Module) -> None:
        super().__init__()
        self.network, self.squash = network, squash

    def forward(self, x: Tensor, label: Tensor) -> Tensor:
        probabilities = self.squash(self.network(x))
        if label.is_floating_point():
            return torch.sum(probabilities * label, dim=1)
        return torch.gather(probabilities, 1, label)


def similarity() -> ltn.Predicate:
    return ltn.Predicate(func=lambda a, b: torch.exp(-torch.norm(a - b, dim=1)))


def one_hot_constants(count: int) -> list[ltn.Constant]:
    return [ltn.Constant(row) for row in torch.eye(count)]


def binary(batch: int = 64) -> Program:
    inside = ltn.Predicate(Probability(2, 16, 16))
    data = batches(batch, lambda size: (torch.randn(size, 2),))

    def satisfaction() -> Tensor:
        (points,) = next(data)
        is_inside = points.norm(dim=1) < 1.2
        x, y = ltn.Variable("x", points[is_inside]), ltn.Variable("y", points[~is_inside])
        return Sat(Forall(x, inside(x)), Forall(y, Not(inside(y))))

    return inside, satisfaction


def classes(batch: int = 64) -> Program:
    is_of = ltn.Predicate(HasLabel(mlp(4, 16, 16, 8, 3), nn.Softmax(dim=1)))
    labels, data = one_hot_constants(3), batches(batch, lambda size: (torch.randn(size, 4),))

    def satisfaction() -> Tensor:
        (points,) = next(data)
        truths = points[:, :3].argmax(1)
        examples = [ltn.Variable(f"x{number}", points[truths == number]) for number in range(3)]
        return Sat(*[Forall(x, is_of(x, label)) for x, label in zip(examples, labels, strict=True)])

    return is_of, satisfaction


def labels(batch: int = 64) -> Program:
    """Four labels in two exclusive pairs."""
    has = ltn.Predicate(HasLabel(mlp(5, 16, 16, 8, 4), nn.Sigmoid()))
    tags, data = one_hot_constants(4), batches(batch, lambda size: (torch.randn(size, 5),))

    def satisfaction() -> Tensor:
        (points,) = next(data)
        x = ltn.Variable("x", points)
        subsets = [sign * points[:, feature] > 0 for feature in (0, 1) for sign in (1, -1)]
        examples = [ltn.Variable("example", points[subset]) for subset in subsets]
        return Sat(
            *[Forall(v, has(v, tag)) for v, tag in zip(examples, tags, strict=True)],
            Forall(x, Not(And(has(x, tags[0]), has(x, tags[1])))),
            Forall(x, Not(And(has(x, tags[2]), has(x, tags[3])))),
        )

    return has, satisfaction


def regression(batch: int = 64) -> Program:
    f, equal = ltn.Function(mlp(6, 8, 8, 1)), similarity()
    data = batches(batch, lambda size: (x := torch.randn(size, 6), x[:, 0] - x[:, 1]))

    def satisfaction() -> Tensor:
        inputs, outputs = next(data)
        x, y = ltn.Variable("x", inputs), ltn.Variable("y", outputs)
        return Forall(ltn.diag(x, y), equal(f(x), y)).value

    return f, satisfaction


def smokers(people: int = 14) -> Program:
    """Everyone is a trainable constant. Within each of two groups, all friendships are known."""
    everyone = [ltn.Constant(torch.rand(5), trainable=True) for _ in range(people)]
    friends, smokes, ill = (ltn.Predicate(Probability(width, 16, 16)) for width in (10, 5, 5))
    trained = nn.ModuleList([friends, smokes, ill, nn.ParameterList([c.value for c in everyone])])
    for constant, parameter in zip(everyone, trained[-1], strict=True):
        constant.value = parameter
    first, second = range(people * 4 // 7), range(people * 4 // 7, people)
    pairs = [pair for group in (first, second) for pair in itertools.combinations(group, 2)]

    def known(truth: ltn.LTNObject, holds: bool) -> ltn.LTNObject:
        return truth if holds else Not(truth)

    def satisfaction() -> Tensor:
        x, y = (ltn.Variable(name, torch.stack([c.value for c in everyone])) for name in "xy")
        friendships = [
            known(friends(everyone[a], everyone[b]), (a + b) % 3 == 0)
            for pair in pairs
            for a, b in (pair, pair[::-1])
        ]
        return Sat(
            Sat(*friendships),
            Sat(*[known(smokes(person), i % 2 == 0) for i, person in enumerate(everyone)]),
            Sat(*[known(ill(everyone[i]), i % 4 == 0) for i in first]),
            Forall(x, Not(friends(x, x)), p=5),
            Forall([x, y], Implies(friends(x, y), friends(y, x)), p=5),
            Forall(x, Exists(y, friends(x, y), p=6)),
            Forall([x, y], Implies(And(friends(x, y), smokes(x)), smokes(y))),
            Forall(x, Implies(smokes(x), ill(x))),
            Forall(x, Implies(Not(ill(x)), Not(smokes(x)))),
        )

    return trained, satisfaction


def similar_points(batch: int = 512) -> Program:
    """Two labelled points, and a rule that spreads their labels."""
    is_of = ltn.Predicate(HasLabel(mlp(2, 5, 5, 2), nn.Softmax(dim=1)))
    similar, tags = similarity(), one_hot_constants(2)
    a, b = ltn.Constant(torch.tensor([3.0, 3.0])), ltn.Constant(torch.tensor([1.0, 1.0]))
    data = batches(batch, lambda size: (4 * torch.rand(size, 2),))

    def satisfaction() -> Tensor:
        (points,) = next(data)
        x, y = ltn.Variable("x", points), ltn.Variable("y", points)
        label = ltn.Variable("label", torch.stack([tag.value for tag in tags]))
        alike = Equiv(is_of(x, label), is_of(y, label))
        return Sat(
            is_of(a, tags[0]),
            is_of(b, tags[1]),
            Forall([x, y, label], Implies(similar(x, y), alike)),
        )

    return is_of, satisfaction


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ELU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ELU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 100), nn.BatchNorm1d(100), nn.Tanh()),
        *(nn.Linear(100, 84), nn.BatchNorm1d(84), nn.Tanh(), nn.Linear(84, 10)),
    ).to(ltn.device)


def addition(batch: int = 32, digits: int = 1) -> Program:
    """Two numbers of so many digits, as MNIST-sized noise, and their sum."""
    shows = ltn.Predicate(HasLabel(lenet(), nn.Softmax(dim=1)))
    places = [10**place for place in range(digits)] * 2
    guesses = [ltn.Variable(f"d{number}", torch.arange(10)) for number in range(len(places))]
    data = batches(
        batch,
        lambda size: (
            torch.rand(size, len(places), 1, 28, 28),
            torch.randint(2 * 10**digits - 1, (size,)),
        ),
    )

    def adds_up(*variables: ltn.LTNObject) -> Tensor:
        *figures, total = (variable.value for variable in variables)
        return sum(place * figure for place, figure in zip(places, figures, strict=True)) == total

    def satisfaction() -> Tensor:
        pictures, totals = next(data)
        images = [ltn.Variable(f"x{number}", pictures[:, number]) for number in range(len(places))]
        total = ltn.Variable("total", totals)
        examples = ltn.diag(*images, total)
        atoms = [shows(image, guess) for image, guess in zip(images, guesses, strict=True)]
        while len(atoms) > 1:
            atoms = [And(*pair) for pair in zip(atoms[::2], atoms[1::2], strict=True)]
        return Forall(examples, Exists(guesses, atoms[0], [*guesses, total], adds_up)).value

    return shows, satisfaction


def long_addition(batch: int = 32) -> Program:
    return addition(batch, digits=2)
