"""`SatAgg.__call__` under `rowwise=True`, where the waiting rules meet as one theory."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastfuzzy import _stock, fuzzy_ops
from fastfuzzy._backends.selection import requested
from fastfuzzy._base import caches, torch_internals
from fastfuzzy._base.torch_internals import is_plain
from fastfuzzy._formula import bound, evaluate, quantifiers
from fastfuzzy._formula.bound import Binding, Bound
from fastfuzzy._formula.quantifiers import Choice
from fastfuzzy._logic import labels
from fastfuzzy._ltn import facts, later, operators, results, terms
from fastfuzzy._ltn.calls import running
from fastfuzzy._ltn.calls.call import Call
from fastfuzzy._ltn.calls.imprint import Argument
from fastfuzzy._ltn.facts import Fact, Group
from fastfuzzy._runtime import executables, executor
from fastfuzzy._runtime.machines import constant

# Compiling a theory takes as long as some tens of steps, so rules must first prove to come again.
MEETINGS_BEFORE_COMPILING = 3
_MOST_FACTS = 64  # in a theory, where each is a tensor of its own
_meetings: caches.Table[int] = caches.Table(2**16)


def call(self: Any, *operands: Any) -> Tensor:
    if not running.may_put_off():
        return operators.sat_call(self, *operands)
    ground: dict[int, Fact] = {}  # each by its place among the operands
    rules: dict[int, Bound] = {}
    others: dict[int, Any] = {}
    awaits = False
    for place, operand in enumerate(operands):
        if term := results.waiting_term(operand):
            formula, awaits = term.formula, awaits or term.awaits
            (ground if facts.is_ground(formula) else rules)[place] = formula
        elif group := _waiting_group(operand):
            ground[place], awaits = group, True
        else:
            others[place] = operand
    devices = {each.device for each in (*ground.values(), *rules.values())}
    if len(devices) != 1:
        return operators.sat_call(self, *operands)
    choice = _choice_of(self.agg_op, device := devices.pop())
    if choice and awaits and len(ground) == len(operands) and _can_wait():
        promise = later.Promise(Group(choice, [*ground.values()]), _value_of)
        return later.later(promise, device, _sources_of(operands, ground.values()))

    formulas, groups = facts.taken_apart([*ground.values()])
    terms.run_calls([*formulas, *rules.values()])
    pool = facts.computed(formulas, groups) if ground else None
    waiting = [operands[place] for place in rules]
    if rules and choice and not others and len(ground) <= _MOST_FACTS:
        truths = pool.scalars([*ground.values()]) if pool else ()
        if (total := _as_a_theory([*rules.values()], truths, choice)) is not None:
            return total.double() if any(each._is_guarded for each in waiting) else total
    pieces = [pool.vector([*ground.values()])] if pool else []
    if rules:
        pieces.append(torch.stack([*map(results.tensor_of, waiting)]))
    if others:
        pieces.append(_checked_scalars([*others.values()]))
    vector = torch.cat(pieces) if pieces[1:] else pieces[0]
    places = [*ground, *rules, *others]
    if choice is None and places != sorted(places):  # the user's aggregator may mind the order
        order = tuple(sorted(range(len(places)), key=places.__getitem__))
        vector = vector.index_select(0, constant(order, torch.int64, vector.device))
    return self.agg_op(vector, dim=0)


def _waiting_group(operand: Any) -> Group | None:
    return operand.promise.subject if type(operand) is later.Later else None


def _choice_of(aggregator: Any, device: torch.device) -> Choice | None:
    """None unless it is a stock one whose p is a number."""
    stock = _stock.identify(aggregator)
    if stock is None or type(p := stock.exponent(aggregator)) not in (int, float):
        return None
    return quantifiers.of_family(stock.family, p, stock.shift(aggregator), device)


def _can_wait() -> bool:
    """Without gradients this may be the forward of a Function, which must return real tensors."""
    return torch.is_grad_enabled() and torch_internals.CAN_PUT_OFF


def _sources_of(operands: Sequence[Any], members: Iterable[Fact]) -> Iterable[Tensor]:
    """The tensors whose gradients would come through these facts."""
    tensors: list[Tensor] = [each for each in operands if type(each) is later.Later]
    atoms = [each.value for fact in members if type(fact) is Bound for each in fact.bindings]
    tensors += [each for each in atoms if type(each) is not Call]
    calls, moments = {each for each in atoms if type(each) is Call}, set()
    while calls:
        moments |= {call.moment for call in calls}
        arguments = {each for call in calls for each in call.arguments}
        tensors += [each.tensor for each in arguments if type(each) is Argument]
        calls = {each for each in arguments if type(each) is Call}
    return tensors + [weight for moment in moments for weight in moment.reach.tensors]


def _value_of(group: Group) -> Tensor:
    formulas, groups = facts.taken_apart([group])
    terms.run_calls(formulas)
    return facts.computed(formulas, groups).scalars([group])[0].clone()


def _as_a_theory(rules: list[Bound], truths: Sequence[Tensor], choice: Choice) -> Tensor | None:
    """The aggregate of the rules and the facts' truths, or None while it would not repay itself."""
    for rule in rules:
        terms.fill_in(rule)
    parts = [*rules, *[bound.atom(Binding(truth), (), True) for truth in truths]]
    if len(parts) < 2 or len({part.node.dtype for part in parts}) > 1:
        return None
    theory = quantifiers.total(bound.over(labels.Several(), parts), choice, None, [])
    subject, tensors, parameters, _ = evaluate.task_of(theory)
    if not all(map(is_plain, tensors)):
        return None
    signature = executables.signature_of(tensors)
    key = subject, signature, parameters, requested()
    if (found := executables.known(key)) is None:
        kind = subject, executables.size_class(signature)
        if (meetings := _meetings.get(kind, 0)) < MEETINGS_BEFORE_COMPILING:
            _meetings.keep(kind, meetings + 1, len(theory.bindings))
            return None
        found = executor.executable(*key)
    return executor.run(found, *tensors)[0]


def _checked_scalars(operands: Sequence[Any]) -> Tensor:
    are_checked = [*map(results.is_checked, operands)]
    pairs = zip(operands, are_checked, strict=True)
    stacked = fuzzy_ops._stacked_truths([results.tensor_of(x) if ok else x for x, ok in pairs])
    if not all(are_checked):
        fuzzy_ops.check_values(stacked)
    return stacked
