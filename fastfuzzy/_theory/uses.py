"""Which names a rule uses, and how."""

from collections.abc import Collection
from typing import NamedTuple

from torch.compiler import is_dynamo_compiling

from fastfuzzy._base import torch_internals
from fastfuzzy._text import messages, parser, syntax
from fastfuzzy._text.syntax import Application, Name, Proposition, Quantifier, Term


class Rule(NamedTuple):
    title: str  # for messages
    text: str
    tree: Proposition

    def located(self, at: int, problem: str) -> str:
        return messages.located(self.title, self.text, at, problem)


@torch_internals.constant_when_compiled
def parsed(text: str, title: str) -> Rule:
    if not isinstance(text, str):
        raise TypeError(f"{title} must be a string, not {type(text).__name__}")
    return Rule(title, text, parser.parse(text, title))


class Use(NamedTuple):
    name: str
    at: int
    is_bare_term: bool = False  # so it may be meant as a variable
    is_exponent: bool = False
    is_in_a_range: bool = False
    is_weights: bool = False


def uses_in(tree: Term | Proposition) -> list[Use]:
    """Of the names that no quantifier binds, in the order of the text."""
    found: list[Use] = []
    weights: list[int] = []  # where each table of weights stands

    def visit(
        part: Term | Proposition, bound: Collection[str], is_term: bool, is_in_a_range: bool
    ) -> None:
        if isinstance(part, (Name, Application)) and part.name not in bound:
            is_bare = is_term and isinstance(part, Name)
            found.append(Use(part.name, part.at, is_bare, False, is_in_a_range, part.at in weights))
        if isinstance(part, Quantifier):
            if isinstance(part.p, Name):
                found.append(Use(part.p.name, part.p.at, is_exponent=True))
            if isinstance(part.weights, (Name, Application)):
                weights.append(part.weights.at)
            if part.number is not None:
                visit(part.number, bound, True, True)
            bound = {*bound, *[variable.name for variable in part.variables]}
            for variable in part.variables:
                if variable.limit is not None:
                    visit(variable.limit, bound, True, True)
        has_terms = not isinstance(part, (syntax.Connection, Quantifier))
        for child in syntax.children_of(part):
            visit(child, bound, has_terms, is_in_a_range)

    visit(tree, (), False, False)
    return found


def only_weights(found: Collection[Use]) -> frozenset[str]:
    """The symbols that are nothing but weights, and so may be more than 1."""
    others = {use.name for use in found if not use.is_weights}
    return frozenset([use.name for use in found if use.name not in others])


def missing(rule: Rule, use: Use, offered: Collection[str]) -> ValueError:
    may_be_bound = use.is_bare_term and not use.is_in_a_range
    remedy = "Quantify it, or give it as a symbol." if may_be_bound else "Give it as a symbol."
    nearest = "" if is_dynamo_compiling() else messages.suggestion(use.name, offered)
    hint = nearest or f" {remedy}"
    return ValueError(rule.located(use.at, f"the symbol {use.name!r} is missing.{hint}"))


def unused(name: str, used: Collection[str]) -> ValueError:
    return ValueError(f"no rule uses the symbol {name!r}.{messages.suggestion(name, used)}")


def places_of(variable: str, tree: Term | Proposition) -> list[tuple[Application, int]]:
    """Each application that has the variable as an argument by itself, and which argument."""
    found, pending = [], [tree]
    while pending:
        part = pending.pop()
        if isinstance(part, Quantifier) and variable in [each.name for each in part.variables]:
            continue
        if isinstance(part, Application):
            for axis, argument in enumerate(part.arguments):
                if isinstance(argument, Name) and argument.name == variable:
                    found.append((part, axis))
        pending += syntax.children_of(part)[::-1]
    return found
