"""Redraws the tables and the chart of docs/performance.md from result files."""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import results

DOCS = Path(__file__).parents[1] / "docs"
RIVALS = {"LTNtorch": "o", "torch.compile": "D", "algebra by hand": "s"}


def with_tables(page: str, rows: list[results.Row]) -> str:
    """Replaces what stands between <!-- suite --> and <!-- end -->."""
    for suite in dict.fromkeys(row.suite for row in rows):
        block = f"<!-- {suite} -->\n{results.table(rows, suite)}\n<!-- end -->"
        page = re.sub(rf"<!-- {suite} -->.*?<!-- end -->", block, page, flags=re.S)
    return page


def draw(rows: list[results.Row], path: Path) -> None:
    """Every operator, formula and program, with huge pages for all."""
    suites = ("ordinary", "operators", "formulas", "logics", "sparse", "programs")
    cases = [case for suite in suites for case in results.by_case(rows, suite)]
    figure, panel = plt.subplots(figsize=(9, 1.2 + 0.22 * len(cases)), layout="constrained")
    for name, marker in RIVALS.items():
        ratios = {
            place: results.ratio(ours, rivals[name])
            for place, (ours, rivals) in enumerate(cases)
            if name in rivals and rivals[name].seconds
        }
        spreads = [(r.median - r.low, r.high - r.median) for r in ratios.values()]
        medians, errors = [r.median for r in ratios.values()], list(zip(*spreads, strict=True))
        panel.errorbar(
            medians, list(ratios), xerr=errors, fmt=marker, ms=4, label=f"against {name}"
        )
    panel.set(xscale="log", title="\n".join(dict.fromkeys(row.hardware for row in rows)))
    panel.set_xlabel("times faster, forward plus backward; in the shade we lose")
    panel.set_xlim(panel.get_xlim())
    panel.axvspan(panel.get_xlim()[0], 1, color="red", alpha=0.08)
    panel.set_yticks(range(len(cases)), [ours.case for ours, _ in cases])
    panel.set_ylim(len(cases) - 0.4, -0.6)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.grid(alpha=0.3)
    panel.legend(loc="upper right")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="each suite must be in only one")
    measured = [row for file in parser.parse_args().files for row in results.read(file)]
    performance = DOCS / "performance.md"
    performance.write_text(with_tables(performance.read_text(), measured))
    draw(measured, DOCS / "images" / "speedups.png")
