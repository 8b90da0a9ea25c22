"""The calls that wait, and those that may be reused. It holds neither: their results do."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn.calls import running
from fastfuzzy._ltn.calls.call import Call, Operand, Pattern
from fastfuzzy._ltn.calls.imprint import Argument, mark_of
from fastfuzzy._ltn.calls.moment import Moment

# Waiting calls hold their arguments. Past so many bytes they run, and let go of them.
MOST_WAITING_BYTES = 2**26
_BYTES_OF_A_CALL = 2**11

# Plain dicts of weak references are quicker than weak dicts. `_lighten` clears out the dead.
_arguments: dict[Any, weakref.ref[Argument]] = {}
_waiting: dict[int, list[weakref.ref[Call]]] = {}  # by the id of their moment
_load = 0  # in bytes, since it was last counted
steps = 0  # that optimisers have taken


def argument_for(tensor: Tensor) -> Argument:
    """The same for the same values in the same memory, unless a gradient tells tensors apart."""
    global _load
    mark = mark_of(tensor)
    key = id(tensor) if tensor.requires_grad else mark
    found = known() if (known := _arguments.get(key)) else None
    if found is None or found.is_spent or not found.is_like(mark):
        found = Argument(tensor, mark)
        _arguments[key] = weakref.ref(found)
        _load += tensor.nbytes
    return found


def call_for(moment: Moment, pattern: Pattern, arguments: Sequence[Operand]) -> Call:
    global _load
    key = pattern, *map(id, arguments)
    found: Call | None = known() if (known := moment.calls.get(key)) else None
    if found is None or found.error is not None or (found.run and found.run.graph.is_freed):
        if _load > MOST_WAITING_BYTES:
            _lighten()
        found = Call(moment, pattern, arguments)
        moment.remember(key, known := weakref.ref(found))
        _waiting.setdefault(id(moment), []).append(known)
        _load += _BYTES_OF_A_CALL
    return found


def renewed(call: Call) -> Call:
    """For a result that nobody has used, while another one's backward has freed its call."""
    if call.run is None or not call.run.graph.is_freed or not call.arguments:
        return call
    imprints = [each for each in call.arguments if type(each) is Argument]
    if not call.moment.weights.holds() or not all(map(Argument.holds, imprints)):
        return call  # its value stands, and its graph would be as useless in LTNtorch
    arguments = [renewed(each) if type(each) is Call else each for each in call.arguments]
    return call_for(call.moment, call.pattern, arguments)


def compute(calls: Sequence[Call], with_others: bool) -> None:
    """The others are all the waiting calls of the same models, whose results may be read next."""
    waiting = [call for call in calls if call.run is None and call.error is None]
    if not waiting:
        return
    if with_others:
        waiting = [*_alive({id(call.moment) for call in waiting}), *waiting]
    for moment in _run(waiting):
        if left := _alive([id(moment)]):
            _waiting[id(moment)] = [*map(weakref.ref, left)]
        else:
            _waiting.pop(id(moment), None)


def _run(calls: Sequence[Call]) -> Iterable[Moment]:
    if torch_internals.is_eager():
        return running.run(calls)
    with torch_internals.outside_transforms():
        return torch_internals.never_compiled(running.run)(calls)


def _alive(moments: Iterable[int]) -> list[Call]:
    calls = [each() for moment in moments for each in _waiting.get(moment, ())]
    return [call for call in calls if call and call.run is None and call.error is None]


def compute_all() -> list[Call]:
    calls = _alive([*_waiting])
    _run(calls)
    _waiting.clear()
    return calls


def compute_those_with_batch_norm() -> None:
    """Before a call that may move the running statistics."""
    if _waiting:
        compute([call for call in _alive([*_waiting]) if call.moment.reach.has_batch_norm], False)


def _lighten() -> None:
    global _load
    for key in [key for key, known in [*_arguments.items()] if known() is None]:
        _arguments.pop(key, None)
    calls = _alive([*_waiting])
    arguments = {each for call in calls for each in call.arguments if type(each) is Argument}
    _load = sum([each.tensor.nbytes for each in arguments]) + len(calls) * _BYTES_OF_A_CALL
    if _load > MOST_WAITING_BYTES // 2:
        _load = 0
        for call in compute_all():
            call.forget_arguments()
    else:
        _waiting.clear()
        for call in calls:
            _waiting.setdefault(id(call.moment), []).append(weakref.ref(call))


def _before_a_step(*_: Any) -> None:
    global steps
    if not torch.compiler.is_dynamo_compiling():
        steps += 1
        _arguments.clear()
    if _waiting:
        torch_internals.never_compiled(compute_all)()


@functools.cache
def precede_optimizers() -> None:
    """From now on, since results outlive the patch, what waits runs before any optimiser's step."""
    register_optimizer_step_pre_hook(_before_a_step)
