"""The benchmark's rules, and each library's way to evaluate one from the atoms' truth values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fastfuzzy as ff

PRODUCT = ("AndProd", "ImpliesReichenbach")
SMOKERS = [
    "forall x, y where known(x, y): Friends(x, y) <-> befriended(x, y)",
    "forall x: Smokes(x) <-> smoker(x)",
    "forall x where examined(x): Ill(x) <-> sick(x)",
    "forall[p=5] x: ~Friends(x, x)",
    "forall[p=5] x, y: Friends(x, y) -> Friends(y, x)",
    "forall x: exists[p=6] y: Friends(x, y)",
    "forall x, y: Friends(x, y) & Smokes(x) -> Smokes(y)",
    "forall x: Smokes(x) -> Ill(x)",
    "forall x: ~Ill(x) -> ~Smokes(x)",
]


@dataclasses.dataclass(frozen=True)
class Shape:
    """A formula apart from any library: `body` is given the connectives, then the atoms."""

    atoms: tuple[tuple[int, str], ...]  # a tensor's number, and one letter for each variable
    body: Callable[..., Any]
    guard: str = ""
    exists: str = ""  # "for all" takes the other variables
    logic: tuple[str, str] = PRODUCT  # the classes of its conjunction and implication
    aggregator: str = ""  # the class of "for all", unless that is a p-mean

    @property
    def variables(self) -> str:
        return "".join(dict.fromkeys("".join(names for _, names in self.atoms)))


PAIRS = Shape(((0, "x"), (1, "y")), lambda c, a, b: c["implies"](a, b))
POINTWISE = Shape(((0, "x"), (1, "x")), PAIRS.body)
TRANSITIVE = Shape(
    ((0, "xy"), (0, "yz"), (0, "xz")), lambda c, a, b, ab: c["implies"](c["and"](a, b), ab)
)
CHAINS = Shape(((0, "rxy"), (1, "ryz"), (2, "rxz")), TRANSITIVE.body)
CLUSTERS = Shape(((0, "xc"), (0, "yc")), lambda c, a, b: c["iff"](a, b), guard="xy")
DIGITS = Shape(((0, "xc"), (1, "xd")), lambda c, a, b: c["and"](a, b), guard="xcd", exists="cd")


def forall_of(shape: Shape, p: float, ops: Any) -> Any:
    return getattr(ops, shape.aggregator)() if shape.aggregator else ops.AggregPMeanError(p)


def connectives_of(shape: Shape, ops: Any) -> dict[str, Any]:
    both, implies = (getattr(ops, name)() for name in shape.logic)
    return {"and": both, "implies": implies, "iff": ops.Equiv(both, implies)}


def as_formula(shape: Shape, p: float, check: bool = True) -> Callable[..., Tensor]:
    connectives = {"and": ff.Formula.__and__, "implies": ff.Formula.implies, "iff": ff.Formula.iff}

    chosen = connectives_of(shape, ff.fuzzy_ops)
    logic = ff.Logic(and_op=chosen["and"], implies_op=chosen["implies"])
    how = {"aggregator": forall_of(shape, p, ff.fuzzy_ops)} if shape.aggregator else {"p": p}

    def value(*tensors: Tensor) -> Tensor:
        atoms = [ff.atom(tensors[i], [*names], check=check) for i, names in shape.atoms]
        body = shape.body(connectives, *atoms)
        body = body if shape.logic == PRODUCT else body.under(logic)
        guard = ff.atom(tensors[-1], [*shape.guard]) if shape.guard else None
        if shape.exists:
            body, guard = ff.exists([*shape.exists], body, p, where=guard), None
        return ff.forall(body.variables, body, where=guard, **how).value

    return value


def spread(tensor: Tensor, names: str, variables: str) -> Tensor:
    ordered = tensor.permute([names.index(name) for name in variables if name in names])
    return ordered[tuple([slice(None) if name in names else None for name in variables])]


def on_the_grid(shape: Shape, p: float, ops: Any) -> Callable[..., Tensor]:
    connectives, exists = connectives_of(shape, ops), ops.AggregPMean(p)
    forall = forall_of(shape, p, ops)
    variables = shape.variables
    inner = [variables.index(name) for name in shape.exists]

    def value(*tensors: Tensor) -> Tensor:
        atoms = [spread(tensors[i], names, variables) for i, names in shape.atoms]
        grid = shape.body(connectives, *atoms)
        mask = spread(tensors[-1], shape.guard, variables).expand_as(grid) if shape.guard else None
        return forall(exists(grid, inner, mask=mask)) if inner else forall(grid, mask=mask)

    return value


def in_ltntorch(shape: Shape, p: float, ltn: Any) -> Callable[..., Tensor]:
    ops = ltn.fuzzy_ops
    connectives = {name: ltn.Connective(op) for name, op in connectives_of(shape, ops).items()}
    forall, exists = (
        ltn.Quantifier(forall_of(shape, p, ops), "f"),
        ltn.Quantifier(ops.AggregPMean(p), "e"),
    )

    def value(*tensors: Tensor) -> Tensor:
        atoms = [ltn.LTNObject(tensors[i], [*names]) for i, names in shape.atoms]
        body = shape.body(connectives, *atoms)
        # The guard is handed over ready-made, as it is to the others.
        sizes = dict(zip(body.free_vars, body.shape(), strict=True))
        variables = {name: ltn.Variable(name, torch.empty(size)) for name, size in sizes.items()}
        guard = (
            ([variables[name] for name in shape.guard], lambda *_: tensors[-1])
            if shape.guard
            else ()
        )
        if shape.exists:
            body, guard = exists([variables[name] for name in shape.exists], body, *guard), ()
        return forall([variables[name] for name in body.free_vars], body, *guard).value

    return value


def in_keops(shape: Shape, p: float) -> Callable[..., Tensor]:
    """KeOps has two symbolic axes and no operand may vary along both, which leaves PAIRS."""
    from pykeops.torch import LazyTensor

    eps, variables = 1e-4, shape.variables

    def lo(u: Any) -> Any:
        return (1 - eps) * u + eps

    connectives = {"implies": lambda a, b: 1 - lo(a) * lo(1 - b)}

    def value(*tensors: Tensor) -> Tensor:
        atoms = [spread(tensors[i], names, variables)[..., None] for i, names in shape.atoms]
        term = lo(1 - shape.body(connectives, *map(LazyTensor, atoms))) ** p
        return 1 - (term.sum(1).mean() / len(tensors[1])) ** (1 / p)

    return value
