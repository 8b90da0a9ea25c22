"""The public face of theories."""

import contextlib
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastfuzzy import _checks, fuzzy_ops
from fastfuzzy._base.exponents import NUMBERS
from fastfuzzy._base.protocols import HasValue
from fastfuzzy._base.torch_internals import versions_of
from fastfuzzy._compile.instructions import RuleOrder
from fastfuzzy._formula import logics, quantifiers, tables
from fastfuzzy._formula.api import Formula
from fastfuzzy._formula.weights import Weights
from fastfuzzy._text import printer
from fastfuzzy._theory import calls, compiled, grounding, logarithm
from fastfuzzy._theory.book import Book, book_of
from fastfuzzy._theory.held import HeldSymbols, hold
from fastfuzzy._theory.inputs import TENSOR, USUAL_MEAN, Inputs, Packer, Setting, Unpacked
from fastfuzzy._theory.soundness import sound_formula
from fastfuzzy._theory.statement import Rules
from fastfuzzy._theory.symbols import by_normal_name
from fastfuzzy._traced.operators import is_traced


# To find unused parameters, DDP looks for a module's outputs in the fields of a dataclass.
@dataclasses.dataclass(init=False, repr=False, eq=False)
class Evaluation(HasValue):
    """What a theory gives for one call's symbols."""

    __slots__ = ("_book", "_inputs", "_logarithm", "_order", "_results", "_versions")
    _results: Sequence[Tensor]

    def __init__(
        self,
        book: Book,
        inputs: tuple[Any, ...],
        results: Sequence[Tensor],
        order: RuleOrder | None,
    ) -> None:
        """With no order, the last result holds the rules' truths in the book's."""
        self._book, self._inputs, self._results, self._order = book, inputs, results, order
        self._logarithm: Tensor | None = None
        self._versions = None if is_dynamo_compiling() else versions_of(inputs[1])

    @property
    def value(self) -> Tensor:
        """The truth of all the rules together."""
        return self._results[0]

    @property
    def loss(self) -> Tensor:
        """1 - `value`, but accurate where that rounds to 0."""
        return self._results[1]

    @property
    def log_value(self) -> Tensor:
        """The logarithm of `value`, which keeps its digits and its gradient where that underflows.

        It is computed at the first read, with gradients if the call had them, and kept.
        """
        if self._logarithm is None:
            if self._is_stale():
                raise RuntimeError(
                    "a symbol was changed in place after the theory was called. Read `.log_value` "
                    "first, or use a clone"
                )
            learns = self.value.requires_grad
            leaves = learns and not is_dynamo_compiling() and torch.is_inference_mode_enabled()
            leaving = torch.inference_mode(False) if leaves else contextlib.nullcontext()
            with leaving, torch.set_grad_enabled(learns):
                self._logarithm = logarithm.of(self._book, Inputs(*self._inputs), self._results)
        return self._logarithm

    def _is_stale(self) -> bool:
        return self._versions is not None and self._versions != versions_of(self._inputs[1])

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        slots = {name: getattr(self, name) for name in Evaluation.__slots__}
        return None, {**slots, "is_stale": self._is_stale()}

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        """Copied tensors count their changes anew."""
        _, slots = state
        Evaluation.__init__(self, *[slots[n] for n in ("_book", "_inputs", "_results", "_order")])
        self._logarithm = slots.get("_logarithm")
        if slots.get("is_stale"):
            self._versions = []

    @property
    def truths(self) -> dict[Any, Tensor]:
        """Each rule's truth, by its name or its position."""
        value, _, stored = self._results
        truths = stored if self._order is None else calls.in_order(stored, self._order)
        return dict(zip(self._book.keys, truths.to(value.dtype).unbind(), strict=True))

    @property
    def rules(self) -> dict[Any, Formula]:
        """Each rule as a formula over this call's symbols, for `explain` and `violations`."""
        rules = Rules(self._book, self._addressed())
        pairs = zip(rules.formulas, rules.readings, strict=True)
        return dict(zip(self._book.keys, [sound_formula(*pair) for pair in pairs], strict=True))

    def _addressed(self) -> Inputs:
        return grounding.addressed(self._book, Inputs(*self._inputs))

    def __float__(self) -> float:
        return float(self.value.detach())

    def __repr__(self) -> str:
        book, learnt = self._book, Unpacked(self._book, self._addressed()).weights
        weights = learnt.value.tolist() if learnt else [*(book.weights or [1.0] * len(book.keys))]
        truths = torch.stack([*self.truths.values()]).tolist()
        texts = [printer.text_of(rule.tree) for rule in book.rules]
        return tables.of_rules(book.keys, truths, weights, texts, float(self))


