"""Seeded random formulas, each with its own meaning in mpmath, which shares no code with ours."""

import itertools
import math
import random
from typing import Any, NamedTuple

import mpmath
import torch
from mpmath import mpf

import fastfuzzy as ff

ops = ff.fuzzy_ops
SIZES = {"x": 2, "y": 3, "z": 2}
DIGITS = 700  # enough for 1 minus a product of several truths of 1e-40


class Pair(NamedTuple):
    formula: ff.Formula
    truth: Any  # given a dict of indices


def lo(u, eps):
    return (1 - eps) * u + eps


def yager(u, v, p):
    return min(mpf(1), (u**p + v**p) ** (1 / mpf(p)))


def hamacher(u, v, gamma):
    return u * v / (gamma + (1 - mpf(gamma)) * (u + v - u * v))


def sigmoid(z):
    return 1 / (1 + mpmath.exp(-z))


def sigmoidal(u, v, s):
    rise = mpmath.exp(mpf(s) / 2)
    return ((1 + rise) * sigmoid(s * (1 - u + u * v - 0.5)) - 1) / (rise - 1)


def product_logic(eps, goguen=False):
    def implies(u, v):
        if goguen:
            return mpf(1) if lo(u, eps) <= v else v / lo(u, eps)
        return 1 - lo(u, eps) * lo(1 - v, eps)

    stable = bool(eps)
    implication = ops.ImpliesGoguen if goguen else ops.ImpliesReichenbach
    logic = ff.Logic(
        and_op=ops.AndProd(stable), or_op=ops.OrProbSum(stable), implies_op=implication(stable)
    )
    return logic, (
        lambda u, v: lo(u, eps) * lo(v, eps),
        lambda u, v: 1 - lo(1 - u, eps) * lo(1 - v, eps),
        implies,
    )


def parametric_logic(is_yager, eps):
    def up(u):
        return lo(u, eps)

    def down(u):
        return (1 - eps) * u

    if is_yager:
        operators = ops.AndYager(2.5, bool(eps)), ops.OrYager(3, bool(eps))
        meanings = (
            lambda u, v: 1 - yager(1 - down(u), 1 - down(v), 2.5),
            lambda u, v: yager(up(u), up(v), 3),
        )
    else:
        operators = ops.AndHamacher(0, bool(eps)), ops.OrHamacher(1.5, bool(eps))
        meanings = (
            lambda u, v: hamacher(up(u), up(v), 0),
            lambda u, v: 1 - hamacher(1 - down(u), 1 - down(v), 1.5),
        )
    implication = ops.ImpliesSigmoidal(4, bool(eps))
    logic = ff.Logic(and_op=operators[0], or_op=operators[1], implies_op=implication)
    return logic, (*meanings, lambda u, v: sigmoidal(up(u), down(v), 4))


def count_probabilities(truths):
    found = [mpf(0)] * (len(truths) + 1)
    for holds in itertools.product((0, 1), repeat=len(truths)):
        found[sum(holds)] += mpmath.fprod(
            u if h else 1 - u for u, h in zip(truths, holds, strict=True)
        )
    return found


def power_mean(terms, weights, p):
    return (mpmath.fdot(weights, [t**p for t in terms]) / sum(weights)) ** (1 / mpf(p))


def aggregators(draw):
    """Each with its meaning for truths and their weights. The last two have one for none, too."""
    eps, p = draw.choice([0, 0, mpf(1e-4)]), draw.choice([1, 2, 2.5, 7, 0.5, -2])
    return [
        (ops.AggregPMean(p, bool(eps)), lambda us, ws: power_mean([lo(u, eps) for u in us], ws, p)),
        (
            ops.AggregPMeanError(p, bool(eps)),
            lambda us, ws: 1 - power_mean([lo(1 - u, eps) for u in us], ws, p),
        ),
        (
            ops.AggregGeometricMean(bool(eps)),
            lambda us, ws: mpmath.exp(
                mpmath.fdot(ws, [mpmath.log(lo(u, eps)) for u in us]) / sum(ws)
            ),
        ),
        (ops.AggregMean(), lambda us, ws: power_mean(us, ws, 1)),
        (ops.AggregPMean(math.inf, bool(eps)), lambda us, _: lo(max(us), eps)),
        (ops.AggregPMeanError(math.inf, bool(eps)), lambda us, _: (1 - eps) * min(us)),
        (ops.AggregProd(), lambda us, ws: mpmath.fprod(u**w for u, w in zip(us, ws, strict=True))),
        (
            ops.AggregProbSum(),
            lambda us, ws: 1 - mpmath.fprod((1 - u) ** w for u, w in zip(us, ws, strict=True)),
        ),
    ]


