"""Finds the three gradient pitfalls of fuzzy operators on the user's own truth values."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _checks
from fastfuzzy._formula import evaluate
from fastfuzzy._formula.api import Formula
from fastfuzzy._logic import connectives, labels
from fastfuzzy._logic.aggregators import PRODUCT
from fastfuzzy._logic.form import flatten
from fastfuzzy._runtime import executor

# An output whose gradient entries add up to less than this teaches nothing.
_DEAD = 1e-6
_VANISHING_SHARE = 0.25
_EXPLODING = 1e3
_PROBES = 32
# So many products in a row are deep, and an entry so much smaller than the largest has faded.
_DEEP, _FADED = 8, 1e-9
_MULTIPLYING = (connectives.AND, connectives.OR, connectives.REICHENBACH, connectives.EQUIV)

_ADVICE = {
    "vanishing": (
        "Vanishing: {dead:.0%} of the outputs pass no gradient back. Use stable=True, the product "
        "connectives in place of Łukasiewicz, Gödel or Goguen ones, or fewer conjuncts. For a long "
        "product, minimise a formula's -log_value."
    ),
    "vanishing_with_depth": (
        "Vanishing with depth: the rule multiplies {depth} in a row, and its gradient's entries "
        "run from {smallest:.1g} to {largest:.1g}. {remedy}"
    ),
    "single_passing": (
        "Single-passing: about {effective:.3g} of the inputs behind each output learn at a time. "
        "Use a p-mean or a product in place of min and max, or lower p."
    ),
    "exploding": (
        "Exploding: a gradient entry reaches {largest:.3g}. Use stable=True, keep p at 1 or more, "
        "and prefer Reichenbach's implication to Goguen's."
    ),
}
_IF_SHIFTED = (
    "Each shift puts a floor under what lies below it. Use the logic 'probability', with AggregSum "
    "or AggregProbSum for 'exists', and minimise -log_value."
)
_IF_UNSHIFTED = "Minimise -log_value in place of the loss."


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    vanishing: bool
    single_passing: bool
    exploding: bool
    no_gradient_share: float  # of the input values
    effective_individuals: float  # that share one output's gradient: the median over the outputs
    largest_gradient: float  # in magnitude; NaN if any entry is
    advice: str

    def __repr__(self) -> str:
        return (
            f"inputs with no gradient:  {self.no_gradient_share:.0%}\n"
            f"effective individuals:    {self.effective_individuals:.3g}\n"
            f"largest gradient:         {self.largest_gradient:.3g}\n{self.advice}"
        )


def diagnose(op: Callable[..., Any] | Formula, *inputs: Any) -> Diagnosis:
    """Differentiates `op(*inputs)` on copies, and reports how the gradient is spread.

    Inputs are truth values: tensors, formulas, numbers or lists. Bool tensors pass through, as
    masks. A formula in place of `op` is differentiated by its atoms, and takes no inputs.
    """
    if isinstance(op, Formula) and inputs:
        raise TypeError("a formula has its own atoms, so diagnose takes no inputs beside it")
    if not isinstance(op, Formula) and not callable(op):
        raise TypeError(f"op must be an operator, a formula or a callable, not {type(op).__name__}")
    formula = op if isinstance(op, Formula) else None
    anomalies_off = torch.autograd.set_detect_anomaly(False)
    with anomalies_off, torch.inference_mode(False), torch.enable_grad():
        if isinstance(op, Formula):
            op, arguments = _as_function(op)
        else:
            arguments = [_copy(value) for value in inputs]
        leaves = [argument for argument in arguments if argument.requires_grad]
        if not sum(leaf.numel() for leaf in leaves):
            raise ValueError("diagnose needs at least one truth value")
        output = _call(op, arguments)
        gradient, mass, effective = _measure(output, leaves)

        live = ~(mass < _DEAD)
        typical = effective[live].median().item() if live.any() else 0.0
        # A row whose mask is empty gives NaN, and has nothing to learn.
        rows = max(1, int((live | ~output.isnan().flatten().cpu()).sum()))
        single_passing = _is_few(typical, max(len(leaves), gradient.numel() / rows))
        if single_passing:
            used = _inputs_used(op, arguments, gradient)
            single_passing = _is_few(typical, max(len(leaves), used / rows))

    largest = gradient.abs().max().item()
    dead = 1 - int(live.sum()) / (rows if live.numel() > 1 else 1)
    flags = {
        "vanishing": dead > _VANISHING_SHARE,
        "single_passing": single_passing,
        # A broadcast input's entry adds up many outputs, so one output must be that steep too.
        "exploding": not math.isfinite(largest) or min(largest, mass.max().item()) > _EXPLODING,
    }
    topics = [name for name, raised in flags.items() if raised]
    figures: dict[str, Any] = {"dead": dead, "effective": typical, "largest": largest}
    if formula is not None and (deep := _depth_figures(formula, gradient, flags["vanishing"])):
        topics = ["vanishing_with_depth", *[name for name in topics if name != "vanishing"]]
        flags["vanishing"] = True
        figures.update(deep)
    advice = "\n".join(_ADVICE[name] for name in topics)
    return Diagnosis(
        **flags,
        no_gradient_share=(gradient == 0).double().mean().item(),
        effective_individuals=typical,
        largest_gradient=largest,
        advice=advice.format(**figures) or "No pitfall found.",
    )


def _depth_figures(formula: Formula, gradient: Tensor, is_dead: bool) -> dict[str, Any]:
    """For the advice, if the formula is deep and much of its gradient has faded."""
    depths: list[float] = []
    shifts: list[bool] = []
    for label, children, _, _ in flatten(formula._bound.node):
        own, is_shifted = 0.0, False
        if isinstance(label, labels.Connected) and label.kind in _MULTIPLYING:
            own, is_shifted = 1, any(label.parameters)
        elif isinstance(label, labels.Quantified):
            is_a_product = label.aggregator is not None and label.aggregator.reducer == PRODUCT
            is_a_tally = (
                label.counting is not None and label.counting.conjunction == connectives.AND
            )
            own, children = math.inf if is_a_product or is_a_tally else 0, children[:1]
        depths.append(own + max([0.0, *[depths[child] for child in children]]))
        shifts.append(is_shifted or any(shifts[child] for child in children))
    sizes = gradient.abs()[gradient != 0]
    faded = (sizes < _FADED * sizes.max()).double().mean().item() if sizes.numel() else 0.0
    if depths[-1] < _DEEP or not (is_dead or faded > _VANISHING_SHARE):
        return {}
    return {
        "depth": "all its groundings" if math.isinf(depths[-1]) else f"{depths[-1]:.0f} truths",
        "smallest": sizes.min().item() if sizes.numel() else 0.0,
        "remedy": _IF_SHIFTED if shifts[-1] else _IF_UNSHIFTED,
    }


def _as_function(formula: Formula) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """Of copies of its atoms' tensors. If some are being learnt, the others are data."""
    task = evaluate.task_of(formula._bound)
    any_is_learnt = any(tensor.requires_grad for tensor in task.tensors)

    def copy(tensor: Tensor) -> Tensor:
        is_varied = tensor.requires_grad if any_is_learnt else tensor.is_floating_point()
        return tensor.detach().clone().requires_grad_(is_varied)

    def value(*tensors: Tensor) -> Tensor:
        return executor.evaluate(*task._replace(tensors=tensors))[0][0]

    return value, [copy(tensor) for tensor in task.tensors]


