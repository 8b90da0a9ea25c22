"""A program computes its steps at each point of a grid, and reduces them into its outputs.

It holds no sizes, no strides and no value of p, so one program serves every call of a rule.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastfuzzy._ir.domain import Domain
from fastfuzzy._ir.ops import OPS
from fastfuzzy._ir.ops import Value as Value

# The CUDA kernels take their geometry as a fixed-size argument.
MAX_AXES = 16
# More than a day's work on any machine.
MAX_STREAMED_GROUNDINGS = 2**48

# The grid's axis for each dimension of a tensor, or None for a dimension that `keepdim` left.
Axes = tuple[int | None, ...]
Shape = tuple[int, ...]

# A reducer's state has three planes of one value a row: m, s and n. Only s is differentiable.
SCALE, TOTAL, COUNT = PLANES = (0, 1, 2)
SUM, POWER_MEAN, MAXIMUM, MINIMUM = "sum", "power mean", "maximum", "minimum"
EXP_OF_MEAN = "exp of the mean"
LOG_SUM = "log of the sum"  # of the numbers whose logarithms the values are
TALLY = "tally"
PEAK = "peak"  # the largest value, with no state and no gradient. Only a sparse domain has it
NO_PEAK = -(2.0**127)  # of a row with no points


class Input(NamedTuple):
    """A tensor. A dimension of size 1 broadcasts."""

    axes: Axes
    dtype: torch.dtype
    in_range: bool = False  # it is known to hold no NaN or the like, even where the mask is false
    is_state: bool = False  # the planes come before `axes`
    complement: int | None = None  # another input, which holds 1 - this one more exactly
    is_index: bool = False  # only the domain reads it, and it has no axes on the grid


class Step(NamedTuple):
    """ops.py says what each op's arguments and parameters are."""

    op: str
    arguments: tuple[Value, ...] = ()
    parameters: tuple[float, ...] = ()


Condition = tuple[Step, ...]  # conditions.py has their ops


class Output(NamedTuple):
    """A value, reduced over the axes that it lacks. With none lacking it is simply stored."""

    value: Value
    axes: Axes
    dtype: torch.dtype
    gradient_of: int | None = None  # an input, whose shape it then has


class Tally(NamedTuple):
    """The probability that so many of a row's independent events hold, and of any other count.

    Those are its two outputs. Its steps only load the events' truths, and then any falsities that
    are not 1 minus those. Both have all the axes.
    """

    number: int
    holds_below: bool
    holds_at: bool
    holds_above: bool
    in_logs: bool  # the inputs and the outputs


class Reducer(NamedTuple):
    """A sum takes any number of outputs. The others take one, and reduce it to R.

    A power mean is that of lo(value). An extreme is shifted once it is found, since rounding the
    terms would make them tie. A geometric mean's values are logarithms, and hold the shift already.
    """

    kind: str = SUM
    eps: float = 0  # `torch.compile(dynamic=True)` would make a symbol of a float here
    complemented: bool = False  # the result is 1 - R
    empty: float | None = None  # the result for a row with no points, unless that is NaN
    shifts_down: bool = False  # an extreme's shift is hi, not lo
    tally: tuple[Any, ...] = ()  # the fields of one. Its gradients have this reducer too

    @property
    def has_state(self) -> bool:
        return self.kind not in (SUM, PEAK, TALLY)

    @property
    def empty_result(self) -> float:
        if self.kind == LOG_SUM:
            return float("-inf")
        return float("nan") if self.empty is None else self.empty

    @property
    def is_a_power_sum(self) -> bool:
        """Of truths, so that a contraction may find it. Only an aggregator's sum has an `empty`."""
        return self.kind == POWER_MEAN or (self.kind == SUM and self.empty is not None)

    @property
    def offset(self) -> float:
        """An extreme m gives this plus (1 - eps) m, or plus (1 - eps) (1 - m) if complemented."""
        return self.eps if self.shifts_down == self.complemented else 0.0


class Derivation(NamedTuple):
    """Which gradient of which program."""

    program: "Program"
    wanted: tuple[bool, ...]  # for each input
    p_wanted: bool
    given: tuple[bool, ...]  # whether a gradient comes in: for each output, and then the state


