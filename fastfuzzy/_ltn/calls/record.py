"""What is known of a model from its earlier calls."""

import weakref
from typing import Any

from torch import nn

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn.calls.moment import Moment
from fastfuzzy._ltn.calls.reach import Reach, Unwatched

_ATTRIBUTE = "_fastfuzzy_record"
# After so many steps with one call each, a step's first call has nothing to wait for.
LONE_STEPS = 2


class Record(Unwatched):
    def __init__(self, model: nn.Module) -> None:
        self.model, self.moment = model, Moment(model, Reach(model), None)
        self._step, self._lone_steps = -1, -1

    def is_alone(self, step: int) -> bool:
        """Counts a call in this step of the optimisers, and says if it seems to be the only one."""
        self._lone_steps = -1 if step == self._step else self._lone_steps + 1
        self._step = step
        return self._lone_steps >= LONE_STEPS

    def moment_now(self) -> Moment:
        if not (latest := self.moment).is_now():
            reach = latest.reach if latest.reach.holds() else Reach(self.model)
            latest.end()
            self.moment = Moment(self.model, reach, latest)
        return self.moment

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # so a predicate's copy or pickle holds None


_by_model: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()


def record_of(symbol: nn.Module) -> Record:
    """The predicates and functions of a model hold it, so that it keeps none of them alive."""
    attributes = vars(symbol)
    model: Any = torch_internals.submodules_of(symbol).get("model")
    record: Record | None = attributes.get(_ATTRIBUTE)
    if record is None or record.model is not model:
        model = symbol.model
        record = _by_model.get(id(model)) or _by_model.setdefault(id(model), Record(model))
        attributes[_ATTRIBUTE] = record
    return record
