"""Runs waiting calls as they would have run when they were made, with one wait for a device."""

import contextlib
import functools
import math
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
from fastfuzzy._ltn.calls.moment import Changes, Moment, mode_now

# In a moment's store of calls, what a run weighs at least, and what its graph makes of each value.
_LEAST_WEIGHT, _WEIGHT_OF_A_GRAPH = 2**12, 16
_lock = threading.RLock()


class _Thread(threading.local):
    is_running = False


thread = _Thread()


def run(calls: Iterable[Call]) -> None:
    """Each gets its result, or the error that reading it is to raise."""
    with _lock, contextlib.ExitStack() as stack:
        waiting = _with_their_functions(calls)
        if not waiting:
            return
        if torch_internals.has_saved_tensor_hooks():
            stack.enter_context(torch_internals.without_saved_tensor_hooks())
        stack.callback(setattr, thread, "is_running", thread.is_running)
        thread.is_running = True
        _Session(waiting).run()


def _with_their_functions(calls: Iterable[Call]) -> list[Call]:
    found = {call: None for call in calls if call.waits}
    ahead = [call for call in found if call.depth]
    while ahead:
        for argument in ahead.pop().request.arguments:
            if isinstance(argument, Call) and argument.waits and argument not in found:
                found[argument] = None
                ahead.append(argument)
    return [*found]


class _Session:
    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._groups: dict[tuple[int, Moment, Manner], list[Call]] = {}
        for call in calls:
            self._groups.setdefault((call.depth, call.moment, call.request.manner), []).append(call)
        self._unchecked: list[tuple[Tensor, merging.Batch]] = []

    def run(self) -> None:
        # All is compared before any model runs, since one may count its calls where another looks.
        changes = {moment: moment.changes() for moment in {key[1] for key in self._groups}}
        doubts = self._refuse_the_changed(changes)
        try:
            for (_, moment, manner), calls in sorted(self._groups.items(), key=lambda e: e[0][0]):
                self._run_group(moment, changes[moment], manner, calls)
            for moment, changed in changes.items():
                if not any(changed) and moment not in self._outdated:
                    moment.follow_the_model()
            self._check(doubts)
        except BaseException:  # an interrupt, after which nothing unchecked may stay
            for call in self._calls:
                call.run = call._tensor = None
            raise

    def _refuse_the_changed(self, moments: Iterable[Moment]) -> list[Tensor]:
        """It returns a flag for each device, of changes that only the device can see."""
        arguments = {each for call in self._calls for each in call.request.arguments}
        imprints = [each for each in arguments if isinstance(each, Imprint)]
        imprints += [moment.weights for moment in moments]
        changed = {each for each in imprints if not each.holds_with_layouts()}
        self._outdated = {moment for moment in moments if moment.weights in changed}
        for call in self._calls if changed else ():
            if call.moment in self._outdated:
                call.error = _too_late(call, "a weight")
            elif not changed.isdisjoint(call.request.arguments):
                call.error = _too_late(call, "an argument")
        by_device: dict[torch.device, list[Imprint]] = {}
        for each in imprints:
            if each.on_device is not None and each not in changed:
                by_device.setdefault(each.on_device.device, []).append(each)
        return [*map(imprint.differ_on_device, by_device.values())]

    def _run_group(
        self, moment: Moment, changes: Changes, manner: Manner, calls: list[Call]
    ) -> None:
        for call in calls if calls[0].depth else ():
            errors = [each.error for each in call.request.arguments if isinstance(each, Call)]
            call.error = next(filter(None, [call.error, *errors]), None)
        with contextlib.ExitStack() as stack:
            if any(changes):
                stack.enter_context(changes.undone())
            if manner.mode != mode_now(manner.mode.device):
                stack.enter_context(manner.mode.entered())
            calls = [call for call in calls if call.error is None]
            for batch in merging.batches(calls, moment.reach.weight_count):
                try:
                    self._run_batch(moment, manner, batch)
                except Exception as error:
                    for item in batch.items:
                        item.call.error = error

    def _run_batch(self, moment: Moment, manner: Manner, batch: merging.Batch) -> None:
        model, items, mode = moment.model, batch.items, manner.mode
        options = {name: value for name, _, value in manner.options}
        output = grounding.checked_output(batch.output(model, options))
        if mode.finds_anomalies:
            rows = [[*map(grounding.copied_rows, item.values, item.forms)] for item in items]
            audit.check(model, moment.reach, rows, options)
        sizes = [item.rows for item in items if item.call.shape]
        sizes.insert(0, len(items) - len(sizes))
        shape = (sum(sizes), *(() if manner.is_predicate else output.shape[1:]))
        if output.numel() != math.prod(shape):
            raise RuntimeError(
                f"{name_of(model)} must give a result for each of its {sum(sizes)} rows, but gave "
                f"the shape {tuple(output.shape)}"
            )
        output = output if output.shape == shape else output.reshape(shape)
        if manner.is_predicate and output.numel():
            self._unchecked.append((output, batch))
        # A copy, as the model may have kept its output, or given a view of a weight.
        calls = [item.call for item in items]
        Run(output.to(mode.device, torch.float32, copy=True), calls, sizes)
        values = output.numel() + sum(map(Tensor.numel, items[0].values)) * len(items)
        moment.keep(calls, max(values * _WEIGHT_OF_A_GRAPH**output.requires_grad, _LEAST_WEIGHT))

    def _check(self, doubts: list[Tensor]) -> None:
        remote = [output.detach() for output, _ in self._unchecked if not output.is_cpu]
        alarms = list(doubts)
        if remote:
            truths = torch.cat([each.to(remote[0].device) for each in remote])
            alarms.append(torch.ne(truths, truths.clamp(0, 1)).any())
        is_sound = not alarms or not functools.reduce(lambda a, b: a | b.to(a.device), alarms)
        if not is_sound and any(map(bool, doubts)):
            for call in self._calls:
                call.error = _too_late(call, "a weight or an argument")
        for output, batch in self._unchecked:
            if (output.is_cpu or not is_sound) and _fault_of(output, batch.items[0].call):
                parts = output.split([item.rows for item in batch.items])
                for item, truths in zip(batch.items, parts, strict=True):
                    item.call.error = item.call.error or _fault_of(truths, item.call)
        for call in self._calls:
            if call.error is not None:
                call.run = call._tensor = None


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
