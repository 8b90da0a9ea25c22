"""The calls that wait, and those that may be reused. It holds neither: their results do."""

import functools
import threading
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


class _Ledger(threading.local):
    """Plain dicts of weak references are quicker than weak dicts. `_recount` drops the dead."""

    def __init__(self) -> None:
        self.arguments: dict[Any, weakref.ref[Argument]] = {}
        self.waiting: dict[int, list[weakref.ref[Call]]] = {}  # by the id of their moment
        self.most_bytes = 0  # that they can hold, since some will have gone


_ledger = _Ledger()
steps = 0  # that optimisers have taken


def known_argument(tensor: Any) -> Argument | None:
    """That of a learnt tensor that has been one before, and so is known to be plain."""
    found = known() if (known := _ledger.arguments.get(id(tensor))) else None
    return found if found is not None and found.is_exact and found.holds() else None


def argument_for(tensor: Tensor) -> Argument:
    """The same for the same values in the same memory, unless a gradient tells tensors apart."""
    mark, arguments = mark_of(tensor), _ledger.arguments
    key = id(tensor) if tensor.requires_grad else mark
    found = known() if (known := arguments.get(key)) else None
    if found is None or found.is_spent or not found.is_like(mark):
        found = Argument(tensor, mark)
        arguments[key] = weakref.ref(found)
        _ledger.most_bytes += tensor.nbytes
    return found


def call_for(moment: Moment, pattern: Pattern, arguments: Sequence[Operand]) -> Call:
    key = pattern, *map(id, arguments)
    found: Call | None = known() if (known := moment.calls.get(key)) else None
    if found is not None and found.error is None and not (found.run and found.run.graph.is_freed):
        moment.habits[pattern.manner.mode.with_grad].lone_runs = 0
        return found
    if _ledger.most_bytes > MOST_WAITING_BYTES and _recount() > MOST_WAITING_BYTES // 2:
        _compute_all()
    found = Call(moment, pattern, arguments)
    moment.remember(key, known := weakref.ref(found))
    _ledger.waiting.setdefault(id(moment), []).append(known)
    _ledger.most_bytes += _BYTES_OF_A_CALL
    return found


def renewed(call: Call) -> Call:
    """For a result that nobody has used, while another one's backward has freed its call."""
    if call.run is None or not call.run.graph.is_freed or not call.arguments:
        return call
    moment, imprints = call.moment, [each for each in call.arguments if type(each) is Argument]
    if moment.step != steps or not (moment.weights.holds() and all(map(Argument.holds, imprints))):
        return call  # its value stands, and its graph would be as useless in LTNtorch
    arguments = [renewed(each) if type(each) is Call else each for each in call.arguments]
    return call_for(moment, call.pattern, arguments)


def compute(calls: Sequence[Call], is_one_of_many: bool = False) -> None:
    """Other waiting calls of the same models join in, if they cannot spoil a gradient.

    A call that the loss leaves out gets a gradient of 0, and 0 times an infinite slope is NaN. So
    with gradients they join only a result that the user reads as if it were one of many.
    """
    needed = [call for call in calls if call.run is None and call.error is None]
    if not needed:
        return
    moments = {id(each.moment) for each in needed if is_one_of_many or not each.requires_grad}
    others = [each for each in _alive(moments) if not each.requires_grad or is_one_of_many]
    for moment in _run([*filter(_starts_a_graph, others), *needed]):
        if left := _alive([id(moment)]):
            _ledger.waiting[id(moment)] = [*map(weakref.ref, left)]
        else:
            _ledger.waiting.pop(id(moment), None)


def _starts_a_graph(call: Call) -> bool:
    """Otherwise a backward through its batch would go on into the graph of its arguments."""
    learnt = [each for each in call.arguments if each.requires_grad and call.requires_grad]
    return all(type(each) is Argument and each.tensor.is_leaf for each in learnt)


def compute_those_with_batch_norm() -> None:
    """Before a call that may move the running statistics."""
    if _ledger.waiting:
        compute([call for call in _alive(_ledger.waiting) if call.moment.reach.has_batch_norm])


def _run(calls: Sequence[Call]) -> Iterable[Moment]:
    if torch_internals.is_eager():
        return running.run(calls)
    with torch_internals.outside_transforms():
        return torch_internals.never_compiled(running.run)(calls)


def _alive(moments: Iterable[int]) -> list[Call]:
    waiting = _ledger.waiting
    calls = [each() for moment in moments for each in waiting.get(moment, ())]
    return [call for call in calls if call and call.run is None and call.error is None]


def _compute_all() -> None:
    """They let go of their arguments."""
    if calls := _alive(_ledger.waiting):
        _run(calls)
    for call in calls:
        call.forget_arguments()
    _ledger.waiting, _ledger.arguments, _ledger.most_bytes = {}, {}, 0


def _recount() -> int:
    calls = _alive(_ledger.waiting)
    _ledger.arguments = {key: known for key, known in _ledger.arguments.items() if known()}
    _ledger.waiting = {}
    for call in calls:
        _ledger.waiting.setdefault(id(call.moment), []).append(weakref.ref(call))
    arguments = {each for call in calls for each in call.arguments if type(each) is Argument}
    held = sum([each.tensor.nbytes for each in arguments]) + len(calls) * _BYTES_OF_A_CALL
    _ledger.most_bytes = held
    return held


def _before_a_step(*_: Any) -> None:
    global steps
    if not torch.compiler.is_dynamo_compiling():
        _compute_all()
        steps += 1


@functools.cache
def precede_optimizers() -> None:
    """From now on, since results outlive the patch, what waits runs before any optimiser's step."""
    register_optimizer_step_pre_hook(_before_a_step)
