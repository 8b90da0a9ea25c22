"""`forward` of `ltn.Predicate` and `ltn.Function` under `rowwise=True`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import ltn
import torch
from torch import Tensor

from fastfuzzy._base import modes
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, is_eager, is_plain
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._ltn import grounding, sparing, terms
from fastfuzzy._ltn import predicate as exact
from fastfuzzy._ltn.calls import audit, ledger, running
from fastfuzzy._ltn.calls.call import Call, Manner, Request
from fastfuzzy._ltn.calls.moment import Moment, mode_now, moment_of
from fastfuzzy._ltn.grounding import Batching
from fastfuzzy._ltn.results import Result

_CONSTANTS = (type(None), numbers.Number, str)  # options that cannot change while a call waits


class Individuals(ltn.LTNObject):  # type: ignore[misc]
    """A function's result. Until `.value` is read, further calls build on its call."""

    def __init__(self, call: Call, free_vars: list[str]) -> None:
        self._call: Call | None = call
        self.free_vars = free_vars

    @property
    def value(self) -> Tensor:
        if (call := self._call) is None:
            return self._tensor
        call = ledger.renewed(call)
        ledger.compute([call], with_others=True)
        with call.request.manner.mode.entered():
            tensor = call.tensor().clone()
        if modes.seems_eager():  # or else it belongs to a transform or a trace
            self.value = tensor
        return tensor

    @value.setter
    def value(self, value: Tensor) -> None:
        self._tensor, self._call = value, None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        public = {k: item for k, item in vars(self).items() if k not in ("_call", "_tensor")}
        return ltn.LTNObject, (self.value, self.free_vars), public


def predicate(self: Any, *inputs: Any, **options: Any) -> Any:
    if not is_eager() or has_saved_tensor_hooks() or running.thread.is_running:
        return exact.predicate(self, *inputs, **options)
    moment = moment_of(self, self.model)
    if (found := _put_off(moment, inputs, options, True)) is not None:
        call, names = found
        return Result(terms.awaited(call, names), [*names])
    if (batching := grounding.batching_of(inputs)) is None:
        return exact.predicate(self, *inputs, **options)
    return exact.truths_of(_output_now(moment, inputs, batching, options), batching)


def function(self: Any, *inputs: Any, **options: Any) -> Any:
    if not is_eager() or has_saved_tensor_hooks() or running.thread.is_running:
        return exact.function(self, *inputs, **options)
    moment = moment_of(self, self.model)
    if (found := _put_off(moment, inputs, options, False)) is not None:
        call, names = found
        return Individuals(call, [*names])
    if (batching := grounding.batching_of(inputs)) is None:
        return exact.function(self, *inputs, **options)
    return exact.individuals_of(_output_now(moment, inputs, batching, options), batching)


def _put_off(
    moment: Moment, inputs: Sequence[Any], options: dict[str, Any], is_predicate: bool
) -> tuple[Call, tuple[str, ...]] | None:
    """The call and its variables, or None if it cannot wait."""
    if not moment.can_wait or not inputs:
        return None
    if options and not all(isinstance(option, _CONSTANTS) for option in options.values()):
        return None
    arguments: list[Any] = []
    forms, device = [], moment.device
    for operand in inputs:
        if not isinstance(operand, ltn.LTNObject):
            return None
        value: Any = operand._call if type(operand) is Individuals else None
        if value is not None and len(value.shape) == len(operand.free_vars):
            arguments.append(ledger.renewed(value))
        elif is_plain(value := operand.value) and not modes.is_captured(value):
            arguments.append(ledger.argument_for(value))
        else:
            return None
        device = device or value.device
        if value.device != device:
            return None
        forms.append((value.shape, *operand.free_vars))
    batching = grounding.batching_for(*forms)
    if batching is None or len(batching.names) > MAX_AXES:
        return None
    assert device is not None
    given = tuple([(name, type(each), each) for name, each in options.items()]) if options else ()
    manner = Manner(is_predicate, mode_now(device), given)
    request = Request(tuple(arguments), batching.operands, manner)
    return ledger.call_for(moment, request), batching.names


def _output_now(
    moment: Moment, inputs: Sequence[Any], batching: Batching, options: dict[str, Any]
) -> Any:
    model, reach = moment.model, moment.reach
    if reach.has_batch_norm or reach.is_opaque:
        ledger.compute_those_with_batch_norm()
    pairs = [(each.value, form) for each, form in zip(inputs, batching.operands, strict=True)]
    widths = [math.prod(value.shape[form.variables :]) for value, form in pairs]
    repeats = pairs[widths.index(max(widths))][1].tiling.repeats if pairs else 0
    if repeats > 0 and sparing.pays(repeats, max(reach.weight_count, sum(widths))):
        output = sparing.call(model, [(f.distinct(x), f.tiling) for x, f in pairs], options)
    else:
        output = model(*grounding.all_rows(inputs, batching), **options)
    if pairs and torch.is_anomaly_enabled() and not reach.is_opaque:
        audit.check(model, reach, [[grounding.copied_rows(*pair) for pair in pairs]], options)
    return output
