"""LTNtorch programs of the sizes that people train, written as they write them.

Predicates wrap modules, and the variables are made anew at each step from that step's batch.
"""

import ltn
import torch
from torch import Tensor, nn

from benchmarks import tasks
from benchmarks.networks import HasLabel, mlp
from benchmarks.programs import And, Equiv, Exists, Forall, Implies, Not, Sat
from benchmarks.tasks import Program


def similarity() -> ltn.Predicate:
    return ltn.Predicate(func=lambda a, b: torch.exp(-torch.norm(a - b, dim=1)))


def one_hot_constants(count: int) -> list[ltn.Constant]:
    return [ltn.Constant(row) for row in torch.eye(count)]


def trainable_constants(parameters: nn.ParameterList) -> list[ltn.Constant]:
    return [ltn.Constant(parameter, trainable=True) for parameter in parameters]


def binary(batch: int = 64) -> Program:
    model, data = tasks.binary(batch)
    inside = ltn.Predicate(model)

    def satisfaction() -> Tensor:
        (points,) = next(data)
        is_inside = points.norm(dim=1) < 1.2
        x, y = ltn.Variable("x", points[is_inside]), ltn.Variable("y", points[~is_inside])
        return Sat(Forall(x, inside(x)), Forall(y, Not(inside(y))))

    return inside, satisfaction


def classes(batch: int = 64) -> Program:
    network, data = tasks.classes(batch)
    is_of, labels = ltn.Predicate(HasLabel(network, nn.Softmax(dim=1))), one_hot_constants(3)

    def satisfaction() -> Tensor:
        (points,) = next(data)
        truths = points[:, :3].argmax(1)
        examples = [ltn.Variable(f"x{number}", points[truths == number]) for number in range(3)]
        return Sat(*[Forall(x, is_of(x, label)) for x, label in zip(examples, labels, strict=True)])

    return is_of, satisfaction


def labels(batch: int = 64) -> Program:
    """Four labels in two exclusive pairs."""
    network, data = tasks.labels(batch)
    has, tags = ltn.Predicate(HasLabel(network, nn.Sigmoid())), one_hot_constants(4)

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
    network, data = tasks.regression(batch)
    f, equal = ltn.Function(network), similarity()

    def satisfaction() -> Tensor:
        inputs, outputs = next(data)
        x, y = ltn.Variable("x", inputs), ltn.Variable("y", outputs)
        return Forall(ltn.diag(x, y), equal(f(x), y)).value

    return f, satisfaction


def smokers(people: int = 14) -> Program:
    """Everyone is a trainable constant."""
    trained, facts = tasks.smokers(people)
    friends, smokes, ill = (ltn.Predicate(model) for model in trained[:3])
    everyone = trainable_constants(trained[3])

    def known(truth: ltn.LTNObject, holds: bool) -> ltn.LTNObject:
        return truth if holds else Not(truth)

    def satisfaction() -> Tensor:
        x, y = (ltn.Variable(name, torch.stack([c.value for c in everyone])) for name in "xy")
        friendships = [
            known(friends(everyone[a], everyone[b]), holds)
            for (a, b), holds in facts.friends.items()
        ]
        return Sat(
            Sat(*friendships),
            Sat(*[known(smokes(everyone[i]), holds) for i, holds in facts.smokes.items()]),
            Sat(*[known(ill(everyone[i]), holds) for i, holds in facts.ill.items()]),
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
    data = tasks.batches(lambda: (4 * torch.rand(batch, 2),))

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


def addition(batch: int = 32, digits: int = 1) -> Program:
    network, data = tasks.addition(batch, digits)
    shows = ltn.Predicate(HasLabel(network, nn.Softmax(dim=1)))
    places = [10**place for place in range(digits)] * 2
    guesses = [ltn.Variable(f"d{number}", torch.arange(10)) for number in range(len(places))]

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
