"""The base classes of `fuzzy_ops`: LTNtorch's own if it is installed, as it tests `isinstance`."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from fastfuzzy._ltn.finder import find_ltn

ltn = find_ltn()

if TYPE_CHECKING or ltn is None:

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

    class ConnectiveOperator(_Operator):
        """The base of all connectives."""

    class UnaryConnectiveOperator(ConnectiveOperator):
        """The base of negations."""

    class BinaryConnectiveOperator(ConnectiveOperator):
        """The base of connectives with two operands."""

    class AggregationOperator(_Operator):
        """The base of the aggregators behind quantifiers."""

else:
    LTNObject = ltn.LTNObject
    ConnectiveOperator = ltn.fuzzy_ops.ConnectiveOperator
    UnaryConnectiveOperator = ltn.fuzzy_ops.UnaryConnectiveOperator
    BinaryConnectiveOperator = ltn.fuzzy_ops.BinaryConnectiveOperator
    AggregationOperator = ltn.fuzzy_ops.AggregationOperator