def _call(op: Callable[..., Any], arguments: list[Tensor]) -> Tensor:
    output = op(*[argument.clone() for argument in arguments])
    output = getattr(output, "value", output)  # a formula or an LTNObject
    if not isinstance(output, Tensor) or not output.numel():
        raise TypeError(f"op must return a tensor of one or more values, not {output!r}")
    return output


def _is_few(effective: float, fan_in: float) -> bool:
    # Of two operands one may rightly dominate, so only a gradient that skips the other counts.
    few = 1 + 1e-6 if fan_in <= 2 else min(fan_in / 2, max(2, fan_in / 100))
    return fan_in >= 2 and 0 < effective <= few


def _inputs_used(op: Callable[..., Any], arguments: list[Tensor], gradient: Tensor) -> int:
    """How many input values `op` reads, since a mask or a diagonal is no pitfall.

    On nearly equal values even a large p reaches all that it reads. Their order is reversed, so a
    min or a max gives itself away by dropping an input that it used before.
    """
    even = [
        (0.505 - a.detach() / 100).requires_grad_() if a.requires_grad else a for a in arguments
    ]
    output = _call(op, even)
    leaves = [argument for argument in even if argument.requires_grad]
    reached = _flat_gradient(output, leaves, torch.ones_like(output)) != 0
    return int(reached.sum()) if reached[gradient != 0].all() else gradient.numel()


