"""Runs a theory on its inputs. A warm call is one look-up, and then the executor's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfuzzy._backends.selection import requested
from fastfuzzy._base import caches, modes
from fastfuzzy._base.modes import Signature
from fastfuzzy._base.torch_internals import is_eager, is_plain, making_constants
from fastfuzzy._compile.instructions import OutOfRangeError, RuleOrder
from fastfuzzy._runtime import executor
from fastfuzzy._runtime.executables import Executable, signature_of, size_class, weight_of
from fastfuzzy._runtime.machines import constant
from fastfuzzy._theory.book import Book, Checking
from fastfuzzy._theory.inputs import Inputs
from fastfuzzy._theory.statement import Rules, Statement, statement_of


class _Call(NamedTuple):
    executable: Executable
    constants: list[Tensor]
    statement: Statement
    dtype: torch.dtype | None  # of its results, if that depends on torch's modes


_calls: caches.Table[_Call] = caches.Table(2**15)
_statements: caches.Table[Statement] = caches.Table(2**17)


def run(
    book: Book, inputs: Inputs, has_passed: bool = False
) -> tuple[Sequence[Tensor], RuleOrder | None]:
    """The truth, the falsity and the rules' results, and the order of those."""
    structure, tensors, integers, parameters = inputs
    checking = Checking.NONE if has_passed else book.checking
    try:
        if not (is_eager() and all(map(is_plain, tensors))):
            checking = Checking.EXACT
            return _stepwise(book, inputs)
        setting = book, structure, integers, book.in_ranges and (*inputs.ranges(),), checking
        key = setting, signature_of(tensors), parameters, requested()
        call = _calls.get(key)
        if call is None or (call.dtype and call.dtype != call.statement.subject().dtype):
            call = _prepared(book, inputs, checking, key)
        executable, constants = call.executable, call.constants
        if constants and constants[0].is_cuda:
            for each in constants:
                modes.keep_if_captured(each)
        return executor.run(executable, tensors + constants), executable.template.routine.rules
    except OutOfRangeError:
        pass
    Rules(book, inputs).name_the_cause()
    if checking != Checking.HOPEFUL:
        raise RuntimeError("a symbol was changed while the theory was being evaluated")
    book.checking = Checking.EXACT
    return run(book, inputs)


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
    sizes = [size for shape, *_ in signature for size in shape]
    # An infinite p has another reducer, and one below 1 another way to weigh.
    kinds = [(p if math.isinf(p) else p >= 1) if type(p) is float else None for p in parameters]
    rough = setting, size_class(signature), *kinds
    statement = _statements.get(rough)
    if statement is None or not statement.serves(sizes):
        # The user's operators must not run twice, and a CUDA graph cannot stop.
        may_rerun = all(kind is not None for kind in kinds) and all(t.is_cpu for t in inputs.tensors)
        checking = Checking.EXACT if checking == Checking.HOPEFUL and not may_rerun else checking
        with making_constants():
            statement = statement_of(book, inputs, sizes, checking)
        _statements.keep(rough, statement, len(statement.numbers) + len(book.rules))
    subject, constants = statement.subject(), statement.constants_for(sizes)
    signature += signature_of(constants) if constants else ()
    executable = executor.executable(subject, signature, parameters + statement.parameters, request)
    is_cast = statement.node.dtype.itemsize <= 2
    call = _Call(executable, constants, statement, subject.dtype if is_cast else None)
    if all(type(p) is float for p in parameters):  # the user's operators must not be kept
        _calls.keep(key, call, weight_of(executable))
    return call
