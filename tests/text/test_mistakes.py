"""Each kind of mistake, with its words and its caret."""

import pytest

from fastfuzzy._text.messages import located, suggestion
from fastfuzzy._text.parser import parse


def message_of(text):
    with pytest.raises(ValueError, match=r"^in the rule 'r', line ") as caught:
        parse(text, "the rule 'r'")
    assert caught.value.__suppress_context__
    return str(caught.value)


# The caret belongs under what follows the @.
MISTAKES = [
    ("@", "the rule is empty"),
    ("@ # only a comment", "the rule is empty"),
    ("A &@", "expected a proposition, but found the end of the rule."),
    ("A & @| B", "expected a proposition, but found '|'."),
    ("x + @)", "expected a term, but found ')'."),
    ("A(x, @)", "expected a term, but found ')'."),
    ("A(x @y)", "expected ',' or ')', but found 'y'."),
    ("(A @:", "expected an operator or ')', but found ':'. It belongs to a quantifier"),
    ("A(x) @B(x)", "an operator or the end of the rule, but found 'B'. Join propositions"),
    ("A(x)@, B(x)", "For a conjunction write '&'."),
    ("A(x) - @> B(x)", "Write '->' with no space."),
    ("A@(x & B(x) -> C", "this '(' is never closed."),
    ("A(x)@) -> C", "this ')' closes nothing."),
    ("A(@)", "A symbol with no arguments has no parentheses."),
    ("A@[x]", "go in parentheses, as in 'A(x)'."),
    ("A(x)@; B(x)", "';' ends the rule, but more follows. Join propositions"),
    ("data@.A(x)", "A name has no dots."),
    ("forall t < data.n@: A(t)", "A name has no dots."),
    # Quantifiers
    ("forall @: A", "expected a variable, but found ':'."),
    ("forall @where: A", "A keyword cannot be a name."),
    ("forall @(x, y): A", "Write the like of 'forall x, y:'"),
    ("forall u @v: A", "expected ',', 'where' or ':', but found 'v'. Put commas between"),
    ("forall x @A(x)", "a colon before the body."),
    ("∀x @∃y: A", "a colon before the body."),
    ("forall x@", "expected ',', 'where' or ':', but found the end of the rule."),
    ("forall x. @& A", "expected a proposition, but found '&'."),
    ("forall x where A(x) @B(x)", "Put a colon between the guard and the body."),
    ("forall x @in X: A", "write 'forall x < n:' or 'forall x where X(x):'."),
    ("∀x @∈ X: A", "write 'forall x < n:' or 'forall x where X(x):'."),
    ("forall x @<= n: A", "A range is written 'x < n'"),
    ("forall x @| A: B", "goes after 'where'."),
    ("forall x, y, @x: A", "the variable 'x' is listed twice."),
    ("for @all x: A", "Did you mean 'forall'?"),
    ("exist @x: A", "Did you mean 'exists'?"),
    # Their brackets
    ("forall[p=@0] x: A", "p cannot be 0 or NaN."),
    ("forall[p=@-0.0] x: A", "p cannot be 0 or NaN."),
    ("forall[p=@NaN] x: A", "p cannot be 0 or NaN."),
    ("forall[p=q @+ 1] x: A", "p is one number or one symbol"),
    ("forall[p=1@/2] x: A", "Write the like of '[p=0.5]'"),
    ("forall[p=@] x: A", "expected a number or a symbol, but found ']'."),
    ("forall[@] x: A", "expected 'p=' or an aggregator, but found ']'."),
    ("forall[p=2 @x: A", "expected ']', but found 'x'."),
    ("forall[@2] x: A", "as in 'forall[p=2] x'."),
    ("forall[@P=2] x: A", "but found 'P='. Did you mean 'p'?"),
    ("forall[@geometrc] x: A", "but found 'geometrc'. Did you mean 'geometric'?"),
    ("forall[min, @p=2] x: A", "one aggregator, not two."),
    # Terms, and terms for propositions
    ("A(x @/ 2)", "write '//'"),
    ("A(x @** 2)", "Terms have no powers"),
    ("A(2@x)", "a product needs '*'."),
    ("A(x) > @0.5", "expected an integer, but found '0.5'."),
    ("A(@1e3)", "expected an integer, but found '1e3'."),
    ("a < b @< c", "write 'a < b & b < c'."),
    ("x @<> y", "Write '!='."),
    ("A -> @1", "expected a proposition, but found a number."),
    ("A(x) @* B(x)", "found the term 'A(x) * B(x)'. Compare it with another. For a conjunction"),
    ("@-A(x) | B", "For a negation write '~'."),
    ("A(x) @// note", "A comment starts with '#'."),
    ("A(x @& y)", "expected a term, but found the proposition 'x & y'."),
    ("(A @| B) == C", "For an equivalence write '<->'."),
    # Other notations
    ("A(x) @<- B(x)", "write 'body -> head'. To compare with a negative term, put a space"),
    ("A(x) @:- B(x)", "found ':-'. An implication points to the right"),
    ("A @^ B", "Write '&' for a conjunction"),
    ("A @IMPLIES B", "Write '->'."),
    ("if @A then B", "Write 'A -> B'"),
    ("@NOT (A | B)", "'NOT' could be a negation or a name. Write 'not'"),
    ("@NOT Or(x)", "either 'NOT' or 'Or' could be the keyword. Write it in lower case."),
    ("NOT(A @| B)", "If you mean the keyword, write 'not'."),
    ("@\\forall x: A", "found '\\forall'. Write 'forall'."),
    ("A @\\wedge B", "Write '&'."),
    ("@\\mathrm{A}", "not LaTeX"),
    ("@$A$", "not LaTeX"),
    ("A(@'anna')", 'found "\'". A rule has no quotes'),
    ("A(@\u201canna\u201d)", "(U+201C LEFT DOUBLE QUOTATION MARK). A rule has no quotes"),
    ("A(x@²)", "found '²' (U+00B2 SUPERSCRIPT TWO)."),
    ("A @\0", "(U+0000)."),
    ("A @\ud800", "(U+D800)."),
    ("not@\u200bable", "an invisible character, U+200B, is in this word."),
]


