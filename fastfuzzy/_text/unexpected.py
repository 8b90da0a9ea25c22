"""The words for a token that the grammar does not take: what was expected, and the likely fix."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

from fastfuzzy._text.lexer import END, UNKNOWN, Token
from fastfuzzy._text.messages import Mistake, quoted, suggestion
from fastfuzzy._text.spellings import ADVICE, COUNTS, KEYWORDS, MARKS, OPERAND_ENDS, QUANTIFIERS

# What a token stands in.
_RULE, _GROUP, _ARGUMENTS, _OPTIONS, _VARIABLES, _GUARD = range(6)
_AFTER_AN_OPERAND = {
    _RULE: "an operator or the end of the rule",
    _GROUP: "an operator or ')'",
    _ARGUMENTS: "',' or ')'",
    _OPTIONS: "']'",
    _VARIABLES: "',', 'where' or ':'",
    _GUARD: "an operator or ':'",
}
_COMPARISONS = {"EQUAL", "LESS", "COMPARE"}
_BEFORE_A_TERM = {*_COMPARISONS, "PLUS", "MINUS", "TIMES"}
_STOPS = {"_DOT", "_SEMICOLON"}
_NO_DOTS = "A name has no dots."
_JOIN_THEM = "Join propositions with '&', or give each as a rule of its own."
_NOTHING = Token("", "", 0, 0)
# LaTeX in a string that is not raw, where Python has read the first letter as an escape.
_ESCAPED_LATEX = re.compile("(\forall|\neg|\to|\rightarrow|\vee)" + r"\b")


def mistake(text: str, tokens: Sequence[Token], index: int) -> Mistake:
    """The one at this index. The grammar took all the tokens before it."""
    token, previous = tokens[index], tokens[index - 1] if index else _NOTHING
    place, opener = _innermost(tokens[:index])
    if latex := _escaped_latex(text, tokens[max(index - 1, 0) : index + 1]):
        return latex
    if token.type == END and not index:
        return Mistake(0, "the rule is empty. Expected a proposition, such as 'forall x: A(x)'.")
    if token.type == END and opener.type in ("_OPEN", "_OPEN_BRACKET") and _is_complete(previous):
        return Mistake(opener.at, f"this {opener.value!r} is never closed.")
    if token.type == "_CLOSE" and place == _RULE and _is_complete(previous):
        return Mistake(token.at, "this ')' closes nothing.")
    if previous.type in _STOPS and _innermost(tokens[: index - 1])[0] == _RULE:
        advice = _NO_DOTS if _has_a_dotted_name(tokens[index - 2 : index + 1]) else _JOIN_THEM
        return Mistake(previous.at, f"{previous.value!r} ends the rule, but more follows. {advice}")
    if token.type == "_COLON" and text.startswith("-", token.end):
        token = Token(UNKNOWN, ":-", token.at, token.end + 1)
    problem = f"expected {_expected(place, previous)}, but found {_found(text, token)}."
    advice = _advice(place, previous, token)
    if token.type == "_COLON" and _has_a_dotted_name(tokens[:index]):
        advice = _NO_DOTS  # the dot of `forall t < data.n:` was taken for the colon
    if count := _meant_count(tokens[: index + 1]):
        advice = f"A count is written '{count}[1] x: A(x)'."
    if (previous.type, text[token.at : token.end]) == ("EXISTS", "!"):
        advice = "Write 'exactly[1] x:'."
    halves = [text[each.at : each.end] for each in (previous, token)]
    if all(halves) and "".join(halves) in MARKS:
        advice = f"Write {quoted(''.join(halves))} with no space."
    return Mistake(token.at, f"{problem} {advice}".rstrip())


def _innermost(tokens: Sequence[Token]) -> tuple[int, Token]:
    """What is open after these tokens, and the token that opened it."""
    stack, previous = [(_RULE, _NOTHING)], _NOTHING
    for token in tokens:
        if token.type == "_OPEN":
            stack.append((_ARGUMENTS if previous.type == "NAME" else _GROUP, token))
        elif token.type == "_OPEN_BRACKET":
            stack.append((_OPTIONS, token))
        elif token.type in QUANTIFIERS:
            stack.append((_VARIABLES, token))
        elif token.type == "_WHERE":
            stack[-1] = _GUARD, token
        elif token.type in ("_CLOSE", "_CLOSE_BRACKET", "_COLON", "_DOT") and len(stack) > 1:
            stack.pop()
        previous = token
    return stack[-1]


def _escaped_latex(text: str, tokens: Sequence[Token]) -> Mistake | None:
    for token in tokens:
        if token.at and (match := _ESCAPED_LATEX.match(text, token.at - 1)):
            command = repr(match.group())[1:-1].replace("x0c", "f").replace("x0b", "v")
            return Mistake(token.at, f"{quoted(command)} is LaTeX. {ADVICE[command]}")
    return None


def _meant_count(tokens: Sequence[Token]) -> str | None:
    """A word that counts, a few tokens back, as in `at most 2 x` or `exactly[k=1] x`."""
    words = [token.value.lower().replace("_", "") for token in tokens[-5:]]
    joined = [first + second for first, second in itertools.pairwise(words)]
    return next((COUNTS[word] for word in (*words, *joined) if word in COUNTS), None)


def _has_a_dotted_name(tokens: Sequence[Token]) -> bool:
    return any(
        (left.type, dot.type, right.type) == ("NAME", "_DOT", "NAME") and right.at == left.end + 1
        for left, dot, right in zip(tokens, tokens[1:], tokens[2:], strict=False)
    )


def _is_complete(previous: Token) -> bool:
    return previous.type in OPERAND_ENDS


def _expected(place: int, previous: Token) -> str:
    if _is_complete(previous):
        return _AFTER_AN_OPERAND[place]
    if place == _OPTIONS:
        return (
            "a number or a symbol" if previous.type in _BEFORE_A_TERM else "'p=' or an aggregator"
        )
    if previous.type in _BEFORE_A_TERM or place == _ARGUMENTS:
        return "a term"
    return "a variable" if place == _VARIABLES else "a proposition"


def _found(text: str, token: Token) -> str:
    if token.type == END:
        return "the end of the rule"
    written = text[token.at : token.end]
    if token.type != UNKNOWN or (written.isascii() and written.isprintable()):
        return quoted(written)
    # It may look like one that would do, or like nothing.
    code = f"U+{ord(written[0]):04X} {unicodedata.name(written[0], '')}".rstrip()
    return f"{quoted(written)} ({code})"


def _advice(place: int, previous: Token, token: Token) -> str:
    if place == _OPTIONS:
        return "Write the like of '[p=0.5]' or '[min]'."
    if advice := ADVICE.get(token.value) or ADVICE.get(token.value.lower()):
        return advice
    if token.value.startswith("\\"):
        return ADVICE["\\"]
    if token.type == UNKNOWN:
        return ""
    if _is_complete(previous):
        return _advice_after_an_operand(place, previous, token)
    if token.type == "_CLOSE" and previous.type == "_OPEN" and place == _ARGUMENTS:
        return "A symbol with no arguments has no parentheses."
    if token.value in KEYWORDS:
        return "A keyword cannot be a name."
    if token.type == "_OPEN" and place == _VARIABLES:
        return "Write the like of 'forall x, y:' or 'forall[p=2] x:'."
    return "A comment starts with '#'." if token.value in ("//", "%") else ""


def _advice_after_an_operand(place: int, previous: Token, token: Token) -> str:
    if previous.type == "NUMBER" and token.type == "NAME" and previous.end == token.at:
        return "A name cannot start with a digit, and a product needs '*'."
    if place == _VARIABLES:
        if token.type in (*_COMPARISONS, "OR"):
            return "A range is written 'x < n', and any other condition goes after 'where'."
        return "Put commas between the variables, and a colon before the body."
    if token.type in _COMPARISONS:
        return "Comparisons do not chain: write 'a < b & b < c'."
    if token.type == "_COMMA":
        return "For a conjunction write '&'."
    if token.type in ("_COLON", "_WHERE"):
        return "It belongs to a quantifier, as in 'forall x where A(x): B(x)'."
    if place == _GUARD:
        return "Put a colon between the guard and the body."
    if place == _ARGUMENTS:
        return ""
    if previous.type == "NAME":
        word = "forall" if (previous.value, token.value) == ("for", "all") else previous.value
        return ADVICE.get(word.lower(), "") or suggestion(word, ["forall", "exists"]).strip()
    return _JOIN_THEM if token.type in ("NAME", "NOT", "_OPEN", *QUANTIFIERS) else ""
