"""Both GPU back ends, up to the point of the launch. The CPU then supplies the values."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastfuzzy._backends import blocks
from fastfuzzy._backends.cpu import CpuKernels
from fastfuzzy._backends.cuda import CudaKernels
from fastfuzzy._backends.triton.launch import TritonKernels
from tests.support.pretend_gpu import card
from tests.support.pretend_gpu.operations import tensors_in

_CPU_KERNELS = CpuKernels()
compiled = set()  # a name for each Triton kernel that a card would have compiled


def _in_place_of_compiling(function, key, *_):
    """With no kernel to keep, Triton asks again at each launch."""
    compiled.add(f"{function.__name__} {key}")
    card.launches[function.__name__] += 1


class _CudaModule:
    """Takes what the compiled module takes."""

    runtime_version = "of the pretend GPU"

    def problem(self, index):
        return "" if range(1)[index] == 0 else "no such device"

    def Grid(self, *fields):
        return fields

    def __getattr__(self, name):
        if not name.startswith(("pmean_", "connective_")):
            raise AttributeError(name)
        return lambda *_: card.launches.update([name])


def _supply_values(compute, tensors, p):
    """Now, and at each replay of a graph that is being captured."""

    def unseen(tensors, p):
        with card.hidden(), torch._C._DisableTorchDispatch():
            compute(tensors, p)

    places = map(card.place_of, tensors_in(tensors, p))
    assert card.HOST not in places, "a kernel got the host's memory"
    if card.graph is not None:
        with card.hidden():
            card.graph.add_kernel(unseen, tensors, p)
    unseen(tensors, p)


def _with_the_cpus_clauses(name):
    """Both of the pair are replaced, since each back end has a state of its own."""
    start, on_the_cpu = getattr(TritonKernels, name), getattr(_CPU_KERNELS, name)

    def launch(kernels, job, *operands):
        def compute(tensors, p):
            found = tensors_in(on_the_cpu(job, *tensors[: len(operands)]))
            for target, values in zip(tensors[len(operands) :], found, strict=True):
                target.copy_(values)

        results = start(kernels, job, *operands)
        _supply_values(compute, [*operands, *tensors_in(results)], job.p)
        return results

    return launch


def _with_values(prepare):
    def prepare_both(kernels, job):
        start = prepare(kernels, job)
        on_the_host = job._replace(device=card.HOST)
        by_number, by_tensor = _CPU_KERNELS.prepare(on_the_host), blocks.prepare(on_the_host)

        def compute(tensors, p):
            (by_number if isinstance(p, float) else by_tensor)(tensors, p)

        def launch(tensors, p):
            start(tensors, p)
            _supply_values(compute, tensors, p)

        return launch

    return prepare_both


def install():
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction._do_compile = _in_place_of_compiling
    sys.modules["fastfuzzy._cuda"] = _CudaModule()
    for kernels in (TritonKernels, CudaKernels):
        kernels.prepare = _with_values(kernels.prepare)
    for name in ("reduce_clauses", "clause_gradient"):
        setattr(TritonKernels, name, _with_the_cpus_clauses(name))
