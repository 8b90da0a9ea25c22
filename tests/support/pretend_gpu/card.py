"""The card's state: which memory is its own, and what the host has asked of it."""

import contextlib
import traceback
import warnings
from collections import Counter

import torch

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")

launches = Counter()  # by the name of the operation or the kernel
waits = []  # each one's cause, and the line that asked
allocated_bytes = 0  # by operations on its tensors
graph = None  # while one is being captured
sync_debug_mode = "default"
is_hidden = False  # then tensors show where they really are, and nothing is counted


@contextlib.contextmanager
def hidden():
    global is_hidden
    earlier, is_hidden = is_hidden, True
    try:
        yield
    finally:
        is_hidden = earlier


def real_device(tensor):
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.device.__get__(tensor)


def storage_of(tensor):
    """None for a tensor with no memory of its own, such as a sparse one."""
    with torch._C.DisableTorchFunction():
        tensor = torch.func.debug_unwrap(tensor)
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def place_of(tensor):
    """None for what torch's C++ made from nothing. That suits either side, and shows as the GPU's.

    The place is kept on the storage, which views and saved tensors share.
    """
    return getattr(storage_of(tensor), "place", None)


def placed(tensor, place):
    if (storage := storage_of(tensor)) is not None:
        storage.place = place
    return tensor


def holds(tensor):
    return not is_hidden and real_device(tensor) == HOST and place_of(tensor) != HOST


def wait(cause):
    if is_hidden:
        return
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    file, line = next(
        (file, line)
        for file, line in frames
        if "/torch/" not in file and "pretend_gpu/" not in file
    )
    waits.append(f"{cause} at {file}:{line}")
    if graph is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {waits[-1]}")
    if sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {waits[-1]}")
    if sync_debug_mode == "warn":
        warnings.warn(f"called a synchronizing CUDA operation: {waits[-1]}", stacklevel=1)
