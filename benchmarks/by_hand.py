"""The programs in bare PyTorch, with each network run once: the most that sparing calls gains.

Rules of one shape are stacked, and falsities are carried in the place of truths, which saves
every negation. Nothing is checked.
"""

import itertools
import math

import ltn
import torch
from torch import Tensor

from benchmarks import tasks
from benchmarks.plain import EPS, clusters_by_algebra
from benchmarks.tasks import FOLLOWERS, MAJOR, MINOR, NORMAL, PERIODS, SPORT, SUBJECTS, Program


def lo(u: Tensor) -> Tensor:
    """The shift off 0, in one operation."""
    return torch.rsub(u, EPS, alpha=EPS - 1)


def doubt(u: Tensor) -> Tensor:
    """`lo(1 - u)`, in one operation. A → B has the falsity `lo(A) * doubt(B)`."""
    return torch.rsub(u, 1, alpha=1 - EPS)


def mean(terms: Tensor, p: int = 2, dim: int | None = None) -> Tensor:
    count = terms.numel() if dim is None else terms.shape[dim]
    return torch.linalg.vector_norm(terms, p, dim) * count ** (-1 / p)


def mean_where(terms: Tensor, mask: Tensor, dim: int) -> Tensor:
    return torch.linalg.vector_norm(terms * mask, dim=dim) * mask.sum(dim).rsqrt()


def satisfaction_of(falsities: Tensor) -> Tensor:
    return 1 - mean(lo(falsities))


def equivalence(u: Tensor, v: Tensor) -> Tensor:
    return doubt(lo(u) * doubt(v)) * doubt(lo(v) * doubt(u))


def binary(batch: int = 64) -> Program:
    model, data = tasks.binary(batch)

    def satisfaction() -> Tensor:
        points = next(data)[0].to(ltn.device)
        is_inside, inside = points.norm(dim=1, keepdim=True) < 1.2, model(points)
        errors = lo(torch.where(is_inside, 1 - inside, inside))
        return satisfaction_of(mean_where(errors, torch.cat([is_inside, ~is_inside], 1), 0))

    return model, satisfaction


def classes(batch: int = 64) -> Program:
    network, data = tasks.classes(batch)
    numbers = torch.arange(3, device=ltn.device)

    def satisfaction() -> Tensor:
        points = next(data)[0].to(ltn.device)
        is_example = points[:, :3].argmax(1, keepdim=True) == numbers
        return satisfaction_of(mean_where(doubt(network(points).softmax(1)), is_example, 0))

    return network, satisfaction


def labels(batch: int = 64) -> Program:
    network, data = tasks.labels(batch)

    def satisfaction() -> Tensor:
        points = next(data)[0].to(ltn.device)
        has = network(points).sigmoid()
        first, second = lo(has).unflatten(1, (2, 2)).unbind(2)
        facts = mean_where(doubt(has), tasks.tags_of(points), 0)
        return satisfaction_of(torch.cat([facts, mean(lo(first * second), dim=0)]))

    return network, satisfaction


def regression(batch: int = 64) -> Program:
    network, data = tasks.regression(batch)

    def satisfaction() -> Tensor:
        inputs, outputs = (each.to(ltn.device) for each in next(data))
        return 1 - mean(doubt(torch.exp(-(network(inputs) - outputs[:, None]).abs())))

    return network, satisfaction


def smokers(people: int = 14) -> Program:
    trained, facts = tasks.smokers(people)
    (friendly, smoking, sick), everyone = trained[:3], list(trained[3])
    tables = tasks.tables_of(facts, people)
    is_known, holds = (torch.cat([table.flatten() for table in side]) for side in tables)
    # The three groups of facts lie end to end, and each takes a row of this mask.
    groups = torch.block_diag(*[torch.ones_like(table).flatten() for table in tables[0]]) & is_known
    holds = holds.float()

    def satisfaction() -> Tensor:
        x = torch.stack(everyone)
        friends = friendly(x.repeat_interleave(people, 0), x.repeat(people, 1))
        truths = torch.cat([friends, smoking(x), sick(x)]).view(-1)
        sizes = [people * people, people, people]
        (friends, smokes, _), (strangers, abstains, is_well) = (
            shifted.split(sizes) for shifted in (lo(truths), doubt(truths))
        )
        friends, strangers = friends.view(people, people), strangers.view(people, people)
        # The last two rules are each other's contrapositives.
        harms = mean(lo(smokes * is_well))
        rules = [
            mean(friends.diagonal(), 5),
            mean(lo(friends * strangers.T), 5),
            mean(doubt(mean(friends, 6, dim=1))),
            mean(lo(lo(friends * smokes[:, None]) * abstains)),
            *(harms, harms),
        ]
        errors = mean_where(lo((truths - holds).abs()), groups, 1)
        return satisfaction_of(torch.cat([errors, torch.stack(rules)]))

    return trained, satisfaction


def clustering(points: int = 2000) -> Program:
    """The rules over pairs are polynomials in both truths, and so products of matrices."""
    network, data = tasks.clustering(points)
    data, together = data.to(ltn.device), clusters_by_algebra(4)
    binomials = [math.comb(4, k) * (1 - EPS) ** k * EPS ** (4 - k) for k in range(5)]
    coefficients = torch.tensor(binomials, device=ltn.device).repeat(4)

    def satisfaction() -> Tensor:
        member, distances = network(data).softmax(1), tasks.distances(data)
        shifted, distant = lo(member), (distances > 1.0).float()
        powers = torch.linalg.vander(shifted.flatten(), N=5).reshape(points, -1)
        total = (powers * coefficients * (distant @ powers)).sum()
        falsities = [
            *[mean(doubt(mean(shifted, 4, dim)), 4) for dim in (1, 0)],
            1 - together(member, distances < 0.2),
            (total / (4 * distant.sum())) ** (1 / 4),
        ]
        return satisfaction_of(torch.stack(falsities))

    return network, satisfaction