class Random:
    """`numbers` has each table's entries, by its place in `tables` and the indices."""

    def __init__(self, seed, backend, dtype, scale, is_parametric=False):
        self.draw, self.backend, self.dtype, self.scale = random.Random(seed), backend, dtype, scale
        self.generator = torch.Generator().manual_seed(seed)
        self.tables, self.numbers = [], {}
        eps, coin = self.draw.choice([0, 0, mpf(1e-4)]), self.draw.random() < 0.3
        made = parametric_logic(seed % 2, eps) if is_parametric else product_logic(eps, coin)
        self.logic, self.meanings = made
        self.can_count = not is_parametric
        found = self.quantifier(self.formula(2))
        self.whole, self.truth = found.formula.under(self.logic), found.truth

    def table(self, values):
        number, tensor = len(self.tables), self.backend.tensor(values, self.dtype)
        self.tables.append(tensor)
        for index in itertools.product(*map(range, tensor.shape)):
            self.numbers[number, index] = mpf(tensor[index].item())
        return tensor, lambda *index: self.numbers[number, index]

    def atom(self):
        names = self.draw.sample([*SIZES], self.draw.choice([1, 2]))
        shape, kind = (
            [SIZES[n] for n in names],
            self.draw.choice(["plain", "logits", "log", "softmax"]),
        )
        normal = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        values = {"plain": normal.sigmoid(), "log": -(self.scale * normal).abs()}
        tensor, entry = self.table(values.get(kind, self.scale * normal))

        def truth(at):
            own = entry(*[at[name] for name in names])
            if kind != "softmax":
                return {"plain": lambda u: u, "logits": sigmoid, "log": mpmath.exp}[kind](own)
            rivals = [entry(c, *[at[name] for name in names[1:]]) for c in range(shape[0])]
            return mpmath.exp(own) / sum(map(mpmath.exp, rivals))

        logits = names[0] if kind == "softmax" else kind == "logits"
        return Pair(ff.atom(tensor, names, logits=logits, log=kind == "log"), truth)

    def formula(self, depth):
        kind = self.draw.choice(["not", "and", "and", "or", "implies", "quantifier"])
        if not depth:
            return self.atom()
        left = self.formula(depth - 1)
        if kind == "not":
            return Pair(~left.formula, lambda at: 1 - left.truth(at))
        if kind == "quantifier":
            return self.quantifier(left)
        right, role = self.formula(depth - 1), ["and", "or", "implies"].index(kind)
        join = (ff.Formula.__and__, ff.Formula.__or__, ff.Formula.implies)[role]
        return Pair(
            join(left.formula, right.formula),
            lambda at: self.meanings[role](left.truth(at), right.truth(at)),
        )

    def guard(self, bound):
        """As a mask, as a relation, or none."""
        if (kind := self.draw.choice([None, "mask", "relation"])) is None:
            return None, lambda at: True
        names = [*dict.fromkeys([bound[0], self.draw.choice([*SIZES])])]
        mask = torch.rand([SIZES[name] for name in names], generator=self.generator) < 0.6
        on_device = mask.to(self.backend.device)
        where = ff.atom(on_device, names)
        if kind == "relation":
            where = ff.relation(on_device.nonzero().T, names, mask.shape)
        return where, lambda at: bool(mask[tuple(at[name] for name in names)])

    def quantifier(self, body):
        free, draw = body.formula.variables, self.draw
        if not free:
            return body
        bound = draw.sample(free, draw.randint(1, min(2, len(free))))
        (where, holds), kind = self.guard(bound), draw.random()
        points = [
            dict(zip(bound, at, strict=True))
            for at in itertools.product(*[range(SIZES[n]) for n in bound])
        ]

        def counted(at):
            return [both for point in points if holds(both := {**at, **point})]

        if kind < 0.15 and self.can_count:
            k, count = draw.randint(0, 3), draw.choice([ff.exactly, ff.at_least, ff.at_most])
            taken = {
                ff.exactly: slice(k, k + 1),
                ff.at_least: slice(k, None),
                ff.at_most: slice(k + 1),
            }
            return Pair(
                count(k, bound, body.formula, where),
                lambda at: sum(
                    count_probabilities([*map(body.truth, counted(at))])[taken[count]], mpf(0)
                ),
            )
        is_a_sum, weights, weight = kind < 0.3, None, lambda at: 1
        if is_a_sum or draw.random() < 0.25:  # these keep a sum below 1
            values = 0.01 + torch.rand(SIZES[bound[0]], generator=self.generator) / 7
            tensor, entry = self.table(values if is_a_sum else 20 * values)
            weights, weight = (
                ff.atom(tensor, bound[:1], check=False),
                lambda at: entry(at[bound[0]]),
            )
        operator, meaning = (
            (ops.AggregSum(), mpmath.fdot) if is_a_sum else draw.choice(aggregators(draw))
        )
        quantify = draw.choice([ff.forall, ff.exists])
        has_neutral = isinstance(operator, (ops.AggregSum, ops.AggregProd, ops.AggregProbSum))

        def truth(at):
            if not (found := counted(at)) and not has_neutral:
                return mpf(quantify is ff.forall)
            return meaning([*map(body.truth, found)], [*map(weight, found)])

        formula = quantify(bound, body.formula, where=where, aggregator=operator, weights=weights)
        return Pair(formula, truth)

    def values(self, function):
        """At each value of the free variables."""
        names = self.whole.variables
        points = itertools.product(*[range(SIZES[name]) for name in names])
        return [function(self.truth(dict(zip(names, at, strict=True)))) for at in points]

    def slope(self, function, directions):
        """Of the sum of the finite values, along these tensors."""
        step, start, ends = mpf(10) ** -200, dict(self.numbers), []
        for sign in (1, -1):
            for (number, index), value in start.items():
                self.numbers[number, index] = value + sign * step * directions[number][index].item()
            ends.append(sum(each for each in self.values(function) if mpmath.isfinite(each)))
        self.numbers.update(start)
        return float((ends[0] - ends[1]) / (2 * step))
