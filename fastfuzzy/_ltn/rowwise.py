"""`forward` of `ltn.Predicate` and `ltn.Function` under `rowwise=True`."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ltn
import torch
from torch import Tensor

from fastfuzzy._base import caches, modes
from fastfuzzy._base.torch_internals import is_plain
from fastfuzzy._ir.program import MAX_AXES
from fastfuzzy._logic.nodes import Node
from fastfuzzy._ltn import grounding, terms
from fastfuzzy._ltn import predicate as exact
from fastfuzzy._ltn.calls import audit, ledger, merging, running
from fastfuzzy._ltn.calls.call import Call, Manner, Pattern, pattern_for
from fastfuzzy._ltn.calls.moment import Mode, Moment, flags_now
from fastfuzzy._ltn.calls.record import Record, record_of
from fastfuzzy._ltn.grounding import Batching
from fastfuzzy._ltn.results import Result
from fastfuzzy._ltn.rows import sparing

_CONSTANTS = (type(None), numbers.Number, str)  # options that cannot change while a call waits
# Past so many bytes, an argument repays its copy only if the model does much with each value.
_LARGE_ARGUMENT, _WEIGHTS_FOR_A_VALUE = 2**22, 32
_INTERNALS = "_call", "_is_used", "_tensor"


class Individuals(ltn.LTNObject):  # type: ignore[misc]
    """A function's result. Until `.value` is read, further calls build on its call."""

    def __init__(self, call: Call, free_vars: list[str]) -> None:
        self._call: Call | None = call
        self._is_used = False  # then it stays with its call, freed or not
        self.free_vars = free_vars

    @property
    def value(self) -> Tensor:
        if (call := self._call) is None:
            return self._tensor
        call = call if self._is_used else ledger.renewed(call)
        ledger.compute([call], is_one_of_many=True)
        with call.pattern.manner.mode.entered():
            tensor = call.result().clone()
        if modes.seems_eager():  # or else it belongs to a transform or a trace
            self.value = tensor
        return tensor

    @value.setter
    def value(self, value: Tensor) -> None:
        self._tensor, self._call = value, None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        public = {k: item for k, item in vars(self).items() if k not in _INTERNALS}
        return ltn.LTNObject, (self.value, self.free_vars), public


def _forward_of(is_predicate: bool) -> Callable[..., Any]:
    on_all_rows = exact.predicate if is_predicate else exact.function
    result_of = exact.truths_of if is_predicate else exact.individuals_of

    def forward(self: Any, *inputs: Any, **options: Any) -> Any:
        if not running.may_put_off():
            return on_all_rows(self, *inputs, **options)
        record = record_of(self, ledger.steps)
        if (found := _put_off(record, inputs, options, is_predicate)) is not None:
            call, (_, atom, sizes) = found
            if is_predicate:
                return Result(terms.awaited(call, atom, sizes), [*sizes])
            return Individuals(call, [*sizes])
        if (batching := grounding.batching_of(inputs)) is None:
            return on_all_rows(self, *inputs, **options)
        return result_of(_output_now(record.moment, inputs, batching, options), batching)

    return forward


predicate, function = _forward_of(is_predicate=True), _forward_of(is_predicate=False)


class _Site(NamedTuple):
    """A pattern with the names of its variables."""

    pattern: Pattern
    atom: Node
    sizes: dict[str, int]


def _put_off(
    record: Record, inputs: Sequence[Any], options: dict[str, Any], is_predicate: bool
) -> tuple[Call, _Site] | None:
    """None if the call cannot wait, or has nothing to wait for."""
    habit = record.moment.habits[torch.is_grad_enabled()]
    if habit.pause and not torch.is_anomaly_enabled():
        habit.pause -= 1
        return None
    moment = record.moment_now(ledger.steps)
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
            operand._call = argument = ledger.renewed(argument)
            operand._is_used = True
        elif (argument := ledger.known_argument(value := operand.value)) is None:
            if not _is_worth_watching(value, moment):
                return None
            argument = ledger.argument_for(value)
        if argument.device != (device := device or argument.device):
            return None
        arguments.append(argument)
        forms.append((argument.shape, *operand.free_vars))
    assert device is not None
    given = tuple([(name, type(each), each) for name, each in options.items()]) if options else ()
    site = _site(is_predicate, flags_now(device), given, *forms)
    return site and (ledger.call_for(moment, site.pattern, arguments), site)


def _is_worth_watching(value: Tensor, moment: Moment) -> bool:
    if not is_plain(value) or (not value.is_cpu and modes.is_captured(value)):
        return False
    if value.nbytes <= _LARGE_ARGUMENT:
        return True
    return moment.reach.weight_count >= _WEIGHTS_FOR_A_VALUE * math.prod(value.shape[1:])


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
    if torch.is_anomaly_enabled() and inputs and reach.has_all_modules:
        audit.check(model, reach, [grounding.all_rows(inputs, batching)], options)
    return output


def _sparing_pays(inputs: Sequence[Any], batching: Batching, weight_count: int) -> bool:
    pairs = zip(inputs, batching.operands, strict=True)
    widths = [math.prod(operand.value.shape[form.variables :]) for operand, form in pairs]
    repeats = batching.operands[merging.worked_on(widths)].tiling.repeats
    return repeats > 0 and sparing.pays(repeats, max(weight_count, sum(widths)))