# Whatever makes programs caches them, so identity is the quick and sufficient hash.
@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    rank: int
    dtype: torch.dtype  # of the arithmetic and the state
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    reducer: Reducer
    mask: int | None = None  # a bool input. Where it is false, reducers skip and stores write 0
    derivation: Derivation | None = None
    domain: Domain | None = None  # then only its tuples count. An output is 0 where there are none
    conditions: tuple[Condition, ...] = ()
    guard: int | None = None  # a condition, in the place of a mask

    def lacking(self, axes: Axes) -> tuple[int, ...]:
        return tuple([axis for axis in range(self.rank) if axis not in axes])

    @property
    def work(self) -> int:
        """The steps that cost something at each point."""
        counts = Tally(*self.reducer.tally).number + 2 if self.reducer.tally else 0
        return sum(step.op != "not" for step in self.steps) + self.crisp_work + 2 * counts

    @property
    def crisp_work(self) -> int:
        """The conditions' share of that."""
        return sum(len(condition) for condition in self.conditions)

    @property
    def origin(self) -> "Program":
        """The one that is no gradient."""
        return self if self.derivation is None else self.derivation.program.origin

    @property
    def is_guarded(self) -> bool:
        return self.mask is not None or self.guard is not None

    @property
    def compares(self) -> bool:
        """Whether ties among its values matter."""
        is_extreme = self.reducer.kind in (MAXIMUM, MINIMUM)
        return is_extreme or any(OPS[step.op].compares for step in self.steps)

    @property
    def reads_p(self) -> bool:
        return self.reducer.kind == POWER_MEAN or Step("p") in self.steps

    def sizes(self, shapes: Sequence[Sequence[int]]) -> Shape:
        """The grid for inputs of these shapes."""
        sizes: dict[int, int] = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            if spec.is_index:
                continue
            for axis, size in zip(spec.axes, shape[1:] if spec.is_state else shape, strict=True):
                if size == 1:
                    if axis is not None:  # a tracer's 1 may stand for any size
                        sizes.setdefault(axis, size)
                    continue
                if axis is None or (sizes.get(axis, 1) != 1 and sizes[axis] != size):
                    listed = " and ".join([str(tuple(shape)) for shape in shapes])
                    raise RuntimeError(f"shapes {listed} do not broadcast")
                sizes[axis] = size
        return tuple([sizes.get(axis, 1) for axis in range(self.rank)])

    def shape_of(self, output: Output, sizes: Shape, shapes: Sequence[Sequence[int]]) -> Shape:
        if output.gradient_of is None or self.inputs[output.gradient_of].is_state:
            return tuple([1 if axis is None else sizes[axis] for axis in output.axes])
        return tuple(shapes[output.gradient_of])

    def __str__(self) -> str:
        def named(axes: Axes) -> str:
            return ", ".join(["_" if axis is None else f"i{axis}" for axis in axes])

        def line(prefix: str, value: Value, step: Step) -> str:
            op, arguments, parameters = step
            if op == "load":
                spec = self.inputs[int(parameters[0])]
                suffix = "." + "msn"[int(parameters[1])] if spec.is_state else ""
                return f"{prefix}{value} = input{parameters[0]}{suffix}[{named(spec.axes)}]"
            listed = [*[f"{prefix}{argument}" for argument in arguments], *map(str, parameters)]
            return f"{prefix}{value} = {op}({', '.join(listed)})"

        lines = [
            f"condition{number}: " + "; ".join([line("c", *each) for each in enumerate(steps)])
            for number, steps in enumerate(self.conditions)
        ]
        lines += [line("v", *each) for each in enumerate(self.steps)]
        sign = "1 - " if self.reducer.complemented else ""
        guard = "" if self.mask is None else f" where input{self.mask}"
        if self.guard is not None:
            guard += f" where condition{self.guard}"
        if self.domain is not None:
            guard += f" at the tuples of {named(self.domain.axes)}"
        for number, (value, axes, _, _) in enumerate(self.outputs):
            over = self.lacking(axes)
            reduction = f"{self.reducer.kind} over {named(over)} of " if over else ""
            lines.append(f"output{number}[{named(axes)}] = {sign}{reduction}v{value}{guard}")
        return "\n".join(lines)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """Other devices, such as MPS, may lack float64."""
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32
