"""The order in which a quantifier's variables are eliminated, each on a small grid of its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastfuzzy._base.graphs import post_order
from fastfuzzy._compile.rewrites.writer import Writer
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.program import MAX_AXES, MAX_STREAMED_GROUNDINGS
from fastfuzzy._logic import labels

_MOST_STORED = 2**31  # values of one partial result
# Partial results are dense. Past this size, a pass over a relation's tuples is the better way.
_MOST_STORED_BESIDE_TUPLES = 2**22


class Order(NamedTuple):
    turns: list[Names]  # the variables of each
    grids: list[set[str]]
    results: list[set[str]]  # the variables that each turn leaves


class _Span(NamedTuple):
    variables: frozenset[str]
    depth: int  # of the turns that it waits for


def best(writer: Writer, parts: Sequence[int], bound: Names) -> Order:
    """Each turn takes the variable whose parts span the smallest grid.

    It takes along any others that lie wholly on that grid, unless it would have to wait for them.
    """
    sizes = writer.sizes.of(parts)
    spans = [_Span(frozenset(writer.form[p].variables), _depth(writer, p)) for p in parts]
    left, order = [name for name in bound if name in sizes], Order([], [], [])
    while left:
        around: dict[str, _Span] = {}  # all that each variable meets
        for variables, depth in spans:
            for name in variables:
                met, deepest = around.get(name, _Span(variables, depth))
                around[name] = _Span(met | variables, max(depth, deepest))
        costs = [
            (math.prod([max(sizes[n], 2) for n in around[name].variables]), around[name].depth)
            for name in left
        ]
        grid, depth = around[left[costs.index(min(costs))]]
        turn = tuple([n for n in left if around[n].variables <= grid and around[n].depth <= depth])
        spans = [span for span in spans if span.variables.isdisjoint(turn)]
        spans.append(_Span(grid.difference(turn), depth + 1))
        left = [name for name in left if name not in turn]
        order.turns.append(turn)
        order.grids.append(set(grid))
        order.results.append(set(grid.difference(turn)))
    return order


def _depth(writer: Writer, part: int) -> int:
    below = [writer.form[place].label for place in post_order(part, writer.operands)]
    return int(any(isinstance(label, labels.Quantified) for label in below))


def is_affordable(writer: Writer, order: Order, parts: Sequence[int]) -> bool:
    sizes = writer.sizes.of(parts)
    widest, groundings, stored = _demands(order, sizes)
    if len(sizes) <= MAX_AXES and writer.has_relation(parts):
        dense = [set(writer.form[p].variables) for p in parts if not writer.has_relation([p])]
        if not writer.sizes.are_known:
            return all(any(names <= own for own in dense) for names in order.results[:-1])
        return stored <= max([_MOST_STORED_BESIDE_TUPLES, *[_points(own, sizes) for own in dense]])
    is_too_large = stored > _MOST_STORED or groundings > MAX_STREAMED_GROUNDINGS
    return len(widest) <= MAX_AXES and not (is_too_large and writer.sizes.are_known)


def refusal(writer: Writer, parts: Sequence[int], bound: Names) -> ValueError:
    """For a quantifier that neither one launch nor an affordable order can take."""
    widest, groundings, stored = _demands(best(writer, parts, bound), writer.sizes.of(parts))
    size = f", with {float(groundings):.3g} groundings, and stores {float(stored):.3g} values"
    names = listed([name for name in writer.variables(parts) if name in widest])
    return ValueError(
        f"the quantifier over {listed(bound)} is too wide. The best order that was found has a "
        f"grid of {len(widest)} variables ({names}){size if writer.sizes.are_known else ''}. The "
        f"limits are {MAX_AXES} variables, 2^48 groundings and 2^31 values"
    )


def _demands(order: Order, sizes: dict[str, int]) -> tuple[set[str], int, int]:
    """The widest grid, its groundings, and the values of the largest partial result."""
    widest = max([set(), *order.grids], key=lambda g: (len(g) > MAX_AXES, _points(g, sizes)))
    stored = max([1, *[_points(names, sizes) for names in order.results[:-1]]])
    return widest, _points(widest, sizes), stored


def _points(names: set[str], sizes: dict[str, int]) -> int:
    return min(math.prod([sizes[name] for name in names]), 10**300)  # which a float still holds


def listed(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 8 else [*names[:6], "…", names[-1]])
