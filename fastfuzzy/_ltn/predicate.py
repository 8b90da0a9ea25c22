"""`forward` of `ltn.Predicate` and `ltn.Function`."""

from typing import Any

import ltn
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._ltn import grounding, results
from fastfuzzy._runtime import modes

_STOCK_PREDICATE, _STOCK_FUNCTION = ltn.Predicate.forward, ltn.Function.forward


def predicate(self: Any, *inputs: Any, **options: Any) -> Any:
    sizes = grounding.grid_of(inputs) if modes.is_eager() else None
    if sizes is None:
        return _STOCK_PREDICATE(self, *inputs, **options)
    truths = _output(self.model, inputs, sizes, options)
    _checks.in_unit_range_now(truths, "a predicate's output")
    shape = tuple(sizes.values())
    truths = truths if truths.shape == shape else truths.reshape(shape)
    return results.Result(truths.float(), list(sizes))


def function(self: Any, *inputs: Any, **options: Any) -> Any:
    sizes = grounding.grid_of(inputs) if modes.is_eager() else None
    if sizes is None:
        return _STOCK_FUNCTION(self, *inputs, **options)
    terms = _output(self.model, inputs, sizes, options)
    shape = (*sizes.values(), *terms.shape[1:])
    terms = terms if terms.shape == shape else terms.reshape(shape)
    return ltn.LTNObject(terms.float(), list(sizes))


def _output(model: Any, inputs: Any, sizes: dict[str, int], options: dict[str, Any]) -> Tensor:
    output = grounding.call(lambda batches: model(*batches, **options), model, inputs, sizes)
    if not isinstance(output, Tensor):
        raise TypeError(f"the model must return a tensor, not {type(output).__name__}")
    return output
