"""What `torch.compile` is shown of a theory: one operator, and one for its gradients.

Their results' shapes do not depend on the tables', so one graph serves every batch size, and it
compiles as quickly for a thousand rules as for one. Backward computes the rules again.
The models of predicates are traced, and a third operator lists the tuples that they are given.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import modes, torch_internals
from fastfuzzy._base.graphs import post_order
from fastfuzzy._ground import models
from fastfuzzy._ground.grids import whole
from fastfuzzy._ir.program import arithmetic_dtype
from fastfuzzy._logic.nodes import Node, interned, promoted
from fastfuzzy._runtime import recomputation
from fastfuzzy._theory import book as books
from fastfuzzy._theory import calls, grounding
from fastfuzzy._theory.book import Book
from fastfuzzy._theory.inputs import LOGARITHM, FormulaEntry, Inputs, Packer, Setting


class _Setting(NamedTuple):
    """All of a call that is a constant of its graph."""

    book: Book
    structure: tuple[Any, ...]
    parameters: tuple[float, ...]
    request: str
    dtype: torch.dtype  # of the operator's results
    tensors: int  # how many. With none, the operator gets one for its device


# A compiler must know that a size which it cannot see does not broadcast.
_FEWEST_ROWS = 2
# No cache: a graph holds only the name, and may run for as long as the process does.
_settings: dict[str, _Setting] = {}


def suits(inputs: Inputs) -> bool:
    """The user's own operators must be traced, since they may have weights and effects."""
    return modes.suits_the_operator(inputs.tensors) and not inputs.has_effects


def run(book: Book, inputs: Inputs, symbols: Mapping[str, Any]) -> list[Tensor]:
    """The truth, the falsity and the rules' truths."""
    tables = len(grounding.domains_of(inputs.structure))
    given = [*[symbols[n] for n in book.symbols], *inputs.tensors[len(inputs.tensors) - tables :]]
    nodes = [each.node for each in inputs.structure if isinstance(each, FormulaEntry)]
    dtype = promoted([each.dtype for each in (*given, *nodes) if isinstance(each, (Tensor, Node))])
    dtype = torch.get_default_dtype() if dtype == torch.bool else dtype
    return _called(book, inputs, dtype)


def logarithm(book: Book, inputs: Inputs, dtype: torch.dtype) -> Tensor:
    """For inputs that ask for it."""
    return _called(book, inputs, dtype)[0]


def _called(book: Book, inputs: Inputs, dtype: torch.dtype) -> list[Tensor]:
    name = _name_for(book, inputs, arithmetic_dtype(dtype))
    tensors = [
        each.to(arithmetic_dtype(each.dtype)) if each.is_floating_point() else each
        for each in inputs.tensors
    ]
    results = torch.ops.fastfuzzy.theory(name, tensors or [torch.empty(0)], [*inputs.integers])
    return [each.to(modes.aggregate_dtype(dtype, each.device)) for each in results]


def grounded(book: Book, inputs: Inputs, packer: Packer) -> Inputs:
    """With the results of the predicates' models."""
    pairs = zip(grounding.grids_of(book, inputs, True), packer.sizes, strict=True)
    # An empty domain has no row to pad a list with, and its whole table costs nothing.
    grids = tuple([grid or (whole(len(own)) if 0 in own else None) for grid, own in pairs])
    device = packer.device
    rows: Sequence[Any] = grids
    if None in grids:
        sizes = [size for own in packer.sizes for size in own]
        inputs = Inputs(
            inputs.structure, inputs.tensors, (*inputs.integers, *sizes), inputs.parameters
        )
        name = _name_for(book, grounding.with_results(inputs, grids, []), torch.int64)
        tensors = [*[each.detach() for each in inputs.tensors], torch.empty(0, device=device)]
        lists = iter(torch.ops.fastfuzzy.needed_rows(name, tensors, [*inputs.integers]))
        rows = [next(lists) if grid is None else grid for grid in grids]
    results = models.results_of(packer.tables, rows, packer.titles, device)
    return grounding.with_results(inputs, grids, results)


def _name_for(book: Book, inputs: Inputs, dtype: torch.dtype) -> str:
    structure = [
        FormulaEntry(_records(each.node), *each[1:]) if isinstance(each, FormulaEntry) else each
        for each in inputs.structure
    ]
    rest = inputs.parameters, selection.in_use(), dtype, len(inputs.tensors)
    return _name_of(book.digest, structure, *rest)


def _records(root: Node) -> list[tuple[Any, ...]]:
    """A node that was made inside a graph can leave it only as constants."""
    nodes = post_order(root, lambda node: node.children)
    numbers = {node: number for number, node in enumerate(nodes)}
    return [
        (n.label, [numbers[child] for child in n.children], n.placings, n.own_slots, n.width)
        for n in nodes
    ]


def _node_from(records: list[tuple[Any, ...]]) -> Node:
    nodes: list[Node] = []
    for label, children, *slots in records:
        nodes.append(interned(label, tuple([nodes[number] for number in children]), *slots))
    return nodes[-1]


