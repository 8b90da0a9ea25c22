"""`forward` of `ltn.Predicate` and `ltn.Function` under `rowwise=True`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import ltn
import torch
from torch import Tensor

from fastfuzzy._base import caches, modes
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, is_eager, is_plain
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._logic.nodes import Node
from fastfuzzy._ltn import grounding, terms
from fastfuzzy._ltn import predicate as exact
from fastfuzzy._ltn.calls import audit, ledger, running
from fastfuzzy._ltn.calls.call import Call, Manner, Pattern, pattern_for
from fastfuzzy._ltn.calls.moment import Mode, Moment, flags_now
from fastfuzzy._ltn.calls.record import Record, record_of
from fastfuzzy._ltn.grounding import Batching
from fastfuzzy._ltn.results import Result
from fastfuzzy._ltn.rows import sparing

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
        with call.pattern.manner.mode.entered():
            tensor = call.result().clone()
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
    record = record_of(self)
    if (found := _put_off(record, inputs, options, True)) is not None:
        call, site = found
        return Result(terms.awaited(call, site.atom, site.sizes), [*site.sizes])
    if (batching := grounding.batching_of(inputs)) is None:
        return exact.predicate(self, *inputs, **options)
    return exact.truths_of(_output_now(record.moment, inputs, batching, options), batching)


def function(self: Any, *inputs: Any, **options: Any) -> Any:
    if not is_eager() or has_saved_tensor_hooks() or running.thread.is_running:
        return exact.function(self, *inputs, **options)
    record = record_of(self)
    if (found := _put_off(record, inputs, options, False)) is not None:
        call, site = found
        return Individuals(call, [*site.sizes])
    if (batching := grounding.batching_of(inputs)) is None:
        return exact.function(self, *inputs, **options)
    return exact.individuals_of(_output_now(record.moment, inputs, batching, options), batching)


class _Site(NamedTuple):
    """A pattern with the names of its variables."""

    pattern: Pattern
    atom: Node
    sizes: dict[str, int]


def _put_off(
    record: Record, inputs: Sequence[Any], options: dict[str, Any], is_predicate: bool
) -> tuple[Call, _Site] | None:
    """None if the call cannot wait, or has nothing to wait for."""
    if record.is_alone(ledger.steps) and not torch.is_anomaly_enabled():
        return None
    moment = record.moment_now()
    if not moment.can_wait or not inputs:
        return None
    if options and not all(isinstance(option, _CONSTANTS) for option in options.values()):
        return None
    arguments, forms, device = [], [], moment.device
    for operand in inputs:
        if not isinstance(operand, ltn.LTNObject):
            return None
        argument: Any = operand._call if type(operand) is Individuals else None
        if argument is not None and len(argument.shape) == len(operand.free_vars):
            argument = ledger.renewed(argument)
        elif is_plain(value := operand.value) and (value.is_cpu or not modes.is_captured(value)):
            argument = ledger.argument_for(value)
        else:
            return None
        if argument.device != (device := device or argument.device):
            return None
        arguments.append(argument)
        forms.append((argument.shape, *operand.free_vars))
    assert device is not None
    given = tuple([(name, type(each), each) for name, each in options.items()]) if options else ()
    site = _site(is_predicate, flags_now(device), given, *forms)
    return site and (ledger.call_for(moment, site.pattern, arguments), site)


@caches.memo
def _site(is_predicate: bool, flags: Any, options: Any, *forms: Any) -> _Site | None:
    batching = grounding.batching_for(*forms)
    if batching is None or len(names := batching.names) > MAX_AXES:
        return None
    pattern = pattern_for(batching.operands, Manner(is_predicate, Mode(*flags), options))
    return _Site(pattern, *terms.outline_of_an_atom(names, batching.grid, Call.dtype))


def _output_now(
    moment: Moment, inputs: Sequence[Any], batching: Batching, options: dict[str, Any]
) -> Any:
    model, reach = moment.model, moment.reach
    if reach.has_batch_norm or reach.is_opaque:
        ledger.compute_those_with_batch_norm()
    pairs = zip(inputs, batching.operands, strict=True)
    if batching.has_repeats and _sparing_pays(inputs, batching, reach.weight_count):
        output = sparing.call(model, [(f.distinct(x.value), f.tiling) for x, f in pairs], options)
    else:
        output = model(*grounding.all_rows(inputs, batching), **options)
    if torch.is_anomaly_enabled() and inputs and not reach.is_opaque:
        audit.check(model, reach, [grounding.all_rows(inputs, batching)], options)
    return output


def _sparing_pays(inputs: Sequence[Any], batching: Batching, weight_count: int) -> bool:
    pairs = zip(inputs, batching.operands, strict=True)
    widths = [math.prod(operand.value.shape[form.variables :]) for operand, form in pairs]
    repeats = batching.operands[widths.index(max(widths))].tiling.repeats
    return repeats > 0 and sparing.pays(repeats, max(weight_count, sum(widths)))
