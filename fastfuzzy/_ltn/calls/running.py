"""Runs waiting calls as they would have run when they were made, with one wait for a device."""

import contextlib
import math
import operator
import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._base import torch_internals
from fastfuzzy._base.torch_internals import has_saved_tensor_hooks, is_eager
from fastfuzzy._ltn import grounding
from fastfuzzy._ltn.calls import audit, imprint, merging
from fastfuzzy._ltn.calls.call import Call, Manner, Run, name_of
from fastfuzzy._ltn.calls.imprint import Argument, Imprint
from fastfuzzy._ltn.calls.moment import Changes, Mode, Moment, flags_now

_DEPTH = operator.attrgetter("depth")
_AS_IT_IS = contextlib.nullcontext()
_lock = threading.RLock()
_is_running = False  # in any thread, since a model may start threads of its own


def may_put_off() -> bool:
    """Not from within a run, nor where torch must see the operations as they are asked for."""
    return not _is_running and is_eager() and not has_saved_tensor_hooks()


def run(calls: Iterable[Call]) -> Iterable[Moment]:
    """Each gets its result, or the error that reading it is to raise. It returns their moments."""
    if has_saved_tensor_hooks():
        with torch_internals.without_saved_tensor_hooks():
            return _run(calls)
    return _run(calls)


def _run(calls: Iterable[Call]) -> Iterable[Moment]:
    global _is_running
    with _lock:
        was_running, _is_running = _is_running, True
        flush = _Flush(_with_their_functions(calls))
        try:
            return flush.run()
        except BaseException:  # an interrupt, after which nothing unchecked may stay
            for call in flush.calls:
                call.discard_result()
            raise
        finally:
            _is_running = was_running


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
        levels: dict[tuple[int, Mode], list[Call]] = {}
        for call in self.calls:
            levels.setdefault((call.depth, call.pattern.manner.mode), []).append(call)
        # All is compared before any model runs, since one may count its calls where another looks.
        changes = {moment: moment.changes() for moment in {call.moment for call in self.calls}}
        written, doubts = self._compare(changes)
        has_late_calls = written or any(moment.is_over for moment in changes)
        for (depth, mode), calls in levels.items():
            with _AS_IT_IS if mode == flags_now(mode.device) else mode.entered():
                runnable = _runnable(calls, written) if has_late_calls or depth else calls
                self._run_level(runnable, changes)
        for moment, since in changes.items():
            if since is None and not (moment.is_over or moment.weights in written):
                self._follow(moment)
        self._check(doubts)
        return changes

    def _follow(self, moment: Moment) -> None:
        moment.follow_the_model()
        if moment.reach.uses_batch_statistics:
            error = RuntimeError(
                f"{name_of(moment.model)} put batch norm in training as it ran, so rowwise=True "
                "may have merged its calls. Call `train()` before the model, not in it"
            )
            for call in self.calls:
                if call.moment is moment:
                    call.fail(error)

    def _compare(self, moments: Iterable[Moment]) -> tuple[set[Imprint], list[Tensor]]:
        """What was written to, and for each device a flag of writes that only it can see."""
        arguments = {each for call in self.calls for each in call.arguments}
        imprints: list[Imprint] = [each for each in arguments if isinstance(each, Argument)]
        imprints += [moment.weights for moment in moments]
        written: set[Imprint] = set()
        by_device: dict[torch.device, list[Imprint]] = {}
        for each in imprints:
            each.is_spent = not each.is_exact
            if not each.holds():
                written.add(each)
            elif each.on_device is not None:
                by_device.setdefault(each.on_device.device, []).append(each)
        return written, [*map(imprint.differ_on_device, by_device.values())]

    def _run_level(self, calls: list[Call], changes: dict[Moment, Changes | None]) -> None:
        groups: dict[tuple[Moment, Manner], list[Call]] = {}
        for call in calls:
            groups.setdefault((call.moment, call.pattern.manner), []).append(call)
        for (moment, manner), members in groups.items():
            moment.habits[manner.mode.with_grad].note_run(len(members))
        batches = [batch for members in groups.values() for batch in merging.batches(members)]
        for batch, ground_rows in zip(batches, merging.ground_rows_of(batches), strict=True):
            with since.undone() if (since := changes[batch.calls[0].moment]) else _AS_IT_IS:
                try:
                    self._run_batch(batch, ground_rows)
                except Exception as error:
                    for call in batch.calls:
                        call.fail(error)

    def _run_batch(self, batch: merging.Batch, ground_rows: list[Tensor]) -> None:
        calls = batch.calls
        moment, manner = calls[0].moment, calls[0].pattern.manner
        model, mode = moment.model, manner.mode
        options = {name: value for name, _, value in manner.options} if manner.options else {}
        output = grounding.checked_output(batch.output(model, options, ground_rows))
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
        if moment.weights.share_memory_with(output):  # which may change before it is read
            output = output.clone()
        if manner.is_predicate and rows:
            self._unchecked.append((output, calls))
        is_usual = output.dtype == torch.float32 and output.device == mode.device
        Run(output if is_usual else output.to(mode.device, torch.float32), calls, sizes)
        arguments = {each for call in calls for each in call.arguments if type(each) is Argument}
        held = sum([each.held_bytes for each in arguments])
        moment.keep(calls, held + output.nbytes, output.requires_grad)

    def _check(self, doubts: list[Tensor]) -> None:
        remote = [output.detach() for output, _ in self._unchecked if not output.is_cpu]
        is_sound = not (remote or doubts) or _are_sound(remote, doubts)
        if not is_sound and any(map(bool, doubts)):
            for call in self.calls:
                call.fail(_too_late(call, "a weight or an argument"))
        for output, calls in self._unchecked:
            if (output.is_cpu or not is_sound) and _fault_of(output, calls[0]):
                parts = output.split([call.pattern.rows for call in calls])
                for call, truths in zip(calls, parts, strict=True):
                    if fault := _fault_of(truths, call):
                        call.fail(fault)


def _are_sound(truths: list[Tensor], doubts: list[Tensor]) -> bool:
    """Whether the truths lie in [0, 1] and no flag is set, by one wait."""
    home = [*truths, *doubts][0].device
    extremes = torch.aminmax(torch.cat([each.to(home) for each in truths])) if truths else ()
    found = torch.stack([*extremes, *[flag.to(home) for flag in doubts]]).tolist()
    return all(0 <= x <= 1 for x in found[: len(extremes)]) and not any(found[len(extremes) :])


def _runnable(calls: list[Call], written: set[Imprint]) -> list[Call]:
    """The others get their errors."""
    for call in calls:
        if call.moment.weights in written or call.moment.is_over:
            call.fail(_too_late(call, "a weight"))
        for argument in call.arguments:
            if argument in written:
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
