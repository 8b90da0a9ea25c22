"""Each mistake is named, with its rule and its place."""

import re

import pytest
import torch

import fastfuzzy as ff
from tests.theories.world import symbols_for

A = torch.tensor([0.25, 0.5, 0.75])
WIDE = f"forall {', '.join(f'x{n} < 1' for n in range(17))}: Rain"


def marked(error):
    """What the caret points at."""
    *_, line, caret = str(error.value).splitlines()
    return line[caret.index("^") :]


@pytest.mark.parametrize(
    ("rule", "kind", "problem", "place"),
    [
        ("forall x: Friends(x)", ValueError, "takes 2 arguments, but has 1", "Friends(x)"),
        ("Rain & Smokes", ValueError, "takes 1 argument, but has 0", "Smokes"),
        ("forall x: Digit(x, x)", ValueError, "two sizes: 5 in 'Digit' and 3 in 'Digit'", "x)"),
        ("forall t: Smokes(t + 1)", ValueError, "Give it a range", "t: Smokes(t + 1)"),
        ("forall x: mother(x)", TypeError, "holds integers, not truths", "mother(x)"),
        ("forall x: Smokes(Ill(x))", TypeError, "'Ill' holds truths", "Ill(x))"),
        ("forall x where Ill(x): Smokes(x)", TypeError, "'Ill' is fuzzy", "Ill(x): Smokes(x)"),
        ("forall x: Smokes(x) & x", TypeError, "'x' is a variable here", "x"),
        ("forall x: Ill(x) | exists t < x: Ill(t)", ValueError, "cannot depend on", "x: Ill(t)"),
        ("Smokes(5)", IndexError, "the term 5 leaves axis 0 of 'Smokes', whose size is 5", "5)"),
        ("Smokes(-1)", IndexError, "the term -1 leaves axis 0", "-1)"),
        ("forall t < N + 1: Smokes(t)", IndexError, "the term t leaves axis 0", "t)"),
        ("forall t: Smokes(t) -> Smokes(t - 1)", IndexError, "the term t - 1 leaves", "- 1)"),
        ("forall x: Digit(0, mother(x) + 3)", IndexError, "leaves axis 1 of 'Digit'", "+ 3)"),
        ("forall x where adult(x + 1): Ill(x)", IndexError, "axis 0 of 'adult'", "+ 1): Ill(x)"),
        ("forall x: Ill(x) & Ill(4 // x)", ZeroDivisionError, "divides by 0", "// x)"),
        ("Ill(4 % (N - 5))", ZeroDivisionError, "divides by 0", "% (N - 5))"),
        ("forall x: Ill(x) | Ill(x * 4611686018427387904 * 4)", ValueError, "64 bits", "* 4)"),
        (f"Rain & ({WIDE})", ValueError, "at most 16 variables", WIDE[:20]),
        ("forall t < 2147483648: Rain", ValueError, "2^31 or more", "t < 2147483648: Rain"),
    ],
)
def test_a_mistake_in_a_rule(rule, kind, problem, place):
    symbols = symbols_for(rule)
    with pytest.raises(kind, match=f"in the rule 'bad', line 2: .*{re.escape(problem)}") as error:
        ff.Theory({"good": "Sun", "bad": "# a comment\n" + rule})(**symbols, Sun=A[0])
    assert marked(error)[:20] == place[:20]
    with pytest.raises(kind, match=f"in the rule, line 1: .*{re.escape(problem)}"):
        ff.rule(rule, **symbols)


def test_a_term_may_leave_its_axis_where_the_guard_fails():
    parent = torch.tensor([-1, 0, 7])
    theory = ff.Theory(["forall x where has(x): A(parent(x))"])
    has = torch.tensor([False, True, False])
    assert float(theory(A=A, parent=parent, has=has)) == pytest.approx(0.25, abs=2e-4)
    with pytest.raises(IndexError, match=r"parent\(x\) leaves axis 0 of 'A', whose size is 3"):
        theory(A=A, parent=parent, has=~has)


def test_an_unchecked_theory_still_names_a_stray_term_on_the_cpu():
    theory = ff.Theory(["forall x: A(f(x))"], check=False)
    assert float(theory(A=2 * A, f=torch.tensor([0]))) == pytest.approx(0.5, abs=2e-4)
    with pytest.raises(IndexError, match="leaves axis 0"):
        theory(A=A, f=torch.tensor([-1]))


