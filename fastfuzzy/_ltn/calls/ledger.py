"""The calls that wait, and those that may be reused. It holds neither: their results do."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn.calls import running
from fastfuzzy._ltn.calls.call import Call, Request
from fastfuzzy._ltn.calls.imprint import Imprint
from fastfuzzy._ltn.calls.moment import Moment

# Waiting calls hold their arguments. Past so many bytes they run, and let go of them.
MOST_WAITING_BYTES = 2**26
_BYTES_OF_A_CALL = 2**11

_arguments: weakref.WeakValueDictionary[Any, Imprint] = weakref.WeakValueDictionary()
_waiting: dict[int, list[weakref.ref[Call]]] = {}  # by the id of their moment
_load = 0  # in bytes, since it was last counted


def argument_for(tensor: Tensor) -> Imprint:
    """The same for the same values in the same memory, unless a gradient tells tensors apart."""
    global _load
    identity = id(tensor) if tensor.requires_grad else None
    key = identity, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    found = _arguments.get(key)
    if found is None or found.is_spent or not found.holds():
        found = _arguments[key] = Imprint((tensor,), is_sampled=False)
        _load += tensor.nbytes
    return found


def call_for(moment: Moment, request: Request) -> Call:
    global _load
    found = moment.calls.get(request)
    if found is None or not (found.waits or _is_usable(found)):
        if _load > MOST_WAITING_BYTES:
            _lighten()
        found = moment.calls[request] = Call(moment, request)
        _waiting.setdefault(id(moment), []).append(weakref.ref(found))
        _load += _BYTES_OF_A_CALL
    return found


def _is_usable(call: Call) -> bool:
    return call.run is not None and not call.run.graph.is_freed


def renewed(call: Call) -> Call:
    """For a result that nobody has used, while another one's backward has freed its call."""
    moment, request = call.moment, call.request
    if call.run is None or not call.run.graph.is_freed or not request.arguments:
        return call
    imprints = [each for each in request.arguments if isinstance(each, Imprint)]
    if not all(each.holds_with_layouts() for each in (moment.weights, *imprints)):
        return call  # its value stands, and its graph would be as useless in LTNtorch
    arguments = [renewed(each) if isinstance(each, Call) else each for each in request.arguments]
    return call_for(moment, request._replace(arguments=tuple(arguments)))


def compute(calls: Sequence[Call], with_others: bool) -> None:
    """The others are all the waiting calls of the same models, whose results may be read next."""
    waiting = [call for call in calls if call.waits]
    if not waiting:
        return
    moments = {id(call.moment) for call in waiting}
    if with_others:
        waiting = [*_alive(moments), *waiting]
    _run(waiting)
    for moment in moments:
        if left := [*map(weakref.ref, _alive([moment]))]:
            _waiting[moment] = left
        else:
            _waiting.pop(moment, None)


def _run(calls: Sequence[Call]) -> None:
    if torch_internals.is_eager():
        running.run(calls)
    else:
        with torch_internals.making_constants():
            torch_internals.never_compiled(running.run)(calls)


def _alive(moments: Iterable[int]) -> list[Call]:
    calls = [each() for moment in moments for each in _waiting.get(moment, ())]
    return [call for call in calls if call is not None and call.waits]


def compute_all() -> list[Call]:
    global _load
    calls = _alive([*_waiting])
    _waiting.clear()
    _load = 0
    _run(calls)
    return calls


def compute_those_with_batch_norm() -> None:
    """Before a call that may move the running statistics."""
    compute([call for call in _alive([*_waiting]) if call.moment.reach.has_batch_norm], False)


def _lighten() -> None:
    global _load
    calls = _alive([*_waiting])
    arguments = {each for call in calls for each in call.request.arguments}
    sizes = [each.tensors[0].nbytes for each in arguments if isinstance(each, Imprint)]
    _load = sum(sizes) + len(calls) * _BYTES_OF_A_CALL
    if _load > MOST_WAITING_BYTES // 2:
        for call in compute_all():
            call.forget_arguments()
    else:
        _waiting.clear()
        for call in calls:
            _waiting.setdefault(id(call.moment), []).append(weakref.ref(call))


def _before_a_step(*_: Any) -> None:
    if _waiting:
        torch_internals.never_compiled(compute_all)()


@functools.cache
def precede_optimizers() -> None:
    """From now on, since results outlive the patch, what waits runs before any optimiser's step."""
    register_optimizer_step_pre_hook(_before_a_step)
