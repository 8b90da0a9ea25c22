"""Every stock operator by its definition, in plain PyTorch that shares no code with the package."""

import math

import torch

import fastfuzzy as ff
from fastfuzzy._plan import planner
from tests.support.formulas import EPS, World

ops = ff.fuzzy_ops
NEGATIONS = [ops.NotStandard(), ops.NotGodel()]
CONJUNCTIONS = [ops.AndProd(), ops.AndProd(False), ops.AndMin(), ops.AndLuk()]
DISJUNCTIONS = [ops.OrProbSum(), ops.OrProbSum(False), ops.OrMax(), ops.OrLuk()]
IMPLICATIONS = [
    *[ops.ImpliesReichenbach(stable) for stable in (True, False)],
    *[ops.ImpliesGoguen(stable) for stable in (True, False)],
    *[ops.ImpliesKleeneDienes(), ops.ImpliesGodel(), ops.ImpliesLuk()],
]
LIMITS = [
    *[ops.AggregMin(), ops.AggregMax(), ops.AggregMean()],
    *[ops.AggregGeometricMean(), ops.AggregGeometricMean(False)],
    *[kind(p) for kind in (ops.AggregPMean, ops.AggregPMeanError) for p in (math.inf, -math.inf)],
]
AGGREGATORS = [*LIMITS, ops.AggregPMean(3), ops.AggregPMeanError(2), ops.AggregPMeanError(2.5)]


def eps_of(op):
    return EPS if getattr(op, "stable", False) else 0


def connected(op, u, v=None):
    eps, one = eps_of(op), torch.ones_like(u)

    def lo(truth):
        return (1 - eps) * truth + eps

    def hi(truth):
        return (1 - eps) * truth

    return {
        "NotStandard": lambda: 1 - u,
        "NotGodel": lambda: (u == 0).to(u.dtype),
        "AndProd": lambda: lo(u) * lo(v),
        "AndMin": lambda: u.minimum(v),
        "AndLuk": lambda: (u + v - 1).maximum(0 * one),
        "OrProbSum": lambda: hi(u) + hi(v) - hi(u) * hi(v),
        "OrMax": lambda: u.maximum(v),
        "OrLuk": lambda: (u + v).minimum(one),
        "ImpliesReichenbach": lambda: 1 - lo(u) + lo(u) * hi(v),
        "ImpliesGoguen": lambda: one.where(lo(u) <= v, v / one.where(lo(u) <= v, lo(u))),
        "ImpliesKleeneDienes": lambda: (1 - u).maximum(v),
        "ImpliesGodel": lambda: one.where(u <= v, v),
        "ImpliesLuk": lambda: (1 - u + v).minimum(one),
    }[type(op).__name__]()


def aggregated(op, u, dims, mask=None, empty=math.nan):
    """It keeps the reduced axes."""
    mask = torch.ones_like(u, dtype=torch.bool) if mask is None else mask.expand_as(u)
    eps, count, name = eps_of(op), mask.sum(dims, keepdim=True), type(op).__name__
    p = {"AggregMin": -math.inf, "AggregMax": math.inf, "AggregMean": 1}.get(name)
    p, of_errors = getattr(op, "p", p), name == "AggregPMeanError"
    u = u.where(mask, 0.5)

    def mean(terms):
        return (terms.where(mask, 0).sum(dims, keepdim=True) / count.clamp_min(1)).where(
            count > 0, 1
        )

    if p is None:
        terms = (1 - eps) * u + eps
        result = mean(terms.where(terms != 0, 1).log().where(terms != 0, -math.inf)).exp()
    elif math.isinf(p):
        sign = 1 if (p > 0) != of_errors else -1
        extreme = sign * (sign * u).where(mask, -math.inf).amax(dims, keepdim=True)
        result = (1 - eps) * extreme + (0 if of_errors else eps)
    elif of_errors:
        result = 1 - mean((1 - (1 - eps) * u) ** p) ** (1 / p)
    else:
        result = mean(((1 - eps) * u + eps) ** p) ** (1 / p)
    return result.where(count > 0, empty)


ROLES = {"and_op": CONJUNCTIONS, "or_op": DISJUNCTIONS, "implies_op": IMPLICATIONS}
METHODS = {"and_op": "__and__", "or_op": "__or__", "implies_op": "implies"}


class MixedWorld(World):
    """With `steps`, the truth values are its multiples, and so full of 0, 1 and ties."""

    def __init__(self, sizes, device, dtype=torch.float64, steps=None):
        super().__init__(sizes, device, dtype)
        self.steps = steps

    def tensor(self, names, low=0.0, high=1.0):
        number = super().tensor(names, low, high)
        for leaf in (self.leaves[number], self.exact_leaves[number]) if self.steps else ():
            leaf.detach().mul_(self.steps).round_().div_(self.steps)
        return number

    def join(self, role, op, a, b):
        formula = getattr(a[0], METHODS[role])(b[0]).under(ff.Logic(**{role: op}))
        return formula, connected(op, a[1], b[1])

    def iff(self, both, implies, a, b):
        formula = a[0].iff(b[0]).under(ff.Logic(and_op=both, implies_op=implies))
        directions = connected(implies, a[1], b[1]), connected(implies, b[1], a[1])
        return formula, connected(both, *directions)

    def negate(self, op, a):
        return (~a[0]).under(ff.Logic(not_op=op)), connected(op, a[1])

    def aggregate(self, universal, names, body, op, guard=None):
        dims = [list(self.sizes).index(name) for name in names]
        grid = aggregated(op, body[1], dims, guard and guard[1], float(universal))
        quantifier = ff.forall if universal else ff.exists
        formula = quantifier(list(names), body[0], where=guard and guard[0], aggregator=op)
        return formula, grid.expand_as(body[1])

    def check_exactly(self, pair):
        # The anchor gives every formula a gradient.
        anchored = self.join("and_op", ops.AndProd(), pair, self.atom("", self.tensor("", 0.5, 1)))
        self.check(anchored, planner.STREAMING, 1e-11, 1e-9)


def random_formula(world, rng, depth, aggregators=AGGREGATORS):
    made = []

    def some(names, most):
        return rng.sample(list(names), rng.randint(1, min(most, len(names))))

    def quantified(body):
        guard = world.guard(some(world.sizes, 2)) if rng.random() < 0.4 else None
        free = dict.fromkeys(body[0].variables + (guard[0].variables if guard else ()))
        return world.aggregate(
            rng.random() < 0.5, some(free, 3), body, rng.choice(aggregators), guard
        )

    def grow(depth):
        roll = rng.random()
        if made and roll < 0.15:
            pair = rng.choice(made)
        elif depth == 0:
            pair = world.atom(some(world.sizes, 2))
        elif roll < 0.3 and (body := grow(depth - 1))[0].variables:
            pair = quantified(body)
        elif roll < 0.4:
            chosen = rng.choice(CONJUNCTIONS), rng.choice(IMPLICATIONS)
            pair = world.iff(*chosen, grow(depth - 1), grow(0))
        else:
            role = rng.choice(list(ROLES))
            pair = world.join(
                role, rng.choice(ROLES[role]), grow(depth - 1), grow(rng.randrange(depth))
            )
        if rng.random() < 0.3:
            pair = world.negate(rng.choices(NEGATIONS, [4, 1])[0], pair)
        made.append(pair)
        return pair

    body = grow(depth)
    return quantified(body) if body[0].variables else body
