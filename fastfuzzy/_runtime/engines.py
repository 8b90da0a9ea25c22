"""What a trail stands on, and the engine that computes at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastfuzzy._base.modes import signature
from fastfuzzy._compile.instructions import ClauseQuantifier, Lengths, Values
from fastfuzzy._ir.program import Program
from fastfuzzy._logic.windows import Window
from fastfuzzy._plan import planner
from fastfuzzy._runtime.clause_kernel import Kernel, NoClauseKernelError, kernel_for
from fastfuzzy._runtime.machines import OnTensors, row_numbers
from fastfuzzy._runtime.prepared import Prepared, exponent_kind, on_the_host, prepare


class Engine(Protocol):
    """A machine's primitives, with launches in the place of stages, and what backward takes."""

    request: str  # the back end
    strategy: str | None

    def view(self, tensor: Any, window: Window, lengths: Lengths) -> Any: ...
    def constant(self, numbers: Any, dtype: torch.dtype) -> Any: ...
    def count(self, extent: Any) -> Any: ...
    def mask(self, tuples: Any, extents: Values) -> Any: ...
    def convert(self, tensor: Any, dtype: torch.dtype) -> Any: ...
    def take(self, table: Any, indices: Values) -> Any: ...
    def join(self, pieces: Values, rank: int) -> Any: ...
    def split(self, tensor: Any, lengths: Sequence[int]) -> Values: ...
    def compute(self, function: Callable[..., Values], operands: Values) -> Values: ...
    def verify(self, tensors: Values) -> None: ...

    def exponent(self, p: Any) -> float | Tensor: ...
    def prepare(self, program: Program, tensors: Values, p: Any) -> Prepared: ...
    def launch(
        self, prepared: Prepared, tensors: Values, p: Any, totals: Values | None = None
    ) -> Values: ...
    def lists_its_mask(self, plan: planner.Plan, program: Program, tensors: Values) -> bool: ...
    def clause_kernel(self, work: ClauseQuantifier, operands: Values) -> Kernel | None: ...

    def compute_apart(
        self, function: Callable[..., Values], operands: Values, learnt: Values
    ) -> tuple[Values, Values]:
        """New leaves for those that are learnt, and the results in a graph over them."""

    def outline(self, tensor: Any) -> Any:
        """What `zeros` and `scatter` need to know of it. It holds no memory."""

    def zeros(self, outline: Any) -> Any: ...
    def add_to(self, total: Any, share: Any) -> None: ...

    def scatter(self, outline: Any, indices: Values, shares: Any) -> Any:
        """The gradient of `take`."""

    def unjoin(self, tensor: Any, lengths: Sequence[int | None]) -> Values:
        """The pieces that were joined. None is one that lacked the first dimension."""


class _Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Immediate(OnTensors):
    def __init__(self, device: torch.device, request: str, strategy: str | None) -> None:
        self.device, self.request, self.strategy = device, request, strategy

    def exponent(self, p: Any) -> float | Tensor:
        return on_the_host(p)

    def prepare(self, program: Program, tensors: Values, p: Any) -> Prepared:
        return prepare(program, signature(tensors), exponent_kind(on_the_host(p)), self.request)

    def launch(
        self, prepared: Prepared, tensors: Values, p: Any, totals: Values | None = None
    ) -> Values:
        if totals is not None:
            return prepared.run_adding(tensors, on_the_host(p), totals)
        return prepared.run(tensors, on_the_host(p))

    def lists_its_mask(self, plan: planner.Plan, program: Program, tensors: Values) -> bool:
        return not self.strategy and planner.on_its_mask(plan, program, tensors) is not None

    def clause_kernel(self, work: ClauseQuantifier, operands: Values) -> Kernel | None:
        try:
            return kernel_for(work, operands, self.request, self.device)
        except NoClauseKernelError:
            return None

    def compute_apart(
        self, function: Callable[..., Values], operands: Values, learnt: Values
    ) -> tuple[Values, Values]:
        leaves = {id(each): each.detach().requires_grad_() for each in learnt}
        given = [
            leaves.get(id(each), each.detach()) if isinstance(each, Tensor) else each
            for each in operands
        ]
        with torch.enable_grad():
            return [*leaves.values()], function(*given)

    def outline(self, tensor: Tensor) -> _Outline:
        return _Outline(tensor.shape, tensor.dtype)

    def zeros(self, outline: _Outline) -> Tensor:
        return torch.zeros(outline.shape, dtype=outline.dtype, device=self.device)

    def add_to(self, total: Tensor, share: Tensor) -> None:
        total.add_(share)

    def scatter(self, outline: _Outline, indices: Values, shares: Tensor) -> Tensor:
        total = self.zeros(outline)
        if not total.numel():
            return total
        shares = shares.reshape(-1, *total.shape[len(indices) :])
        # Each is the one that gives the same bits each time.
        if total.is_cpu:
            rows = total.flatten(0, len(indices) - 1)
            rows.index_add_(0, row_numbers(total.shape, indices), shares)
            return total
        return total.index_put_(tuple([i.reshape(-1) for i in indices]), shares, accumulate=True)

    def unjoin(self, tensor: Tensor, lengths: Sequence[int | None]) -> Values:
        if not any(lengths):
            return tensor.unbind()
        pieces = tensor.split([length or 1 for length in lengths])
        return [piece if n else piece[0] for piece, n in zip(pieces, lengths, strict=True)]
