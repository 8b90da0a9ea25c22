"""The text of `explain`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import modes, units
from fastfuzzy._compile import plumbing
from fastfuzzy._compile.instructions import (
    ClauseFold,
    ClauseQuantifier,
    Lengths,
    OwnCall,
    ShardedStage,
    Stage,
    Values,
)
from fastfuzzy._formula import evaluate
from fastfuzzy._formula.bound import UNKNOWN_SIZE, Bound
from fastfuzzy._ir.gradient import inert_inputs
from fastfuzzy._ir.program import (
    EXP_OF_MEAN,
    LOG_SUM,
    PLANES,
    POWER_MEAN,
    SUM,
    TALLY,
    Axes,
    Reducer,
    Shape,
    Tally,
)
from fastfuzzy._logic.windows import Window, is_turning
from fastfuzzy._plan import costs, planner
from fastfuzzy._plan.costs import Cost
from fastfuzzy._runtime import executor, prepared
from fastfuzzy._runtime.clause_kernel import NoClauseKernelError, kernel_for
from fastfuzzy._runtime.machines import OnTensors
from fastfuzzy._sparse import algebra

OWN = "it is not a stock operator"
_GRIDS_OF_AN_OWN_CALL = 4  # its operand, what it makes of that, and their gradients
_LARGEST_MASK_BUILT = 2**22
_PLUMBING = {plumbing.boolean: "Masks are joined", plumbing.arithmetic: "A term is computed"}


class Explicable:
    """What `explain` takes besides formulas."""

    def _explanation(self) -> str:
        raise NotImplementedError


def listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{n}={'?' if size == UNKNOWN_SIZE else size}" for n, size in sizes.items())


def of(formula: Bound) -> str:
    description = _described(formula)
    total = [f"In all: {_about(description.total)}"] if description.pieces > 1 else []
    return "\n".join([*description.lines, *total])


def cost_of(formula: Bound) -> Cost:
    return _described(formula).total


def _described(formula: Bound) -> "_Description":
    subject, tensors, parameters, device = evaluate.task_of(formula)
    description = _Description(device, modes.can_plan(tensors))
    routine = executor.routine_for(subject, tensors, device)
    # Indices are read, to count tuples. Nothing else is.
    stand_ins = [_stand_in(t.shape).to(t.dtype) if t.is_floating_point() else t for t in tensors]
    routine.run(description, [*stand_ins, *parameters])
    description.lines += routine.notes
    return description


def _about(cost: Cost) -> str:
    seconds, memory = units.duration(cost.seconds), units.memory(cost.bytes)
    return f"about {seconds} and {memory} of memory, forward and backward"


def _stand_in(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, device="meta")


def _on_meta(operands: Values) -> list[Any]:
    return [each.to("meta") if isinstance(each, Tensor) else each for each in operands]


class _Description(OnTensors):
    """A machine that computes only small masks, and nothing else larger than what it is given."""

    def __init__(self, device: torch.device, is_planned: bool) -> None:
        super().__init__(device)
        self.lines: list[str] = []
        self.total, self.pieces = Cost(), 0
        self._is_planned = is_planned
        self._met: dict[int, Tensor] = {}

    def _has_met(self, tensor: Tensor) -> bool:
        """A tensor has one gradient, however many read it."""
        is_known = id(tensor) in self._met
        self._met[id(tensor)] = tensor
        return is_known

    def view(self, tensor: Tensor, window: Window, lengths: Lengths) -> Tensor:
        if tensor.is_floating_point() and not (is_turning(window) or self._has_met(tensor)):
            gradient = costs.of_values(tensor.numel(), tensor.itemsize, self.device)
            self.total = self.total.plus(gradient)
        return super().view(tensor, window, lengths)

    def _count(self, cost: Cost) -> str:
        self.total, self.pieces = self.total.plus(cost), self.pieces + 1
        return _about(cost)

    def _note_values(self, what: str, tensor: Tensor, has_gradient: bool = False) -> Tensor:
        self._count(
            costs.of_values((1 + has_gradient) * tensor.numel(), tensor.itemsize, self.device)
        )
        memory = units.memory(tensor.numel() * tensor.itemsize)
        self.lines.append(f"{what}: {tensor.numel():,} ({memory})")
        return tensor

    def mask(self, tuples: Tensor, extents: Values) -> Tensor:
        mask = super().mask(tuples.to("meta"), extents)
        if mask.numel() <= _LARGEST_MASK_BUILT:  # its density may decide the plan
            mask = super().mask(tuples, extents)
        return self._note_values("A relation is built as its dense mask; values", mask)

    def convert(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        copy = super().convert(tensor.to("meta") if dtype.is_floating_point else tensor, dtype)
        name = str(dtype).removeprefix("torch.")
        return self._note_values(f"A copy in {name}; values", copy, tensor.is_floating_point())

    def take(self, table: Tensor, indices: Values) -> Tensor:
        rows = super().take(table.to("meta"), _on_meta(indices))
        return self._note_values("An atom is read at terms; values gathered", rows, True)

    def compute(self, function: Any, operands: Values) -> Values:
        if function.func in plumbing.READING_VALUES:
            return function(*operands)
        found = function(*_on_meta(operands))
        if function.func in _PLUMBING:
            self._note_values(f"{_PLUMBING[function.func]}; values", found[0])
        is_small = found[0].numel() <= max(each.numel() for each in operands)
        return function(*operands) if is_small and not any(o.is_meta for o in operands) else found

    def clause_quantifier(self, work: ClauseQuantifier, operands: Values) -> Values:
        try:
            if not self._is_planned:
                raise NoClauseKernelError("the tensors are not plain")
            kernel = kernel_for(work, operands, selection.requested(), self.device)
        except NoClauseKernelError as reason:
            self.lines.append(f"Each clause's value is stored for each row, since {reason}")
            return work.in_two_stages(self, operands)
        job, rows, (table, *_, p) = kernel.job, math.prod(kernel.rows), operands
        columns, literals = table.numel() // rows * (1 + job.has_falsities), job.literals.count
        cost = costs.of_clauses(
            rows, columns, job.clauses, literals, work.quantifier.program, self.device
        )
        self.lines += [
            _heading(work.quantifier, p),
            f"  grid: {rows:,} rows by {job.clauses:,} clauses; literals: {literals:,}",
            f"  plan: one pass that stores nothing, {self._count(cost)}",
        ]
        return [_stand_in(kernel.result_shape)]

    def clause_fold(self, work: ClauseFold, operands: Values) -> Values:
        tuples, table, *_ = operands
        shape, literals = [*table.shape], tuples.shape[1]
        shape[work.dim] = literals
        self._note_values("Clauses are folded; literals gathered", _stand_in(shape), True)
        shape[work.dim] = int(tuples[0].max()) + 1 if literals else 0
        return [_stand_in(shape)]

    def sharded_stage(self, work: ShardedStage, operands: Values) -> Values:
        results = self.stage(work.stage, operands)
        self.lines.append("  That is this rank's shard. The ranks exchange 3 numbers for each row")
        return results

    def stage(self, stage: Stage, operands: Values) -> Values:
        (tensors, p), program = stage.apart(operands), stage.program
        shapes = tuple([tensor.shape for tensor in tensors])
        output, sizes = program.outputs[0], program.sizes(shapes)
        shape, tuples = program.shape_of(output, sizes, shapes), None
        if program.domain is not None:
            tuples = algebra.tuples_of(program.domain.expression, tensors).count
        if stage.bound:
            grid = (
                _grid(stage.variables, sizes)
                if tuples is None
                else _sparse_grid(stage, sizes, tuples)
            )
            self.lines += [_heading(stage, p), grid]
        else:
            what = "Outside any quantifier" if program.domain is None else "On a list of tuples"
            memory = units.memory(math.prod(shape) * output.dtype.itemsize)
            self.lines.append(
                f"{what}: one pass; values in the result: {math.prod(shape):,} ({memory})"
            )
        if self._is_planned:
            self._plan(stage, tensors, p, tuples)
        else:
            self.lines.append(
                "  plan: the reference on the full grid, since the tensors are not plain"
            )
        state = [_stand_in((len(PLANES), *shape))] if stage.keeps_state else []
        return [*[_stand_in(shape).to(each.dtype) for each in program.outputs], *state]

    def _plan(self, stage: Stage, operands: Values, p: float | Tensor, tuples: int | None) -> None:
        # A learnt p is a stand-in here, and counts as one that the kernels serve.
        kind = selection.SERVED_P if isinstance(p, Tensor) else prepared.exponent_kind(p)
        request, device = selection.requested(), self.device
        program, shapes = stage.program, tuple([operand.shape for operand in operands])
        if stage.is_planned:
            plan = planner.plan(program, shapes, planner.whole_exponent(p), request, device)
        else:
            plan = costs.pass_of(program, shapes, device)
        if tuples is not None and plan.contraction is None:
            seconds = planner.seconds_on_tuples(program, program.sizes(shapes), tuples, device)
            plan = plan._replace(seconds=seconds)
        elif stage.is_planned:
            plan = planner.on_its_mask(plan, program, operands) or plan
        streamed = plan.parts[-1].program if plan.parts else program
        backend = selection.serving(request, device, streamed, kind)
        falls_back = plan.contraction is None and backend.kernels is None
        if falls_back and (
            kind == selection.UNSERVED_P or not stage.is_planned or tuples is not None
        ):
            plan = plan._replace(seconds=plan.seconds * planner.BLOCKS_SLOWDOWN)
        how = plan.strategy if plan.contraction else f"{plan.strategy} ({backend.name})"
        inert = inert_inputs(program)
        counted = [n for n, each in enumerate(operands) if n not in inert and self._has_met(each)]
        cost = self._count(costs.of_stage(plan, program, shapes, device, counted))
        if stage.bound or falls_back:
            self.lines.append(f"  plan: {how}, {cost}")
        if plan.reason:
            self.lines.append(f"  why:  {plan.reason}")
        if plan.parts:
            self.lines.append(f"  subformulas that are computed ahead: {len(plan.parts) - 1}")
        if plan.fallback is not None:
            then = plan.fallback.strategy + (" in float64" if plan.fallback.contraction else "")
            self.lines.append(f"  If its powers underflow or meet a NaN, it runs again by {then}")
        if falls_back and selection.resolve(request, device).kernels is not None:
            cause = "this p" if kind == selection.UNSERVED_P else "this body"
            self.lines.append(f"  It runs in blocks of plain PyTorch: no kernel serves {cause}")

    def own_call(self, call: OwnCall, operands: Values) -> Values:
        own, *tensors = operands
        found = _sizes_on(call.axes, tensors)
        sizes = dict(zip(call.variables, found, strict=True))
        self.lines.append(unfused(own.operator, sizes, call.dtype))
        grids = _GRIDS_OF_AN_OWN_CALL * math.prod(sizes.values())
        self._count(costs.of_values(grids, call.dtype.itemsize, self.device))
        return [_stand_in([found[axis] for axis in range(len(found)) if axis not in call.reduced])]


def _sizes_on(axes: Sequence[Axes], tensors: Values) -> Shape:
    found: dict[int | None, int] = {}
    for own, tensor in zip(axes, tensors, strict=True):
        found.update(zip(own, tensor.shape, strict=True))
    return tuple([found[axis] for axis in range(len(found))])


def _sparse_grid(stage: Stage, sizes: Shape, tuples: int) -> str:
    assert stage.program.domain is not None
    sparse = stage.program.domain.expression.variables
    dense = {
        name: size for name, size in zip(stage.variables, sizes, strict=True) if name not in sparse
    }
    names = ", ".join([name for name in sparse if name in stage.variables and " " not in name])
    groundings = tuples * math.prod(dense.values())
    others = f" by {listed(dense)}" if dense else ""
    return f"  grid: {tuples:,} tuples of ({names}){others}; groundings: {groundings:,}"


def unfused(operator: Any, sizes: dict[str, int], dtype: torch.dtype, reason: str = OWN) -> str:
    memory = units.memory(math.prod(sizes.values()) * dtype.itemsize)
    return (
        f"{type(operator).__name__} is not fused, since {reason}\n"
        f"{_grid(tuple(sizes), tuple(sizes.values()))}\n"
        f"  plan: unfused, on the full grid; {memory} for each tensor"
    )


def _grid(names: tuple[str, ...], sizes: Shape) -> str:
    return (
        f"  grid: {listed(dict(zip(names, sizes, strict=True)))}; groundings: {math.prod(sizes):,}"
    )


def _heading(stage: Stage, p: float | Tensor) -> str:
    program, names, kind = stage.program, stage.variables, stage.program.reducer.kind
    bound = ", ".join(stage.bound)
    guarded = ""
    if program.mask is not None:
        axes = program.inputs[program.mask].axes
        guarded = f", guarded over ({', '.join(names[axis] for axis in axes if axis is not None)})"
    elif program.guard is not None:
        guarded = ", guarded by a condition that the kernel computes"
    if kind == TALLY:
        return f"A tally up to {Tally(*program.reducer.tally).number} over {bound}{guarded}"
    if kind == LOG_SUM or (stage.is_planned and program.reducer == Reducer()):
        return f"A pass in logarithms that finds the {kind} over {bound}{guarded}"
    if not stage.is_planned:
        return f"A pass that finds {'sums' if kind == SUM else 'the peak'} over {bound}{guarded}"
    if kind == POWER_MEAN:
        how = "a tensor p" if isinstance(p, Tensor) else f"p = {p:g}"
    else:
        how = "the geometric mean" if kind == EXP_OF_MEAN else f"the {kind}"
    return f"Quantifier over {bound} with {how}{guarded}"
