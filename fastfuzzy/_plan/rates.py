"""How long a device takes for each kind of work, forward plus backward. It only ranks plans."""

from typing import NamedTuple

import torch

from fastfuzzy._base import caches


class Rates(NamedTuple):
    """Seconds for each."""

    call: float  # of a streamed quantifier
    streamed_step: float  # at one grounding
    part: float  # of a contraction
    part_step: float  # the fixed cost of one of its steps
    fused_step: float  # of a part, at one point
    stored_value: float
    multiply_add: float  # in a matrix product


# Fitted to two AVX-512 cores.
_CPU = {
    torch.float32: Rates(1e-4, 1.0e-10, 1e-4, 0, 1.5e-10, 1e-9, 4e-11),
    torch.float64: Rates(1e-4, 2.5e-10, 1e-4, 0, 3e-10, 2e-9, 8e-11),
}

# Nothing below is measured: it comes from data sheets, and from the kernels' instruction counts.
_HERTZ, _TORCH_OPERATION = 1.5e9, 3e-5
_INSTRUCTIONS_PER_STEP, _PASSES = 12, 3
# For each multiprocessor. All other cards have 2 float64 lanes, and slower memory.
_FLOAT64_LANES = {(7, 0): 32, (8, 0): 32, (9, 0): 64, (10, 0): 64}
_FAST_MEMORY, _SLOW_MEMORY = 20e9, 8e9  # bytes a second


def of_gpu(capability: tuple[int, int], multiprocessors: int, dtype: torch.dtype) -> Rates:
    """A contraction's parts are torch operations here, so that each step is a pass of its own."""
    float64_lanes = _FLOAT64_LANES.get(capability, 2)
    lanes = float64_lanes if dtype == torch.float64 else 64 if capability < (8, 6) else 128
    operation = 1 / (multiprocessors * lanes * _HERTZ)
    bandwidth = multiprocessors * (_FAST_MEMORY if capability in _FLOAT64_LANES else _SLOW_MEMORY)
    value = _PASSES * dtype.itemsize / bandwidth
    return Rates(
        call=10 * _TORCH_OPERATION,
        streamed_step=_INSTRUCTIONS_PER_STEP * operation,
        part=_TORCH_OPERATION,
        part_step=_TORCH_OPERATION,
        fused_step=2 * value,
        stored_value=value,
        multiply_add=_PASSES * operation,
    )


@caches.memo
def of(device: torch.device, dtype: torch.dtype) -> Rates:
    if device.type != "cuda":
        return _CPU[dtype]
    card = torch.cuda.get_device_properties(device)
    return of_gpu((card.major, card.minor), card.multi_processor_count, dtype)
