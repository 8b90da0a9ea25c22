"""The programs as theories, whose predicates call the networks. Ranges are checked.

Some pass through one shift more than in LTNtorch, which moves a truth by up to 1e-4: the mean over
a theory's only rule, and the equivalences that state the smokers' facts.
"""

import ltn
import torch
from torch import Tensor, nn

import fastfuzzy as ff
from benchmarks import tasks
from benchmarks.rules import SMOKERS
from benchmarks.tasks import Program


def with_softmax(network: nn.Module) -> nn.Module:
    return nn.Sequential(network, nn.Softmax(dim=1))


def binary(batch: int = 64) -> Program:
    model, data = tasks.binary(batch)
    theory = ff.Theory(["forall x where inside(x): P(x)", "forall x where ~inside(x): ~P(x)"])

    def satisfaction() -> Tensor:
        points = next(data)[0].to(ltn.device)
        return theory(P=ff.predicate(model, points), inside=points.norm(dim=1) < 1.2).value

    return model, satisfaction


def classes(batch: int = 64) -> Program:
    network, data = tasks.classes(batch)
    model = with_softmax(network)
    theory = ff.Theory([f"forall x where label(x) == {c}: Is(x, {c})" for c in range(3)])

    def satisfaction() -> Tensor:
        points = next(data)[0].to(ltn.device)
        return theory(Is=ff.predicate(model, points), label=points[:, :3].argmax(1)).value

    return network, satisfaction


def labels(batch: int = 64) -> Program:
    network, data = tasks.labels(batch)
    facts = [f"forall x where tagged(x, {tag}): Has(x, {tag})" for tag in range(4)]
    exclusions = ["forall x: ~(Has(x, 0) & Has(x, 1))", "forall x: ~(Has(x, 2) & Has(x, 3))"]
    theory = ff.Theory([*facts, *exclusions])

    def satisfaction() -> Tensor:
        points = next(data)[0].to(ltn.device)
        has = ff.predicate(network, points, logits=True)
        return theory(Has=has, tagged=tasks.tags_of(points)).value

    return network, satisfaction


def regression(batch: int = 64) -> Program:
    network, data = tasks.regression(batch)
    theory = ff.Theory(["forall i: Predicts(i, i)"])

    def predicts(x: Tensor, y: Tensor) -> Tensor:
        return torch.exp(-torch.norm(network(x) - y, dim=1))

    def satisfaction() -> Tensor:
        inputs, outputs = (each.to(ltn.device) for each in next(data))
        return theory(Predicts=ff.predicate(predicts, inputs, outputs[:, None])).value

    return network, satisfaction


def smokers(people: int = 14) -> Program:
    trained, facts = tasks.smokers(people)
    (friends, smokes, ill), everyone = trained[:3], list(trained[3])
    (known, _, examined), (befriended, smoker, sick) = tasks.tables_of(facts, people)
    symbols = {"known": known, "befriended": befriended, "smoker": smoker}
    theory = ff.Theory(SMOKERS, symbols={**symbols, "examined": examined, "sick": sick})

    def satisfaction() -> Tensor:
        x = torch.stack(everyone)
        return theory(
            Friends=ff.predicate(friends, x, x),
            Smokes=ff.predicate(smokes, x),
            Ill=ff.predicate(ill, x),
        ).value

    return trained, satisfaction


def clustering(points: int = 2000) -> Program:
    network, data = tasks.clustering(points)
    data = data.to(ltn.device)
    rules = [
        "forall[p=4] x: exists[p=4] c: In(x, c)",
        "forall[p=4] c: exists[p=4] x: In(x, c)",
        "forall[p=4] c, x, y where close(x, y): In(x, c) <-> In(y, c)",
        "forall[p=4] c, x, y where distant(x, y): ~(In(x, c) & In(y, c))",
    ]
    theory, member = ff.Theory(rules), ff.predicate(with_softmax(network), data)

    def satisfaction() -> Tensor:
        distances = tasks.distances(data)
        return theory(In=member, close=distances < 0.2, distant=distances > 1.0).value

    return network, satisfaction


def addition(batch: int = 32) -> Program:
    """The first and the second images are batches of their own, as batch norm had them."""
    network, data = tasks.addition(batch)
    model = with_softmax(network)
    theory = ff.Theory(
        ["forall i: exists a, b where a + b == total(i): First(i, a) & Second(i, b)"]
    )

    def satisfaction() -> Tensor:
        pictures, totals = (each.to(ltn.device) for each in next(data))
        first, second = (ff.predicate(model, images) for images in pictures.unbind(1))
        return theory(First=first, Second=second, total=totals).value

    return network, satisfaction
