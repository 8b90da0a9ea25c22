"""The back ends under test, each wrapped so that a test can prove that its kernels ran."""

import contextlib
import dataclasses
from collections import Counter
from pathlib import Path

import pytest
import torch

import fastfuzzy as ff
from fastfuzzy._backends import cpu, native, selection
from fastfuzzy._backends.cuda import CudaKernels
from fastfuzzy._base import caches
from fastfuzzy._plan import planner
from fastfuzzy._runtime import prepared
from fastfuzzy._runtime.recorder import UnrecordableError
from tests.support import interpreter

CPU_NAMES = ["cpu", "cpu-avx2", "cpu-portable"]  # the first has the widest instruction set
NAMES = ["reference", *CPU_NAMES, "triton", "cuda"]
SMALL_GRID = "fastfuzzy._backends.triton.tiling._SMALL_GRID"


class Backend:
    """Forwards to the real kernels, and counts their launches by the kind of program."""

    def __init__(self, name, device, kernels):
        self.name, self.device, self.calls = name, device, Counter()
        self.programs = []  # of each launch
        self.panel_widths = []  # of each launch on panels
        self.replays, self.replays_tapes = 0, True
        self.stand_in = None  # on a GPU, Triton takes what CUDA C++ does not
        self._kernels = kernels

    def accepts(self, program, p_on_device):
        return self._kernels.accepts(program, p_on_device)

    def prepare(self, job):
        launch = self._kernels.prepare(job)

        def counted(tensors, p):
            self.count(job.program)
            launch(tensors, p)

        return counted

    def count(self, program):
        forward = "reduction" if program.reducer.has_state else "map"
        is_gradient = program.derivation or program.outputs[0].gradient_of is not None
        self.calls["gradient" if is_gradient else forward] += 1
        self.programs.append(program)

    def new_tape(self):
        if not self.replays_tapes:
            raise UnrecordableError
        return CountedTape(self._kernels.new_tape(), self)

    def __getattr__(self, name):
        """It has the methods for clauses and for panels only if its kernels do."""
        if name not in ("takes_clauses", "reduce_clauses", "clause_gradient", "prepare_panels"):
            raise AttributeError(name)
        method = getattr(self._kernels, name)
        if name == "prepare_panels":
            return self._prepare_panels

        def counted(*arguments):
            self.calls["clauses"] += 1
            return method(*arguments)

        return method if name == "takes_clauses" else counted

    def _prepare_panels(self, work):
        start = self._kernels.prepare_panels(work)

        def counted(*arguments):
            self.count(dataclasses.replace(work.program, reducer=work.reducer))
            self.panel_widths.append(work.width)
            start(*arguments)

        return counted

    @property
    def interpreted(self):
        """Whether it is a GPU back end running on the CPU, where large inputs take minutes."""
        return self.name in ("triton", "cuda") and self.device.type == "cpu"

    def tensor(self, values, dtype=torch.float32, requires_grad=True):
        tensor = torch.as_tensor(values, dtype=dtype).detach().to(self.device, copy=True)
        return tensor.requires_grad_(requires_grad and tensor.is_floating_point())


class CountedTape:
    def __init__(self, tape, backend):
        self._tape, self._backend, self._programs = tape, backend, []
        self.native, self.constant = tape.native, tape.constant

    def launch(self, job, *arguments):
        self._programs.append(job.program)
        self._tape.launch(job, *arguments)

    def sequel(self):
        return CountedTape(self._tape.sequel(), self._backend)

    def bind(self, *arguments):
        def counted(*tensors):
            self._backend.replays += 1
            for program in self._programs:
                self._backend.count(program)
            return replay(*tensors)

        replay = self._tape.bind(*arguments)
        return replay and counted


class ShimKernels(CudaKernels):
    """The CUDA kernels built against cuda_shim/, which run on CPU tensors."""

    queue = (0, 0)  # device and stream

    def _queue(self, device):
        return self.queue


_preferred_modules = set()


def prefer_modules_in(folder):
    ff.__path__.insert(0, folder)
    _preferred_modules.update(path.stem for path in Path(folder).glob("*.so"))
    for name in _preferred_modules:
        assert Path(native.import_module(name, "").__file__).parent == Path(folder)


def _load(label):
    name, _, instruction_set = label.partition("-")
    if name == "cuda" and "_cuda" in _preferred_modules:
        return Backend(name, torch.device("cpu"), ShimKernels(native.import_module("_cuda", "")))
    on_gpu = name in ("triton", "cuda") and torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    if name == "reference":
        return Backend(name, device, None)
    if name == "cuda" and not on_gpu:
        pytest.skip("the cuda back end needs an NVIDIA GPU")
    if name == "triton":
        pytest.importorskip("triton")
    _, kernels, problem = selection.load(name, device)
    assert kernels, problem
    if instruction_set:
        if instruction_set not in cpu.instruction_sets()[1:]:
            pytest.skip(f"{instruction_set} is missing here, or is what `cpu` runs")
        kernels = cpu.CpuKernels(instruction_set)
    backend = Backend(name, device, kernels)
    backend.replays_tapes = instruction_set != "portable"  # so that each test takes both ways
    return backend


def forget_choices():
    """All that holds a back end's kernels. Programs and compiled code stay, to save time."""
    for cache in (selection.resolve, planner.plan, prepared.prepare):
        cache.cache_clear()
    caches.clear_tables()


@contextlib.contextmanager
def running_on(label):
    backend, load = _load(label), selection.load
    if backend.name == "cuda" and not backend.interpreted:
        backend.stand_in = _load("triton")
    counting = {
        each.name: selection.Backend(each.name, each)
        for each in (backend, backend.stand_in)
        if each
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "load", lambda name, on: counting.get(name) or load(name, on))
        if backend.name == "triton" and backend.interpreted:
            interpreter.speed_up(patch)
            patch.setattr(SMALL_GRID, 2**13)  # it pays dearly for idle lanes
        forget_choices()
        try:
            with ff.use_backend(backend.name):
                yield backend
        finally:
            forget_choices()
