"""Wrote format_3/, run with the package as of commit 90b8f30. It shows what the pickles hold.

Each object is stored with its leaves, so that a test can ask for their gradients.
"""

import json
import math
import pickle
from pathlib import Path
from unittest import mock

import torch

import fastfuzzy as ff
from tests.promises.own_operators import Einstein, Lopsided, MeanSquare, Sugeno

ops = ff.fuzzy_ops
FOLDER = Path(__file__).with_name("format_3")
CLAUSES = [[1, -2], [3], [-1, 2, -3, 2]]
EDGES = [[2, 0, 0, 2], [1, 2, 1, 1]]  # unsorted, with one twice and none from 1


def new_leaves():
    torch.manual_seed(0)
    leaves = {
        "a": torch.rand(3),
        "b": torch.rand(2, dtype=torch.float64),
        "r": torch.rand(3, 3),
        "logits": torch.tensor([-3.0, 0.5, 4.0]),
        "float16": torch.rand(3).half(),
        "bfloat16": torch.rand(3).bfloat16(),
        "p": torch.tensor(3.0),
        "moved p": torch.tensor([2.5]),
        "weights": torch.tensor([0.5, 2.0, 1.0]),
        "bend": torch.tensor(0.5),
    }
    learnt = {name: leaf.requires_grad_() for name, leaf in leaves.items()}
    return {**learnt, "parameter": torch.nn.Parameter(torch.tensor(1.5))}


def logics(leaves):
    return {
        "default logic": ff.Logic(),
        "unstable logic": ff.Logic(
            and_op=ops.AndProd(False),
            or_op=ops.OrProbSum(False),
            implies_op=ops.ImpliesReichenbach(False),
        ),
        "Goguen's logic": ff.Logic(and_op=ops.AndLuk(), implies_op=ops.ImpliesGoguen()),
        "crisp negation": ff.Logic(
            not_op=ops.NotGodel(), or_op=ops.OrMax(), implies_op=ops.ImpliesKleeneDienes()
        ),
        "own logic": ff.Logic(
            not_op=Sugeno(leaves["bend"]), and_op=Einstein(), implies_op=Lopsided()
        ),
    }


def every_connective(leaves):
    a, r = ff.atom(leaves["a"], "x", name="A"), ff.atom(leaves["r"], "x x")
    return (a & ~r).iff(r | a).implies(~a | r)


