"""Redraws the tables and the chart of docs/performance.md from a result file."""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import results

DOCS = Path(__file__).parents[1] / "docs"
SUITES = ("operators", "formulas", "modes", "programs")


def with_tables(page: str, rows: list[results.Row]) -> str:
    """Replaces what stands between <!-- suite --> and <!-- end -->."""
    for suite in SUITES:
        block = f"<!-- {suite} -->\n{results.table(rows, suite)}\n<!-- end -->"
        page = re.sub(rf"<!-- {suite} -->.*?<!-- end -->", block, page, flags=re.S)
    return page


def draw(rows: list[results.Row], path: Path) -> None:
    """The cases that have a target."""
    cases = [
        (ours, rivals)
        for suite in SUITES
        for ours, rivals in results.by_case(rows, suite)
        if "LTNtorch" in rivals and any(rival.target for rival in rivals.values())
    ]
    figure, panel = plt.subplots(figsize=(9, 1.2 + 0.26 * len(cases)), layout="constrained")
    for name, marker in (("LTNtorch", "o"), ("torch.compile", "D")):
        points = [
            (results.ratio(ours, rivals[name]), place)
            for place, (ours, rivals) in enumerate(cases)
            if name in rivals and rivals[name].seconds
        ]
        panel.plot(*zip(*points, strict=True), marker, label=f"against {name}")
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set(xscale="log", xlabel="times faster, forward plus backward", title=rows[0].hardware)
    panel.set_yticks(range(len(cases)), [ours.case for ours, _ in cases])
    panel.set_ylim(len(cases) - 0.4, -0.6)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.grid(alpha=0.3)
    panel.legend(loc="upper right")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("file", type=Path)
    measured = results.read(parser.parse_args().file)
    performance = DOCS / "performance.md"
    performance.write_text(with_tables(performance.read_text(), measured))
    draw(measured, DOCS / "images" / "speedups.png")
