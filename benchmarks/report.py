"""Redraws the tables and the chart of docs/performance.md from a result file."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from benchmarks import results
from benchmarks.results import AS_A_THEORY, BY_HAND, ROWWISE, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DOCS = Path(__file__).parents[1] / "docs"
OURS, LTNTORCH = "fastfuzzy", "LTNtorch"
# Our own code in another form, or the memory's speed: yardsticks, which nobody could use instead.
YARDSTICKS = {"floor", "copy", "single operators", "streamed p-mean", "all true", "eager"}
YARDSTICKS |= {"Clauses", "a known size", "with a stored mask"}
YARDSTICKS |= {"the plain form", "nested by hand", "one mask", "its value"}
RIVALS = {"algebra by hand": "by hand", "compiled with clamp": "torch.compile of clamp"}
VERSIONS = {
    OURS: "Default patch",
    ROWWISE: "`rowwise=True`",
    AS_A_THEORY: "As a theory",
    BY_HAND: "By hand",
}
STEP_TABLES = {
    "steps": [
        "∀x P(x) and ∀y ¬P(y), batch of 64",
        "regression, batch of 64",
        "three classes, batch of 64",
        "four labels and six rules, batch of 64",
        "smokers and friends, 14 people",
        "clustering, 200 points",
        "MNIST addition, batch of 32",
        "MNIST addition, batch of 256",
        "a timetable, 650 calls of lambdas",
        "a taxonomy, 1,500 calls of one row",
        "an LSTM, 32 texts by 10 labels",
        "subsets by label, batch of 64",
    ],
    "larger steps": [
        "similar points, batch of 512",
        "two-digit addition, batch of 32",
        "two-digit addition, batch of 256",
        "clustering, 2,000 points",
        "friends, 300 people",
        "200 rules, batch of 4,096",
        "multi-label, batch of 65,536",
    ],
}
# For each other table of the page: a case's name there, and its name in the result file.
TABLES = {
    "theories": {
        "`forall x: A(x) -> B(x)` over 64": "forall x: A(x) -> B(x), 64",
        "the nine rules of smokers and friends": "the nine rules of smokers and friends, 14 people",
        "243 rules over one table, batch of 256": "243 rules as disjunctions, batch of 256",
        "`where x != y` over 2,048, p = 2.5": "A(x) → B(y) where x != y, 2,048, p = 2.5",
        "digit sums, 32 pairs": "digit sums as text, 32 pairs",
        "digit sums, 16,384 pairs": "digit sums as text, 16,384 pairs",
    },
    "rules": {
        "pMeanError over 64 values": "64",
        "pMeanError over 2^24 values": "2^24, whole tensor",
        "transitivity over 256": "transitivity, 256",
        "transitivity over 256, p = 2.5": "transitivity, 256, p = 2.5",
        "Gödel transitivity over 256": "Gödel, 256",
        "a rule on Cora's 10,556 edges": "C(x,c) → C(y,c), Cora's size",
        "a rule on 2 million edges": "C(x,c) → C(y,c), 2 million edges",
        "243 clauses, batch of 256": "243 clauses over 41 labels, batch of 256",
        "243 clauses, batch of 65,536": "243 clauses over 41 labels, batch of 65,536",
    },
}


class Outcome(NamedTuple):
    ours: Row
    ratios: dict[str, results.Figure]  # against each rival that had the memory
    rivals: dict[str, Row]

    @property
    def strongest(self) -> str | None:
        """Of the rivals apart from LTNtorch."""
        others = [name for name in self.ratios if name != LTNTORCH]
        return min(others, key=lambda name: self.ratios[name].median, default=None)

    @property
    def worst(self) -> float:
        return min([ratio.median for ratio in self.ratios.values()], default=float("inf"))


def outcomes_of(rows: list[Row]) -> dict[str, Outcome]:
    """By case and version of ours, with huge pages for all."""
    suites = dict.fromkeys(r.suite for r in rows if not r.suite.endswith(results.WITH_USUAL_PAGES))
    found = {}
    for ours, rivals in [case for suite in suites for case in results.by_case(rows, suite)]:
        timed = [name for name, row in rivals.items() if row.seconds and name not in YARDSTICKS]
        ratios = {name: results.ratio(ours, rivals[name]) for name in timed}
        found[results.title(ours)] = Outcome(ours, ratios, rivals)
    return found


def contenders_on(case: str, rows: list[Row]) -> dict[str, Row]:
    return {
        row.contender: row
        for row in rows
        if row.case == case and not row.suite.endswith(results.WITH_USUAL_PAGES)
    }


def leads_over_ltntorch(contenders: dict[str, Row]) -> dict[str, results.Figure]:
    timed = [name for name in VERSIONS if name in contenders]
    return {name: results.ratio(contenders[name], contenders[LTNTORCH]) for name in timed}


def _step_table(cases: list[str], rows: list[Row]) -> str:
    lines = [["Program", "LTNtorch, ms", *VERSIONS.values(), "MiB"]]
    for case in cases:
        contenders = contenders_on(case, rows)
        leads = leads_over_ltntorch(contenders)
        lines.append(
            [
                *(case, results.milliseconds(contenders[LTNTORCH])),
                *[results.cell(leads[name]) if name in leads else "" for name in VERSIONS],
                " / ".join(results.mebibytes(contenders[name]) for name in (LTNTORCH, *leads)),
            ]
        )
    return results.markdown(lines)


def _headline_table(cases: dict[str, Outcome]) -> str:
    lines = [["Case", "ms", LTNTORCH, "Strongest other rival", "MiB", "LTNtorch's MiB"]]
    for name, (ours, ratios, rivals) in cases.items():
        best = cases[name].strongest
        lines.append(
            [
                *(name, results.milliseconds(ours)),
                results.cell(ratios[LTNTORCH]) if LTNTORCH in ratios else "",
                f"{results.cell(ratios[best])}, {RIVALS.get(best, best)}" if best else "",
                *(results.mebibytes(ours), results.mebibytes(rivals.get(LTNTORCH))),
            ]
        )
    return results.markdown(lines)


def _yardsticks(outcomes: dict[str, Outcome], suite: str) -> str:
    """Against our own quickest way to do much the same."""
    lines = [["Case", "ms", "Yardstick"]]
    for case, (ours, _, rivals) in outcomes.items():
        for name in rivals.keys() & YARDSTICKS if ours.suite == suite else ():
            ratio = results.cell(results.ratio(ours, rivals[name]))
            lines.append([case, results.milliseconds(ours), f"{ratio}, {name}"])
    return results.markdown(lines)


def _against_the_best(outcomes: dict[str, Outcome], suites: tuple[str, ...]) -> str:
    lines = [["Case", "ms", "Strongest rival", "MiB", "Its MiB"]]
    for case, outcome in outcomes.items():
        if outcome.ours.suite in suites and (best := outcome.strongest):
            lead = f"{results.cell(outcome.ratios[best])}, {RIVALS.get(best, best)}"
            memory = map(results.mebibytes, (outcome.ours, outcome.rivals[best]))
            lines.append([case, results.milliseconds(outcome.ours), lead, *memory])
    return results.markdown(lines)


def _losses(outcomes: dict[str, Outcome]) -> str:
    """Every case that some rival wins, grouped by the rival, the worst first.

    The steps by hand are left to their tables, as they would fill the list.
    """
    steps = {case for cases in STEP_TABLES.values() for case in cases}
    outcomes = {
        name: outcome._replace(ratios={LTNTORCH: outcome.ratios[LTNTORCH]})
        if outcome.ours.case in steps
        else outcome
        for name, outcome in outcomes.items()
    }
    by_rival: dict[str, list[str]] = {}
    for case, outcome in sorted(outcomes.items(), key=lambda pair: pair[1].worst):
        if outcome.worst < 1:
            winner = min(outcome.ratios, key=lambda name: outcome.ratios[name].median)
            listed = by_rival.setdefault(RIVALS.get(winner, winner), [])
            listed.append(f"{case} (**{outcome.worst:.2f}**)")
    count = f"A rival wins {sum(map(len, by_rival.values()))} of the {len(outcomes)} cases:\n"
    return "\n".join([count, *[f"- **{who}:** {'; '.join(won)}" for who, won in by_rival.items()]])


def blocks_of(rows: list[Row]) -> dict[str, str]:
    """What stands in the page between <!-- name --> and <!-- end -->."""
    outcomes = outcomes_of(rows)
    tables = {
        table: _headline_table({name: outcomes[case] for name, case in cases.items()})
        for table, cases in TABLES.items()
    }
    steps = {table: _step_table(cases, rows) for table, cases in STEP_TABLES.items()}
    ((hardware, versions),) = {(row.hardware, row.versions) for row in rows}
    others = {
        "yardsticks": _yardsticks(outcomes, "theories"),
        "hierarchies": _against_the_best(outcomes, ("hierarchies", "spellings")),
        "spellings": _yardsticks(outcomes, "spellings"),
        "probabilities": _against_the_best(outcomes, ("probabilities",)),
        "logarithms": _yardsticks(outcomes, "probabilities"),
        "losses": _losses(outcomes),
    }
    return {"machine": f"{hardware}; {versions}.", **steps, **tables, **others}


def _plot(panel: "Axes", ratios: dict[str, dict[str, float]], markers: dict[str, str]) -> None:
    """A line for each case, with a marker for each of its ratios."""
    for label, marker in markers.items():
        points = [(of[label], place) for place, of in enumerate(ratios.values()) if label in of]
        panel.plot(*zip(*points, strict=True), marker, label=label.replace("`", ""))
    panel.set(xscale="log")
    panel.set_xlim(panel.get_xlim())
    panel.axvspan(panel.get_xlim()[0], 1, color="red", alpha=0.08)
    panel.set_yticks(range(len(ratios)), [name.replace("`", "") for name in ratios])
    panel.invert_yaxis()
    panel.xaxis.set_major_formatter("{x:g}")
    panel.grid(alpha=0.3)
    panel.legend(loc="upper right")


def draw(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt  # the tables need none

    figure, (upper, lower) = plt.subplots(2, figsize=(8, 9), layout="constrained")
    figure.suptitle(rows[0].hardware)

    steps = {}
    for case in STEP_TABLES["steps"]:
        leads = leads_over_ltntorch(contenders_on(case, rows))
        steps[case] = {VERSIONS[name]: lead.median for name, lead in leads.items()}
    _plot(upper, steps, dict(zip(VERSIONS.values(), "os^|", strict=True)))
    upper.set(xlabel="a whole training step, times as fast as LTNtorch")

    outcomes, others = outcomes_of(rows), {}
    labels = "against LTNtorch", "against the strongest other rival"
    for name, case in [pair for table in TABLES.values() for pair in table.items()]:
        ratios = outcomes[case].ratios
        rivals = zip(labels, (LTNTORCH, outcomes[case].strongest), strict=True)
        others[name] = {label: ratios[rival].median for label, rival in rivals if rival in ratios}
    _plot(lower, others, dict(zip(labels, "oD", strict=True)))
    lower.set(xlabel="times as fast; in the shade we lose")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--all", action="store_true", help="print every case, and write nothing")
    arguments = parser.parse_args()
    rows = results.read(arguments.file)
    if arguments.all:
        for suite in dict.fromkeys(row.suite for row in rows):
            print(f"## {suite}\n\n{results.table(rows, suite, with_targets=True)}\n")
        return
    page = (DOCS / "performance.md").read_text()
    for name, block in blocks_of(rows).items():
        marked = f"<!-- {name} -->\n{block}\n<!-- end -->"
        page = re.sub(rf"<!-- {name} -->.*?<!-- end -->", marked, page, flags=re.S)
    (DOCS / "performance.md").write_text(page)
    draw(rows, DOCS / "images" / "speedups.png")


if __name__ == "__main__":
    main()