def formulas(leaves):
    a, b = ff.atom(leaves["a"], "x", name="A"), ff.atom(leaves["b"], "w")
    r, logits = ff.atom(leaves["r"], "x y"), ff.atom(leaves["logits"], "y", logits=True, name="L")
    half, bfloat = (ff.atom(leaves[name], "x") for name in ("float16", "bfloat16"))
    flags = torch.tensor([[True, False, True], [False, False, False], [True, True, False]])
    mask, edge = ff.atom(flags, "x y", name="M"), ff.relation(torch.tensor(EDGES), "x y", 3)
    sparse = ff.atom(flags.to_sparse(), "x y", name="S")
    nowhere = ff.relation(torch.zeros(2, 0, dtype=torch.int64), "x y", 3)
    some, mixed = ff.exists("y", r & logits, 3), every_connective(leaves)
    learnt, clauses = ff.exists("y", r, leaves["p"]), ff.Clauses(CLAUSES)(r, "y")
    moved = ff.forall("x", a, leaves["moved p"])
    leaves["moved p"].detach().add_(4)
    doubled = a
    for _ in range(8):
        doubled = doubled.implies(doubled)
    read = ff.exists("x", ff.atom(leaves["a"].detach().clone(), "x"))
    read_without_gradients = ff.forall("x", a)
    with torch.no_grad():
        assert read.value > read_without_gradients.value
    with mock.patch.object(ops, "eps", 0.01):
        body = (mixed | clauses).under(ff.Logic())
        shifted = ff.forall("x", body, aggregator=ops.AggregPMeanError())
    aggregators = [
        *[ops.AggregMin(), ops.AggregMax(), ops.AggregMean(), MeanSquare()],
        *[ops.AggregGeometricMean(), ops.AggregGeometricMean(False)],
        *[ops.AggregPMean(-2, False), ops.AggregPMeanError(4), ops.AggregPMeanError(-math.inf)],
    ]
    return {
        "atom": a,
        "scalar": ff.atom(leaves["bend"]),
        "unchecked": ff.atom(leaves["logits"], "x", check=False) & a,
        "logits": ff.forall("y", logits.implies(~logits)) | logits,
        "two dtypes": a | b,
        "float16": ff.forall("x", half.implies(half & half)),
        "bfloat16": bfloat | ~bfloat,
        "both halves": ff.exists("x", half & bfloat),
        "crisp": mask | ~mask("y x"),
        "connectives": mixed,
        "another eps": shifted,
        "transitivity": ff.forall("x y z", (r & r("y z")).implies(r("x z"))),
        "renamed": some("y") & a,  # which primes the bound variable
        "renamed onto a diagonal": (r & logits)("z z"),
        "shared": ff.forall("x", some.implies(a)) & ff.exists("x", some),
        "shared many times": doubled,
        "infinite p": ff.forall("x", ff.exists("y", r, math.inf), math.inf),
        "tensor p": ff.forall("x", a, torch.tensor(4.0)),
        "learnt p": ff.forall("x y", learnt & learnt("y"), leaves["p"]),
        "parameter p": ff.exists("x", a, aggregator=ops.AggregPMean(leaves["parameter"])),
        "p that moved since": moved,
        "mask": ff.forall("y", r, 3, mask),
        "masks": ff.exists("y", r, where=~mask & mask("y x") | ff.atom(flags[0], "x")),
        "relation": edge,
        "relation as a guard": ff.forall("y", r.implies(logits), where=edge),
        "relation as an operand": ff.exists("y", edge & r),
        "joined relations": ff.forall("x y z", r | a("z"), where=edge & edge("y z")),
        "relations and masks": ff.exists("y", r, where=(edge | sparse("y x")) & ~mask),
        "relation's diagonal": ff.exists("x", a, where=sparse("x x")),
        "empty relation": ff.forall("y", r, where=nowhere) & a,
        **{
            f"{quantifier.__name__} by aggregator {number}": quantifier(
                "y", r, where=guard, aggregator=aggregator
            )
            for number, aggregator in enumerate(aggregators)
            for quantifier, guard in ((ff.forall, mask), (ff.exists, None))
        },
        **{f"under {name}": mixed.under(name) for name in ("product", "lukasiewicz", "godel")},
        **{f"under {name}": mixed.under(logic) for name, logic in logics(leaves).items()},
        "partly settled": (a | some).under("lukasiewicz").implies(~a),
        "guard under a logic": ff.exists("y", r | a, where=~mask | edge).under("godel"),
        "clauses": clauses,
        "clauses of logits": ff.forall("clause", ff.Clauses(CLAUSES)(logits, "y")),
        "clauses under a logic": clauses.under("lukasiewicz"),
        "clauses with crisp negation": clauses.under(logics(leaves)["crisp negation"]),
        "renamed clauses": ff.exists("y", clauses("y x")) & a,
        "already read": read,
        "read without gradients": read_without_gradients,
    }


