"""LTNtorch programs that repeat their calls or their rows, in the ways that public ones do."""

import functools
import itertools

import ltn
import torch
from torch import Tensor, nn

from benchmarks import tasks
from benchmarks.networks import HasLabel
from benchmarks.ordinary import one_hot_constants, similarity, trainable_constants
from benchmarks.programs import And, Equiv, Exists, Forall, Implies, Not, Or, Sat
from benchmarks.tasks import FOLLOWERS, GRADES, PERIODS, SPORT, SUBJECTS, TOPICS, Program


def timetable(batch: int = 32) -> Program:
    """290 small rules make 650 calls of lambdas that pick from a network's output. 72 differ."""
    planner, data = tasks.timetable(batch)
    periods = one_hot_constants(PERIODS)
    subjects = [
        ltn.Predicate(func=lambda plan, period, k=k: torch.sum(plan[:, :, k] * period, dim=1))
        for k in range(SUBJECTS)
    ]

    def satisfaction() -> Tensor:
        (needs,) = next(data)
        x = ltn.Variable("x", planner(needs.to(ltn.device)))
        rules = []
        for now in periods:
            rules.append(Forall(x, functools.reduce(Or, [taught(x, now) for taught in subjects])))
            for one, other in itertools.combinations(subjects, 2):
                rules.append(Forall(x, Not(And(one(x, now), other(x, now)))))
        for now, then in itertools.pairwise(periods):
            for taught in subjects:
                rules.append(Forall(x, Implies(taught(x, now), Not(taught(x, then)))))
            for first, (one, other) in FOLLOWERS.items():
                either = Or(subjects[one](x, then), subjects[other](x, then))
                rules.append(Forall(x, Implies(subjects[first](x, now), either)))
        sport = subjects[SPORT]
        for now, later in zip(periods, periods[2:], strict=False):
            rules.append(Forall(x, Implies(sport(x, now), Not(sport(x, later)))))
        return Sat(*rules)

    return planner, satisfaction


def taxonomy(species: int = 100) -> Program:
    """Each species makes 15 calls of one row to three MLPs, in SatAggs that nest three deep."""
    trained, entries = tasks.taxonomy(species)
    is_a, disjoint, has = (ltn.Predicate(model) for model in trained[:3])
    concepts = trainable_constants(trained[3])

    def about(entry: tasks.Species) -> Tensor:
        it, sibling, genus, family, trait, absent, inherited = (concepts[i] for i in entry)
        place = Sat(
            is_a(it, genus),
            Not(is_a(genus, it)),
            Not(is_a(it, sibling)),
            Implies(And(is_a(it, genus), is_a(genus, family)), is_a(it, family)),
        )
        borders = Sat(
            disjoint(it, sibling),
            Not(disjoint(it, genus)),
            Implies(disjoint(it, sibling), disjoint(sibling, it)),
        )
        traits = Sat(
            has(it, trait),
            Not(has(it, absent)),
            Implies(And(is_a(it, genus), has(genus, inherited)), has(it, inherited)),
        )
        return Sat(place, borders, traits)

    def satisfaction() -> Tensor:
        return Sat(*[about(entry) for entry in entries])

    return trained, satisfaction


def topics(batch: int = 32) -> Program:
    """One call of an LSTM, on each text once for each of ten labels."""
    reader, data = tasks.topics(batch)
    is_about = ltn.Predicate(HasLabel(reader, nn.Sigmoid()))
    is_tagged = ltn.Predicate(func=lambda tags, label: torch.sum(tags * label, dim=1))
    label = ltn.Variable("label", torch.eye(TOPICS))

    def satisfaction() -> Tensor:
        texts, tags = next(data)
        x, y = ltn.diag(ltn.Variable("x", texts), ltn.Variable("y", tags))
        return Forall([x, y], Forall(label, Equiv(is_about(x, label), is_tagged(y, label)))).value

    return reader, satisfaction


def faults(batch: int = 64) -> Program:
    """A subset for each grade, so the sizes change at each step. Of 18 calls, 9 differ."""
    trained, data = tasks.faults(batch)
    (faulty, urgent), similar = (ltn.Predicate(model) for model in trained), similarity()

    def satisfaction() -> Tensor:
        readings, grades = next(data)
        x, y = ltn.Variable("x", readings), ltn.Variable("y", readings)
        subsets = [readings[grades == grade] for grade in GRADES]
        normal, minor, major = map(ltn.Variable, ("normal", "minor", "major"), subsets)
        other = ltn.Variable("other", subsets[tasks.MAJOR])
        return Sat(
            Forall(normal, Not(faulty(normal))),
            Forall(normal, Not(urgent(normal))),
            Forall(minor, And(faulty(minor), Not(urgent(minor)))),
            Forall(major, faulty(major)),
            Forall(major, urgent(major)),
            Forall(x, Implies(urgent(x), faulty(x))),
            Forall(x, Implies(Not(faulty(x)), Not(urgent(x)))),
            Forall([x, y], Implies(And(similar(x, y), faulty(x)), faulty(y))),
            Forall([major, other], Equiv(urgent(major), urgent(other))),
            Forall([minor, major], Implies(urgent(minor), urgent(major))),
            Exists(y, urgent(y)),
        )

    return trained, satisfaction
