"""`forward` of `ltn.Predicate` and `ltn.Function`."""

from typing import Any

import ltn
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import modes
from fastfuzzy._ltn import grounding, results, sparing
from fastfuzzy._ltn_source import swaps

IS_ROWWISE = False


def predicate(self: Any, *inputs: Any, **options: Any) -> Any:
    batching = grounding.batching_of(inputs) if modes.is_eager() else None
    if batching is None:
        return swaps.original("core.Predicate.forward")(self, *inputs, **options)
    truths = _output(self.model, inputs, batching, options)
    _checks.in_unit_range_now(truths, "a predicate's output")
    truths = truths if truths.shape == batching.grid else truths.reshape(batching.grid)
    return results.Result(truths.float(), [*batching.names])


def function(self: Any, *inputs: Any, **options: Any) -> Any:
    batching = grounding.batching_of(inputs) if modes.is_eager() else None
    if batching is None:
        return swaps.original("core.Function.forward")(self, *inputs, **options)
    terms = _output(self.model, inputs, batching, options)
    shape = (*batching.grid, *terms.shape[1:])
    terms = terms if terms.shape == shape else terms.reshape(shape)
    return ltn.LTNObject(terms.float(), [*batching.names])


def _output(model: Any, inputs: Any, batching: grounding.Batching, options: Any) -> Tensor:
    forms = batching.operands
    repeats = max([form.tiling.repeats for form in forms], default=0)
    if IS_ROWWISE and sparing.pays(repeats, 1000):
        pairs = zip(inputs, forms, strict=True)
        output = sparing.call(model, [(f.distinct(x.value), f.tiling) for x, f in pairs], options)
    else:
        output = model(*grounding.all_rows(inputs, batching), **options)
    if not isinstance(output, Tensor):
        raise TypeError(f"the model must return a tensor, not {type(output).__name__}")
    return output
