"""Under anomaly detection, holds a model to the user's word that it treats each row apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastfuzzy._ltn.calls.call import name_of
from fastfuzzy._ltn.calls.reach import Reach, undone

# As a share of the largest value. Batches of other sizes take other kernels, which round apart.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
_LEAST_SCALE = 1e-2  # a smaller result may be what is left of larger terms, with their rounding


def check(
    model: nn.Module, reach: Reach, calls: Sequence[Sequence[Tensor]], options: dict[str, Any]
) -> None:
    """Each call is given as all its rows, which must give the same in other company.

    Dropout and batch norm are put in `eval()` for this. What is still random is not judged.
    """
    rows = [torch.cat(column) for column in zip(*calls, strict=True)]
    count, device = len(rows[0]), rows[0].device
    if count < 2 or reach.always_uses_batch_statistics:
        return
    later_half = torch.arange(count - 1, count // 2 - 1, -1, device=device)
    chosen = later_half.expand(2) if len(later_half) == 1 else later_half
    in_eval = [(vars(module), ("training",), False) for module in reach.modules]
    others = [] if device.type == "cpu" else [device]
    with torch.no_grad(), undone(in_eval), torch.random.fork_rng(others, device_type=device.type):
        states = _random_states(device)
        apart = [_output(model, [each.clone() for each in call], options) for call in calls]
        expected = torch.cat(apart)
        comparisons = [(_output(model, [each[chosen] for each in rows], options), expected[chosen])]
        if len(calls) > 1:
            comparisons.append((_output(model, rows, options), expected))
        if not all(map(torch.equal, states, _random_states(device))):
            return
    is_half = expected.itemsize <= 2 or torch.is_autocast_enabled(device.type)
    scale = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    allowed = max(scale, _LEAST_SCALE) * (_HALF_TOLERANCE if is_half else _TOLERANCE)
    for found, wanted in comparisons:
        if found.shape != wanted.shape:
            difference = "its shape"
        elif found.double().allclose(wanted.double(), rtol=0, atol=allowed, equal_nan=True):
            continue
        else:
            difference = f"by {float((found.double() - wanted.double()).abs().max()):.3g}"
        raise RuntimeError(
            f"rowwise=True does not hold for {name_of(model)}: its result for a row changed "
            f"{difference} with the other rows of the batch. Use patch_ltn() without it"
        )


def _output(model: nn.Module, rows: list[Tensor], options: dict[str, Any]) -> Tensor:
    output = model(*rows, **options)
    if output.numel() % len(rows[0]):
        raise RuntimeError(
            f"rowwise=True does not hold for {name_of(model)}: for {len(rows[0])} rows it gave the "
            f"shape {tuple(output.shape)}. Use patch_ltn() without it"
        )
    return output.reshape(len(rows[0]), output.numel() // len(rows[0]))


def _random_states(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state()]
    return [torch.get_rng_state(), *on_device]
