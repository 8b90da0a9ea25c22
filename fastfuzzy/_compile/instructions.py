"""What a formula is lowered to. Each instruction makes more values from its *sources*.

A source counts the formula's bindings first, and then the values that have been made. Instructions
touch those only through a *machine*, which may compute them, record them or describe them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fastfuzzy._base.protocols import Ranks
from fastfuzzy._ir.domain import Names
from fastfuzzy._ir.program import Axes, Program
from fastfuzzy._ir.transforms import batched
from fastfuzzy._logic import windows
from fastfuzzy._logic.labels import Connected
from fastfuzzy._logic.windows import Cut, Window

_MOST_JOINED = 2**12  # values of one operand, past which the copy costs more than a launch
Sources = tuple[int, ...]
Values = Sequence[Any]  # tensors, or a machine's stand-ins for them
# For a dimension of a window: a value, and which of its dimensions is as long.
Lengths = Mapping[int, tuple[Any, int]]


class Machine(Protocol):
    def stage(self, stage: "Stage", operands: Values) -> Values: ...
    def clause_quantifier(self, work: "ClauseQuantifier", operands: Values) -> Values: ...
    def sharded_stage(self, work: "ShardedStage", operands: Values) -> Values: ...
    def clause_fold(self, work: "ClauseFold", operands: Values) -> Values: ...
    def own_call(self, call: "OwnCall", operands: Values) -> Values: ...
    def view(self, tensor: Any, window: Window, lengths: Lengths) -> Any: ...
    def constant(self, numbers: Any, dtype: torch.dtype) -> Any: ...
    def count(self, extent: Any) -> Any: ...
    def mask(self, tuples: Any, extents: Values) -> Any: ...

    def convert(self, tensor: Any, dtype: torch.dtype) -> Any:
        """The result is contiguous if the dtype stays the same."""

    def take(self, table: Any, indices: Values) -> Any:
        """The indices have one shape, lie in range, and stand for the first dimensions."""

    def join(self, pieces: Values, rank: int) -> Any:
        """Along the first of so many dimensions. A piece that lacks it is one row."""

    def split(self, tensor: Any, lengths: Sequence[int]) -> Values: ...

    def compute(self, function: Callable[..., Values], operands: Values) -> Values:
        """Any function of torch's operations, whose results need no gradient."""

    def compute_learnt(self, function: Callable[..., Values], operands: Values) -> Values: ...

    def verify(self, tensors: Values) -> None:
        """Raises an OutOfRangeError unless all lie in [0, 1]."""


class OutOfRangeError(Exception):
    """Whoever asked for the check finds the cause, and names it."""


class Stage(NamedTuple):
    """It makes the program's outputs. If it has a p, that is its last source."""

    sources: Sources
    program: Program
    has_p: bool = False
    variables: Names = ()  # the grid's
    bound: Names = ()  # the variables that it reduces
    keeps_state: bool = False  # as one more output
    is_planned: bool = False  # it is a quantifier, for which a strategy is picked

    def run(self, machine: Machine, *operands: Any) -> Values:
        return machine.stage(self, operands)

    def apart(self, operands: Values) -> tuple[Values, Any]:
        """The program's inputs, and p."""
        return (operands[:-1], operands[-1]) if self.has_p else (operands, 1.0)


