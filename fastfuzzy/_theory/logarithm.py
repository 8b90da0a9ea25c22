"""The `log_value` of a theory's result, which is computed when it is asked for."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy._base import caches
from fastfuzzy._formula import logarithm
from fastfuzzy._logic.nodes import Node
from fastfuzzy._theory import calls, compiled, grounding
from fastfuzzy._theory.book import Book, Checking
from fastfuzzy._theory.inputs import Inputs
from fastfuzzy._theory.statement import Rules

_nodes: caches.Table[Node] = caches.Table(2**14)


def of(book: Book, inputs: Inputs, results: Sequence[Tensor]) -> Tensor:
    """The call has been checked already, and its predicates' models have run."""
    value, loss, _ = results
    if inputs.has_effects:
        return logarithm.of_both_sides(value, loss)
    if logarithm.is_small(loss) and logarithm.is_gentle(
        _node(book, inputs), inputs.tensors, inputs.parameters
    ):
        return logarithm.of_loss(loss)
    inputs = inputs.for_the_logarithm(book)
    if is_dynamo_compiling() and compiled.suits(inputs):
        found = compiled.logarithm(book, inputs, value.dtype)
    else:
        (found,), _ = calls.run(book, grounding.addressed(book, inputs), has_passed=True)
        if found.is_cpu and not is_dynamo_compiling() and found.dtype == value.dtype:
            return found
    # Where no error could be raised, a term that strayed has made the value NaN.
    return torch.where(value.isnan(), torch.nan, found).to(value.dtype)


def _node(book: Book, inputs: Inputs) -> Node:
    """Only its operators matter, which no size changes."""
    if (node := _nodes.get(key := (book, inputs.structure))) is None:
        total = Rules(book, grounding.addressed(book, inputs)).total(Checking.NONE)
        node = _nodes.keep(key, total.node, len(book.rules))
    return node