# Pickles and state dicts name this class and its attributes.
class Theory(torch.nn.Module):
    """Closed rules as text, by name or in a list. Call it with the symbols that it does not hold.

    `weights` and `p` are a knowledge base's, and `aggregator` replaces `p`. `forall` and `exists`
    serve the quantifiers that name no aggregator. With `check=False` no call waits for a GPU.
    """

    def __init__(
        self,
        rules: Mapping[Any, str] | Sequence[str],
        weights: Mapping[Any, float | Tensor] | Sequence[float | Tensor] | Tensor | None = None,
        p: float | Tensor = 2,
        *,
        symbols: Mapping[str, Any] | None = None,
        logic: logics.Logic | str = "product",
        forall: fuzzy_ops.AggregationOperator | None = None,
        exists: fuzzy_ops.AggregationOperator | None = None,
        aggregator: fuzzy_ops.AggregationOperator | None = None,
        check: bool = True,
    ) -> None:
        super().__init__()
        self._texts, self._check = _checked_rules(rules), bool(check)
        self._hold_weights(None if weights is None else Weights(weights, [*self._texts]))
        _checks.exponent_for(p, torch.device("cpu"))
        if isinstance(p, Tensor):
            hold(self, "p", p)
        else:
            self.p = p
        given = {"aggregator": aggregator, "forall": forall, "exists": exists}
        self._settings: dict[str, Any] = {n: each for n, each in given.items() if each is not None}
        for name, operator in self._settings.items():
            quantifiers.check_aggregator(operator, p if name == "aggregator" else 2, name)
        if logics.checked(logic) is not logics.checked("product"):
            self._settings["logic"] = logics.checked(logic)
        self._hold_what_operators_learn()
        self._book = self._open_book()
        if not isinstance(symbols, Mapping | None):
            raise TypeError(f"symbols must be a dict, not {type(symbols).__name__}")
        symbols = by_normal_name(symbols or {})
        self._book.refuse_unused(symbols)
        self._holds_symbols = bool(symbols)
        if symbols:
            self.symbols = HeldSymbols(symbols, self._book.exponents)

    def _hold_weights(self, weights: Weights | None) -> None:
        """Each is a number, or the name of the attribute that holds its tensor."""
        self._weights: str | list[float | str] | None = None
        if weights is not None and isinstance(weights.in_order, Tensor):
            hold(self, "weights", weights.in_order)
            self._weights = "weights"
        elif weights is not None:
            self._weights = [*weights.in_order]
            for position, weight in enumerate(weights.in_order):
                if isinstance(weight, Tensor):
                    hold(self, name := f"weight_{position}", weight)
                    self._weights[position] = name

    def _hold_what_operators_learn(self) -> None:
        logic = self._settings.get("logic")
        for name, operator in {**self._settings, **(vars(logic) if logic else {})}.items():
            if isinstance(operator, torch.nn.Module):
                self.add_module(f"of_{name}", operator)
                continue
            for own in operator._parameters if is_traced(operator) else ("p",):
                if isinstance(value := getattr(operator, own, None), torch.nn.Parameter):
                    self.register_parameter(f"{own}_of_{name}", value)

    def _open_book(self) -> Book:
        weights, numbers = self._weights, None
        if isinstance(weights, list) and not any(isinstance(each, str) for each in weights):
            numbers = tuple(map(float, weights))
        return book_of((*self._texts,), (*self._texts.values(),), numbers, self._check)

    def forward(self, /, **symbols: Any) -> Evaluation:
        book = self._book
        if self._holds_symbols:
            symbols = {**self.symbols.values(), **symbols}
        # For a call that has only tensors, all else follows from these.
        constants = book, self.p, self._weights is None, len(symbols)
        if not self._settings and (found := calls.run_again(constants, book, symbols)):
            return Evaluation(book, *found)
        inputs, packer = self._packed(symbols)
        if is_dynamo_compiling() and compiled.suits(inputs):
            inputs = compiled.grounded(book, inputs, packer) if packer.tables else inputs
            return Evaluation(book, inputs, compiled.run(book, inputs, symbols), None)
        if packer.tables:
            inputs = grounding.grounded(book, inputs, packer)
            return Evaluation(book, inputs, *calls.run(book, inputs))
        has_only_tensors = len(inputs.structure) == len(book.symbols) + 1 and (
            inputs.structure.count(TENSOR) == len(book.symbols) and type(self.p) in NUMBERS
        )
        arguments = constants if has_only_tensors and not self._settings else None
        return Evaluation(book, inputs, *calls.run(book, inputs, arguments=arguments))

    def _packed(self, symbols: Mapping[str, Any]) -> tuple[Inputs, Packer]:
        book, p = self._book, self.p
        if symbols.keys() != book.names:
            symbols = by_normal_name(symbols)
            book.refuse_missing(symbols)
            book.refuse_unused(symbols)
        packer = Packer()
        structure = packer.structure
        packer.symbols(book, symbols)
        if "aggregator" in self._settings:
            structure.append(packer.aggregator(self._settings["aggregator"]))
        elif type(p) is int and p > 0:
            packer.parameters.append(float(p))
            structure.append(USUAL_MEAN)
        else:
            structure.append(packer.mean(p))
        if self._settings or (self._weights is not None and book.weights is None):
            self._pack_settings(packer)
        return packer.inputs(), packer

    def _pack_settings(self, packer: Packer) -> None:
        for name, setting in self._settings.items():
            if name != "aggregator":
                entry = packer.logic(setting) if name == "logic" else packer.of_quantifiers(setting)
                packer.structure.append(Setting(name, entry))
        if self._weights is not None and self._book.weights is None:
            held = self._weights
            now = (
                getattr(self, held)
                if isinstance(held, str)
                else [getattr(self, each) if isinstance(each, str) else each for each in held]
            )
            vector = Weights(now, [*self._texts], is_checked_later=True).on(packer.device)
            packer.structure.append(Setting("weights", packer.value(vector)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in super().__getstate__().items() if name != "_book"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._book = self._open_book()

    def extra_repr(self) -> str:
        pairs = zip(self._book.keys, self._book.rules, strict=True)
        return "\n".join([f"{key}: {printer.text_of(rule.tree)}" for key, rule in pairs])


def _checked_rules(rules: Any) -> dict[Hashable, str]:
    if not isinstance(rules, (Mapping, list, tuple)):
        raise TypeError(f"rules must be a dict or a list of strings, not {type(rules).__name__}")
    found = dict(rules) if isinstance(rules, Mapping) else dict(enumerate(rules))
    if not found:
        raise ValueError("a theory needs at least one rule")
    for key, text in found.items():
        if not isinstance(text, str):
            hint = ". Give a Formula as a symbol" if isinstance(text, Formula) else ""
            raise TypeError(f"the rule {key!r} must be a string, not {type(text).__name__}{hint}")
    return found