@pytest.mark.parametrize("wrong", [-0.5, 1.5, float("nan")])
def test_a_table_out_of_range_is_named(wrong):
    theory, b = ff.Theory(["forall x: A(x) -> B(x)"]), A.clone()
    theory(A=A, B=b)
    b[1] = wrong
    with pytest.raises(ValueError, match=r"the truth values of 'B' must lie in \[0, 1\]"):
        theory(A=A, B=b)


def test_a_missing_or_spare_symbol_gets_the_nearest_name():
    theory = ff.Theory({"a": "forall x: Smokes(x)", "b": "forall x: Smoeks(x) | Ill(x)"})
    with pytest.raises(
        ValueError, match=r"'b', line 1: .*'Smoeks' is missing. Did you mean 'Smokes'"
    ):
        theory(Smokes=A, Ill=A)
    with pytest.raises(ValueError, match=r"'Ill' is missing. Did you mean 'ill'"):
        theory(Smokes=A, Smoeks=A, ill=A)
    with pytest.raises(ValueError, match="no rule uses the symbol 'Cancer'"):
        theory(Smokes=A, Smoeks=A, Ill=A, Cancer=A)
    with pytest.raises(
        ValueError, match=r"no rule uses the symbol 'smokes'. Did you mean 'Smokes'"
    ):
        ff.Theory(["Smokes(0)"], symbols={"smokes": A})
    with pytest.raises(ValueError, match=r"'y' is missing. Quantify it"):
        ff.Theory(["forall x: A(x) -> A(y)"])(A=A)
    with pytest.raises(ValueError, match="no rule uses the symbol 'B'"):
        ff.rule("A(x)", A=A, B=A)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: ff.Theory("A(0)"), TypeError, "a dict or a list of strings, not str"),
        (lambda: ff.Theory([]), ValueError, "at least one rule"),
        (lambda: ff.Theory([ff.atom(A[0])]), TypeError, "Give a Formula as a symbol"),
        (lambda: ff.Theory({"a": "A(0"}), ValueError, "in the rule 'a', line 1"),
        (lambda: ff.Theory({"a": "A"}, {"b": 1}), ValueError, "unknown rule 'b'"),
        (lambda: ff.Theory(["A"], [-1]), ValueError, "not negative"),
        (lambda: ff.Theory(["A"], p=0), ValueError, "p must be"),
        (
            lambda: ff.Theory(["A"], p=3, aggregator=ff.fuzzy_ops.AggregMin()),
            ValueError,
            "replaces",
        ),
        (lambda: ff.Theory(["A"], forall="min"), TypeError, "forall must be an instance"),
        (lambda: ff.Theory(["A"], logic="goedel"), ValueError, "there is no logic"),
        (lambda: ff.Theory(["A"], symbols=[A]), TypeError, "symbols must be a dict"),
        (lambda: ff.Theory(["A"])(A=0.5), TypeError, "the symbol 'A' must be a tensor"),
        (lambda: ff.Theory(["A(0)"])(A=A.numpy()), TypeError, "torch.as_tensor"),
        (lambda: ff.Theory(["A(0)"])(A=A.to_sparse()), TypeError, "dense"),
        (lambda: ff.Theory(["A(0)"])(A=A.cfloat()), TypeError, "complex64"),
        (lambda: ff.Theory(["A(0) & B(0)"])(A=A, B=A.to("meta")), ValueError, "'B' on meta"),
        (lambda: ff.Theory(["forall[p=q] x: A(x)"])(A=A, q=0), ValueError, "'q' stands in `p=`"),
        (lambda: ff.rule(None), TypeError, "must be a string"),
    ],
)
def test_bad_arguments(make, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        make()


def test_a_weight_that_turns_negative_is_named():
    theory = ff.Theory({"a": "A(0)", "b": "A(1)"}, {"b": torch.nn.Parameter(torch.tensor(1.0))})
    theory(A=A)
    next(theory.parameters()).detach().neg_()
    with pytest.raises(ValueError, match="'b' has -1"):
        theory(A=A)
