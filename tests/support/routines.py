"""What a formula is lowered to."""

from fastfuzzy._compile import guards, routines
from fastfuzzy._formula import evaluate


def instructions(formula):
    subject = evaluate.task_of(formula._bound).subject
    return routines.routine_for(subject, guards.ALL, None).instructions
