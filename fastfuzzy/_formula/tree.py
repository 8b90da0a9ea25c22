"""The nodes of a formula: atoms, t-norms and pMeans, each of which may be negated.

That covers the product logic exactly, the shift included, because hi(u) = 1 - lo(1 - u). Each
node has its own eps, and 0 means `stable=False`.

A pickled formula names these classes and their slots, so a change to either needs a migration.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _modes
from fastfuzzy._backends.interface import MAX_AXES, Kind


class Node:
    __slots__ = ("checked", "children", "device", "dtype", "plain", "quantified", "sizes")

    children: tuple["Term", ...]
    sizes: dict[str, int]  # the free variables, in order of first appearance
    device: torch.device
    dtype: torch.dtype  # bool while only bool or integer atoms lie below
    checked: bool  # every atom below is known to lie in [0, 1]
    plain: bool  # kernels can read every tensor below
    quantified: bool  # there is a quantifier here or below


class Term(NamedTuple):
    node: Node
    negated: bool = False


def negate(term: Term) -> Term:
    return Term(term.node, not term.negated)


class Atom(Node):
    __slots__ = ("tensor", "version")

    def __init__(
        self, tensor: Tensor, names: list[str], checked: bool, version: int | None
    ) -> None:
        self.tensor = tensor
        self.checked, self.quantified = checked, False
        self.plain = not torch.compiler.is_compiling() and _modes.is_plain(tensor)
        self.version = version  # the tensor's, if it can still be changed in place
        self.children = ()
        self.sizes = _limited(dict(zip(names, tensor.shape, strict=True)))
        self.device = tensor.device
        self.dtype = tensor.dtype if tensor.is_floating_point() else torch.bool

    def current(self) -> Tensor:
        if self.version is not None and self.tensor._version != self.version:
            raise RuntimeError(
                f"the tensor of the atom over ({', '.join(self.sizes)}) was changed in place "
                "before the formula was evaluated. Read `.value` first, or use a clone"
            )
        return self.tensor

    def __reduce__(self) -> tuple[Any, ...]:
        changed = self.version is not None and self.tensor._version != self.version
        return _copied_atom, (self.tensor, list(self.sizes), self.checked, changed)


def _copied_atom(tensor: Tensor, names: list[str], checked: bool, changed: bool) -> Atom:
    """A copied tensor counts its versions afresh."""
    if tensor.is_inference():
        with torch.inference_mode(False):
            tensor = tensor.clone()
    return Atom(tensor, names, checked, -1 if changed else tensor._version)


class And(Node):
    __slots__ = ("eps",)

    def __init__(self, left: Term, right: Term, eps: float) -> None:
        a, b = left.node, right.node
        self.eps = eps
        self.children = (left, right)
        self.sizes = _joined(a, b)
        self.device = a.device
        self.checked, self.plain = a.checked and b.checked, a.plain and b.plain
        self.quantified = a.quantified or b.quantified
        self.dtype = a.dtype if a.dtype == b.dtype else _promoted(a.dtype, b.dtype)


class Exists(Node):
    __slots__ = ("bound", "eps", "grid", "guard", "p")

    def __init__(
        self, bound: list[str], body: Term, guard: Atom | None, p: float | Tensor, eps: float
    ) -> None:
        self.bound, self.guard, self.p, self.eps = bound, guard, p, eps
        self.grid = body.node.sizes if guard is None else _joined(body.node, guard)
        for name in bound:
            if name not in self.grid:
                raise ValueError(
                    f"cannot quantify over {name!r}: it is unbound, as the free variables here are "
                    f"({', '.join(self.grid)})"
                )
        self.children = (body,)
        self.sizes = {name: size for name, size in self.grid.items() if name not in bound}
        self.device = body.node.device
        self.dtype = body.node.dtype
        self.checked, self.quantified = body.node.checked, True
        self.plain = body.node.plain and (guard is None or guard.plain)


def connect(kind: Kind, a: Term, b: Term, eps: float) -> Term:
    if kind == Kind.AND:
        return Term(And(a, b, eps))
    if kind == Kind.OR:
        return Term(And(negate(a), negate(b), eps), True)
    if kind == Kind.REICHENBACH:
        return Term(And(a, negate(b), eps), True)
    assert kind == Kind.EQUIV
    forth, back = connect(Kind.REICHENBACH, a, b, eps), connect(Kind.REICHENBACH, b, a, eps)
    return Term(And(forth, back, eps))


def quantify(
    universal: bool, bound: list[str], body: Term, guard: Atom | None, p: float | Tensor, eps: float
) -> Term:
    return Term(Exists(bound, negate(body) if universal else body, guard, p, eps), universal)


def post_order(root: Node, through: type[Node] = Node) -> list[Node]:
    """Each node once, after its children, going down `through` nodes of one kind only.

    It is a loop, since formulas can be thousands deep.
    """
    ordered: list[Node] = []
    seen: set[Node] = set()
    pending = [(root, False)]
    while pending:
        node, finished = pending.pop()
        if finished:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            if not isinstance(node, through):
                ordered.append(node)
                continue
            pending.append((node, True))
            for child, _ in node.children[::-1]:
                pending.append((child, False))
    return ordered


def _promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    if a == torch.bool or b == torch.bool:
        return b if a == torch.bool else a
    return torch.float64 if a == torch.float64 or b == torch.float64 else torch.float32


def _joined(a: Node, b: Node) -> dict[str, int]:
    if a.device != b.device:
        raise ValueError(
            f"a formula cannot mix devices, but has atoms on {a.device} and {b.device}"
        )
    sizes = dict(a.sizes)
    for name, size in b.sizes.items():
        if sizes.setdefault(name, size) != size:
            raise ValueError(f"variable {name!r} has two sizes: {sizes[name]} and {size}")
    return _limited(sizes)


def _limited(sizes: dict[str, int]) -> dict[str, int]:
    if len(sizes) > MAX_AXES:
        raise ValueError(f"at most {MAX_AXES} variables can be free at once, but {len(sizes)} are")
    return sizes
