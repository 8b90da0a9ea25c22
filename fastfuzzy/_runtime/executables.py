"""A routine made ready for tensors of known layouts. The caches of the runtime are here.

The first is by the exact layouts, and a warm call ends there. The second is by the sizes' orders of
magnitude, so that a new size only binds a tape that has been recorded already.
"""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends import selection
from fastfuzzy._base import caches
from fastfuzzy._base.modes import Signature
from fastfuzzy._compile import guards, routines, sizes
from fastfuzzy._compile.instructions import ClauseQuantifier, OwnCall, Routine, Stage
from fastfuzzy._compile.routines import Subject
from fastfuzzy._ir.gradient import inert_inputs
from fastfuzzy._ir.program import Program
from fastfuzzy._logic import labels
from fastfuzzy._plan import planner
from fastfuzzy._runtime.engines import Immediate
from fastfuzzy._runtime.prepared import Prepared, exponent_kind, prepare
from fastfuzzy._runtime.recorder import Recorder, UnrecordableError
from fastfuzzy._runtime.recording import Recording, Replay, constants_of
from fastfuzzy._runtime.stepwise import Stepwise

# Going through every point of so small a grid is quicker than a launch on a relation's tuples.
_SMALL_GRID = 2**14
# Each launch of these is an autograd node. So one rule's backward leaves the other rules alone.
_APART = (labels.Least, labels.Several)
_WHOLE = (labels.Total, labels.Logarithm)  # these are losses, and have many launches


class Application(NamedTuple):
    """One program. Its bindings are its inputs and then p."""

    program: Program
    with_state: bool


Work = Subject | Application


@dataclasses.dataclass(eq=False)
class Template:
    """All that sizes of one order of magnitude have in common."""

    work: Work
    routine: Routine
    engine: Immediate
    stepwise: Stepwise
    recording: Recording | None
    is_stepwise: bool  # torch must differentiate it
    constants: frozenset[int] = frozenset()  # inputs that a trail saves only where it reads them
    latest: Signature | None = None  # of the call that `latest.py` was last told of
    weight: int = dataclasses.field(init=False)  # in a cache, of itself or of an executable

    def __post_init__(self) -> None:
        slots = self.work.bindings if isinstance(self.work, Subject) else 2
        self.weight = slots + self.routine.weight
        self.name = str(id(self))  # by which compiled autograd knows it
        by_name[self.name] = self


by_name: weakref.WeakValueDictionary[str, Template] = weakref.WeakValueDictionary()


@dataclasses.dataclass(slots=True)
class BoundBackward:
    replay: Replay
    arrange: Callable[[Any], Any]
    kinds: tuple[type, ...]  # of the gradients that come in, or of None
    fits: Any = None  # a test of the tensors' layouts


class Executable:
    __slots__ = (
        *("backwards", "is_stepwise", "latest_backward", "launch"),
        *("parameters", "replay", "signature", "template"),
    )

    def __init__(
        self, template: Template, signature: Signature, parameters: tuple[Any, ...]
    ) -> None:
        self.template, self.signature, self.parameters = template, signature, parameters
        self.is_stepwise, recording = template.is_stepwise, template.recording
        self.replay: Replay | None = None
        if recording is not None:
            self.replay = recording.tape.bind(signature, parameters, recording.keeps_arena)
        self.launch: Prepared | None = None  # if it is one program, which needs no trail
        self.backwards: dict[Any, BoundBackward] = {}  # by the layouts that backward finds
        self.latest_backward: BoundBackward | None = None

    @property
    def needs(self) -> list[bool]:
        """Whether each tensor needs a gradient."""
        return [needs_grad for *_, needs_grad in self.signature]


def bound(
    template: Template, signature: Signature, parameters: tuple[Any, ...]
) -> Executable | None:
    """For other layouts of the same size class, if the template serves them."""
    recording = template.recording
    if recording is not None and not recording.serves_other_sizes:
        return None
    found = Executable(template, signature, parameters)
    return found if recording is None or found.replay else None


def signature_of(tensors: Sequence[Tensor]) -> Signature:
    """With whether each needs a gradient."""
    is_learning = torch.is_grad_enabled()
    return tuple(
        [(t.shape, t.stride(), t.dtype, t.device, is_learning and t.requires_grad) for t in tensors]
    )


