"""The transitive closure of a guard over two variables, as a relation."""

import torch
from torch import Tensor

from fastfuzzy._base import torch_internals
from fastfuzzy._compile import guards
from fastfuzzy._formula import bound, evaluate, relations
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._logic.form import flatten
from fastfuzzy._sparse import algebra, closure
from fastfuzzy._sparse.algebra import NamedTuples


@torch_internals.never_compiled  # type: ignore[untyped-decorator]
def of(edges: Bound, is_reflexive: bool) -> Bound:
    if len(edges.sizes) != 2 or len(set(edges.sizes.values())) != 1:
        found = ", ".join([f"{name}={size}" for name, size in edges.sizes.items()])
        raise ValueError(f"a closure needs two variables of one size, but the edges have ({found})")
    size, _ = edges.sizes.values()
    with torch_internals.making_constants():
        pairs = closure.transitive(_pairs_of(edges))
        if is_reflexive:
            each = torch.arange(size, dtype=pairs.dtype, device=pairs.device)
            pairs = torch.cat([pairs, each.expand(2, size)], 1)
    return relations.of_indices(pairs, tuple(edges.sizes), size)


def _pairs_of(edges: Bound) -> Tensor:
    """Where the guard is sparse, they are listed with no grid."""
    evaluate.check_unchanged(edges)
    form = flatten(edges.node)
    parts = guards.Guards(form, guards.ALL)
    listed = parts.expression(len(form) - 1)
    if listed is None or not listed.is_sparse or parts.parts_ahead:
        # As a formula its false would be shifted off 0, so it must be read as a guard.
        one = bound.atom(Binding(torch.ones((), device=edges.device)), (), True)
        return evaluate.value_of(relations.picked(one, (), [edges])).nonzero().T.to(torch.int32)
    leaves = [form[place] for place in listed.sources]
    tensors = [edges.bindings[leaf.bindings[0]].value for leaf in leaves]
    tuples = algebra.tuples_of(listed.with_sources(listed.sources.index), tensors)
    return torch.stack(NamedTuples(listed.variables, tuples.columns).pick(tuple(edges.sizes)))
