"""Groups the stages that are alike, such as the columns of a sum, so that they share a launch."""

from collections.abc import Sequence
from typing import Any

from fastfuzzy._compile.instructions import (
    Instruction,
    OwnCall,
    Routine,
    ShardedStage,
    Stage,
    Stages,
)
from fastfuzzy._ir.program import MAX_AXES

_FEWEST = 3


def grouped(routine: Routine, made: Sequence[range]) -> Routine:
    """`made` has the sources of the values that each instruction makes."""
    if any(isinstance(each, (OwnCall, ShardedStage)) for each in routine.instructions):
        return routine  # their order may matter
    waves: dict[int, int] = {}  # by source: the most stages on any way to it
    groups: dict[tuple[Any, ...], list[int]] = {}
    for number, instruction in enumerate(routine.instructions):
        is_a_stage = isinstance(instruction, Stage)
        wave = is_a_stage + max([0, *[waves.get(source, 0) for source in instruction.sources]])
        waves.update(dict.fromkeys(made[number], wave))
        groups.setdefault((wave, not is_a_stage, _kind(instruction) or number), []).append(number)

    moved = {source: source for source in range(made[0].start)}
    instructions: list[Instruction] = []
    for key in sorted(groups, key=lambda key: key[:2]):
        members = [_with_sources(routine.instructions[number], moved) for number in groups[key]]
        sources = tuple([source for member in members for source in member.sources])
        instructions += [Stages(sources, members[0])] if len(members) >= _FEWEST else members
        for source in [source for number in groups[key] for source in made[number]]:
            moved[source] = len(moved)
    results = tuple([moved[source] for source in routine.results])
    return Routine(tuple(instructions), results, routine.rules, routine.notes)


def _kind(instruction: Instruction) -> tuple[Any, ...] | None:
    """The same for stages that can share a launch."""
    if not isinstance(instruction, Stage) or instruction.keeps_state:
        return None
    program, p = instruction.program, instruction.sources[len(instruction.program.inputs) :]
    if program.domain is not None or len(program.outputs) > 1 or program.rank >= MAX_AXES:
        return None
    return program, p, instruction.is_planned


def _with_sources(instruction: Instruction, moved: dict[int, int]) -> Any:
    kind: Any = type(instruction)
    return kind(tuple([moved[source] for source in instruction.sources]), *instruction[1:])
