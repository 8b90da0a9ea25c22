"""Which back end serves a device, and why another one cannot."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fastfuzzy._backends import native
from fastfuzzy._backends.interface import FormulaKernels, Kernels

NAMES = ("reference", "cpu", "cuda", "triton")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}

_VARIABLE = "FASTFUZZY_BACKEND"
# os.environ raises and catches a KeyError for an unset name, which is slow on every call.
_ENVIRONMENT, _ENCODED_VARIABLE = vars(os.environ)["_data"], os.environ.encodekey(_VARIABLE)


class _Request:
    def __init__(self, name: str) -> None:
        self.name = name


# Shared by all threads: autograd recomputes a checkpointed GPU segment on a thread of its own.
_requests: list[_Request] = []


def _load_cpu(device: torch.device) -> Any:
    if device.type != "cpu":
        raise RuntimeError("it takes CPU tensors. Move the tensor, or choose another back end")
    return native.CpuKernels(native.import_module("_cpu", "GCC or Clang"))


def _load_cuda(device: torch.device) -> Any:
    module = native.import_module("_cuda", "the CUDA toolkit, with nvcc on PATH")
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError(_needs_gpu("an NVIDIA GPU"))
    if problem := module.problem(device.index):
        raise RuntimeError(problem)
    return native.CudaKernels(module)


def _load_triton(device: torch.device) -> Any:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise RuntimeError(f"Triton does not import ({error}). Run `pip install triton`") from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        raise RuntimeError(f"Triton {triton.__version__} is too old. Install 3.6 or later")
    interpreted = triton.knobs.runtime.interpret
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        hint = "With TRITON_INTERPRET=1 set it takes CPU tensors, slowly"
        raise RuntimeError(f"{_needs_gpu('a GPU')}. {hint}")
    if not interpreted:
        if torch.cuda.get_device_capability(device) < (8, 0):
            raise RuntimeError("Triton needs compute capability 8.0. Choose the cuda back end")
        try:
            triton.runtime.driver.active.get_current_target()
        except Exception as error:  # it compiles a stub here, which can fail in many ways
            hint = "It needs the GPU driver, a C compiler and the Python headers"
            raise RuntimeError(f"Triton does not start ({error}). {hint}") from None
    return importlib.import_module("fastfuzzy._backends.triton.launch").TritonKernels()


def _needs_gpu(what: str) -> str:
    if torch.cuda.is_available():
        return f"it takes tensors on {what}. Move the tensor, or choose another back end"
    if torch.version.cuda is None:
        return f"it needs {what}, and this torch is a CPU build. Install a CUDA build of torch"
    return f"it needs {what}, and torch finds none. Check the driver with nvidia-smi"


_LOADERS = {"cpu": _load_cpu, "cuda": _load_cuda, "triton": _load_triton}


@functools.cache
def load(name: str, device: torch.device) -> Any:
    """The named back end's kernels for a device, or a string that says why there are none."""
    try:
        return _LOADERS[name](device)
    except RuntimeError as error:
        return str(error)


def devices() -> list[torch.device]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]


def default_name(device: torch.device) -> str:
    working = (n for n in _PREFERRED.get(device.type, ()) if not isinstance(load(n, device), str))
    return next(working, "reference")


@functools.cache
def _resolve(requested: str | None, device: torch.device) -> tuple[str, Any]:
    name = _checked(requested) if requested else default_name(device)
    if name == "reference":
        if not requested and device.type in _PREFERRED:
            reasons = " ".join(f"{n}: {load(n, device)}." for n in _PREFERRED[device.type])
            message = f"fastfuzzy uses its slower reference back end on {device}. {reasons}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return name, None
    kernels = load(name, device)
    if isinstance(kernels, str):
        raise RuntimeError(f"The {name} back end cannot serve a tensor on {device}: {kernels}.")
    return name, kernels


def _checked(name: str) -> str:
    if name not in NAMES:
        raise ValueError(
            f"{name!r} is not a back end. use_backend and FASTFUZZY_BACKEND take {', '.join(NAMES)}"
        )
    return name


def resolve(device: torch.device) -> tuple[str, Kernels | None]:
    """The back end's name and its kernels. The reference has none."""
    for request in _requests[-1:]:
        return _resolve(request.name, device)
    return _resolve(os.environ[_VARIABLE] if _ENCODED_VARIABLE in _ENVIRONMENT else None, device)


def formula_kernels(device: torch.device) -> tuple[str, FormulaKernels | None]:
    """As `resolve`, for formulas. CUDA C++ cannot take a new body at run time, but Triton can."""
    name = resolve(device)[0]
    name = "triton" if name == "cuda" else name
    kernels = "" if name == "reference" else load(name, device)
    return ("reference", None) if isinstance(kernels, str) else (name, kernels)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the operators of the whole process on one back end, inside a `with` block.

    `name` is "reference", "cpu", "cuda" or "triton". One that cannot run raises a RuntimeError.
    """
    # The compiler traces the reference whatever is chosen, and cannot follow an import.
    if _checked(name) != "reference" and not torch.compiler.is_compiling():
        outcomes = [load(name, device) for device in devices()]
        if all(isinstance(outcome, str) for outcome in outcomes):
            reason = outcomes[0 if name == "cpu" else -1]
            raise RuntimeError(f"The {name} back end cannot run: {reason}.")
    request = _Request(name)
    _requests.append(request)
    try:
        yield
    finally:
        _requests.remove(request)
