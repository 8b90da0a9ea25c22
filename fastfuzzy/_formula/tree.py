"""The nodes of a formula, as the user wrote it. Each has its own eps; 0 means `stable=False`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._logic import aggregators, connectives

ATOM, FORALL, EXISTS = "atom", "forall", "exists"
RELATION, CLAUSES = "relation", "clauses"
SEVERAL, LEAST = "several", "least"  # only ever at the root
OWN = "own"  # a kind of connective, and of reducer


class ClashError(ValueError):
    """Two parts of a formula differ in a variable's size, or in their device."""


_Vertex = TypeVar("_Vertex")


class Own:
    """An operator of the user's own. The operator itself may not be hashable."""

    def __init__(self, operator: Callable[..., Tensor]) -> None:
        self.operator = operator


class Node:
    __slots__ = ("children", "device", "dtype", "label", "quantified", "sizes")

    # What the node is, apart from its children, tensor and p. It starts with the node's kind.
    label: tuple[Any, ...]
    children: tuple["Node", ...]
    sizes: dict[str, int]  # the free variables, in order of first appearance
    device: torch.device
    dtype: torch.dtype  # bool while only bool or integer atoms lie below
    quantified: bool  # there is a quantifier here or below


class Atom(Node):
    """Its label: the names of its axes, its dtype, and whether it is known to lie in [0, 1]."""

    __slots__ = ("name", "shape", "tensor", "version")

    def __init__(
        self, tensor: Tensor, names: tuple[str, ...], in_range: bool, version: int | None = None
    ) -> None:
        self.name: str | None = None  # to print
        self.tensor, self.shape, self.device = tensor, tensor.shape, tensor.device
        self.version = version  # the tensor's, if it can still be changed in place
        dtype = tensor.dtype
        self.label, self.children, self.quantified = (ATOM, names, dtype, in_range), (), False
        self.dtype = dtype if dtype.is_floating_point else torch.bool
        self.sizes = dict(zip(names, self.shape, strict=True))
        if len(self.sizes) < len(names) or len(names) > MAX_AXES:
            self.sizes = _joined({}, zip(names, self.shape, strict=True))

    def change(self) -> str | None:
        """What has happened to the tensor since the atom was made, if anything."""
        tensor = self.tensor
        if self.version is not None and torch_internals.version_of(tensor) != self.version:
            return "was changed in place"
        _, _, dtype, _ = self.label
        if tensor.shape != self.shape or tensor.dtype != dtype or tensor.device != self.device:
            now = f"{tuple(tensor.shape)}, {tensor.dtype} on {tensor.device}"
            return f"was changed through `.data`, to {now},"
        return None


class Relation(Node):
    """Its children are an atom for each row of its tensor, which give the variables and sizes."""

    __slots__ = ("name", "tensor")

    def __init__(self, tensor: Tensor, extents: Sequence[Node], name: str | None = None) -> None:
        self.tensor, self.name, self.label, self.children = (
            tensor,
            name,
            (RELATION,),
            tuple(extents),
        )
        self.sizes = _joined({}, [pair for extent in extents for pair in extent.sizes.items()])
        self.device, self.dtype, self.quantified = tensor.device, torch.bool, False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple([name for extent in self.children for name in extent.sizes])


class Clausal(Node):
    """Its label: the bound variables, and the kind, eps and negation's kind of its disjunctions.

    Its children are the table of labels, and the relation (clause, label, negated, literal).
    """

    __slots__ = ("is_settled",)

    def __init__(
        self, disjunction: str, eps: float, negation: str, table: Node, literals: Relation
    ) -> None:
        _grid_of(table, literals)
        clause, label, *_ = literals.names
        self.label = CLAUSES, literals.names[1:], disjunction, eps, negation
        self.children, self.is_settled = (table, literals), False
        names = [clause if name == label else name for name in table.sizes]
        if len(set(names)) < len(names):
            raise ValueError(
                f"the clauses' own variable is {clause!r}, which their table must not use"
            )
        self.sizes = {name: {**table.sizes, **literals.sizes}[name] for name in names}
        self.device, self.dtype, self.quantified = table.device, table.dtype, table.quantified


class Root(Node):
    """Several closed formulas, or a body and its guard whose least truths are wanted."""

    __slots__ = ()

    def __init__(self, label: tuple[Any, ...], children: Sequence[Node]) -> None:
        self.label, self.children, self.sizes, self.quantified = label, tuple(children), {}, True
        self.device, self.dtype = children[0].device, children[0].dtype
        for child in children:
            if child.device != self.device:
                _grid_of(self, child)
            if child.dtype != self.dtype:
                self.dtype = _promoted(self, child)


