"""A sparse domain: the tuples that some of a grid's axes run over, in place of all their points.

A program holds only an expression for them, over its inputs. `_sparse/` works it out, once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Names = tuple[str, ...]
# A relation's tensor is [arity, tuples]. A distinct one is known to repeat no tuple.
RELATION, DISTINCT, MASK = LEAVES = ("relation", "distinct", "mask")
AND, OR, NOT = "and", "or", "not"
PROJECTED = "projected"  # onto the names
NUMBERED = "numbered"  # the name is one more variable, which counts the tuples from 0


class Expression(NamedTuple):
    kind: str
    names: Names = ()  # a leaf has one for each row or dimension of its tensor
    parts: tuple["Expression", ...] = ()
    source: int = -1  # a leaf's tensor

    @property
    def variables(self) -> Names:
        inherited = [] if self.kind == PROJECTED else [part.variables for part in self.parts]
        return tuple(dict.fromkeys([name for names in (*inherited, self.names) for name in names]))

    @property
    def leaves(self) -> list["Expression"]:
        found = [leaf for part in self.parts for leaf in part.leaves]
        return [self] if self.kind in LEAVES else found

    @property
    def depth(self) -> int:
        return 1 + max([part.depth for part in self.parts]) if self.parts else 0

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys([leaf.source for leaf in self.leaves]))

    @property
    def is_sparse(self) -> bool:
        """Whether its tuples can be listed without going through a grid."""
        if self.kind not in (AND, OR):
            return self.kind not in (MASK, NOT)
        sparse = [part for part in self.parts if part.is_sparse]
        if self.kind == AND:
            return bool(sparse) and len(both(*sparse).variables) == len(self.variables)
        return [len(part.variables) for part in sparse] == [len(self.variables)] * len(self.parts)

    @property
    def spans_a_grid(self) -> bool:
        """Whether as one dense mask it would be larger than any of its own."""
        return all(len(leaf.variables) < len(self.variables) for leaf in self.leaves)

    def with_sources(self, moved: Callable[[int], int]) -> "Expression":
        parts = tuple([part.with_sources(moved) for part in self.parts])
        return Expression(self.kind, self.names, parts, -1 if parts else moved(self.source))

    def as_data(self) -> tuple[Any, ...]:
        return self.kind, self.names, tuple([part.as_data() for part in self.parts]), self.source


def from_data(kind: str, names: Names, parts: tuple[Any, ...], source: int) -> Expression:
    return Expression(kind, names, tuple([from_data(*part) for part in parts]), source)


def joined(kind: str, *operands: Expression) -> Expression:
    """A chain of ands, or of ors, stays flat."""
    parts = [part for each in operands for part in (each.parts if each.kind == kind else (each,))]
    return parts[0] if len(parts) == 1 else Expression(kind, (), tuple(parts))


def both(*operands: Expression) -> Expression:
    return joined(AND, *operands)


def split(guard: Expression) -> tuple[Expression | None, Expression | None]:
    """The tuples of a guard, and what is left of it as a dense mask."""
    conjuncts = guard.parts if guard.kind == AND else (guard,)
    covered = {name for part in conjuncts if part.is_sparse for name in part.variables}
    if not covered:
        return None, guard
    inside = [part for part in conjuncts if set(part.variables) <= covered]
    outside = [part for part in conjuncts if not set(part.variables) <= covered]
    return both(*inside), both(*outside) if outside else None


def split_off_masks(guard: Expression) -> tuple[Expression, Expression] | None:
    """As `split`, with all the masks left dense. None if that would enlarge a join or a mask."""
    conjuncts = guard.parts if guard.kind == AND else (guard,)
    masks = [part for part in conjuncts if all(leaf.kind == MASK for leaf in part.leaves)]
    others = [part for part in conjuncts if part not in masks]
    if not masks or not others:
        return None
    tuples, mask = both(*others), both(*masks)
    is_no_join = any(p.is_sparse and len(p.variables) == len(tuples.variables) for p in others)
    is_inside = set(mask.variables) <= set(tuples.variables)
    return (tuples, mask) if is_no_join and (is_inside or not mask.spans_a_grid) else None


class Domain(NamedTuple):
    expression: Expression  # its sources are the program's inputs
    names: tuple[str | None, ...]  # each axis's variable in the expression, or None if it is dense
    numbering: int | None = None  # an axis on which each tuple has a place of its own

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple([axis for axis, name in enumerate(self.names) if name is not None])

    @property
    def columns(self) -> dict[int, int]:
        """For each sparse axis, its place in a tuple."""
        variables = self.expression.variables
        return {
            axis: variables.index(name) for axis, name in enumerate(self.names) if name is not None
        }
