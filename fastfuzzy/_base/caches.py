"""Every cache of the package. Each is bounded, and `clear` empties them all."""

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar, cast

from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")
_MOST_RESULTS = 4096  # of one function
_FEWEST_ENTRIES = 4  # of a table, however heavy they are

_memos: list[Any] = []
_tables: list["Table[Any]"] = []


def clear() -> None:
    """What is in use stays valid, and all else is worked out again."""
    clear_tables()
    for each in _memos:
        each.cache_clear()


def clear_tables() -> None:
    for table in _tables:
        table.clear()


def memo(function: _Function) -> _Function:
    """Keeps the function's latest results."""
    cached = functools.lru_cache(maxsize=_MOST_RESULTS)(function)
    _memos.append(cached)
    return cast(_Function, cached)


def traceable_memo(function: _Function) -> _Function:
    """A memo that the compiler looks through, where it would warn of `lru_cache` itself."""
    cached = memo(function)

    def call(*arguments: Any) -> Any:
        return (function if is_dynamo_compiling() else cached)(*arguments)

    return cast(_Function, call)


class Table(Generic[_Value]):
    """For entries that differ widely in size. Past its budget it drops the oldest."""

    def __init__(self, budget: int) -> None:
        self._entries: dict[Hashable, _Value] = {}
        self._weights: OrderedDict[Hashable, int] = OrderedDict()
        self._budget, self._load = budget, 0
        self._lock = threading.Lock()
        self.get = self._entries.get  # so that a hit runs no Python
        _tables.append(self)

    def keep(self, key: Hashable, value: _Value, weight: int = 1) -> _Value:
        with self._lock:
            self._load += weight - self._weights.get(key, 0)
            self._entries[key], self._weights[key] = value, weight
            while self._load > self._budget and len(self._weights) > _FEWEST_ENTRIES:
                self._drop(next(iter(self._weights)))
        return value

    def _drop(self, key: Hashable) -> None:
        self._entries.pop(key, None)
        self._load -= self._weights.pop(key, 0)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._weights.clear()
            self._load = 0


class OwnedTable(Table[_Value]):
    """Its keys hold the identities of some objects, and an entry goes when one of those does."""

    def __init__(self, budget: int) -> None:
        super().__init__(budget)
        self._watchers: dict[Hashable, list[weakref.ref[Any]]] = {}
        self._gone: list[Hashable] = []

    def keep_for(self, owners: Sequence[Any], key: Hashable, value: _Value, weight: int) -> _Value:
        def forget(_: Any) -> None:
            # The collector may call this while the lock is held, so the weight is taken off later.
            self._entries.pop(key, None)
            self._gone.append(key)

        with self._lock:
            while self._gone:
                self._drop(self._gone.pop())
            self._watchers[key] = [weakref.ref(owner, forget) for owner in owners]
        return self.keep(key, value, weight)

    def _drop(self, key: Hashable) -> None:
        self._watchers.pop(key, None)
        super()._drop(key)

    def clear(self) -> None:
        self._watchers.clear()
        super().clear()
