"""Writes a syntax tree as text that parses to it."""

from fastfuzzy._logic import connectives
from fastfuzzy._text import syntax
from fastfuzzy._text.syntax import Proposition, Term

# From the loosest to the tightest.
_ANY, _IFF, _IMPLIES, _OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _FACTOR = range(10)
# Each has its mark and its level, then the levels that its first and its other operands need.
_INFIXES = {
    connectives.EQUIVALENCE: ("<->", _IFF, _IFF, _IMPLIES),
    connectives.IMPLICATION: ("->", _IMPLIES, _OR, _IMPLIES),
    connectives.DISJUNCTION: ("|", _OR, _AND, _AND),
    connectives.CONJUNCTION: ("&", _AND, _NOT, _NOT),
    **{mark: (mark, _COMPARISON, _SUM, _SUM) for mark in ("==", "!=", "<", "<=", ">", ">=")},
    **{mark: (mark, _SUM, _SUM, _PRODUCT) for mark in ("+", "-")},
    **{mark: (mark, _PRODUCT, _PRODUCT, _FACTOR) for mark in ("*", "//", "%")},
}


def text_of(tree: Term | Proposition) -> str:
    """One line, with ASCII operators and only the parentheses that it needs."""
    return _text(tree, _ANY, True)


def _text(tree: Term | Proposition, needed: int, is_last: bool) -> str:
    """Unless it `is_last`, an operator follows it, which a quantifier would take into its body."""
    if isinstance(tree, syntax.Integer):
        return str(tree.number)
    if isinstance(tree, syntax.Name):
        return tree.name
    if isinstance(tree, syntax.Application):
        return f"{tree.name}({', '.join(map(text_of, tree.arguments))})"
    if isinstance(tree, syntax.Quantifier):
        text = f"{_head(tree)}: {text_of(tree.body)}"
        return text if is_last else f"({text})"
    if isinstance(tree, syntax.Arithmetic) and _is_negative(tree):
        return "-" + _text(tree.right, _FACTOR, is_last)
    operator = tree.role if isinstance(tree, syntax.Connection) else tree.operator
    operands = syntax.children_of(tree)
    if operator == connectives.NEGATION:
        return "~" + _text(operands[0], _NOT, is_last)
    mark, level, of_the_first, of_the_others = _INFIXES[operator]
    texts = [_text(operands[0], of_the_first, False)]
    texts += [_text(operand, of_the_others, False) for operand in operands[1:-1]]
    texts.append(_text(operands[-1], of_the_others, is_last or level < needed))
    text = f" {mark} ".join(texts)
    return f"({text})" if level < needed else text


def _is_negative(tree: syntax.Arithmetic) -> bool:
    """`-x` is read as `0 - x`, but `-1` as one integer."""
    is_from_zero = isinstance(tree.left, syntax.Integer) and tree.left.number == 0
    return tree.operator == "-" and is_from_zero and not isinstance(tree.right, syntax.Integer)


def _head(tree: syntax.Quantifier) -> str:
    word = "forall" if tree.is_universal else "exists"
    options = [] if tree.keyword is None else [tree.keyword]
    if tree.number is not None:
        word, options = options[0], [text_of(tree.number)]
    if isinstance(tree.p, syntax.Name):
        options.append(f"p={tree.p.name}")
    elif tree.p is not None:
        options.append(f"p={repr(tree.p).removesuffix('.0')}")
    if tree.weights is not None:
        is_a_table = isinstance(tree.weights, (syntax.Name, syntax.Application))
        weights = text_of(tree.weights)
        options.append(f"weights={weights}" if is_a_table else f"weights=({weights})")
    word += f"[{', '.join(options)}]" if options else ""
    variables = [
        name if limit is None else f"{name} < {text_of(limit)}" for name, limit, _ in tree.variables
    ]
    guard = "" if tree.guard is None else f" where {text_of(tree.guard)}"
    return f"{word} {', '.join(variables)}{guard}"
