"""A model with the individuals that it judges."""

import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._sparse.tuples import MAX_INDEX

Model = Callable[..., Any]
Domain = Tensor | int
SOFTMAX = "softmax"  # as `logits`


# Pickles name this class and its attributes.
class Predicate:
    """A table of truths that is computed where it is needed. `predicate` makes one."""

    def __init__(self, model: Model, domains: tuple[Domain, ...], logits: bool | str) -> None:
        self.model, self.domains, self.logits = model, domains, logits

    @property
    def sizes(self) -> list[int]:
        return [each.shape[0] if isinstance(each, Tensor) else each for each in self.domains]

    @property
    def known_device(self) -> torch.device | None:
        """That of its tensors, or else of its model's weights."""
        for domain in self.domains:
            if isinstance(domain, Tensor):
                return domain.device
        if (module := module_of(self.model)) is not None:
            for parameter in module.parameters():
                return parameter.device
            for buffer in module.buffers():
                return buffer.device
        return None

    @property
    def device(self) -> torch.device:
        return self.known_device or torch.empty(0).device

    def __repr__(self) -> str:
        name = getattr(self.model, "__name__", type(self.model).__name__)
        sizes = " by ".join(map(str, self.sizes))
        return f"Predicate({name}, {sizes}{f', logits={self.logits!r}' if self.logits else ''})"


def predicate(model: Model, *domains: Domain, logits: bool | str = False) -> Predicate:
    """A symbol for a theory, or a table for `atom`, whose truths the model gives when needed.

    A domain is a tensor whose rows are its individuals, or an int n for the indices below n. The
    model gets a batch for each domain, and returns a truth for each row, or with `logits=True` a
    logit. Further axes of its result are further arguments, but a last one of size 1 is dropped.
    With `logits="softmax"` the truths are the softmax of the result along its last axis.
    """
    if isinstance(model, type) or not callable(model):
        found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"a predicate's model must be a module or a function, not {found}")
    if not domains:
        raise ValueError("a predicate needs one or more domains after its model")
    if (
        logits is not True
        and logits is not False
        and not (isinstance(logits, str) and logits == SOFTMAX)
    ):
        raise TypeError(f"logits must be True, False or 'softmax', not {logits!r}")
    return Predicate(model, tuple([_checked_domain(each) for each in domains]), logits)


def check_classes(further_axes: int, title: str) -> None:
    if not further_axes:
        raise ValueError(
            f"{title} takes a softmax, but its model gives only one logit for each row"
        )


def _checked_domain(given: Any) -> Domain:
    if isinstance(given, Tensor):
        if given.layout != torch.strided or given.is_nested or not given.dim():
            raise ValueError(
                "a domain that is a tensor must be dense, with a row for each individual"
            )
        return given
    if not _checks.is_whole_number(given) or hasattr(given, "__len__"):
        raise TypeError(f"a domain must be a tensor or an int, not {type(given).__name__}")
    size: Any = given if isinstance(given, (int, torch.SymInt)) else operator.index(given)
    if not 0 <= size <= MAX_INDEX:
        raise ValueError(f"a domain that is an int must be from 0 to 2^31 - 1, not {size}")
    return size


def module_of(model: Model) -> torch.nn.Module | None:
    """The model itself, or the module whose method it is."""
    owner = model.__self__ if isinstance(model, types.MethodType) else model
    return owner if isinstance(owner, torch.nn.Module) else None


def is_same_model(one: Model, other: Model) -> bool:
    if isinstance(one, types.MethodType) and isinstance(other, types.MethodType):
        return one.__self__ is other.__self__ and one.__func__ is other.__func__
    return one is other


def table_number(tables: list[Predicate], new: Predicate) -> int:
    """Predicates of one model and the same domains share a table. A new one joins the list."""
    for number, table in enumerate(tables):
        if is_same_model(table.model, new.model) and _are_the_same(table.domains, new.domains):
            return number
    tables.append(new)
    return len(tables) - 1


def _are_the_same(domains: Sequence[Domain], others: Sequence[Domain]) -> bool:
    return len(domains) == len(others) and all(
        one is other if isinstance(one, Tensor) or isinstance(other, Tensor) else one == other
        for one, other in zip(domains, others, strict=True)
    )
