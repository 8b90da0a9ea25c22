"""A formula as plain data, for pickle and deepcopy. Its lists are flat, so that nothing recurses.

Format 4 has the nodes, children first, and the bindings. A label is its class's name and fields.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._base.graphs import post_order
from fastfuzzy._formula import tree
from fastfuzzy._formula.bound import Binding, Bound, Own
from fastfuzzy._logic import labels
from fastfuzzy._logic.aggregators import Aggregator
from fastfuzzy._logic.nodes import Node, interned
from fastfuzzy._logic.windows import Cut

Record = dict[str, Any]
_CLASSES = {
    each.__name__: each for each in (*labels.Label.__args__, Aggregator, labels.Counting, Cut)
}


def node_records(root: Node) -> list[Record]:
    nodes = post_order(root, lambda node: node.children)
    numbers = {node: number for number, node in enumerate(nodes)}
    return [
        {
            "label": _as_data(node.label),
            "children": [numbers[child] for child in node.children],
            "placings": node.placings,
            "own_slots": node.own_slots,
            "width": node.width,
        }
        for node in nodes
    ]


def node_from(records: Sequence[Record]) -> Node:
    nodes: list[Node] = []
    for record in records:
        children = tuple([nodes[number] for number in record["children"]])
        slots = record["placings"], record["own_slots"], record["width"]
        nodes.append(interned(_from_data(record["label"]), children, *slots))
    return nodes[-1]


def _as_data(field: Any) -> Any:
    if hasattr(field, "_asdict"):
        fields = {name: _as_data(each) for name, each in field._asdict().items() if name != "tag"}
        return {"class": type(field).__name__, "fields": fields}
    return tuple(map(_as_data, field)) if isinstance(field, tuple) else field


def _from_data(data: Any) -> Any:
    if isinstance(data, dict):
        fields = {name: _from_data(each) for name, each in data["fields"].items()}
        return _CLASSES[data["class"]](**fields)
    return tuple(map(_from_data, data)) if isinstance(data, tuple) else data


def record_of(formula: Bound) -> Record:
    leaves: dict[Tensor, Tensor] = {}

    def leaf(tensor: Tensor) -> Tensor:
        """Torch pickles a computed tensor without its history, and refuses to deep-copy it."""
        if tensor.is_leaf:
            return tensor
        return leaves.setdefault(tensor, tensor.detach().requires_grad_())

    def stored(binding: Binding) -> Record:
        value = binding.value
        if isinstance(value, Own):
            return {"operator": value.operator}
        if binding.source is not None:
            return {"value": value.detach(), "source": leaf(binding.source)}
        if binding.layout is None:
            return {"value": value, "name": binding.name}
        if is_changed := binding.change() is not None:
            # Whatever it holds by now is never read, but must still fit the variables.
            shape, dtype, device = binding.layout
            value = torch.zeros((), dtype=dtype, device=device).expand(shape)
        watched = {"names": binding.names, "changed": is_changed}
        return {"value": leaf(value), "name": binding.name, "watched": watched}

    bindings = [stored(binding) for binding in formula.bindings]
    return {"nodes": node_records(formula.node), "bindings": bindings, "sizes": formula.sizes}


def from_record(record: Record) -> Bound:
    def restored(stored: Record) -> Binding:
        if "operator" in stored:
            return Binding(Own(stored["operator"]))
        if "source" in stored:
            return exponent_from(stored["value"], stored["source"])
        value = stored["value"]
        binding = (
            tree.watched(value, **stored["watched"]) if "watched" in stored else Binding(value)
        )
        binding.name = stored["name"]
        return binding

    bindings = tuple(map(restored, record["bindings"]))
    # The first is an atom's, which may have been loaded onto another device.
    return Bound(node_from(record["nodes"]), bindings, record["sizes"], bindings[0].value.device)


def exponent_from(p: float | Tensor, source: Tensor | None) -> Binding:
    """The value that p had when the formula was made, with a gradient that reaches its source."""
    if source is None or not isinstance(p, Tensor):
        return Binding(p)
    with torch.inference_mode(False), torch.enable_grad():
        binding = Binding(source.reshape(()).to(p.device, p.dtype, copy=True))
    binding.value.detach().copy_(p)
    binding.source = source
    return binding
