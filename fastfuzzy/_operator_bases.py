"""The base classes of `fuzzy_ops`: LTNtorch's own where it has them, as it tests `isinstance`."""

from typing import Any

from torch import Tensor

from fastfuzzy._ltn_source.finder import find_ltn

ltn = find_ltn()


def _unless_in_ltntorch(ours: type) -> Any:
    """LTNtorch's class of the same name, or ours. An old or edited `ltn` may lack any of them."""
    if ltn is None:
        return ours
    return getattr(ltn.fuzzy_ops, ours.__name__, None) or getattr(ltn, ours.__name__, ours)


@_unless_in_ltntorch
class LTNObject:
    """Truth values with one axis for each free variable."""

    def __init__(self, value: Tensor, var_labels: list[str]) -> None:
        self.value = value
        self.free_vars = var_labels

    def shape(self) -> tuple[int, ...]:
        return self.value.shape


class _Operator:
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


@_unless_in_ltntorch
class ConnectiveOperator(_Operator):
    """The base of all connectives."""


@_unless_in_ltntorch
class UnaryConnectiveOperator(ConnectiveOperator):
    """The base of negations."""


@_unless_in_ltntorch
class BinaryConnectiveOperator(ConnectiveOperator):
    """The base of connectives with two operands."""


@_unless_in_ltntorch
class AggregationOperator(_Operator):
    """The base of the aggregators behind quantifiers."""
