"""`forward` of `ltn.Predicate` and `ltn.Function`: the model runs at once, on all the rows."""

from typing import Any

import ltn
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import modes
from fastfuzzy._ltn import grounding, results
from fastfuzzy._ltn.grounding import Batching
from fastfuzzy._ltn_source import swaps


def predicate(self: Any, *inputs: Any, **options: Any) -> Any:
    batching = grounding.batching_of(inputs) if modes.is_eager() else None
    if batching is None:
        return swaps.original("core.Predicate.forward")(self, *inputs, **options)
    return truths_of(self.model(*grounding.all_rows(inputs, batching), **options), batching)


def function(self: Any, *inputs: Any, **options: Any) -> Any:
    batching = grounding.batching_of(inputs) if modes.is_eager() else None
    if batching is None:
        return swaps.original("core.Function.forward")(self, *inputs, **options)
    return individuals_of(self.model(*grounding.all_rows(inputs, batching), **options), batching)


def truths_of(output: Any, batching: Batching) -> Any:
    truths: Tensor = grounding.checked_output(output)
    _checks.in_unit_range_now(truths, "a predicate's output")
    truths = truths if truths.shape == batching.grid else truths.reshape(batching.grid)
    return results.Result(truths.float(), [*batching.names])


def individuals_of(output: Any, batching: Batching) -> Any:
    individuals = grounding.checked_output(output)
    shape = (*batching.grid, *individuals.shape[1:])
    individuals = individuals if individuals.shape == shape else individuals.reshape(shape)
    return ltn.LTNObject(individuals.float(), [*batching.names])
