"""A model's latest moment."""

import weakref
from typing import Any

from torch import nn

from fastfuzzy._base import torch_internals
from fastfuzzy._ltn.calls.moment import Moment
from fastfuzzy._ltn.calls.reach import Reach, Unwatched

_ATTRIBUTE = "_fastfuzzy_record"


class Record(Unwatched):
    def __init__(self, model: nn.Module, step: int) -> None:
        self.model, self.moment = model, Moment(model, Reach(model), step, None)

    def moment_now(self, step: int) -> Moment:
        if not (latest := self.moment).is_now(step):
            reach = latest.reach if latest.reach.holds() else Reach(self.model)
            self.moment = Moment(self.model, reach, step, latest)
            latest.end()
        return self.moment

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # so a predicate's copy or pickle holds None


_by_model: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()


def record_of(symbol: nn.Module, step: int) -> Record:
    """The predicates and functions of a model hold it, so that it keeps none of them alive."""
    attributes = vars(symbol)
    model: Any = torch_internals.submodules_of(symbol).get("model")
    record: Record | None = attributes.get(_ATTRIBUTE)
    if record is None or record.model is not model:
        model = symbol.model
        record = _by_model.get(id(model)) or _by_model.setdefault(id(model), Record(model, step))
        attributes[_ATTRIBUTE] = record
    return record