def knowledge_bases(leaves):
    a, r, weights = (
        ff.atom(leaves["a"], "x", name="A"),
        ff.atom(leaves["r"], "x y"),
        leaves["weights"],
    )
    edge, some = ff.relation(torch.tensor(EDGES), "x y", 3), ff.exists("y", r)
    rules = {
        "some": ff.forall("x", some.implies(a)),
        ("a", "key"): ff.forall("x", some.implies(~a)).under("lukasiewicz"),
        3: ff.forall("x y", r.implies(r("y x")), where=edge),
    }
    read = ff.KnowledgeBase(rules)
    assert float(read) > 0
    return {
        "rules in a list": ff.KnowledgeBase([*rules.values()]),
        "rules already read": read,
        "weights as numbers": ff.KnowledgeBase(rules, [1, 0, 2.5], p=4),
        "weights by name": ff.KnowledgeBase(rules, {3: 0.25}, p=0.5),
        "weights as a vector": ff.KnowledgeBase(rules, weights, leaves["p"]),
        "weights of each kind": ff.KnowledgeBase(rules, [leaves["parameter"], 2, torch.ones(1)]),
        "the worst rule": ff.KnowledgeBase(rules, [1, 2, 0], math.inf),
    }


def objects():
    leaves = new_leaves()
    model = torch.nn.ModuleDict({"rules": ff.Clauses(CLAUSES)})
    assert model["rules"](ff.atom(leaves["a"], "x"), "x").variables
    things = {**formulas(leaves), **logics(leaves), **knowledge_bases(leaves)}
    return {**things, "module of clauses": model["rules"]}, leaves


def changed_formulas():
    values, flags = torch.rand(3, dtype=torch.float64), torch.tensor([True, False, True])
    found = {
        "atom": ff.forall("x", ff.atom(values, "x")),
        "guard": ff.forall("x", ff.atom(torch.rand(3), "x"), where=~ff.atom(flags, "x")),
    }
    values.zero_(), flags.zero_()
    return found


def rounded(tensor):
    return [float(f"{number:.8g}") for number in tensor.flatten().tolist()]


def outcome(text, value, leaves):
    """The gradients are those that are not all 0."""
    gradients = {}
    if value.requires_grad:
        incoming = torch.linspace(1, 2, value.numel()).reshape(value.shape).to(value.dtype)
        found = torch.autograd.grad(
            value, [*leaves.values()], incoming, retain_graph=True, materialize_grads=True
        )
        gradients = {name: rounded(g) for name, g in zip(leaves, found, strict=True) if g.any()}
    layout = f"{value.dtype} {list(value.shape)}"
    return {"text": text, "layout": layout, "value": rounded(value), "gradients": gradients}


def uses_of(thing, leaves):
    """What comes of the object as it is, and in new formulas."""
    if isinstance(thing, ff.KnowledgeBase):
        truths = torch.stack([*thing.truths.values()])
        return {
            "itself": outcome(repr(thing), thing.value, leaves),
            "truths": outcome(repr([*thing.truths]), truths, leaves),
        }
    prefix, formula = "", thing
    if isinstance(thing, ff.Logic):
        operators = thing.not_op, thing.and_op, thing.or_op, thing.implies_op
        prefix = " ".join(type(operator).__name__ for operator in operators)
        formula = every_connective(leaves).under(thing)
    elif isinstance(thing, ff.Clauses):
        prefix, formula = repr(thing), thing(ff.atom(leaves["r"], "x y"), "x")
    # The first new name is one that many of the formulas bind.
    renamed = formula(["y", "v"][: len(formula.variables)])
    joined = ff.forall(["u", *renamed.variables], ff.atom(leaves["a"], "u").implies(renamed))
    uses = {"itself": formula, "renamed and joined": joined, "reread": formula.under("godel")}
    return {
        use: outcome(f"{prefix} {each!r} {each}".strip(), each.value, leaves)
        for use, each in uses.items()
    }


if __name__ == "__main__":
    FOLDER.mkdir()
    things, leaves = stored = objects()
    (FOLDER / "objects.pickle").write_bytes(pickle.dumps(stored))
    (FOLDER / "changed.pickle").write_bytes(pickle.dumps(changed_formulas()))
    torch.save(stored, FOLDER / "objects.pt")
    torch.save(torch.nn.Sequential(ff.Clauses(CLAUSES)).state_dict(), FOLDER / "state_dict.pt")
    lines = [f"{json.dumps(n)}: {json.dumps(uses_of(each, leaves))}" for n, each in things.items()]
    (FOLDER / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