@torch_internals.constant_when_compiled
def _name_of(book: str, structure: list[Any], *rest: Any) -> str:
    """It says all that the graph depends on, since torch keeps graphs on disk by their text."""
    entries = [
        each._replace(node=_node_from(each.node)) if isinstance(each, FormulaEntry) else each
        for each in structure
    ]
    name = books.digest_of((book, structure, rest))
    _settings[name] = _Setting(books.by_digest[book], tuple(entries), *rest)
    return name


def _results(
    name: str, tensors: list[Tensor], integers: Sequence[int], has_passed: bool
) -> list[Tensor]:
    book, structure, parameters, request, dtype, count = _settings[name]
    with selection.use_backend(request) if request else contextlib.nullcontext():
        inputs = Inputs(structure, tensors[:count], tuple(integers), parameters)
        has_passed = has_passed or _is_a_logarithm(structure)
        results, order = calls.run(book, grounding.addressed(book, inputs), has_passed)
    if order is not None:
        value, loss, stored = results
        results = value, loss, calls.in_order(stored, order)
    return [each.to(dtype) for each in results]


def _is_a_logarithm(structure: tuple[Any, ...]) -> bool:
    return any(isinstance(each, Setting) and each.name == LOGARITHM for each in structure)


@torch.library.custom_op("fastfuzzy::needed_rows", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _needed_rows(name: str, tensors: list[Tensor], integers: list[int]) -> list[Tensor]:
    """The last tensor only gives the device."""
    book, (*structure, results), parameters, _, _, _ = _settings[name]
    inputs = Inputs((*structure,), tensors[:-1], (*integers,), parameters)
    lists, _ = grounding.listed_for_a_graph(book, inputs, results.entry, tensors[-1].device)
    rows = [each.plan.rows for each in lists.values()]
    spare = [max(_FEWEST_ROWS - each.shape[1], 0) for each in rows]
    return [
        torch.cat([each, each.sum(1, keepdim=True).expand(-1, count)], 1)  # a row that is repeated
        for each, count in zip(rows, spare, strict=True)
    ]


@_needed_rows.register_fake
def _fake_rows(name: str, tensors: list[Tensor], _: list[int]) -> list[Tensor]:
    structure, new_size = _settings[name].structure, torch.library.get_ctx().new_dynamic_size
    return [
        tensors[-1].new_empty((domains, new_size(min=_FEWEST_ROWS)), dtype=torch.int64)
        for domains, grid in zip(grounding.domains_of(structure), structure[-1].entry, strict=True)
        if grid is None
    ]


# A theory keeps constants and sorted tuples from call to call, so CUDA graphs must leave it out.
@torch.library.custom_op("fastfuzzy::theory", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _theory(name: str, tensors: list[Tensor], integers: list[int]) -> list[Tensor]:
    with torch.no_grad():
        return _results(name, tensors, integers, has_passed=False)


@_theory.register_fake
def _fake_results(name: str, tensors: list[Tensor], _: list[int]) -> list[Tensor]:
    setting = _settings[name]
    shapes = [()] if _is_a_logarithm(setting.structure) else [(), (), (len(setting.book.rules),)]
    return [tensors[0].new_empty(shape, dtype=setting.dtype) for shape in shapes]


def _differentiated(
    name: str,
    tensors: list[Tensor],
    integers: list[int],
    wanted: list[bool],
    incoming: list[Tensor | None],
) -> list[Tensor | None]:
    run = functools.partial(_results, name, integers=integers, has_passed=True)
    return recomputation.pulled_back(run, tensors, wanted, incoming)


@torch.library.custom_op("fastfuzzy::theory_gradients", mutates_args=(), tags=modes.NOT_FOR_GRAPHS)
def _gradients(
    name: str,
    tensors: list[Tensor],
    integers: list[int],
    wanted: list[bool],
    incoming: list[Tensor | None],
) -> list[Tensor]:
    return recomputation.within_an_operator(
        lambda leaves: _differentiated(name, leaves, integers, wanted, incoming), tensors, wanted
    )


@_gradients.register_fake
def _fake_gradients(
    _name: str, tensors: list[Tensor], _integers: list[int], wanted: list[bool], *_: Any
) -> list[Tensor]:
    return recomputation.promised(tensors, wanted)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.name, tensors, ctx.integers = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, incoming: list[Tensor | None]) -> tuple[Any, ...]:
    _, wanted, integers_wanted = ctx.needs_input_grad
    tensors = [*ctx.saved_tensors]
    if torch.is_grad_enabled():
        gradients = _differentiated(ctx.name, tensors, ctx.integers, wanted, incoming)
    else:
        found = iter(_gradients(ctx.name, tensors, ctx.integers, wanted, incoming))
        gradients = [next(found) if needs else None for needs in wanted]
    # Torch takes an empty list for one of tensors, and wants the same shape back.
    none_for_integers: list[None] | None = [] if integers_wanted == [] else None
    return None, gradients, none_for_integers


_theory.register_autograd(_backward, setup_context=_remember)