@pytest.mark.parametrize(("marked", "words"), MISTAKES, ids=[ascii(each) for each, _ in MISTAKES])
def test_a_mistake(marked, words):
    problem, _, caret = message_of(marked.replace("@", "")).split("\n")
    assert words in problem
    assert caret == "  " + " " * marked.index("@") + "^"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\forall x: A", "'\\forall' is LaTeX. Write 'forall'."),
        ("A & \neg B", "'\\neg' is LaTeX. Write '~'."),
        ("A \to B", "'\\to' is LaTeX. Write '->'."),
        ("A \vee B", "'\\vee' is LaTeX. Write '|'."),
    ],
)
def test_latex_whose_backslash_python_has_read(text, words):
    assert words in message_of(text)


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
def test_a_whole_message(line_break):
    assert message_of(line_break.join(["forall x:", "", "\tA(x) & | B", "  | C"])) == (
        "in the rule 'r', line 3: expected a proposition, but found '|'."
        "\n      A(x) & | B"
        "\n             ^"
    )


def test_an_early_end_is_shown_after_the_last_token():
    assert message_of("A ->  # then\n\n").endswith("\n  A ->  # then\n      ^")


@pytest.mark.parametrize(
    ("before", "columns"), [("吸烟\uff08", 6), ("e\u0301", 1), ("\ufeffa\u200b", 1), ("a\tb", 6)]
)
def test_the_caret_counts_columns(before, columns):
    assert located("r", before + "?", len(before), "").endswith("?\n  " + " " * columns + "^")


@pytest.mark.parametrize("at", [0, 30, 2500, 4990, 5000])
def test_a_long_line_is_cut_to_a_window(at):
    _, shown, caret = located("r", "a" * at + "?" + "b" * (5000 - at), at, "").split("\n")
    assert 100 < len(shown) < 110
    assert shown.index("?") == caret.index("^")
    assert (shown.startswith("  ..."), shown.endswith("...")) == (at > 30, at < 4990)


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("smoke", " Did you mean 'Smokes'?"),
        ("Cancer", ""),
        ("Not", " If you mean the keyword, write 'not'."),
    ],
)
def test_a_suggestion(name, sentence):
    assert suggestion(name, ["Friends", "Smokes"]) == sentence
