"""Runs waiting calls as they would have run when they were made, with one wait for a device."""

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import torch_internals
from fastfuzzy._ltn import grounding
from fastfuzzy._ltn.calls import audit, imprint, merging
from fastfuzzy._ltn.calls.call import Call, Manner, Run, name_of
from fastfuzzy._ltn.calls.imprint import Imprint
from fastfuzzy._ltn.calls.moment import Moment, flags_now

# In a moment's store of calls, what a run weighs at least, and what its graph makes of each value.
_LEAST_WEIGHT, _WEIGHT_OF_A_GRAPH = 2**12, 16
_DEPTH = operator.attrgetter("depth")
_lock = threading.RLock()


class _Thread(threading.local):
    is_running = False


thread = _Thread()


def run(calls: Iterable[Call]) -> Iterable[Moment]:
    """Each gets its result, or the error that reading it is to raise. It returns their moments."""
    if torch_internals.has_saved_tensor_hooks():
        with torch_internals.without_saved_tensor_hooks():
            return _run(calls)
    return _run(calls)


def _run(calls: Iterable[Call]) -> Iterable[Moment]:
    with _lock:
        was_running, thread.is_running = thread.is_running, True
        flush = _Flush(_with_their_functions(calls))
        try:
            return flush.run()
        except BaseException:  # an interrupt, after which nothing unchecked may stay
            for call in flush.calls:
                call.discard_result()
            raise
        finally:
            thread.is_running = was_running


def _with_their_functions(calls: Iterable[Call]) -> list[Call]:
    """Those that wait, each after any function whose result it needs."""
    found = {call: None for call in calls if call.run is None and call.error is None}
    ahead = [call for call in found if call.depth]
    while ahead:
        for argument in ahead.pop().arguments:
            if type(argument) is Call and argument.waits and argument not in found:
                found[argument] = None
                ahead.append(argument)
    return sorted(found, key=_DEPTH)


class _Flush:
    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self._unchecked: list[tuple[Tensor, list[Call]]] = []

    def run(self) -> Iterable[Moment]:
        groups: dict[tuple[int, Moment, Manner], list[Call]] = {}
        for call in self.calls:
            groups.setdefault((call.depth, call.moment, call.pattern.manner), []).append(call)
        # All is compared before any model runs, since one may count its calls where another looks.
        changes = {moment: moment.changes() for _, moment, _ in groups}
        changed, doubts = self._compare(changes)
        for (depth, moment, manner), calls in groups.items():
            if changed or depth:
                calls = _runnable(calls, changed)
            undone, mode = changes[moment], manner.mode
            if undone is None and mode == flags_now(mode.device):
                self._run_group(moment, manner, calls)
            else:
                with undone.undone() if undone else contextlib.nullcontext(), mode.entered():
                    self._run_group(moment, manner, calls)
        for moment, undone in changes.items():
            if undone is None and moment.weights not in changed:
                moment.follow_the_model()
        self._check(doubts)
        return changes

    def _compare(self, moments: Iterable[Moment]) -> tuple[set[Imprint], list[Tensor]]:
        """What has changed, and for each device a flag of changes that only it can see."""
        imprints = {
            each for call in self.calls for each in call.arguments if type(each) is not Call
        }
        imprints.update([moment.weights for moment in moments])
        changed: set[Imprint] = set()
        by_device: dict[torch.device, list[Imprint]] = {}
        for each in imprints:
            if not each.holds():
                changed.add(each)
            elif each.on_device is not None:
                by_device.setdefault(each.on_device.device, []).append(each)
        return changed, [*map(imprint.differ_on_device, by_device.values())]

    def _run_group(self, moment: Moment, manner: Manner, calls: list[Call]) -> None:
        for batch in merging.batches(calls, moment.reach.weight_count):
            try:
                self._run_batch(moment, manner, batch)
            except Exception as error:
                for call in batch.calls:
                    call.fail(error)

    def _run_batch(self, moment: Moment, manner: Manner, batch: merging.Batch) -> None:
        model, calls, mode = moment.model, batch.calls, manner.mode
        options = {name: value for name, _, value in manner.options} if manner.options else {}
        output = grounding.checked_output(batch.output(model, options))
        if mode.finds_anomalies:
            audit.check(model, moment.reach, [*map(merging.all_rows, calls)], options)
        sizes = [call.pattern.rows for call in calls if call.shape]
        sizes.insert(0, len(calls) - len(sizes))
        rows = sum(sizes)
        shape = (rows,) if manner.is_predicate else (rows, *output.shape[1:])
        if output.shape != shape:
            if output.numel() != math.prod(shape):
                raise RuntimeError(
                    f"{name_of(model)} must give a result for each of its {rows} rows, but gave "
                    f"the shape {tuple(output.shape)}"
                )
            output = output.reshape(shape)
        # A copy, as the model may have kept its output, or given a view of a weight.
        if output.dtype == torch.float32 and output.device == mode.device:
            output = copy = output.clone()
        else:
            copy = output.to(mode.device, torch.float32, copy=True)
        if manner.is_predicate and rows:
            self._unchecked.append((output, calls))
        Run(copy, calls, sizes)
        weight = (output.numel() + rows * batch.width) * _WEIGHT_OF_A_GRAPH**copy.requires_grad
        moment.keep(calls, max(weight, _LEAST_WEIGHT))

    def _check(self, doubts: list[Tensor]) -> None:
        alarms = list(doubts)
        if remote := [output.detach() for output, _ in self._unchecked if not output.is_cpu]:
            truths = torch.cat([each.to(remote[0].device) for each in remote])
            alarms.append(torch.ne(truths, truths.clamp(0, 1)).any())
        is_sound = not alarms or not functools.reduce(lambda a, b: a | b.to(a.device), alarms)
        if not is_sound and any(map(bool, doubts)):
            for call in self.calls:
                call.fail(_too_late(call, "a weight or an argument"))
        for output, calls in self._unchecked:
            if (output.is_cpu or not is_sound) and _fault_of(output, calls[0]):
                parts = output.split([call.pattern.rows for call in calls])
                for call, truths in zip(calls, parts, strict=True):
                    if fault := _fault_of(truths, call):
                        call.fail(fault)


def _runnable(calls: list[Call], changed: set[Imprint]) -> list[Call]:
    """The others get their errors."""
    for call in calls:
        if call.moment.weights in changed:
            call.fail(_too_late(call, "a weight"))
        for argument in call.arguments:
            if argument in changed:
                call.fail(_too_late(call, "an argument"))
            elif type(argument) is Call and argument.error is not None:
                call.fail(argument.error)
    return [call for call in calls if call.error is None]


def _fault_of(truths: Tensor, call: Call) -> ValueError | None:
    try:
        _checks.in_unit_range_now(truths, "a predicate's output")
    except ValueError as error:
        return ValueError(f"{error}. It came from {name_of(call.moment.model)}")
    return None


def _too_late(call: Call, what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} was changed in place after {name_of(call.moment.model)} was called, and before "
        "the result was read. Under rowwise=True a call runs when it is first needed: read its "
        "`.value` before the change"
    )