def size_class(signature: Signature) -> tuple[Any, ...]:
    """The orders of magnitude of the sizes and strides, and which sizes are equal."""
    lengths: list[int] = []
    strides: list[int] = []
    kinds = []
    for shape, own_strides, dtype, device, needs_grad in signature:
        lengths += shape
        strides += own_strides
        kinds.append((len(shape), dtype, device, needs_grad))
    return *kinds, *map(lengths.index, lengths), *map(int.bit_length, lengths + strides)


_executables: caches.Table[Executable] = caches.Table(2**14)
_templates: caches.Table[Template] = caches.Table(2**16)
known = _executables.get  # given the work, the signature, the parameters and the back end


def executable_for(
    work: Work, signature: Signature, parameters: tuple[Any, ...], request: str, apply: Any
) -> Executable:
    """`apply` runs one program under autograd."""
    exponents = [(exponent_kind(p), planner.whole_exponent(p)) for p in parameters]
    key = work, size_class(signature), request, *exponents
    template = _templates.get(key)
    if template is None or (found := bound(template, signature, parameters)) is None:
        template = _template(work, signature, parameters, request, apply)
        found = Executable(template, signature, parameters)
        if template.recording is None or template.recording.serves_other_sizes:
            _templates.keep(key, template, found.template.weight)
    if isinstance(work, Application) and parameters and not found.replay:
        layouts = tuple([each[:-1] for each in signature])
        ready = prepare(work.program, layouts, exponent_kind(parameters[0]), request)
        found.is_stepwise = not ready.is_fused
        learnt = {number for number, needs in enumerate(found.needs) if needs}
        inert = frozenset() if work.program.derivation else inert_inputs(work.program)
        if ready.is_fused and not work.with_state and not (learnt and learnt <= inert):
            found.launch = ready
    if all(type(p) is float for p in parameters):  # the user's operators must not be kept
        _executables.keep((work, signature, parameters, request), found, found.template.weight)
    return found


def _runs_apart(work: Subject) -> bool:
    """A rank that needs no gradient must still join the others' backward, which a trail omits."""
    return isinstance(work.node.label, _APART) or work.node.is_sharded


def _template(
    work: Work, signature: Signature, parameters: tuple[Any, ...], request: str, apply: Any
) -> Template:
    # A p may lie on the host while all else is on a GPU.
    devices = [device for _, _, _, device, _ in signature]
    device = next((each for each in devices if each.type != "cpu"), devices[0])
    strategy = work.strategy if isinstance(work, Subject) else None
    engine, stepwise = (
        Immediate(device, request, strategy),
        Stepwise(device, apply, request, strategy),
    )
    backend, needs = selection.resolve(request, device), [each[-1] for each in signature]
    is_recordable = backend.name == "cpu" and all(type(p) is float for p in parameters)
    if isinstance(work, Application):
        program = work.program
        stage = Stage(
            (*range(len(program.inputs) + 1),), program, True, keeps_state=work.with_state
        )
        outputs = len(program.outputs) + (work.with_state and program.reducer.has_state)
        usual = Routine((stage,), tuple([len(stage.sources) + n for n in range(outputs)]))
        is_recordable &= not (work.with_state or any(spec.is_state for spec in program.inputs))
        candidates = [(usual, math.inf)]
    else:
        shapes = sizes.rough(work.node, [shape for shape, *_ in signature], device)
        usual = routines.routine_for(work, guards.listing_on(device), shapes)
        is_recordable &= not _runs_apart(work)
        candidates = [(usual, math.inf)]
        has_guards = any(not dtype.is_floating_point for _, _, dtype, _, _ in signature)
        if is_recordable and has_guards and isinstance(work.node.label, _WHOLE):
            candidates.append((routines.routine_for(work, guards.SMALL, shapes), _SMALL_GRID))
    for routine, most_guarded in candidates if is_recordable else ():
        with contextlib.suppress(UnrecordableError):
            recorder = Recorder(backend.kernels.new_tape(), request, strategy, most_guarded)  # type: ignore[union-attr]
            recording = Recording(routine, recorder, stepwise, signature, needs, parameters)
            return Template(work, routine, engine, stepwise, recording, False)
    kinds = {type(each) for each in usual.instructions}
    # With no tape a trail is no quicker than autograd. It gives a theory its one node.
    needs_a_trail = isinstance(work, Application) or (
        (isinstance(work.node.label, _WHOLE) or ClauseQuantifier in kinds)
        and not _runs_apart(work)
        and backend.kernels is not None
        and OwnCall not in kinds
    )
    return Template(work, usual, engine, stepwise, None, not needs_a_trail, constants_of(signature))
