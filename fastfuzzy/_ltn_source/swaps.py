"""Replaces methods of LTNtorch's classes, and puts them back.

A *path* names something inside the package `ltn`, as "core.Connective.__call__" does.
"""

import functools
import sys
from typing import Any, NamedTuple


class _Swap(NamedTuple):
    owner: type
    name: str
    original: Any
    replacement: Any


# Undone swaps stay, as a mock that stood over one of our methods may put that method back.
_swaps: dict[str, _Swap] = {}


def find(path: str) -> Any:
    """What stands at this path now, or None."""
    package = sys.modules.get("ltn")
    return functools.reduce(
        lambda owner, name: getattr(owner, name, None), path.split("."), package
    )


def find_unpatched(path: str) -> Any:
    """What would stand at this path without the patch."""
    found, swap = find(path), _swaps.get(path)
    return swap.original if swap and found is swap.replacement else found


def original(path: str) -> Any:
    """The method that ours has replaced."""
    return _swaps[path].original


def installed() -> dict[str, Any]:
    """Our methods that are in place, by path."""
    return {
        path: swap.replacement
        for path, swap in _swaps.items()
        if getattr(swap.owner, swap.name, None) is swap.replacement
    }


def replace(path: str, replacement: Any) -> None:
    class_path, _, name = path.rpartition(".")
    owner = find(class_path)
    _swaps[path] = _Swap(owner, name, find_unpatched(path), replacement)
    setattr(owner, name, replacement)


def restore() -> None:
    """Takes out our methods. One that the user has put in their place since is kept."""
    for path in installed():
        swap = _swaps[path]
        setattr(swap.owner, swap.name, swap.original)
