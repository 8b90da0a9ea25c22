"""Cuts a long program into *sections*, each of which is short enough for one kernel.

A value that a later section reads is stored, on the whole grid, in a *spare* tensor. Sections that
have the same steps share their kernel, so a long chain compiles no more kernels than a short one.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastfuzzy._backends.interface import Job, Launch, Operand
from fastfuzzy._backends.triton import dense_launch
from fastfuzzy._base import caches
from fastfuzzy._ir.conditions import inlined
from fastfuzzy._ir.program import Input, Output, Program, Reducer, Step, Value

_MOST_OPERANDS, _MOST_STEPS = 40, 96  # of a section
# The spares may hold this many values, or else a few times those of the job's own tensors.
MOST_SPARE_VALUES, _MOST_GROWTH = 2**28, 2
_ALIGNMENT = 4  # of each spare, in values
_SIDES = ("not", "sigmoid")  # of an atom, which are quicker to compute again than to store


class _Section(NamedTuple):
    program: Program  # its inputs are the whole program's, and then all the spares
    outputs: list[int]  # the numbers of the whole program's, which come first
    spares: list[int]  # that its other outputs fill


class _Cut(NamedTuple):
    sections: list[_Section]
    spares: int


class _Cutter:
    def __init__(self, program: Program) -> None:
        self._program, self._steps = program, program.steps
        self._results = {output.value for output in program.outputs}
        # The step without arguments that a value comes from, if each reader computes it anew.
        self._leaves: dict[Value, Value] = {}
        self._last_readers: dict[Value, Value] = {}
        for value, (op, arguments, _) in enumerate(program.steps):
            if not arguments:
                self._leaves[value] = value
            elif op in _SIDES and not program.steps[arguments[0]].arguments:
                self._leaves[value] = arguments[0]
            self._last_readers.update(dict.fromkeys(arguments, value))

    def _is_read_after(self, value: Value, last: Value) -> bool:
        return value not in self._leaves and self._last_readers.get(value, 0) > last

    def _fits(self, run: list[Value]) -> bool:
        read = {self._leaves.get(a, a) for value in run for a in self._steps[value].arguments}
        stored = [v for v in run if v in self._results or self._is_read_after(v, run[-1])]
        return len(read - set(run)) + len(stored) <= _MOST_OPERANDS and len(run) <= _MOST_STEPS

    def _runs(self) -> list[list[Value]]:
        runs: list[list[Value]] = []
        for value in range(len(self._steps)):
            if value in self._results or value not in self._leaves:
                if runs and self._fits([*runs[-1], value]):
                    runs[-1].append(value)
                else:
                    runs.append([value])
        return runs

    def cut(self) -> _Cut:
        spare_of: dict[Value, int] = {}
        free: list[int] = []
        count, runs = 0, self._runs()
        for run in runs:
            for value in run:
                if self._is_read_after(value, run[-1]):
                    spare_of[value], count = (free.pop(), count) if free else (count, count + 1)
            # Only now, since a section may take several passes, which all read its inputs.
            free += [n for value, n in spare_of.items() if self._last_readers[value] in run]
        return _Cut([self._section(run, spare_of, count) for run in runs], count)

    def _section(self, run: list[Value], spare_of: dict[Value, int], spares: int) -> _Section:
        program, steps = self._program, []
        written: dict[Value, Value] = {}

        def write(value: Value) -> Value:
            if value not in written:
                step = self._steps[value]
                if value in spare_of and value < run[0]:
                    step = Step("load", (), (len(program.inputs) + spare_of[value], 0))
                steps.append(step._replace(arguments=tuple(map(write, step.arguments))))
                written[value] = len(steps) - 1
            return written[value]

        for value in run:
            write(value)
        axes = tuple(range(program.rank))
        own = {n: output for n, output in enumerate(program.outputs) if output.value in run}
        stored = [value for value in run if value in spare_of]
        outputs = [*own.values(), *[Output(value, axes, program.dtype) for value in stored]]
        section = dataclasses.replace(
            program,
            inputs=(*program.inputs, *[Input(axes, program.dtype)] * spares),
            steps=tuple(steps),
            outputs=tuple([each._replace(value=written[each.value]) for each in outputs]),
            reducer=program.reducer if own else Reducer(),
        )
        return _Section(section, [*own], [spare_of[value] for value in stored])


@caches.memo
def _cut(program: Program) -> _Cut:
    return _Cutter(program).cut()


def fit_in_memory(job: Job) -> bool:
    def values(operand: Operand) -> int:
        return math.prod([n for n, step in zip(job.sizes, operand.strides, strict=True) if step])

    own = sum(map(values, (*job.inputs, *job.outputs)))
    spare = _cut(job.program).spares * math.prod(job.sizes)
    return spare <= max(MOST_SPARE_VALUES, _MOST_GROWTH * own)


def _prepared(job: Job, section: _Section, spares: Sequence[Operand]) -> tuple[Launch, list[int]]:
    """With the places of the tensors that it takes. A launch looks at each one that it is given."""
    program = section.program
    outputs = [*[job.outputs[n] for n in section.outputs], *[spares[n] for n in section.spares]]
    state = job.state if program.reducer.has_state else None
    job = job._replace(program=program, inputs=(*job.inputs, *spares))
    used = [job.mask, state, *job.loads(inlined(program).steps), *outputs]
    places = {old: new for new, old in enumerate({each.tensor: 0 for each in used if each})}

    def moved(operand: Operand) -> Operand:
        return operand._replace(tensor=places.get(operand.tensor, len(places)))

    job = job._replace(
        inputs=tuple(map(moved, job.inputs)),
        outputs=tuple(map(moved, outputs)),
        state=state and moved(state),
    )
    # Backward is cut elsewhere than forward, and must round alike to find its ties.
    return dense_launch.prepare(job, enable_fp_fusion=False), [*places]


def prepare(job: Job) -> Launch:
    (sections, count), dtype = _cut(job.program), job.program.dtype
    strides, points = [0] * len(job.sizes), 1
    for axis in reversed(job.order):
        strides[axis], points = points, points * job.sizes[axis]
    # They go after the launch's own tensors, and so are counted from the end.
    spares = [Operand(number - count, dtype, tuple(strides)) for number in range(count)]
    starts = [_prepared(job, section, spares) for section in sections]
    length = -(-points // _ALIGNMENT) * _ALIGNMENT

    def launch(tensors: list[Tensor], p: float | Tensor) -> None:
        tensors = [*tensors, *tensors[0].new_empty((count, length), dtype=dtype).unbind()]
        for start, places in starts:
            start([tensors[place] for place in places], p)

    return launch
