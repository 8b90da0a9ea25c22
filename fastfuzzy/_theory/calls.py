"""Runs a theory on its inputs. A warm call is one look-up, and then the executor's."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends.selection import requested
from fastfuzzy._base import caches, modes
from fastfuzzy._base.modes import Signature
from fastfuzzy._base.torch_internals import is_eager, is_plain, making_constants
from fastfuzzy._compile.instructions import OutOfRangeError, RuleOrder
from fastfuzzy._runtime import executor, latest
from fastfuzzy._runtime.executables import Executable, bound, signature_of, size_class
from fastfuzzy._runtime.function import run_as_one_node
from fastfuzzy._runtime.machines import constant
from fastfuzzy._theory.book import Book, Checking
from fastfuzzy._theory.inputs import Inputs
from fastfuzzy._theory.statement import Rules, Statement, statement_of


class _Call(NamedTuple):
    executable: Executable
    constants: list[Tensor]
    statement: Statement
    dtype: torch.dtype | None  # of its results, if that depends on torch's modes


_calls: caches.Table[_Call] = caches.Table(2**14)
# These are by the sizes' orders of magnitude. The second serves any p as well.
_similar: caches.Table[_Call] = caches.Table(2**16)
_statements: caches.Table[Statement] = caches.Table(2**17)
# Keeping a bound tape costs half of what binding one does, and many a size never comes again.
_now_and_then = itertools.cycle([False] * 4 + [True])


def run(
    book: Book, inputs: Inputs, has_passed: bool = False, arguments: Hashable = None
) -> tuple[Sequence[Tensor], RuleOrder | None]:
    """The truth, the falsity and the rules' results, and the order of those.

    `arguments` are constants from which all but the tensors follow, for `run_again` to know it by.
    """
    structure, tensors, integers, parameters = inputs
    checking = Checking.NONE if has_passed else book.checking
    try:
        if not (is_eager() and all(map(is_plain, tensors))):
            checking = Checking.EXACT
            return _stepwise(book, inputs)
        setting = book, structure, integers, book.in_ranges and (*inputs.ranges(),), checking
        key = setting, signature_of(tensors), parameters, requested()
        call = _calls.get(key)
        if call is None or not _has_its_dtype(call):
            call = _prepared(book, inputs, checking, key)
        elif arguments and call.dtype is None:
            latest.remember(arguments, tensors, call.executable, (call, structure, parameters))
        return _started(call, tensors)
    except OutOfRangeError:
        pass
    Rules(book, inputs).name_the_cause()
    if checking != Checking.HOPEFUL:
        raise RuntimeError("a symbol was changed while the theory was being evaluated")
    book.checking = Checking.EXACT
    return run(book, inputs)


def run_again(
    arguments: Hashable, book: Book, symbols: Mapping[str, Any]
) -> tuple[tuple[Any, ...], Sequence[Tensor], RuleOrder | None] | None:
    """The inputs' fields and what `run` gives, for a call that is like the latest and is sound."""
    tensors: list[Any] = [symbols.get(name) for name in book.symbols]
    if (found := latest.recall(arguments, tensors)) is None:
        return None
    call, structure, parameters = found
    try:
        return (structure, tensors, (), parameters), *_started(call, tensors)
    except OutOfRangeError:
        return None


def _started(call: _Call, tensors: list[Tensor]) -> tuple[Sequence[Tensor], RuleOrder | None]:
    executable, constants = call.executable, call.constants
    if constants and constants[0].is_cuda:
        for each in constants:
            modes.keep_if_captured(each)
    run = executor.run if executable.is_stepwise else run_as_one_node
    return run(executable, *tensors, *constants), executable.template.routine.rules


def in_order(stored: Tensor, order: RuleOrder) -> Tensor:
    """The rules' truths, from the last of the results."""
    if any(order.is_falsity):
        is_falsity = constant(order.is_falsity, torch.bool, stored.device)
        stored = torch.where(is_falsity, 1 - stored, stored)
    return stored[constant(order.positions, torch.int64, stored.device)]


def _stepwise(book: Book, inputs: Inputs) -> tuple[Sequence[Tensor], RuleOrder | None]:
    statement = statement_of(book, inputs, None, Checking.EXACT)
    tensors = [*inputs.tensors, *statement.constants_for(())]
    parameters = inputs.parameters + statement.parameters
    results, routine = executor.evaluate(statement.subject(), tensors, parameters, statement.device)
    return results, routine.rules


def _prepared(book: Book, inputs: Inputs, checking: Checking, key: tuple[Any, ...]) -> _Call:
    signature: Signature
    setting, signature, parameters, request = key
    sizes = [size for shape, _, _, _, _ in signature for size in shape]
    rough = setting, size_class(signature), parameters, request
    similar = _similar.get(rough)
    if similar is not None and similar.statement.serves(sizes) and _has_its_dtype(similar):
        constants = similar.statement.constants_for(sizes)
        layouts = signature + signature_of(constants) if constants else signature
        if executable := bound(similar.executable.template, layouts, similar.executable.parameters):
            call = _Call(executable, constants, similar.statement, similar.dtype)
            return (
                _calls.keep(key, call, executable.template.weight) if next(_now_and_then) else call
            )

    statement = _statement(book, inputs, checking, rough[:2], sizes)
    subject, constants = statement.subject(), statement.constants_for(sizes)
    layouts, exponents = signature + signature_of(constants), parameters + statement.parameters
    executable = executor.executable(subject, layouts, exponents, request)
    dtype = subject.dtype if statement.has_changing_dtype else None
    call = _Call(executable, constants, statement, dtype)
    if all(type(p) is float for p in parameters):  # the user's operators must not be kept
        _calls.keep(key, call, executable.template.weight)
        _similar.keep(rough, call, executable.template.weight + len(statement.numbers))
    return call


def _has_its_dtype(call: _Call) -> bool:
    return call.dtype is None or call.dtype == call.statement.subject().dtype


def _statement(
    book: Book, inputs: Inputs, checking: Checking, rough: Hashable, sizes: list[int]
) -> Statement:
    # An infinite p has another reducer, and one below 1 another way to weigh.
    exponents = [p for p in inputs.parameters if type(p) is float]
    key = rough, *[p if math.isinf(p) else p >= 1 for p in exponents]
    statement = _statements.get(key)
    if statement is None or not statement.serves(sizes):
        # The user's operators must not run twice, and a CUDA graph cannot stop.
        may_run_again = not inputs.has_effects and all(each.is_cpu for each in inputs.tensors)
        if checking == Checking.HOPEFUL and not may_run_again:
            checking = Checking.EXACT
        with making_constants():
            statement = statement_of(book, inputs, sizes, checking)
        _statements.keep(key, statement, len(statement.numbers) + len(book.rules))
    return statement
