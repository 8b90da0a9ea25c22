"""Runs a routine with autograd off, and notes what its own backward needs.

It stands on an *engine*, whose primitives either compute or are written onto a tape. So both share
one account of each gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import reference
from fastfuzzy._compile.instructions import (
    ClauseFold,
    ClauseQuantifier,
    Lengths,
    OwnCall,
    ShardedStage,
    Stage,
    Values,
)
from fastfuzzy._ir.gradient import inert_inputs
from fastfuzzy._ir.program import Program
from fastfuzzy._logic import windows
from fastfuzzy._logic.windows import Cut, Window
from fastfuzzy._plan import planner
from fastfuzzy._runtime import rules, strategies
from fastfuzzy._runtime.clause_kernel import Kernel
from fastfuzzy._runtime.engines import Engine
from fastfuzzy._runtime.stepwise import Stepwise


class _Step(NamedTuple):
    # Given the engine, what was kept and the results' gradients, it returns the sources' shares.
    pull: Callable[..., Values]
    sources: Sequence[int | None]  # None for one that needs no gradient
    kept: slice
    results: Sequence[int]
    has_new_shares: bool  # nothing else holds them, so they may be added to
    takes_totals: bool  # `pull` is also given the sources' gradients so far, and may add to them


class _Windowed(NamedTuple):
    """A share of the gradient of a part of a tensor."""

    share: Any
    window: Window
    whole: Any  # the tensor's outline


class Way(NamedTuple):
    """Back from the results to the inputs. It holds no tensor."""

    steps: list[_Step]
    inputs: list[int | None]
    results: list[int | None]

    @property
    def inert(self) -> list[int]:
        """The results that have no gradient."""
        return [place for place, number in enumerate(self.results) if number is None]

    def gradients(self, engine: Engine, kept: Values, incoming: Values) -> list[Any]:
        sums = _Sums(engine)
        for number, gradient in zip(self.results, incoming, strict=True):
            sums.add(number, gradient, False)
        for step in reversed(self.steps):
            given = [sums.found.pop(number, None) for number in step.results]
            if any(gradient is not None for gradient in given):
                totals = [[*map(sums.own, step.sources)]] if step.takes_totals else []
                shares = step.pull(engine, kept[step.kept], given, *totals)
                for number, share in zip(step.sources, shares, strict=True):
                    sums.add(number, share, step.has_new_shares)
        return [sums.found.pop(number, None) for number in self.inputs]


class _Sums:
    def __init__(self, engine: Engine) -> None:
        self.found: dict[int | None, Any] = {}
        self._engine = engine
        self._own: set[int] = set()

    def add(self, number: int | None, share: Any, is_new: bool) -> None:
        if number is None or share is None:
            return
        engine, total = self._engine, self.found.get(number)
        if type(share) is _Windowed:
            total = engine.zeros(share.whole) if total is None else self._writable(number)
            lengths = {dim: (share.share, dim) for dim in windows.shortened(share.window)}
            engine.add_to(engine.view(total, share.window, lengths), share.share)
        elif total is None:
            total = share
            if not is_new:
                self.found[number] = total
                return
        elif is_new and number not in self._own:
            engine.add_to(share, total)
            total = share
        else:
            engine.add_to(total := self._writable(number), share)
        self.found[number] = total
        self._own.add(number)

    def own(self, number: int | None) -> Any:
        return self.found.get(number) if number in self._own else None

    def _writable(self, number: int) -> Any:
        total = self.found[number]
        return total if number in self._own else self._engine.convert(total, total.dtype)


class Trail:
    """A machine. Only values that lead to a wanted gradient get a number."""

    def __init__(
        self, engine: Engine, stepwise: Stepwise, inputs: Values, needs: Sequence[bool]
    ) -> None:
        self.kept: list[Any] = []
        self._engine, self._stepwise = engine, stepwise
        self._steps: list[_Step] = []
        self._numbered: list[Any] = []  # so that no id is used again
        self._numbers: dict[int, int] = {}
        self._borrowed = {*map(id, inputs)}  # their memory is not theirs alone
        self._inputs = [
            self._number(each) if is_needed else None
            for each, is_needed in zip(inputs, needs, strict=True)
        ]

    def finish(self, results: Values) -> tuple[list[Any], Way]:
        """The user may change a result in place, so backward reads none of them."""
        found = [
            self.convert(each, each.dtype) if id(each) in self._borrowed else each
            for each in results
        ]
        return found, Way(self._steps, self._inputs, [self._numbers.get(id(r)) for r in found])

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbered)
            self._numbered.append(value)
        return self._numbers[id(value)]

    def _wanted(self, values: Values) -> list[bool]:
        return [id(each) in self._numbers for each in values]

    def _note(
        self,
        pull: Any,
        sources: Values,
        results: Values,
        kept: Values = (),
        is_new: bool = False,
        takes_totals: bool = False,
    ) -> None:
        numbers = [self._numbers.get(id(each)) for each in sources]
        if numbers.count(None) < len(numbers):
            span = slice(len(self.kept), len(self.kept) + len(kept))
            self.kept += kept
            self._borrowed.update(map(id, kept))
            made = [*map(self._number, results)]
            self._steps.append(_Step(pull, numbers, span, made, is_new, takes_totals))

    def stage(self, stage: Stage, operands: Values) -> Values:
        program, (tensors, p), engine = stage.program, stage.apart(operands), self._engine
        if not stage.is_planned:
            found = self._launch(program, tensors, p)
            return found if stage.keeps_state else found[: len(program.outputs)]
        exponent = p if isinstance(p, Tensor) else engine.exponent(p)
        plan = planner.plan_for(program, tensors, exponent, engine.request, engine.strategy)
        if plan.contraction or engine.lists_its_mask(plan, program, tensors):
            return self.compute_learnt(lambda *given: self._stepwise.stage(stage, given), operands)
        return [strategies.stream(plan.parts, self._launch, program, tensors, p, engine.request)]

    def _launch(self, program: Program, tensors: Values, p: Any, _request: str = "") -> Values:
        """The outputs, and then the state."""
        prepared, sources = self._engine.prepare(program, tensors, p), [p, *tensors]
        p_wanted, *wanted = self._wanted(sources)
        if not (p_wanted or any(wanted)):
            return self._engine.launch(prepared, tensors, p)
        if not prepared.is_fused:
            return self.compute_learnt(
                lambda p, *given: reference.run(program, given, p, True), sources
            )
        results = self._engine.launch(prepared, tensors, p)
        # As in torch, a result needs no gradient if only these inputs do.
        inert = frozenset() if program.derivation else inert_inputs(program)
        if p_wanted or not inert.issuperset([n for n, needs in enumerate(wanted) if needs]):
            state, is_kept = results[len(program.outputs) :], isinstance(p, Tensor)
            pull = functools.partial(
                _launched, program, None if is_kept else p, [p_wanted, *wanted]
            )
            kept = [*([p] if is_kept else []), *tensors, *state]
            self._note(pull, sources, results, kept, True, program.domain is not None)
        return results

    def clause_quantifier(self, work: ClauseQuantifier, operands: Values) -> Values:
        kernel = self._engine.clause_kernel(work, operands)
        if kernel is None:
            return work.in_two_stages(self, operands)
        program, mask = work.quantifier.program, kernel.mask(operands)
        sides = operands[: 1 + kernel.job.has_falsities]
        table = sides[0]
        is_ready = len(sides) == 1 and table.dtype == program.dtype and table.is_contiguous()
        if not (is_ready and kernel.arrangement.table_dims == tuple(range(table.dim()))):
            (table,) = self.compute_learnt(functools.partial(kernel.table, program.dtype), sides)
        value, state = kernel.value(table, mask)
        kept = [table, state] if mask is None else [table, state, mask]
        self._note(functools.partial(_of_clauses, kernel), [table], [value], kept, True)
        dtype = program.outputs[0].dtype
        return [value if dtype == value.dtype else self.convert(value, dtype)]

    def clause_fold(self, work: ClauseFold, operands: Values) -> Values:
        return self.compute_learnt(lambda *given: self._stepwise.clause_fold(work, given), operands)

    def sharded_stage(self, work: ShardedStage, operands: Values) -> Values:
        raise AssertionError("a rank with no gradient of its own must join the others' backward")

    def own_call(self, call: OwnCall, operands: Values) -> Values:
        raise AssertionError("the user's operator may have weights, so it runs stepwise")

    def view(self, tensor: Any, window: Window, lengths: Lengths) -> Any:
        part, whole = self._engine.view(tensor, window, lengths), self._engine.outline(tensor)
        self._borrowed.add(id(part))
        if part is not tensor:
            self._note(functools.partial(_viewed, window, whole), [tensor], [part])
        return part

    def convert(self, tensor: Any, dtype: torch.dtype) -> Any:
        result, own = self._engine.convert(tensor, dtype), tensor.dtype
        if dtype.is_floating_point:
            self._note(functools.partial(_converted, own), [tensor], [result])
        return result

    def take(self, table: Any, indices: Values) -> Any:
        result = self._engine.take(table, indices)
        pull = functools.partial(_taken, self._engine.outline(table))
        self._note(pull, [table], [result], indices, True)
        return result

    def join(self, pieces: Values, rank: int) -> Any:
        result = self._engine.join(pieces, rank)
        lengths = [piece.shape[0] if piece.dim() == rank else None for piece in pieces]
        self._note(lambda engine, _, given: engine.unjoin(given[0], lengths), pieces, [result])
        return result

    def split(self, tensor: Any, lengths: Sequence[int]) -> Values:
        parts, rank = self._engine.split(tensor, lengths), tensor.dim()
        outlines = [*map(self._engine.outline, parts)]
        self._note(functools.partial(_split, outlines, rank), [tensor], parts, (), True)
        return parts

    def compute(self, function: Callable[..., Values], operands: Values) -> Values:
        return self._engine.compute(function, operands)

    def compute_learnt(self, function: Callable[..., Values], operands: Values) -> Values:
        """A graph apart differentiates it. That is freed with what was kept."""
        if not any(self._wanted(operands)):
            return self._engine.compute(function, operands)
        sources = {id(each): each for each in operands if id(each) in self._numbers}
        leaves, results = self._engine.compute_apart(function, operands, [*sources.values()])
        found = [each.detach() if each.requires_grad else each for each in results]
        learnt = [number for number, each in enumerate(results) if each.requires_grad]
        if learnt:
            self._borrowed.update(map(id, found))
            kept = [*leaves, *[results[number] for number in learnt]]
            self._note(_computed, [*sources.values()], [found[number] for number in learnt], kept)
        return found

    def constant(self, numbers: Any, dtype: torch.dtype) -> Any:
        return self._engine.constant(numbers, dtype)

    def count(self, extent: Any) -> Any:
        return self._engine.count(extent)

    def mask(self, tuples: Any, extents: Values) -> Any:
        return self._engine.mask(tuples, extents)

    def verify(self, tensors: Values) -> None:
        self._engine.verify(tensors)


def _launched(
    program: Program,
    p: Any,
    wanted: list[bool],
    engine: Engine,
    kept: Values,
    given: Values,
    totals: Values | None = None,
) -> Values:
    """The totals begin with p's."""

    def launch(derived: Program, tensors: Values, p: Any, _request: str) -> Values:
        return engine.launch(engine.prepare(derived, tensors, p), tensors, p, totals and totals[1:])

    if p is None:
        p, *kept = kept
    return rules.differentiate(launch, program, kept, p, engine.request, wanted, given)


