"""The symbols that stay bound to a theory."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base.torch_internals import making_constants
from fastfuzzy._formula import relations, storage
from fastfuzzy._formula.api import Formula
from fastfuzzy._formula.bound import Binding, Bound, Own
from fastfuzzy._ground.predicates import Predicate, module_of
from fastfuzzy._logic import labels
from fastfuzzy._logic.form import flatten
from fastfuzzy._logic.nodes import Node
from fastfuzzy._sparse import operators
from fastfuzzy._theory import symbols


def hold(module: torch.nn.Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, torch.nn.Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


# Pickles name this class, its attributes and the kinds of slot.
class HeldSymbols(torch.nn.Module):
    """Tensors are its buffers and parameters. A relation's tuples are not, since they never change:
    loading replaces them, and DDP has no need to send them at each step."""

    def __init__(self, given: Mapping[str, Any], exponents: tuple[str, ...]) -> None:
        super().__init__()
        self._numbers: dict[str, Any] = {}
        self._tensors: dict[str, str] = {}  # the attribute of each
        self._formulas: dict[str, _Formula] = {}
        self._predicates: dict[str, dict[str, Any]] = {}
        domains: dict[Tensor, str] = {}  # one that is shared must stay so through `.to()`
        for name, value in given.items():
            if isinstance(value, Formula) and value._bound.node.has_predicate:
                raise TypeError(
                    f"the symbol {name!r} is a formula over a predicate, whose model would run "
                    "only once. Bind the predicate itself"
                )
            if name in exponents:
                number = symbols.checked_exponent(name, value, torch.device("cpu"))
                value = value if isinstance(value, Tensor) else number
            else:
                value = symbols.checked(name, value)
            if isinstance(value, Bound):
                self._formulas[name] = self._held(f"of_{name}", value)
            elif isinstance(value, Predicate):
                self._predicates[name] = self._held_predicate(f"of_{name}", value, domains)
            elif isinstance(value, Tensor):
                self._tensors[name] = f"of_{name}"  # a symbol may have the name of a method
                hold(self, f"of_{name}", value)
            else:
                self._numbers[name] = value

    def _held_predicate(
        self, prefix: str, predicate: Predicate, keys: dict[Tensor, str]
    ) -> dict[str, Any]:
        """A string in it is the name of the attribute that holds a module or a tensor."""
        if (module := module_of(predicate.model)) is not None:
            self.add_module(prefix, module)
        for axis, domain in enumerate(predicate.domains):
            if isinstance(domain, Tensor) and domain not in keys:
                keys[domain] = f"{prefix}:{axis}"
                hold(self, keys[domain], domain)
        return {
            "model": prefix if predicate.model is module else predicate.model,
            "domains": [keys[d] if isinstance(d, Tensor) else d for d in predicate.domains],
            "logits": predicate.logits,
        }

    def _held(self, prefix: str, formula: Bound) -> "_Formula":
        form, extents, sized_by = flatten(formula.node), set(), {}
        for label, children, bindings, _ in form:
            own_extents = [form[child].bindings[0] for child in labels.extents_of(label, children)]
            extents.update(own_extents)
            if isinstance(label, labels.Relation):
                sized_by[bindings[0]] = own_extents
        # Its terms were checked once, when it was made, so what they depend on must never change.
        has_terms = any(isinstance(each.label, (labels.Lookup, labels.Arithmetic)) for each in form)
        exponents = {e.bindings[0] for e in form if isinstance(e.label, labels.Quantified)}
        tables = {e.bindings[0] for e in form if isinstance(e.label, labels.Atom)}
        slots = []
        for number, binding in enumerate(formula.bindings):
            key = prefix if number == len(formula.bindings) - 1 else f"{prefix}:{number}"
            value = binding.value
            slot = {"kind": "fixed", "value": value, "name": binding.name}
            if isinstance(value, Own):
                slot.update(kind="operator", value=value.operator)
            elif not isinstance(value, Tensor) or number in extents:
                pass
            elif binding.source is None and number not in tables and not value.dim():
                pass  # a parameter that was a number
            elif has_terms and not value.is_floating_point():
                slot.update(value=value if number in sized_by else value.clone())
            elif number in sized_by:
                sizes = [len(formula.bindings[extent].value) for extent in sized_by[number]]
                slot.update(kind="tuples", key=key, sizes=sizes)
            else:
                hold(self, key, value if binding.source is None else binding.source)
                kind = "exponent" if number in exponents else "scalar"
                slot.update(kind="table" if binding.source is None else kind, key=key, value=None)
            slots.append(slot)
        return _Formula(formula.node, slots)

    def values(self) -> dict[str, Any]:
        found = {name: getattr(self, key) for name, key in self._tensors.items()}
        for name, (node, slots) in self._formulas.items():
            bindings: list[Binding] = []
            for slot in slots:
                kind, value = slot["kind"], slot["value"]
                if kind == "operator":
                    value = Own(value)
                elif kind == "table":
                    value = getattr(self, slot["key"])
                elif kind == "scalar":
                    value = _checks.scalar_for(getattr(self, slot["key"]), bindings[0].value.device)
                elif kind == "exponent":
                    value = _checks.exponent_for(
                        getattr(self, slot["key"]), bindings[0].value.device
                    )
                bindings.append(Binding(value, slot["name"]))
            found[name] = Bound(node, tuple(bindings), {}, bindings[0].value.device)
        for name, held in self._predicates.items():
            model, *domains = [
                getattr(self, each) if isinstance(each, str) else each
                for each in (held["model"], *held["domains"])
            ]
            found[name] = Predicate(model, tuple(domains), held["logits"])
        return {**found, **self._numbers}

    def _slots(self, *kinds: str) -> list[dict[str, Any]]:
        return [s for _, slots in self._formulas.values() for s in slots if s["kind"] in kinds]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HeldSymbols":
        """`.to()` and its kin end here."""
        with making_constants():
            for slot in self._slots("fixed", "tuples"):
                if isinstance(value := slot["value"], Tensor):
                    slot["value"] = _moved(value, fn(value.new_empty(0)).device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for slot in self._slots("tuples"):
            destination[prefix + slot["key"]] = slot["value"].clone()
        for name, number in self._numbers.items():
            dtype = torch.float64 if isinstance(number, float) else torch.int64
            destination[f"{prefix}of_{name}"] = torch.tensor(number, dtype=dtype, device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *lists: Any,
    ) -> None:
        others = dict(state_dict)
        for name in self._numbers:
            if (key := f"{prefix}of_{name}") in others:
                self._numbers[name] = others.pop(key).item()
            else:
                missing_keys.append(key)
        slots = {prefix + slot["key"]: slot for slot in self._slots("tuples")}
        missing_keys += [key for key in slots if key not in others]
        stored = {key: others.pop(key) for key in slots if key in others}
        errors = lists[-1]
        earlier = len(errors)
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, *lists)
        if len(errors) > earlier:  # such as values for other tuples, which must then stay out too
            return
        for key, tuples in stored.items():
            slot = slots[key]
            names = tuple([f"axis {axis} of {key}" for axis in range(len(slot["sizes"]))])
            loaded = relations.of_indices(tuples.to(slot["value"].device), names, slot["sizes"])
            slot["value"] = loaded.bindings[-1].value

    def __getstate__(self) -> dict[str, Any]:
        stored = {
            n: (storage.node_records(node), slots) for n, (node, slots) in self._formulas.items()
        }
        return {**super().__getstate__(), "_formulas": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state["_formulas"].items()
        formulas = {
            n: _Formula(storage.node_from(records), slots) for n, (records, slots) in stored
        }
        super().__setstate__({"_predicates": {}, **state, "_formulas": formulas})

    def extra_repr(self) -> str:
        return ", ".join([*self._tensors, *self._formulas, *self._predicates, *self._numbers])


class _Formula(NamedTuple):
    node: Node
    slots: list[dict[str, Any]]


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    is_extent = tensor.dtype == torch.bool and tensor.stride() == (0,)
    return operators.extent(len(tensor), device) if is_extent else tensor.to(device)
