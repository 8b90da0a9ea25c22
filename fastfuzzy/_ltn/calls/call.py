"""One call of a model, before and after it has run."""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._base import caches, torch_internals
from fastfuzzy._ltn.calls.imprint import Argument
from fastfuzzy._ltn.calls.moment import Mode, Moment
from fastfuzzy._ltn.grounding import Form


class Manner(NamedTuple):
    """What calls must share to be merged."""

    is_predicate: bool
    mode: Mode
    options: tuple[tuple[str, type, Any], ...]  # the type keeps 1 apart from True


class Pattern:
    """A call apart from its model, its arguments and its variables' names. It hashes quickly."""

    __slots__ = ("forms", "grid", "manner", "rows")

    def __init__(self, forms: tuple[Form, ...], manner: Manner) -> None:
        self.forms, self.manner, self.grid = forms, manner, forms[0].tiling.grid
        self.rows = math.prod(self.grid)


pattern_for = caches.memo(Pattern)


class Call:
    """It has a tensor's `shape`, `dtype`, `device` and `requires_grad`, to stand in a formula."""

    __slots__ = (
        *("__weakref__", "_tensor", "arguments", "depth", "device", "error", "moment"),
        *("pattern", "place", "requires_grad", "run", "shape"),
    )
    dtype = torch.float32

    def __init__(self, moment: Moment, pattern: Pattern, arguments: Sequence["Operand"]) -> None:
        self.moment, self.pattern, self.arguments = moment, pattern, arguments
        self.run: Run | None = None
        self.error: Exception | None = None
        self._tensor: Tensor | None = None
        self.place = 0  # among its run's rows, if it is ground
        depth, learns, mode = 0, moment.learns, pattern.manner.mode
        for argument in arguments:
            learns = learns or argument.requires_grad
            if type(argument) is Call:
                depth = max(depth, argument.depth + 1)
        self.depth: int = depth  # of the functions below it
        self.requires_grad: bool = learns and mode.with_grad
        self.shape, self.device = pattern.grid, mode.device

    @property
    def waits(self) -> bool:
        return self.run is None and self.error is None

    def values(self) -> list[Tensor]:
        """Of its arguments."""
        return [*map(value_of, self.arguments)]

    def finished(self) -> "Run":
        if self.error is not None:
            raise self.error
        assert self.run is not None
        return self.run

    def result(self) -> Tensor:
        """Other calls share it, so it is not for the user."""
        if self._tensor is None:
            self._tensor = self.finished().part_of(self)
        return self._tensor

    def discard_result(self) -> None:
        self.run = self._tensor = None

    def fail(self, error: Exception) -> None:
        """Its first error stands."""
        self.discard_result()
        self.error = self.error or error

    def forget_arguments(self) -> None:
        """It can then be neither reused nor run again."""
        self.moment.calls.pop((self.pattern, *map(id, self.arguments)), None)
        self.arguments = ()


Operand = Argument | Call  # the call is a function's


def value_of(operand: Operand) -> Tensor:
    return operand.tensor if isinstance(operand, Argument) else operand.result()


class Run:
    """A model's output for a batch of calls, with the ground ones first."""

    def __init__(self, output: Tensor, calls: Sequence[Call], sizes: Sequence[int]) -> None:
        """`sizes` are the rows of all ground calls together, and then of each of the others."""
        self._mode = calls[0].pattern.manner.mode
        ground_count, *others = sizes
        self.ground = output
        self._others: Sequence[Tensor] = [output]
        if len(others) + bool(ground_count) > 1:
            self.ground, *self._others = output.split_with_sizes(sizes)
        for number, call in enumerate(calls):
            call.run, call.place = self, number
        for call, rows in zip(calls[ground_count:], self._others, strict=False):
            shape = (*call.shape, *rows.shape[1:])
            call._tensor = rows if len(call.shape) == 1 else rows.view(shape)
        self.graph = _Graph(calls[0].moment.model)
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(self.graph.meet_backward)

    def part_of(self, call: Call) -> Tensor:
        return self._ground_rows[call.place]

    @functools.cached_property
    def _ground_rows(self) -> Sequence[Tensor]:
        with self._mode.entered():
            return self.ground.unbind()


class _Graph:
    """Apart from its run, which a hook must not hold: that cycle could not be collected."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.is_freed, self._model = False, model

    def meet_backward(self, _: Any) -> None:
        if self.is_freed:
            raise RuntimeError(
                f"backward came a second time to a run of {name_of(self._model)}, whose graph was "
                "freed. Under rowwise=True the calls of one model share a graph: pass "
                "retain_graph=True to all but the last backward, or add the losses up"
            )
        self.is_freed = not torch_internals.keeps_the_graph()


def name_of(model: torch.nn.Module) -> str:
    function = vars(model).get("func")
    if not isinstance(function, types.FunctionType) or type(model).__name__ != "LambdaModel":
        return f"the model {type(model).__qualname__}"
    code = function.__code__
    return f"the model {function.__qualname__} ({code.co_filename}, line {code.co_firstlineno})"
