"""Runs a routine one launch at a time, for torch to see: in a compiler, a transform or a trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy._backends import reference, selection
from fastfuzzy._base import modes
from fastfuzzy._base.protocols import Sharded
from fastfuzzy._compile.instructions import (
    ClauseFold,
    ClauseQuantifier,
    OwnCall,
    ShardedStage,
    Stage,
    Values,
)
from fastfuzzy._ir.program import Program
from fastfuzzy._plan import planner
from fastfuzzy._runtime import clause_fold, operators, strategies
from fastfuzzy._runtime.machines import OnTensors
from fastfuzzy._sparse import algebra, programs


class Stepwise(OnTensors):
    def __init__(
        self,
        device: torch.device,
        apply: Callable[..., Sequence[Tensor]],
        request: str | None = None,
        strategy: str | None = None,
    ) -> None:
        """`apply` runs one program, and `request` names the back end."""
        super().__init__(device)
        self.apply, self._request, self._strategy = apply, request, strategy

    def stage(self, stage: Stage, operands: Values) -> Values:
        tensors, p = stage.apart(operands)
        if stage.is_planned:
            return [self._quantifier(stage.program, tensors, p)]
        if stage.keeps_state:
            return self.apply(stage.program, tensors, p, self._request, True)
        return self.apply(stage.program, tensors, p, self._request)[: len(stage.program.outputs)]

    def _quantifier(self, program: Program, tensors: Sequence[Tensor], p: float | Tensor) -> Tensor:
        """By the strategy that suits its sizes."""
        everything: Sequence[Any] = tensors if type(p) is float else (*tensors, p)
        if modes.can_plan(everything):
            request = selection.requested() if self._request is None else self._request
            plan = planner.plan_for(program, tensors, p, request, self._strategy)
            may_list = not self._strategy and modes.is_eager()
            if may_list and planner.on_its_mask(plan, program, tensors):
                assert program.mask is not None
                listed = algebra.snapshot(tensors[program.mask])
                return self.apply(programs.on_its_mask(program), [*tensors, listed], p, request)[0]
            return strategies.follow(plan, self.apply, program, tensors, p, request)
        if modes.suits_the_operator(everything):
            is_hooked = (
                program.reads_p and not isinstance(p, Tensor) and modes.was_compiled_under_hooks()
            )
            # A tensor p keeps a contraction's sums inside the operator, where no hook rounds them.
            p = torch.tensor(p, dtype=torch.float64, device="cpu") if is_hooked else p
            return operators.evaluate(program, tensors, p, selection.in_use())
        return reference.run(program, tensors, p)[0]

    def clause_quantifier(self, work: ClauseQuantifier, operands: Values) -> Values:
        return work.in_two_stages(self, operands)

    def clause_fold(self, work: ClauseFold, operands: Values) -> Values:
        def apply(program: Program, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            return self.apply(program, tensors, 1.0, self._request)

        return [clause_fold.run(work, operands, apply)]

    def sharded_stage(self, work: ShardedStage, operands: Values) -> Values:
        (tensors, p), program = work.stage.apart(operands), work.stage.program
        request = selection.requested() if self._request is None else self._request
        everything: Sequence[Any] = tensors if type(p) is float else (*tensors, p)
        state_of = functools.partial(self.apply, with_state=True)
        if modes.is_eager() and modes.can_plan(everything):
            plan = planner.plan_for(program, tensors, p, request, self._strategy)
            state = strategies.follow(plan, self.apply, program, tensors, p, request, state_of)
        else:
            _, state = state_of(program, tensors, p, self._request)
        return [work.ranks.merged(state, program.reducer, p).to(program.outputs[0].dtype)]

    def own_call(self, call: OwnCall, operands: Values) -> Values:
        own, *tensors = operands
        pairs, operator = zip(tensors, call.axes, strict=True), own.operator
        aligned = [reference.aligned(*pair, len(call.variables)) for pair in pairs]
        truths, *others = [grid.contiguous() for grid in torch.broadcast_tensors(*aligned)]
        shape = [size for axis, size in enumerate(truths.shape) if axis not in call.reduced]
        if not call.reduced:
            result = operator(truths, *others)
        # An empty shard must still join the other ranks' exchange.
        elif truths.numel() == 0 and not isinstance(operator, Sharded):
            result = truths.sum(call.reduced) + call.empty
        else:
            result = operator(truths, dim=call.reduced, **({"mask": others[0]} if others else {}))
        if not isinstance(result, Tensor) or list(result.shape) != shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"{operator!r} must return a tensor of shape {tuple(shape)}, not {found}"
            )
        if call.reduced and isinstance(operator, Sharded):
            occupied = operator._occupied_rows(truths, call.reduced, others[0] if others else None)
            result = torch.where(occupied, result, call.empty)
        elif call.reduced and others:
            result = torch.where(others[0].any(call.reduced), result, call.empty)
        return [result.to(call.dtype)]
