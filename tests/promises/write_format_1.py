"""Wrote format_1/: run at commit ec041e2, and never again. It shows what the pickles hold."""

import json
import pickle
from pathlib import Path

import torch

import fastfuzzy as ff

ops = ff.fuzzy_ops
X, Y = torch.tensor([0.0, 0.3, 0.8, 1.0]), torch.tensor([0.6, 0.1, 0.8, 0.4])
FOLDER = Path(__file__).with_name("format_1")


def operators():
    prefixes = ("Not", "And", "Or", "Implies", "Aggreg")
    names = [name for name in ops.__all__ if name.startswith(prefixes) and "Operator" not in name]
    return {
        **{name: getattr(ops, name)() for name in names},
        "unstable": ops.AndProd(stable=False),
        "product equivalence": ops.Equiv(ops.AndProd(), ops.ImpliesReichenbach()),
        "other equivalence": ops.Equiv(ops.AndMin(), ops.ImpliesGoguen(stable=False)),
        "steep": ops.AggregPMeanError(p=6.5, stable=False),
        "learnt p": ops.AggregPMean(p=torch.nn.Parameter(torch.tensor(3.0))),
        "satisfaction": ops.SatAgg(ops.AggregPMeanError(p=4)),
        "sharded exists": ff.distributed.AggregPMean(p=3),
        "sharded for all": ff.distributed.AggregPMeanError(p=4, stable=False),
    }


def result_of(operator):
    if isinstance(operator, ops.SatAgg):
        return operator(*X)
    return operator(X, Y) if isinstance(operator, ops.BinaryConnectiveOperator) else operator(X)


def formulas():
    torch.manual_seed(0)
    r = torch.rand(4, 4, requires_grad=True)
    a, b = ff.atom(X, "x"), ff.atom(Y.double(), "y")
    xy, yz, xz = (ff.atom(r, names) for names in ("x y", "y z", "x z"))
    guard = ff.atom(torch.rand(4, 4) > 0.5, "x y")
    deep = near_one = ff.atom(1 - X / 1000, "x")
    for _ in range(1200):
        deep &= near_one
    read = ff.exists("x", ff.atom(Y, "x") | a)
    assert read.value > 0
    return {
        "atom": a,
        "negation": ~a,
        "connectives": (a | ~b).iff(a & b),
        "transitivity": ff.forall("x y z", (xy & yz).implies(xz), 2.5),
        "nested and guarded": ff.forall("x", a.implies(ff.exists("y", xy, 6, where=guard))),
        "open": ~ff.forall("y", ~xy, float("inf")) & a,
        "diagonal": ff.forall("x", ff.atom(r, "x x")),
        "learnt p": ff.exists("x", a, torch.tensor(3.0, requires_grad=True)),
        "crisp and half": ff.forall("x y", guard | ff.atom(X.half(), "x", check=False)),
        "deep": ff.forall("x", deep),
        "already read": read,
    }


def changed_formula():
    values = X.clone()
    formula = ff.forall("x", ff.atom(values, "x"))
    values.zero_()
    return formula


if __name__ == "__main__":
    FOLDER.mkdir()
    stored = {"operators": operators(), "formulas": formulas(), "changed": changed_formula()}
    for name, objects in stored.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(objects))
    expected = {
        "operators": {n: [repr(o), result_of(o).tolist()] for n, o in stored["operators"].items()},
        "formulas": {
            name: [formula.variables, str(formula.value.dtype), formula.value.tolist()]
            for name, formula in stored["formulas"].items()
        },
    }
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