class Stages(NamedTuple):
    """Stages of one program that do not wait for each other. Small ones share a launch."""

    sources: Sources  # of each in turn
    stage: Stage  # the first

    def run(self, machine: Machine, *operands: Any) -> Values:
        stage, width = self.stage, len(self.stage.sources)
        inputs = range(len(stage.program.inputs))
        shared = frozenset([n for n in inputs if len(set(self.sources[n::width])) == 1])
        shapes = [[each.shape for each in operands[n::width]] for n in inputs]
        sizes = [size for own in shapes for shape in own for size in shape]
        if not (
            all(type(size) is int for size in sizes)
            and all(shape == own[0] for own in shapes for shape in own)
            and all(0 < shapes[n][0].numel() <= _MOST_JOINED for n in inputs if n not in shared)
        ):
            starts = range(0, len(operands), width)
            return [machine.stage(stage, operands[n : n + width])[0] for n in starts]
        joined = [
            machine.join(operands[n::width], each.dim() + 1)
            if n in inputs and n not in shared
            else each
            for n, each in enumerate(operands[:width])
        ]
        program, variables = batched(stage.program, shared), ("member", *stage.variables)
        whole = Stage(stage.sources, program, stage.has_p, variables, *stage[4:])
        (results,) = machine.stage(whole, joined)
        row = [Cut(dim) for dim in range(results.dim() - 1)]
        members = range(len(operands) // width)
        return [machine.view(results, (Cut(None, n, is_whole=False), *row), {}) for n in members]


class ClauseFold(NamedTuple):
    """Clauses under a traced disjunction, which takes their literals from the left."""

    sources: Sources  # the tuples, the labels' truths, their negations, and the scalars
    program: Program  # the disjunction of two tables of that rank
    dim: int  # of the labels, and in the result of the clauses

    def run(self, machine: Machine, *operands: Any) -> Values:
        return machine.clause_fold(self, operands)


class ClauseQuantifier(NamedTuple):
    """A quantifier whose body is just clauses. One kernel can stand for all these stages."""

    sources: Sources  # of the clauses' stages, then any mask, and then p
    clauses: tuple[Stage, ...]  # on one grid. The first input is the table, or the first two are
    quantifier: Stage
    disjunction: Connected
    of_truths: bool  # the terms that it reduces are the clauses' truths, not their falsities
    label: str  # the variables of the table's labels, and of the clauses
    clause: str

    def run(self, machine: Machine, *operands: Any) -> Values:
        return machine.clause_quantifier(self, operands)

    def in_two_stages(self, machine: Machine, operands: Values) -> Values:
        count = len(self.clauses[0].sources)
        reduced = [machine.stage(stage, operands[:count])[0] for stage in self.clauses]
        return machine.stage(self.quantifier, [*reduced, *operands[count:]])


class ShardedStage(NamedTuple):
    """A quantifier that runs on this rank's shard, and whose state the ranks then merge."""

    sources: Sources
    stage: Stage
    ranks: Ranks

    def run(self, machine: Machine, *operands: Any) -> Values:
        return machine.sharded_stage(self, operands)


class OwnCall(NamedTuple):
    """The user's operator, which gets its operands on the whole grid."""

    sources: Sources  # the operator, its operands, and perhaps a guard
    axes: tuple[Axes, ...]  # of each but the first
    variables: Names  # the grid's
    reduced: tuple[int, ...]  # none for a connective
    empty: float
    dtype: torch.dtype

    def run(self, machine: Machine, *operands: Any) -> Values:
        return machine.own_call(self, operands)


class Conversion(NamedTuple):
    sources: Sources
    dtype: torch.dtype

    def run(self, machine: Machine, tensor: Any) -> Values:
        return [machine.convert(tensor, self.dtype)]


class View(NamedTuple):
    sources: Sources  # a tensor, and the extents of the shortened dimensions
    window: Window

    def run(self, machine: Machine, tensor: Any, *extents: Any) -> Values:
        pairs = zip(windows.shortened(self.window), extents, strict=True)
        return [machine.view(tensor, self.window, {dim: (extent, 0) for dim, extent in pairs})]


class Take(NamedTuple):
    sources: Sources  # a table, and indices for its first dimensions

    def run(self, machine: Machine, table: Any, *indices: Any) -> Values:
        rows, taken = table.shape[: len(indices)].numel(), indices[0].shape.numel()
        is_strided = table.dim() > len(indices) and table.stride()[-1] > 1
        if is_strided and type(rows) is type(taken) is int and taken >= rows:
            table = machine.convert(table, table.dtype)  # each row is then read in one piece
        return [machine.take(table, indices)]


class Join(NamedTuple):
    sources: Sources
    rank: int

    def run(self, machine: Machine, *pieces: Any) -> Values:
        return [machine.join(pieces, self.rank)]


class Split(NamedTuple):
    sources: Sources
    lengths: tuple[int, ...]

    def run(self, machine: Machine, tensor: Any) -> Values:
        return machine.split(tensor, self.lengths)


class Constant(NamedTuple):
    sources: Sources  # none
    numbers: Any  # one, or a tuple
    dtype: torch.dtype

    def run(self, machine: Machine) -> Values:
        return [machine.constant(self.numbers, self.dtype)]


class Count(NamedTuple):
    """The integers along an extent."""

    sources: Sources

    def run(self, machine: Machine, extent: Any) -> Values:
        return [machine.count(extent)]


class Mask(NamedTuple):
    """A relation's dense mask."""

    sources: Sources

    def run(self, machine: Machine, tuples: Any, *extents: Any) -> Values:
        return [machine.mask(tuples, extents)]


class Computed(NamedTuple):
    """A function of `plumbing.py` or `weighting.py`, with its first arguments."""

    sources: Sources
    function: Callable[..., Values]
    details: tuple[Any, ...] = ()
    is_learnt: bool = False

    def run(self, machine: Machine, *operands: Any) -> Values:
        compute = machine.compute_learnt if self.is_learnt else machine.compute
        return compute(functools.partial(self.function, *self.details), operands)


class Verify(NamedTuple):
    sources: Sources

    def run(self, machine: Machine, *tensors: Any) -> Values:
        machine.verify(tensors)
        return []


Instruction = (
    Stage
    | Stages
    | ClauseFold
    | ClauseQuantifier
    | ShardedStage
    | OwnCall
    | Conversion
    | View
    | Take
    | Join
    | Split
    | Constant
    | Count
    | Mask
    | Computed
    | Verify
)


class RuleOrder(NamedTuple):
    """How the rules lie in a vector of their results."""

    positions: tuple[int, ...]  # of each rule
    is_falsity: tuple[bool, ...]  # at each position


class Routine(NamedTuple):
    instructions: tuple[Instruction, ...]
    results: Sources
    rules: RuleOrder | None = None  # for the results of several rules, or the last of their total
    notes: tuple[str, ...] = ()  # on rewrites that could not be made

    @property
    def weight(self) -> int:
        """In a cache."""
        lists = [each.numbers for each in self.instructions if isinstance(each, Constant)]
        return len(self.instructions) + sum(len(n) for n in lists if isinstance(n, tuple)) // 64

    def unverified(self) -> "Routine":
        instructions = [each for each in self.instructions if not isinstance(each, Verify)]
        return Routine(tuple(instructions), self.results, self.rules, self.notes)

    def run(self, machine: Machine, bindings: Values) -> list[Any]:
        values = list(bindings)
        for instruction in self.instructions:
            values += instruction.run(machine, *[values[source] for source in instruction.sources])
        return [values[source] for source in self.results]