def _of_clauses(kernel: Kernel, _: Engine, kept: Values, given: Values) -> Values:
    return [kernel.gradient(given[0], *kept)]


def _viewed(window: Window, whole: Any, engine: Engine, _: Values, given: Values) -> Values:
    if not windows.is_turning(window):
        return [_Windowed(given[0], window, whole)]
    targets = [cut.target for cut in window]
    return [engine.view(given[0], tuple([Cut(targets.index(n)) for n in range(len(window))]), {})]


def _converted(dtype: torch.dtype, engine: Engine, _: Values, given: Values) -> Values:
    return given if given[0].dtype == dtype else [engine.convert(given[0], dtype)]


def _taken(table: Any, engine: Engine, indices: Values, given: Values) -> Values:
    return [engine.scatter(table, indices, given[0])]


def _split(outlines: Values, rank: int, engine: Engine, _: Values, given: Values) -> Values:
    pairs = zip(outlines, given, strict=True)
    return [engine.join([engine.zeros(like) if g is None else g for like, g in pairs], rank)]


def _computed(_: Engine, kept: Values, given: Values) -> Values:
    leaves, results = kept[: -len(given)], kept[-len(given) :]
    outputs = [result for result, g in zip(results, given, strict=True) if g is not None]
    incoming = [gradient for gradient in given if gradient is not None]
    return torch.autograd.grad(outputs, leaves, incoming, retain_graph=True, allow_unused=True)