def _copy(value: Any) -> Tensor:
    if hasattr(value, "free_vars"):
        raise TypeError(
            f"each input must be a tensor of truth values, not {type(value).__name__}: pass its "
            "`.value`, to an operator such as a Connective's `connective_op`"
        )
    tensor = torch.as_tensor(value.value if isinstance(value, Formula) else value).detach().clone()
    if tensor.dtype == torch.bool:
        return tensor
    tensor = _checks.truth_tensor(tensor, "each input")
    _checks.in_unit_range(tensor, "truth values")
    return tensor.requires_grad_()


def _flat_gradient(output: Tensor, leaves: list[Tensor], weights: Tensor) -> Tensor:
    if not output.requires_grad:
        parts = tuple(torch.zeros_like(leaf) for leaf in leaves)
    else:
        parts = torch.autograd.grad(
            output,
            leaves,
            weights,
            retain_graph=True,
            create_graph=weights.requires_grad,
            materialize_grads=True,
        )
    return torch.cat([part.flatten().cpu().double() for part in parts])


def _measure(output: Tensor, leaves: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of the outputs' sum, and for each output's own gradient g its mass, sum |g|, and
    its effective number of entries, (sum |g|)^2 / sum g^2."""
    gradient = _flat_gradient(output, leaves, torch.ones_like(output))
    mass, squares = gradient.abs().sum(), gradient.square().sum()
    if output.numel() > 1 and mass > 0 and mass.isfinite():
        try:
            return gradient, *_per_output(output, leaves)
        except RuntimeError:  # a Function with no double backward: take the average output
            mass, squares = mass / output.numel(), squares / output.numel()
    return gradient, mass.reshape(1), (mass**2 / squares).reshape(1)


def _per_output(output: Tensor, leaves: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Differentiating the gradient by the outputs' weights multiplies the Jacobian by a vector."""
    weights = torch.ones_like(output, requires_grad=True)
    gradient = _flat_gradient(output, leaves, weights)

    def jacobian_times(vector: Tensor) -> Tensor:
        return torch.autograd.grad(gradient, weights, vector, retain_graph=True)[0].cpu().double()

    # With random signs the mean square is sum g^2, exactly so where only one entry is not zero.
    generator = torch.Generator().manual_seed(0)
    squares = torch.zeros(output.shape, dtype=torch.float64)
    for _ in range(_PROBES):
        signs = torch.randint(2, gradient.shape, generator=generator) * 2.0 - 1
        squares += jacobian_times(signs.double()).square() / _PROBES
    # An input's sign may differ between outputs; the mass is never less than the norm.
    mass = jacobian_times(gradient.detach().sign()).abs().maximum(squares.sqrt())
    return mass.flatten(), (mass**2 / squares).flatten()
