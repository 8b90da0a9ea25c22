"""How each token of a rule may be spelled, and what to write in place of what may not."""

from fastfuzzy._logic.labels import COMPARISONS_OF_COUNTS

# By the token's name in the grammar. Tokens that share a name differ in their first spelling.
_MARKS = [
    ("FORALL", "∀"),
    ("EXISTS", "∃"),
    ("NOT", "~ ¬ ! \N{TILDE OPERATOR}"),
    ("AND", "& ∧ && /\\"),
    ("OR", "| ∨ || \\/"),
    ("IMPLIES", "-> → => ==> --> ⇒ ⟶ ⟹"),
    ("IFF", "<-> ↔ <=> <==> <--> ⇔ ⟷ ⟺"),
    ("EQUAL", "== ="),
    ("LESS", "<"),
    ("COMPARE", "!= ≠"),
    ("COMPARE", "<= ≤ ⩽"),
    ("COMPARE", ">"),
    ("COMPARE", ">= ≥ ⩾"),
    ("PLUS", "+"),
    ("MINUS", "-"),
    ("TIMES", "*"),
    ("TIMES", "//"),
    ("TIMES", "%"),
    ("NAME", "inf ∞"),
    ("_OPEN", "("),
    ("_CLOSE", ")"),
    ("_OPEN_BRACKET", "["),
    ("_CLOSE_BRACKET", "]"),
    ("_COMMA", ","),
    ("_COLON", ":"),
    ("_DOT", "."),
    ("_SEMICOLON", ";"),
]
MARKS = {
    spelling: (kind, spellings.split()[0])
    for kind, spellings in _MARKS
    for spelling in spellings.split()
    if not spelling.isidentifier()
}
KEYWORDS = {
    "forall": "FORALL",
    "exists": "EXISTS",
    "not": "NOT",
    "and": "AND",
    "or": "OR",
    "where": "_WHERE",
}
# These are keywords only before a bracket, where no name can stand. Case and "_" are free.
COUNTS = {word.replace("_", ""): word for word in COMPARISONS_OF_COUNTS}
QUANTIFIERS = {"FORALL", "EXISTS", "COUNT"}
OPERAND_ENDS = {"NAME", "NUMBER", "_CLOSE"}

# What keyboards and word processors put in the place of an ASCII character.
LOOKALIKES = {
    **{chr(0xFEE0 + code): chr(code) for code in range(ord("!"), ord("~") + 1)},  # full width
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-"),
    "\N{IDEOGRAPHIC FULL STOP}": ".",
    "\N{IDEOGRAPHIC COMMA}": ",",
    "\N{RATIO}": ":",
    "\N{FULLWIDTH NOT SIGN}": "¬",
}

_REPLACEMENTS = {
    "forall": r"\forall",
    "exists": r"\exists",
    "~": r"\neg \lnot \sim",
    "&": r"\land \wedge ⋀",
    "|": r"\lor \vee ⋁",
    "->": r"\to \rightarrow \Rightarrow \implies implies then ⊃ >>",
    "<->": r"\leftrightarrow \Leftrightarrow \iff iff ≡",
    "!=": r"\neq \ne <> ~= /= =/= !==",
    "==": "=== is",
    "<=": r"\leq \le =<",
    ">=": r"\geq \ge",
    "*": r"\cdot \times ⋅ " + "\N{MULTIPLICATION SIGN}",
    "%": "mod",
    "-": "\N{EM DASH}",
}
_BACKWARDS = "An implication points to the right: write 'body -> head'."
_ADVICE = {
    **{others: f"Write {right!r}." for right, others in _REPLACEMENTS.items()},
    "/ ÷": "Terms are integers: write '//', which rounds down.",
    "**": "Terms have no powers: multiply instead.",
    "^": "Write '&' for a conjunction, or '~(A <-> B)' for an exclusive or. Terms have no powers.",
    "xor ⊕ ⊻": "Write '~(A <-> B)' for an exclusive or.",
    "<-": f"{_BACKWARDS} To compare with a negative term, put a space after '<'.",
    ":- <-- <== ← ⇐ ⟵ ⟸": _BACKWARDS,
    r"in ∈ \in": (
        "A variable takes its range from the axes that it indexes. "
        "To narrow it write 'forall x < n:' or 'forall x where X(x):'."
    ),
    "if": "Write 'A -> B' for an implication, or 'forall x where A: B' for a guard.",
    "[ {": "Arguments and groups go in parentheses, as in 'A(x)'.",
    "∄": "Write '~exists'.",
    "$": "A rule is plain text, not LaTeX: leave it out.",
    "\\": "A rule is plain text, not LaTeX, and needs no backslash to go on to the next line.",
    "' \" ` \u2018 \u2019 \u201c \u201d \u201e \u00ab \u00bb \u2032": (
        "A rule has no quotes or primes. An individual is an integer, or a symbol bound to one."
    ),
}
ADVICE = {
    spelling: advice for spellings, advice in _ADVICE.items() for spelling in spellings.split()
}
