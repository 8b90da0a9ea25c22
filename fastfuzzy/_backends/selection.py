"""Which back end serves a program on a device, and why another one cannot."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fastfuzzy._backends import native
from fastfuzzy._backends.cpu import CpuKernels
from fastfuzzy._backends.cuda import CudaKernels
from fastfuzzy._backends.interface import Kernels
from fastfuzzy._base import caches
from fastfuzzy._ir.program import MAX_AXES, TALLY, Program

NAMES = ("reference", "cpu", "cuda", "triton")
# A launch through CUDA C++ takes the host a third of the time of one through Triton.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_VARIABLE = "FASTFUZZY_BACKEND"
_ENCODED_VARIABLE = os.environ.encodekey(_VARIABLE)


class Backend(NamedTuple):
    name: str
    kernels: Kernels | None = None
    problem: str | None = None  # why it cannot run


REFERENCE = Backend("reference")


# As much of p as the choice of a back end depends on.
SERVED_P = "in the kernels' range"
UNSERVED_P = "outside the kernels' range"
UNREAD_P = "on a device, which reading it would wait for"


class _Request:
    def __init__(self, name: str) -> None:
        self.name = name


# Shared by all threads: autograd recomputes a checkpointed GPU segment on a thread of its own.
_requests: list[_Request] = []


def _load_cpu(device: torch.device) -> Kernels:
    if device.type != "cpu":
        raise RuntimeError("it takes CPU tensors. Move the tensor, or choose another back end")
    return CpuKernels()


def _load_cuda(device: torch.device) -> Kernels:
    module = native.import_module("_cuda", "the CUDA toolkit, with nvcc on PATH")
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError(_needs_gpu("an NVIDIA GPU"))
    index = torch.cuda.current_device() if device.index is None else device.index
    if problem := module.problem(index):
        raise RuntimeError(problem)
    return CudaKernels(module)


def _load_triton(device: torch.device) -> Kernels:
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
        if torch.cuda.get_device_capability(device) < (7, 0):
            raise RuntimeError("Triton needs compute capability 7.0. Choose the cuda back end")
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


@caches.memo
def load(name: str, device: torch.device) -> Backend:
    try:
        return Backend(name, _LOADERS[name](device))
    except RuntimeError as error:
        return Backend(name, problem=str(error))


def devices() -> list[torch.device]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]


def _checked(name: str) -> str:
    if name not in NAMES:
        raise ValueError(
            f"{name!r} is not a back end. use_backend and FASTFUZZY_BACKEND take {', '.join(NAMES)}"
        )
    return name


def in_use() -> str:
    """The name that the innermost `use_backend` gave, or "" outside any."""
    return _requests[-1].name if _requests else ""


def requested() -> str:
    """The name of the back end that the user asks for, or "" for the default."""
    if _requests:
        return _requests[-1].name
    # Every call asks, and `os.environ.get` raises and catches an error for a name that is not set.
    return os.environ[_VARIABLE] if _ENCODED_VARIABLE in os.environ._data else ""  # type: ignore[attr-defined]


@caches.memo
def resolve(request: str, device: torch.device) -> Backend:
    if request:
        backend = REFERENCE if _checked(request) == "reference" else load(request, device)
        if backend.problem:
            raise RuntimeError(
                f"The {request} back end cannot serve a tensor on {device}: {backend.problem}."
            )
        return backend
    reasons = []
    for name in _PREFERRED.get(device.type, ()):
        if (backend := load(name, device)).kernels:
            return backend
        reasons.append(f"{name}: {backend.problem}.")
    if device.type != "meta":
        reason = " ".join(reasons) or "It has kernels for CPUs and CUDA GPUs only."
        message = f"fastfuzzy uses its slower reference back end on {device}. {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return REFERENCE


def serving(request: str, device: torch.device, program: Program, p_kind: str) -> Backend:
    """The requested back end if it takes this program. Triton stands in for CUDA C++."""
    backend = resolve(request, device)
    widens = program.dtype == torch.float64 and any(
        spec.dtype.is_floating_point and spec.dtype != torch.float64 for spec in program.inputs
    )
    if (p_kind == UNSERVED_P and program.reads_p) or program.rank > MAX_AXES or widens:
        return REFERENCE
    differentiated = program.derivation and program.derivation.program
    if program.reducer.kind == TALLY and differentiated and differentiated.derivation:
        return REFERENCE  # the kernels have only its first gradient
    if backend.kernels and backend.kernels.accepts(program, p_kind == UNREAD_P):
        return backend
    if backend.name != "cuda":
        return REFERENCE
    if load("triton", device).kernels:
        return serving("triton", device, program, p_kind)
    _warn_of_missing_triton(device)
    return REFERENCE


@caches.memo
def _warn_of_missing_triton(device: torch.device) -> None:
    warnings.warn(
        f"fastfuzzy uses its slower reference back end on {device} for formulas, a learnt p and "
        f"higher derivatives. triton: {load('triton', device).problem}.",
        RuntimeWarning,
        stacklevel=2,
    )


@caches.memo
def range_check() -> Callable[[torch.Tensor], bool]:
    """Whether contiguous floats on the CPU lie in [0, 1]. With no kernels to tell, it says no."""
    try:
        return CpuKernels().in_unit_range
    except RuntimeError:
        return lambda _: False


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the operators of the whole process on one back end, inside a `with` block.

    `name` is "reference", "cpu", "cuda" or "triton". One that cannot run raises a RuntimeError.
    """
    # The compiler cannot follow an import. Its graph raises when it runs.
    if _checked(name) != "reference" and not torch.compiler.is_compiling():
        problems = [load(name, device).problem for device in devices()]
        if all(problems):
            reason = problems[0 if name == "cpu" else -1]
            raise RuntimeError(f"The {name} back end cannot run: {reason}.")
    request = _Request(name)
    _requests.append(request)
    try:
        yield
    finally:
        _requests.remove(request)