class Connected(Node):
    """Its label: eps. An atom of logits is a sigmoid, with the tensor's own atom below it."""

    __slots__ = ("is_settled",)

    def __init__(self, kind: str, eps: float, first: Node, second: Node | None = None) -> None:
        self.label, self.device = (kind, eps), first.device
        self.is_settled = False  # by an `under`, and so is all below it
        if second is None:
            self.children = (first,)
            self.sizes, self.dtype, self.quantified = first.sizes, first.dtype, first.quantified
        else:
            self.children, self.sizes = (first, second), _grid_of(first, second)
            self.dtype = first.dtype if first.dtype == second.dtype else _promoted(first, second)
            self.quantified = first.quantified or second.quantified


class OwnConnective(Connected):
    """Its label: its role."""

    __slots__ = ("own",)

    def __init__(self, role: str, own: Own, *operands: Node) -> None:
        super().__init__(OWN, 0.0, *operands)
        self.label, self.own = (OWN, role), own


def negation(operand: Node) -> Node:
    return Connected(connectives.NOT, 0.0, operand)


class Quantified(Node):
    """Its label: the bound variables, eps, the reducer and whether that takes the errors.

    A guard is its second child. The kind itself says only what no groundings give.
    """

    __slots__ = ("grid", "p", "p_source")

    def __init__(
        self,
        kind: str,
        bound: tuple[str, ...],
        eps: float,
        p: float | Tensor | Own,
        of_errors: bool,
        body: Node,
        guard: Node | None = None,
        p_source: Tensor | None = None,
    ) -> None:
        self.p, self.p_source = p, p_source  # a tensor p is a copy of the user's, which may move
        reducer = OWN if isinstance(p, Own) else aggregators.reducer_for(p)
        self.label = kind, bound, eps, reducer, of_errors
        self.children = (body,) if guard is None else (body, guard)
        self.grid = body.sizes if guard is None else _grid_of(body, guard)
        self.sizes = dict(self.grid)
        for name in bound:
            if self.sizes.pop(name, None) is None:
                raise ValueError(
                    f"cannot quantify over {name!r}: it is unbound, as the free variables here are "
                    f"({', '.join(self.grid)})"
                )
        self.device, self.dtype, self.quantified = body.device, body.dtype, True

    def over(
        self, body: Node, guard: Node | None = None, *, bound: tuple[str, ...] = ()
    ) -> "Quantified":
        kind, own_bound, eps, _, of_errors = self.label
        return Quantified(
            kind, bound or own_bound, eps, self.p, of_errors, body, guard, self.p_source
        )


def post_order(
    root: _Vertex, children_of: Callable[[_Vertex], Sequence[Any]] | None = None
) -> list[_Vertex]:
    """Each node once, after its children. It is a loop, since formulas can be thousands deep."""
    ordered: dict[_Vertex, None] = {}
    pending = [root]
    while pending:
        node: Any = pending[-1]
        height = len(pending)
        for child in (node.children if children_of is None else children_of(node))[::-1]:
            if child not in ordered:
                pending.append(child)
        if len(pending) == height:
            ordered[pending.pop()] = None
    return list(ordered)


def _promoted(a: Node, b: Node) -> torch.dtype:
    if a.dtype == torch.bool or b.dtype == torch.bool:
        return b.dtype if a.dtype == torch.bool else a.dtype
    return torch.float64 if torch.float64 in (a.dtype, b.dtype) else torch.float32


def _grid_of(a: Node, b: Node) -> dict[str, int]:
    if a.device != b.device:
        raise ClashError(
            f"a formula cannot mix devices, but has atoms on {a.device} and {b.device}"
        )
    return _joined(dict(a.sizes), b.sizes.items())


def _joined(sizes: dict[str, int], more: Iterable[tuple[str, int]]) -> dict[str, int]:
    for name, size in more:
        if sizes.setdefault(name, size) != size:
            raise ClashError(f"variable {name!r} has two sizes: {sizes[name]} and {size}")
    if len(sizes) > MAX_AXES:
        raise ValueError(f"at most {MAX_AXES} variables can be free at once, but {len(sizes)} are")
    return sizes


# Pickles of format 1 name what follows. storage.py turns it into the nodes above.


class Term(NamedTuple):
    node: Any
    negated: bool = False


class _Stored:
    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        _, self.fields = state


class And(_Stored):
    pass


class Exists(_Stored):
    pass


def _copied_atom(tensor: Tensor, names: Iterable[str], in_range: bool, changed: bool) -> Atom:
    """A copied tensor counts its versions afresh."""
    if tensor.is_inference():
        with torch.inference_mode(False):
            tensor = tensor.clone()
    return Atom(
        tensor, tuple(names), in_range, -1 if changed else torch_internals.version_of(tensor)
    )