def addition(batch: int = 32) -> Program:
    """The first and the second images are batches of their own, as batch norm had them."""
    network, data = tasks.addition(batch)
    digits = torch.arange(10, device=ltn.device)
    sums = (digits[:, None] + digits).flatten()

    def satisfaction() -> Tensor:
        pictures, totals = (each.to(ltn.device) for each in next(data))
        first, second = (lo(network(images).softmax(1)) for images in pictures.unbind(1))
        both = (first[:, :, None] * second[:, None]).flatten(1)
        return 1 - mean(doubt(mean_where(lo(both), sums == totals[:, None], 1)))

    return network, satisfaction


def timetable(batch: int = 32) -> Program:
    planner, data = tasks.timetable(batch)
    slots = torch.arange(PERIODS * SUBJECTS, device=ltn.device).view(PERIODS, SUBJECTS)
    clashes = [
        *[(slots[:, a], slots[:, b]) for a, b in itertools.combinations(range(SUBJECTS), 2)],
        (slots[:-1].flatten(), slots[1:].flatten()),
        (slots[:-2, SPORT], slots[2:, SPORT]),
    ]
    exclusive = torch.cat([torch.stack(pair) for pair in clashes], 1)
    leaders = slots[:-1, list(FOLLOWERS)].flatten()
    followers = torch.stack(
        [slots[1:, list(each)].flatten() for each in zip(*FOLLOWERS.values(), strict=True)]
    )

    def rows(table: Tensor, numbers: Tensor) -> tuple[Tensor, ...]:
        return table.index_select(0, numbers.flatten()).unflatten(0, numbers.shape).unbind()

    def satisfaction() -> Tensor:
        plan = planner(next(data)[0].to(ltn.device)).flatten(1).T.contiguous()
        taught, free = lo(plan), doubt(plan)
        idle, second, *others = free.view(PERIODS, SUBJECTS, -1).unbind(1)
        idle = idle * second
        for other in others:
            idle = lo(idle) * other
        falsities = [
            idle,
            torch.mul(*rows(taught, exclusive)),
            taught.index_select(0, leaders) * lo(torch.mul(*rows(free, followers))),
        ]
        return satisfaction_of(mean(lo(torch.cat(falsities)), dim=1))

    return planner, satisfaction


def taxonomy(species: int = 100) -> Program:
    trained, entries = tasks.taxonomy(species)
    networks, concepts = list(trained[:3]), list(trained[3])
    it, sibling, genus, family, trait, absent, inherited = torch.tensor(entries).T.to(ltn.device)
    questions = [
        [(it, genus), (genus, it), (it, sibling), (genus, family), (it, family)],
        [(it, sibling), (it, genus), (sibling, it)],
        [(it, trait), (it, absent), (genus, inherited), (it, inherited)],
    ]
    pairs = [torch.cat([torch.stack(pair, 1) for pair in asked]).flatten() for asked in questions]

    def satisfaction() -> Tensor:
        table = torch.stack(concepts)
        answers = [
            network(table.index_select(0, asked).view(len(asked) // 2, -1))
            for network, asked in zip(networks, pairs, strict=True)
        ]
        truths = torch.cat(answers).view(-1, species)
        yes, no = lo(truths).unbind(), doubt(truths).unbind()  # in the order of the questions
        groups = [
            [no[0], yes[1], yes[2], lo(lo(yes[0] * yes[3]) * no[4])],
            [no[5], yes[6], lo(yes[5] * no[7])],
            [no[8], yes[9], lo(lo(yes[0] * yes[10]) * no[11])],
        ]
        falsities = torch.stack([mean(torch.stack(group), dim=0) for group in groups])
        return satisfaction_of(mean(lo(falsities), dim=0))

    return trained, satisfaction


def topics(batch: int = 32) -> Program:
    reader, data = tasks.topics(batch)

    def satisfaction() -> Tensor:
        texts, tags = (each.to(ltn.device) for each in next(data))
        return satisfaction_of(mean(doubt(equivalence(reader(texts).sigmoid(), tags)), dim=1))

    return reader, satisfaction


def faults(batch: int = 64) -> Program:
    trained, data = tasks.faults(batch)
    networks = list(trained)
    grade_of_rule = torch.tensor([NORMAL, NORMAL, MINOR, MAJOR, MAJOR], device=ltn.device)[:, None]

    def satisfaction() -> Tensor:
        readings, grades = (each.to(ltn.device) for each in next(data))
        truths = torch.cat([network(readings) for network in networks]).view(2, -1)
        (faulty, urgent), (sound, calm) = lo(truths).unbind(), doubt(truths).unbind()
        is_graded = grades == grade_of_rule
        minor, major = is_graded[2], is_graded[3]
        graded = torch.stack([faulty, urgent, doubt(faulty * calm), sound, calm])
        similar = lo(torch.exp(-tasks.distances(readings)))
        major_is_calm = calm[major]
        outranks = urgent[major, None] * major_is_calm
        # The first two of these are each other's contrapositives.
        alarms = mean(lo(urgent * sound))
        rules = [
            *(alarms, alarms),
            mean(lo(lo(similar * faulty[:, None]) * sound)),
            mean(doubt(doubt(outranks) * doubt(outranks).T)),
            mean(lo(urgent[minor, None] * major_is_calm)),
            1 - mean(urgent),
        ]
        return satisfaction_of(torch.cat([mean_where(graded, is_graded, 1), torch.stack(rules)]))

    return trained, satisfaction
