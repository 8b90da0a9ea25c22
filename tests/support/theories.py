"""A rule's text by the contract's own arithmetic, one grounding at a time, in float64."""

import functools
import itertools
import operator

import torch

import fastfuzzy as ff
from fastfuzzy._text import parser, syntax
from tests.support.formulas import CONNECTIVES, hi, lo

_OPERATORS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul},
    **{"//": operator.floordiv, "%": operator.mod},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le},
    **{">": operator.gt, ">=": operator.ge},
}
_FUZZY = dict(zip("∧∨→↔", CONNECTIVES.values(), strict=True))
_CRISP = {"∧": operator.and_, "∨": operator.or_, "→": operator.le, "↔": operator.eq}
_KEYWORDS = {
    "min": torch.amin,
    "max": torch.amax,
    "mean": torch.mean,
    "geometric": lambda truths: lo(truths).log().mean().exp(),
}


class Oracle:
    """Its symbols are ints and dense tensors on the CPU."""

    def __init__(self, symbols):
        self.symbols = symbols

    def truth_of(self, text, **values):
        return self._truth(parser.parse(text, "the oracle's rule"), values)

    def _term(self, tree, values):
        if isinstance(tree, syntax.Integer):
            return tree.number
        if isinstance(tree, syntax.Arithmetic | syntax.Comparison):
            sides = [self._term(side, values) for side in (tree.left, tree.right)]
            return _OPERATORS[tree.operator](*sides)
        return values[tree.name] if tree.name in values else int(self._entry(tree, values))

    def _entry(self, tree, values):
        table = torch.as_tensor(self.symbols[tree.name])
        indices = [self._term(each, values) for each in syntax.children_of(tree)]
        if any(index < 0 for index in indices):
            raise IndexError
        return table[tuple(indices)]

    def _holds(self, tree, values):
        if not isinstance(tree, syntax.Connection):
            return bool(self._term(tree, values))
        if tree.role == "∧":
            return all(self._holds(each, values) for each in tree.operands)
        operands = [self._holds(each, values) for each in tree.operands]
        if tree.role == "¬":
            return not operands[0]
        return functools.reduce(_CRISP[tree.role], operands)

    def _truth(self, tree, values):
        if isinstance(tree, syntax.Comparison):
            return torch.tensor(float(self._term(tree, values)), dtype=torch.float64)
        if isinstance(tree, syntax.Quantifier):
            return self._quantified(tree, values)
        if not isinstance(tree, syntax.Connection):
            return self._entry(tree, values).double()
        operands = [self._truth(each, values) for each in tree.operands]
        return (
            1 - operands[0] if tree.role == "¬" else functools.reduce(_FUZZY[tree.role], operands)
        )

    def _size(self, name, tree):
        if isinstance(tree, syntax.Application):
            for axis, argument in enumerate(tree.arguments):
                if isinstance(argument, syntax.Name) and argument.name == name:
                    return self.symbols[tree.name].shape[axis]
        sizes = [self._size(name, child) for child in syntax.children_of(tree)]
        return next((size for size in sizes if size is not None), None)

    def _quantified(self, tree, outer):
        names = [each.name for each in tree.variables]
        sizes = [
            self._size(name, tree) if limit is None else self._term(limit, {})
            for name, limit, _ in tree.variables
        ]
        groundings = [
            {**outer, **dict(zip(names, each, strict=True))}
            for each in itertools.product(*map(range, sizes))
        ]
        counted = [g for g in groundings if tree.guard is None or self._holds(tree.guard, g)]
        if not counted:
            return torch.tensor(float(tree.is_universal), dtype=torch.float64)
        truths = torch.stack([self._truth(tree.body, each) for each in counted])
        if tree.keyword:
            return _KEYWORDS[tree.keyword](truths)
        p = self.symbols[tree.p.name] if isinstance(tree.p, syntax.Name) else tree.p or 2
        return p_mean_error(truths, p) if tree.is_universal else (lo(truths) ** p).mean() ** (1 / p)


def p_mean_error(truths, p=2, weights=None):
    weights = torch.ones_like(truths) if weights is None else torch.as_tensor(weights).double()
    return 1 - ((weights * (1 - hi(truths)) ** p).sum() / weights.sum()) ** (1 / p)


def is_table(symbol):
    return isinstance(symbol, torch.Tensor) and symbol.is_floating_point()


def moved(symbols, device, dtype=None):
    """Copies, of which the tables are learnt."""
    found = dict(symbols)
    for name, symbol in symbols.items():
        if is_table(symbol):
            found[name] = symbol.detach().to(device, dtype, copy=True).requires_grad_()
        elif isinstance(symbol, torch.Tensor):
            found[name] = symbol.to(device)
    return found


def as_relation(mask):
    return ff.relation(mask.nonzero().T, [*"abcd"[: mask.dim()]], mask.shape)


def assert_same_with_gradients(found, symbols, expected, exact_symbols):
    torch.testing.assert_close(found.cpu().double(), expected, atol=1e-6, rtol=0)
    names = [name for name, symbol in exact_symbols.items() if is_table(symbol)]

    def gradients(result, leaves):
        if not result.requires_grad:
            return [torch.zeros_like(leaves[name]) for name in names]
        wanted = [leaves[name] for name in names]
        return torch.autograd.grad(result, wanted, materialize_grads=True, retain_graph=True)

    pairs = zip(gradients(found, symbols), gradients(expected, exact_symbols), strict=True)
    for ours, exact in pairs:
        bound = 1e-5 * exact.abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(ours.cpu().double(), exact, atol=bound, rtol=0)


def check_theory(rules, symbols, device="cpu", relations=(), **options):
    """Each rule's truth, and the loss with its gradients. Those masks are given as relations."""
    exact, ours = moved(symbols, "cpu", torch.float64), moved(symbols, device)
    truths = torch.stack([Oracle(exact).truth_of(text) for text in rules])
    given = {**ours, **{name: as_relation(ours[name]) for name in relations if name in ours}}
    result = ff.Theory(rules, **options)(**given)
    found = torch.stack([*result.truths.values()])
    torch.testing.assert_close(found.cpu().double(), truths, atol=1e-6, rtol=0)
    value = p_mean_error(truths, options.get("p", 2), options.get("weights"))
    assert_same_with_gradients(result.loss, ours, 1 - value, exact)
    torch.testing.assert_close(result.value.cpu().double(), value, atol=1e-6, rtol=0)
    return result
